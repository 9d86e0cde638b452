"""What the commands on cache folders share. Each takes one folder, or those of several drives."""

import argparse
import json
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from tierkv.errors import FolderError

_Found = TypeVar("_Found")


def add_paths(parser: argparse.ArgumentParser, text: str = "the cache folder") -> None:
    parser.add_argument("path", nargs="+", help=f"{text}, or one for each drive")


def report_each(
    args: argparse.Namespace,
    visit: Callable[[str], _Found],
    as_json: Callable[[_Found], Any],
    show: Callable[[_Found], None],
) -> list[_Found]:
    """One folder's error does not keep the others from their turn. With several, the JSON is a list."""
    results, answers, failed = [], [], []
    for path in args.path:
        try:
            results.append(found := visit(path))
        except FolderError as error:
            if not args.path[1:]:
                raise
            print(error, file=sys.stderr)
            failed.append(path)
            continue
        if args.json:
            answers.append(as_json(found))
        else:
            print(end="\n" * bool(results[1:]))
            show(found)
    if args.json:
        print(json.dumps(answers if args.path[1:] else answers[0], indent=2))
    if failed:
        raise FolderError(f"These folders were left out: {', '.join(failed)}.")
    return results
