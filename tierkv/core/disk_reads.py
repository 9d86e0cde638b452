"""The way from the disk: hands batches of reads to the workers, ends their moves, and gives up on a stalled disk."""

import contextlib
import errno
import itertools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from tierkv.core.disk_drives import Drive, Drives
from tierkv.directory.tier import Move
from tierkv.disk.batch import DELIVERED, FAILED, PENDING, Batch, Gate
from tierkv.disk.database import CORRUPTION
from tierkv.disk.lmdb_pages import HEADER
from tierkv.disk.record import HEADER_BYTES, unpack_record
from tierkv.disk.shard import Located
from tierkv.disk.shelf import Shelf, file_of
from tierkv.disk.structure import require_sound
from tierkv.disk.targets import Target, pages_target
from tierkv.disk.workers import Bench, Slots, Workers
from tierkv.sizes import MIB
from tierkv.spans import Spans

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
LEAST_PATIENCE = 1.0
_READS_A_THREAD, _MOST_READS = 4, 16
_BATCH_BYTES, _BATCH_ROWS = 128 * MIB, 256
_SLOW_SECONDS = 0.05  # A batch that takes longer has its rows ended as they come.
_CALLED_OFF = -1


class Delivery(NamedTuple):
    """The places of some blocks in a caller's tensors. `ended` hears of each, and whether it got there."""

    targets: Mapping[int, Target]
    gate: Gate
    ended: Callable[[int, bool], None]


class _Row(NamedTuple):
    move: Move
    key: bytes
    nbytes: int
    address: int
    spans: Spans


class _Job:
    """A batch of records that lie in one file."""

    def __init__(self, rows: list[_Row], batch: Batch, delivery: Delivery, drive: Drive, shelf: Shelf) -> None:
        self.rows, self.batch, self.delivery, self.drive, self.shelf = rows, batch, delivery, drive, shelf
        self.open, self.asked_at = list(range(len(rows))), time.monotonic()
        self.locating = threading.Lock()
        self.where: Located | None = None


