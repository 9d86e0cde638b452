"""Whether the last tier takes a block: not if that would push out one that is worth more."""

from typing import TYPE_CHECKING

from tierkv.directory.history import History
from tierkv.directory.queues import widen
from tierkv.directory.tier import Tier

if TYPE_CHECKING:
    from tierkv.directory.placement import Placement


class Admission:
    """A tier that feeds a lower one takes everything, since what it declined could not get there in time."""

    def __init__(self, placement: "Placement", history: History) -> None:
        self._placement, self._index, self._history = placement, placement.index, history
        self.optional = bytearray()  # The blocks whose last put let them be declined.
        self._index.on_grow(self._grow)

    def _grow(self, size: int) -> None:
        widen(size, self.optional)

    def declines(self, tier: Tier, block: int, size: int, ahead: int = 0) -> bool:
        """Evicts what is worth less, for up to `ahead` bytes, and says whether more than that is in the way."""
        placement, index, history = self._placement, self._index, self._history
        if not self.optional[block] or tier is not placement.tiers.last or tier.free >= size or index.low[block]:
            return False
        if placement.pinned(block) or (index.first_child[block] and tier.has_any(index.children(block))):
            return False
        worth = history.promise(block)
        while tier.free + tier.leaving_bytes < max(size, ahead):
            if not (victim := tier.order.pop(early_only=False, worth=worth)):
                return bool(tier.order.queues.first()) and tier.free + tier.leaving_bytes < size
            placement.evict(tier, victim)
        return False
