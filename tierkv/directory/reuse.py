"""Learns how soon blocks of each class are used again, and so what it is worth to keep them.

Time is counted in requests. The order of leaving then depends on the order of requests alone, and a replay gives
the same one as the live store.
"""

from array import array
from bisect import bisect_right
from itertools import repeat
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Table = NDArray[np.float64]

FAMILIES, LEVELS, UNKNOWN = 3, 12, -1
_CLASS_BITS = 16
_CLASS_MASK = 2**_CLASS_BITS - 1
_EVIDENCE = 32  # Reuses to see before anything is believed.
_PRIOR = 4  # The fewest reuses at which a class's own record counts as much as that of its kin.
_HALF_LIFE = 512  # Requests. Greater ages take longer to observe, so they are given twice the age on top.
_SOONEST, _LATEST = 16, 256  # Requests between updates.


class Class(NamedTuple):
    """Each phase is learned apart, and each family within it. The rest are levels, which resemble their neighbours,
    but for the ending. A trait that is `UNKNOWN` makes no difference.
    """

    phase: int
    family: int
    uses: int
    suffix: int
    ending: int
    output: int


def _kernel(size: int) -> Table:
    return 0.5 ** np.subtract.outer(np.arange(size), np.arange(size)) ** 2.0


def _sums_to_end(table: Table) -> Table:
    return table[:, ::-1].cumsum(1)[:, ::-1]


def _prior(seen: Table, expected: Table) -> Table:
    """For each family, the reuses that it takes to move an estimate: many, if its cells differ only by chance."""
    excess = (((seen - expected) ** 2 - expected) / (expected + 1)).sum((1, 2), keepdims=True)
    weight = (expected**2 / (expected + 1)).sum((1, 2), keepdims=True) + _PRIOR
    prior: Table = np.maximum(weight / np.maximum(excess, 1e-6), _PRIOR)
    return prior


