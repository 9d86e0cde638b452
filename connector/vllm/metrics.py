"""The store's statistics in vLLM's log and on its /metrics page."""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from tierkv.paged.watch import Watch
from tierkv.results import TierStats

_TIERS = ("host", "disk")
_COUNTERS = {
    "stored_blocks": "Blocks copied into the cache.",
    "dropped_blocks": "Blocks that found no room and were not stored.",
    "damaged_blocks": "Blocks that were found damaged.",
    "disk_errors": "Rounds of writes that the disk refused.",
    "device_errors": "Copies that failed on a worker.",
    "timeouts": "Waits that ran out.",
    "remote_errors": "Calls to the shared tier or the service that failed.",
    "remote_dropped_blocks": "Blocks that were not written to the shared tier or the service.",
}
_TOTALS = _COUNTERS | {f"{tier}_hit_tokens": f"Tokens loaded from the {tier} tier." for tier in (*_TIERS, "remote")}
_LEVELS = {f"{tier}_used_bytes": f"Bytes in use in the {tier} tier." for tier in _TIERS}
_LEVELS |= {
    "pins": "Pins in force.",
    "leases": "Leases of copies in flight.",
    "up": "1 while the cache answers, else 0.",
}


def snapshot(watch: Watch) -> dict[str, int]:
    values = {"up": int(watch.is_up)}
    if not (stats := watch.stats()):
        return values
    values |= {name: getattr(stats, name) for name in (*_COUNTERS, "pins", "leases")}
    values |= {f"{name}_hit_tokens": stats.tiers.get(name, TierStats()).hit_tokens for name in (*_TIERS, "remote")}
    return values | {f"{name}_used_bytes": stats.tiers[name].used_bytes for name in _TIERS}


class Stats(KVConnectorStats):
    """`data` is the latest snapshot."""

    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: "Stats") -> "Stats":
        return Stats(data=self.data | other.data)

    def reduce(self) -> dict[str, int]:
        return self.data

    def is_empty(self) -> bool:
        return not self.data


class Prometheus(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._series: dict[tuple[str, int], Any] = {}
        self._seen: dict[tuple[str, int], int] = {}
        for kind, described in ((self._counter_cls, _TOTALS), (self._gauge_cls, _LEVELS)):
            for name, text in described.items():
                metric = kind(name=f"vllm:tierkv_{name}", documentation=text, labelnames=self._labelnames)
                for engine, labels in self.per_engine_labelvalues.items():
                    self._series[name, engine] = metric.labels(*labels)

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for name, value in transfer_stats_data.items():
            if name in _LEVELS:
                self._series[name, engine_idx].set(value)
            else:
                seen = self._seen.get((name, engine_idx), 0)
                self._series[name, engine_idx].inc(value - seen if value >= seen else value)  # Else a new daemon's.
                self._seen[name, engine_idx] = value
