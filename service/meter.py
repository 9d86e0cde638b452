"""What the service counts beside the store's own statistics, and all of it for Prometheus."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from dataclasses import asdict, fields
from itertools import accumulate
from typing import Any

from prometheus_client import CollectorRegistry, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tierkv.core.activity import BOUNDS
from tierkv.core.series import COUNTER, FAMILIES, GAUGE, HISTOGRAM, series
from tierkv.core.stats import figures
from tierkv.results import Hit, Stats, TierStats
from tierkv.service.callers import Caller
from tierkv.service.hub import Hub

SAMPLE_SECONDS, _SAMPLES = 2, 1800
_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_EDGES = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
_KINDS: dict[str, Any] = {COUNTER: CounterMetricFamily, GAUGE: GaugeMetricFamily, HISTOGRAM: HistogramMetricFamily}


class Meter:
    """Its counts are changed only from the event loop."""

    def __init__(self, hub: Hub) -> None:
        self._hub, self.activity = hub, hub.core.activity
        self.history = deque[dict[str, float]](maxlen=_SAMPLES)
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

    def note_load(self, caller: Caller, tokens: int, hit: Hit) -> None:
        self._requested[caller.tenant] += tokens
        self._hits[caller.tenant].update(hit.by_tier)

    def sample(self) -> dict[str, float]:
        counters, activity = self._hub.core.counters, self.activity
        loads = {"requested": counters.requested_tokens, "loaded": sum(counters.hit_tokens.values())}
        return {"time": time.time(), "looked_up": activity.lookup_tokens, "found": activity.lookup_hit_tokens, **loads}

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
        hub, quotas = self._hub, self._hub.catalog.accounts()
        families = {
            name: _KINDS[kind](f"tierkv_{name}", text, labels=labels) for name, (kind, labels, text) in FAMILIES.items()
        }
        for name, labels, value in series(figures(hub.core, hub.store.stats())):
            if FAMILIES[name].kind == HISTOGRAM:
                families[name].add_metric(labels, list(zip(_EDGES, accumulate(value[:-1]), strict=True)), value[-1])
            else:
                families[name].add_metric(labels, value)
        yield from families.values()
        yield GaugeMetricFamily("tierkv_engines", "Clients on the socket.", len(hub.cache.clients.listed()))
        for name in next(iter(quotas.values()), ()):
            family = GaugeMetricFamily(f"tierkv_tenant_{name}", f"Tenant {name.replace('_', ' ')}", labels=["tenant"])
            for tenant, row in quotas.items():
                family.add_metric([tenant], row[name])
            yield family


class Timing:
    """A route is named by its function, so that no client can make up a label."""

    def __init__(self, app: ASGIApp, meter: Meter) -> None:
        self._app, self._seconds, self._activity = app, meter.seconds, meter.activity

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, status = time.monotonic(), 500

        async def sending(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, sending)
        finally:
            route = getattr(scope.get("endpoint"), "__name__", "none").rstrip("_")
            self._seconds.labels(route, status).observe(time.monotonic() - start)
            if by_tier := scope["state"].get("loaded_from"):  # A load lasts until its blocks have been sent.
                self._activity.note_load(by_tier, start)
