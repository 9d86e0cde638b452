"""Where a decoded block goes: to host pages, to the caller's tensor, or to both, each in runs of one length."""

import platform
from typing import NamedTuple

import numpy as np

from tierkv.native.jit import Bytes, Numbers, inner, memmove, signed
from tierkv.native.memory import LINE, stream_line, word_at
from tierkv.sizes import KIB
from tierkv.spans import Spans

_LEAST_STREAMED = 64 * KIB  # A smaller block is better left in the cache.
_PART_BYTES, _LEAST_SKEWED = 16 * KIB, KIB
_AT_START = np.zeros(1, np.int64)
_CAN_STREAM = platform.machine() == "x86_64"  # Elsewhere such stores have other rules of order.


class Target(NamedTuple):
    """Byte `i` of a block belongs at `address + offsets[i // run] + i % run`. The first offset of one run is 0."""

    address: int
    run: int
    offsets: Numbers = _AT_START

    def row(self, nbytes: int, streamed: bool = True) -> tuple[int, int, int, int]:
        """As `scatter` takes it. The memory and the offsets must outlive the row."""
        if self.run * len(self.offsets) < nbytes or (self.run % 2 and len(self.offsets) > 1):
            raise IndexError("The block does not fit its target.")
        streams = streamed and _CAN_STREAM and nbytes >= _LEAST_STREAMED
        return self.address, self.run, self.offsets.ctypes.data if len(self.offsets) > 1 else 0, streams


NOWHERE = (0, 0, 0, 0)


def pages_target(arena: int, spans: Spans, page_bytes: int) -> Target | None:
    """For a block's pages in the arena that starts at an address."""
    if len(spans) > 1:
        return Target(arena, page_bytes, np.concatenate([np.arange(s.offset, s.end, page_bytes) for s in spans]))
    return Target(arena + spans[0].offset, spans[0].nbytes) if spans else None


def whole(out: Bytes) -> Numbers:
    """The one target that is an array."""
    if not (out.flags.c_contiguous and out.flags.writeable):
        raise ValueError("a block needs one run of writable bytes")
    return np.array([Target(out.ctypes.data, out.size).row(out.size, streamed=False)], np.int64)


@inner
def place(target: Numbers, start: int, nbytes: int) -> tuple[int, int, bool]:
    """The address of a block's byte `start`, how many of `nbytes` lie there, and whether to stream those.

    Streaming starts at a line. So where the bytes do not, the answer has only those up to the next one.
    """
    address, run, offsets, streams = target[0], target[1], target[2], target[3]
    address += (word_at((offsets + 8 * (start // run),)) if offsets else 0) + start % run
    size, skew = min(run - start % run, nbytes), -address % LINE
    if streams and skew and not skew % 2 and size > _LEAST_SKEWED:
        return address, skew, False
    return address, size, streams > 0 and not skew


@inner
def scatter(targets: Numbers, start: int, data: Bytes) -> None:
    """Copies a block's bytes from `start` on. They go in parts, so that the second target's come from the cache."""
    source = signed(data.ctypes.data) - start
    for first in range(start, start + data.size, _PART_BYTES):
        for number in range(len(targets)):
            at, end = first, min(first + _PART_BYTES, start + data.size)
            while at < end:
                address, size, streams = place(targets[number], at, end - at)
                lines = size // LINE * LINE if streams else 0
                for i in range(0, lines, LINE):
                    stream_line((address + i, source + at + i))
                if lines < size:
                    memmove(address + lines, source + at + lines, size - lines)
                at += size
