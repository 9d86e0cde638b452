"""The gateway's routes."""

import os
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from starlette.requests import ClientDisconnect

from tierkv.extras import needs
from tierkv.keys import digest
from tierkv.layout import Layout
from tierkv.service.gateway import anthropic_api, bodies, openai_api
from tierkv.service.gateway.chat import RefusedError, Rule
from tierkv.service.gateway.connection import CLIENT_LEFT
from tierkv.service.gateway.meter import Meter
from tierkv.service.gateway.settings import GatewaySettings

if TYPE_CHECKING:
    from tierkv.service.gateway.recall import Recall
    from tierkv.store.kvstore import KVStore

_STREAM = {"content": {"application/json": {}, "text/event-stream": {}}, "description": "The answer"}
_REFUSALS: dict[int | str, dict[str, Any]] = {"4XX": {"description": "An error, in the API's own format"}}


class Backend(Protocol):
    """The gateway's own model, or the vLLM servers."""

    async def answer(self, request: Request) -> Response: ...

    async def cards(self) -> list[dict[str, Any]]:
        """Each model, with at least its `id`."""

    def delete(self, tenants: Iterable[str] | None, count: int) -> int:
        """Takes a deletion beyond the service's own tiers, which gave up `count` blocks, or else raises.

        `tenants` is None for a deletion of anything but whole tenants.
        """

    def close(self) -> None: ...


def open_gateway(
    settings: GatewaySettings,
    open_store: "Callable[[Layout], KVStore]",
    path: str | os.PathLike[str] | None = None,
    encryption_keys: Sequence[str | bytes] = (),
) -> "Gateway":
    """Loads the model, or asks the upstream servers for theirs. `path` and the keys are those of the service."""
    meter, rule = Meter(settings.prices), Rule(settings.min_tokens, settings.step_tokens)

    def open_recall(model: str) -> "Recall | None":
        if settings.response_cache == "off":
            return None
        from tierkv.service.gateway.recall import Recall

        return Recall(settings, model, Path(path, "responses") if path else None, encryption_keys)

    backend: Backend
    with ExitStack() as undo, needs("gateway", "The chat gateway"):
        if settings.upstream:
            from tierkv.service.gateway.upstream.relay import Upstream
            from tierkv.service.gateway.upstream.servers import Servers

            undo.callback((servers := Servers(settings)).close)
            recall = open_recall(digest(servers.cards[0]["id"], str(servers.cards[0].get("root"))).hex())
            backend = Upstream(servers, rule, meter, recall)
        else:
            from tierkv.service.gateway.local import Local
            from tierkv.service.gateway.replies import Replies

            undo.callback((model := Local(str(settings.model), rule, open_store)).close)
            recall = open_recall(model.identity)
            backend = Replies(model, meter, recall)
        undo.pop_all()
    return Gateway(backend, meter, recall)


def error_body(path: str, status: int, message: str) -> dict[str, Any] | None:
    """An error in the format of the API that has this path. None if the path is not the gateway's."""
    refusal = RefusedError(message, status=status)
    if path.startswith("/v1/messages"):
        return anthropic_api.error(refusal)
    if path.startswith(("/v1/chat/", "/v1/completions", "/v1/responses", "/v1/usage")):
        return openai_api.error(refusal)
    if path.startswith("/v1/models"):  # Both APIs have it.
        return {"type": "error", "error": openai_api.error(refusal)["error"] | anthropic_api.error(refusal)["error"]}
    return None


