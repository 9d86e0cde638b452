"""Pins. A tenant sees only those that were made with its keys."""

import contextlib
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request

from tierkv.client.wire import pin_to_json
from tierkv.errors import PinError
from tierkv.service import questions
from tierkv.service.bodies import described
from tierkv.service.callers import Caller, RefusalError
from tierkv.service.routes.asking import body_of, caller_of, hub_of, read_prefix

router = APIRouter(prefix="/pins", tags=["pins"])


@contextlib.contextmanager
def _refusing(caller: Caller, status: int) -> Iterator[None]:
    try:
        yield
    except PinError as error:
        raise RefusalError(status, "PinError", caller.told(error)) from None


@router.post("", openapi_extra=described(questions.NewPin))
async def pin(request: Request) -> dict[str, Any]:
    """Keeps a stored prefix in a tier. A pin with the same id is extended, so a request with an id may be repeated."""
    body, caller = body_of(request), caller_of(request)
    question = await body.question(questions.NewPin)
    guest, tokens, scope, _ = await read_prefix(request, body, question)
    scope |= {"tier": question.tier, "pin_id": caller.own_pin(question.id)}
    with _refusing(caller, 409):
        made = await hub_of(request).run(guest.store.pin, tokens, question.strategy(), **scope)
    return pin_to_json(caller.shown(made))


@router.get("")
async def list_pins(request: Request, tenant: str | None = None) -> dict[str, list[dict[str, Any]]]:
    """The pins of one tenant, or all that the key may see."""
    hub, caller = hub_of(request), caller_of(request)
    pins, mark = await hub.run(hub.store.pins, tenant=None if tenant is None else caller.scope(tenant)), caller.pin_mark
    return {"pins": [pin_to_json(caller.shown(pin)) for pin in pins if pin.id.startswith(mark)]}


@router.get("/{pin_id:path}")
async def get_pin(request: Request, pin_id: str) -> dict[str, Any]:
    """One pin."""
    hub, caller = hub_of(request), caller_of(request)
    with _refusing(caller, 404):
        return pin_to_json(caller.shown(await hub.run(hub.store.get_pin, caller.pin_mark + pin_id)))


@router.patch("/{pin_id:path}", openapi_extra=described(questions.Extension))
async def extend_pin(request: Request, pin_id: str) -> dict[str, Any]:
    """Gives a pin a new expiry, which counts from now."""
    hub, caller = hub_of(request), caller_of(request)
    expiry = (await body_of(request).question(questions.Extension)).strategy()
    with _refusing(caller, 404):
        return pin_to_json(caller.shown(await hub.run(hub.store.extend_pin, caller.pin_mark + pin_id, expiry)))


@router.delete("/{pin_id:path}")
async def unpin(request: Request, pin_id: str) -> dict[str, int]:
    """Ends a pin."""
    hub, caller = hub_of(request), caller_of(request)
    with _refusing(caller, 404):
        await hub.run(hub.store.unpin, caller.pin_mark + pin_id)
    return {}
