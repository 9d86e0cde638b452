"""A fleet's plan as figures, and those as words, a table and settings to paste."""

import csv
import io
import json
import shlex
from dataclasses import asdict
from typing import Any

from tierkv.planner import wording
from tierkv.planner.costs import Costs
from tierkv.planner.figures import CSV_OPENING, Figures, trace_figures
from tierkv.planner.fleet import Fleet
from tierkv.planner.purchase import S3_BLOCK_TOKENS, Market, Quote
from tierkv.planner.wording import Section, dollars, duration, flag_size
from tierkv.sizes import format_size

SOURCE_WORDS = {"engine": "the GPUs", "host": "RAM", "disk": "the drives", "shared": "the shared tier"}
_REMOTES = {"valkey": "valkey://HOST:6379", "s3": "s3://BUCKET/PREFIX"}
_FEW_REQUESTS = 1000


def _option(quote: Quote) -> Figures:
    option = quote.option
    return {
        "host_bytes": option.host,
        "drives": option.drives,
        "drive": option.drive,
        "disk_bytes": option.disk,
        "network_gbit": quote.network,
        "shared_bytes": quote.shared_bytes,
        "hit_ratio": quote.hit_ratio,
        "hit_ratio_by_source": quote.shares,
        "first_token_seconds": dict(zip(("p50", "p90", "p99"), quote.first_token.tolist(), strict=True)),
        "written_bytes_per_day": quote.written_per_day,
        "wear": quote.wear,
        "disk_busy": quote.disk_busy,
        "network_used_gbit": quote.network_used,
        "shared_requests_per_second": quote.shared_requests,
        "per_month": {
            **{f"{name}_dollars": amount for name, amount in quote.dollars.items()},
            "hardware_dollars": quote.cost,
            "saved_gpu_hours": quote.saved_gpu_hours,
            "saved_dollars": quote.saved,
            "net_dollars": quote.net,
        },
    }


def _settings(quote: Quote, costs: Costs, fleet: Fleet) -> dict[str, Any]:
    option, setup = quote.option, costs.setup
    settings: dict[str, Any] = {"host": flag_size(option.host)}
    if option.drives:
        paths = [f"/mnt/nvme{number}/tierkv" for number in range(option.drives)]
        settings |= {"path": paths if paths[1:] else paths[0], "disk": flag_size(option.disk), "write": setup.write}
    else:  # Engines share their memory by naming one folder.
        settings |= {"path": "~/.cache/tierkv/vllm", "disk": 0}
    if option.shared and fleet.shared:
        settings["remote"] = _REMOTES[fleet.shared]
        settings |= {"block_tokens": S3_BLOCK_TOKENS} if fleet.shared == "s3" else {}
    settings |= {"eviction": setup.policy, "admission": setup.admission}
    settings |= {"max_idle": setup.max_idle} if setup.max_idle else {}
    return settings | ({} if setup.retention == 0 else {"retention": setup.retention, "keep_unretained": False})


def _command(settings: dict[str, Any], model: str, flags: list[str]) -> str:
    connector = {"kv_connector": "TierKVConnector", "kv_connector_module_path": "tierkv.connector.vllm"}
    config = connector | {"kv_role": "kv_both", "kv_connector_extra_config": settings}
    return shlex.join(["vllm", "serve", model, *flags, "--kv-transfer-config", json.dumps(config)])


