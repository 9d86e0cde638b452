"""Memory for chunks in transit. Fresh pages would cost more than the copy into them."""

import weakref
from collections import deque

import numpy as np

from tierkv.native.jit import Bytes
from tierkv.sizes import MIB

_BUFFER_BYTES, _KEPT = 16 * MIB, 8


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
