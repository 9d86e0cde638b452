"""The samples, and the rows that they make: tierkv against the best peer and against the limit."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import median

from benchmarks.peers.cases import Case
from benchmarks.peers.coding import Coding
from benchmarks.peers.contenders import BASELINE, COPIES, DEVICE, OURS, PEERS


@dataclass(frozen=True)
class Measure:
    title: str
    unit: str = "GB/s"
    against_peer: float | None = None
    against_limit: float | None = None
    against_baseline: float | None = None


MEASURES = {
    "load": Measure("Load from host", "GB/s", 1.2, 0.9),
    "store": Measure("Store: the caller's wait", "GB/s", 1.2, 0.8),
    "cold": Measure("Cold load from disk", "GB/s", 1.25, 0.75),
    "cpu": Measure("CPU time of a cold load", "s/GB", against_baseline=1 / 0.55),
    "warm": Measure("Warm load from disk"),
    "write": Measure("Write to a full disk tier", "GB/s", 1.15, 0.7),
    "write cpu": Measure("CPU time of a write", "s/GB", against_baseline=1 / 0.55),
    "held": Measure("Tokens held per GB of disk", "tokens", 1.35, 0.9),
    "encode": Measure("Rice encoding on one core", against_baseline=1.3),
    "decode": Measure("Rice decoding on one core", against_baseline=1.6),
    "lookup": Measure("Keys and lookup, from a list", "ms", 3, 1 / 1.3),
    "packed": Measure("Keys and lookup, from an array", "ms"),
}


def _for_case(key: str, measure: Measure, case: Case) -> Measure:
    """KV in fp8, and the slower device, each have one target."""
    if not (case.is_fp8 or case.is_slow):
        return measure
    against_peer = (1 if case.is_fp8 else 1.35) if key == "cold" else None
    return replace(measure, against_peer=against_peer, against_limit=None, against_baseline=None)


@dataclass(frozen=True)
class Row:
    """`costs` are seconds, or bytes a token. A ratio above 1 is in tierkv's favour."""

    measure: Measure
    case: Case
    costs: dict[str, list[float]]
    limit_name: str | None
    of_limit: float | None

    @property
    def best_peer(self) -> str | None:
        peers = [peer.name for peer in PEERS if peer.name in self.costs]
        return min(peers, key=lambda name: median(self.costs[name]), default=None)

    @property
    def of_peer(self) -> float | None:
        return self.best_peer and median(self.costs[self.best_peer]) / median(self.costs[OURS.name])

    @property
    def of_baseline(self) -> float | None:
        return (
            median(self.costs[BASELINE.name]) / median(self.costs[OURS.name]) if BASELINE.name in self.costs else None
        )

    def shown(self, cost: float) -> float:
        rate = self.case.nbytes / cost / 1e9
        return {"GB/s": rate, "s/GB": 1 / rate, "tokens": 1e9 / cost, "ms": 1e3 * cost}[self.measure.unit]


class Results:
    def __init__(self) -> None:
        self.coding: dict[Case, Coding] = {}
        self.versions: dict[str, str] = {}
        self.absent: list[str] = []
        self.apart: list[tuple[str, str]] = []
        self._costs: dict[str, dict[Case, dict[str, list[float]]]] = defaultdict(dict)

    def add(self, measure: str, case: Case, name: str, cost: float) -> None:
        self._costs[measure].setdefault(case, {}).setdefault(name, []).append(cost)

    def rows(self) -> Iterator[Row]:
        for key, measure in MEASURES.items():
            for case, costs in self._costs[key].items():
                middle = {name: median(values) for name, values in costs.items()}
                if "million" in middle:
                    yield Row(measure, case, costs, "a million blocks", middle["thousand"] / middle["million"])
                    continue
                cost, name = self._limit(key, case, middle)
                yield Row(_for_case(key, measure, case), case, costs, name, cost and cost / middle[OURS.name])

    def _limit(self, key: str, case: Case, middle: dict[str, float]) -> tuple[float | None, str | None]:
        if key in ("load", "store"):
            return min(((middle[c.name], c.name) for c in COPIES if c.name in middle), default=(None, None))
        if key in ("cpu", "write cpu", "encode", "decode"):
            return None, None
        coding = self.coding[case]
        if key == "held":
            return case.nbytes / case.shape[2] / coding.ratio, "the codec's ratio"
        codec = (coding.encode, "encoding") if key == "write" else (coding.decode, "decoding")
        if key == "warm":
            return codec
        return max(codec, (middle[DEVICE.name] / coding.ratio, "the device")) if DEVICE.name in middle else (None, None)
