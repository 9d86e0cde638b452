"""Remove a tenant, a cache salt, a model or everything from a running cache, with the pins on it."""

import argparse
import json

from tierkv.cli.reaching import WHERE, add_selection, running_caches
from tierkv.errors import InputError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=WHERE)
    add_selection(parser)
    parser.add_argument("--all", action="store_true", help="every block")


def run(args: argparse.Namespace) -> int:
    selection = args.model, args.tenant, args.cache_salt
    if args.all == any(name is not None for name in selection):
        raise InputError("Say what to delete: --tenant or --cache-salt, --model, both of those, or else --all.")
    blocks = sum(cache.delete(*selection, args.all) for cache in running_caches(args.path))
    told = f"Deleted {blocks:,} blocks." if blocks else "The cache has no such blocks, so nothing was deleted."
    print(json.dumps({"blocks": blocks}) if args.json else told)
    return 0
