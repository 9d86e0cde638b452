"""A fleet of machines, and which of its engines gets each request."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierkv.errors import ConfigError
from tierkv.native.jit import compiled
from tierkv.planner.costs import Costs
from tierkv.planner.model import Model
from tierkv.planner.passes import Counts, request_hits
from tierkv.planner.progress import shown
from tierkv.planner.replay import Driver, Outcome, Setup, Sizes
from tierkv.planner.trace import LOADS, Trace
from tierkv.results import TIER_NAMES
from tierkv.sizes import format_size

_USABLE_MEMORY = 0.9  # Of a GPU's, for the weights and the KV.
_MOST_FOR_WEIGHTS = 0.7
_MOST_REPLICAS = 4096
_LARGER_GPUS = (141e9, 192e9, 288e9)
_REQUEST_SECONDS = 10.0  # Stands in for how long a request keeps its replica busy.


@dataclass(frozen=True)
class Fleet:
    """A machine has `replicas` engines, each with `engine_cache` bytes of its own on its GPUs, and one tierkv."""

    machines: int
    replicas: int
    engine_cache: int
    most_host: int
    most_drives: int
    most_network: float  # Gb/s.
    traffic: float = 1.0
    routing: str = "prefix"
    shared: str | None = None
    gpu_memory: int = 0  # Of each.


def engine_cache(model: Model, gpu_memory: float) -> int:
    """What the weights leave of a replica's GPUs, or half of them if the weights are not known."""
    memory = gpu_memory * model.ranks
    return max(0, int(memory * _USABLE_MEMORY - model.weight_bytes if model.weight_bytes else memory / 2))


def fewest_ranks(model: Model, gpu_memory: float, choices: Sequence[int]) -> int:
    """The first whose memory has ample room beside the weights, or else the last."""
    return next((n for n in choices if model.weight_bytes <= _MOST_FOR_WEIGHTS * n * gpu_memory), choices[-1])


def fitting_memory(model: Model, usual: float) -> float:
    """That of a larger GPU, if the weights leave no room on the usual one and do on that."""
    larger = [memory for memory in _LARGER_GPUS if engine_cache(model, memory)]
    if engine_cache(model, usual) or not larger:
        return usual
    return next((size for size in larger if model.weight_bytes <= _MOST_FOR_WEIGHTS * model.ranks * size), larger[-1])


def check_fits(model: Model, gpu_memory: float) -> None:
    if not engine_cache(model, gpu_memory):
        raise ConfigError(
            f"The weights take about {format_size(model.weight_bytes)}, which leaves no room for KV on {model.ranks} "
            f"GPUs of {format_size(int(gpu_memory))}. A replica must be on one machine, so raise --gpu-memory or "
            "--gpus, or give the room that vLLM reports as --engine-cache."
        )


class Engines(NamedTuple):
    """What serves the traffic without tierkv. Each replica has `cache_bytes`, and each request finds `hits` there."""

    replicas: int
    ranks: int
    cache_bytes: int
    hits: Counts


def fewest_engines(costs: Costs, served: Model, one: Fleet) -> Engines:
    """Just enough replicas like `one` to keep up with the prefill, routed so well that their caches act as one."""
    setup, uncached = replace(costs.setup, model=served), costs.prefill(costs.tokens).sum()
    replica_seconds = costs.seconds * served.ranks / costs.setup.model.ranks

    def hits(replicas: int) -> Counts:
        return Routed(costs.trace, setup, replace(one, engine_cache=replicas * one.engine_cache)).engine_hits

    def keep_up(replicas: int) -> bool:
        return bool(uncached - costs.prefill(hits(replicas)).sum() <= replicas * replica_seconds)

    most = min(math.ceil(uncached / replica_seconds), _MOST_REPLICAS)
    replicas = 1 + bisect_left(range(1, most), True, key=keep_up)
    return Engines(replicas, served.ranks, one.engine_cache, hits(replicas))


