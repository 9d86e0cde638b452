"""An English text, taken apart for the guards."""

import re
from collections import Counter
from collections.abc import Iterator

from tierkv.responses import english

_TOKEN = re.compile(r"\w+(?:[.,:/@]\w+)*|(?<!\w)-(?=\w)|[^\w\s'\"`-]")
_MATERIAL = re.compile(r"\"[^\"]*\"|`[^`]*`|(?<!\w)'[^']*'(?!\w)|(?::\s|\n).*", re.DOTALL)
_CAPITALISED = re.compile(r"(?<![.!?]\s)(?<!^)\b[A-Z]\w*")
_CONTRACTIONS = [
    (r"\bcan(?:not|'?t)\b", "can not"),
    (r"\bwon'?t\b", "will not"),
    (r"n't\b", " not"),
    (r"\b(do|does|did|is|are|was|were|should|would|could|has|have)nt\b", r"\1 not"),
    (r"\b(who|what|where|when|how|it|that|there)'s\b", r"\1 is"),
]
_REWRITES = [(re.compile(old), new) for old, new in (*_CONTRACTIONS, *english.PHRASES, (r"'(?:s|d|m|re|ve|ll)\b", ""))]
_ENDING = re.compile(r"(?<=[a-z]{3})(?:ings?|(?<!e)ed|es|e|(?<!s)s|(?<=[a-z]{4})e?ly)$")
_SHORT = re.compile(r"[^aeiou]+[aeiou][^aeiouwxy]")
_DOUBLED = re.compile(r"([bdgmnprt])\1$|(?<=[a-z]{4})(l)l$")
_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_DIGITS = {word: str(value) for value, word in enumerate(english.NUMBERS.split())}
_VERBS = [forms.split() for forms in english.VERBS.split(";")]
_PARTICIPLES = {forms[2] for forms in _VERBS}
_PRESENT = {form: forms[0] for forms in _VERBS for form in forms}
_PASTS = "|".join(forms[1] for forms in _VERBS)
_PAST = re.compile(rf"\b(?:was|were|did|had)\b|\b(?:who|what|which \w+) (?:\w+ed|{_PASTS}|took)\b")


def _stem(word: str) -> str:
    """One stem for "plan" and "planned", and another for "plane" and "planed"."""
    stem = _ENDING.sub("", word)
    ending = word[len(stem) :]
    if ending not in ("", "s") and _SHORT.fullmatch(stem):
        return f"{stem}e"
    if ending.startswith(("ing", "ed")):
        stem = _DOUBLED.sub(r"\1\2", stem)
    return f"{stem[:-1]}y" if ending and stem.endswith("i") else stem


_SYNONYMS = {_stem(word): _stem(group.split()[0]) for group in english.SYNONYMS.split(";") for word in group.split()}


def _root(token: str) -> str:
    stem = _stem(_PRESENT.get(token, token))
    return _SYNONYMS.get(stem, stem) if token.isalpha() else token


def roots(words: str) -> frozenset[str]:
    return frozenset(map(_root, words.split()))


STOPS = frozenset(".,;:!?")
PREPOSITIONS = roots(english.PREPOSITIONS.replace(";", ""))
NEGATIONS = roots(english.NEGATIONS)
_BREAKS = STOPS | roots(english.CONJUNCTIONS)
_FILLER = roots(english.FILLER) | PREPOSITIONS | STOPS
_OPENERS = roots(f"{english.ASKING} {english.AUXILIARIES}") | _BREAKS


class Wording:
    """`words` are roots, with each passive clause made active. `content` is those that carry meaning."""

    def __init__(self, text: str) -> None:
        text = text.translate(_QUOTES).strip()
        plain = text.lower()
        self.is_past = bool(_PAST.search(plain.replace("won't", "")))
        self.as_written = [_stem(token) for token in _TOKEN.findall(plain) if token not in STOPS]
        for pattern, new in _REWRITES:
            plain = pattern.sub(new, plain)
        self.tokens = tokens = [_DIGITS.get(token, token) for token in _TOKEN.findall(plain)]
        self.clauses = [[_root(token) for token in clause] for clause in _clauses(tokens)]
        self.words = [_root(token) for clause in _clauses(tokens) for token in _active(clause)]
        self.content = {word for word in self.words if word not in _FILLER}
        literals = (token for token in tokens if not token.isalpha() or re.fullmatch(english.AMOUNTS, token))
        self.literals = sorted(token for token in literals if token not in STOPS)
        self.names = {name.lower() for name in _CAPITALISED.findall(text) if name != "I"}
        self.material = _MATERIAL.findall(text)

    def places(self, wanted: set[str]) -> dict[tuple[str, int], int]:
        """Where each word is, by the word and how often it has come before."""
        seen: Counter[str] = Counter()
        places = {}
        for place, word in enumerate(self.words):
            if word in wanted:
                places[word, seen[word]] = place
                seen[word] += 1
        return places


def _clauses(tokens: list[str]) -> Iterator[list[str]]:
    """Each begins with the stop or conjunction that parts it from the one before."""
    clause: list[str] = []
    for token in tokens:
        if _root(token) in _BREAKS and clause:
            yield clause
            clause = []
        clause.append(token)
    yield clause


def _active(clause: list[str]) -> list[str]:
    """Reads "when was Pixar bought by Disney" as "when was Disney bought Pixar"."""
    start = next((at for at, token in enumerate(clause) if _root(token) not in _OPENERS), len(clause))
    be = next((at for at, token in enumerate(clause) if token in english.BE.split()), len(clause))
    for at in range(max(be, start) + 1, len(clause)):
        verb, rest = clause[at], clause[at + 1 :]
        if not (verb in _PARTICIPLES or verb.endswith("ed")) or (rest and _root(rest[0]) not in PREPOSITIONS):
            continue
        if rest[:1] == ["by"] and rest[1:] and rest[1].isalpha() and not rest[1].endswith("ing"):
            ends = (end for end, token in enumerate(rest) if end and _root(token) in PREPOSITIONS - {"of"})
            end = next(ends, len(rest))
            return [*clause[:start], *rest[1:end], verb, *clause[start:at], *rest[end:]]
        if not {"what", "which", "who"} & set(clause[:at]):
            return [*clause[:start], verb, *clause[start:at], *rest]
    return clause
