"""The life of a block's copies: room is reserved, filled, leased, evicted and freed.

Whatever loosens a block's ties ends in `settle`, the only place that frees room. That is how eviction, deletion,
expiry and failure all come to respect leases.
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto

from tierkv.clock import Clock
from tierkv.directory.admission import Admission
from tierkv.directory.backlog import Backlog
from tierkv.directory.departures import Departures
from tierkv.directory.history import History
from tierkv.directory.index import Index
from tierkv.directory.ranking import Ranking
from tierkv.directory.tier import DISK, GPU, HOST, TRANSIT, Capacities, Move, Tier, Tiers
from tierkv.results import Reason
from tierkv.spans import Spans


class NoRoom(Enum):
    YET = auto()  # Blocks are on their way out: ask again when a move has ended.
    AT_ALL = auto()


class Placement:
    def __init__(self, sizes: Capacities, clock: Clock, write_through: bool, adaptive: bool = False) -> None:
        self.index = Index()
        self.tiers = Tiers(sizes)
        self.backlog = Backlog(self.index, self.tiers, write_through)
        self.departures = Departures(clock)
        self.leases = 0
        self.lingering: set[int] = set()  # Deleted, but with a record on disk that is still leased.
        self._clock = clock
        self._last_stamp = 0.0
        for tier in self.tiers.all:
            self.index.on_grow(tier.grow)
        self.history = History() if adaptive else None
        self.admission: Admission | None = None
        if self.history:
            self.admission = Admission(self, self.history)
            self.index.on_grow(self.history.grow)
            for tier in self.tiers.named.values():
                tier.order.ranking = Ranking(tier.order.queues, self.history, self.index, tier.has_any)

    def stamp(self) -> float:
        """The steady time, never the same twice, so that recency is a strict order."""
        self._last_stamp = max(self._clock.steady(), self._last_stamp + 1e-6)
        return self._last_stamp

    def spans(self, tier: Tier, block: int) -> Spans:
        assert tier.pages is not None
        return tier.pages.spans(tier.place[block], self.index.kind[block].nbytes)

    def arriving(self, block: int) -> bool:
        """Whether a block's first copy is being made."""
        for tier in self.tiers.memory:
            if block in tier.filling:
                return not self.index.where[block]
        return False

    def present(self, block: int) -> bool:
        return bool(self.index.where[block]) or self.arriving(block)

    def pinned(self, block: int) -> bool:
        return any(tier.pins[block] for tier in self.tiers.all)

    def hold(self, block: int) -> None:
        self.index.holds[block] += 1
        for tier in self.tiers.named.values():
            if tier.leaving:
                tier.stay(block)

    def release(self, block: int) -> None:
        self.index.holds[block] -= 1
        self.settle(block)

    def touch(self, blocks: Iterable[int]) -> None:
        """Makes held blocks NORMAL and the most recently used, the head of a sequence most of all."""
        index, now = self.index, self.stamp()
        ordered = index.tail_first(blocks)
        for block in ordered:
            index.low[block], index.used_at[block] = 0, now
        for tier in self.tiers.named.values():
            tier.order.push_recent([block for block in ordered if tier.size[block] and not tier.pins[block]])
        for block in ordered if self.tiers.disk else ():
            self.backlog.note_use(block)

    def lease(self, tier: Tier, block: int) -> None:
        tier.leases[block] += 1
        self.leases += 1

    def unlease(self, tier: Tier, block: int) -> None:
        tier.leases[block] -= 1
        self.leases -= 1
        self.settle(block)

    def unlease_reader(self, tier: Tier, block: int) -> None:
        """As `unlease`, but spares the hit path a `settle` that could change nothing."""
        if self.index.holds[block] and self.index.where[block] & tier.bit & ~TRANSIT:
            tier.leases[block] -= 1
            self.leases -= 1
        else:
            self.unlease(tier, block)

    def make_room(self, tier: Tier, nbytes: int, low: bool) -> None:
        """Evicts until `nbytes` are free or soon will be. Room for LOW blocks never costs a NORMAL one."""
        while tier.free + tier.leaving_bytes < nbytes and (block := tier.order.pop(early_only=low)):
            self.evict(tier, block)

    def evict(self, tier: Tier, block: int) -> None:
        """Sends a block down unless something ties it here. `settle` queues it again when the tie loosens."""
        if not (
            self.index.holds[block]
            or tier.pins[block]
            or self._being_read(block)
            or (tier is self.tiers.last and self.needed_by_children(block))
            or (block in self.backlog.writing and not self.tiers.disk_open)
        ):
            tier.start_leaving(block)
            self.settle(block)

    def _being_read(self, block: int) -> bool:
        """A read that has outlived its request may be stuck, so no one must count on its room."""
        return bool(self.tiers.disk and self.tiers.disk.leases[block] and self.index.where[block] & DISK)

    def needed_by_children(self, block: int) -> bool:
        """Whether the last tier must keep a block. Children that are only in memory can do with its copy there."""
        if self.tiers.disk and self.index.where[block] & (GPU | HOST):
            return any(map(self.backlog.bound_for_disk, self.index.children(block)))
        return bool(self.index.first_child[block])

    def reserve(self, tier: Tier, block: int, size: int = 0, ahead: int = 0) -> Tier | NoRoom:
        """Takes room for a copy, leased until `finish` or `fail`. If it must evict, it does so for `ahead` bytes."""
        index = self.index
        if tier.size[block]:
            return NoRoom.YET  # A failed copy, which its last reader has still to let go of.
        size = size or tier.cost(index.kind[block].nbytes)
        if tier.free < size <= tier.capacity:
            self.make_room(tier, max(size, ahead), bool(index.low[block]))
        if tier.free < size:
            busy = tier is self.tiers.transit and self.tiers.disk_open and size <= tier.capacity
            return NoRoom.YET if busy or tier.free + tier.leaving_bytes >= size else NoRoom.AT_ALL
        tier.occupy(block, size)
        tier.filling.add(block)
        self.lease(tier, block)
        if tier is not self.tiers.transit and not tier.pins[block]:
            parent = index.parent[block]
            if parent and not index.low[block] and index.used_at[parent] == index.used_at[block]:
                tier.order.push_before(block, parent)
            else:
                tier.order.push(block, early=bool(index.low[block]))
        return tier

    def declines(self, tier: Tier, block: int, size: int = 0, ahead: int = 0) -> bool:
        """To be asked before `reserve`, which then finds the room that this has made."""
        size = size or tier.cost(self.index.kind[block].nbytes)
        return bool(self.admission and self.admission.declines(tier, block, size, ahead))

    def admit(self, block: int, tiers: Sequence[Tier], ahead: int = 0) -> Tier | NoRoom:
        """Reserves room in the first of `tiers` that does not refuse the block outright."""
        for tier in tiers:
            if (room := self.reserve(tier, block, ahead=ahead)) is not NoRoom.AT_ALL:
                return room
        return NoRoom.AT_ALL

    def begin(self, block: int, source: Tier | None, target: Tier | None) -> Move:
        if source:
            self.lease(source, block)
        return Move(block, source, target)

    def finish(self, move: Move) -> None:
        """The copy is complete, and can be found from now on."""
        if move.target and self.index.key[move.block]:
            self.index.where[move.block] |= move.target.bit
            if move.target is self.tiers.disk:
                # It is owed no more, even if it was evicted meanwhile. Else two could push each other out for ever.
                self.backlog.route(move.block)
        self._end(move)

    def fail(self, move: Move) -> None:
        """The copy did not happen. A record that could not be read is given up, and so is a failed spill."""
        if move.source and move.source is self.tiers.disk:
            self.lose(move.source, move.block)
        elif move.source and move.source is self.tiers.gpu and move.target:
            self.give_up(move.block, move.source)
        self._end(move)

    def end_all(self, moves: Iterable[Move], ok: bool) -> None:
        for move in moves:
            (self.finish if ok else self.fail)(move)

    def cancel(self, move: Move) -> None:
        """The copy was never tried, so its source is as good as it was."""
        self._end(move)

    def _end(self, move: Move) -> None:
        block, source, target = move
        if target is self.tiers.disk:
            self.backlog.writing.discard(block)
        if target and block in target.filling:
            target.filling.remove(block)
            target.leases[block] -= 1
            self.leases -= 1
        if source:
            self.unlease(source, block)
        else:
            self.settle(block)

    def give_up(self, block: int, *tiers: Tier) -> None:
        """Nothing below will take the block: where it is leaving, it goes without a copy."""
        self.backlog.forget(block)
        for tier in tiers:
            if block in tier.leaving:
                tier.leaving[block] = False

    def lose(self, tier: Tier, block: int) -> None:
        """Stops trusting a copy. The caller settles the block."""
        if tier is self.tiers.disk and self.backlog.swap_copy(block):
            return self.backlog.drop_copy(block)
        self._withdraw(block, tier.bit, Reason.DAMAGED)
        if tier is self.tiers.disk and self.index.where[block]:
            self.backlog.want(block)

    def delete(self, block: int, reason: Reason) -> None:
        """No one finds the block again, and copies in flight are thrown away as they land."""
        if self.index.key[block]:
            self.index.where[block] = 0
            self.departures.record(self.index.key[block], reason)
            self.index.forget_key(block)
            self.backlog.forget(block)
            if self.tiers.disk and self.tiers.disk.leases[block]:
                self.lingering.add(block)
            self.settle(block)

    def _withdraw(self, block: int, bit: int, reason: Reason) -> None:
        if self.index.where[block] == bit:
            self.departures.record(self.index.key[block], reason)
        self.index.where[block] &= ~bit

    def settle(self, block: int) -> None:
        """Frees what may be freed of a block, and queues what is to happen to it next."""
        index = self.index
        while block and index.in_use(block):
            for tier in self.tiers.all:
                if tier.size[block]:
                    self._settle_copy(tier, block)
            self.backlog.route(block)
            if self.tiers.disk and not self.backlog.bound_for_disk(block):
                self._loosen(self.tiers.disk, index.parent[block])
            if index.where[block] or index.holds[block] or index.first_child[block]:
                return
            if any(tier.size[block] or tier.pins[block] for tier in self.tiers.all):
                return
            self.backlog.forget(block)
            block = index.remove(block)

    def _loosen(self, tier: Tier, block: int) -> None:
        """Lets a complete copy that nothing ties be evicted again."""
        free = not (tier.pins[block] or self.index.holds[block] or block in tier.leaving)
        if free and self.index.where[block] & tier.bit & ~TRANSIT:
            tier.order.put_back(block)

    def _settle_copy(self, tier: Tier, block: int) -> None:
        complete = self.index.where[block] & tier.bit
        if tier is self.tiers.transit and complete and (self.tiers.disk_open or block not in self.backlog.writing):
            tier.start_leaving(block)
        if complete and tier.leaving.get(block) and self._needs_copy_below(tier, block):
            self.backlog.hurry(block, tier)
        elif complete and block not in tier.leaving:
            self._loosen(tier, block)
        elif not tier.leases[block]:
            tier.evicted += bool(complete)
            self._withdraw(block, tier.bit, Reason.EVICTED)
            if tier is self.tiers.disk:
                self.backlog.discard_record(block)
                self.lingering.discard(block)
            tier.vacate(block)

    def _needs_copy_below(self, tier: Tier, block: int) -> bool:
        where = self.index.where[block]
        if tier is self.tiers.gpu and (where & (HOST | TRANSIT) or self.tiers.host):
            return not where & (HOST | TRANSIT)
        disk = self.tiers.disk
        if not (disk and disk.open) or where & DISK:
            return False
        # One that has aged out of the disk already is older than all that it would displace there.
        return self.backlog.bound_for_disk(block) or disk.free >= self.index.kind[block].nbytes
