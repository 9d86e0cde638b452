"""Moves downwards: from the GPU to host memory, and from there to the disk."""

from collections.abc import Iterable

from tierkv.directory.placement import NoRoom, Placement
from tierkv.directory.queues import Queues
from tierkv.directory.tier import DISK, GPU, Move, Tier
from tierkv.results import Reason

_ENTRY_BYTES = 512  # What a record takes besides its block.
_MOST_WRITES = 4096  # Of a batch.


class Spilling:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._index, self._tiers, self._backlog = placement.index, placement.tiers, placement.backlog

    def begin_spills(self) -> list[Move]:
        """Every copy from the GPU that has room to land now."""
        placement, gpu, outbox = self._placement, self._tiers.gpu, self._backlog.to_host
        moves = []
        while gpu and (block := outbox.first()):
            where = self._index.where[block]
            targets = self._tiers.taking(self._tiers.host_side)
            if where & DISK or not (self._backlog.wants(block) or block in gpu.leaving):
                targets = [tier for tier in targets if tier is self._tiers.host]
            if not where & GPU or any(where & t.bit or block in t.filling for t in self._tiers.host_side):
                outbox.discard(block)
                continue
            room = (
                NoRoom.AT_ALL if targets and placement.declines(targets[0], block) else placement.admit(block, targets)
            )
            if room is NoRoom.YET:
                self._clear_the_way(gpu, bool(self._index.low[block]))
                break
            outbox.discard(block)
            if isinstance(room, Tier):
                moves.append(placement.begin(block, gpu, room))
            elif block in gpu.leaving:
                placement.give_up(block, gpu)
                placement.settle(block)
        self._line_up([move for move in moves if move.target is self._tiers.host])
        return moves

    def _line_up(self, moves: list[Move]) -> None:
        """Blocks leave tail first. Swaps their new pages into the order of their old ones, so that runs merge."""
        gpu, host = self._tiers.gpu, self._tiers.host
        if gpu and host:
            blocks = sorted((move.block for move in moves), key=lambda block: (host.size[block], gpu.place[block]))
            for block, (_, page) in zip(blocks, sorted((host.size[b], host.place[b]) for b in blocks), strict=True):
                host.place[block] = page

    def _clear_the_way(self, gpu: Tier, low: bool) -> None:
        """Makes room for all the waiting spills at once, so that the disk writes a batch and not a block."""
        if host := self._tiers.host:
            waiting = self._backlog.to_host.walk(Queues.EARLY)
            self._placement.make_room(host, sum(gpu.size[b] for b in waiting if self._index.low[b] == low), low)

    def begin_writes(self, max_bytes: int) -> list[Move]:
        """The next batch for the disk. Each takes room there only in `admit_write`, once its size is known."""
        outbox, moves = self._backlog.to_disk, list[Move]()
        while self._tiers.disk_open and (block := outbox.first()):
            max_bytes -= self._index.kind[block].nbytes + _ENTRY_BYTES
            if (moves and max_bytes < 0) or len(moves) == _MOST_WRITES:
                break
            outbox.discard(block)
            # Transit comes first: its room is what a waiting `put` needs.
            source = next((t for t in self._tiers.host_side[::-1] if self._index.where[block] & t.bit), None)
            if source and self._backlog.wants(block) and block not in self._backlog.writing:
                self._backlog.writing.add(block)
                moves.append(self._placement.begin(block, source, self._tiers.disk))
            else:
                self._backlog.route(block)
        return moves

    def admit_write(self, move: Move, size: int) -> bool:
        """Reserves room for a record. If there is none, the move has ended."""
        assert move.target is not None
        # A record without its parent's is of no use after a restart, so it is worth no other record's room.
        parent = self._index.parent[move.block]
        fits = move.target.free >= size or not parent or self._backlog.bound_for_disk(parent)
        key = self._index.key[move.block]
        declined = fits and key and self._placement.declines(move.target, move.block, size)
        wanted = fits and key and not declined
        room = self._placement.reserve(move.target, move.block, size) if wanted else NoRoom.AT_ALL
        if room is NoRoom.YET:
            self._placement.fail(move)
        elif room is NoRoom.AT_ALL:
            self.refuse_write(move)
        if declined and not self._index.stored(key):
            self._placement.departures.record(key, Reason.DECLINED)
        return isinstance(room, Tier)

    def refuse_write(self, move: Move) -> None:
        self._placement.give_up(move.block, *self._tiers.host_side)
        self._placement.fail(move)

    def finish_write(self, move: Move, address: int) -> None:
        assert move.target is not None
        move.target.place[move.block] = address
        self._backlog.want_copy(move.block)
        self._placement.finish(move)

    def set_disk_open(self, is_open: bool) -> None:
        """While the disk is closed, the memory tiers drop what they evict and wait for nothing."""
        assert self._tiers.disk is not None
        if self._tiers.disk.open == is_open:
            return
        self._tiers.disk.open = is_open
        if is_open:
            self._backlog.resume()
            return
        for tier in self._tiers.memory:
            for block in list(tier.leaving):
                if block in self._backlog.writing:
                    tier.stay(block)
                self._placement.settle(block)

    def lose_all(self, tier: Tier, among: Iterable[int] | None = None) -> int:
        """Stops trusting the copies in a tier, or those of some blocks. Returns how many there were."""
        where = self._index.where
        lost = [b for b in (self._index.blocks.values() if among is None else among) if where[b] & tier.bit]
        for block in self._index.tail_first(lost):
            self._placement.lose(tier, block)
            self._placement.settle(block)
        return len(lost)
