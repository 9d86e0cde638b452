"""A bounded memory of the blocks that left, and why."""

from collections import OrderedDict
from typing import NamedTuple

from tierkv.clock import Clock
from tierkv.results import Reason

REMEMBERED = 32_768


class Departure(NamedTuple):
    reason: Reason
    when: float


class Departures:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._left: OrderedDict[bytes, Departure] = OrderedDict()
        self.news: list[bytes] | None = None  # If a driver sets it to a list, each key that leaves is added to it.

    def record(self, key: bytes, reason: Reason) -> None:
        self._left[key] = Departure(reason, self._clock.wall())
        self._left.move_to_end(key)
        if self.news is not None:
            self.news.append(key)
        if len(self._left) > REMEMBERED:
            self._left.popitem(last=False)

    def get(self, key: bytes) -> Departure | None:
        return self._left.get(key)
