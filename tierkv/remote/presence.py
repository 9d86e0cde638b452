"""What a server is known to have, for one that takes a request, and a fee, for each name that it is asked about."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from tierkv.clock import Deadline
from tierkv.keys import Prefix
from tierkv.remote.below import Batch, Spot

_TURN_SECONDS, _MOST_KEYS = 1200, 2**18  # A key is believed for one turn at least, and three at most.


class Presence:
    """It only spares the writer questions. No hit relies on it, so a key that is stale costs other stores a miss.

    Keys age in two generations. Many threads use it with no lock: a race loses a key, and so asks once more.
    """

    def __init__(self) -> None:
        self._young, self._old, self._turn = set[bytes](), set[bytes](), Deadline(_TURN_SECONDS)

    def _age(self) -> None:
        if not self._turn.left or len(self._young) >= _MOST_KEYS // 2:
            self._young, self._old = set(), self._young if self._turn.elapsed < 2 * _TURN_SECONDS else set()
            self._turn.renew()

    def note(self, spots: Iterable[Spot], present: Iterable[bool]) -> None:
        self._age()
        for spot, is_there in zip(spots, present, strict=False):
            if is_there:
                self._young.add(spot.key)
            else:
                self._young.discard(spot.key)
                self._old.discard(spot.key)

    def missing(
        self, prefix: Prefix, offered: Sequence[Spot], has: Callable[[Sequence[Spot]], list[bool]], sizes: Iterator[int]
    ) -> list[Spot]:
        """Asks about what is not known, up to the first gap in full attention, past which all counts as missing.

        What follows a gap is new, or else is the next to expire. If all is known it asks about the first block, which
        expires first, and the last, which any deletion of the others takes too.
        """
        self._age()
        todo = [spot for spot in offered if spot.key not in self._young and spot.key not in self._old]
        if not todo:
            if all(has(sorted({offered[0], offered[-1]}))):
                return []
            self.note(todo := list(offered), itertools.repeat(False))
        lost = list[Spot]()
        while todo and (isinstance(prefix, Batch) or not any(prefix.chains[s.chain].kind.chained for s in lost)):
            asked, todo = todo[: (size := next(sizes))], todo[size:]
            self.note(asked, present := has(asked))
            lost += [spot for spot, is_there in zip(asked, present, strict=True) if not is_there]
        return lost + todo
