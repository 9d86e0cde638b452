"""The offline bound: the block whose next use is farthest leaves first."""

import heapq
from collections.abc import Mapping

from tierkv.directory.index import Index
from tierkv.directory.queues import NO_BLOCK


class FarthestFirst:
    """Stands in for a tier's `LeavingOrder`. It knows the future, so it has no use for priorities."""

    def __init__(self, index: Index, next_use: Mapping[bytes, int]) -> None:
        self._index, self._next_use = index, next_use
        self._heap: list[tuple[int, int, bool, int]] = []
        self._entries: dict[int, tuple[int, int, bool, int]] = {}

    def grow(self, size: int) -> None:
        pass

    def push(self, block: int, early: bool = False) -> None:
        index = self._index
        entry = -self._next_use.get(index.key[block], 0), -index.end[block], index.kind[block].chained, block
        if self._entries.get(block) != entry:
            self._entries[block] = entry
            heapq.heappush(self._heap, entry)
            if len(self._heap) > 2 * len(self._entries) + 1024:
                self._heap = sorted(self._entries.values())

    def push_recent(self, blocks: list[int]) -> None:
        for block in blocks:
            self.push(block)

    def push_before(self, block: int, parent: int) -> None:
        self.push(block)

    def put_back(self, block: int) -> None:
        if block not in self._entries:
            self.push(block)

    def pop(self, early_only: bool, worth: float = 0) -> int:
        while self._heap:
            entry = heapq.heappop(self._heap)
            if self._entries.get(block := entry[-1]) is entry:
                del self._entries[block]
                return block
        return NO_BLOCK

    def discard(self, block: int) -> None:
        self._entries.pop(block, None)
