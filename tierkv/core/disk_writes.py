"""The way to the disk: a thread for each drive, which alone changes its files."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING

from tierkv.core import heap
from tierkv.core.disk_copies import Copier, entry_of
from tierkv.core.disk_drives import Drive, Drives
from tierkv.core.disk_encoding import Batch, Encoder
from tierkv.core.disk_pins import SavedPins
from tierkv.disk.database import PAGE_BYTES
from tierkv.disk.shard import footprint
from tierkv.disk.shelf import NoSpaceError, Record, file_of
from tierkv.sizes import MIB

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
# Each batch pays for two synced commits, and two batches are in memory. This is a little over a multiple of 8 MiB, as
# blocks are often a power of two.
_BATCH_BYTES = 25 * MIB
_TICK = 1.0  # Seconds between saves of recency, and between tries at a failing disk.
_QUIET_SECONDS = 30  # A drive that fails again within this time is still the same outage, and is not logged again.
_SPACE_TRIES = 9
_FILES_A_TICK = 8  # Whose recency is saved, or whose trash is emptied while blocks keep coming.


def _attempt(step: Callable[[], None]) -> BaseException | None:
    try:
        step()
    except BaseException as error:  # A full or failing disk, most likely. Whatever it is, the thread lives on.
        return error.with_traceback(None)
    return None


def _all_low(records: list[Record]) -> bool:
    """Then no NORMAL record makes way for them."""
    return all(entry.low for entry, _ in records)


class WriteBehind:
    """One drive's writer. It works in rounds: remove what was evicted or deleted, add a batch, save pins and recency.

    The next batch is encoded meanwhile. A caller that needs something on disk takes a `ticket` and waits until
    `served` reaches it.
    """

    def __init__(self, core: "Core", drives: Drives, drive: Drive, pins: SavedPins, encoder: Encoder) -> None:
        self._core, self._directory, self._backlog = core, core.directory, core.directory.backlog
        self._drives, self._drive, self._pins, self._encoder = drives, drive, pins, encoder
        self.copier = Copier(core, drives, drive)
        self._batch, self._ahead = Batch([], []), Batch([], [])
        self._trimmed_rows = heap.MANY_ROWS
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tierkv-write", daemon=True)
        self._busy_since: float | None = None
        self._next_tick = self._retry_at = self._quiet_until = 0.0
        self._stopping = self._thorough = self._was_short = False
        self._tickets = self.served = 0
        self.unwritten = 0  # Blocks that it had to give up although the cap had room for them.
        self.left_out = 0  # NORMAL blocks that the tier had no room for.
        self.promise_error: BaseException | None = None  # Why the last round left a deletion or a pin undone.

    def start(self) -> None:
        self._thread.start()

    @property
    def batch_bytes(self) -> int:
        share = min(shelf.space.budget.shard_fill for shelf in self._drive.shelves) // 8
        # Several drives end a burst more evenly with smaller batches.
        return min(_BATCH_BYTES // (3 if len(self._drives.all) > 1 else 1), share, self._drive.room // 24)

    @property
    def is_idle(self) -> bool:
        return self._busy_since is None

    def ticket(self, thorough: bool = False) -> int:
        """Asks for a round that starts from now, even on a failing disk. Called with the lock held."""
        self._tickets += 1
        self._thorough |= thorough
        self._retry_at = 0
        self._wake.set()
        return self._tickets

    def wake(self) -> None:
        if not self._wake.is_set():
            self._wake.set()

    def check_stall(self) -> None:
        """A drive that has not answered for the timeout is closed until it does, so that no one else waits for it.

        One of several has half as long, so that the others can still do its work in time.
        """
        since, drive, drives = self._busy_since, self._drive, self._drives
        patience = max(self._core.timeout, _TICK) / min(2, len(drives.all))
        if since and not drive.is_stalled and drive.silent_for(since) > patience:
            _log.warning(
                "The disk under %s has stalled. Blocks that no drive takes are dropped as they leave memory.",
                drive.path,
            )
            drive.is_stalled = True
            drives.note_health()
        if drive.is_stalled and any(other.is_healthy for other in drives.all):
            self.copier.let_go()
            for batch in (self._batch, self._ahead):
                if all(job.done() for job in batch.jobs):
                    self._give_back(batch)

    def _give_back(self, batch: Batch) -> None:
        while batch.moves:
            self._directory.placement.fail(batch.moves.pop())

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def join(self, timeout: float) -> bool:
        if self._thread.is_alive():
            self._thread.join(timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        while not self._stopping:
            if not self._wake.wait(_TICK):
                self._drive.kept.close()
            self._wake.clear()
            while not self._stopping and time.monotonic() >= self._retry_at and self._round():
                pass
        _attempt(self.save_roster)

    def _round(self) -> bool:
        """Says whether there is more to do."""
        drive, more = self._drive, list[bool]()
        with self._core.lock:
            self._busy_since = time.monotonic()
            ticket, thorough, self._thorough, marks = self._tickets, self._thorough, False, drive.marks
            marks = 0 if self._directory.placement.lingering else marks
            checks = ticket > self.served or self._busy_since >= self._next_tick
            self._directory.spilling.set_disk_open(True)
            more.append(self._drives.refit())
            self._batch, self._ahead = self._ahead if self._ahead.moves else self._begin_batch(), Batch([], [])
            if self._batch.moves and not drive.error:
                self._ahead = self._begin_batch()
            self._drives.wake_if_needed()
            # While more blocks are coming, they are to take the places of the records in the trash.
            is_busy = self._ahead.moves and ticket == self.served and not (marks or self.promise_error)
            files = (_FILES_A_TICK if checks else 0) if is_busy else None
        error = promise_error = _attempt(self._claim)
        if not error:
            # A disk with no room for blocks often has room for the rest, so each step is tried whatever the last did.
            errors = [_attempt(partial(self._write, self._batch) if self._batch.moves else self._probe)]
            errors.append(_attempt(lambda: more.append(self.copy_records())))
            steps: list[Callable[[], None]] = [
                partial(self.empty_trash, files),
                partial(self._pins.save, drive, checks),
                self.save_roster,
            ]
            promise_error = next(filter(None, [_attempt(step) for step in steps]), None)
            errors += [promise_error, _attempt(partial(self._tick, thorough)) if checks else None]
            error = next(filter(None, errors), None)
        self._batch.wait()
        if error:
            self._ahead.wait()
        with self._core.lock:
            self.served, self.promise_error = ticket, promise_error
            if marks and marks == drive.marks and not promise_error:
                drive.marks = 0
                self._drives.roster.clear(shelf.folder for shelf in drive.shelves)
            self._end_round(error)
            self._wake.clear()
            self._core.step()
            self._core.lock.notify_all()
            is_asked = self._tickets > self.served or self._wake.is_set()
            return is_asked or (error is None and (bool(self._ahead.moves) or any(more)))

    def _begin_batch(self) -> Batch:
        if not self._drives.has_turn(self._drive):
            return Batch([], [])
        if moves := self._directory.spilling.begin_writes(self.batch_bytes):
            self._drives.took_turn(self._drive)
        return self._encoder.start(moves)

    def _end_round(self, error: BaseException | None) -> None:
        drive, self._busy_since = self._drive, None
        self.note_losses()
        if error:
            if time.monotonic() > self._quiet_until:
                _log.warning(
                    "The disk under %s takes no writes (%s). It will be tried again. Blocks that no drive takes are "
                    "dropped as they leave memory.",
                    drive.path,
                    error,
                )
            self._core.counters.disk_errors += 1
            drive.errors += 1
            self._quiet_until = time.monotonic() + _QUIET_SECONDS
            self._retry_at = 0 if self._tickets > self.served else time.monotonic() + _TICK
        drive.error, drive.is_stalled = error, False
        self._drives.note_health()
        self._drives.refit()
        for batch in (self._batch, self._ahead) if error else (self._batch,):
            self._give_back(batch)

    def _claim(self) -> None:
        for shelf in self._drive.shelves:
            shelf.folder.claim()
            if shelf.folder.was_remade:
                shelf.check_files()
                with self._core.lock:
                    shelf.folder.was_remade, self._next_tick = False, 0
                    self._drives.roster.renew(shelf.folder)

    def _probe(self) -> None:
        """A failing drive that has no blocks to write must show in another way that it has recovered."""
        for shelf in self._drive.shelves if self._drive.error and len(self._drives.all) > 1 else ():
            shelf.folder.probe()

    def save_roster(self) -> None:
        for shelf in self._drive.shelves:
            with self._core.lock:
                entry = self._drives.roster.entry(shelf.folder)
            if entry != shelf.folder.roster:
                shelf.folder.claim()
                shelf.folder.record_roster(entry, shelf.space.cap)

    def _write(self, batch: Batch) -> None:
        """Takes each move out of the batch as it ends it. `check_stall` may take them all meanwhile."""
        spilling, index, lock = self._directory.spilling, self._directory.index, self._core.lock
        start = time.monotonic()
        encoded, pending, seals = batch.records(), batch.moves, self._drive.shelves[0].seals
        with lock:
            records, admitted, sizes = [], [], []
            for move, record in zip(pending, encoded, strict=False):
                if spilling.admit_write(move, size := footprint(record.size, index.kind[move.block], seals)):
                    records.append((entry_of(self._core, move.block, record.size), record))
                    admitted.append(move)
                    sizes.append(size)
                elif index.key[move.block] and not (index.low[move.block] or self._backlog.wants(move.block)):
                    self.left_out += 1
            pending[:] = admitted
        try:
            addresses = self.add(records)
        except NoSpaceError:
            addresses = []
        were_low = _all_low(records)
        if addresses:
            self._core.activity.note_store("disk", start)
        with lock:
            if not pending:
                self._backlog.trash += zip(addresses, sizes, strict=False)
            for move, address in zip_longest(pending[:], addresses if pending else ()):
                del pending[0]
                if address:
                    spilling.finish_write(move, address)
                    continue
                is_normal = not index.low[move.block] and bool(index.key[move.block])
                if is_normal and were_low:
                    self._directory.placement.fail(move)  # It is queued again.
                else:
                    self.unwritten += is_normal
                    spilling.refuse_write(move)
            if self.unwritten and not self._was_short:
                self._was_short = True
                _log.warning("The disk tier's free pages are too scattered for some blocks, which are not written.")

    def add(self, records: list[Record], tries: int = _SPACE_TRIES) -> list[int]:
        """Writes to the folder with most room, and evicts more if it must. Raises NoSpaceError if that is no help."""
        disk, nbytes = self._directory.tiers.disk, sum(max(record.size, PAGE_BYTES) for _, record in records)
        assert disk is not None
        for tried in range(tries if records else 0):
            if tried > 1:
                with self._core.lock:
                    self.note_losses()
                    low, more = _all_low(records), (tried - 1) * nbytes * len(self._drives.all)
                    self._directory.placement.make_room(disk, disk.free + more, low)
            self.empty_trash() if tried else self._collect_trash()
            shelves = sorted(self._drive.shelves, key=lambda shelf: shelf.used - shelf.space.room)
            for shelf in shelves if tried else shelves[:1]:
                with contextlib.suppress(NoSpaceError):
                    addresses = shelf.add(records, self._drive.helpers)
                    self._drive.written_bytes += sum(record.size for _, record in records)
                    return addresses
        if records:
            raise NoSpaceError
        return []

    def copy_records(self) -> bool:
        """Says whether there may be more."""
        moved = any(self.copier.empty_retired(shelf, self.batch_bytes, self._drive) for shelf in self._drive.shelves)
        return (bool(self._backlog.to_copy) and self.copier.copy_pinned(self.batch_bytes)) or moved

    def _collect_trash(self) -> None:
        with self._core.lock:
            self._drives.hand_out()
            trash, self._drive.trash, self._drive.trash_bytes = self._drive.trash, [], 0
            shares = {shelf: list[tuple[int, int]]() for shelf in self._drive.shelves}
            for record in trash:
                shares[self._drives.shelf_of(record[0])].append(record)
        try:
            for shelf, share in shares.items():
                shelf.throw_away(share)
        except BaseException:  # A record that is forgotten would come back at the next opening.
            with self._core.lock:
                self._backlog.trash += trash
            raise

    def empty_trash(self, most_files: int | None = None) -> None:
        self._collect_trash()
        for shelf in self._drive.shelves:
            shelf.empty_trash(most_files)

    def _tick(self, thorough: bool) -> None:
        is_due = time.monotonic() >= self._next_tick
        if is_due:
            self._next_tick = time.monotonic() + _TICK
        if (rows := len(self._directory.index.key)) > self._trimmed_rows:
            self._trimmed_rows = rows
            heap.trim()
        for shelf in self._drive.shelves:
            shelf.check_files()
        if is_due or thorough:
            with self._core.lock:
                self._drives.hand_out_uses()
                uses, self._drive.uses = self._drive.uses, {}
            for address, use in uses.items():
                self._drives.shelf_of(address).uses[file_of(address)][address] = use
            for shelf in self._drive.shelves:
                shelf.save_uses(None if thorough else _FILES_A_TICK)

    def note_losses(self) -> None:
        disk, counters, backlog = self._directory.tiers.disk, self._core.counters, self._backlog
        assert disk is not None
        for shelf in self._drive.shelves:
            if shelf.lost:
                for block in [block for block, address in backlog.copies.items() if file_of(address) in shelf.lost]:
                    backlog.drop_copy(block)
                counters.damaged_files += len(shelf.lost)
                counters.damaged_blocks += self._directory.spilling.lose_all(disk, self._drives.blocks_in(shelf.lost))
                self._drive.errors += len(shelf.lost)
                shelf.lost.clear()
