"""Memory for chunks in transit. Fresh pages would cost more than the copy into them."""

import asyncio
import contextlib
import weakref
from collections import deque
from collections.abc import AsyncIterator

import numpy as np

from tierkv.native.jit import Bytes
from tierkv.sizes import MIB

_BUFFER_BYTES, _KEPT = 16 * MIB, 8
ALLOWED_BYTES = 256 * MIB


class Buffers:
    """A buffer comes back only when the last view of it has gone, so none is reused while a socket still has it."""

    def __init__(self) -> None:
        self._free = deque[Bytes](maxlen=_KEPT)

    def take(self, nbytes: int) -> Bytes:
        """Called from the event loop."""
        if not MIB <= nbytes <= _BUFFER_BYTES:
            return np.empty(nbytes, np.uint8)
        memory = self._free.pop() if self._free else np.empty(_BUFFER_BYTES, np.uint8)
        # Made from a memoryview, so that numpy takes this array, and not `memory`, for the base of its slices.
        lent = np.frombuffer(memory.data, np.uint8, nbytes)
        weakref.finalize(lent, self._free.append, memory)
        return lent


class Allowance:
    """The bytes that one tenant's transfers may hold at once, however slow its clients are. For the event loop."""

    def __init__(self) -> None:
        self._held, self._turn, self._given = 0, asyncio.Lock(), asyncio.Event()

    def try_taking(self, nbytes: int) -> bool:
        if fits := not self._turn.locked() and self._held + nbytes <= ALLOWED_BYTES:
            self._held += nbytes
        return fits

    async def take(self, nbytes: int) -> None:
        """In the order of asking. A chunk larger than the whole allowance goes alone."""
        async with self._turn:
            while self._held and self._held + nbytes > ALLOWED_BYTES:
                self._given.clear()
                await self._given.wait()
            self._held += nbytes

    def give(self, nbytes: int) -> None:
        self._held -= nbytes
        self._given.set()

    @contextlib.asynccontextmanager
    async def holding(self, nbytes: int) -> AsyncIterator[None]:
        await self.take(nbytes)
        try:
            yield
        finally:
            self.give(nbytes)
