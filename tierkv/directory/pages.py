"""The pages of a memory tier."""

import heapq
import math
from collections.abc import Sequence

from tierkv.spans import Span, Spans


def page_size(block_sizes: Sequence[int], has_spine: bool) -> int:
    """One group's block is one page. Unequal blocks take several smaller ones, so no size starves for a gap."""
    finest = max(min(block_sizes) // 16, max(block_sizes) // 1024)
    common = math.gcd(*block_sizes)
    if common >= finest and not has_spine and (common % 4 == 0 or len(block_sizes) == 1):
        return common
    return -(-max(finest, 1) // 64) * 64


class PagePool:
    """Hands out runs of pages. A block has one run unless the free pages lie apart, so none starves for a gap.

    Of equal runs the lowest goes first, so that a sequence's blocks lie side by side and copy as one.
    """

    def __init__(self, offset: int, page_bytes: int, capacity: int = 0) -> None:
        self.offset, self.page_bytes, self.capacity = offset, page_bytes, capacity
        self.split: dict[int, list[tuple[int, int]]] = {}  # The first page and length of each run of such a block.
        self._top = 0  # No page from here on is in use.
        self._free: dict[int, list[int]] = {}  # For each length, a heap of the first pages of the free runs.
        self._unjoined = 0  # Runs that were freed since neighbours were last joined.

    def cost(self, nbytes: int) -> int:
        return -(-nbytes // self.page_bytes) * self.page_bytes

    def allocate(self, cost: int) -> int:
        """The first page of a new block. The caller has checked that there is room."""
        length = cost // self.page_bytes
        if length in self._free:
            return self._take(length, length)
        if self._top * self.page_bytes + cost <= self.capacity:
            self._top += length
            return self._top - length
        self._join()
        runs = list[tuple[int, int]]()
        while length:
            size = min((size for size in self._free if size >= length), default=0) or max(self._free)
            runs.append((self._take(size, length), min(size, length)))
            length -= runs[-1][1]
        if runs[1:]:
            self.split[runs[0][0]] = runs
        return runs[0][0]

    def _take(self, size: int, wanted: int) -> int:
        first = heapq.heappop(self._free[size])
        if not self._free[size]:
            del self._free[size]
        if wanted < size:
            self._add(first + wanted, size - wanted)
        return first

    def _add(self, first: int, length: int) -> None:
        heapq.heappush(self._free.setdefault(length, []), first)

    def _join(self) -> None:
        """Joins free neighbours, once enough have been freed to pay for the sorting."""
        if rest := self.capacity // self.page_bytes - self._top:
            self._add(self._top, rest)
            self._top += rest
        if 8 * self._unjoined < sum(map(len, self._free.values())):
            return
        runs = sorted((first, length) for length, firsts in self._free.items() for first in firsts)
        self._free, self._unjoined, start, end = {}, 0, runs[0][0], runs[0][0]
        for first, length in runs:
            if first != end:
                self._add(start, end - start)
                start = first
            end = first + length
        self._add(start, end - start)

    def free(self, page: int, cost: int) -> None:
        for run in self.split.pop(page, None) or ((page, cost // self.page_bytes),):
            self._add(*run)
            self._unjoined += 1

    def spans(self, page: int, nbytes: int) -> Spans:
        if page not in self.split:
            return [Span(self.offset + page * self.page_bytes, nbytes)]
        spans = Spans()
        for first, length in self.split[page]:
            spans.append(Span(self.offset + first * self.page_bytes, min(nbytes, length * self.page_bytes)))
            nbytes -= spans[-1].nbytes
        return spans
