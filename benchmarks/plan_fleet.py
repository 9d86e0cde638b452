"""The time of a plan for 64 machines, against a plan for one: `python -m benchmarks plan_fleet TRACE`."""

import argparse
from pathlib import Path

from benchmarks.measuring import report
from benchmarks.plan_speed import command


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    path = parser.parse_args().trace
    one = command(path, "--machines 1")[0]
    for flags in ("--traffic 64", "--routing round-robin --shared valkey"):
        seconds = command(path, f"--machines 64 {flags}")[0]
        report(f"CPU time, 64 machines with {flags} ({seconds:.1f} s) / one ({one:.1f} s)", seconds / one, at_most=3)
