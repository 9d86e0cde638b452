"""The cache's figures in vLLM's log and on its /metrics page.

vLLM gives each report to any one of its API servers, and adds up their counters. So a report has what each counter
has gained since the last, and the scheduler remembers the totals.
"""

import math
from collections.abc import Iterator
from typing import Any

from prometheus_client import Histogram
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from tierkv.clock import Deadline
from tierkv.core.activity import BOUNDS
from tierkv.core.series import COUNTER, FAMILIES, GAUGE, HISTOGRAM, Family, series
from tierkv.paged.watch import Watch

_SECONDS, _OWED_SECONDS = 1, 2
# These have the tier in their names. Dashboards that were made before there was a label rely on them.
_BY_NAME = {"hit_tokens": ("host", "disk", "remote"), "used_bytes": ("host", "disk")}
_OF_ONE_ENGINE = (
    "stored_blocks",
    "dropped_blocks",
    "device_errors",
    *(f"{t}_hit_tokens" for t in _BY_NAME["hit_tokens"]),
)
_FAMILIES = FAMILIES | {
    f"{tier}_{name}": Family(FAMILIES[name].kind, (), FAMILIES[name].text.replace("a tier", f"the {tier} tier"))
    for name, tiers in _BY_NAME.items()
    for tier in tiers
}
_FAMILIES["up"] = Family(GAUGE, (), "1 while the cache answers, else 0.")
_APART = "\0"  # A report's key is a family's name and the values of its labels, with this between them.


def _values(figures: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, labels, value in series(figures):
        yield _APART.join((name, *labels)), value
    for name, tiers in _BY_NAME.items():
        for tier in tiers:
            yield f"{tier}_{name}", figures["tiers"].get(tier, {}).get(name, 0)
    for name in _OF_ONE_ENGINE:  # These take the place of the whole cache's.
        yield name, figures["own"].get(name, 0)


def _kind(key: str) -> str:
    return _FAMILIES[key.partition(_APART)[0]].kind


def _add(first: Any, second: Any) -> Any:
    """Counts or histograms."""
    return list(map(_add, first, second)) if isinstance(first, list) else first + second


def _gain(now: Any, before: Any) -> Any:
    """A count that has fallen has begun again, as a drive's may. A negative gain would raise in vLLM's API server."""
    return list(map(_gain, now, before)) if isinstance(now, list) else now - before if now >= before else now


class Reporter:
    """For the scheduler."""

    def __init__(self, watch: Watch) -> None:
        self._watch, self._pause, self._run = watch, Deadline(0), None
        self._told: dict[str, Any] = {}
        self._owed: Deadline | None = None  # While the figures that follow the last work are on their way.

    def note_work(self) -> None:
        self._owed = None

    @property
    def busy(self) -> bool:
        """An idle engine takes no steps, so without these it would show late figures until its next request."""
        return bool(self._owed and self._owed.left)

    def report(self, is_idle: bool) -> "Stats | None":
        """Once a second under load, and at each step that may be the last."""
        if self._pause.left and not is_idle:
            return None
        self._pause, data = Deadline(_SECONDS), dict[str, Any](up=int(self._watch.is_up))
        figures = self._watch.figures(fresh=is_idle, asks=not (is_idle and self._owed))
        self._owed = (self._owed or Deadline(_OWED_SECONDS)) if is_idle and self._watch.awaits_figures else None
        if figures:
            values, told = dict(_values(figures)), self._told if figures["run"] == self._run else {}
            # Prometheus cannot be told that a series has ended, and a drive that is gone must not stay healthy.
            data |= {key: math.nan for key in self._told.keys() - values.keys() if _kind(key) == GAUGE}
            for key, value in values.items():
                data[key] = _gain(value, told[key]) if key in told and _kind(key) != GAUGE else value
            self._told, self._run = values, figures["run"]
        return Stats(data=data)


class Stats(KVConnectorStats):
    """`data` has the levels as they are, and what the counters and histograms have gained."""

    data: dict[str, Any]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        both = (key for key in self.data.keys() & other.data.keys() if _kind(key) != GAUGE)
        return Stats(data=self.data | other.data | {key: _add(self.data[key], other.data[key]) for key in both})

    def reduce(self) -> dict[str, int]:
        """For a line of the log: the levels, and those counts that have moved since the last line."""
        shown = {key: value for key, value in self.data.items() if _APART not in key and (value or key == "up")}
        misses = ((key.partition(_APART), value) for key, value in self.data.items())
        return shown | {f"misses_{reason}": value for (name, _, reason), value in misses if name == "misses" and value}

    def is_empty(self) -> bool:
        return not self.data


class Prometheus(KVConnectorPromMetrics):
    """A series begins with its first report. From zero, all that a daemon had done before would look like a burst."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        makers: dict[str, tuple[Any, dict[str, Any]]] = {
            COUNTER: (self._counter_cls, {}),
            GAUGE: (self._gauge_cls, {"multiprocess_mode": "mostrecent"}),
            HISTOGRAM: (self._histogram_cls, {"buckets": list(BOUNDS)}),
        }
        self._families: dict[str, Any] = {}
        self._series: dict[tuple[str, int], Any] = {}
        for name, (kind, labels, text) in _FAMILIES.items():
            make, options = makers[kind]
            if kind != HISTOGRAM or issubclass(make, Histogram):  # Ray's take one observation at a time.
                names = [*self._labelnames, *labels]
                self._families[name] = make(name=f"vllm:tierkv_{name}", documentation=text, labelnames=names, **options)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, value in transfer_stats_data.items():
            name, *labels = key.split(_APART)
            if name not in self._families:
                continue
            if (one := self._series.get((key, engine_idx))) is None:
                labels = [*self.per_engine_labelvalues[engine_idx], *labels]
                one = self._series[key, engine_idx] = self._families[name].labels(*labels)
            if (kind := _FAMILIES[name].kind) == GAUGE:
                one.set(value)
            elif kind == COUNTER:
                one.inc(value)
            else:  # The library has no public way to add a bucket's count at once.
                for cell, gain in zip([*one._buckets, one._sum], value, strict=True):
                    cell.inc(gain)
