"""The part of `tierkv plan` that sizes a fleet."""

import argparse
import os
from typing import TYPE_CHECKING

from tierkv.cli.table import format_table, printable, wrapped
from tierkv.errors import ConfigError
from tierkv.sizes import format_size, parse_size

if TYPE_CHECKING:
    from tierkv.planner.costs import Costs
    from tierkv.planner.figures import Figures
    from tierkv.planner.fleet import Fleet
    from tierkv.planner.model import Model
    from tierkv.planner.sheets import Sheet

FLAGS = ("machines", "gpus", "traffic", "routing", "shared", "shared_size", "max_drives", "max_network")
_MOST_MACHINES, _MOST_DRIVES = 4096, 32


def is_asked(args: argparse.Namespace) -> bool:
    return any(getattr(args, name) is not None for name in FLAGS)


def gpu_memory(args: argparse.Namespace, prices: "Sheet") -> float:
    return parse_size(args.gpu_memory, "--gpu-memory") if args.gpu_memory else prices["gpu"]["memory_gb"] * 1e9


def gpus(args: argparse.Namespace, hardware: "Sheet") -> int:
    return int(args.gpus or hardware["machine"]["gpus"])


def describe_fleet(args: argparse.Namespace, model: "Model", hardware: "Sheet", prices: "Sheet") -> "Fleet":
    """Without the fleet's flags it is one replica, of which only the limits and the engine's own cache matter."""
    from tierkv.planner.fleet import Fleet, check_fits, engine_cache, fitting_memory

    machine, memory, count = hardware["machine"], gpu_memory(args, prices), gpus(args, hardware)
    if is_asked(args) and not (args.gpu_memory or args.engine_cache):
        memory = fitting_memory(model, memory)
    own = parse_size(args.engine_cache, "--engine-cache") if args.engine_cache else engine_cache(model, memory)
    most_host = parse_size(args.max_host, "--max-host") if args.max_host else int(machine["host_gib"] * 2**30)
    most_drives = int(machine["drives"]) if args.max_drives is None else args.max_drives
    limits = own, most_host, most_drives, args.max_network or machine["network_gbit"]
    if not is_asked(args):
        return Fleet(1, 1, *limits)
    if args.gpu or args.policy == "optimal":
        raise ConfigError("A fleet's engines have neither --gpu nor --policy optimal. Their own is --engine-cache.")
    if (args.machines or 1) > _MOST_MACHINES or count > 128 or most_drives > _MOST_DRIVES:
        raise ConfigError(
            f"A fleet may have {_MOST_MACHINES:,} machines, each with 128 GPUs and {_MOST_DRIVES} drives."
        )
    if not most_host or limits[-1] < 1 or (args.host and not parse_size(args.host, "--host")):
        raise ConfigError("An engine needs some host memory, and a machine at least 1 Gb/s of network.")
    if args.shared_size and (args.shared != "valkey" or not parse_size(args.shared_size, "--shared-size")):
        raise ConfigError("--shared-size needs --shared valkey, and a size above zero. S3 has no bound.")
    if count % model.ranks:
        raise ConfigError(f"A machine's {count} GPUs (--gpus) do not divide into replicas of {model.ranks} (--ranks).")
    if not args.engine_cache:
        check_fits(model, memory)
    traffic = args.traffic or 1, args.routing or "prefix", None if args.shared == "none" else args.shared
    return Fleet(args.machines or 1, count // model.ranks, *limits, *traffic, int(memory))


def plan_fleet(args: argparse.Namespace, costs: "Costs", fleet: "Fleet", named: dict[str, int]) -> "Figures":
    from tierkv.planner.proposal import figures
    from tierkv.planner.purchase import Market, choose

    fixed = named | ({"shared": parse_size(args.shared_size, "--shared-size")} if args.shared_size else {})
    market = Market(costs, fleet, fixed)
    offered = market.quotes()
    quotes = choose(offered, bool(fleet.shared), args.target_hit, args.budget)
    chosen_by = "target_hit" if args.target_hit else "budget" if args.budget else "given" if fixed else "net"
    name = args.model if args.model and not os.path.isfile(os.path.expanduser(args.model)) else "MODEL"
    dtype = (costs.setup.model.dtype or "") if args.kv_dtype not in (None, "auto") else ""
    flags = ["--kv-cache-dtype", "fp8"] if dtype.startswith("float8") else []
    if dtype == "nvfp4":
        flags = ["--kv-cache-dtype", args.kv_dtype.lower()]
    found = figures(costs, fleet, market, quotes, chosen_by, (name, flags))
    if fleet.gpu_memory > (usual := gpu_memory(args, costs.prices)):
        found["warnings"].append(
            f"The weights do not fit on GPUs of {usual / 1e9:g} GB, so the plan is for GPUs of "
            f"{fleet.gpu_memory / 1e9:g} GB, at the same price and speed. Give your own as --gpu-memory and --prices."
        )
    with_drives = [quote for quote in offered if quote.option.drives]
    if with_drives and not quotes[0].option.drives and all(quote.strains for quote in with_drives):
        found["warnings"].append("No drives within --max-drives could take this traffic: they would wear out, or lag.")
    if named.get("host", 0) > fleet.most_host:
        found["warnings"].append(f"--host is more than the {format_size(fleet.most_host)} that fit (--max-host).")
    if found["hit_ratio"] < (args.target_hit or 0):
        found["warnings"].append(
            "The replay hits less than the estimate, and misses --target-hit. Ask for a little more."
        )
    return found


def as_text(found: "Figures") -> str:
    from tierkv.planner import proposal

    parts = [
        "\n".join([*map(wrapped, proposal.answer(found)), *(wrapped(line, "! ") for line in found["warnings"])]),
        format_table(*proposal.comparison(found)),
        wrapped(proposal.COMPARISON_NOTE),
        f"{proposal.command_note(found)}\n{printable(found['command'])}",
        "\n".join(["Assumptions", *(wrapped(line, "- ") for line in found["assumptions"])]),
    ]
    return "\n\n".join(parts)
