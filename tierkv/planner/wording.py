"""A plan in words and tables, for the terminal and the page alike."""

from typing import NamedTuple

import numpy as np

from tierkv.planner.costs import Costs
from tierkv.planner.figures import Figures
from tierkv.sizes import GIB, KIB, MIB, format_size

TIER_WORDS = {"gpu": "GPU memory", "host": "RAM", "disk": "disk"}
_SHORT_TRACE_SECONDS = 600


class Section(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def dollars(amount: float) -> str:
    return f"{'-' if amount < 0 else ''}${abs(amount):,.{0 if abs(amount) >= 100 or not amount else 2}f}"


def duration(seconds: float) -> str:
    for least, unit, name in ((172_800, 86_400, "days"), (7200, 3600, "hours"), (120, 60, "minutes"), (1, 1, "s")):
        if seconds >= least:
            return f"{seconds / unit:.3g} {name}"
    return f"{seconds * 1000:.3g} ms"


def flag_size(nbytes: int) -> str:
    units = (GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB"), (1, "")
    return next(f"{nbytes // unit}{name}" for unit, name in units if not nbytes % unit)


def money(month: Figures) -> str:
    saved, net = month["saved_dollars"], month["net_dollars"]
    return (
        f"It costs {dollars(month['hardware_dollars'])} a month and {'saves' if saved >= 0 else 'wastes'} "
        f"{dollars(abs(saved))} of GPU time ({abs(month['saved_gpu_hours']):,.0f} hours): "
        f"a net {'gain' if net >= 0 else 'loss'} of {dollars(abs(net))}."
    )


def first_token(before: Figures, after: Figures) -> str:
    return f"The median time to first token goes from {duration(before['p50'])} to {duration(after['p50'])}."


def answer(found: Figures) -> list[str]:
    """What to buy, and what it saves."""
    first = found["first_token_seconds"]
    sizes = {name: tier["capacity_bytes"] for name, tier in found["tiers"].items() if tier["capacity_bytes"]}
    ceiling = f"A cache with no bound would hit {found['unbounded_hit_ratio']:.1%}."
    own = f"The engines' own GPU caches hit {found['engine']['hit_ratio']:.1%}, and savings count only what is beyond."
    if not sizes:
        why = {"given": "every tier is off", "budget": "no hit can be had for that budget"}
        return [f"No cache: {why.get(found['chosen_by'], 'none pays for itself on this traffic')}.", ceiling, own]
    lead = {
        "given": "Plan",
        "knee": "Recommended",
        "target_hit": "Cheapest mix for the target",
        "budget": "Most hits for the budget",
    }[found["chosen_by"]]
    flags = " ".join(f"--{name} {flag_size(size)}" for name, size in sizes.items())
    mix = " + ".join(f"{format_size(size)} of {TIER_WORDS[name]}" for name, size in sizes.items())
    policy = found["policy"].replace("lru", "LRU")
    return [
        f"{lead}: {mix}" + ("" if found["chosen_by"] == "given" else f" ({flags})"),
        f"It hits {found['hit_ratio']:.1%} of input tokens with the {policy} policy. {ceiling}",
        own,
        money(found["per_month"]),
        first_token(first["engines_alone"], first["cached"]),
    ]


def warnings(found: Figures, most_host: int) -> list[str]:
    disk, trace, said = found["disk"], found["trace"], []
    if disk["busy"] > 1:
        said.append(f"The disk cannot keep up: it needs {disk['busy']:.1f} times its speed, so expect fewer hits.")
    if disk["drive_writes_per_day"] > disk["rated_drive_writes_per_day"]:
        said.append(
            f"To last, the disk tier must lie on {format_size(disk['bytes_to_buy'])} of drives. The cost is for those."
        )
    if slower := found["slower_than_recomputing"]:
        said.append(f"Reloading is slower than recomputing for {slower:,} of {trace['requests']:,} requests.")
    if refused := found["refused_pins"]:
        said.append(f"Pins refused: {refused:,}. Their prefixes were not stored, or pins may hold only half a tier.")
    engine, model = found["engine"], found["model"]
    if found["tiers"]["host"]["capacity_bytes"] > most_host:
        said.append(f"A machine has only {format_size(most_host)} of RAM for a cache (--max-host).")
    if engine["ranks"] != model["ranks"]:
        said.append(
            f"The weights take about {format_size(model['weight_bytes'])}, too much for --ranks {model['ranks']}. "
            f"The savings are against replicas of {engine['ranks']} GPUs, but hits, bytes and times are off until you "
            "raise --ranks or --gpu-memory."
        )
    if engine["replicas"] > 1:
        said.append(
            f"Without tierkv, prefill alone keeps {engine['replicas']:,} replicas busy, and this plan gives them all "
            "one store. If they are on several machines, give --machines."
        )
    return said


def input_warnings(costs: Costs) -> list[str]:
    """Those that hold for any plan of this model and trace."""
    setup, trace = costs.setup, costs.trace
    said = [*setup.model.warnings, *trace.warnings]
    if trace.seconds < _SHORT_TRACE_SECONDS:
        said.append(f"The trace lasts only {duration(trace.seconds)}, so figures for a day or a month are rough.")
    if (pause := np.diff(trace.times, prepend=0).max()) > max(trace.seconds / 2, 3600):
        said.append(
            f"No request comes for {duration(pause)} of the trace's {duration(trace.seconds)}, and the figures for a "
            "day or a month count that pause. Look for a stray time, or plan the parts one at a time."
        )
    if setup.admission == "learned" and setup.policy != "adaptive":
        said.append("Only --policy adaptive learns, so nothing is declined.")
    return said


def sections(found: Figures) -> dict[str, Section]:
    total, first = found["input_tokens"], found["first_token_seconds"]
    tiers = [
        [
            name,
            format_size(tier["capacity_bytes"]) if tier["capacity_bytes"] else "off",
            f"{tier['hit_tokens']:,}",
            f"{tier['hit_tokens'] / total:.1%}",
            dollars(tier["dollars_per_month"]),
            f"from {tier['break_even_tokens']:,} tokens" if tier["break_even_tokens"] else "never",
        ]
        for name, tier in found["tiers"].items()
    ]
    bills = [
        [
            name,
            f"{bill['hit_ratio']:.1%}",
            *(dollars(bill[key]) for key in ("input_uncached", "input_cached", "output")),
        ]
        for name, bill in found["providers"].items()
    ]
    labels = {"uncached": "no cache", "engines_alone": "no tierkv", "cached": "plan"}
    times = [[label, *map(duration, first[key].values())] for key, label in labels.items()]
    return {
        "tiers": Section(["Tier", "Size", "Hit tokens", "Of input", "A month", "Beats recomputing"], tiers),
        "first_token": Section(["Time to first token", "Median", "90th percentile", "99th percentile"], times),
        "providers": Section(["A month at a provider", "Hits", "Input, uncached", "Input, cached", "Output"], bills),
    }


def wear(found: Figures) -> str | None:
    disk = found["disk"]
    if not found["tiers"]["disk"]["capacity_bytes"]:
        return None
    return (
        f"The disk tier takes {format_size(int(disk['written_bytes_per_day']))} of writes a day: "
        f"{disk['drive_writes_per_day']:,.1f} times its size, on drives rated for "
        f"{disk['rated_drive_writes_per_day']:g}. It is busy {disk['busy']:.0%} of the time."
    )


def traffic_and_model(found: Figures, costs: Costs) -> list[str]:
    trace, setup, model = found["trace"], costs.setup, costs.setup.model
    kv = [f"{format_size(model.full_bytes)} a token"] if model.full_bytes else []
    if model.window_bytes:
        kv.append(f"{format_size(model.window_bytes)} a token in windows of {model.window:,}")
    if model.state_bytes:
        kv.append(f"{format_size(model.state_bytes)} of state at multiples of {model.page_tokens:,} tokens")
    kept = "everywhere" if setup.retention is None else "where prompts end or part, as vLLM keeps them"
    kept += f", and every {setup.retention:,} tokens" if setup.retention else ""
    return [
        f"Traffic: {trace['name']}, {trace['requests']:,} requests and {found['input_tokens']:,} input tokens in "
        f"{duration(trace['seconds'])}, in blocks of {trace['block_tokens']:,}. The cache starts empty, and a month is "
        "this traffic round the clock.",
        *costs.trace.notes,
        f"Model: {model.name}. KV is {' + '.join(kv)}{f' in {model.dtype}' if model.dtype else ''}"
        f"{f', and all sizes are totals over {model.ranks} ranks' if model.ranks > 1 else ''}."
        + f" A token meets {model.token_flops / 2e9:.3g} billion weights."
        * bool(model.token_flops),
        *[f"Windows and states are stored {kept} (--retention)."] * bool(model.window_bytes or model.state_bytes),
        f"Prefill: {1 / costs.mean_token_seconds:,.0f} tokens a second on these prompts (--prefill-speed). No request "
        "queues, and the GPU waits for each reload.",
    ]


def assumptions(found: Figures, costs: Costs) -> list[str]:
    setup, prices, engine = costs.setup, costs.prices, found["engine"]
    speeds = ", ".join(f"{name} {speed / 1e9:,g}" for name, speed in zip(TIER_WORDS, costs.read_speeds, strict=True))
    is_high = found["curve"][-1]["hit_ratio"] > found["unbounded_hit_ratio"]
    return [
        *traffic_and_model(found, costs),
        *["The curve lets a hit end at any block, so it is too high for this model. The plan is not."] * is_high,
        f"Replicas: {engine['replicas']:,}, the fewest that keep up with the prefill without tierkv. Each has an LRU "
        f"cache of {format_size(engine['cache_bytes'])} on its GPUs (--gpu-memory, --engine-cache). Give "
        "--engine-cache 0 for an engine that has none, such as transformers.",
        f"Hardware: {costs.hardware.about}. Reloads in GB/s: {speeds} (--profile).",
        f"A byte of disk holds {setup.disk_ratio:.3g} of KV, after compression and the files' own room (--disk-ratio).",
        f"Prices: {prices.about}. A GPU is {dollars(prices['gpu']['per_hour'])} an hour, and a GB is "
        f"{dollars(prices['host']['per_gb'])} of RAM or {dollars(prices['disk']['per_gb'])} of disk (--prices). "
        "Providers run their own models, with every breakpoint well placed.",
    ]
