"""Each tenant's tokens since the start, and what a provider would have charged for them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily

from tierkv.planner.sheets import Table, load_sheet
from tierkv.service.gateway.chat import Usage

_SERIES = {
    "requests": "Requests that the gateway answered.",
    "response_cache_hits": "Requests that the response cache answered.",
    "prompt_tokens": "Tokens of the gateway's prompts.",
    "cached_tokens": "Tokens of the gateway's prompts that were not computed.",
    "output_tokens": "Tokens of the gateway's answers.",
}


class Meter:
    """Used only from the event loop. Price tables whose names differ only after a comma are one model's lifetimes."""

    def __init__(self, prices: str | None) -> None:
        sheet = load_sheet("prices", prices)
        self.about, self._prices = sheet.about, dict[str, list[Table]]()
        for name, table in sorted(sheet.providers.items(), key=lambda item: item[1]["lifetime_minutes"]):
            self._prices.setdefault(name.partition(",")[0], []).append(table)
        self._counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._written: defaultdict[str, Counter[int]] = defaultdict(Counter)
        # The service's own count of lookups, for prompts that its store never sees.
        self.note_lookup: Callable[[int, int], object] = lambda tokens, hit_tokens: None

    def add(self, tenant: str, usage: Usage) -> None:
        self._counts[tenant].update(requests=1, prompt=usage.prompt, cached=usage.cached, output=usage.output)
        self._written[tenant].update(usage.written)

    def add_spared(self, tenant: str, usage: Usage) -> None:
        """A hit in the response cache, which spared the model this much."""
        self._counts[tenant].update(requests=1, recalled=1, spared_prompt=usage.prompt, spared_output=usage.output)

    def report(self, tenant: str | None) -> list[dict[str, Any]]:
        """Of one tenant, or of all."""
        return [self._row(name) for name in (sorted(self._counts) if tenant is None else [tenant])]

    def collect(self) -> Iterator[CounterMetricFamily]:
        rows = self.report(None)
        for name, text in _SERIES.items():
            family = CounterMetricFamily(f"tierkv_gateway_{name}", text, labels=["tenant"])
            for row in rows:
                family.add_metric([row["tenant"]], row[name])
            yield family

    def _row(self, tenant: str) -> dict[str, Any]:
        counts = self._counts.get(tenant, Counter())
        used = Usage(counts["prompt"], counts["cached"], self._written.get(tenant, {}), counts["output"])
        uncached = Usage(used.prompt + counts["spared_prompt"], output=used.output + counts["spared_output"])
        dollars = {}
        for name, tables in self._prices.items():
            cost = _cost(used, tables)
            dollars[name] = {"cost": round(cost, 9), "saving": round(_cost(uncached, tables) - cost, 9)}
        return {
            "tenant": tenant,
            "requests": counts["requests"],
            "response_cache_hits": counts["recalled"],
            "prompt_tokens": used.prompt,
            "cached_tokens": used.cached,
            "cache_write_tokens": used.all_written,
            "output_tokens": used.output,
            "hit_ratio": used.cached / (used.prompt or 1),
            "dollars": dollars,
        }


def _cost(usage: Usage, tables: list[Table]) -> float:
    """A write has the price of the shortest lifetime that covers its pin, or else that of the longest."""
    first = tables[0]
    cost = (usage.plain + usage.cached * first["read"]) * first["input"] + usage.output * first["output"]
    for seconds, tokens in usage.written.items():
        table = next((table for table in tables if table["lifetime_minutes"] * 60 >= seconds), tables[-1])
        cost += tokens * table["write"] * table["input"]
    return cost / 1e6
