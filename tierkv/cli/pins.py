"""List the pins of a running cache, or release one."""

import argparse
import json

from tierkv.cli.reaching import WHERE, running_caches
from tierkv.cli.table import format_table
from tierkv.errors import PinError
from tierkv.sizes import format_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=WHERE)
    parser.add_argument("--release", metavar="ID", help="end this pin, in each replica that has it")


def run(args: argparse.Namespace) -> int:
    caches = {cache.name: cache for cache in running_caches(args.path)}
    pins = [{"folder": name} | pin for name, cache in caches.items() for pin in cache.pins()]
    if args.release is not None:
        if not (pins := [pin for pin in pins if pin["id"] == args.release]):
            raise PinError(f"There is no pin {args.release!r}. It may have expired.")
        for pin in pins:
            caches[pin["folder"]].unpin(pin["id"])
    if args.json:
        print(json.dumps({"pins" if args.release is None else "released": pins}, indent=2))
        return 0
    rows = [
        (
            pin["id"],
            pin["folder"].rpartition("/")[2],
            pin["tenant"] or "-",
            pin["tier"],
            pin["tokens"],
            format_size(pin["nbytes"]),
            pin["expires_at"][:19].replace("T", " ") if pin["expires_at"] else "never",
        )
        for pin in pins
    ]
    first = "pin" if args.release is None else "released"
    print(format_table((first, "store", "tenant", "tier", "tokens", "size", "ends (UTC)"), rows, left=4))
    return 0
