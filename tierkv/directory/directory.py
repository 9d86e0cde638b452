"""The directory as its drivers see it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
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
from tierkv.keys import Kind, Prefix
from tierkv.results import Hit, Reason

_CHILDREN_A_STEP = 1024


@dataclass(frozen=True)
class Policy:
    write_through: bool = True
    pin_fraction: float = 0.5
    retention: Retention = Retention()  # noqa: RUF009 (frozen)
    max_idle: float | None = None
    eviction: str = "lru"  # Or "adaptive".
    admission: str = "all"  # Or "learned". It is for the offers that do not say.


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
        optional = (offer.admission or policy.admission) == "learned"
        return Storing(self.placement, offer, offer.retention or policy.retention, optional)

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

    # Each step of a deletion does little work, and gives the blocks that it removed. Anything may happen between two.

    def deleting_prefix(self, prefix: Prefix) -> Iterator[int]:
        """Nothing shows what an orphan descends from, so all those of the same model and tenant go too.

        They go first. One that a put adopts meanwhile then goes only if it descends from the prefix.
        """
        index, key, scope = self.index, self.index.key, prefix.anchor.kind

        def is_doubtful(block: int) -> bool:
            kind = index.kind[block]
            return block in index.orphans and (kind.model, kind.tenant) == (scope.model, scope.tenant)

        yield from self._deleting(list(index.orphans), Reason.DELETED, is_doubtful)
        own = [(block, key[block]) for block in self._own_blocks(prefix)]
        yield from self._deleting((block if key[block] == known else NO_BLOCK for block, known in own), Reason.DELETED)

    def covers(self, tenant: str | None, kind: Kind) -> bool:
        return tenant in (None, kind.tenant)

    def deleting_scope(self, model: str | None, tenant: str | None) -> Iterator[int]:
        kinds, rows = self.index.kind, range(len(self.index.kind))
        chosen = (b if model in (None, kinds[b].model) and self.covers(tenant, kinds[b]) else NO_BLOCK for b in rows)
        return self._deleting(chosen, Reason.DELETED)

    def deleting_idle(self) -> Iterator[int]:
        if self.policy.max_idle is None or not self.index.blocks:
            return iter(())
        index, used_at, since = self.index, np.array(self.index.used_at), self.clock.steady() - self.policy.max_idle

        def is_idle(block: int) -> bool:
            return 0 < index.used_at[block] < since and not (self.placement.pinned(block) or index.holds[block])

        idle = np.flatnonzero((used_at > 0) & (used_at < since))
        return self._deleting((b if is_idle(b) else NO_BLOCK for b in map(int, idle)), Reason.IDLE)

    def delete_idle(self) -> int:
        return sum(self.deleting_idle())

    def _deleting(self, roots: Iterable[int], reason: Reason, still: Callable[[int], bool] = bool) -> Iterator[int]:
        """A block goes only when all its descendants have, those that were stored meanwhile among them.

        Each step asks whether its root is `still` to go.
        """
        index, placement, pinned = self.index, self.placement, False
        for root in roots:
            path = [(root, index.key[root])] if index.key[root] else []
            while path and still(root):
                block, key = path[-1]
                is_same = index.key[block] == key
                children = ((child, index.key[child]) for child in index.children(block) if index.key[child])
                if is_same and (more := list(itertools.islice(children, _CHILDREN_A_STEP))):
                    path += more
                    yield 0
                    continue
                path.pop()
                if is_same:
                    present, pinned = placement.present(block), pinned or placement.pinned(block)
                    placement.delete(block, reason)
                    yield present
            yield 0
        if pinned:
            yield from self.pins.removing_deleted()
