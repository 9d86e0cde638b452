"""KV by name, for engines that hash their pages themselves. The pages belong to the key's tenant."""

import contextlib
from collections.abc import AsyncGenerator, Sequence

import numpy as np
import torch
from fastapi import APIRouter, Request, Response

from tierkv.client.wire import BINARY
from tierkv.errors import InputError
from tierkv.layout import Group
from tierkv.native.jit import Bytes
from tierkv.service import questions
from tierkv.service.bodies import described
from tierkv.service.routes.asking import body_of, caller_of, hub_of
from tierkv.service.routes.prefixes import BLOCKS
from tierkv.service.streams import Streamed
from tierkv.sizes import MIB
from tierkv.store.named import NamedStore

router = APIRouter(prefix="/pages", tags=["pages"])

_MAX_BATCH_BYTES = 64 * MIB


def _open(request: Request, question: questions.Pages, moves: bool = True) -> tuple[NamedStore, Group]:
    store = hub_of(request).guest(caller_of(request), question.layout).named
    if question.group >= len(store.layout.groups):
        raise InputError(f"group must be below {len(store.layout.groups)}, not {question.group}.")
    group = store.layout.groups[question.group]
    if moves and len(question.names) > max(1, _MAX_BATCH_BYTES // group.block_bytes):
        raise InputError(f"A batch of several pages may take {_MAX_BATCH_BYTES // MIB} MiB.")
    return store, group


def _pages(data: Bytes, group: Group) -> Sequence[torch.Tensor]:
    dtype, size = getattr(torch, group.dtype_name), group.block_bytes
    return [torch.from_numpy(data[start : start + size]).view(dtype) for start in range(0, len(data), size)]


@router.post("/lookup", openapi_extra=described(questions.Pages))
async def lookup_pages(request: Request) -> dict[str, list[bool]]:
    """Whether each page is stored."""
    question = await body_of(request).question(questions.Pages)
    store, _ = _open(request, question, moves=False)
    return {"stored": await hub_of(request).run(store.has_pages, question.group, question.names)}


@router.post("/load", openapi_extra=described(questions.Pages), responses=BLOCKS, response_class=Response)
async def load_pages(request: Request) -> Response:
    """The pages, up to the first that is missing."""
    question = await body_of(request).question(questions.Pages)
    store, group = _open(request, question)
    allowance, nbytes = hub_of(request).sending[caller_of(request)], len(question.names) * group.block_bytes
    async with contextlib.AsyncExitStack() as held:
        await held.enter_async_context(allowance.holding(nbytes))
        data = np.empty(nbytes, np.uint8)
        count = await hub_of(request).run(store.get_pages, question.group, question.names, _pages(data, group))

        async def found() -> AsyncGenerator[memoryview]:
            yield data.data[: count * group.block_bytes]

        return Streamed(found(), BINARY, {"Content-Length": str(count * group.block_bytes)}, held.pop_all())


@router.post("/store", openapi_extra=described(questions.NewPages, with_blocks=True))
async def store_pages(request: Request) -> dict[str, int]:
    """Stores the pages that follow the JSON, and says how many would now hit, from the first on."""
    body = body_of(request)
    question = await body.question(questions.NewPages)
    store, group = _open(request, question)
    body.expect(nbytes := len(question.names) * group.block_bytes)
    async with hub_of(request).receiving[caller_of(request)].holding(nbytes):
        pages = _pages(await body.read(nbytes, "the pages"), group)
        await body.end()
        stored = await hub_of(request).run(
            store.put_pages, question.group, question.names, pages, after=question.after, linked=question.linked
        )
    return {"pages": stored}
