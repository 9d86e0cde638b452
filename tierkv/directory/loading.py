"""One reload: a pipeline that brings blocks up from wherever they are, in the order of their tokens."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tierkv.directory.matching import Piece, Placed
from tierkv.directory.placement import NoRoom, Placement
from tierkv.directory.queues import NO_BLOCK
from tierkv.directory.tier import DISK, GPU, HOST, Move, Tier


@dataclass(slots=True)
class Leased:
    """A piece with a lease on its copy in `tier`. It is `ready` once that copy is complete and will rise no more.

    It is `delivered` if its read has put it in the caller's tensor too.
    """

    piece: Piece
    tier: Tier
    ready: bool = False
    delivered: bool = False


class Loading:
    """Raises blocks as far as `top` where there is room.

    Room is taken strictly in order and given back as blocks are delivered. So a prefix may be larger than all the
    memory there is, and two loads cannot each sit on half of it. With `deliver`, a block that has no room to stay
    still passes through transit; without, the load ends there. Pieces that end by token `have` are only held.
    `on_host` passes over copies on the GPU, and reads from the disk into `top` alone.
    """

    def __init__(
        self, placement: Placement, pieces: list[Piece], top: Tier, deliver: bool, have: int = 0, on_host: bool = False
    ) -> None:
        self._placement, self._index, self._tiers = placement, placement.index, placement.tiers
        self._held = pieces
        self.pieces = [piece for piece in pieces if piece.end > have]
        self._to_gpu = top is self._tiers.gpu
        self._deliver, self._visible = deliver, ~GPU if on_host else ~0
        self._staying = (self._tiers.host,) if self._tiers.host else ()
        self._read_targets = (top,) if on_host else self._tiers.host_side if deliver or self._to_gpu else self._staying
        self._waiting = deque(self.pieces)
        self._window: deque[Leased] = deque()
        self._window_bytes = 0
        self._direct: dict[int, Leased] = {}  # By block, while it is being read for the caller.
        self._absent: dict[int, int] = {}  # The bytes that each tier lacks, from when it is first asked for room.
        self.impatient = False  # Skips a tier that has no room right now.
        self._taken = 0
        # What must be undone if an exception, such as Ctrl-C, comes before the reads are with the workers.
        self._unstarted: list[Move] = []
        self._admitting = NO_BLOCK
        for piece in pieces:
            placement.hold(piece.block)
            self._index.low[piece.block] = 0

    def _nbytes(self, piece: Piece) -> int:
        return self._index.kind[piece.block].nbytes

    @property
    def done(self) -> bool:
        return not self._waiting and not self._window

    @property
    def first_missing(self) -> int | None:
        """Where the first piece that has not been taken ends."""
        return self.pieces[self._taken].end if self._taken < len(self.pieces) else None

    def lease_whole(self) -> list[int]:
        """The short way for a new load that is all in host memory, a run to a block: leases it, and gives the offsets.

        Any other load gets none. `end_whole` must follow.
        """
        host, where, blocks = self._tiers.host, self._index.where, [piece.block for piece in self.pieces]
        if not (host and host.pages and blocks) or self._to_gpu or len(self._waiting) < len(blocks):
            return []
        leases, place, start, page_bytes = host.leases, host.place, host.pages.offset, host.pages.page_bytes
        if not all([where[block] & HOST and place[block] not in host.pages.split for block in blocks]):  # noqa: C419
            return []
        for block in blocks:
            leases[block] += 1
        self._placement.leases += len(blocks)
        return [start + place[block] * page_bytes for block in blocks]

    def end_whole(self, delivered: bool) -> None:
        """If it was not `delivered`, the load can still go the long way."""
        assert self._tiers.host is not None
        for piece in self.pieces:
            self._placement.unlease_reader(self._tiers.host, piece.block)
        if delivered:
            self._taken = len(self.pieces)
            self._waiting.clear()

    @property
    def first_number(self) -> int:
        return self.pieces[0].number

    def begin_reads(self, window_bytes: int, is_direct: Callable[[Piece], bool] | None = None) -> list[Move]:
        """Leases the next blocks in memory, and returns the disk reads that this takes.

        The read of a piece that `is_direct` also fills the caller's tensor, so it needs no room unless it is to stay.
        `end_direct` must follow the end of its move. The caller takes each read off the list as it starts it.
        """
        moves = self._unstarted = []
        disk = self._tiers.disk
        while self._waiting and self._window_bytes < window_bytes:
            piece, direct = self._waiting[0], False
            block, where = piece.block, self._index.where[piece.block] & self._visible
            tier = self._tiers.fastest[where] or next((t for t in self._tiers.host_side if block in t.filling), None)
            if not tier:
                self._admitting = block
                direct = bool(where & DISK and is_direct and not self._to_gpu and is_direct(piece))
                room = (
                    self._admit(piece, self._staying if direct else self._read_targets, window_bytes)
                    if where & DISK
                    else None
                )
                if direct and (room is NoRoom.AT_ALL or (room is NoRoom.YET and self.impatient)):
                    room = disk
                if room is None or (room is NoRoom.AT_ALL and not self._may_pass(piece)):
                    self._waiting.clear()
                if isinstance(room, Tier):
                    moves += [self._placement.begin(block, disk, None if room is disk else room)]
                self._admitting = NO_BLOCK
                if not isinstance(room, Tier):
                    break
                tier = room
            self._placement.lease(tier, block)
            self._window.append(leased := Leased(self._waiting.popleft(), tier))
            self._window_bytes += self._nbytes(piece)
            if direct:
                self._direct[block] = leased
        return moves

    def cancel_unstarted(self) -> None:
        """Must come under the same hold of the lock as `begin_reads`, while no one else can have taken that room."""
        half_begun = [Move(self._admitting, None, t) for t in self._tiers.host_side if self._admitting in t.filling]
        for move in (*self._unstarted, *half_begun):
            self._placement.cancel(move)
        self._unstarted, self._admitting = [], NO_BLOCK

    def end_direct(self, block: int, delivered: bool) -> None:
        if leased := self._direct.pop(block, None):
            leased.delivered = delivered

    def _may_pass(self, piece: Piece) -> bool:
        """Whether transit is worth waiting for. An entry on disk may claim a block of any size."""
        transit = self._tiers.transit
        return bool(self._deliver and transit and self._nbytes(piece) <= transit.capacity)

    def _admit(self, piece: Piece, tiers: tuple[Tier, ...], window_bytes: int) -> Tier | NoRoom:
        room: Tier | NoRoom = NoRoom.AT_ALL
        for tier in tiers:
            if tier.bit not in self._absent:
                self._absent[tier.bit] = sum(self._nbytes(p) for p in self.pieces if not tier.size[p.block])
            room = self._placement.reserve(tier, piece.block, ahead=min(self._absent[tier.bit], window_bytes))
            if room is tier:
                self._absent[tier.bit] -= self._nbytes(piece)
            if room is tier or (room is NoRoom.YET and not self.impatient):
                break
        return room

    def begin_lifts(self, window_bytes: int) -> list[Move]:
        """Sees which blocks have arrived, and returns the copies to the GPU that can start."""
        moves = []
        for position, leased in enumerate(self._window):
            block = leased.piece.block
            if leased.ready or block in self._direct or (leased.tier.pages and block in leased.tier.filling):
                continue
            if not (self._index.where[block] & leased.tier.bit and (leased.tier.pages or leased.delivered)):
                self._stop_at(position)
                break
            gpu = self._tiers.gpu
            if not (self._to_gpu and gpu and gpu.open) or leased.tier is gpu:
                leased.ready = True
                continue
            if not (self._index.where[block] & GPU or block in gpu.filling):
                room = self._admit(leased.piece, (gpu,), window_bytes)
                if room is NoRoom.YET and not self.impatient and not self._blocks_spills():
                    break
                if room is not gpu:
                    leased.ready = True
                    continue
                moves.append(self._placement.begin(block, leased.tier, gpu))
            self._placement.lease(gpu, block)
            self._placement.unlease(leased.tier, block)
            leased.tier, leased.ready = gpu, block not in gpu.filling
        return moves

    def _blocks_spills(self) -> bool:
        """Whether the blocks leaving the GPU may be waiting for the very transit pages that this load fills."""
        transit = self._tiers.transit
        return bool(transit and self._tiers.gpu and self._placement.backlog.to_host.first()) and any(
            leased.tier is transit for leased in self._window
        )

    def _stop_at(self, position: int) -> None:
        self._waiting.clear()
        while len(self._window) > position:
            self.give_back([self._window.pop()])

    def take(self, max_bytes: int) -> list[Leased]:
        """The next blocks that are ready. They stay leased until `give_back`."""
        batch, window, index = [], self._window, self._index
        while window and (first := window[0]).ready and max_bytes > 0:
            if not index.where[first.piece.block] & first.tier.bit:
                self._stop_at(0)
                break
            batch.append(window.popleft())
            max_bytes -= index.kind[first.piece.block].nbytes
        self._taken += len(batch)
        return batch

    def give_back(self, batch: Iterable[Leased | Placed]) -> None:
        for leased in batch:
            self._window_bytes -= self._nbytes(leased.piece)
            self._placement.unlease_reader(leased.tier, leased.piece.block)

    def close(self, touch: bool = True) -> None:
        """Moves in flight keep their own leases, and end by themselves."""
        self._stop_at(0)
        if touch:
            self._placement.touch(piece.block for piece in self._held)
        where, holds = self._index.where, self._index.holds
        for piece in self._held:
            if touch and where[piece.block]:
                holds[piece.block] -= 1  # The touch has queued its copies, so there is nothing to settle.
            else:
                self._placement.release(piece.block)