class Reuse:
    """A life table. A label is a class with a time of use, and a share is a part of the blocks that got that label.

    Blocks that are still waiting count for the time they have waited, so late reuse is not mistaken for none.
    """

    def __init__(self) -> None:
        self.now = 0
        self.informed = False
        self.forgotten = 0  # The last label to be given up. Nothing is known of blocks as old as that.
        self._edges = np.unique(np.r_[0, np.round(2 ** np.arange(0, 17, 0.5))])
        self._widths = np.diff(self._edges)
        self._classes: dict[Class, int] = {}
        self._outlooks: dict[int, int] = {}
        self._bin_starts: list[float] = self._edges[1:-1].tolist()
        self._waiting: dict[int, float] = {}
        self._ended = array("d")  # Class, age, share and reused share, since the last update.
        self._hits = self._waited = self._counted = np.zeros((0, len(self._widths)))
        self._values: Table | None = None
        self._evidence = self._updated = 0

    def begin(self, kind: Class, outlook: Class | None = None) -> int:
        """The label for blocks that are used now. It is never zero. `outlook` is the class that they will end in."""
        number = self._classes.setdefault(kind, len(self._classes))
        if outlook:
            self._outlooks[number] = self._classes.setdefault(outlook, len(self._classes))
        label = (self.now + 1) << _CLASS_BITS | number
        self._waiting[label] = self._waiting.get(label, 0) + 1
        return label

    def end(self, label: int, share: float, reused: bool) -> None:
        born = (label >> _CLASS_BITS) - 1
        self._ended.extend((label & _CLASS_MASK, self.now - born, share, share * reused))
        if (left := self._waiting.pop(label) - share) > 1e-9:
            self._waiting[label] = left
        if not reused:
            self.forgotten = label
        if len(self._ended) > 64 * _LATEST:
            self._update()

    def tick(self, returning: bool) -> None:
        self.now += 1
        self._evidence += returning
        has_news = len(self._classes) > len(self._hits)
        if self.now - self._updated >= (_SOONEST if has_news else min(max(self.now // 16, _SOONEST), _LATEST)):
            self._update()

    def ages(self, labels: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.now + 1 - (labels >> _CLASS_BITS)

    def _bins(self, ages: NDArray[np.int64]) -> NDArray[np.int64]:
        return self._edges[1:-1].searchsorted(ages, "right")

    def _tally(self, classes: NDArray[np.int64], ages: NDArray[np.int64], shares: Table) -> Table:
        cells, width = classes * len(self._widths) + self._bins(ages), len(self._widths)
        return np.bincount(cells, shares, len(self._classes) * width).reshape(-1, width).astype(float)

    def _time_spent(self, classes: NDArray[np.int64], ages: NDArray[np.int64], shares: Table) -> Table:
        """How long, in all, shares of these ages have spent in each bin of age."""
        reached = self._tally(classes, ages, shares)
        within = self._tally(classes, ages, shares * (ages - self._edges[self._bins(ages)] + 0.5))
        return (_sums_to_end(reached) - reached) * self._widths + within

    def _update(self) -> None:
        ended, self._ended = np.array(self._ended).reshape(-1, 4).T, array("d")
        classes, ages = ended[:2].astype(np.int64)
        labels = np.fromiter(self._waiting, np.int64, len(self._waiting))
        shares = np.fromiter(self._waiting.values(), float, len(labels))
        waiting = self._time_spent(labels & _CLASS_MASK, self.ages(labels), shares)
        hits, waited = self._tally(classes, ages, ended[3]), self._time_spent(classes, ages, ended[2]) + waiting
        kept, old = 0.5 ** ((self.now - self._updated) / (_HALF_LIFE + 2 * self._edges[:-1])), len(self._hits)
        hits[:old] += kept * self._hits
        waited[:old] += kept * self._waited - self._counted
        self._hits, self._waited, self._counted = hits, np.maximum(waited, 0), waiting
        self._updated, self._values, self.informed = self.now, None, self._evidence >= _EVIDENCE

    def _rates(self) -> Table:
        """The rate of reuse by class and age. Most classes are rare, so each trait in turn corrects a common guess."""
        hits, waited, width = self._hits, self._waited, len(self._widths)
        phase, family, *traits = np.array(list(self._classes)[: len(hits)]).T
        family = family + phase * FAMILIES
        near_age, near_level = _kernel(width), _kernel(LEVELS)
        # Knowing nothing, what has waited twice as long is half as likely.
        rates: Table = np.ones_like(hits) / self._edges[1:]
        steps = [("phase", phase, 0), ("family", family, 0), *zip(Class._fields[2:], repeat(family), traits)]
        for name, kin, level in steps:
            is_trait = name not in ("phase", "family")
            if name == "ending" and np.max(level) <= 0:
                continue
            group = kin * LEVELS + np.maximum(level, 0)
            cells, size = (group[:, None] * width + np.arange(width)).ravel(), (family.max() + 1) * LEVELS * width
            seen, expected = (
                np.bincount(cells, table.ravel(), size).astype(float).reshape(-1, LEVELS, width)
                for table in (hits, rates * waited)
            )
            near_seen, near_expected = (t if name == "ending" else near_level @ t for t in (seen, expected))
            prior = _prior(seen.sum(2, keepdims=True), expected.sum(2, keepdims=True)) if is_trait else _PRIOR
            overall = (near_seen.sum(2, keepdims=True) + prior) / (near_expected.sum(2, keepdims=True) + prior)
            prior = _prior(seen, overall * expected) if is_trait else _PRIOR
            by_age = (near_seen @ near_age + prior) / (overall * near_expected @ near_age + prior)
            rates *= np.where(np.c_[level] == UNKNOWN, 1, (overall * by_age).reshape(-1, width)[group])
        return rates

    def _fit(self) -> Table:
        """Hits for each unit of time kept, if a block is kept for the best span from each age on: its Gittins index."""
        risk = np.clip(self._rates() * self._widths, 1e-12, 8)
        hits = np.exp(risk - risk.cumsum(1)) * -np.expm1(-risk)
        kept = hits / risk * self._widths
        values, gain, cost = hits / kept, hits, kept
        for span in range(1, hits.shape[1]):
            gain, cost = gain[:, :-1] + hits[:, span:], cost[:, :-1] + kept[:, span:]
            np.maximum(values[:, :-span], gain / cost, out=values[:, :-span])
        return np.vstack([values, np.full(hits.shape[1], np.inf)])

    def values(self, labels: NDArray[np.int64]) -> Table:
        """What blocks with these labels are worth now. It is infinite for a class that is too new to judge."""
        if self._values is None:
            self._values = self._fit()
        classes = np.minimum(labels & _CLASS_MASK, len(self._values) - 1)
        values: Table = self._values[classes, self._bins(self.ages(labels))]
        return values

    def value(self, label: int) -> float:
        """As `values`, for one."""
        if self._values is None:
            self._values = self._fit()
        age = self.now + 1 - (label >> _CLASS_BITS)
        return float(self._values[min(label & _CLASS_MASK, len(self._values) - 1), bisect_right(self._bin_starts, age)])

    def promise(self, label: int) -> float:
        """What blocks will be worth once their request has ended. It is infinite if that cannot be judged."""
        if not self.informed or label <= self.forgotten:
            return np.inf
        number = label & _CLASS_MASK
        return self.value(label - number + self._outlooks.get(number, number))
