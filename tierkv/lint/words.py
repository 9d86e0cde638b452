"""The whole log as one array of words, with an index of the phrases that recur in it."""

import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from tierkv.traces.prompt import Prompt
from tierkv.traces.tokens import UNSPACED

# Text counts as shared from this many words on. Unrelated prompts seldom agree for so long.
PHRASE = 12

# A time, an address or an id is one word, so that a field is a whole value and not only the digits that change.
_LETTERS = rf"[^\W{UNSPACED}]++"
_WORD = re.compile(rf"[^\S\n]*+(?:{_LETTERS}(?:(?:[-./@+']|(?<=\d):(?=\d)){_LETTERS})*+|\S|\n|\Z)")
_CHUNK = 2**16


class Words:
    """Positions run through all prompts. Each part opens with a word for its role, and each prompt closes with a
    word of its own, so no shared phrase runs from one prompt into the next.

    `ids[p]` is the word at a position, `phrases[p]` a hash of the `PHRASE` words from there, and `repeats[p]` how
    often that phrase occurs. A join is a position whose phrase occurs elsewhere after another word: the place
    where two prompts agree again after they differed.
    """

    def __init__(self, prompts: Sequence[Prompt]) -> None:
        self._prompts = prompts
        self._starts, self._part_starts, self._offsets = array("q"), array("q"), array("I")
        ids = array("I")
        split = lru_cache(maxsize=256)(_split)
        for number, prompt in enumerate(prompts):
            self._starts.append(len(ids))
            for part in prompt.parts:
                self._part_starts.append(len(ids))
                part_ids, offsets = split(part.role, part.text)
                ids.frombytes(part_ids)
                self._offsets += offsets
            ids.append(number)
            self._offsets.append(len(prompt.parts[-1].text))
        self._starts.append(len(ids))
        self.ids = np.frombuffer(ids, np.uint32)
        self.phrases = _hash_phrases(self.ids)
        self.repeats, self._joins = _index_phrases(self.ids, self.phrases)

    def start(self, prompt: int) -> int:
        return self._starts[prompt]

    def end(self, position: int) -> int:
        """The position of the word that closes this prompt."""
        return self._starts[bisect_right(self._starts, position)] - 1

    def joins(self, position: int, limit: int) -> list[int]:
        """The next joins of this prompt."""
        first = bisect_left(self._joins, position)
        return self._joins[first : min(first + limit, bisect_left(self._joins, self.end(position)))].tolist()

    def part_starts(self, start: int, end: int) -> list[int]:
        return self._part_starts[bisect_left(self._part_starts, start) : bisect_left(self._part_starts, end)].tolist()

    def locate(self, position: int) -> tuple[int, int, int]:
        """The prompt, the part and the character offset just after the word that precedes `position`."""
        prompt = bisect_right(self._starts, position) - 1
        following = bisect_left(self._part_starts, position)
        part = following - 1 - bisect_left(self._part_starts, self._starts[prompt])
        if following < len(self._part_starts) and self._part_starts[following] == position:
            return prompt, part, len(self._prompts[prompt].parts[part].text)
        return prompt, part, self._offsets[position]

    def text(self, start: int, end: int) -> str:
        """The text between two positions of one part."""
        prompt, part, offset = self.locate(start)
        return self._prompts[prompt].parts[part].text[offset : self.locate(end)[2]]


def _split(role: str, text: str) -> tuple[bytes, "array[int]"]:
    words = _WORD.findall(text)[:-1]  # The last match is the empty one at the end.
    ids = np.array([hash((role,)), *map(hash, words)], np.int64).astype(np.uint32)
    return ids.tobytes(), array("I", [0, *accumulate(map(len, words), initial=0)][:-1])


def _hash_phrases(ids: NDArray[np.uint32]) -> NDArray[np.uint64]:
    phrases = np.zeros(len(ids), np.uint64)
    for start in range(0, len(ids), _CHUNK):
        chunk = phrases[start : start + _CHUNK]
        for shift in range(start, start + PHRASE):
            following = ids[shift : shift + len(chunk)]
            chunk[: len(following)] += following
            chunk *= np.uint64(0x9E3779B97F4A7C15)
    return phrases


def _index_phrases(ids: NDArray[np.uint32], phrases: NDArray[np.uint64]) -> tuple[NDArray[np.uint32], "array[int]"]:
    repeats = np.zeros(len(ids), np.uint32)
    is_join = np.zeros(len(ids), bool)
    # Sorting takes several times the memory of what is sorted, so it takes a sixteenth of the phrases at a time.
    buckets = phrases.view(np.uint8)[7::8] >> 4
    for bucket in range(16):
        at = np.flatnonzero(buckets == bucket)
        if not len(at):
            continue
        at = at[np.argsort(phrases[at])]
        ordered, before = phrases[at], ids[at - 1]
        firsts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])
        counts = np.diff(firsts, append=len(at))
        repeats[at] = np.repeat(counts, counts)
        is_join[at] = np.repeat(np.minimum.reduceat(before, firsts) != np.maximum.reduceat(before, firsts), counts)
    return repeats, array("q", np.flatnonzero(is_join).astype(np.int64).tobytes())
