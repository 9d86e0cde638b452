"""The results as Markdown."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from benchmarks.peers.contenders import BASELINE, COPIES, DEVICE, OURS, PEERS
from benchmarks.peers.results import Results, Row


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _median(row: Row, name: str) -> str:
    return _number(row.shown(float(np.median(row.costs[name]))))


def _with_spread(row: Row, name: str) -> str:
    if len(row.costs.get(name, ())) < 2:
        return _median(row, name) if name in row.costs else ""
    low, high = sorted(row.shown(cost) for cost in np.quantile(row.costs[name], (0.25, 0.75)))
    return f"{_median(row, name)} ({_number(low)}-{_number(high)})"


def _ratio(value: float | None, target: float | None) -> str:
    if value is None or target is None:
        return f"{value:.2f}x" if value else ""
    return f"{value:.2f}x ({target:.3g}x)" if value >= target else f"**{value:.2f}x** ({target:.3g}x: missed)"


def _summary(row: Row) -> list[str]:
    measure, peer = row.measure, row.best_peer
    return [
        measure.title,
        row.case.title,
        f"{_median(row, OURS.name)} {measure.unit}",
        f"{peer}, {_median(row, peer)}" if peer else "",
        _ratio(row.of_peer, measure.against_peer),
        row.limit_name or "",
        _ratio(row.of_limit, measure.against_limit),
        _ratio(row.of_baseline, measure.against_baseline),
    ]


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB"


def markdown(results: Results) -> str:
    rows = list(results.rows())
    names = [c.name for c in (OURS, BASELINE, *PEERS, *COPIES, DEVICE) if any(c.name in row.costs for row in rows)]
    head = ("Path", "Prefix", "tierkv", "Best peer", "Against it (target)", "Limit", "Against it (target)")
    head += (f"Against {BASELINE.commit} (target)",)
    details = (
        [f"{row.measure.title}, {row.measure.unit}", row.case.title, str(len(row.costs[OURS.name]))]
        + [_with_spread(row, name) for name in names]
        for row in rows
    )
    notes = [
        f"{_machine()}. {', '.join(f'{name} {version}' for name, version in results.versions.items())}.",
        *(
            f"The codec on {case.title}, on all cores: ratio {coding.ratio:.3f}, encoding "
            f"{case.nbytes / coding.encode / 1e9:.2f} GB/s, decoding {case.nbytes / coding.decode / 1e9:.2f} GB/s."
            for case, coding in results.coding.items()
        ),
        *(f"{case}, {suite}: not all took turns, as their pools do not fit at once." for case, suite in results.apart),
        *results.absent,
    ]
    return "\n\n".join(
        (
            _table(head, map(_summary, rows)),
            "Medians, with quartiles:",
            _table(("Path", "Prefix", "Rounds", *names), details),
            "\n".join(f"- {note}" for note in notes) + "\n",
        )
    )
