"""The service as an ASGI application."""

from functools import partial
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from tierkv.client.wire import ROOT
from tierkv.errors import ConfigError, DiskError, Error, InputError
from tierkv.service.callers import RefusalError
from tierkv.service.gateway.app import Gateway
from tierkv.service.guard import ASSETS, Guard, refusal
from tierkv.service.hub import Hub
from tierkv.service.meter import Meter, Timing
from tierkv.service.routes import pages, pins, prefixes, shipping, watching
from tierkv.service.settings import ServiceSettings

_CLIENT_LEFT = 499
_PAGE = {"/": ("index.html", "text/html"), f"{ASSETS}/page.css": ("page.css", "text/css")}
_PAGE[f"{ASSETS}/page.js"] = ("page.js", "text/javascript")
_POLICY = "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
_REFUSALS: dict[int | str, dict[str, Any]] = {"4XX": {"description": '`{"error": {"type": ..., "message": ...}}`'}}


async def _refuse(request: Request, error: Exception) -> Response:
    path = request.scope["path"]
    if isinstance(error, RefusalError):
        return refusal(path, error.status, error.kind, str(error))
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {path[:200]}. /docs lists the routes."
        response = refusal(path, error.status_code, "NoSuchRoute", message)
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, RequestValidationError):
        return refusal(path, 400, "InputError", "; ".join(f"{e['loc'][-1]}: {e['msg']}" for e in error.errors()))
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_LEFT)
    kind = "DiskError" if isinstance(error, DiskError) else type(error).__name__
    return refusal(path, 400 if isinstance(error, ConfigError | InputError) else 503, kind, str(error))


async def page(request: Request) -> Response:
    name, kind = _PAGE[request.scope["path"]]
    content = files("tierkv.service").joinpath("page", name).read_bytes()
    return Response(content, headers={"Content-Security-Policy": _POLICY}, media_type=kind)


def make_app(hub: Hub, settings: ServiceSettings, gateway: Gateway | None = None) -> FastAPI:
    app = FastAPIOffline(
        title="tierkv",
        version=version("tierkv"),
        summary="A tiered KV cache store for LLM inference",
        redoc_url=None,
        static_url=f"{ASSETS}/docs",
        redirect_slashes=False,
        swagger_ui_parameters={"validatorUrl": None},  # Else the page would send the API's address to swagger.io.
    )
    app.state.hub, app.state.meter, app.state.events = hub, Meter(hub), hub.cache.feed
    for module in (prefixes, pins, pages, shipping):
        app.include_router(module.router, prefix=ROOT, responses=_REFUSALS)
    app.include_router(watching.router, responses=_REFUSALS)
    app.state.gateway = gateway
    if gateway:
        app.include_router(gateway.router)
        hub.cache.delete_beyond = partial(gateway.delete, ["", *settings.tenants])
        gateway.meter.note_lookup = hub.core.activity.note_lookup
        app.state.meter.registry.register(gateway.meter)
    for path in _PAGE:
        app.add_route(path, page, include_in_schema=False)
    for kind in (Error, RefusalError, HTTPException, RequestValidationError, ClientDisconnect):
        app.add_exception_handler(kind, _refuse)
    app.add_middleware(Guard, settings=settings)
    app.add_middleware(Timing, meter=app.state.meter)
    if settings.admin_key or settings.tenants:
        spec = app.openapi()  # It is kept, so the changes last.
        spec.setdefault("components", {})["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        spec["security"] = [{"key": []}]
    return app
