"""Numbers the commonest ways in which answers end, whatever they are."""

from collections.abc import Hashable

_LEAST_COUNT = 4
_HALF_LIFE = 1024  # Answers.


class Endings:
    """An engine names an ending by its last tokens, so there is no end to the rare ones. They share number zero."""

    def __init__(self, numbers: int) -> None:
        self._numbers = numbers
        self._counts: dict[Hashable, int] = {}
        self._known: dict[Hashable, int] = {}
        self._seen = 0

    def number(self, ending: Hashable) -> int:
        if ending is None:
            return 0
        self._seen += 1
        if self._seen % _HALF_LIFE == 0:
            self._counts = {name: count // 2 for name, count in self._counts.items() if count > 1}
        count = self._counts[ending] = self._counts.get(ending, 0) + 1
        if ending not in self._known and count >= _LEAST_COUNT:
            if len(self._known) + 1 < self._numbers:
                self._known[ending] = len(self._known) + 1
            elif count > 2 * self._counts.get(rarest := min(self._known, key=lambda e: self._counts.get(e, 0)), 0):
                self._known[ending] = self._known.pop(rarest)
        return self._known.get(ending, 0)
