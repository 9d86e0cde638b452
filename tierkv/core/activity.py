"""What a core counts for those who watch it: lookups, misses by reason, and latencies by tier."""

import secrets
import threading
import time
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

from tierkv.results import TIER_NAMES, Reason

BOUNDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60)
_TIERS = (*TIER_NAMES, "remote")
_MISSES = [reason for reason in Reason if reason not in (Reason.COMPLETE, Reason.SHORTER_THAN_BLOCK)]


def _histograms() -> dict[str, list[float]]:
    """For each tier, the count up to each of `BOUNDS` from the one before, the count past the last, and the sum."""
    return {tier: [0] * (len(BOUNDS) + 2) for tier in _TIERS}


class Activity:
    """Any thread may call it, with or without the core's lock. A `start` is a `time.monotonic()`."""

    def __init__(self) -> None:
        self._run, self._lock = secrets.token_hex(8), threading.Lock()
        self.lookup_tokens = self.lookup_hit_tokens = 0
        self._misses = {reason.value: 0 for reason in _MISSES}
        self._loads, self._stores = _histograms(), _histograms()

    def note_lookup(self, tokens: int, hit_tokens: int) -> None:
        with self._lock:
            self.lookup_tokens += tokens
            self.lookup_hit_tokens += hit_tokens

    def note_miss(self, reason: Reason) -> None:
        with self._lock:
            self._misses[reason.value] += 1

    def note_load(self, by_tier: Mapping[str, int], start: float) -> None:
        """It goes under the slowest tier that served any of it. One that found nothing is left out."""
        for tier in reversed(_TIERS):
            if by_tier.get(tier):
                return self._observe(self._loads[tier], time.monotonic() - start)

    def note_store(self, tier: str, start: float) -> None:
        self._observe(self._stores[tier], time.monotonic() - start)

    def _observe(self, histogram: list[float], seconds: float) -> None:
        with self._lock:
            histogram[bisect_left(BOUNDS, seconds)] += 1
            histogram[-1] += seconds

    def figures(self) -> dict[str, Any]:
        """`run` tells one core's counts from those of the core that took its place."""
        with self._lock:
            return {
                "run": self._run,
                "lookup_tokens": self.lookup_tokens,
                "lookup_hit_tokens": self.lookup_hit_tokens,
                "misses": dict(self._misses),
                "load_seconds": {tier: list(histogram) for tier, histogram in self._loads.items()},
                "store_seconds": {tier: list(histogram) for tier, histogram in self._stores.items()},
            }
