"""What the routes have in common."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from fastapi import Request

from tierkv.errors import InputError
from tierkv.keys import Tokens
from tierkv.service.bodies import Body
from tierkv.service.callers import Caller
from tierkv.service.hub import Guest, Hub
from tierkv.service.questions import Scoped
from tierkv.sizes import MIB

CHUNK_BYTES = 8 * MIB
MAX_BLOCKS = 2**19
_MAX_HASHED = 2**26
_CHUNK_BLOCKS = 1024

_T = TypeVar("_T")


class Asked(NamedTuple):
    """A prefix, with `scope` as the keywords of the store's methods."""

    guest: Guest
    tokens: Tokens
    scope: dict[str, Any]
    blocks: int


def hub_of(request: Request) -> Hub:
    hub: Hub = request.app.state.hub
    return hub


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["state"]["caller"]
    return caller


def body_of(request: Request) -> Body:
    return Body(request.stream(), request.headers)


async def read_prefix(request: Request, body: Body, question: Scoped, is_all: bool = True) -> Asked:
    """`is_all` says that the body must end with the tokens."""
    if question.layout is None or question.tokens is None:
        raise InputError("A prefix needs both layout and tokens.")
    caller, count = caller_of(request), question.count
    guest = hub_of(request).guest(caller, question.layout)
    if (blocks := sum(count // group.block_tokens for group in guest.raw.keys.groups)) > MAX_BLOCKS:
        raise InputError(f"A prefix may have {MAX_BLOCKS:,} blocks, and these {count:,} tokens make {blocks:,}.")
    if question.hashed > _MAX_HASHED:
        raise InputError(f"{count:,} tokens and {len(question.media):,} media are too much for so many groups.")
    tokens = await body.tokens(question)
    if is_all:
        await body.end()
    scope = {"tenant": caller.scope(question.tenant or ""), "adapter": question.adapter, "media": question.hashes()}
    return Asked(guest, tokens, scope, blocks)


def chunks(items: Iterable[tuple[_T, int, int]]) -> Iterator[list[_T]]:
    """Runs of about `CHUNK_BYTES`, from (item, its bytes, its step). Items of one step stay together."""
    run, nbytes, last = list[_T](), 0, 0
    for item, size, step in items:
        if (nbytes >= CHUNK_BYTES or len(run) >= _CHUNK_BLOCKS) and step != last:
            yield run
            run, nbytes = [], 0
        run.append(item)
        nbytes, last = nbytes + size, step
    if run:
        yield run
