"""The directory as its drivers see it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from tierkv.clock import Clock
from tierkv.directory import matching
from tierkv.directory.history import Stage, Visit
from tierkv.directory.loading import Loading
from tierkv.directory.pins import Pins
from tierkv.directory.placement import Placement
from tierkv.directory.queues import NO_BLOCK
from tierkv.directory.spilling import Spilling
from tierkv.directory.storing import Offer, Retention, Storing
from tierkv.directory.tier import Capacities, Tier
from tierkv.keys import Prefix
from tierkv.results import Hit, Reason


@dataclass(frozen=True)
class Policy:
    write_through: bool = True
    pin_fraction: float = 0.5
    retention: Retention = Retention()  # noqa: RUF009 (frozen)
    max_idle: float | None = None
    eviction: str = "lru"  # Or "adaptive".
    admission: str = "all"  # Or "learned". It is for the offers that do not say.
    feeds_remote: bool = False  # Without a disk, the shared tier gets only what memory has taken.


class Directory:
    def __init__(self, sizes: Capacities, policy: Policy, clock: Clock) -> None:
        self.clock = clock
        self.placement = Placement(sizes, clock, policy.write_through, adaptive=policy.eviction == "adaptive")
        self.index, self.tiers, self.backlog = self.placement.index, self.placement.tiers, self.placement.backlog
        self.spilling = Spilling(self.placement)
        self.pins = Pins(self.placement, clock, policy.pin_fraction)
        self.policy = policy

    def lookup(self, prefix: Prefix) -> Hit:
        return matching.tally(matching.locate(self.placement, prefix), prefix.step)

    def arriving(self, prefix: Prefix) -> list[bytes]:
        """The prefix's keys whose first copy is in flight."""
        if not any(tier.filling for tier in self.tiers.memory):
            return []
        return [key for chain in prefix.chains for key in chain.keys if self.is_arriving(key)]

    def is_arriving(self, key: bytes) -> bool:
        return key in self.index.blocks and self.placement.arriving(self.index.blocks[key])

    def begin_store(self, offer: Offer) -> Storing:
        policy = self.policy
        optional = (offer.admission or policy.admission) == "learned" and bool(
            self.tiers.disk or not policy.feeds_remote
        )
        return Storing(self.placement, offer, policy.retention, optional)

    def begin_load(self, prefix: Prefix, tokens: int, deliver: bool = True, have: int = 0) -> Loading:
        pieces = matching.pieces(self.index, prefix, tokens)
        if history := self.placement.history:
            history.record(Visit(Stage.LOAD if deliver else Stage.PREFETCH, prefix), ((p.end, p.block) for p in pieces))
        return Loading(self.placement, pieces, self.tiers.top, deliver, have)

    def _own_blocks(self, prefix: Prefix) -> list[int]:
        """The blocks of a prefix that serve no sequence which parts from it, with their windows and states."""
        index, own = self.index, list[int]()
        for chain in prefix.chains:
            if not chain.kind.chained:
                continue
            keys = chain.keys[: prefix.whole_tokens // chain.group.block_tokens]
            known = [index.blocks[key] for key in keys[: matching.leading(chain, index.blocks.get)]]
            child, whole = NO_BLOCK, len(known) == len(keys)
            for block in reversed(known):
                is_last = whole and not child
                if not is_last and (index.forks(block, child) or self._pinned_apart(block, child)):
                    break
                own += [block, *(c for c in index.children(block) if not index.kind[c].chained)]
                child = block
        return own

    def _pinned_apart(self, block: int, child: int) -> bool:
        return any(tier.pins[block] > tier.pins[child] for tier in self.tiers.all)

    def demote(self, prefix: Prefix, to: Tier | None) -> None:
        """Evicts a prefix from the tiers above `to`. With nowhere to go, it becomes the first to leave."""
        blocks = self.index.tail_first(self._own_blocks(prefix))
        for block in reversed(blocks):
            self.backlog.note_put(block)  # It may have aged out of the disk while it was in memory.
        for tier in self.tiers.named.values():
            if tier is to:
                break
            for block in blocks:
                if not tier.size[block] or tier.pins[block] or block in tier.leaving:
                    continue
                tier.order.push(block, early=True)
                if to and to.open:
                    self.placement.evict(tier, block)

    def delete_prefix(self, prefix: Prefix) -> int:
        return self._delete(self._own_blocks(prefix), Reason.DELETED)

    def delete_scope(self, model: str | None, tenant: str | None) -> int:
        kinds = self.index.kind
        chosen = [
            block
            for block in self.index.blocks.values()
            if model in (None, kinds[block].model) and tenant in (None, kinds[block].tenant)
        ]
        return self._delete(chosen, Reason.DELETED)

    def delete_idle(self) -> int:
        if self.policy.max_idle is None or not self.index.blocks:
            return 0
        used_at = np.array(self.index.used_at)
        idle = np.flatnonzero((used_at > 0) & (used_at < self.clock.steady() - self.policy.max_idle)).tolist()
        return self._delete((b for b in idle if not self.placement.pinned(b) and not self.index.holds[b]), Reason.IDLE)

    def _delete(self, blocks: Iterable[int], reason: Reason) -> int:
        doomed = self.index.with_descendants(blocks)
        count = sum(map(self.placement.present, doomed))
        pinned = any(map(self.placement.pinned, doomed))
        for block in doomed:
            self.placement.delete(block, reason)
        if pinned:
            self.pins.remove_deleted()
        return count
