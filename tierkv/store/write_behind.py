"""The one thread that changes the disk."""

import logging
import threading
import time
from collections.abc import Callable

from tierkv.directory.tier import Move
from tierkv.disk.database import PAGE_BYTES
from tierkv.disk.record import Entry
from tierkv.disk.shard import footprint
from tierkv.disk.shelf import NoSpaceError, Shelf
from tierkv.native.jit import Bytes
from tierkv.sizes import MIB
from tierkv.store.encoding import Batch, Encoder
from tierkv.store.heap import Trimmer
from tierkv.store.saved_pins import SavedPins
from tierkv.store.shared import Shared

_log = logging.getLogger("tierkv")
_BATCH_BYTES = 16 * MIB
_TICK = 1.0  # Seconds between saves of recency, and between tries at a failing disk.
_SPACE_TRIES = 8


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

    def __init__(self, shared: Shared, shelf: Shelf, pins: SavedPins) -> None:
        self._shared, self._directory, self._backlog = shared, shared.directory, shared.directory.backlog
        self._shelf, self._pins = shelf, pins
        self._ahead = Batch([], [])
        self._trimmer = Trimmer()
        self._batch_bytes = min(_BATCH_BYTES, shelf.budget.shard_fill // 32)
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tierkv-write", daemon=True)
        self._busy_since: float | None = None
        self._next_tick = self._retry_at = 0.0
        self._stopping = self._sync = self._was_short = False
        self._tickets = self.served = 0
        self.error: BaseException | None = None  # Why the last round failed, if it did.
        self.promise_error: BaseException | None = None  # The same, if it left a deletion, a pin or a sync undone.

    def start(self, encoder: Encoder, after_round: Callable[[], None]) -> None:
        self._encoder = encoder
        self._after_round = after_round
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
        if since and self._directory.tiers.disk_open and time.monotonic() - since > max(self._shared.timeout, _TICK):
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
        with self._shared.lock:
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
        with self._shared.lock:
            self.served, self.promise_error = ticket, promise_error
            self._sync |= sync and promise_error is not None
            self._end_round(batch.moves, error)
            self._after_round()
            self._shared.lock.notify_all()
            return error is None and (bool(self._ahead.moves) or self._has_work())

    def _begin_batch(self) -> Batch:
        return self._encoder.start(self._directory.spilling.begin_writes(self._batch_bytes))

    def _end_round(self, unwritten: list[Move], error: BaseException | None) -> None:
        self._busy_since = None
        self.note_losses()
        if error:
            if not self.error:
                _log.warning("The disk takes no writes (%s). The cache serves on, and will try again.", error)
            self._shared.counters.disk_errors += 1
            self._retry_at = 0 if self._tickets > self.served else time.monotonic() + _TICK
        self.error = error
        self._directory.spilling.set_disk_open(error is None)
        for move in unwritten:
            self._directory.placement.fail(move)

    def _write(self, pending: list[Move], encoded: list[Bytes]) -> None:
        """Takes each move out of `pending` as it ends it."""
        spilling, index, lock = self._directory.spilling, self._directory.index, self._shared.lock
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
                with self._shared.lock:
                    self.note_losses()
                    low = all(entry.low for entry, _ in records)
                    self._directory.placement.make_room(disk, disk.free + more, low)
        if not self._was_short and not all(entry.low for entry, _ in records):
            self._was_short = True
            _log.warning("The disk tier's free pages are too scattered for some blocks, which are not written.")
        return []

    def empty_trash(self) -> None:
        with self._shared.lock:
            trash, self._backlog.trash = self._backlog.trash, []
        try:
            self._shelf.remove(trash)
        finally:
            with self._shared.lock:
                self._backlog.trash += trash

    def _tick(self) -> None:
        self._next_tick = time.monotonic() + _TICK
        with self._shared.lock:
            rows = len(self._directory.index.key)
        self._trimmer.note(rows)
        self._shelf.check_files()
        self._save_recency()

    def _save_recency(self) -> None:
        index, disk = self._directory.index, self._directory.tiers.disk
        assert disk is not None
        with self._shared.lock:
            blocks, self._backlog.used = self._backlog.used, set()
            skew = self._directory.clock.skew()
            uses = [(disk.place[b], bool(index.low[b]), index.used_at[b] + skew) for b in blocks if disk.place[b]]
        try:
            self._shelf.mark_used(uses)
        except BaseException:
            with self._shared.lock:
                self._backlog.used.update(block for block in blocks if disk.size[block])
            raise

    def note_losses(self) -> None:
        disk, counters = self._directory.tiers.disk, self._shared.counters
        assert disk is not None
        if self._shelf.lost:
            counters.damaged_files += len(self._shelf.lost)
            counters.damaged_blocks += self._directory.spilling.lose_all(disk, self._shelf.is_lost)
            self._shelf.lost.clear()
