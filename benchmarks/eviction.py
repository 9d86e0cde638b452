"""Hits under LRU, the adaptive policy with and without admission as the planner replays it, and the offline optimum.

A trace is in Mooncake's format, with blocks of 512 tokens. Without one, it runs generated traffic of several kinds.
`gap` is the share of the way from LRU to the optimum that "learned" goes, and `writes` its bytes over those of "all".
Where a trace says how its answers ended, `no stop` is that share with the endings hidden.
"""

import argparse
import copy
import statistics
from array import array
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import islice, takewhile
from typing import NoReturn

from benchmarks.measuring import report, require
from tests.support.traffic import BLOCK_TOKENS, Traffic
from tierkv.planner.curve import Curve
from tierkv.planner.model import Model
from tierkv.planner.passes import next_uses
from tierkv.planner.reading import read_trace
from tierkv.planner.replay import Setup, Sizes, replay
from tierkv.planner.trace import Trace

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


def no_text() -> NoReturn:
    raise SystemExit("This benchmark takes traces of hashes, and no text.")


def play(trace: Trace, blocks: int, admission: str) -> tuple[float, int]:
    """The hit ratio, and the blocks written to the tier."""
    setup = Setup(Model("a byte a token", 1), "adaptive", admission=admission)
    outcome = replay(trace, setup, Sizes(host=blocks * trace.block_tokens))
    return outcome.hits.sum() / sum(trace.tokens), outcome.stored_blocks


def optimum(trace: Trace, blocks: int) -> float:
    """The hit ratio if the block whose next use is farthest leaves, the deepest first."""
    uses, stored, farthest, hits = iter(next_uses(trace).tolist()), set(), [], 0
    for chain in map(trace.chain, range(len(trace.tips))):
        hits += len(list(takewhile(stored.__contains__, chain)))
        stored.update(chain)
        for block in chain:  # A block's older entries name uses that are past, so they never come to the top.
            heappush(farthest, -(next(uses) << 32 | block))
        while len(stored) > blocks:
            stored.remove(-heappop(farthest) & 2**32 - 1)
    return hits * trace.block_tokens / sum(trace.tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", metavar="TRACE")
    parser.add_argument("--blocks", type=int, nargs="+", help="the capacities")
    parser.add_argument("--target", type=float, default=0.3, help="the share of the gap to close with admission")
    args = parser.parse_args()
    targets = {"all": 0.25, "learned": args.target, "no stop": 0.3}
    shares, leads = {name: list[float]() for name in targets}, []
    for trace in (read_trace(path, no_text) for path in args.traces) if args.traces else generated():
        print(trace.name)
        print(*(f"{name:>8}" for name in ("blocks", "LRU", "all", "learned", "optimal", "writes", "gap", "no stop")))
        curve, unended = Curve(trace), copy.copy(trace)
        unended.endings = array("I", [0]) * len(trace.tips)
        for blocks in args.blocks or (TRACE_BLOCKS if args.traces else GENERATED_BLOCKS):
            lru, best = curve.hit_tokens(blocks) / sum(trace.tokens), optimum(trace, blocks)
            (every, offered), (learned, written) = (play(trace, blocks, admission) for admission in ("all", "learned"))
            ratios = {"all": every, "learned": learned}
            ratios |= {"no stop": play(unended, blocks, "learned")[0]} if any(trace.endings) else {}
            require(max(lru, *ratios.values()) <= best, "no policy to beat the optimum")
            leads += (100 * (ratio - lru) for ratio in ratios.values())
            gaps = {name: (ratio - lru) / (best - lru) for name, ratio in ratios.items() if best > lru}
            for name, gap in gaps.items():
                shares[name].append(gap)
            cells = [f"{ratio:8.2%}" for ratio in (lru, every, learned, best)] + [f"{written / offered:8.2f}"]
            print(f"{blocks:8,}", *cells, *(f"{gap:8.1%}" for name, gap in gaps.items() if name != "all"), flush=True)
    for name, gaps in shares.items():
        if args.traces and gaps:
            report(f"mean share of the gap closed, {name}", statistics.mean(gaps), at_least=targets[name])
    report("least lead over LRU, points of hit ratio", min(leads), at_least=-0.5)
