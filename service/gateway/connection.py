"""The gateway's side of a client's connection."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from fastapi import Request

from tierkv.service.gateway.chat import RefusedError

CLIENT_LEFT = 499
_MAX_BODY_BYTES = 32 * 2**20
_SMALL_BYTES = 2**16  # Less work than handing it to a thread.

_T = TypeVar("_T")


async def read(request: Request, parse: Callable[[bytes], _T]) -> _T:
    body = bytearray()
    async for received in request.stream():
        body += received
        if len(body) > _MAX_BODY_BYTES:
            raise RefusedError(f"A request may take {_MAX_BODY_BYTES // 2**20} MiB.", status=413)
    return parse(bytes(body)) if len(body) < _SMALL_BYTES else await asyncio.to_thread(parse, bytes(body))


def may_recall_and_remember(request: Request) -> tuple[bool, bool]:
    control = ",".join(request.headers.getlist("cache-control")).lower()
    return "no-store" not in control and "no-cache" not in control, "no-store" not in control


async def while_connected(
    request: Request, make: Callable[[Callable[[_T], object]], Coroutine[Any, Any, _T]]
) -> AsyncIterator[_T]:
    """What `make` sends, and then what it returns. It runs as a task of its own, so that a slow reader cannot hold the
    model up, and one that leaves stops it."""
    loop, events = asyncio.get_running_loop(), asyncio.Queue[_T | None]()
    work = asyncio.create_task(make(lambda event: loop.call_soon_threadsafe(events.put_nowait, event)))

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        if not work.cancelling():
            work.cancel()

    watching = asyncio.create_task(watch())
    work.add_done_callback(lambda _: watching.cancel())
    work.add_done_callback(lambda _: events.put_nowait(None))
    try:
        while (event := await events.get()) is not None:
            yield event
    finally:
        if not work.cancelling():
            work.cancel()
    if work.cancelled():
        raise RefusedError("The client has left.", status=CLIENT_LEFT)
    yield work.result()
