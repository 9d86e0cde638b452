"""The order in which blocks leave one tier."""

import math

import numpy as np
from numpy.typing import NDArray

from tierkv.directory.queues import Queues, view, widen
from tierkv.directory.ranking import Ranking


class LeavingOrder:
    """LOW blocks and blocks whose pin has ended, first in first out; then the rest, by recency or by a `ranking`.

    A block that is popped but cannot leave yet is simply left out, and `put_back` later. So no search ever walks
    past the same pinned, held or needed block twice.
    """

    def __init__(self) -> None:
        self.queues = Queues()
        self.ranking: Ranking | None = None
        self._early = bytearray()

    def grow(self, size: int) -> None:
        self.queues.grow(size)
        widen(size, self._early)

    def push(self, block: int, early: bool) -> None:
        self._early[block] = early
        self.queues.push(block, Queues.EARLY if early else Queues.LATE)
        if self.ranking and not early:
            self.ranking.note((block,))

    def fill(self, blocks: NDArray[np.int64], early: NDArray[np.bool_]) -> None:
        """As a `push` of each to an empty order. They have no history, so a ranking has nothing to note."""
        view(self._early)[blocks] = early
        self.queues.fill(blocks[early], Queues.EARLY)
        self.queues.fill(blocks[~early], Queues.LATE)

    def push_recent(self, blocks: list[int]) -> None:
        for block in blocks:
            self._early[block] = False
        self.queues.extend(blocks, Queues.LATE)
        if self.ranking:
            self.ranking.note(blocks)

    def push_before(self, block: int, parent: int) -> None:
        """Queues a NORMAL block to leave just ahead of its parent, if that is waiting among the NORMAL ones."""
        self._early[block] = False
        self.queues.push(block, parent if parent in self.queues and not self._early[parent] else Queues.LATE)
        if self.ranking:
            self.ranking.note((block,))

    def put_back(self, block: int) -> None:
        if block not in self.queues:
            self.queues.push_front(block, Queues.EARLY if self._early[block] else Queues.LATE)
            if self.ranking:
                self.ranking.note((block,))

    def pop(self, early_only: bool, worth: float = math.inf) -> int:
        """The next to leave, unless a ranking finds it worth more than `worth`."""
        block = self.queues.first(early_only)
        if block and self.ranking and not self._early[block]:
            block = self.ranking.choose(block, worth)
        if block:
            self.queues.discard(block)
        return block

    def discard(self, block: int) -> None:
        self.queues.discard(block)
