"""True and false hits of the response cache, on the model-labelled pairs in pairs/.

The guards and the threshold were set on tuning.tsv. Change neither to suit held_out.tsv or fresh.tsv.
"""

import csv
import functools
import itertools
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.measuring import report, require
from tierkv.responses import ResponseCache
from tierkv.responses.cache import DEFAULT_THRESHOLD
from tierkv.responses.embedding import DEFAULT_EMBEDDER, Encoder

MARGIN = 2  # Hundredths above the lowest threshold that gives no false hit in tuning.
SORTS = {
    "paraphrase": ("question", "paraphrase"),
    "near miss": ("question", "near miss"),
    "reworded near miss": ("paraphrase", "near miss"),
}


class Pair(NamedTuple):
    sort: str
    kind: str
    stored: str
    asked: str


def read(name: str) -> list[Pair]:
    with open(Path(__file__).parent / "pairs" / f"{name}.tsv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    return [Pair(sort, row["kind"], row[first], row[second]) for row in rows for sort, (first, second) in SORTS.items()]


def hits(pairs: list[Pair], embedder: Any, threshold: float, guards: bool) -> list[Pair]:
    def is_hit(number: int, pair: Pair) -> bool:
        cache.store({"messages": [{"role": "user", "content": pair.stored}]}, {}, tenant=str(number))
        return bool(cache.lookup({"messages": [{"role": "user", "content": pair.asked}]}, tenant=str(number)))

    with ResponseCache(embedder=embedder, threshold=threshold, guards=guards) as cache:
        return [pair for number, pair in enumerate(pairs) if is_hit(number, pair)]


def false(pairs: list[Pair]) -> list[Pair]:
    return [pair for pair in pairs if pair.sort != "paraphrase"]


def main() -> None:
    embedder = functools.cache(Encoder(DEFAULT_EMBEDDER))
    tuning = read("tuning")
    lowest = next(step for step in range(80, 101) if not false(hits(tuning, embedder, step / 100, guards=True)))
    require((lowest + MARGIN) / 100 == DEFAULT_THRESHOLD, f"a default threshold of {(lowest + MARGIN) / 100}")
    for name in ("tuning", "held_out", "fresh"):
        pairs = read(name)
        print(f"  {name}: hits among {len(pairs) // len(SORTS)} pairs of each sort")
        for guards, threshold in itertools.product((False, True), (0.8, DEFAULT_THRESHOLD, 0.98)):
            found = Counter(pair.sort for pair in hits(pairs, embedder, threshold, guards))
            print(f"    guards={guards}, {threshold:.2f}: " + ", ".join(f"{sort} {found[sort]}" for sort in SORTS))
        by_default = hits(pairs, embedder, DEFAULT_THRESHOLD, guards=True)
        mistakes, has_targets = false(by_default), name == "held_out"
        for pair in mistakes:
            print(f"    false hit: {pair.stored!r} answered {pair.asked!r}")
        report(f"{name}, false hits", len(mistakes), at_most=2 if has_targets else None)
        report(f"{name}, paraphrases that hit", len(by_default) - len(mistakes), at_least=27 if has_targets else None)
