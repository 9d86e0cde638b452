"""Show what a cache folder holds. It may be in use."""

import argparse
from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from tierkv.cli import folders, keyfile
from tierkv.cli.table import format_table
from tierkv.sizes import format_size

if TYPE_CHECKING:
    from tierkv.disk.survey import Survey


def configure(parser: argparse.ArgumentParser) -> None:
    folders.add_paths(parser)
    keyfile.add_option(parser)


def run(args: argparse.Namespace) -> int:
    from tierkv.disk.survey import survey

    keys = keyfile.read_keys(args)
    folders.report_each(args, lambda path: survey(path, read_records=False, keys=keys), asdict, _show)
    return 0


def _show(found: "Survey") -> None:
    cap = f" of {format_size(found.cap_bytes)}" if found.cap_bytes else ""
    print(f"{found.path}{' (in use)' if found.in_use else ''}")
    print(f"{format_size(found.file_bytes)}{cap} in files, {found.blocks:,} blocks, {found.pins:,} pins\n")
    rows = [
        (
            holding.model,
            holding.tenant or "-",
            holding.blocks,
            holding.low_blocks,
            format_size(holding.raw_bytes),
            format_size(holding.stored_bytes),
            f"{holding.raw_bytes / holding.stored_bytes:.2f}",
            f"{datetime.fromtimestamp(holding.last_used, UTC):%Y-%m-%d %H:%M}",
        )
        for holding in found.holdings
    ]
    print(format_table(("model", "tenant", "blocks", "low", "KV", "stored", "ratio", "last used (UTC)"), rows, left=2))
    if found.keys:
        print("\n" + format_table(("key", "blocks and pins that need it"), list(found.keys.items()), left=1))
    if found.problems:
        print(f"\n{len(found.problems):,} damaged items are left out. `tierkv verify` lists them.")
