"""Differences between two English texts that change the answer and that an embedding barely sees."""

from collections.abc import Callable
from difflib import SequenceMatcher
from itertools import combinations, pairwise
from typing import NamedTuple

from tierkv.responses import english
from tierkv.responses.wording import NEGATIONS, PREPOSITIONS, Wording, roots

_OPPOSITES = [[roots(side) for side in pair.split("/")] for pair in english.OPPOSITES.split(";")]
_LIKE_PREPOSITIONS = [roots(group) for group in english.PREPOSITIONS.split(";")]
_ARTICLES = roots(english.ARTICLES)
_UNSEEN = _ARTICLES | roots(english.AUXILIARIES)
_BINDERS = roots("many which only")
_OPENS_NOUN = _ARTICLES | PREPOSITIONS - {"to"}
_FOLLOWS_HEAD = _UNSEEN | roots("of to for that i you")
_VAGUE, _OPENS_ASIDE = roots(english.VAGUE), roots(english.ASIDES)
_PERSONS = roots("i you")


def _literals(one: Wording, other: Wording) -> bool:
    return one.literals != other.literals


def _names(one: Wording, other: Wording) -> bool:
    return bool((one.names | other.names) & (set(one.tokens) ^ set(other.tokens)))


def _material(one: Wording, other: Wording) -> bool:
    """What is quoted, or follows a colon or a line break, is the thing to work on: its every character counts."""
    return one.material != other.material


def _negation(one: Wording, other: Wording) -> bool:
    """Each negation must stand in the same clause, before the same words."""
    shared = one.content & other.content - NEGATIONS

    def negated(text: Wording) -> list[tuple[list[str], list[str]]]:
        found = []
        for clause in text.clauses:
            # "Why doesn't it start" and "why does it not start" are one question.
            anywhere = "why" in clause and not {"to", "that"} & set(clause) and shared.isdisjoint(("all", "only"))
            for at in (at for at, word in enumerate(clause) if word in NEGATIONS):
                after = clause if anywhere else clause[at:]
                found.append((sorted(shared.intersection(clause)), sorted(shared.intersection(after))))
        return sorted(found)

    return negated(one) != negated(other)


def _opposites(one: Wording, other: Wording) -> bool:
    ours, theirs = set(one.words) - set(other.words), set(other.words) - set(one.words)
    if any(ours & left and theirs & right for left, right in _OPPOSITES):
        return True
    return any(prefix + word in theirs for word in ours for prefix in english.PREFIXES if len(word) > 2)


def _tense(one: Wording, other: Wording) -> bool:
    """Only where the words are the same, since "who wrote it" and "who is its author" are one question."""
    is_reworded = not all(word.startswith(tuple(other.content)) for word in one.content)
    return one.is_past != other.is_past and not is_reworded


def _edit(one: Wording, other: Wording) -> bool:
    """Much the same sentence with another word in it. The mean over all the words hides the one that matters."""
    if not (_own_words(one, other) or (one.content - other.content and other.content - one.content)):
        return False
    return SequenceMatcher(None, one.as_written, other.as_written, autojunk=False).ratio() >= 0.7


def _detail(one: Wording, other: Wording) -> bool:
    """A word that narrows the question: "a white sofa" or "a sofa outdoors", but not "the trick to clean a sofa"."""
    own, shared, is_replaced = _own_words(one, other), one.content & other.content, bool(_own_words(other, one))
    words = [".", *one.words, "."]
    for before, word, after in zip(words, words[1:], words[2:], strict=False):
        if word in own and after in shared and (before in _OPENS_NOUN or not is_replaced):
            return True
        if word in own and after not in _FOLLOWS_HEAD and not is_replaced:
            return True
    return False


def _own_words(one: Wording, other: Wording) -> set[str]:
    """Those that the other text lacks, but for vague ones and the kind of thing asked for, as in "which city"."""
    own = one.content - other.content - _VAGUE
    if not other.content - one.content - _VAGUE:
        own -= {b for a, b, c in zip(one.words, one.words[1:], one.words[2:], strict=False) if _names_kind(a, c)}
    return own


def _names_kind(before: str, after: str) -> bool:
    return before in ("which", "what") and after in _UNSEEN


