"""An answer that is sent as it is made."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeVar

from fastapi import Response
from starlette.types import Receive, Scope, Send

from tierkv.service.buffers import Allowance

_Chunk = TypeVar("_Chunk")
_MORE: dict[str, Any] = {"type": "http.response.body", "more_body": True}
_PIECE_BYTES = 2**22  # The event loop is busy while the kernel copies a piece, and lookups wait for it.


class CutShortError(Exception):
    """The answer cannot be finished. Its connection is closed, which is how the client learns of it."""


async def read_ahead(
    allowance: Allowance, chunks: Iterable[tuple[_Chunk, int]], read: Callable[[_Chunk, int], Awaitable[Any]]
) -> AsyncGenerator[memoryview]:
    """Reads each chunk, given with its bytes, while the last is being sent if the allowance has room for both.

    A chunk that comes short is the last.
    """
    todo, started = deque(chunks), deque[tuple[Awaitable[Any], int]]()
    try:
        while todo or started:
            if not started:
                await allowance.take(todo[0][1])
                started.append((read(*todo[0]), todo.popleft()[1]))
            data = memoryview(await started[0][0])
            if todo and allowance.try_taking(todo[0][1]):
                started.append((read(*todo[0]), todo.popleft()[1]))
            yield data
            if len(data) < started[0][1]:
                raise CutShortError
            del data
            allowance.give(started.popleft()[1])
    finally:
        allowance.give(sum(nbytes for _, nbytes in started))


class Streamed(Response):
    """Stops making `chunks` when the client has gone. Each chunk must be left as it is once it has been yielded."""

    def __init__(
        self,
        chunks: AsyncGenerator[bytes | memoryview],
        media_type: str,
        headers: Mapping[str, str] | None = None,
        held: contextlib.AsyncExitStack | None = None,
    ) -> None:
        """`held` is let go of when the answer has ended."""
        self._held = held or contextlib.AsyncExitStack()
        self._chunks, self.status_code, self.media_type, self.background = chunks, 200, media_type, None
        self.init_headers(headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def leaving() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        left = asyncio.create_task(leaving())
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            async with contextlib.aclosing(self._chunks) as chunks:
                async for chunk in chunks:
                    for start in range(0, len(chunk), _PIECE_BYTES):
                        await send(_MORE | {"body": chunk[start : start + _PIECE_BYTES]})
                        await asyncio.sleep(0)
                    del chunk
                    await send(_MORE)  # It waits until the socket has taken the last piece, which holds the chunk.
                    if left.done():
                        return
            await send({"type": "http.response.body"})
        except CutShortError:
            pass
        finally:
            left.cancel()
            await self._held.aclose()
