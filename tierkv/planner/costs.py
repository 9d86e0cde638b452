"""From hits to seconds and dollars."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierkv.planner.passes import Counts, lifetime_hits
from tierkv.planner.replay import Outcome, Setup, Sizes
from tierkv.planner.sheets import Sheet, Table
from tierkv.planner.trace import Trace
from tierkv.results import TIER_NAMES

GB, DAY = 1e9, 86_400
MONTH_HOURS = 730

Seconds = NDArray[np.float64]
Hits = NDArray[np.uint32] | Counts  # A row for each request, with its tokens from each tier.


class Work(NamedTuple):
    """Totals over a trace. `spared_seconds` is the sum of `Costs.spared`."""

    spared_seconds: float
    disk_hit_tokens: int
    written_bytes: int


@dataclass(frozen=True)
class Appraisal:
    """Dollars are for a month. `disk_busy` is the share of the time that the disk reads or writes."""

    hardware: dict[str, float]
    saved_gpu_hours: float
    saved: float
    written_per_day: float
    disk_to_buy: float
    disk_busy: float

    @property
    def cost(self) -> float:
        return sum(self.hardware.values())


class Costs:
    def __init__(self, trace: Trace, setup: Setup, hardware: Sheet, prices: Sheet, speed: float | None = None) -> None:
        """`speed` is tokens of prefill a second. Without it, the model's flops are used if they are known."""
        self.trace, self.setup, self.hardware, self.prices = trace, setup, hardware, prices
        self.tokens = trace.of_requests(trace.tokens)
        self.seconds = max(trace.seconds, 1.0)
        self.per_month = MONTH_HOURS * 3600 / self.seconds
        model = setup.model
        self._near_seconds: list[tuple[int, float]] = []
        if speed or not model.token_flops:
            self.token_seconds, self._pair_seconds = 1 / (speed or hardware["prefill"]["tokens_per_second"]), 0.0
        else:
            flops = hardware["prefill"]["tflops"] * 1e12 * model.ranks
            self.token_seconds, self._pair_seconds = model.token_flops / flops, model.pair_flops / flops
            self._near_seconds = [(reach, each / flops) for reach, each in model.near_flops]
        lanes = model.ranks, model.ranks, 1
        self.read_speeds = np.array([hardware[name]["read_gb_s"] * GB for name in TIER_NAMES]) * lanes
        # What is stored once and needed by several ranks crosses the link of each.
        self.token_read_seconds = model.full_bytes * np.array([model.copies, model.copies, 1]) / self.read_speeds
        self._once_read_seconds = np.array([model.snapshot_copies, model.snapshot_copies, 1]) / self.read_speeds
        self._latencies = np.array([hardware[name]["latency_ms"] / 1000 for name in TIER_NAMES])
        self.mean_token_seconds = float(self.prefill(self.tokens).sum() / self.tokens.sum())

    def prefill(self, tokens: NDArray[np.int64]) -> Seconds:
        seconds = tokens.astype(np.float64) * (self.token_seconds + self._pair_seconds / 2 * tokens)
        for reach, each in self._near_seconds:
            near = np.minimum(tokens, reach)
            seconds += each * near * (tokens - near / 2)
        return seconds

    def reload(self, hits: Hits) -> Seconds:
        """The window and the state come once, from the slowest tier that has a part in the hit."""
        model, tokens = self.setup.model, hits.sum(axis=1, dtype=np.int64)
        slowest = len(TIER_NAMES) - 1 - (hits[:, ::-1] > 0).argmax(axis=1)
        once = np.minimum(tokens, model.window) * model.window_bytes + model.state_bytes
        start = self._latencies[slowest] + once * self._once_read_seconds[slowest]
        return np.where(tokens, start + (hits * self.token_read_seconds).sum(axis=1), 0)

    def spared(self, hits: Hits, own: Counts | None = None) -> Seconds:
        """The prefill of each hit less its reload, but for the tokens that are in an engine's `own` cache."""
        ends = np.c_[np.zeros(len(hits), np.int64), hits.cumsum(axis=1, dtype=np.int64)]
        ends = ends if own is None else np.maximum(ends, own[:, None])
        return self.prefill(ends[:, -1]) - self.prefill(ends[:, 0]) - self.reload(np.diff(ends))

    def break_even(self, tier: int) -> int | None:
        """The shortest hit from which reloading is always faster, up to the longest prompt of the trace."""
        tokens = np.unique(np.geomspace(1, self.tokens.max(), 2000).astype(np.uint32))
        hits = np.zeros((len(tokens), len(TIER_NAMES)), np.uint32)
        hits[:, tier] = tokens
        slower = tokens[self.spared(hits) < 0]
        return 1 if not slower.size else None if slower[-1] == tokens[-1] else int(slower[-1]) + 1

    def work(self, outcome: Outcome, own: Counts) -> Work:
        return Work(float(self.spared(outcome.hits, own).sum()), int(outcome.hits[:, -1].sum()), outcome.written_bytes)

    def appraise(self, sizes: Sizes, work: Work) -> Appraisal:
        """A disk that would wear out is paid for at the size that would not."""
        (gpu, host, disk), drive = (self.prices[name] for name in TIER_NAMES), self.hardware["disk"]
        written = work.written_bytes * DAY / self.seconds
        to_buy = max(sizes.disk, written / drive["drive_writes_per_day"])
        hardware = {
            "gpu": sizes.gpu / GB / gpu["memory_gb"] * gpu["per_hour"] * MONTH_HOURS,
            "host": sizes.host / GB * host["per_gb"] / host["months"],
            "disk": to_buy / GB * disk["per_gb"] / disk["months"],
        }
        hours = work.spared_seconds * self.setup.model.ranks * self.per_month / 3600
        reading = work.disk_hit_tokens * self.setup.model.full_bytes / drive["read_gb_s"]
        writing = work.written_bytes * self.setup.disk_ratio / drive["write_gb_s"]
        busy = (reading + writing) / GB / self.seconds
        return Appraisal(hardware, hours, hours * gpu["per_hour"], written, math.ceil(to_buy), busy)

    def bill(self, rules: Table) -> dict[str, float]:
        """A month at a provider, with every breakpoint well placed. A long prompt writes all that it misses."""
        least = int(rules["min_tokens"])
        hits = lifetime_hits(self.trace, rules["lifetime_minutes"] * 60, least)
        total, read = int(self.tokens.sum()), int(hits[hits >= least].sum())
        written = int(self.tokens[self.tokens >= least].sum()) - read
        outputs = int(self.trace.of_requests(self.trace.output_tokens).clip(0).sum())
        cached = total - read - written + read * rules["read"] + written * rules["write"]
        return {
            "hit_ratio": read / total,
            "input_uncached": total * rules["input"] / 1e6 * self.per_month,
            "input_cached": cached * rules["input"] / 1e6 * self.per_month,
            "output": outputs * rules["output"] / 1e6 * self.per_month,
        }
