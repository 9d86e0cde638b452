"""Every figure of a plan, as JSON and as CSV."""

import csv
import io
from dataclasses import asdict
from typing import Any

import numpy as np

from tierkv.planner.costs import Costs, Seconds
from tierkv.planner.curve import Curve
from tierkv.planner.fleet import Engines, Fleet, Routed
from tierkv.planner.search import Plan
from tierkv.results import TIER_NAMES

CSV_OPENING = "row,policy,"

Figures = dict[str, Any]


def _percentiles(seconds: Seconds) -> dict[str, float]:
    return {f"p{rank}": float(np.percentile(seconds, rank)) for rank in (50, 90, 99)}


def trace_figures(costs: Costs) -> Figures:
    trace = costs.trace
    sizes = {"block_tokens": trace.block_tokens, "distinct_blocks": len(trace.parents) - 1}
    return {"name": trace.name, "requests": len(costs.tokens), "seconds": trace.seconds, **sizes}


def figures(costs: Costs, curve: Curve, plan: Plan, chosen_by: str, engines: Engines) -> Figures:
    trace, setup, (sizes, outcome) = costs.trace, costs.setup, plan
    total, by_tier = int(costs.tokens.sum()), outcome.hits.sum(axis=0, dtype=np.int64).tolist()
    cold = costs.prefill(costs.tokens)
    alone = cold - costs.prefill(engines.hits)
    times = {"uncached": cold, "engines_alone": alone, "cached": alone - costs.spared(outcome.hits, engines.hits)}
    appraisal = costs.appraise(sizes, costs.work(outcome, engines.hits))
    block_bytes, ceiling = setup.block_bytes(trace).host, curve.ceiling
    if setup.model.window_bytes or setup.model.state_bytes:  # A hit can end only where those are kept.
        ceiling = max(int(Routed(trace, setup, Fleet(1, 1, 2**62, 0, 0, 0)).engine_hits.sum()), sum(by_tier))

    def point(blocks: int) -> dict[str, float]:
        tokens = curve.hit_tokens(blocks)
        return {
            "blocks": blocks,
            "capacity_bytes": blocks * block_bytes,
            "hit_tokens": tokens,
            "hit_ratio": tokens / total,
        }

    return {
        "input_tokens": total,
        "hit_tokens": sum(by_tier),
        "hit_ratio": sum(by_tier) / total,
        "unbounded_hit_ratio": ceiling / total,
        "policy": setup.policy,
        "admission": setup.admission,
        "chosen_by": chosen_by,
        "tiers": {
            name: {
                "capacity_bytes": sizes[rank],
                "hit_tokens": by_tier[rank],
                "dollars_per_month": appraisal.hardware[name],
                "break_even_tokens": costs.break_even(rank),
            }
            for rank, name in enumerate(TIER_NAMES)
        },
        "first_token_seconds": {name: _percentiles(seconds) for name, seconds in times.items()},
        "slower_than_recomputing": int((costs.spared(outcome.hits) < 0).sum()),
        "refused_pins": outcome.refused_pins,
        "disk": {
            "ratio": setup.disk_ratio,
            "written_bytes_per_day": appraisal.written_per_day,
            "drive_writes_per_day": sizes.disk and appraisal.written_per_day / sizes.disk,
            "rated_drive_writes_per_day": costs.hardware["disk"]["drive_writes_per_day"],
            "bytes_to_buy": appraisal.disk_to_buy,
            "busy": appraisal.disk_busy,
        },
        "per_month": {
            "hardware_dollars": appraisal.cost,
            "saved_gpu_hours": appraisal.saved_gpu_hours,
            "saved_dollars": appraisal.saved,
            "net_dollars": appraisal.saved - appraisal.cost,
        },
        "engine": {
            "replicas": engines.replicas,
            "ranks": engines.ranks,
            "cache_bytes": engines.cache_bytes,
            "hit_ratio": int(engines.hits.sum()) / total,
        },
        "providers": {name: costs.bill(rules) for name, rules in costs.prices.providers.items()},
        "trace": trace_figures(costs),
        "model": asdict(setup.model),
        "knee": point(curve.knee),
        "curve": [point(blocks) for blocks in curve.samples()],
    }


def as_csv(found: Figures) -> str:
    """A row for the plan, one for each of its tiers, and one for each point of the curve. No cell is a user's text."""
    total, tiers, month = found["input_tokens"], found["tiers"], found["per_month"]
    plan = {key: found[key] for key in ("policy", "hit_tokens")} | {
        "capacity_bytes": sum(tier["capacity_bytes"] for tier in tiers.values()),
        "dollars_per_month": month["hardware_dollars"],
        "saved_dollars_per_month": month["saved_dollars"],
        "written_bytes_per_day": found["disk"]["written_bytes_per_day"],
        **{f"first_token_{rank}_seconds": value for rank, value in found["first_token_seconds"]["cached"].items()},
    }
    rows = [
        {"row": "plan", **plan},
        *({"row": name, "policy": found["policy"], **tier} for name, tier in tiers.items()),
        *({"row": "curve", "policy": "lru", **point} for point in found["curve"]),
    ]
    columns = dict.fromkeys(["row", "policy", "capacity_bytes", "input_tokens", "hit_tokens", "hit_ratio", *plan])
    writer = csv.DictWriter(text := io.StringIO(), list(columns), extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows(row | {"input_tokens": total, "hit_ratio": row["hit_tokens"] / total} for row in rows)
    return text.getvalue()