class Routed:
    """The trace, spread over as many `machines` as it can keep as busy as the fleet's, so it is played only once.

    Many times the traffic is many copies of it that share nothing. So under round-robin, where a session visits every
    machine, one of these machines takes the requests of several real ones, each in its own space of keys. What is left
    of the difference in load is made up by `scale`: twice the traffic hits as the same would in half the room.
    """

    def __init__(self, trace: Trace, setup: Setup, fleet: Fleet) -> None:
        self.trace, self.setup = trace, setup
        wanted, divisors = fleet.machines / fleet.traffic, range(1, fleet.machines + 1)
        self.machines = min((n for n in divisors if not fleet.machines % n), key=lambda n: abs(math.log(n / wanted)))
        self.scale = wanted / self.machines
        in_turn = fleet.routing == "round-robin"
        places = fleet.machines if in_turn else self.machines
        replica, loads = np.zeros(len(trace.tips), np.int64), np.zeros(places * fleet.replicas)
        parents, tips, flags, times = map(np.asarray, (trace.parents, trace.tips, trace.flags, trace.times))
        _route(parents, tips, flags, times, np.asarray(trace.tokens) // trace.block_tokens, in_turn, loads, replica)
        self._spaces = replica % places
        self._machine = self._spaces % self.machines
        self._block_bytes = setup.block_bytes(trace)
        blocks = min(fleet.engine_cache * self.scale / setup.resident_bytes(trace), 2**62)
        self._own = self._hits(replica, replica // places * self.machines + self._machine, [int(blocks)])[:, 0]
        self._is_request = np.asarray(trace.flags) & LOADS > 0
        self.engine_hits: Counts = self._own[self._is_request]

    def _hits(self, spaces: Counts, caches: Counts, blocks: list[int]) -> Counts:
        trace, size = self.trace, self.trace.block_tokens
        groups = self.setup.groups(size)
        step = groups[-1][0].block_tokens // size
        at_points = len(groups) > 1 and self.setup.retention == 0
        most = (np.asarray(trace.tokens, np.int64) - self.setup.left_over(size)).clip(0) // (step * size) * step
        return request_hits(trace, spaces, caches, blocks, most, step, at_points) * size

    def local_hits(self, tier: str, sizes: list[int]) -> dict[int, Counts]:
        """Each request's hit tokens in an LRU tier of each of these sizes on every machine."""
        blocks = [int(size * self.scale) // getattr(self._block_bytes, tier) for size in sizes]
        return dict(zip(sizes, self._hits(self._spaces, self._machine, blocks)[self._is_request].T, strict=True))

    def shared_hits(self, sizes: list[int], traffic: float) -> dict[int, Counts]:
        """The same for one tier that the whole fleet shares."""
        one, blocks = np.zeros_like(self._spaces), [int(size / traffic) // self._block_bytes.disk for size in sizes]
        return dict(zip(sizes, self._hits(one, one, blocks)[self._is_request].T, strict=True))

    def replay(self, sizes: Sizes, feeds_remote: bool) -> Outcome:
        """Through each machine's directory, behind its engines' own caches. `hits` counts what those have too."""
        trace, sizes = self.trace, Sizes(0, *(int(size * self.scale) for size in sizes[1:]))
        hits = np.zeros((len(trace.tips), len(TIER_NAMES)), np.uint32)
        setup = replace(self.setup, admission="all") if feeds_remote and not sizes.disk else self.setup
        if sizes.disk or sizes.host >= self.setup.pages(trace.block_tokens).page_bytes:
            drivers = [Driver(trace, setup, sizes) for _ in range(self.machines)]
        else:
            return Outcome(hits[self._is_request], 0, len(trace.pins))
        for row in shown(range(len(trace.tips)), "Replaying the fleet"):
            # A call that names only a pin does not show which machine has it.
            for driver in [drivers[self._machine[row]]] if trace.tips[row] else drivers if row in trace.pins else ():
                hits[row] = driver.play(row, int(self._own[row]), int(self._spaces[row])) or 0
        written, refused = (sum(getattr(d, name) for d in drivers) for name in ("written_bytes", "refused_pins"))
        return Outcome(hits[self._is_request], written, refused)


@compiled
def _route(
    parents: NDArray[Any],
    tips: NDArray[Any],
    flags: NDArray[Any],
    times: NDArray[Any],
    depths: NDArray[Any],
    in_turn: bool,
    loads: NDArray[Any],
    replicas: NDArray[Any],
) -> None:
    """In turn, or as the gateway does: to the replica with the longest match, unless that one is overloaded.

    A short head that several sequences share is soon on every replica, and so draws a request to none.
    """
    holders, children = np.full(len(parents), -1, np.int32), np.zeros(len(parents), np.uint32)
    turn, then = 0, 0.0
    for row in range(len(tips)):
        block, depth = tips[row], np.int64(depths[row])
        while block and holders[block] < 0:
            children[parents[block]] += 1
            block, depth = parents[block], depth - 1
        replica = int(holders[block])
        if not flags[row] & LOADS:  # The rest of a recorded request goes where its load went.
            replica = max(replica, 0)
        elif in_turn:
            replica, turn = turn % len(loads), turn + 1
        else:
            loads *= np.exp((then - times[row]) / _REQUEST_SECONDS)
            idlest, then = int(np.argmin(loads)), times[row]
            is_common = children[block] > 2 and 2 * depth < depths[row]
            if replica < 0 or is_common or loads[replica] > max(loads[idlest] + 8, 1.5 * loads[idlest]):
                replica = idlest
            loads[replica] += 1
        replicas[row], block = replica, tips[row]
        while block:
            holders[block], block = replica, parents[block]