class Gateway:
    def __init__(self, backend: Backend, meter: Meter, recall: "Recall | None") -> None:
        self._backend, self.meter, self._recall = backend, meter, recall
        self._started = int(time.time())
        self.router = router = APIRouter(tags=["chat"], responses=_REFUSALS)
        for path, handle, body in (
            ("/v1/chat/completions", self.chat_completions, openai_api.Body),
            ("/v1/messages", self.messages, anthropic_api.Body),
        ):
            router.post(path, openapi_extra=bodies.schema(body), responses={200: _STREAM})(handle)
        count_body = bodies.schema(anthropic_api.CountBody)
        router.post("/v1/messages/count_tokens", openapi_extra=count_body)(self.count_tokens)
        router.post("/v1/completions", responses={200: _STREAM})(self.completions)
        router.post("/v1/responses", responses={200: _STREAM})(self.responses)
        router.get("/v1/responses/{response_id}", responses={200: _STREAM})(self.kept_response)
        router.post("/v1/responses/{response_id}/cancel")(self.kept_response)
        router.get("/v1/models")(self.list_models)
        router.get("/v1/models/{name:path}")(self.get_model)
        router.get("/v1/usage")(self.usage)

    def close(self) -> None:
        self._backend.close()
        if self._recall:
            self._recall.cache.close()

    def delete(self, known: Collection[str], tenants: Sequence[str | None] | None, count: int) -> int:
        """The gateway's part in a deletion of whole tenants, where None is all those `known`. It blocks."""
        if tenants is None:
            return self._backend.delete(None, count)
        if self._recall:
            for tenant in tenants:
                self._recall.cache.delete(tenant=tenant, everything=tenant is None)
        return self._backend.delete(known if tenants[0] is None else [tenants[0]], count)

    async def chat_completions(self, request: Request) -> Response:
        """OpenAI's Chat Completions. Before vLLM, it takes all that vLLM does."""
        return await _or_error(request, self._backend.answer(request))

    async def messages(self, request: Request) -> Response:
        """Anthropic's Messages. Before vLLM, it takes all that vLLM does."""
        return await _or_error(request, self._backend.answer(request))

    async def count_tokens(self, request: Request) -> Response:
        """The length of the prompt that /v1/messages would make."""
        return await _or_error(request, self._backend.answer(request))

    async def completions(self, request: Request) -> Response:
        """OpenAI's Completions, only before vLLM."""
        return await _or_error(request, self._backend.answer(request))

    async def responses(self, request: Request) -> Response:
        """OpenAI's Responses, only before vLLM."""
        return await _or_error(request, self._backend.answer(request))

    async def kept_response(self, response_id: str, request: Request) -> Response:
        """One of the caller's responses that vLLM has kept."""
        return await _or_error(request, self._backend.answer(request))

    async def list_models(self) -> Response:
        """The models, with the fields of both APIs."""
        cards = await self._cards()
        page = {"object": "list", "has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return JSONResponse(page | {"data": cards})

    async def get_model(self, name: str, request: Request) -> Response:
        """The model that has this name."""

        async def answer() -> Response:
            cards = {card["id"]: card for card in await self._cards()}
            bodies.check_model(name, cards)
            return JSONResponse(cards[name])

        return await _or_error(request, answer())

    async def usage(self, request: Request) -> Response:
        """The caller's hit ratio, cost and saving since the start. An admin gets every tenant's."""
        caller = request.state.caller
        rows = self.meter.report(None if caller.admin else caller.tenant)
        return JSONResponse({"since": self._started, "prices": self.meter.about, "data": rows})

    async def _cards(self) -> list[dict[str, Any]]:
        created = datetime.fromtimestamp(self._started, UTC).isoformat()
        shared = {"object": "model", "created": self._started, "owned_by": "tierkv"}
        shared |= {"type": "model", "created_at": created, "lifecycle": "active"}
        return [
            shared | {"display_name": card["id"], "max_input_tokens": (n := card.get("max_model_len")) and n - 1} | card
            for card in await self._backend.cards()
        ]


async def _or_error(request: Request, response: Awaitable[Response]) -> Response:
    try:
        return await response
    except RefusedError as refusal:
        is_anthropics = request.url.path.startswith("/v1/messages") or "anthropic-version" in request.headers
        return JSONResponse((anthropic_api if is_anthropics else openai_api).error(refusal), refusal.status)
    except ClientDisconnect:
        return Response(status_code=CLIENT_LEFT)
