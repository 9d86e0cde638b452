"""The adaptive choice among one tier's NORMAL blocks."""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from tierkv.directory.history import History
from tierkv.directory.index import Index
from tierkv.directory.queues import FIRST_BLOCK, NO_BLOCK, Queues

_MARGIN = 0.8  # Estimates are noisy, so recency decides unless they differ clearly.
_BATCHES = 32  # A ranking serves until this part of the tier's runs has left, which spreads its cost.


class Ranking:
    """The queue stays in order of recency, so the blocks with one label lie in it as a run, tail first.

    This picks the run that is worth least, and follows it for as long as no block is needed by a child.
    """

    def __init__(
        self, queues: Queues, history: History, index: Index, has_any: Callable[[Iterable[int]], bool]
    ) -> None:
        self._queues, self._labels, self._reuse = queues, history.labels, history.reuse
        self._index, self._has_any = index, has_any
        self._tails = array("I")  # The first block of each run, among others that `_sift` has yet to drop.
        self._sift_at = 0
        self._ranked: Iterator[tuple[float, int, int]] = iter(())  # Value, block and label, the least first.
        self._turns = self._chosen_at = 0
        self._next = self._label = NO_BLOCK
        self._bar = 0.0  # What a newcomer must be worth, to push out the run that `_next` is in.

    def note(self, blocks: Iterable[int]) -> None:
        """These have just been queued."""
        self._tails.extend(blocks)
        if len(self._tails) > self._sift_at:
            self._sift()

    def _sift(self) -> None:
        blocks, labels = np.array(self._tails), np.frombuffer(self._labels, np.int64)
        before = self._queues.preceding(blocks)
        own = labels[blocks]
        tails = np.unique(blocks[(before != NO_BLOCK) & (labels[before] != own) & (own > self._reuse.forgotten)])
        self._tails = array("I", tails.tobytes())
        self._sift_at = 2 * len(tails) + 4096

    def choose(self, oldest: int, worth: float) -> int:
        """`NO_BLOCK` if it is worth more than `worth`."""
        if not self._reuse.informed or self._labels[oldest] <= self._reuse.forgotten:
            return oldest
        block = self._next
        goes_on = self._labels[block] == self._label and (block == oldest or self._may_leave(block))
        if not goes_on or (worth < math.inf and self._chosen_at != self._reuse.now):
            if self._labels[block] == self._label:
                self.note((block,))  # It is the tail of what is left of its run.
            block = self._least_worth(oldest)
            self._chosen_at, self._bar = self._reuse.now, _MARGIN * self._reuse.value(self._labels[block])
        self._next, self._label = block, self._labels[block]
        if worth < self._bar < math.inf and self._may_leave(block):
            return NO_BLOCK
        self._next = self._queues.following(block)
        return block

    def _may_leave(self, block: int) -> bool:
        free = block >= FIRST_BLOCK and block in self._queues and not self._index.holds[block]
        return free and not (self._index.first_child[block] and self._has_any(self._index.children(block)))

    def _least_worth(self, oldest: int) -> int:
        if self._turns <= 0:
            self._rank()
        self._turns -= 1
        bar = _MARGIN * self._reuse.value(self._labels[oldest])
        for value, block, label in self._ranked:
            if value >= bar:
                break
            if self._labels[block] == label and self._may_leave(block):
                return int(block)
        return oldest

    def _rank(self) -> None:
        self._sift()
        tails = np.array(self._tails)
        labels = np.frombuffer(self._labels, np.int64)[tails]
        # The latest request is spared, so that it makes no odds whether its blocks go down before or after it ends.
        values = np.where(self._reuse.ages(labels) > 0, self._reuse.values(labels), np.inf)
        order = np.lexsort((np.frombuffer(self._index.end, np.uint32)[tails], labels, values))
        self._ranked = zip(values[order], tails[order], labels[order], strict=True)
        self._turns = len(tails) // _BATCHES
