"""Say how much GPU memory, RAM and disk some traffic needs, and what that saves."""

import argparse
import json
import os
import sys
import textwrap
from pathlib import Path
from typing import TYPE_CHECKING

from tierkv.cli.table import format_table, print_text, printable
from tierkv.errors import ConfigError, InputError
from tierkv.settings import Settings
from tierkv.sizes import GIB, format_size, parse_size

if TYPE_CHECKING:
    from tierkv.planner.figures import Figures
    from tierkv.planner.model import Model
    from tierkv.planner.trace import Trace
    from tierkv.traces.tokens import Tokenize

_WORKLOADS = ("chat", "document", "agent")
_WIDTH, _BAR = 116, 50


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


def _retention(text: str) -> int | None:
    return None if text.lower() == "all" else 0 if text == "0" else _count(text)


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
    add("--ranks", type=_count, default=1, metavar="N", help="tensor-parallel ranks (default: 1)")
    add("--prefill-speed", type=positive, metavar="N", help="tokens a second (default: from the model's flops)")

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


def _model(args: argparse.Namespace) -> "Model":
    from tierkv.planner.configuration import read_config
    from tierkv.planner.model import EXAMPLE, Model, describe, parse_dtype

    if args.bytes_per_token is not None:
        if not 0 < (nbytes := parse_size(args.bytes_per_token, "--bytes-per-token")) <= GIB:
            raise ConfigError(f"--bytes-per-token must be from 1 to 1GiB, not {args.bytes_per_token}.")
        return Model("given by its size", nbytes, dtype=args.kv_dtype and parse_dtype(args.kv_dtype), ranks=args.ranks)
    config = read_config(args.model) if args.model else EXAMPLE
    return describe(args.model or "an example of 8B weights (--model)", config, args.kv_dtype, args.ranks)


def run(args: argparse.Namespace) -> int:
    from tierkv.planner import wording
    from tierkv.planner.costs import Costs
    from tierkv.planner.curve import Curve
    from tierkv.planner.figures import CSV_OPENING, as_csv, figures
    from tierkv.planner.page import OPENING, as_html
    from tierkv.planner.replay import Setup, Sizes, disk_ratio, replay
    from tierkv.planner.search import Plan, Search
    from tierkv.planner.sheets import load_sheet, profile_path

    named = {n: parse_size(getattr(args, n), f"--{n}") for n in Sizes._fields if getattr(args, n) is not None}
    if (args.target_hit or 0) > 1:
        raise ConfigError(f"--target-hit is a ratio, such as 0.3 or 30%, and cannot be {args.target_hit:g}.")
    if [args.json, args.csv == "-", args.html == "-"].count(True) > 1:
        raise ConfigError("Only one of --json, --csv and --html can be printed. Give the others a file.")
    if args.csv and args.csv == args.html:
        raise ConfigError(f"--csv and --html both name {args.csv!r}. Give each its own file.")
    outputs = [(args.csv, CSV_OPENING, as_csv), (args.html, OPENING, as_html)]
    for path, opening, _ in outputs:
        if path not in (None, "-"):
            check_output(path, opening)
    hardware = load_sheet("hardware", args.profile or (profile_path() if profile_path().exists() else None))
    prices, model = load_sheet("prices", args.prices), _model(args)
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

    costs, curve = Costs(trace, setup, hardware, prices, args.prefill_speed), Curve(trace)
    search = Search(costs, curve, named)
    if args.target_hit:
        chosen_by, plan = "target_hit", search.for_target(args.target_hit)
    elif args.budget:
        chosen_by, plan = "budget", search.for_budget(args.budget)
    elif named:
        chosen_by, plan = "given", Plan(Sizes(**named), replay(trace, setup, Sizes(**named)))
    else:
        chosen_by, plan = "knee", search.at_knee()
    found = figures(costs, curve, plan, chosen_by)
    found |= {
        "warnings": [*model.warnings, *trace.warnings, *wording.warnings(found)],
        "assumptions": wording.assumptions(found, costs),
    }

    if args.json:
        print(json.dumps(found, indent=2))
    elif "-" not in (args.csv, args.html):
        print_text(_as_text(found))
    for path, _, render in outputs:
        if path is not None:
            write_output(path, render(found))
    return 0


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

    def wrapped(text: str, lead: str) -> str:
        return textwrap.fill(
            printable(text), _WIDTH, initial_indent=lead, subsequent_indent="  ", break_on_hyphens=False
        )

    tables = [format_table(*section) for section in wording.sections(found).values() if section.rows]
    parts = [
        "\n".join([*wording.answer(found), *(wrapped(line, "! ") for line in found["warnings"])]),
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
            bar = "#" * round(_BAR * point["hit_ratio"] / found["unbounded_hit_ratio"])
            mark = " <- knee" if point["blocks"] == knee else ""
            lines.append(f"{format_size(point['capacity_bytes']):>10} {point['hit_ratio']:6.1%}  {bar}{mark}")
    return "\n".join(lines)
