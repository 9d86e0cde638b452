"""One pull: a `put` whose blocks come from the shared tier."""

from collections.abc import Iterator

from tierkv.directory.matching import Piece
from tierkv.directory.storing import Storing
from tierkv.directory.tier import Move
from tierkv.keys import Prefix
from tierkv.native.jit import Bytes
from tierkv.store.shared import Deadline
from tierkv.store.traffic import Traffic

_NAP = 0.05


def nap(traffic: Traffic, deadline: Deadline) -> bool:
    """`Traffic.wait` for a thread of our own, which must not call CUDA."""
    if traffic.writer:
        traffic.writer.wake_if_needed()
    traffic.shared.lock.wait(min(deadline.left, _NAP))
    return bool(deadline.left)


class Pull:
    """Takes room only for blocks that have come, so a slow server ties up none. Called without the lock."""

    def __init__(self, traffic: Traffic, prefix: Prefix, storing: Storing, deadline: Deadline, behind: bool) -> None:
        self._traffic, self._shared, self._prefix, self._storing = traffic, traffic.shared, prefix, storing
        self._deadline, self._behind = deadline, behind
        self.keys: set[bytes] = set()

    def run(self, waves: Iterator[dict[bytes, Bytes]]) -> None:
        self._store(waves)
        directory = self._shared.directory
        with self._shared.lock:
            # Another request may be pulling the same prefix, and have begun on blocks that this one then passed over.
            while directory.arriving(self._prefix) and self._wait():
                pass

    def _store(self, waves: Iterator[dict[bytes, Bytes]]) -> None:
        index = self._shared.directory.index
        blocks: dict[bytes, Bytes] = {}
        while blocks := blocks or next(filter(None, waves), {}):
            with self._shared.lock:
                while not (batch := self._begin(sum(b.size for b in blocks.values()))) and not self._storing.done:
                    if not self._wait():
                        return
            if not batch or not self._fill(batch, blocks, waves):
                return
            with self._shared.lock:
                blocks = {key: block for key, block in blocks.items() if not index.stored(key)}

    def _wait(self) -> bool:
        return nap(self._traffic, self._deadline) if self._behind else self._traffic.wait(self._deadline)

    def _begin(self, max_bytes: int) -> list[tuple[Piece, Move]]:
        """Takes room on the host's side only. A load lifts the blocks from there, as it does the disk's."""
        if not ((gpu := self._shared.directory.tiers.gpu) and gpu.open):
            return self._storing.begin(max_bytes)
        gpu.open = False
        try:
            return self._storing.begin(max_bytes)
        finally:
            gpu.open = True

    def _fill(
        self, batch: list[tuple[Piece, Move]], blocks: dict[bytes, Bytes], waves: Iterator[dict[bytes, Bytes]]
    ) -> bool:
        """Copies blocks in up to the first that did not come, and ends every move."""
        shared, moves, filled = self._shared, [move for _, move in batch], 0
        try:
            with shared.lock:
                places = [shared.directory.placement.spans(m.target, m.block) for m in moves if m.target]
            for (piece, _), spans in zip(batch, places, strict=True):
                key = self._prefix.chains[piece.chain].keys[piece.number]
                # The batch runs past this wave if someone has stored a part of it meanwhile.
                while key not in blocks and (wave := next(waves, None)) is not None:
                    blocks |= wave
                if key not in blocks:
                    break
                with shared.arena.writing(spans) as out:
                    out[:] = blocks.pop(key)
                self.keys.add(key)
                filled += 1
        finally:
            with shared.lock:
                self._traffic.end_moves(moves[:filled], True)
                self._traffic.end_moves(moves[filled:], False)
                if self._traffic.writer:
                    self._traffic.writer.wake_if_needed()
                shared.lock.notify_all()
        return filled == len(batch)
