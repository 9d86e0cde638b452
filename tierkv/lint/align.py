"""Finds the gaps in which prompts of one template differ before they agree again.

Prompts walk forward in groups, as down a trie. Where a group's words differ, each prompt looks ahead for a phrase
that it shares with the others. Those that pick the same phrase skip to it and walk on together, and what they
skipped is a gap. The rest part ways by their next word. Prompts only move forward, and each stop costs a prompt a
bounded look ahead, so the work is linear in the log.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tierkv.lint.words import PHRASE, Words

_MAX_GAPS = 16
_LOOK_AHEAD_JOINS = 64
_LOOK_AHEAD_WORDS = 1024
_SHORT_VALUE_WORDS = 32


@dataclass(frozen=True, slots=True)
class Gap:
    """One range of positions for each prompt of a group. They agree on the `fixed` words before it."""

    ranges: list[tuple[int, int]]
    fixed: int


@dataclass(frozen=True, slots=True)
class _Anchor:
    """A phrase that `support` prompts of a group have ahead.

    It `unites` them if their next words differ, and `leads` if it is the very next thing in one of them.
    """

    support: int
    shared_words: int
    unites: bool
    leads: bool


def find_gaps(words: Words, prompts: Sequence[int]) -> Iterator[Gap]:
    groups = [([words.start(prompt) for prompt in prompts], 0, 0)]
    while groups:
        cursors, fixed, gaps = groups.pop()
        if len(cursors) < 2 or gaps == _MAX_GAPS:
            continue
        agreed = _common_words(words, cursors)
        fixed += agreed
        cursors = [at + agreed for at in cursors if at + agreed < words.end(at)]
        rejoined: dict[tuple[int, ...], list[tuple[int, int]]] = defaultdict(list)
        for at, join in _choose_joins(words, cursors, fixed):
            # A field lies inside a message, so prompts line up only if they skip the same messages.
            roles = words.ids[words.part_starts(at, join)].tolist()
            rejoined[(int(words.phrases[join]), *roles)].append((at, join))
        skipping: set[int] = set()
        for ranges in rejoined.values():
            if len({words.ids[at] for at, _ in ranges}) > 1:
                yield Gap(ranges, fixed)
                skipping.update(at for at, _ in ranges)
                groups.append(([join for _, join in ranges], 0, gaps + 1))
        branches = defaultdict(list)
        for at in cursors:
            if at not in skipping:
                branches[int(words.ids[at])].append(at)
        groups += [(branch, fixed, gaps) for branch in branches.values()]


def _common_words(words: Words, cursors: list[int]) -> int:
    starts = np.array(cursors)[:, None]
    agreed, width = 0, 4
    while True:
        window = words.ids.take(starts + np.arange(agreed, agreed + width), mode="clip")
        differs = (window != window[0]).any(axis=0)
        if differs.any():
            return agreed + int(differs.argmax())
        agreed += width
        width = min(2 * width, max(4, 2**20 // len(cursors)))


def _choose_joins(words: Words, cursors: list[int], fixed: int) -> Iterator[tuple[int, int]]:
    """Each cursor that should skip, and where to."""
    if len(set(words.ids[cursors].tolist())) < 2:
        return
    anchors = _find_anchors(words, cursors)
    for at in cursors if anchors else ():
        ahead = [(anchors[phrase], join) for phrase, join in _ahead(words, at).items() if phrase in anchors]
        if not ahead:
            continue
        anchor, join = _best(ahead)
        # Templates may share a header with a field in it, and a long footer. Their bodies are not part of the value.
        reach = min(at + _SHORT_VALUE_WORDS, join - _SHORT_VALUE_WORDS)
        near = [(a, to) for a, to in ahead if at < to <= reach and a.unites and 16 * a.support >= len(cursors)]
        if near:
            anchor, join = _best(near)
        short = join - at <= _SHORT_VALUE_WORDS
        if anchor.unites and (short or _is_long_value(words, (at, join), anchor, len(cursors), fixed)):
            yield at, join


def _best(ahead: list[tuple[_Anchor, int]]) -> tuple[_Anchor, int]:
    """The nearest anchor that as many prompts have as the one that leads to the most shared text."""
    support = max(ahead, key=lambda pair: pair[0].shared_words)[0].support
    return next(pair for pair in ahead if pair[0].support >= support)


def _ahead(words: Words, at: int) -> dict[int, int]:
    """The first join of each phrase, nearest first."""
    joins = words.joins(at, _LOOK_AHEAD_JOINS)
    found: dict[int, int] = {}
    for phrase, join in zip(words.phrases[joins].tolist() if joins else (), joins, strict=True):
        found.setdefault(phrase, join)
    return found


def _find_anchors(words: Words, cursors: list[int]) -> dict[int, _Anchor]:
    support: Counter[int] = Counter()
    first: dict[int, tuple[int, int]] = {}
    uniting, leading = set(), set()
    for at, word in zip(cursors, words.ids[cursors].tolist(), strict=True):
        for phrase, join in _ahead(words, at).items():
            support[phrase] += 1
            if first.setdefault(phrase, (word, join))[0] != word:
                uniting.add(phrase)
            if join == at:
                leading.add(phrase)
    anchors = {}
    for phrase, count in support.items() if uniting else ():
        if count > 1:
            join = first[phrase][1]
            rarer = words.repeats[join : join + _LOOK_AHEAD_WORDS] < count
            length = PHRASE + (int(rarer.argmax()) if rarer.any() else len(rarer))
            anchors[phrase] = _Anchor(count, (count - 1) * length, phrase in uniting, phrase in leading)
    return anchors


def _is_long_value(words: Words, gap: tuple[int, int], anchor: _Anchor, group: int, fixed: int) -> bool:
    """Long text may be a value. It may also be another template, or one of several passages drawn from a pool,
    where the passage that follows it is shared by chance and is not the template's fixed text.
    """
    at, join = gap
    opens_template = words.repeats[at] >= max(3, group / 8)
    minority = 2 * anchor.support <= max(group, words.repeats[join])
    # Inside a template, its own text follows in a good part of the group. At the start, templates are still mixed.
    rarely_followed = anchor.support < (max(6, group / 4) if minority and fixed >= PHRASE else 3)
    from_pool = minority and (anchor.leads or words.repeats[at : join - PHRASE].max() > 1)
    return not (opens_template or rarely_followed or from_pool)
