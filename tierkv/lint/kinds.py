"""Says what the values of a field look like."""

import re
from collections import Counter
from collections.abc import Sequence

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs)?|fri|sat(?:ur)?|sun)(?:day)?"
_LONGEST = 80

# The first pattern that matches a whole value names it.
_KINDS = {
    "time": r"(?:.*\D)?\d{1,2}:\d\d(?:\D.*)?|1\d{9}(?:\d{3}|\.\d+)?",
    "date": (
        rf"(?:{_DAY},? )?(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](?:\d\d){{1,2}}"
        rf"|{_MONTH} \d.*|\d\d?\w* {_MONTH}.*)|{_DAY}"
    ),
    "number": r"[-+$€£]?\d[\d,]*(?:\.\d+)?%?",
    "email": r"\S+@\S+\.\w+",
    "url": r"https?://\S+",
    "id": r"(?=.*\d)[\w.#-]+|[a-f]{8,}",
}


def kind_of(values: Sequence[str], before: str) -> str:
    """The commonest kind among the values. `before` is the fixed text that leads up to them."""
    kinds = Counter(_kind(value, before) for value in values if value)
    return kinds.most_common(1)[0][0] if kinds else "whitespace"


def _kind(value: str, before: str) -> str:
    if len(value) > _LONGEST:
        return "text"
    for kind, pattern in _KINDS.items():
        if re.fullmatch(pattern, value, re.IGNORECASE):
            return kind
    words = value.split()
    if len(words) <= 4 and all(re.fullmatch(r"[^\W\d]+(?:[-'.][^\W\d]+)*", word) for word in words):
        labelled = re.search(r"(?:name|user)\W*(?:is)?\W*$", before, re.IGNORECASE)
        if labelled or (words[0][0].isupper() and words[-1][0].isupper()):
            return "name"
    return "text"
