"""Where a block's bytes lie in an arena, or in a strided tensor."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Span(NamedTuple):
    offset: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


Spans = list[Span]


def run_axes(shape: Sequence[int], strides: Sequence[int], item_bytes: int) -> tuple[int, list[tuple[int, int]]]:
    """The bytes of a tensor's contiguous runs, and the length and the stride in bytes of each axis over them."""
    run = item_bytes
    axes = [(length, stride * item_bytes) for length, stride in zip(shape, strides, strict=True) if length > 1]
    while axes and axes[-1][1] == run:
        run *= axes.pop()[0]
    return run, axes


@lru_cache(maxsize=32)
def strided_runs(
    shape: tuple[int, ...], strides: tuple[int, ...], item_bytes: int, least: int
) -> tuple[int, NDArray[np.int64]]:
    """The bytes of a tensor's contiguous runs, and the offset of each. No offsets for runs shorter than `least`."""
    run, axes = run_axes(shape, strides, item_bytes)
    offsets = np.zeros(1, np.int64)
    if run < least:
        return run, offsets[:0]
    for length, stride in axes:
        offsets = np.add.outer(offsets, np.arange(length) * stride).ravel()
    return run, offsets


def cut(spans: Spans, start: int, nbytes: int) -> Spans:
    """Where some of a block's bytes lie."""
    found = []
    for span in spans:
        if nbytes > 0 and start < span.nbytes:
            found.append(Span(span.offset + start, min(nbytes, span.nbytes - start)))
            nbytes -= found[-1].nbytes
        start = max(0, start - span.nbytes)
    return found
