"""What the service counts beside the store's own statistics, and all of it for Prometheus."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import asdict, fields
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tierkv.results import Hit, Reason, Stats, TierStats
from tierkv.service.callers import Caller
from tierkv.service.hub import Hub

SAMPLE_SECONDS, _SAMPLES = 2, 1800
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_GAUGES = {"capacity_bytes", "used_bytes", "pinned_bytes", "blocks", "leases", "pins", "file_bytes"}


class Meter:
    """Its counts are changed only from the event loop."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        self.reasons = Counter[Reason]()
        self.history = deque[dict[str, float]](maxlen=_SAMPLES)
        self._looked_up = self._found = 0
        self._requested, self._hits = Counter[str](), defaultdict[str, Counter[str]](Counter)
        self.registry = CollectorRegistry()
        self.seconds = Histogram(
            "tierkv_request_seconds",
            "From a request's head to the end of its answer",
            ("route", "status"),
            buckets=_BUCKETS,
            registry=self.registry,
        )
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def note_lookup(self, tokens: int, hit: Hit, reason: Reason | None) -> None:
        self._looked_up += tokens
        self._found += hit.tokens
        if reason:
            self.reasons[reason] += 1

    def note_load(self, caller: Caller, tokens: int, hit: Hit, reason: Reason | None) -> None:
        self._requested[caller.tenant] += tokens
        self._hits[caller.tenant].update(hit.by_tier)
        if reason:
            self.reasons[reason] += 1

    def sample(self) -> dict[str, float]:
        counters = self._hub.core.counters
        loads = {"requested": counters.requested_tokens, "loaded": sum(counters.hit_tokens.values())}
        return {"time": time.time(), "looked_up": self._looked_up, "found": self._found, **loads}

    def stats(self, caller: Caller) -> dict[str, Any]:
        """For a tenant, the same fields with only its own loads and pins in them."""
        whole, quotas = self._hub.store.stats(), self._hub.catalog.accounts()
        if caller.admin:
            return asdict(whole) | {"tenants": quotas}
        hits, own = self._hits[caller.tenant], quotas[caller.tenant]
        return {field.name: 0 for field in fields(Stats)} | {
            "drives": [],
            "tiers": {name: asdict(TierStats(hit_tokens=hits[name])) for name in whole.tiers},
            "requested_tokens": self._requested[caller.tenant],
            "hit_tokens": sum(hits[name] for name in whole.tiers),
            "pins": own["pins"],
            "tenants": {caller.tenant: own},
        }

    def collect(self) -> Iterator[Metric]:
        stats = asdict(self._hub.store.stats())
        tiers, drives, quotas = stats.pop("tiers"), stats.pop("drives"), self._hub.catalog.accounts()
        del stats["hit_tokens"]  # The tiers have it.
        for name, value in (stats | {"lookup_tokens": self._looked_up, "lookup_hit_tokens": self._found}).items():
            yield _family(name, name in _GAUGES, "", {"": value})
        for name in (field.name for field in fields(TierStats)):
            yield _family(name, name in _GAUGES, "tier", {tier: row[name] for tier, row in tiers.items()})
        for name, is_gauge in {"used_bytes": True, "cap_bytes": True, "written_bytes": False, "errors": False}.items():
            yield _family(f"drive_{name}", is_gauge, "path", {row["path"]: row[name] for row in drives})
        yield _family("drive_up", True, "path", {row["path"]: int(row["health"] in ("ok", "full")) for row in drives})
        for name in next(iter(quotas.values()), ()):
            yield _family(f"tenant_{name}", True, "tenant", {tenant: row[name] for tenant, row in quotas.items()})
        yield _family("misses", False, "reason", {reason.value: count for reason, count in list(self.reasons.items())})


def _family(name: str, is_gauge: bool, label: str, values: dict[str, int]) -> Metric:
    kind = GaugeMetricFamily if is_gauge else CounterMetricFamily
    family = kind(f"tierkv_{name}", name.replace("_", " ").capitalize(), labels=[label] if label else [])
    for key, value in values.items():
        family.add_metric([key] if label else [], value)
    return family


class Timing:
    """A route is named by its function, so that no client can make up a label."""

    def __init__(self, app: ASGIApp, meter: Meter) -> None:
        self._app, self._seconds = app, meter.seconds

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.perf_counter(), 500

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, sending)
        finally:
            route = getattr(scope.get("endpoint"), "__name__", "none").rstrip("_")
            self._seconds.labels(route, status).observe(time.perf_counter() - start)