def _batches(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    for _, same_file in itertools.groupby(rows, lambda row: file_of(row.address)):
        batch, nbytes = list[_Row](), 0
        for row in same_file:
            if nbytes >= _BATCH_BYTES or len(batch) >= _BATCH_ROWS:
                yield batch
                batch, nbytes = [], 0
            batch.append(row)
            nbytes += row.nbytes
        yield batch


class Readers:
    """One drive's threads. They are not the encoders', so that a reload never queues behind writes."""

    def __init__(self, core: "Core", codec_threads: int) -> None:
        self._core = core
        # While some threads decode, the others keep the device busy with the blocks that come next.
        self.count = max(codec_threads, min(_READS_A_THREAD * codec_threads, _MOST_READS))
        self.workers, self.slots = Workers("read", self.count), Slots(self.count)
        self.jobs: dict[_Job, None] = {}  # Oldest first.
        self.busy_since: dict[Bench, float] = {}
        self.last_end = 0.0

    def are_stuck(self) -> bool:
        began = list(self.busy_since.values())
        patience = max(self._core.timeout, LEAST_PATIENCE)
        return len(began) == self.count and time.monotonic() - max(self.last_end, *began) > patience


class DiskReader:
    def __init__(self, core: "Core", drives: Drives, threads: int) -> None:
        self._core, self._drives, self._placement = core, drives, core.directory.placement
        # The twin in Python needs a few blocks of memory to decode, so only a thread for each core has that at once.
        self._decoders: queue.LifoQueue[Bench] = queue.LifoQueue()
        for _ in range(threads):
            self._decoders.put(Bench())

    def start(self, moves: list[Move], delivery: Delivery) -> None:
        """Takes each move off the list once it is sure to be ended. Called with the lock held."""
        arena, page_bytes = self._core.arena.tensor.data_ptr(), self._placement.tiers.page_bytes
        for rows in _batches([self._row(move) for move in moves]):
            pages = (pages_target(arena, row.spans, page_bytes) for row in rows)
            table = [(row.key, row.nbytes, next(pages), delivery.targets.get(row.move.block)) for row in rows]
            drive, shelf = self._drives.drive_of(rows[0].address), self._drives.shelf_of(rows[0].address)
            job, count, queued = _Job(rows, Batch(table, delivery.gate), delivery, drive, shelf), len(rows), False
            try:
                del moves[:count]
                drive.readers.jobs[job] = None
                for _ in range(0 if drive.readers.are_stuck() else min(drive.readers.count, count)):
                    drive.readers.workers.submit(partial(self._work, job))
                    queued = True
            finally:
                if not queued:
                    self._call_off(job)

    def _row(self, move: Move) -> _Row:
        (block, disk, target), index, backlog = move, self._placement.index, self._placement.backlog
        assert disk is not None
        if block in backlog.copies:
            first, second = map(self._drives.drive_of, (disk.place[block], backlog.copies[block]))
            if second.is_healthy and (not first.is_healthy or first.readers.are_stuck()):
                backlog.swap_copy(block)
        spans = self._placement.spans(target, block) if target else []
        return _Row(move, index.key[block], index.kind[block].nbytes, disk.place[block], spans)

    def _work(self, job: _Job, bench: Bench) -> None:
        job.drive.readers.busy_since[bench] = time.monotonic()
        try:
            self._read(job, bench)
        except BaseException as error:
            if rows := job.batch.take_rest():
                _log.warning("%d blocks cannot be read: %s", len(rows), error)
                is_lost = isinstance(error, CORRUPTION) or getattr(error, "errno", None) == errno.EIO
                job.batch.status[rows.start :] = FAILED if is_lost else _CALLED_OFF
        finally:
            del job.drive.readers.busy_since[bench]
        if job.open and job.batch.status.all():
            with self._core.lock:
                self._end_rows(job)
                self._core.step()

    def _read(self, job: _Job, bench: Bench) -> None:
        seals = job.shelf.seals
        with job.locating:
            job.where = where = job.where or job.shelf.locate([row.address for row in job.rows])
        largest = max(row.nbytes for row in job.rows) + HEADER_BYTES + seals.record_extra
        scratch = job.drive.readers.slots(bench.number, where.room_for(min(largest, where.largest)))
        for number, length in job.batch.read(where, scratch, compiled_decoding=not seals.keyring):
            (_, key, nbytes, _, spans), decoder = job.rows[number], self._decoders.get()
            try:
                record = seals.open_record(key, scratch[HEADER:][: require_sound(length, "a piece")])
                room = self._core.arena.writing(spans) if spans else contextlib.nullcontext(decoder.scratch(nbytes))
                with room as block:
                    unpack_record(decoder.codec, key, record, block)
                job.batch.deliver(number, block)
            except BaseException as error:
                job.batch.status[number] = FAILED
                _log.warning("The record of block %s is dropped: %s", key.hex(), error)
            finally:
                self._decoders.put(decoder)

    def _end_rows(self, job: _Job) -> None:
        placement, status, before, readers = self._placement, job.batch.status.tolist(), job.open, job.drive.readers
        job.open = [number for number in before if status[number] == PENDING]
        for number in before:
            if (outcome := status[number]) != PENDING:
                move, address = job.rows[number].move, job.rows[number].address
                if outcome == FAILED and move.source and move.source.place[move.block] != address:
                    outcome = _CALLED_OFF  # Its second record has taken over meanwhile.
                {FAILED: placement.fail, _CALLED_OFF: placement.cancel}.get(outcome, placement.finish)(move)
                self._core.counters.damaged_blocks += outcome == FAILED
                job.drive.errors += outcome == FAILED
                readers.last_end = readers.last_end if outcome == _CALLED_OFF else time.monotonic()
                job.delivery.ended(move.block, outcome == DELIVERED)
        if not job.open:
            readers.jobs.pop(job, None)
        if len(job.open) < len(before):
            self._core.lock.notify_all()

    def _call_off(self, job: _Job) -> None:
        job.batch.status[job.batch.take_rest().start :] = _CALLED_OFF
        self._end_rows(job)

    def check_stall(self, readers: Readers) -> None:
        """Calls off the reads that wait behind stuck threads, or they would come to hold all the host tier's room."""
        for job in list(itertools.islice(readers.jobs, 2 * readers.count)):  # No thread has reached the rest.
            if time.monotonic() - job.asked_at > _SLOW_SECONDS:
                self._end_rows(job)
        for job in list(readers.jobs) if readers.jobs and readers.are_stuck() else ():
            self._call_off(job)
