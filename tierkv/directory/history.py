"""A bounded memory of requests, which sorts their blocks into classes and sees which of them come back.

It is kept apart from what is stored. A block that was evicted too soon still teaches that it was, and one history
serves tiers of every size.
"""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

from tierkv.directory.endings import Endings
from tierkv.directory.queues import widen
from tierkv.directory.reuse import LEVELS, UNKNOWN, Class, Reuse
from tierkv.keys import Prefix

STRETCHES = 16_384
_OPENING, _FOLLOWING, _SHARED = range(3)
_AWAITED, _UNANSWERED, _ANSWERED, _ANSWERING = range(4)


class Stage(IntEnum):
    """The calls of one request come in this order. One that follows an earlier stage is taken to go on with it."""

    PREFETCH = 0
    LOAD = 1
    PUT = 2
    FINISH = 3


class Visit(NamedTuple):
    """One call on behalf of a request. `prompt` and `output` count tokens, where the caller knows them."""

    stage: Stage
    prefix: Prefix
    prompt: int | None = None
    output: int | None = None
    ending: Hashable = None


class _Request(NamedTuple):
    stage: Stage
    prompt: int | None
    tokens: int
    known: int  # The tokens that earlier requests had too.
    ending: int


@dataclass(slots=True, eq=False)
class _Stretch:
    """Blocks in a row with the same past. A few are marked, most densely at the ends, where sequences part.

    `marks` has their keys, and `ends` the start and then their positions. A later request takes over those that it
    shares, and leaves the rest.
    """

    request: _Request
    label: int
    uses: int
    shared: bool
    blocks: int
    prompt_end: int
    marks: list[bytes]
    ends: list[int]


@dataclass(slots=True)
class _Part:
    """A stretch of the request at hand. `uses` counts the requests before it."""

    end: int
    uses: int
    shared: bool = True


def _level(count: int) -> int:
    return min(count.bit_length(), LEVELS - 1)


