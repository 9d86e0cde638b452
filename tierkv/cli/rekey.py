"""Rewrite a cache folder under its first encryption key, so that the others can be retired."""

import argparse
from dataclasses import asdict
from typing import TYPE_CHECKING

from tierkv.cli import folders, keyfile

if TYPE_CHECKING:
    from tierkv.disk.rekey import Rekeyed


def configure(parser: argparse.ArgumentParser) -> None:
    folders.add_paths(parser, "the cache folder, which must not be in use")
    keyfile.add_option(parser)
    parser.add_argument("--encrypt", action="store_true", help="trust the folder's plain files, and encrypt them too")


def run(args: argparse.Namespace) -> int:
    from tierkv.disk.rekey import rekey

    keys = keyfile.read_keys(args, required=True)
    folders.report_each(args, lambda path: rekey(path, keys, args.encrypt), asdict, _show)
    return 0


def _show(done: "Rekeyed") -> None:
    print(f"{done.path}: {done.blocks:,} blocks and {done.pins:,} pins now need key {done.key} and no other.")
    if done.damaged:
        print(f"{done.damaged:,} damaged items were dropped.")
