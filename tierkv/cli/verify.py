"""Check and decode every record in a cache folder. Exits with 1 if any is damaged, and changes nothing."""

import argparse
from typing import TYPE_CHECKING

from tierkv.cli import folders, keyfile

if TYPE_CHECKING:
    from tierkv.disk.survey import Survey

_SHOWN = 50


def configure(parser: argparse.ArgumentParser) -> None:
    folders.add_paths(parser)
    keyfile.add_option(parser)


def run(args: argparse.Namespace) -> int:
    from tierkv.disk.survey import survey

    keys = keyfile.read_keys(args)
    results = folders.report_each(args, lambda path: survey(path, read_records=True, keys=keys), _summary, _show)
    return any(found.problems for found in results)


def _summary(found: "Survey") -> dict[str, object]:
    counts = {"blocks": found.blocks, "pins": found.pins}
    return {"path": found.path, "ok": not found.problems, **counts, "problems": found.problems}


def _show(found: "Survey") -> None:
    problems = found.problems
    for problem in problems[:_SHOWN]:
        print(problem)
    if len(problems) > _SHOWN:
        print(f"... and {len(problems) - _SHOWN:,} more. --json lists them all.")
    print(f"{found.path}: {found.blocks:,} sound blocks, {found.pins:,} sound pins, {len(problems):,} problems.")
    if problems:
        print("The folder is safe to use: a store counts what is damaged as a miss, and drops it.")
