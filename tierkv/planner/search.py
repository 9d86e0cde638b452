"""Chooses sizes: estimates many mixes from the LRU curve, and replays the best to confirm it."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tierkv.errors import ConfigError
from tierkv.planner.costs import Appraisal, Costs, Work
from tierkv.planner.curve import Curve
from tierkv.planner.passes import Counts
from tierkv.planner.replay import Outcome, Sizes, replay
from tierkv.results import TIER_NAMES
from tierkv.sizes import GIB, KIB, MIB

_SHARES = (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 64, 1 / 256, 0)  # Of the capacity, that a memory tier may have.
_REPLAYS = 4
_CLOSE = 0.97


class Plan(NamedTuple):
    sizes: Sizes
    outcome: Outcome


def _rounded_up(nbytes: int) -> int:
    """To a size that a person can type, at most 1% larger."""
    unit = next((unit for unit in (GIB, MIB, KIB) if nbytes >= 100 * unit), 1)
    return -(-nbytes // unit) * unit


class Search:
    """Tiers in `fixed` keep their size. No other is used if it is slower than recomputing, or cannot keep up."""

    def __init__(self, costs: Costs, curve: Curve, fixed: Mapping[str, int], most_host: int, own: Counts) -> None:
        """`own` has each request's hit in its engine's own cache, which saves nothing more."""
        self._costs, self._curve, self._fixed, self._most_host = costs, curve, fixed, most_host
        self._own, self._own_tokens = own, int(own.sum())
        trace = costs.trace
        self._block_bytes = costs.setup.block_bytes(trace)
        self._stored_blocks = trace.offered_blocks
        self._gains = (costs.mean_token_seconds - costs.token_read_seconds).tolist()
        self._pays = [costs.break_even(tier) is not None and gain > 0 for tier, gain in enumerate(self._gains)]

    def _play(self, sizes: Sizes) -> Plan:
        return Plan(sizes, replay(self._costs.trace, self._costs.setup, sizes))

    def _estimate(self, sizes: Sizes) -> Appraisal:
        """Takes each tier to hold copies of all that the tiers above it hold."""
        blocks = itertools.accumulate((size // each for size, each in zip(sizes, self._block_bytes, strict=True)), max)
        totals = [0, *map(self._curve.hit_tokens, blocks)]
        beyond = (more - fewer for fewer, more in itertools.pairwise(max(n, self._own_tokens) for n in totals))
        new = max(self._stored_blocks - totals[-1] // self._costs.trace.block_tokens, self._curve.distinct_blocks)
        spared = sum(tokens * gain for tokens, gain in zip(beyond, self._gains, strict=True))
        written = new * self._block_bytes.disk if sizes.disk else 0
        return self._costs.appraise(sizes, Work(spared, totals[-1] - totals[-2], written))

    def _mixes(self, blocks: int) -> Iterator[tuple[Sizes, Appraisal]]:
        """The mixes whose largest tier holds `blocks`."""
        choices = []
        for name, each, pays in zip(TIER_NAMES, self._block_bytes, self._pays, strict=True):
            shares = (0,) if not pays else (1, 0) if name == "disk" else _SHARES
            own = sorted({_rounded_up(int(blocks * share) * each) for share in shares})
            own = [size for size in own if name != "host" or size <= self._most_host]
            choices.append([self._fixed[name]] if name in self._fixed else own)
        for sizes in itertools.starmap(Sizes, itertools.product(*choices)):
            if any(size >= blocks * each for size, each in zip(sizes, self._block_bytes, strict=True)):
                estimate = self._estimate(sizes)
                if estimate.disk_busy <= 1 or "disk" in self._fixed:
                    yield sizes, estimate

    def _cheapest(self, blocks: int) -> tuple[float, Sizes]:
        return min(((estimate.cost, sizes) for sizes, estimate in self._mixes(blocks)), default=(math.inf, Sizes()))

    def at_knee(self) -> Plan:
        """The mix that saves the most. If the knee loses money, or adds little to the engines, the best of any size."""

        def best(capacities: list[int]) -> tuple[float, Sizes]:
            mixes = (mix for blocks in capacities for mix in self._mixes(blocks))
            return max(((e.saved - e.cost, sizes) for sizes, e in mixes), default=(0, Sizes()))

        curve = self._curve
        net, sizes = best([curve.knee])
        if net <= 0 or 2 * curve.hit_tokens(curve.knee) < curve.ceiling + self._own_tokens:
            net, sizes = best(curve.samples())
        plan = self._play(sizes if net > 0 else Sizes())
        real = self._appraise(plan)  # The curve knows nothing of idle times, pins or priorities.
        return plan if real.saved >= real.cost else self._play(Sizes())

    def for_target(self, ratio: float) -> Plan:
        """Other policies and mixes hit as LRU would with more or less room. Each replay measures that factor."""
        curve, total = self._curve, int(self._costs.tokens.sum())
        wanted, most = math.ceil(ratio * total), 2 * curve.distinct_blocks
        reached, blocks, too_few, enough = curve.ceiling, curve.blocks_for(wanted), 0, math.inf
        plans: list[Plan] = []
        for tries in itertools.count(1) if wanted <= reached else ():
            cost, sizes = self._cheapest(blocks)
            if cost == math.inf:
                raise ConfigError(
                    f"No mix hits {ratio:.1%}: the tiers that you did not size are slower than recomputing, cannot "
                    "keep up, or would not fit in a machine (--max-host). Leave another tier unnamed."
                )
            if any(plan.sizes == sizes for plan in plans):
                break
            plan = self._play(sizes)
            if (reached := int(plan.outcome.hits.sum())) >= wanted:
                plans.append(plan)
                enough = blocks
            else:
                too_few = blocks
            guess = blocks * curve.blocks_for(wanted) / max(1, curve.blocks_for(reached))
            if too_few >= most or (plans and (tries >= _REPLAYS or max(guess, too_few + 1) >= _CLOSE * enough)):
                break
            if plans:
                blocks = math.ceil(guess / _CLOSE**0.5 if guess > too_few else math.sqrt(too_few * enough))
            else:
                blocks = min(math.ceil(max(guess, blocks) / _CLOSE ** (3 ** (tries - 1))), most)
        if not plans:
            raise ConfigError(
                f"No cache hits {ratio:.1%} of this traffic: with no bound on its size it hits {reached / total:.1%}. "
                "Lower --target-hit. `tierkv lint` finds what keeps prompts from sharing."
            )
        return min(plans, key=lambda plan: self._appraise(plan).cost)

    def _appraise(self, plan: Plan) -> Appraisal:
        return self._costs.appraise(plan.sizes, self._costs.work(plan.outcome, self._own))

    def for_budget(self, dollars: float) -> Plan:
        """The most hits for so much a month. A replay may wear the disk more than was estimated, and ask for less."""
        allowed = dollars
        for _ in range(_REPLAYS):
            cost, sizes = self._cheapest(self._affordable(allowed))
            if cost > allowed:
                break
            if (real := self._appraise(plan := self._play(sizes)).cost) <= dollars:
                return plan
            allowed = cost * dollars / real * _CLOSE
        raise ConfigError(f"The sizes that you gave cost more than ${dollars:,.2f} a month. Raise --budget.")

    def _affordable(self, dollars: float) -> int:
        """Cost does not only rise with capacity, since a larger disk is written less. So this looks from the top."""
        curve = self._curve
        low = high = curve.blocks_for(curve.ceiling)
        while low and self._cheapest(low)[0] > dollars:
            low, high = low * 3 // 4, low
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if self._cheapest(middle)[0] <= dollars else (low, middle)
        least = curve.blocks_for(curve.hit_tokens(low))
        return least if self._cheapest(least)[0] <= dollars else low