class History:
    def __init__(self) -> None:
        self.reuse = Reuse()
        self.labels = array("q")  # Of each block's last use. Zero if that was before this history began.
        self._endings = Endings(LEVELS)
        self._marks: dict[bytes, _Stretch] = {}
        self._stretches: OrderedDict[_Stretch, None] = OrderedDict()

    def grow(self, size: int) -> None:
        widen(size, self.labels)

    def promise(self, block: int) -> float:
        return self.reuse.promise(self.labels[block])

    def record(self, visit: Visit, blocks: Iterable[tuple[int, int]]) -> None:
        """Learns from a call, and labels the blocks that it uses. Each comes after the token at which it ends."""
        keys, size = visit.prefix.anchor.keys, visit.prefix.anchor.group.block_tokens
        if not keys:
            return
        marks = self._marks
        seen = {key: end for end, key in enumerate(keys, 1) if key in marks}
        found = {marks[key]: end for key, end in seen.items()}
        last, known = max(found.items(), key=lambda item: item[1], default=(None, 0))
        goes_on = last is not None and _goes_on(visit, last.request)
        if not goes_on:
            self.reuse.tick(returning=bool(found))
        known = last.request.known if last and goes_on else known * size
        request = _Request(visit.stage, visit.prompt, visit.prefix.tokens, known, self._endings.number(visit.ending))
        parts = self._divide(visit, seen, found, goes_on)
        ends = [part.end for part in parts]
        stretches = [self._mark(visit, request, start, part) for start, part in zip([0, *ends], parts, strict=False)]
        last_tokens, labels = [end * size for end in ends[:-1]], [stretch.label for stretch in stretches]
        for end, block in blocks:
            self.labels[block] = labels[bisect_left(last_tokens, end)]
        while len(self._stretches) > STRETCHES:
            oldest = next(iter(self._stretches))
            self._take(oldest, len(oldest.marks), reused=False)

    def label(self, prefix: Prefix, blocks: Iterable[tuple[int, int]]) -> None:
        """As `record`, for a call that is on record already."""
        size, marks = prefix.anchor.group.block_tokens, self._marks
        known = [(end * size, marks[key].label) for end, key in enumerate(prefix.anchor.keys, 1) if key in marks]
        for end, block in blocks if known else ():
            self.labels[block] = known[min(bisect_left(known, (end,)), len(known) - 1)][1]

    def _divide(self, visit: Visit, seen: Container[bytes], found: dict[_Stretch, int], goes_on: bool) -> list[_Part]:
        """Takes over what a request shares. Its last part is its own, unless it is all the head of other sequences."""
        keys, parts = visit.prefix.anchor.keys, list[_Part]()
        for stretch, end in sorted(found.items(), key=lambda item: item[1]):
            # Pages that an engine names may come in any order, so the last to be seen need not be the furthest.
            count = max(number for number, key in enumerate(stretch.marks, 1) if key in seen)
            reached = self._take(stretch, count, reused=True)
            uses = stretch.uses + (not goes_on and visit.stage <= stretch.request.stage)
            if parts:
                parts[-1].shared = True
            parts.append(_Part(end, uses, stretch.shared or reached < stretch.prompt_end))
        if parts and not parts[-1].shared:
            parts[-1].end = len(keys)
        elif not parts or parts[-1].end < len(keys):
            parts.append(_Part(len(keys), 0, shared=False))
        return [*(part for part, after in pairwise(parts) if not _alike(part, after)), parts[-1]]

    def _take(self, stretch: _Stretch, count: int, reused: bool) -> int:
        """Ends the wait of a stretch's blocks up to its `count`th mark, and returns where that is."""
        start, end = stretch.ends[0], stretch.ends[count]
        self.reuse.end(stretch.label, (end - start) / stretch.blocks, reused)
        for key in stretch.marks[:count]:
            del self._marks[key]
        del stretch.marks[:count], stretch.ends[:count]
        if not stretch.marks:
            del self._stretches[stretch]
        return end

    def _mark(self, visit: Visit, request: _Request, start: int, part: _Part) -> _Stretch:
        anchor, end = visit.prefix.anchor, part.end
        prompt = visit.prefix.tokens if visit.prompt is None else visit.prompt
        prompt_end = min(prompt // anchor.group.block_tokens, end)
        steps = [4**power for power in range(((end - start).bit_length() + 1) // 2)]
        wanted = {end, prompt_end, *(start + step for step in steps), *(end - step for step in steps)}
        ends = sorted(position for position in wanted if position > start)
        kind = _classify(visit, request, part, max(prompt - request.known, 0), 2 * (end - start) > len(anchor.keys))
        # While an answer is on its way, its end is about to use the blocks again. That says nothing of their worth.
        outlook = kind._replace(phase=_ANSWERED, ending=UNKNOWN, output=UNKNOWN) if kind.phase == _ANSWERING else None
        label = self.reuse.begin(kind, outlook)
        marks = [anchor.keys[position - 1] for position in ends]
        stretch = _Stretch(request, label, part.uses, part.shared, end - start, prompt_end, marks, [start, *ends])
        self._marks.update(dict.fromkeys(marks, stretch))
        self._stretches[stretch] = None
        return stretch


def _goes_on(visit: Visit, earlier: _Request) -> bool:
    """Whether a call is for the same request as an earlier one: a later stage, or more after the same prompt."""
    same_prompt = visit.prompt is not None and visit.prompt == earlier.prompt
    return visit.stage > earlier.stage or (same_prompt and visit.prefix.tokens > earlier.tokens)


def _alike(part: _Part, after: _Part) -> bool:
    return part.uses == after.uses or (after.shared and _level(part.uses) == _level(after.uses))


def _classify(visit: Visit, request: _Request, part: _Part, suffix: int, is_bulk: bool) -> Class:
    if visit.stage < Stage.PUT:
        phase = _AWAITED
    elif visit.output is None and visit.ending is None:
        phase = _UNANSWERED if visit.prompt is None else _ANSWERING
    else:
        phase = _ANSWERED
    family = _SHARED if part.shared else _FOLLOWING if part.uses else _OPENING
    if part.shared and not is_bulk:  # A system prompt's future does not depend on the last question put to it.
        return Class(phase, family, _level(part.uses), 0, 0, 0)
    output = _level((visit.output or 0) // 4)
    return Class(phase, family, _level(part.uses), _level(suffix // 256), request.ending, output)
