"""A warm cache as one file."""

from collections.abc import AsyncGenerator

from fastapi import APIRouter, Request, Response

from tierkv.client.wire import BINARY
from tierkv.core.catalog import Label
from tierkv.errors import InputError
from tierkv.keys import Prefix
from tierkv.service import questions
from tierkv.service.bodies import described
from tierkv.service.hub import Hub
from tierkv.service.routes.asking import body_of, caller_of, chunks, hub_of, read_prefix
from tierkv.service.streams import Streamed
from tierkv.store.archive import Frames, read_archive
from tierkv.store.raw import adopt

router = APIRouter(tags=["shipping"])

_ARCHIVE = {"content": {BINARY: {"schema": {"type": "string", "format": "binary"}}}, "description": "The archive"}


def _of_prefix(hub: Hub, prefix: Prefix) -> list[Label]:
    hub.core.pull(prefix)
    return hub.catalog.of_prefix(prefix)


@router.post(
    "/export", openapi_extra=described(questions.Selection), responses={200: _ARCHIVE}, response_class=Response
)
async def export(request: Request) -> Response:
    """A prefix, a tenant, a model, or all that the key may name. It is encrypted if the service has keys for that."""
    hub, body = hub_of(request), body_of(request)
    question = await body.question(questions.Selection)
    if not question.is_prefix:
        tenants = await hub.run(hub.tenants, caller_of(request), question.tenant, question.cache_salt)
        chosen = await hub.run(hub.catalog.of_scope, question.model, set(tenants))
    elif question.model is not None or question.everything or question.cache_salt is not None:
        raise InputError("Export a prefix, or else a tenant, a model or everything, but not both.")
    else:
        guest, tokens, scope, _ = await read_prefix(request, body, question)
        chosen = await hub.run(lambda: _of_prefix(hub, guest.raw.prefix(tokens, **scope)))
    frames = Frames.new(hub.cache.keyring)

    async def archive() -> AsyncGenerator[bytes]:
        yield frames.head
        for chunk in chunks((label, label.kind.nbytes, number) for number, label in enumerate(chosen)):
            async with hub.sending[caller_of(request)].holding(sum(label.kind.nbytes for label in chunk)):
                yield await hub.run(hub.cache.pack, frames, chunk)
        yield frames.end()

    return Streamed(archive(), BINARY, {"Tierkv-Blocks": str(len(chosen))})


@router.post("/import", openapi_extra={"requestBody": _ARCHIVE | {"required": True}})
async def import_(request: Request) -> dict[str, int]:
    """Stores an archive's blocks. Only the admin may, since a block's key cannot be checked without its tokens."""
    caller_of(request).require_admin()
    hub, body, counts = hub_of(request), body_of(request), {"blocks": 0, "skipped": 0}
    try:
        async for label, data in read_archive(body.read, hub.cache.keyring, hub.max_block):
            counts["blocks" if await hub.run(adopt, hub.core, label, data) else "skipped"] += 1
        await body.end()
    except InputError as error:
        kept = f" The {counts['blocks']:,} blocks before that are whole, and were stored." if counts["blocks"] else ""
        raise InputError(f"{error}{kept}") from None
    return counts
