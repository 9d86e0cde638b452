"""Give a running cache's disk tier another size."""

import argparse
import json

from tierkv.cli.reaching import WHERE, running_cache
from tierkv.errors import InputError
from tierkv.sizes import format_size, parse_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help=WHERE)
    parser.add_argument("--disk", required=True, metavar="SIZE", help="the new size, over all drives and replicas")


def run(args: argparse.Namespace) -> int:
    if not (nbytes := parse_size(args.disk, "--disk")):
        raise InputError("A running cache cannot turn its disk tier off. To empty it, use `tierkv delete --all`.")
    running_cache(args.path).resize(nbytes)
    print(json.dumps({"disk_bytes": nbytes}) if args.json else f"The disk tier may now take {format_size(nbytes)}.")
    return 0