def figures(
    costs: Costs, fleet: Fleet, market: Market, quotes: list[Quote], chosen_by: str, served: tuple[str, list[str]]
) -> Figures:
    """`quotes` are estimates, and the first is replayed. `served` is the model for vLLM, and flags for it."""
    alone, setup, total = market.engines_alone(), costs.setup, int(costs.tokens.sum())
    plan = market.confirm(quotes[0].option)
    settings = _settings(plan, costs, fleet)
    flags = ["--tensor-parallel-size", str(setup.model.ranks), "--enable-prefix-caching", *served[1]]
    prefill = costs.prefill(costs.tokens).sum() - costs.prefill(market.routed.engine_hits).sum()
    load = float(prefill * fleet.traffic / costs.seconds / (fleet.machines * fleet.replicas))
    found = {
        "input_tokens": total,
        "hit_tokens": round(plan.hit_ratio * total),
        "hit_ratio": plan.hit_ratio,
        "hit_tokens_by_source": {name: round(share * total) for name, share in plan.shares.items()},
        "unbounded_hit_ratio": market.ceiling,
        "policy": setup.policy,
        "admission": setup.admission,
        "chosen_by": chosen_by,
        "pays": plan.net > 0,
        "fleet": asdict(fleet) | {"prefill_load_without_tierkv": load},
        "plan": _option(plan),
        "engines_alone": _option(alone),
        "options": list(map(_option, quotes)),
        "settings": settings,
        "command": _command(settings, served[0], flags),
        "trace": trace_figures(costs),
        "model": asdict(setup.model),
    }
    warnings = [*wording.input_warnings(costs), *plan.strains]
    if load > 1:
        warnings.append(
            f"Without tierkv, prefill alone needs {load:.1f} times this fleet's GPUs. The savings include GPUs that it "
            "does not have. Check --machines, --traffic and --prefill-speed."
        )
    if plan.refused_pins:
        warnings.append(f"Pins refused: {plan.refused_pins:,}. Pins may hold only half a tier.")
    if market.routed.scale < 0.5 and len(costs.tokens) < _FEW_REQUESTS:
        warnings.append(f"{len(costs.tokens):,} requests are few for so much traffic, so hits are rough.")
    if plan.option.shared and any(not quote.option.shared and quote.net > quotes[0].net for quote in quotes):
        warnings.append("The shared tier costs more than it saves: an option without it gains more.")
    if plan.option.drives and quotes[0].hit_ratio >= 0.999 * market.ceiling:
        warnings.append("This holds all that the trace reuses. A longer trace might show that more room pays.")
    return found | {"warnings": warnings, "assumptions": _assumptions(found, costs, fleet)}


def _assumptions(found: Figures, costs: Costs, fleet: Fleet) -> list[str]:
    prices, model = costs.prices, costs.setup.model
    weights = f", beside about {format_size(model.weight_bytes)} of weights" * bool(model.weight_bytes)
    rule = "in turn" if fleet.routing == "round-robin" else "to the longest match, unless it is overloaded"
    shared = {
        "valkey": "The shared tier is Valkey, which drops the least recently used.",
        "s3": f"The shared tier is S3, with blocks of {S3_BLOCK_TOKENS} tokens that expire after a day.",
    }
    return [
        *wording.traffic_and_model(found, costs),
        f"Fleet: {fleet.machines:,} machines (--machines) with {fleet.replicas} x {model.ranks} GPUs (--gpus, "
        f"--ranks), and {fleet.traffic:g} times the trace's traffic (--traffic), in copies that share nothing. "
        f"Requests go {rule} (--routing). Without tierkv, prefill takes "
        f"{found['fleet']['prefill_load_without_tierkv']:.0%} of the GPUs.",
        f"Each replica has an LRU cache of {format_size(fleet.engine_cache)} on its GPUs{weights} (--gpu-memory, "
        "--engine-cache). Only hits beyond those count as savings, and only if the freed GPU time is put to use.",
        f"A machine takes at most {format_size(fleet.most_host)} of RAM for the cache (--max-host), "
        f"{fleet.most_drives} drives (--max-drives) and {fleet.most_network:g} Gb/s (--max-network). Drives and links "
        "are at most half busy.",
        *([shared[fleet.shared]] if fleet.shared else []),
        f"Hardware: {costs.hardware.about} (--profile). A byte of disk holds {costs.setup.disk_ratio:.3g} of KV.",
        f"Prices: {prices.about}. A GPU is {dollars(prices['gpu']['per_hour'])} an hour (--prices).",
    ]


def _drives(option: Figures) -> str:
    return f"{option['drives']} x {option['drive']}" if option["drives"] else "none"


