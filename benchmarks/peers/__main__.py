"""tierkv beside its peers, in one run: host and disk paths on real KV, and lookups."""

import argparse
import contextlib
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.peers.cases import CASES, DISK_CASES, LOOKUP, EngineTensor
from benchmarks.peers.contenders import BASELINE, COPIES, DEVICE, OURS, PEERS, ROOT
from benchmarks.peers.plot import svg
from benchmarks.peers.suites import Run
from benchmarks.peers.tables import markdown
from benchmarks.real_kv import real_kv
from tierkv.sizes import parse_size


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks peers", description=__doc__)
    for flag, choices in (
        ("--suites", ["host", "disk", "codec", "lookup"]),
        ("--cases", [case.name for case in (*CASES, *DISK_CASES)]),
        ("--peers", sorted({peer.package for peer in PEERS})),
    ):
        parser.add_argument(flag, nargs="*", choices=choices, default=choices, help="default: all")
    parser.add_argument("--seconds", type=float, default=15, help="for the rounds of each case (default: 15)")
    parser.add_argument("--memory", default="12GiB", help="the most to use (default: 12GiB)")
    parser.add_argument("--out", type=Path, default=ROOT / "build/peers", help="a folder on the disk to be measured")
    return parser.parse_args()


def main() -> None:
    args, real = _arguments(), real_kv()
    torch.set_num_threads(1)  # OpenMP's idle threads spin for a while, and this process's would do so during a trial.
    args.out.mkdir(parents=True, exist_ok=True)
    plan = [(case, ("host", "disk", "codec")) for case in CASES] + [(case, ("disk",)) for case in DISK_CASES]
    plan = [step for step in plan if step[0].name in args.cases] + [(LOOKUP, ("lookup",))]
    with (
        tempfile.TemporaryDirectory(dir=args.out.resolve()) as folder,
        contextlib.closing(Run(Path(folder), parse_size(args.memory, "--memory"), args.seconds)) as run,
    ):
        for contender in (OURS, BASELINE, *(peer for peer in PEERS if peer.package in args.peers), *COPIES, DEVICE):
            if set(contender.suites) & set(args.suites):
                run.enter(contender, args.out)
        for case, suites in sorted(plan, key=lambda step: step[0].nbytes):
            if not (chosen := [suite for suite in suites if suite in args.suites]):
                continue
            with contextlib.closing(EngineTensor(case, real)) as tensor:
                for suite in chosen:
                    start = time.monotonic()
                    getattr(run, suite)(case, tensor)
                    print(f"{case.title}, {suite}: {time.monotonic() - start:.0f} s", flush=True)
                    # Written as it goes, so that a run cut short leaves what it had.
                    (args.out / "peers.md").write_text(markdown(run.results))
                    (args.out / "peers.svg").write_text(svg(run.results.rows()))
    print(f"\n{markdown(run.results)}\nThe tables and the plot are in {args.out}.")


if __name__ == "__main__":
    main()
