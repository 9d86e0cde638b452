"""Hits under LRU, the adaptive policy with and without admission, and the offline optimum, as the planner replays them.

A trace is in Mooncake's format, with blocks of 512 tokens. Without one, it runs generated traffic of several kinds.
"""

import argparse
import statistics
from array import array
from collections.abc import Iterator
from itertools import islice
from typing import NoReturn

from benchmarks.measuring import report, require
from tests.support.traffic import BLOCK_TOKENS, Traffic
from tierkv.planner.curve import Curve
from tierkv.planner.model import Model
from tierkv.planner.reading import read_trace
from tierkv.planner.replay import Setup, Sizes, replay
from tierkv.planner.trace import UNKNOWN, Trace

TRACE_BLOCKS = (1000, 3000, 10_000, 30_000)
GENERATED_BLOCKS = (100, 300, 1000)
GENERATED_REQUESTS = 3000
KINDS = ("chat", "documents", "loop", "agents", "coding", "drift", "phases", "recency")


def generated() -> Iterator[Trace]:
    for kind in KINDS:
        trace = Trace(kind, BLOCK_TOKENS)
        for number, request in enumerate(islice(getattr(Traffic(), kind)(), GENERATED_REQUESTS)):
            trace.add(number, request.keys, request.tokens, output_tokens=request.output)
        trace.close()
        yield trace


def read(paths: list[str], outputs: bool, endings: bool) -> Iterator[Trace]:
    def no_text() -> NoReturn:
        raise SystemExit("This benchmark takes traces of hashes, and no text.")

    for path in paths:
        trace = read_trace(path, no_text)
        if not outputs:
            trace.output_tokens = array("i", [UNKNOWN]) * len(trace.tokens)
        if not endings:
            trace.endings = array("I", [0]) * len(trace.tokens)
        yield trace


def play(trace: Trace, blocks: int, policy: str, admission: str = "all") -> tuple[float, int]:
    """The hit ratio, and the blocks written to the tier."""
    setup = Setup(Model("a byte a token", 1), policy, admission=admission)
    outcome = replay(trace, setup, Sizes(host=blocks * trace.block_tokens))
    return outcome.hits.sum() / sum(trace.tokens), outcome.stored_blocks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", metavar="TRACE")
    parser.add_argument("--blocks", type=int, nargs="+", help="the capacities")
    parser.add_argument("--target", type=float, default=0.3, help="the share of the gap to close with admission")
    parser.add_argument("--no-outputs", action="store_true", help="hide the lengths of a trace's answers")
    parser.add_argument("--no-stop", action="store_true", help="hide how they ended")
    args = parser.parse_args()
    shares, leads = {"all": list[float](), "learned": list[float]()}, []
    for trace in read(args.traces, not args.no_outputs, not args.no_stop) if args.traces else generated():
        print(
            f"{trace.name}\n{'blocks':>8}{'LRU':>9}{'all':>9}{'learned':>9}{'optimal':>9}{'writes, learned / all':>23}"
        )
        curve = Curve(trace)
        for blocks in args.blocks or (TRACE_BLOCKS if args.traces else GENERATED_BLOCKS):
            lru, (best, _) = curve.hit_tokens(blocks) / sum(trace.tokens), play(trace, blocks, "optimal")
            ratios, writes = zip(*(play(trace, blocks, "adaptive", admission) for admission in shares), strict=True)
            require(max(lru, *ratios) <= best, "no policy to beat the optimum")
            for admission, ratio in zip(shares, ratios, strict=True):
                leads.append(100 * (ratio - lru))
                shares[admission] += [(ratio - lru) / (best - lru)] if best > lru else []
            cells = "".join(f"{ratio:9.2%}" for ratio in (lru, *ratios, best))
            print(f"{blocks:8,}{cells}{writes[1] / writes[0]:23.2f}", flush=True)
    if args.traces and shares["all"]:
        report("mean share of the gap closed, storing all", statistics.mean(shares["all"]), at_least=0.25)
        report("the same, with learned admission", statistics.mean(shares["learned"]), at_least=args.target)
    report("least lead over LRU, points of hit ratio", min(leads), at_least=-0.5)
