"""The way to the disk: workers encode a batch of blocks, and one thread changes the files."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, NamedTuple

from tierkv.core import heap
from tierkv.core.pins import SavedPins
from tierkv.directory.tier import Move
from tierkv.disk.codec import Geometry
from tierkv.disk.database import PAGE_BYTES
from tierkv.disk.record import HEADER_BYTES, PACKING_BYTES, Entry, pack_record
from tierkv.disk.sealing import Seals
from tierkv.disk.shard import footprint
from tierkv.disk.shelf import NoSpaceError, Shelf
from tierkv.disk.workers import Bench, Scratch, Workers
from tierkv.native.jit import Bytes
from tierkv.sizes import MIB
from tierkv.spans import Spans

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
_BATCH_BYTES = 16 * MIB
_TICK = 1.0  # Seconds between saves of recency, and between tries at a failing disk.
_SPACE_TRIES = 8


_Block = tuple[bytes, Spans, Geometry]


class Batch(NamedTuple):
    moves: list[Move]
    jobs: list[Future[list[Bytes]]]

    def records(self) -> list[Bytes]:
        return [record for job in self.jobs for record in job.result()]

    def wait(self) -> None:
        """The blocks' pages must stay leased until this has returned."""
        wait(self.jobs)


class Encoder:
    """Two batches may be alive at once: the records of a third take the memory of the first."""

    def __init__(self, core: "Core", seals: Seals, shapes: Mapping[int, Geometry], codec: str, threads: int) -> None:
        self._core, self._seals, self._shapes, self._codec, self._threads = core, seals, shapes, codec, threads
        self._scratches = cycle([[Scratch() for _ in range(threads)] for _ in range(2)])
        self.workers = Workers("encode", threads)

    def start(self, moves: list[Move]) -> Batch:
        """Called with the lock held. A job for each thread, as handing small blocks over would be most of the work."""
        if not moves:
            return Batch([], [])
        index, spans = self._core.directory.index, self._core.directory.placement.spans
        blocks = [
            (index.key[b], spans(source, b), self._shape(index.kind[b].nbytes)) for b, source, _ in moves if source
        ]
        count = -(-len(blocks) // self._threads)
        shares = [blocks[i : i + count] for i in range(0, len(blocks), count)]
        pairs = zip(shares, next(self._scratches), strict=False)
        return Batch(moves, [self.workers.submit(partial(self._pack, share, scratch)) for share, scratch in pairs])

    def _shape(self, nbytes: int) -> Geometry:
        """Any geometry is lossless. A block of an unknown layout is taken for what most are, 16-bit floats."""
        item_bytes = 2 - nbytes % 2
        return self._shapes.get(nbytes) or Geometry(1, 1, nbytes // item_bytes, item_bytes)

    def _pack(self, blocks: list[_Block], scratch: Scratch, bench: Bench) -> list[Bytes]:
        memory = scratch(sum(shape.nbytes + HEADER_BYTES for *_, shape in blocks) + PACKING_BYTES)
        bench.codec.choice, records = self._codec, []
        for key, spans, shape in blocks:
            record = pack_record(bench.codec, key, self._core.arena.read(spans), shape, memory)
            records.append(self._seals.seal_record(key, record))
            memory = memory[record.size :]
        return records


def _attempt(step: Callable[[], None]) -> BaseException | None:
    try:
        step()
    except BaseException as error:  # A full or failing disk, most likely. Whatever it is, the thread lives on.
        return error.with_traceback(None)
    return None


class WriteBehind:
    """It works in rounds: remove what was evicted or deleted, add a batch, save pins and recency.

    The next batch is encoded meanwhile. A caller that needs something on disk takes a `ticket` and waits until
    `served` reaches it.
    """

    def __init__(self, core: "Core", shelf: Shelf, pins: SavedPins) -> None:
        self._core, self._directory, self._backlog = core, core.directory, core.directory.backlog
        self._shelf, self._pins = shelf, pins
        self._ahead = Batch([], [])
        self._trimmed_rows = heap.MANY_ROWS
        self._batch_bytes = min(_BATCH_BYTES, shelf.budget.shard_fill // 32)
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tierkv-write", daemon=True)
        self._busy_since: float | None = None
        self._next_tick = self._retry_at = 0.0
        self._stopping = self._sync = self._was_short = False
        self._tickets = self.served = 0
        self.error: BaseException | None = None  # Why the last round failed, if it did.
        self.promise_error: BaseException | None = None  # The same, if it left a deletion, a pin or a sync undone.

    def start(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._thread.start()

    def ticket(self, sync: bool = False) -> int:
        """Asks for a round that starts from now, even on a failing disk. Called with the lock held."""
        self._tickets += 1
        self._sync |= sync
        self._retry_at = 0
        self._wake.set()
        return self._tickets

    def wake_if_needed(self) -> None:
        if self._directory.tiers.disk_open and self._has_work():
            self._wake.set()

    def _has_work(self) -> bool:
        return bool(self._backlog.to_disk.first() or self._backlog.trash or self._directory.pins.changed)

    def check_stall(self) -> None:
        """A disk that has not answered for the timeout is closed until it does, so that no one else waits for it."""
        since = self._busy_since
        if since and self._directory.tiers.disk_open and time.monotonic() - since > max(self._core.timeout, _TICK):
            _log.warning("The disk has stalled. Blocks that leave memory are dropped until it answers.")
            self._directory.spilling.set_disk_open(False)

    def stop(self, timeout: float) -> bool:
        self._stopping = True
        self._wake.set()
        self._thread.join(timeout)
        return not self._thread.is_alive() and self._encoder.workers.close(timeout)

    def _run(self) -> None:
        while not self._stopping:
            self._wake.wait(_TICK)
            self._wake.clear()
            while not self._stopping and time.monotonic() >= self._retry_at and self._round():
                pass

    def _round(self) -> bool:
        """Says whether there is more to do."""
        with self._core.lock:
            self._busy_since = time.monotonic()
            ticket, sync, self._sync = self._tickets, self._sync, False
            thorough = ticket > self.served or self._busy_since >= self._next_tick
            self._directory.spilling.set_disk_open(True)
            batch = self._ahead if self._ahead.moves else self._begin_batch()
            self._ahead = Batch([], []) if self.error else self._begin_batch()
        # A disk with no room for blocks often has room for the rest, so each step is tried whatever became of the last.
        block_error = _attempt(lambda: self._write(batch.moves, batch.records()))
        if not self._ahead.moves:
            _attempt(self._shelf.drop_pages)
        promise_errors = [_attempt(self.empty_trash), _attempt(self._pins.save)]
        recency_error = _attempt(self._tick) if thorough else None
        promise_errors += [_attempt(self._shelf.sync), _attempt(self._pins.file.sync)] if sync else []
        promise_error = next(filter(None, promise_errors), None)
        error = block_error or promise_error or recency_error
        batch.wait()
        if error:
            self._ahead.wait()
            batch, self._ahead = Batch(batch.moves + self._ahead.moves, []), Batch([], [])
        with self._core.lock:
            self.served, self.promise_error = ticket, promise_error
            self._sync |= sync and promise_error is not None
            self._end_round(batch.moves, error)
            self._core.step()
            self._core.lock.notify_all()
            return error is None and (bool(self._ahead.moves) or self._has_work())

    def _begin_batch(self) -> Batch:
        return self._encoder.start(self._directory.spilling.begin_writes(self._batch_bytes))

    def _end_round(self, unwritten: list[Move], error: BaseException | None) -> None:
        self._busy_since = None
        self.note_losses()
        if error:
            if not self.error:
                _log.warning("The disk takes no writes (%s). The cache serves on, and will try again.", error)
            self._core.counters.disk_errors += 1
            self._retry_at = 0 if self._tickets > self.served else time.monotonic() + _TICK
        self.error = error
        self._directory.spilling.set_disk_open(error is None)
        for move in unwritten:
            self._directory.placement.fail(move)

    def _write(self, pending: list[Move], encoded: list[Bytes]) -> None:
        """Takes each move out of `pending` as it ends it."""
        spilling, index, lock = self._directory.spilling, self._directory.index, self._core.lock
        with lock:
            records, admitted = [], []
            for move, record in zip(pending, encoded, strict=True):
                if spilling.admit_write(move, footprint(record.size, index.kind[move.block], self._shelf.seals)):
                    records.append((self._entry(move.block, record.size), record))
                    admitted.append(move)
            pending[:] = admitted
        addresses = self._add(records)
        with lock:
            moves = list(pending)
            pending.clear()
            for i, move in enumerate(moves):
                if addresses:
                    spilling.finish_write(move, addresses[i])
                else:
                    spilling.refuse_write(move)

    def _entry(self, block: int, record_bytes: int) -> Entry:
        index = self._directory.index
        parent, used_at = index.key[index.parent[block]], index.used_at[block] + self._directory.clock.skew()
        low = bool(index.low[block])
        return Entry(index.key[block], parent, index.kind[block], index.end[block], low, used_at, record_bytes)

    def _add(self, records: list[tuple[Entry, Bytes]]) -> list[int]:
        disk = self._directory.tiers.disk
        assert disk is not None
        for tries in range(1, _SPACE_TRIES + 1):
            self.empty_trash()
            try:
                return self._shelf.add(records) if records else []
            except NoSpaceError:
                more = tries * sum(max(record.size, PAGE_BYTES) for _, record in records)
                with self._core.lock:
                    self.note_losses()
                    low = all(entry.low for entry, _ in records)
                    self._directory.placement.make_room(disk, disk.free + more, low)
        if not self._was_short and not all(entry.low for entry, _ in records):
            self._was_short = True
            _log.warning("The disk tier's free pages are too scattered for some blocks, which are not written.")
        return []

    def empty_trash(self) -> None:
        with self._core.lock:
            trash, self._backlog.trash = self._backlog.trash, []
        try:
            self._shelf.remove(trash)
        finally:
            with self._core.lock:
                self._backlog.trash += trash

    def _tick(self) -> None:
        self._next_tick = time.monotonic() + _TICK
        if (rows := len(self._directory.index.key)) > self._trimmed_rows:
            self._trimmed_rows = rows
            heap.trim()
        self._shelf.check_files()
        self._save_recency()

    def _save_recency(self) -> None:
        index, disk = self._directory.index, self._directory.tiers.disk
        assert disk is not None
        with self._core.lock:
            blocks, self._backlog.used = self._backlog.used, set()
            skew = self._directory.clock.skew()
            uses = [(disk.place[b], bool(index.low[b]), index.used_at[b] + skew) for b in blocks if disk.place[b]]
        try:
            self._shelf.mark_used(uses)
        except BaseException:
            with self._core.lock:
                self._backlog.used.update(block for block in blocks if disk.size[block])
            raise

    def note_losses(self) -> None:
        disk, counters = self._directory.tiers.disk, self._core.counters
        assert disk is not None
        if self._shelf.lost:
            counters.damaged_files += len(self._shelf.lost)
            counters.damaged_blocks += self._directory.spilling.lose_all(disk, self._shelf.is_lost)
            self._shelf.lost.clear()
