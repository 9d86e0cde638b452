"""Reads records into host pages, on worker threads."""

import logging
import time
from concurrent.futures import Future
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from tierkv.directory.tier import Move
from tierkv.disk.record import HEADER_BYTES, unpack_record
from tierkv.disk.shelf import Shelf
from tierkv.disk.workers import Bench, Workers

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
_READS_A_THREAD, _MOST_READS = 3, 16
LEAST_PATIENCE = 1.0


class _Read(NamedTuple):
    move: Move
    asked_at: float
    future: Future[None]


class DiskReader:
    """Its threads are not the encoders', so that a reload never queues behind writes."""

    def __init__(self, core: "Core", shelf: Shelf, threads: int) -> None:
        self._core = core
        self._shelf = shelf
        self._reads: dict[int, _Read] = {}  # By block, oldest first.
        self._last_end = 0.0
        # While some threads decode, the others keep the device busy with the blocks that come next.
        self._threads = max(threads, min(_READS_A_THREAD * threads, _MOST_READS))
        self.workers = Workers("read", self._threads)

    def _is_long_ago(self, when: float) -> bool:
        return time.monotonic() - when > max(self._core.timeout, LEAST_PATIENCE)

    def _all_are_stuck(self) -> bool:
        if len(self._reads) < self._threads or not self._is_long_ago(self._last_end):
            return False
        return self._is_long_ago(next(islice(self._reads.values(), self._threads - 1, None)).asked_at)

    def check_stall(self) -> None:
        """Calls off the reads that wait behind stuck threads, or they would come to hold all the host tier's room."""
        if len(self._reads) > self._threads and self._all_are_stuck():
            for block, read in list(self._reads.items()):
                if read.future.cancel():
                    del self._reads[block]
                    self._core.directory.placement.cancel(read.move)
            self._core.lock.notify_all()

    def start(self, moves: list[Move]) -> None:
        """Called with the lock held."""
        for move in moves:
            self._start(move)

    def _start(self, move: Move) -> None:
        assert move.source is not None
        assert move.target is not None
        core, placement = self._core, self._core.directory.placement
        if self._all_are_stuck():
            placement.cancel(move)
            return
        key, address = placement.index.key[move.block], move.source.place[move.block]
        spans = placement.spans(move.target, move.block)

        def read(bench: Bench) -> None:
            try:
                with core.arena.writing(spans) as out:
                    seals = self._shelf.seals
                    record = self._shelf.read(address, out.size + HEADER_BYTES + seals.record_extra, bench.scratch)
                    unpack_record(bench.codec, key, seals.open_record(key, record), out)
            except BaseException as error:
                _log.warning("The record of block %s is dropped: %s", key.hex(), error)
                self._end(move, ok=False)
            else:
                self._end(move, ok=True)

        self._reads[move.block] = _Read(move, time.monotonic(), self.workers.submit(read))

    def _end(self, move: Move, ok: bool) -> None:
        core, placement = self._core, self._core.directory.placement
        with core.lock:
            self._reads.pop(move.block, None)
            self._last_end = time.monotonic()
            (placement.finish if ok else placement.fail)(move)
            core.counters.damaged_blocks += not ok
            core.lock.notify_all()
            core.step()
