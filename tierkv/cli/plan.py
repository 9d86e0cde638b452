"""Say how much GPU memory, RAM and disk some traffic needs, and what that saves."""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tierkv.cli import fleet as fleet_command
from tierkv.cli.table import format_table, print_text, wrapped
from tierkv.errors import ConfigError, InputError
from tierkv.settings import Settings
from tierkv.sizes import GIB, format_size, parse_size

if TYPE_CHECKING:
    from tierkv.planner.costs import Costs
    from tierkv.planner.figures import Figures
    from tierkv.planner.fleet import Fleet
    from tierkv.planner.model import Model
    from tierkv.planner.sheets import Sheet
    from tierkv.planner.trace import Trace
    from tierkv.traces.tokens import Tokenize

_WORKLOADS = ("chat", "document", "agent")
_BAR = 50


def positive(text: str) -> float:
    try:
        number = float(text.removeprefix("$").removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = 0
    if not 1e-6 <= number <= 1e12:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return number


def _count(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) <= 2**20):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**20:,}")
    return int(text)


def _count_or_zero(text: str) -> int:
    return 0 if text == "0" else _count(text)


def _retention(text: str) -> int | None:
    return None if text.lower() == "all" else _count_or_zero(text)


def configure_traffic(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("traffic").add_argument
    add("trace", nargs="?", metavar="TRACE", help="JSON Lines, JSON or CSV, a folder of them, or - for standard input")
    add("--workload", choices=_WORKLOADS, help="with no trace, one built-in workload (default: all three)")
    add("--rate", type=positive, metavar="N", help="requests a second, if no trace says (default: 1)")
    add("--time-unit", choices=("s", "ms", "us", "ns"), help="of the times in the trace (default: by its kind)")
    add("--tokenizer", metavar="NAME_OR_FOLDER", help="for logs of text (default: the model's)")
    add("--block-tokens", type=_count, metavar="N", help="tokens in a block (default: by the kind of traffic)")


def configure(parser: argparse.ArgumentParser) -> None:
    configure_traffic(parser)
    group = parser.add_argument_group("model (default: an 8B model with GQA)")
    add, either = group.add_argument, group.add_mutually_exclusive_group().add_argument
    either("--model", metavar="NAME_OR_CONFIG", help="a hub name, a config.json, or a folder with one")
    either("--bytes-per-token", metavar="SIZE", help="the KV of a token, over all layers and ranks")
    add("--kv-dtype", metavar="DTYPE", help="bf16, fp16, fp32, fp8 or nvfp4 (default: the model's)")
    add(
        "--ranks",
        type=_count,
        metavar="N",
        help="tensor-parallel ranks (default: 1, or in a fleet the fewest that fit)",
    )
    add("--prefill-speed", type=positive, metavar="N", help="tokens a second (default: from the model's flops)")
    add("--gpu-memory", metavar="SIZE", help="of each GPU (default: 80GB)")
    add("--engine-cache", metavar="SIZE", help="a replica's own KV, on all its GPUs (default: what the weights leave)")

    group = parser.add_argument_group("cache (with no sizes, they are recommended)")
    add, either = group.add_argument, group.add_mutually_exclusive_group().add_argument
    for name in ("gpu", "host", "disk"):
        add(f"--{name}", metavar="SIZE", help="such as 64GiB; off if only another is named")
    either("--target-hit", type=positive, metavar="RATIO", help="find the cheapest mix that hits this, as 0.3 or 30%%")
    either("--budget", type=positive, metavar="DOLLARS", help="find the most hits for this much a month")
    policies = ("lru", "adaptive", "optimal")
    add("--policy", type=str.lower, choices=policies, default=Settings().eviction, help="(default: %(default)s)")
    add("--admission", type=str.lower, choices=("all", "learned"), default="all", help="(default: %(default)s)")
    add("--write", choices=("behind", "on_eviction"), default="behind", help="as the store's setting")
    add(
        "--retention",
        type=_retention,
        default=0,
        metavar="TOKENS",
        help="keep windows and states so often, or `all` (default: as vLLM, where prompts end or part)",
    )
    add("--max-idle", type=positive, metavar="SECONDS", help="as the store's setting")
    add(
        "--disk-ratio", type=positive, metavar="N", help="bytes of KV in a byte of disk (default: from the dtype, or 1)"
    )

    add = parser.add_argument_group("fleet (--host and --disk are then for each machine)").add_argument
    add("--machines", type=_count, metavar="N", help="plan what to put in each of so many machines")
    add("--gpus", type=_count, metavar="N", help="in each machine (default: 8)")
    add("--max-host", metavar="SIZE", help="the most RAM that a machine can give the cache (default: 1536GiB)")
    add("--max-drives", type=_count_or_zero, metavar="N", help="the most drives in a machine (default: 8)")
    add("--max-network", type=positive, metavar="GBIT", help="a machine's fastest link, in Gb/s (default: 200)")
    add("--traffic", type=positive, metavar="TIMES", help="the fleet's traffic over the trace's (default: 1)")
    add("--routing", type=str.lower, choices=("prefix", "round-robin"), help="(default: prefix)")
    add("--shared", type=str.lower, choices=("none", "valkey", "s3"), help="a tier that all share (default: none)")
    add("--shared-size", metavar="SIZE", help="of Valkey (default: chosen)")

    add = parser.add_argument_group("data and output").add_argument
    add("--profile", metavar="FILE", help="hardware figures (default: what `tierkv bench` wrote, or built-in ones)")
    add("--prices", metavar="FILE", help="prices (default: built-in ones)")
    add("--csv", metavar="FILE", help="write the plan and the curve as CSV, or print it with -")
    add("--html", metavar="FILE", help="write a report with plots")


def load_traffic(args: argparse.Namespace, model: str | None = None) -> "Trace":
    from tierkv.planner.reading import read_trace
    from tierkv.planner.workloads import make_workload
    from tierkv.traces.tokens import approximate_tokens, load_tokenizer

    if args.trace is None:
        return make_workload([args.workload] if args.workload else list(_WORKLOADS), args.rate or 1, args.block_tokens)
    if args.workload:
        raise ConfigError("Give a trace or --workload, not both.")
    notes = []

    def tokenizer() -> "Tokenize":
        if name := args.tokenizer or (model and (os.path.dirname(model) or "." if os.path.isfile(model) else model)):
            try:
                return load_tokenizer(name)
            except ConfigError:
                if args.tokenizer:
                    raise
        notes.append("Tokens are approximate: no tokenizer was given or found with the model (--tokenizer).")
        return approximate_tokens

    trace = read_trace(args.trace, tokenizer, args.block_tokens, args.rate, args.time_unit)
    trace.notes += notes
    return trace


def _models(args: argparse.Namespace, hardware: "Sheet", prices: "Sheet") -> tuple["Model", "Model"]:
    """The model on the ranks of the plan, and on those of an engine: more, if the weights leave too little room."""
    from tierkv.planner.configuration import read_config
    from tierkv.planner.fleet import engine_cache, fewest_ranks
    from tierkv.planner.model import EXAMPLE, Model, describe, parse_dtype

    if args.bytes_per_token is not None:
        if not 0 < (nbytes := parse_size(args.bytes_per_token, "--bytes-per-token")) <= GIB:
            raise ConfigError(f"--bytes-per-token must be from 1 to 1GiB, not {args.bytes_per_token}.")
        dtype = args.kv_dtype and parse_dtype(args.kv_dtype)
        return (model := Model("given by its size", nbytes, dtype=dtype, ranks=args.ranks or 1)), model
    config = read_config(args.model) if args.model else EXAMPLE
    name, gpus = args.model or "an example of 8B weights (--model)", fleet_command.gpus(args, hardware)
    model, memory = describe(name, config, args.kv_dtype, args.ranks or 1), fleet_command.gpu_memory(args, prices)
    if fleet_command.is_asked(args):
        ranks = args.ranks or fewest_ranks(model, memory, [n for n in range(1, gpus + 1) if not gpus % n])
        return (model := describe(name, config, args.kv_dtype, ranks)), model
    if args.engine_cache or (args.ranks and engine_cache(model, memory)):
        return model, model
    ranks = fewest_ranks(model, memory, [model.ranks << power for power in range(9)])
    return model, describe(name, config, args.kv_dtype, ranks)


def run(args: argparse.Namespace) -> int:
    from tierkv.planner import figures, page, proposal
    from tierkv.planner.costs import Costs
    from tierkv.planner.replay import Setup, Sizes, disk_ratio
    from tierkv.planner.sheets import load_sheet, profile_path

    named = {n: parse_size(getattr(args, n), f"--{n}") for n in Sizes._fields if getattr(args, n) is not None}
    if (args.target_hit or 0) > 1:
        raise ConfigError(f"--target-hit is a ratio, such as 0.3 or 30%, and cannot be {args.target_hit:g}.")
    if [args.json, args.csv == "-", args.html == "-"].count(True) > 1:
        raise ConfigError("Only one of --json, --csv and --html can be printed. Give the others a file.")
    if args.csv and args.csv == args.html:
        raise ConfigError(f"--csv and --html both name {args.csv!r}. Give each its own file.")
    is_fleet = fleet_command.is_asked(args)
    outputs = [
        (args.csv, figures.CSV_OPENING, proposal.as_csv if is_fleet else figures.as_csv),
        (args.html, page.OPENING, page.fleet_as_html if is_fleet else page.as_html),
    ]
    for path, opening, _ in outputs:
        if path not in (None, "-"):
            check_output(path, opening)
    hardware = load_sheet("hardware", args.profile or (profile_path() if profile_path().exists() else None))
    prices = load_sheet("prices", args.prices)
    model, served = _models(args, hardware, prices)
    fleet = fleet_command.describe_fleet(args, served, hardware, prices)
    ratio = disk_ratio(hardware["compression"][model.dtype.partition("_")[0]]) if model.dtype else 1.0
    setup = Setup(
        model,
        args.policy,
        args.disk_ratio or ratio,
        args.write,
        args.max_idle,
        retention=args.retention,
        admission=args.admission,
    )
    trace = load_traffic(args, args.model)
    for name, least in setup.block_bytes(trace)._asdict().items():
        if 0 < named.get(name, 0) < least:
            raise ConfigError(f"--{name} {getattr(args, name)} is smaller than one block, {format_size(least)}.")

    costs = Costs(trace, setup, hardware, prices, args.prefill_speed)
    if is_fleet:
        found = fleet_command.plan_fleet(args, costs, fleet, named)
    else:
        found = _plan_store(args, costs, fleet, named, served)
    if args.json:
        print(json.dumps(found, indent=2))
    elif "-" not in (args.csv, args.html):
        print_text(fleet_command.as_text(found) if is_fleet else _as_text(found))
    for path, _, render in outputs:
        if path is not None:
            write_output(path, render(found))
    return 0


def _plan_store(
    args: argparse.Namespace, costs: "Costs", fleet: "Fleet", named: dict[str, int], served: "Model"
) -> "Figures":
    from tierkv.planner import wording
    from tierkv.planner.curve import Curve
    from tierkv.planner.figures import figures
    from tierkv.planner.fleet import fewest_engines
    from tierkv.planner.replay import Sizes, replay
    from tierkv.planner.search import Plan, Search

    trace, curve, engines = costs.trace, Curve(costs.trace), fewest_engines(costs, served, fleet)
    search = Search(costs, curve, named, fleet.most_host, engines.hits)
    if args.target_hit:
        chosen_by, plan = "target_hit", search.for_target(args.target_hit)
    elif args.budget:
        chosen_by, plan = "budget", search.for_budget(args.budget)
    elif named:
        chosen_by, plan = "given", Plan(Sizes(**named), replay(trace, costs.setup, Sizes(**named)))
    else:
        chosen_by, plan = "knee", search.at_knee()
    found = figures(costs, curve, plan, chosen_by, engines)
    warnings = [*wording.input_warnings(costs), *wording.warnings(found, fleet.most_host)]
    return found | {"warnings": warnings, "assumptions": wording.assumptions(found, costs)}


def check_output(path: str, opening: str) -> None:
    """Before the work starts. A slip such as `--csv trace.csv` must not cost the trace."""
    try:
        if Path(path).is_dir() or not Path(path).parent.is_dir():
            raise InputError(f"Cannot write {path!r}. Name a file in a folder that exists.")
        if Path(path).is_file():
            with open(path, errors="replace") as file:
                if file.read(len(opening)) not in ("", opening):
                    raise InputError(f"{path!r} exists and this command did not write it. Name another, or remove it.")
    except OSError as error:
        raise InputError(f"Cannot write {path!r}: {error.strerror}.") from None


def write_output(path: str, text: str) -> None:
    if path == "-":
        sys.stdout.buffer.write(text.encode(errors="replace"))
        return
    try:
        Path(path).write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {path!r}: {error.strerror}.") from None


def _as_text(found: "Figures") -> str:
    from tierkv.planner import wording

    tables = [format_table(*section) for section in wording.sections(found).values() if section.rows]
    parts = [
        "\n".join([*map(wrapped, wording.answer(found)), *(wrapped(line, "! ") for line in found["warnings"])]),
        _chart(found) if found["chosen_by"] != "given" and found["unbounded_hit_ratio"] else None,
        tables[0],
        wrapped(wording.wear(found) or "", ""),
        *tables[1:],
        "\n".join(["Assumptions", *(wrapped(line, "- ") for line in found["assumptions"])]),
    ]
    return "\n\n".join(filter(None, parts))


def _chart(found: "Figures") -> str:
    """A row for each doubling of capacity."""
    knee, lines = found["knee"]["blocks"], ["Hit ratio against capacity, for one LRU tier"]
    shown = {int(knee * 2**power) for power in range(-7, 5)} - {0}
    for point in found["curve"]:
        if point["blocks"] in shown:
            bar = "#" * round(_BAR * point["hit_ratio"] / found["curve"][-1]["hit_ratio"])
            mark = " <- knee" if point["blocks"] == knee else ""
            lines.append(f"{format_size(point['capacity_bytes']):>10} {point['hit_ratio']:6.1%}  {bar}{mark}")
    return "\n".join(lines)