def answer(found: Figures) -> list[str]:
    """What to put in each machine, and what it saves."""
    plan, alone, fleet = found["plan"], found["engines_alone"], found["fleet"]
    parts = [f"{format_size(plan['host_bytes'])} of RAM"]
    parts.append(f"{_drives(plan)} drives" if plan["drives"] else "no drives")
    parts.append(f"a {plan['network_gbit']} Gb/s link" if plan["network_gbit"] else "no faster network")
    shared = (
        f" They share {format_size(plan['shared_bytes'])} on {fleet['shared'].title()}." if plan["shared_bytes"] else ""
    )
    lead = f"In each of {fleet['machines']:,} machines" if fleet["machines"] > 1 else "In the machine"
    lines = [
        f"{lead}: {parts[0]}, {parts[1]} and {parts[2]}.{shared}",
        f"Hits go from {alone['hit_ratio']:.1%} of input tokens, in the engines' own caches, to "
        f"{plan['hit_ratio']:.1%}. One cache with no bound would hit {found['unbounded_hit_ratio']:.1%}.",
        wording.money(plan["per_month"]),
        wording.first_token(alone["first_token_seconds"], plan["first_token_seconds"]),
    ]
    if found["chosen_by"] == "net" and not found["pays"]:
        lines[0] = f"Buy nothing: no option pays for itself. The nearest has {', '.join(parts)}.{shared}"
    return lines


def comparison(found: Figures) -> Section:
    """The plan as replayed, and then the options as they were all estimated."""
    columns = [found["engines_alone"], found["plan"], *found["options"]]

    def size(key: str) -> list[str]:
        return [format_size(int(column[key])) if column[key] else "none" for column in columns]

    def money(*keys: str) -> list[str]:
        return [dollars(sum(column["per_month"][f"{key}_dollars"] for key in keys)) for column in columns]

    rows = [
        ["RAM", *size("host_bytes")],
        ["Drives", *(f"{c['drives']} x {c['drive'].partition(',')[0]}" if c["drives"] else "none" for c in columns)],
        ["Their kind", *((c["drive"] or "").partition(",")[2].strip() or "-" for c in columns)],
        ["Of their rated writes", *(f"{c['wear']:.0%}" if c["drives"] else "-" for c in columns)],
        ["Input tokens hit", *(f"{c['hit_ratio']:.1%}" for c in columns)],
        ["First token, median", *(duration(c["first_token_seconds"]["p50"]) for c in columns)],
        ["First token, 99th", *(duration(c["first_token_seconds"]["p99"]) for c in columns)],
        ["Cost a month", *money("hardware")],
        ["GPU time saved", *money("saved")],
        ["Net gain", *money("net")],
    ]
    if found["fleet"]["shared"]:
        links = (f"{c['network_used_gbit']:.2g} of {c['network_gbit']}" if c["network_gbit"] else "-" for c in columns)
        rows[4:4] = ["Shared tier, in all", *size("shared_bytes")], ["Network, Gb/s", *links]
        rows.insert(-2, ["Of that, shared requests", *money("shared_requests")])
    return Section(
        ["Each machine", "No tierkv", "The plan", *(f"Option {n + 1}" for n in range(len(columns) - 2))], rows
    )


def command_note(found: Figures) -> str:
    replicas = found["fleet"]["replicas"]
    times = f" {replicas} times, each with its own GPUs and port" if replicas > 1 else ""
    return f"On each machine, with your own paths, run this{times}:"


COMPARISON_NOTE = (
    "The plan is option 1, replayed through the store's own directory. The options are all estimated as LRU tiers. "
    "Dollars are for the whole fleet."
)


def as_csv(found: Figures) -> str:
    """A row for each column of the comparison. No cell is a user's text."""
    named = [("engines_alone", "lru", found["engines_alone"]), ("plan", found["policy"], found["plan"])]
    named += [("option", "lru", option) for option in found["options"]]
    rows = [
        dict(zip(CSV_OPENING.split(","), (row, policy), strict=False))
        | {key: value for key, value in option.items() if isinstance(value, int | float)}
        | option["per_month"]
        for row, policy, option in named
    ]
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
