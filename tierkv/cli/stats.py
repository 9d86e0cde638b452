"""Show the tiers and counters of a running cache."""

import argparse
import json

from tierkv.cli.reaching import WHERE, running_caches
from tierkv.cli.table import format_table
from tierkv.sizes import format_size

_DRIVE_SIZES = ("cap_bytes", "used_bytes", "written_bytes")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=WHERE)
    parser.add_argument("--flush", action="store_true", help="first wait until all that is stored is on disk")


def run(args: argparse.Namespace) -> int:
    stores = {}
    for cache in running_caches(args.path):
        if args.flush:
            cache.flush()
        stores[cache.name] = cache.stats()
    if args.json:
        print(json.dumps(stores, indent=2))
        return 0
    for name, stats in stores.items():
        sizes, counts = ("capacity_bytes", "used_bytes", "pinned_bytes"), ("blocks", "hit_tokens", "evicted_blocks")
        rows = [
            (tier, *(format_size(row[size]) for size in sizes), *(row[count] for count in counts))
            for tier, row in stats.pop("tiers").items()
            if row["capacity_bytes"] or row["hit_tokens"]
        ]
        tenants = [
            (tenant, format_size(row["quota_bytes"]), format_size(row["used_bytes"]), row["quota_pins"], row["pins"])
            for tenant, row in stats.pop("tenants", {}).items()
        ]
        drives = [
            (row["path"], row["health"], *(format_size(row[size]) for size in _DRIVE_SIZES), row["errors"])
            for row in stats.pop("drives", ())
        ]
        header = ("tier", "capacity", "used", "pinned", "blocks", "hit tokens", "evicted")
        counters = format_table(("counter", "value"), [(key.replace("_", " "), value) for key, value in stats.items()])
        print(f"{name}\n\n{format_table(header, rows)}\n\n{counters}\n")
        if drives:
            print(format_table(("drive", "health", "cap", "used", "written", "errors"), drives) + "\n")
        if tenants:
            print(format_table(("tenant", "quota", "used", "quota of pins", "pins"), tenants) + "\n")
    return 0
