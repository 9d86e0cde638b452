"""Cuts the gaps of a log into fields, and rewrites a prompt with fields moved last."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from tierkv.lint.align import Gap, find_gaps
from tierkv.lint.words import Words
from tierkv.traces.prompt import Prompt, common_length

_CONTEXT_WORDS = 8
_MAX_LABEL_WORDS = 128
_SHORT_GAP_WORDS = 64
_LABEL = re.compile(r"[^\W\d]|[\n|;]")
_INSIDE_DATE = re.compile(r"[\W\d]*(?:(?:Jan|Feb|Mar|Apr|May|Ju[nl]|Aug|Sep|Oct|Nov|Dec)[a-z]*|[AP]M)[\d ,]*")

_Ranges: TypeAlias = list[tuple[int, int]]


class Span(NamedTuple):
    """Characters of one part of a prompt."""

    part: int
    start: int
    end: int


@dataclass(frozen=True, slots=True)
class Site:
    """A place in a template: a message, and the fixed text on both sides."""

    role: str
    number: int
    before: str
    after: str


@dataclass(frozen=True, slots=True)
class Field:
    """`spans` maps the index of each prompt that has the field to its value there."""

    site: Site
    spans: dict[int, Span]


def find_fields(prompts: Sequence[Prompt]) -> list[Field]:
    """Every place where prompts of a template differ, whether or not that costs reuse."""
    words = Words(prompts)
    scopes = defaultdict(list)
    for index, prompt in enumerate(prompts):
        scopes[prompt.scope].append(index)
    sites: dict[Site, dict[int, Span]] = defaultdict(dict)
    afters: dict[Site, str] = {}
    for members in scopes.values():
        for gap in find_gaps(words, members):
            for found, ranges in _fields_of(gap, words, prompts):
                # A header that several templates share holds one field, whatever follows it.
                site = replace(found, after="") if found.before else found
                afters[site] = _common_start(afters.get(site, found.after), found.after)
                for start, end in ranges:
                    index, part, offset = words.locate(start)
                    sites[site].setdefault(index, Span(part, offset, words.locate(end)[2]))
    return [Field(replace(site, after=afters[site]), dict(sorted(spans.items()))) for site, spans in sites.items()]


def value_of(prompt: Prompt, span: Span) -> str:
    return prompt.parts[span.part].text[span.start : span.end].strip()


def move_last(prompt: Prompt, spans: Iterable[Span]) -> Prompt:
    """Cuts the values out and puts them at the end of the last message, in their order, each on a new line."""
    ordered = sorted(spans)
    texts = [part.text for part in prompt.parts]
    for part, start, end in reversed(ordered):
        texts[part] = texts[part][:start] + texts[part][end:]
    texts[-1] += "".join(f"\n{value}" for span in ordered if (value := value_of(prompt, span)))
    parts = (old if old.text is new else replace(old, text=new) for old, new in zip(prompt.parts, texts, strict=True))
    return replace(prompt, parts=tuple(parts))


def _common_start(one: str, other: str) -> str:
    return one[: common_length(one, other)]


def _fields_of(gap: Gap, words: Words, prompts: Sequence[Prompt]) -> Iterator[tuple[Site, _Ranges]]:
    pieces = [piece for ranges in _cut_at_messages(gap.ranges, words) for piece in _cut_at_labels(ranges, words)]
    # The group's first prompt speaks for all of them: the text around the pieces is the same in each.
    floor = gap.ranges[0][0] - gap.fixed
    for number, ranges in enumerate(pieces):
        start, end = ranges[0]
        ceiling = pieces[number + 1][0][0] if number + 1 < len(pieces) else end + _CONTEXT_WORDS
        left = max(floor, start - _CONTEXT_WORDS)
        left = max([left, *(at + 1 for at in words.part_starts(left, start))])
        right = min([ceiling, end + _CONTEXT_WORDS, *words.part_starts(end, end + _CONTEXT_WORDS)])
        index, part_index, _ = words.locate(start)
        part = prompts[index].parts[part_index]
        yield Site(part.role, part.number, words.text(left, start), words.text(end, right)), ranges
        floor = end


def _cut_at_messages(ranges: _Ranges, words: Words) -> Iterator[_Ranges]:
    edges = [[start - 1, *words.part_starts(start, end), end] for start, end in ranges]
    for column in zip(*map(pairwise, edges), strict=True):
        yield [(start + 1, end) for start, end in column]


def _cut_at_labels(ranges: _Ranges, words: Words) -> Iterator[_Ranges]:
    """Fields that stand close together share a gap. A word that each prompt has once in it tells them apart."""
    once: dict[int, int] | None = None
    for start, end in ranges:
        counts = Counter(words.ids[start:end].tolist())
        once = {word: 1 for word in (counts if once is None else once) if counts[word] == 1}
        if not once:
            break
    # In long text, a word or two in common are chance.
    shortest = 1 if all(end - start <= _SHORT_GAP_WORDS for start, end in ranges) else 3
    for word in list(once or ())[:_MAX_LABEL_WORDS]:
        halves = _cut_at(word, ranges, words)
        if halves is None:
            continue
        left, right = halves
        label = words.text(left[0][1], right[0][0])
        if right[0][0] - left[0][1] >= shortest and _LABEL.search(label) and not _INSIDE_DATE.fullmatch(label):
            yield from _varying(left, words)
            ranges = right
    yield from _varying(ranges, words)


def _cut_at(word: int, ranges: _Ranges, words: Words) -> tuple[_Ranges, _Ranges] | None:
    """What stands before and after the common text around `word`. None if an earlier cut has passed the word."""
    left, right = [], []
    for start, end in ranges:
        found = (words.ids[start:end] == word).nonzero()[0]
        if not len(found):
            return None
        left.append((start, start + int(found[0])))
        right.append((start + int(found[0]), end))
    return _trim_end(left, words), _trim_start(right, words)


def _varying(ranges: _Ranges, words: Words) -> Iterator[_Ranges]:
    ranges = _trim_end(_trim_start(ranges, words), words)
    if any(start < end for start, end in ranges):
        yield ranges


def _trim_start(ranges: _Ranges, words: Words) -> _Ranges:
    ids, first, same = words.ids, ranges[0][0], 0
    while all(start + same < end and ids[start + same] == ids[first + same] for start, end in ranges):
        same += 1
    return [(start + same, end) for start, end in ranges]


def _trim_end(ranges: _Ranges, words: Words) -> _Ranges:
    ids, last, same = words.ids, ranges[0][1] - 1, 0
    while all(start < end - same and ids[end - 1 - same] == ids[last - same] for start, end in ranges):
        same += 1
    return [(start, end - same) for start, end in ranges]
