"""The planner's LRU curve against libCacheSim at eight sizes, and its time and memory on a trace ten times as long.

python -m benchmarks.plan_speed TRACE    # A Mooncake trace. Needs `pip install libcachesim`.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.measuring import interleaved, report, require, timed
from tierkv.planner.curve import Curve
from tierkv.planner.reading import read_trace

SIZES = (300, 1000, 3000, 10_000, 20_000, 30_000, 60_000, 100_000)
# libCacheSim's own binary format, which is the fastest that it reads.
ORACLE_GENERAL = np.dtype([("time", "<u4"), ("id", "<u8"), ("size", "<u4"), ("next", "<i8")])
# A child's `ru_maxrss` starts at its parent's, so the child reports its own peak.
CHILD = """import time; from tierkv.cli.main import main
assert main() == 0
print("CPU", time.process_time(), open("/proc/self/status").read())"""


def read(path: Path):
    return read_trace(str(path), tokenizer=lambda: require(False, "hashes, not text"))


def against_libcachesim(path: Path, folder: Path) -> None:
    import libcachesim

    trace = read(path)
    ids = [block for row in range(len(trace.tips)) for block in trace.chain(row)]
    records = np.zeros(len(ids), ORACLE_GENERAL)
    records["id"], records["size"], records["next"] = ids, 1, -1
    records.tofile(binary := folder / "trace.oracleGeneral.bin")
    misses = {}

    def eight_sizes() -> None:
        for size in SIZES:
            reader = libcachesim.TraceReader(str(binary), libcachesim.TraceType.ORACLE_GENERAL_TRACE)
            # Its default table has 2**24 slots, and takes longer to make than this trace takes to run.
            misses[size] = libcachesim.LRU(size, hashpower=size.bit_length() + 1).process_trace(reader)[0]

    seconds = interleaved(
        {
            "libCacheSim, 8 sizes": lambda: timed(eight_sizes),
            "curve": lambda: timed(lambda: Curve(trace)),
            "reading the JSON, and the curve": lambda: timed(lambda: Curve(read(path))),
        },
        rounds=5,
    )
    # It refreshes a sequence's head first and not last, so its hits are only near ours.
    ours = {size: Curve(trace).hit_tokens(size) / trace.block_tokens / len(ids) for size in SIZES}
    require(all(abs(1 - misses[size] - ours[size]) < 0.02 for size in SIZES), "about the same hit ratios from both")
    theirs = seconds["libCacheSim, 8 sizes"]
    report("whole curve / libCacheSim, each from its own parsed form", seconds["curve"] / theirs, at_most=1)
    report("the same, with our reading of the JSON", seconds["reading the JSON, and the curve"] / theirs)


def repeat(path: Path, target: Path, times: int, fresh: bool) -> Path:
    """One copy after another. `fresh` copies share no blocks."""
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    span, ids = rows[-1]["timestamp"] + 1, max(max(row["hash_ids"]) for row in rows) + 1
    with target.open("w") as file:
        for copy in range(times):
            for row in rows:
                hashes = [block + copy * ids * fresh for block in row["hash_ids"]]
                print(json.dumps(row | {"timestamp": row["timestamp"] + copy * span, "hash_ids": hashes}), file=file)
    return target


def command(path: Path, flags: str = "--bytes-per-token 1024 --host 1500MiB") -> tuple[float, int]:
    """The CPU seconds and the peak memory of a whole run, with its replay."""
    output = subprocess.check_output([sys.executable, "-c", CHILD, "plan", path, *flags.split(), "--json"], text=True)
    seconds, kib = re.search(r"^CPU (\S+).*^VmHWM:\s*(\d+)", output, re.MULTILINE | re.DOTALL).groups()
    return float(seconds), int(kib)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    path = parser.parse_args().trace
    require(find_spec("libcachesim"), "`pip install libcachesim`")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        against_libcachesim(path, folder)
        same, fresh = (repeat(path, folder / f"{fresh}.jsonl", 10, fresh) for fresh in (False, True))
        paths = {"once": path, "ten times": same, "ten times, with new blocks": fresh}
        seconds = interleaved({k: lambda p=p: timed(lambda: Curve(read(p))) for k, p in paths.items()}, 3, warm=False)
        for what in list(paths)[1:]:
            report(f"reading and curve, {what} / once", seconds[what] / seconds["once"], at_most=12)
        (short, small), (long, large) = command(path), command(same)
        print(f"  tierkv plan: {short:.1f} s and {small / 1024:.0f} MiB; then {long:.1f} s and {large / 1024:.0f} MiB")
        report("tierkv plan, ten times / once: time", long / short, at_most=12)
        report("tierkv plan, ten times / once: peak memory", large / small)


if __name__ == "__main__":
    main()
