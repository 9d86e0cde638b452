"""KV by token prefix."""

import itertools
from collections.abc import Awaitable, Iterator, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from tierkv.client import wire
from tierkv.client.wire import BINARY
from tierkv.clock import Deadline
from tierkv.directory.storing import Offer
from tierkv.errors import InputError
from tierkv.keys import Prefix, Slot
from tierkv.layout import Layout
from tierkv.native.jit import Bytes
from tierkv.results import Explanation, Hit
from tierkv.service import questions
from tierkv.service.bodies import described
from tierkv.service.routes.asking import body_of, caller_of, chunks, hub_of, read_prefix
from tierkv.service.streams import Streamed, read_ahead
from tierkv.sizes import parse_size
from tierkv.store.arguments import check_deletion
from tierkv.store.prefixes import put_hints

router = APIRouter(tags=["prefixes"])
BLOCKS: dict[int | str, dict[str, Any]] = {200: {"content": {BINARY: {}}, "description": "The blocks, end to end"}}

_QUICK_BLOCKS, _QUICK_TOKENS = 1024, 2**16  # Less work than it is to hand it to a thread and back.
_LONGEST_WAIT = 120.0


def _chunks(layout: Layout, slots: Sequence[Slot]) -> Iterator[list[Slot]]:
    sizes, step = [group.block_bytes for group in layout.groups], layout.block_tokens
    return chunks((slot, sizes[slot.group], (slot.end - 1) // step) for slot in slots)


def _nbytes(layout: Layout, slots: Sequence[Slot]) -> int:
    sizes = [group.block_bytes for group in layout.groups]
    return sum(sizes[slot.group] for slot in slots)


@router.post("/lookup", openapi_extra=described(questions.Lookup), response_model=Hit)
async def lookup(request: Request) -> Response:
    """The longest stored prefix. It changes nothing."""
    hub, body = hub_of(request), body_of(request)
    question = await body.question(questions.Lookup)
    guest, tokens, scope, blocks = await read_prefix(request, body, question)
    asks_below = bool(hub.core.remote) and not question.probe
    if blocks <= _QUICK_BLOCKS and question.hashed <= _QUICK_TOKENS and not asks_below:
        hit = guest.raw.look(tokens, question.probe, **scope)
    else:
        hit = await hub.run(guest.raw.look, tokens, question.probe, **scope)
    return JSONResponse(vars(hit))


@router.post("/load", openapi_extra=described(questions.Load), responses=BLOCKS, response_class=Response)
async def load(request: Request) -> Response:
    """The KV of the longest stored prefix. The headers Tierkv-Tokens and Tierkv-Tiers give its length and origin.

    If a block turns out to be damaged or gone, the answer ends before its Content-Length. What came is right.
    """
    hub, body = hub_of(request), body_of(request)
    question = await body.question(questions.Load)
    guest, tokens, scope, _ = await read_prefix(request, body, question)
    prefix = await hub.run(guest.raw.prefix, tokens, **scope)
    hit = await hub.run(guest.raw.claim, prefix, question.limit, question.have)
    request.app.state.meter.note_load(caller_of(request), max(0, len(tokens) - question.have), hit)
    request.state.loaded_from = hit.by_tier
    slots = wire.hit_slots(guest.store.layout.groups, hit.tokens, question.have)

    def read(chunk: list[Slot], nbytes: int) -> Awaitable[Bytes]:
        return hub.run(guest.raw.read, prefix, chunk, hub.buffers.take(nbytes))

    sized = ((chunk, _nbytes(guest.store.layout, chunk)) for chunk in _chunks(guest.store.layout, slots))
    headers = {
        "Content-Length": str(_nbytes(guest.store.layout, slots)),
        "Tierkv-Tokens": str(hit.tokens),
        "Tierkv-Tiers": ",".join(f"{name}={count}" for name, count in hit.by_tier.items()),
    }
    return Streamed(read_ahead(hub.sending[caller_of(request)], sized, read), BINARY, headers)


def _offered(question: questions.Store, layout: Layout, tokens: int) -> list[Slot]:
    counts = [tokens // group.block_tokens for group in layout.groups]
    runs = [[(0, count)] for count in counts] if question.blocks is None else question.blocks
    if len(runs) != len(counts):
        raise InputError(f"blocks must have an entry for each of the layout's {len(counts)} groups.")
    for group, count in enumerate(counts):
        if (bounds := [*itertools.chain(*runs[group]), count]) != sorted(bounds):
            raise InputError(f"blocks.{group} must be ascending runs within the {count:,} blocks of the tokens.")
    return wire.slots(layout.groups, ((n for run in chosen for n in range(*run)) for chosen in runs))


@router.post("/store", openapi_extra=described(questions.Store, with_blocks=True))
async def store(request: Request) -> dict[str, int]:
    """Stores the blocks that follow the tokens, and says how many of the tokens would now hit."""
    hub, body = hub_of(request), body_of(request)
    question = await body.question(questions.Store)
    guest, tokens, scope, _ = await read_prefix(request, body, question, is_all=False)

    def prepare() -> tuple[Prefix, list[list[Slot]]]:
        slots = _offered(question, guest.store.layout, len(tokens))
        body.expect(_nbytes(guest.store.layout, slots))
        return guest.raw.prefix(tokens, **scope), list(_chunks(guest.store.layout, slots)) or [[]]

    prefix, pieces = await hub.run(prepare)
    hints = put_hints(question.priority, question.prompt_tokens, question.ending, question.admission)
    offer = Offer(prefix, [()] * len(prefix.chains), **hints)
    deadline = Deadline(min(hub.settings.timeout if question.timeout is None else question.timeout, _LONGEST_WAIT))
    for chunk in pieces:
        async with hub.receiving[caller_of(request)].holding(nbytes := _nbytes(guest.store.layout, chunk)):
            data = await body.fill(hub.buffers.take(nbytes), "the blocks")
            if last := chunk is pieces[-1]:
                await body.end()
            stored = await hub.run(guest.raw.write, offer, chunk, data, deadline, last, chunk is pieces[0])
            del data
        if chunk and stored >= chunk[-1].end:  # The time is for waiting, and a long transfer is none.
            deadline.renew()
    return {"tokens": stored}


@router.post("/explain", openapi_extra=described(questions.Prefix))
async def explain(request: Request) -> Explanation:
    """Where the match stops, and why."""
    body = body_of(request)
    guest, tokens, scope, _ = await read_prefix(request, body, await body.question(questions.Prefix))
    return await hub_of(request).run(guest.store.explain, tokens, **scope)


@router.post("/prefetch", openapi_extra=described(questions.Prefetch))
async def prefetch(request: Request) -> Hit:
    """Starts to bring a prefix up to the service's fastest tier."""
    body = body_of(request)
    question = await body.question(questions.Prefetch)
    guest, tokens, scope, _ = await read_prefix(request, body, question)
    return await hub_of(request).run(guest.store.prefetch, tokens, wait=question.wait, **scope)


@router.post("/demote", openapi_extra=described(questions.Demote))
async def demote(request: Request) -> dict[str, int]:
    """Starts to send a prefix down, by default one tier."""
    body = body_of(request)
    question = await body.question(questions.Demote)
    guest, tokens, scope, _ = await read_prefix(request, body, question)
    await hub_of(request).run(guest.store.demote, tokens, to=question.to, **scope)
    return {}


@router.post("/delete", openapi_extra=described(questions.Selection))
async def delete(request: Request) -> dict[str, int]:
    """Removes a prefix and its descendants, a tenant, a model, or everything that the key may name."""
    hub, body, caller = hub_of(request), body_of(request), caller_of(request)
    question = await body.question(questions.Selection)
    model, everything = question.model, question.everything
    if question.is_prefix:
        if question.cache_salt is not None:
            raise InputError("cache_salt stands for all that requests with that salt stored. Leave the prefix out.")
        guest, tokens, scope, _ = await read_prefix(request, body, question)
        count = await hub.run(guest.store.delete, tokens, **scope, model=model, everything=everything)
        return {"blocks": hub.cache.delete_beyond(None, count)}
    named = question.tenant if question.cache_salt is None else ""
    check_deletion(by_tokens=False, narrowed=False, tenant=named, model=model, everything=everything)
    tenants = await hub.run(hub.tenants, caller, question.tenant, question.cache_salt)
    return {"blocks": await hub.run(hub.cache.delete, model, tenants, question.cache_salt is not None)}


@router.post("/resize", openapi_extra=described(questions.Resize))
async def resize(request: Request) -> dict[str, int]:
    """Gives the disk tier another size, with the admin key. Old blocks leave if they must."""
    caller_of(request).require_admin()
    hub, question = hub_of(request), await body_of(request).question(questions.Resize)
    await hub.run(hub.cache.resize, parse_size(question.disk, "disk"))
    return {}


@router.post("/flush")
async def flush(request: Request) -> dict[str, int]:
    """Waits until all that is stored is on the disk, and in any shared tier."""
    hub = hub_of(request)
    await hub.run(hub.store.flush)
    return {}
