"""Runs the trials on all cores, and prints their table."""

import gc
import multiprocessing
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tests.torture import cuts, daemons, damages, drives, folders, forks, kills, outages, soak
from tests.torture.children import BrokenError
from tests.torture.fuzz import TARGETS, driver

_SHOWN = 3  # Failures of a row.


class Row(NamedTuple):
    trial: Callable
    count: int


def rows(short):
    return {
        "kills": Row(partial(kills.trial, lives=2 if short else 10), 8 if short else 50),
        "cuts": Row(partial(cuts.trial, lives=2 if short else 10), 4 if short else 24),
        "drives": Row(partial(drives.trial, lives=1 if short else 5), 5 if short else 24),
        "damages": Row(damages.trial, 32 if short else 2000),
        "outages": Row(outages.trial, len(outages.FAULTS) * (1 if short else 16)),
        "soak": Row(partial(soak.trial, operations=1600 if short else 500_000), 2),
        "forks": Row(forks.trial, 2 if short else 40),
        **{
            blow: Row(partial(daemons.trial, blow, count // 10 if short else count), 1 if short else 4)
            for blow, count in zip(daemons.BLOWS, (50, 10, 50), strict=True)
        },
        **{f"fuzz-{name}": Row(partial(driver.trial, name, short), 1) for name in TARGETS},
    }


def _warm_up():
    """Whatever is loaded or compiled here, thousands of children need not."""
    folders.split_small_folders()
    for sort in folders.SORTS:
        with tempfile.TemporaryDirectory() as folder:
            with sort.open(folder) as store:
                folders.put(store, 0)
            with sort.open(folder) as store:
                folders.load(store, 0)
    gc.freeze()


def _run_one(name, short, seed, number):
    """Returns the figures, and what went wrong if anything did."""
    folder, start = Path(tempfile.mkdtemp()), time.monotonic()
    try:
        figures, failure = rows(short)[name].trial(random.Random(f"{seed} {name} {number}"), folder, number), None
    except BrokenError as error:
        figures, failure = Counter(), f"{name} --seed {seed} --only {number}{' --short' * short}: {error}"
    shutil.rmtree(folder)
    return figures, failure, time.monotonic() - start


def _line(name, results):
    total = Counter()
    for figures, *_ in results:
        for what, value in figures.items():
            total[what] = max(total[what], value) if what.startswith("most_") else total[what] + value
    failed, seconds = sum(bool(failure) for _, failure, _ in results), sum(seconds for *_, seconds in results)
    said = ", ".join(f"{what.replace('_', ' ')} {round(value, 1):,}" for what, value in total.items())
    return f"{name:<16}{f'FAILED {failed}' if failed else 'held':<12}{seconds:>7.0f}  {said}"


def run(names, short, seed, only, jobs):
    """Says whether every guarantee held."""
    table = rows(short)
    chosen = {name: row for name, row in table.items() if not names or {name, name.partition("-")[0]} & set(names)}
    if unknown := set(names) - {*table, "fuzz"}:
        raise SystemExit(f"There is no trial {unknown.pop()!r}. The trials are: fuzz, {', '.join(table)}.")
    _warm_up()
    print(f"{'Trial':<16}{'Result':<12}Seconds  Figures, with seed {seed}", flush=True)
    failures = []
    with ProcessPoolExecutor(jobs, multiprocessing.get_context("fork")) as pool:
        numbers = {name: range(row.count) if only is None else [only] for name, row in chosen.items()}
        running = {name: pool.map(partial(_run_one, name, short, seed), numbers[name]) for name in chosen}
        for name, coming in running.items():
            print(_line(name, results := list(coming)), flush=True)
            failures += [failure for _, failure, _ in results if failure][:_SHOWN]
    for failure in failures:
        print(f"\n{failure}")
    return not failures
