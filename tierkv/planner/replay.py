"""Drives the store's own directory with a trace, as an engine would. Every move ends at once, and moves nothing."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128_digest

from tierkv.clock import Clock
from tierkv.directory import matching
from tierkv.directory.directory import Directory, Policy
from tierkv.directory.history import Stage
from tierkv.directory.loading import Loading
from tierkv.directory.pages import PagePool, page_size
from tierkv.directory.storing import Offer, Retention
from tierkv.directory.tier import Capacities, Move
from tierkv.disk.budget import Budget
from tierkv.errors import ConfigError, PinError
from tierkv.expiry import Expiry, Sliding, Until
from tierkv.keys import Chain, Kind, Prefix
from tierkv.layout import Group, Latent, Recurrent
from tierkv.planner.model import Model
from tierkv.planner.optimal import FarthestFirst
from tierkv.planner.passes import next_uses
from tierkv.planner.progress import shown
from tierkv.planner.trace import LOADS, LOW, ONLY_IF_MISSED, STORES, UNKNOWN, PinCall, Trace
from tierkv.results import TIER_NAMES
from tierkv.sizes import GIB, format_size

_EVERYTHING = 2**62
_TRANSIT_BLOCKS = 16
_MAX_BLOCK_BYTES = 3 * GIB  # The directory counts a block's bytes in 32 bits.


class Sizes(NamedTuple):
    gpu: int = 0
    host: int = 0
    disk: int = 0


def disk_ratio(compression: float) -> float:
    """Records may fill only so much of the files."""
    return compression * Budget.of(64 * GIB, 0).record_bytes / (64 * GIB)


@dataclass(frozen=True)
class Setup:
    """All but the sizes. `disk_ratio` is the bytes of KV that a byte of the disk tier holds.

    Windows and states are kept everywhere, as a `KVStore` does, or with a `retention` only where vLLM keeps them.
    """

    model: Model
    policy: str = "lru"
    disk_ratio: float = 1.0
    write: str = "behind"
    max_idle: float | None = None
    state_tokens: int | None = None
    retention: int | None = None
    admission: str = "all"

    def groups(self, block_tokens: int) -> list[tuple[Group, int]]:
        """Each group's reach and block, with the bytes of that block. The first is full attention, or the spine."""
        model = self.model
        groups: list[tuple[Group, int]] = [
            (Latent(layers=1, width=1, block_tokens=block_tokens), model.full_bytes * block_tokens or 1)
        ]
        if model.window_bytes:
            window, tokens = Latent(layers=1, width=1, block_tokens=block_tokens, window=model.window), block_tokens
            if self.retention is not None:  # A trace's blocks may be longer than the engine's, or than the window.
                tokens = model.window_tokens // -(-(model.window - 1) // block_tokens)
            groups.append((window, model.window_bytes * tokens))
        if model.state_bytes:
            step = max(1, round((self.state_tokens or model.page_tokens) / block_tokens)) * block_tokens
            groups.append((Recurrent(layers=1, width=1, block_tokens=step), model.state_bytes))
        if (largest := max(max(nbytes, self.record_bytes(nbytes)) for _, nbytes in groups)) > _MAX_BLOCK_BYTES:
            raise ConfigError(
                f"A block of {block_tokens:,} tokens would take {format_size(largest)}, and the limit is "
                f"{format_size(_MAX_BLOCK_BYTES)}. Check the bytes of a token, --ranks and --disk-ratio."
            )
        return groups

    def pages(self, block_tokens: int) -> PagePool:
        sizes = [nbytes for _, nbytes in self.groups(block_tokens)]
        has_spine = not self.model.full_bytes
        return _Uncounted(0, page_size(sizes[has_spine:], has_spine))

    def record_bytes(self, nbytes: int) -> int:
        return max(1, round(nbytes / self.disk_ratio))

    def _shares(self, trace: Trace) -> list[tuple[Group, int, float]]:
        """As `groups`, with how many blocks of each there are to a block of the trace."""
        size, shares = trace.block_tokens, []
        points = trace.ends_per_block + (size / self.retention if self.retention else 0)
        for group, nbytes in self.groups(size):
            share = size / group.block_tokens
            if self.retention is not None and group.reach:
                share = min(share, points * -(-group.reach // group.block_tokens))
            shares.append((group, nbytes, share))
        return shares

    def block_bytes(self, trace: Trace) -> Sizes:
        """What a block of the trace takes in each tier, with its share of the windows and states."""
        costs = self.pages(trace.block_tokens).cost, self.record_bytes
        memory, disk = (math.ceil(sum(cost(n) * share for _, n, share in self._shares(trace))) for cost in costs)
        return Sizes(memory, memory, disk)

    def resident_bytes(self, trace: Trace) -> float:
        """The same in an engine's own cache, where each rank has its copy."""
        model = self.model
        return sum(
            n * share * (model.snapshot_copies if g.reach else model.copies) for g, n, share in self._shares(trace)
        )

    def left_over(self, block_tokens: int) -> int:
        """An engine computes a prompt's last token. That costs it a page, but not one of a trace's longer blocks."""
        return int(block_tokens <= self.model.page_tokens)


@dataclass(frozen=True)
class Outcome:
    """`hits` has a row for each request, with its tokens from each tier."""

    hits: NDArray[np.uint32]
    written_bytes: int
    refused_pins: int
    stored_blocks: int = 0


class TraceClock(Clock):
    def __init__(self) -> None:
        self.seconds = 0.0

    def wall(self) -> float:
        return 1e9 + self.seconds  # To the directory, a time of zero means never.

    def steady(self) -> float:
        return self.wall()

    def expiry(self, call: PinCall) -> Expiry | None:
        if call.ttl is None:
            return None
        if call.sliding and call.ttl > 0:
            return Sliding(call.ttl)
        return Until(datetime.fromtimestamp(self.wall() + max(call.ttl, 0), UTC))


class _Uncounted(PagePool):
    """No bytes move, so it does not matter which pages a block has."""

    def allocate(self, cost: int) -> int:
        return 0

    def free(self, page: int, cost: int) -> None:
        pass


def replay(trace: Trace, setup: Setup, sizes: Sizes, rows: int | None = None) -> Outcome:
    """Plays the first `rows` rows, or all."""
    flags = np.asarray(trace.flags)[:rows]
    hits, requests = np.zeros((np.count_nonzero(flags & LOADS), len(TIER_NAMES)), np.uint32), 0
    page = setup.pages(trace.block_tokens).page_bytes
    if not sizes.disk and max(sizes) < page:
        return Outcome(hits, 0, len(trace.pins))
    driver = Driver(trace, setup, sizes)
    what = " + ".join(f"{name} {format_size(size)}" for name, size in sizes._asdict().items() if size)
    for row in shown(range(len(flags)), f"Replaying {what}"):
        if (by_tier := driver.play(row)) is not None:
            hits[requests], requests = by_tier, requests + 1
    return Outcome(hits, driver.written_bytes, driver.refused_pins, driver.stored_blocks)


class Driver:
    """One store."""

    def __init__(self, trace: Trace, setup: Setup, sizes: Sizes) -> None:
        self._trace, self._setup, self._clock = trace, setup, TraceClock()
        self._groups = [(g, Kind("", "", n, g.reach is None)) for g, n in setup.groups(trace.block_tokens)]
        self._step = self._groups[-1][0].block_tokens
        pages, is_optimal = setup.pages(trace.block_tokens), setup.policy == "optimal"
        transit = _TRANSIT_BLOCKS * max(pages.cost(kind.nbytes) for _, kind in self._groups) if sizes.disk else 0
        policy = Policy(
            write_through=setup.write == "behind",
            retention=Retention(setup.retention, keep_rest=False),
            max_idle=setup.max_idle,
            admission=setup.admission,
            eviction="lru" if is_optimal else setup.policy,
        )
        capacities = Capacities(pages.page_bytes, sizes.gpu, sizes.host, transit, sizes.disk)
        self._directory = directory = Directory(capacities, policy, self._clock)
        self._placement, self._tiers = directory.placement, directory.tiers
        for tier in self._tiers.memory:
            tier.pages = pages
        self._uses = next_uses(trace) if is_optimal else None
        self._next_use: dict[bytes, int] = {}
        for tier in self._tiers.named.values() if is_optimal else ():
            tier.order = FarthestFirst(directory.index, self._next_use)  # type: ignore[assignment]
        self._swept_at = 0.0
        self.written_bytes = self.refused_pins = self.stored_blocks = 0

    def play(self, row: int, have: int | None = None, space: int = 0) -> list[int] | None:
        """Returns the tokens that each tier has, if the row loads. Rows of different `space` share no block.

        With `have`, the tokens in an engine's own cache, it goes as vLLM does: it loads only if it has less, and stores
        the prompt before it knows the answer.
        """
        trace, flags, by_tier = self._trace, self._trace.flags[row], None
        self._advance(trace.times[row])
        prefix = self._prefix(row, space)
        longest = None if have is None else prefix.tokens - self._setup.left_over(trace.block_tokens)
        with contextlib.nullcontext() if self._uses is None else self._foreseeing(prefix):
            if flags & LOADS:
                by_tier = self._load(prefix, longest, have)
            hit = sum(by_tier or ())
            if flags & STORES and not (flags & ONLY_IF_MISSED and hit == prefix.whole_tokens):
                offer = self._offer(row, prefix, max(hit, have or 0))
                if longest is not None and flags & LOADS:
                    self._put(replace(offer, prompt_tokens=longest, output_tokens=None, ending=None))
                    offer = replace(offer, numbers=[()] * len(prefix.chains), prompt_tokens=longest, stage=Stage.FINISH)
                    offer = replace(offer, output_tokens=offer.output_tokens or 0)
                self._put(offer)
        if call := trace.pins.get(row):
            try:
                self._pin(call, prefix)
            except PinError:
                self.refused_pins += call.op == "pin"
        return by_tier

    def _offer(self, row: int, prefix: Prefix, hit: int) -> Offer:
        """An engine has not computed the windows and states that lie within its hit."""
        trace = self._trace
        numbers = [range(0 if c.kind.chained else hit // c.group.block_tokens, len(c.keys)) for c in prefix.chains]
        prompt, output = (None if n == UNKNOWN else n for n in (trace.prompt_tokens[row], trace.output_tokens[row]))
        low, ending, admission = (
            bool(trace.flags[row] & LOW),
            trace.endings[row] or None,
            "all" if row in trace.pins else None,
        )
        return Offer(prefix, numbers, low, prompt, output_tokens=output, ending=ending, admission=admission)

    def _advance(self, seconds: float) -> None:
        self._clock.seconds = seconds
        self._directory.pins.expire()
        if (max_idle := self._setup.max_idle) and seconds - self._swept_at >= min(max_idle / 10, 10):
            self._swept_at = seconds
            self._directory.delete_idle()

    def _prefix(self, row: int, space: int) -> Prefix:
        names, chains = [block.to_bytes(4) for block in self._trace.chain(row)], []
        for seed, (group, kind) in enumerate(self._groups, space * len(self._groups)):
            every = group.block_tokens // self._trace.block_tokens
            chains.append(Chain(group, kind, [xxh3_128_digest(name, seed) for name in names[every - 1 :: every]]))
        return Prefix(tuple(chains), chains[0], self._step, self._trace.tokens[row])

    @contextlib.contextmanager
    def _foreseeing(self, prefix: Prefix) -> Iterator[None]:
        """The optimum may drop the very blocks that it is given, so it stores them all and only then cuts back."""
        assert self._uses is not None
        count, tiers = len(prefix.anchor.keys), self._tiers.named.values()
        uses, self._uses = self._uses[:count].tolist(), self._uses[count:]
        for chain in prefix.chains:
            every = chain.group.block_tokens // self._trace.block_tokens
            self._next_use.update(zip(chain.keys, uses[every - 1 :: every], strict=True))
        for tier in tiers:
            tier.capacity += _EVERYTHING
        yield
        for tier in tiers:
            tier.capacity -= _EVERYTHING
            self._placement.make_room(tier, 0, low=False)
            self._spill()

    def _finish(self, moves: list[Move]) -> bool:
        self._placement.end_all(moves, ok=True)
        return bool(moves)

    def _spill(self) -> bool:
        """Carries out every move downwards, and says whether there was one."""
        spilling, backlog, kinds = self._directory.spilling, self._directory.backlog, self._directory.index.kind
        moved = False
        while backlog.to_host.first() or backlog.to_disk.first():
            spilled, writes = self._finish(spilling.begin_spills()), spilling.begin_writes(_EVERYTHING)
            for move in writes:
                if spilling.admit_write(move, size := self._setup.record_bytes(kinds[move.block].nbytes)):
                    spilling.finish_write(move, address=0)
                    self.written_bytes += size
            if not (spilled or writes):
                break
            moved = True
        return moved

    def _load(self, prefix: Prefix, longest: int | None, have: int | None) -> list[int]:
        tokens = matching.match(prefix, self._directory.index.stored, longest and max(longest, 0))
        origins = matching.origins(self._placement, prefix, tokens)
        if have is None or tokens > have:
            self._raise(loading := self._directory.begin_load(prefix, tokens, have=have or 0))
            loading.close()
            self._spill()
        return [origins.count(rank) * prefix.step for rank in range(len(TIER_NAMES))]

    def _raise(self, loading: Loading) -> None:
        while not loading.done:
            moved = self._finish(loading.begin_reads(_EVERYTHING)) | self._finish(loading.begin_lifts(_EVERYTHING))
            loading.give_back(batch := loading.take(_EVERYTHING))
            if not (self._spill() or moved or batch):
                if loading.impatient:
                    return
                loading.impatient = True

    def _put(self, offer: Offer) -> None:
        storing, stuck = self._directory.begin_store(offer), False
        while not storing.done:
            moved = self._finish([move for _, move in storing.begin(_EVERYTHING)])
            if not (storing.done or self._spill() or moved):
                if stuck:
                    break
                stuck = True
        storing.close()
        self.stored_blocks += storing.stored
        self._spill()

    def _pin(self, call: PinCall, prefix: Prefix) -> None:
        pins = self._directory.pins
        if call.op == "unpin":
            pins.remove(pins[call.id])
        elif call.op == "extend_pin":
            pins.extend(pins[call.id], self._clock.expiry(call))
        else:
            pin = pins.grant(call.id, b"", prefix, self._clock.expiry(call), self._tiers.named.get(call.tier or ""))
            if pin.tier is not self._tiers.disk:
                self._raise(loading := Loading(self._placement, pins.begin_bringing(pin), pin.tier, deliver=False))
                loading.close(touch=False)
            pins.want_on_disk(pin)
        self._spill()
