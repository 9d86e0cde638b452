"""Pins: which blocks they keep in which tier, and when they end."""

import heapq
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from tierkv.clock import Clock
from tierkv.directory import matching
from tierkv.directory.placement import Placement
from tierkv.directory.queues import Queues
from tierkv.directory.tier import GPU, Tier
from tierkv.errors import InputError, PinError
from tierkv.expiry import Expiry, Until
from tierkv.keys import Prefix
from tierkv.results import Pin
from tierkv.sizes import format_size

_log = logging.getLogger("tierkv")

MAX_PINS = 1_000_000
_FAR_FUTURE = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


@dataclass(slots=True)
class PinEntry:
    """`tips` has the last block of each chain, the anchor's first, and then each window and state block."""

    id: str
    layout: bytes
    tips: tuple[int, ...]
    asked_tier: str | None  # None is whichever tier is the fastest.
    tier: Tier
    expiry: Expiry | None
    pinned_at: float
    nbytes: int = 0
    due: float = math.inf


class Pins:
    """A request does no work for pins. A hit marks its blocks as used, and a pin reads that when it comes due."""

    def __init__(self, placement: Placement, clock: Clock, fraction: float) -> None:
        self._placement, self._index, self._clock = placement, placement.index, clock
        self._fraction = fraction
        self.entries: dict[str, PinEntry] = {}
        self.tip_count = 0
        self.changed: set[str] = set()  # Ids whose records on disk are out of date.
        self._steady: list[tuple[float, str]] = []
        self._wall: list[tuple[float, str]] = []

    def __getitem__(self, pin_id: str) -> PinEntry:
        if not isinstance(pin_id, str) or pin_id not in self.entries:
            raise PinError(f"There is no pin {pin_id!r}. It may have expired, or its prefix been deleted.")
        return self.entries[pin_id]

    def blocks(self, pin: PinEntry) -> Iterator[int]:
        for tip in pin.tips:
            yield from self._index.lineage(tip) if self._index.kind[tip].chained else (tip,)

    def tiers(self, pin: PinEntry) -> list[Tier]:
        """A pin in memory holds on the disk too, or it could not outlive the process."""
        disk = self._placement.tiers.disk
        return [pin.tier, disk] if disk and disk is not pin.tier else [pin.tier]

    def grant(
        self,
        pin_id: str,
        layout: bytes,
        prefix: Prefix,
        expiry: Expiry | None,
        tier: Tier | None,
        admit: Callable[[PinEntry], object] = bool,
    ) -> PinEntry:
        """Pins a stored prefix, or extends the pin that has this id. `admit` may refuse a new one by raising."""
        index, tiers, tokens = self._index, self._placement.tiers, prefix.whole_tokens
        if not tokens:
            raise PinError(f"A pin covers whole blocks of {prefix.step} tokens, and this prefix has {prefix.tokens}.")
        if (stored := matching.match(prefix, index.stored)) < tokens:
            why = matching.explain(self._placement, prefix)
            raise PinError(f"Only {stored:,} of the {tokens:,} tokens to pin are stored. {why} Store it first.")
        tips = tuple(
            index.blocks[chain.keys[number]]
            for chain in sorted(prefix.chains, key=lambda chain: chain is not prefix.anchor)
            for number in (chain.needed(tokens)[-1:] if chain.kind.chained else chain.needed(tokens))
        )
        working = (t for t in tiers.named.values() if t.open or t is not tiers.gpu)
        asked, home = tier.name if tier else None, tier or next(working, tiers.top)
        if pin := self.entries.get(pin_id):
            if (pin.tips, pin.asked_tier) != (tips, asked):
                raise PinError(f"Pin {pin_id!r} is on another prefix or tier. Release it, or choose another id.")
            self.extend(pin, expiry)
            return pin
        admit(pin := PinEntry(pin_id, layout, tips, asked, home, expiry, self._clock.steady()))
        self.add(pin)
        for block in self.blocks(pin):
            self._placement.backlog.note_use(block)
        return pin

    def stands(self, pin: PinEntry) -> bool:
        return self.entries.get(pin.id) is pin

    def absent(self, pin: PinEntry, tier: Tier) -> list[int]:
        return [b for b in self.blocks(pin) if not self._index.where[b] & tier.bit] if self.stands(pin) else []

    def begin_bringing(self, pin: PinEntry) -> list[matching.Piece]:
        """Sends down those of its blocks that are above its tier. Returns all that a load must wait for."""
        absent = [block for block in self.absent(pin, pin.tier) if self._index.where[block]]
        for block in absent:
            if self._index.where[block] & GPU:
                self._placement.backlog.to_host.push(block, Queues.EARLY)
        return sorted(matching.Piece(self._index.end[block], 0, 0, block) for block in absent)

    def want_on_disk(self, pin: PinEntry) -> list[int]:
        """Has the blocks that the disk lacks written first, and returns them."""
        absent = self.absent(pin, disk) if (disk := self._placement.tiers.disk) else []
        for block in reversed(absent):
            self._placement.backlog.want(block, urgent=True)
        return absent

    def check_whole(self, pin: PinEntry) -> None:
        if pin.tier is self._placement.tiers.gpu and not pin.tier.open:
            raise PinError("The CUDA device has failed, so the gpu tier holds nothing. Make a new pin in a lower tier.")
        for tier in self.tiers(pin):
            if absent := self.absent(pin, tier):
                raise PinError(
                    f"{len(absent):,} blocks of the prefix could not be brought to the {tier.name} tier in time, "
                    "so nothing is pinned. They are damaged, or other pins and requests in progress hold the room."
                )

    def add(self, pin: PinEntry, restoring: bool = False) -> None:
        """Takes the pin whole, or raises and changes nothing. The driver then brings its blocks to their tier."""
        if len(self.entries) >= MAX_PINS:
            raise PinError(f"The store has {MAX_PINS:,} pins, which is the limit. Release some.")
        blocks, kind = list(self.blocks(pin)), self._index.kind
        for tier in self.tiers(pin):
            # The disk is charged raw bytes, unless the pin was granted before and its records are there to measure.
            measured = restoring and not tier.pages
            extra = sum(tier.cost(kind[b].nbytes) for b in blocks if not tier.pins[b])
            allowed = int(tier.capacity * self._fraction)
            if extra and tier.pinned_bytes + extra > allowed and not measured:
                raise PinError(
                    f"The pin needs {extra:,} more bytes ({format_size(extra)}) of the {tier.name} tier. Pins hold "
                    f"{tier.pinned_bytes:,} there and may hold {allowed:,}, which is {self._fraction:.0%} of it. "
                    "Release a pin, ask for a lower tier, or raise pin_fraction."
                )
        due = self._checked_deadline(pin, pin.expiry, pin.pinned_at)
        if not restoring and due <= (self._clock.wall() if isinstance(pin.expiry, Until) else pin.pinned_at):
            raise PinError(f"The deadline of {pin.expiry!r} has already passed.")
        pin.nbytes = sum(kind[block].nbytes for block in blocks)
        for tier in self.tiers(pin):
            for block in blocks:
                if not tier.pins[block]:
                    tier.pinned_bytes += tier.cost(kind[block].nbytes)
                tier.pins[block] += 1
                self._index.low[block] = 0
                tier.stay(block)
                tier.order.discard(block)
                if not tier.pages:
                    self._placement.backlog.want_copy(block)
        self.entries[pin.id] = pin
        self.tip_count += len(pin.tips)
        self._schedule(pin, due)

    def move(self, pin: PinEntry, tier: Tier) -> PinEntry:
        """Gives a pin another tier, or raises and changes nothing."""
        old = self[pin.id]
        self.add(moved := replace(old, tier=tier), restoring=True)
        self.remove(old, spill_first=False)
        self.entries[pin.id] = moved
        return moved

    def extend(self, pin: PinEntry, expiry: Expiry | None) -> None:
        now = self._clock.steady()
        due = self._checked_deadline(pin, expiry, now)
        pin.expiry, pin.pinned_at = expiry, now
        self._schedule(pin, due)

    def remove(self, pin: PinEntry, spill_first: bool = True) -> None:
        del self.entries[pin.id]
        self.tip_count -= len(pin.tips)
        self._note_change(pin)
        blocks = self._index.tail_first(self.blocks(pin))
        for tier in self.tiers(pin):
            for block in blocks:
                tier.pins[block] -= 1
                if not tier.pins[block]:
                    tier.pinned_bytes -= tier.cost(self._index.kind[block].nbytes)
                    if not tier.pages:
                        self._placement.backlog.drop_copy(block)
                    if tier.size[block]:
                        tier.order.push(block, early=spill_first and tier is pin.tier)
        for block in blocks:
            self._placement.settle(block)

    def removing_deleted(self) -> Iterator[int]:
        """A step for each pin."""
        for pin in list(self.entries.values()):
            if self.stands(pin) and not all(self._index.key[tip] for tip in pin.tips):
                self.remove(pin)
            yield 0

    def expiring(self) -> Iterator[int]:
        """A step for each pin that has come due."""
        for heap, clock in ((self._steady, self._clock.steady), (self._wall, self._clock.wall)):
            now = clock()
            while heap and heap[0][0] <= now:
                due, pin_id = heapq.heappop(heap)
                pin = self.entries.get(pin_id)
                if pin and pin.due == due:
                    if (due := self.deadline(pin)) > now:
                        self._schedule(pin, due)
                    else:
                        self.remove(pin)
                yield 0

    def expire(self) -> None:
        sum(self.expiring())

    def _schedule(self, pin: PinEntry, due: float) -> None:
        pin.due = due
        self._note_change(pin)
        heap = self._wall if isinstance(pin.expiry, Until) else self._steady
        if due < math.inf:
            heapq.heappush(heap, (due, pin.id))
        if len(heap) > 2 * len(self.entries) + 1024:
            heap[:] = sorted({(d, i) for d, i in heap if i in self.entries and self.entries[i].due == d})

    def _note_change(self, pin: PinEntry) -> None:
        if self._placement.tiers.disk:
            self.changed.add(pin.id)

    def _checked_deadline(self, pin: PinEntry, expiry: Expiry | None, pinned_at: float) -> float:
        if expiry is None:
            return math.inf
        try:
            due = float(expiry.deadline(pinned_at, max(pinned_at, self._index.used_at[pin.tips[0]])))
        except Exception as error:
            raise InputError(f"{expiry!r} gave no deadline: {error!r}. Use Sliding, Until, or an Expiry.") from error
        if math.isnan(due):
            raise InputError(f"{expiry!r} gave NaN for a deadline.")
        return max(due, 0) if due < _FAR_FUTURE else math.inf

    def deadline(self, pin: PinEntry) -> float:
        """On the wall clock for `Until`, else on the steady one. A strategy that fails ends its pin."""
        try:
            return self._checked_deadline(pin, pin.expiry, pin.pinned_at)
        except InputError as error:
            _log.warning("Pin %s ends: %s", pin.id, error)
            return 0

    def wall_deadline(self, pin: PinEntry) -> float:
        return self.deadline(pin) + (0 if isinstance(pin.expiry, Until) else self._clock.skew())

    def describe(self, pin: PinEntry) -> Pin:
        kind, due = self._index.kind[pin.tips[0]], self.wall_deadline(pin)
        expires_at = datetime.fromtimestamp(due, UTC) if due < math.inf else None
        tokens = self._index.end[pin.tips[0]]
        return Pin(pin.id, kind.model, kind.tenant, tokens, pin.nbytes, pin.tier.name, pin.expiry, expires_at)