class _Place(NamedTuple):
    """Of one word, in each of the two texts."""

    ours: int
    theirs: int


def _places(one: Wording, other: Wording) -> list[_Place]:
    ours, theirs = (text.places(one.content & other.content - NEGATIONS | _PERSONS) for text in (one, other))
    return [_Place(ours[word], theirs[word]) for word in ours if word in theirs]


def _between(text: Wording, first: int, second: int, unseen: frozenset[str] = _UNSEEN) -> list[str]:
    return [word for word in text.words[first + 1 : second] if word not in unseen]


def _preposition(text: Wording, place: int) -> str:
    """The one that opens the word's phrase, or nothing."""
    while place and (text.words[place - 1] in _UNSEEN or text.words[place - 1] in text.content):
        place -= 1
    return text.words[place - 1] if place and text.words[place - 1] in PREPOSITIONS else ""


def _is_followed(text: Wording, place: int) -> bool:
    return not text.content.isdisjoint(text.words[place + 1 : place + 2])


def _order(one: Wording, other: Wording) -> bool:
    """Two phrases have changed places, side by side or round what links them. One may move with its preposition."""
    places = _places(one, other)
    rank = {place: number for number, place in enumerate(sorted(places, key=lambda place: place.theirs))}
    phrases: list[list[_Place]] = []
    for place in places:
        if not phrases or rank[place] != rank[phrases[-1][-1]] + 1:
            phrases.append([])
        phrases[-1].append(place)
    crossed = (pair for pair in combinations(phrases, 2) if pair[0][0].theirs > pair[1][0].theirs)
    return any(_is_swap(one, other, first, second) for first, second in crossed)


def _is_swap(one: Wording, other: Wording, first: list[_Place], second: list[_Place]) -> bool:
    """`first` comes first in `one`, and last in `other`."""
    a, b = ({_preposition(one, run[0].ours), _preposition(other, run[0].theirs)} for run in (first, second))
    if a.isdisjoint(b) and any(len(kept) == 1 and "" not in kept for kept in (a, b)):
        return False
    if any(len(run) > 1 and one.words[run[0].ours] in _OPENS_ASIDE for run in (first, second)):
        return False
    if any(_is_followed(one, run[-1].ours) and _is_followed(other, run[-1].theirs) for run in (first, second)):
        return True  # It has moved from before one word to before another.
    gaps = (one, first[-1].ours, second[0].ours), (other, second[-1].theirs, first[0].theirs)
    here, there = (_between(*gap) for gap in gaps)
    if here or there:
        return bool(here and there)
    # "The largest planet here" may become "the planet here is the largest".
    here, there = (_between(*gap, unseen=_ARTICLES) for gap in gaps)
    return bool(here) == bool(there) or len(first) == len(second)


def _links(one: Wording, other: Wording) -> bool:
    """Words in the same order are linked in another way: "flights to Rome" and "flights from Rome"."""
    for first, second in pairwise(_places(one, other)):
        if first.theirs < second.theirs:
            here, there = _between(one, first.ours, second.ours), _between(other, first.theirs, second.theirs)
            links = {*here[-1:], *there[-1:]}
            is_alike = any(links <= group for group in _LIKE_PREPOSITIONS)
            if links <= PREPOSITIONS and not is_alike and (len(here) == len(there) or "from" in links):
                return True
            if second.ours == first.ours + 1 and there[:1] in (["of"], ["for"]):  # A dog's owner, a dog of an owner.
                return True
    return False


def _binding(one: Wording, other: Wording) -> bool:
    """A word such as "many" or "only" stands before another of the same words."""
    shared = one.content & other.content
    ours, theirs = ({a: b for a, b in pairwise(text.words) if a in _BINDERS and b in shared} for text in (one, other))
    return any(ours[binder] != theirs[binder] for binder in ours.keys() & theirs.keys())


GUARDS: tuple[Callable[[Wording, Wording], bool], ...] = (
    _literals,
    _names,
    _material,
    _negation,
    _opposites,
    _tense,
    _edit,
    _detail,
    _binding,
    _links,
    _order,
)


def differ(one: Wording, other: Wording) -> bool:
    return any(guard(one, other) or guard(other, one) for guard in GUARDS)
