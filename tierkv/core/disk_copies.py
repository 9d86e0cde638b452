"""Records that go from file to file: out of those that a folder is giving up, and to a second drive for pins."""

import logging
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from itertools import islice, zip_longest
from typing import TYPE_CHECKING, NamedTuple

import lmdb

from tierkv.core.disk_drives import Drive, Drives
from tierkv.disk.database import CORRUPTION, PAGE_BYTES, unreadable_is_damage
from tierkv.disk.record import Entry
from tierkv.disk.shard import footprint, read_record
from tierkv.disk.shelf import NoSpaceError, Record, Shelf, file_of
from tierkv.disk.workers import Scratch
from tierkv.native.jit import Bytes

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
_LOOKED_AT = 4096
_READ_SECONDS = 0.25  # A writer waits no longer for another drive, or it would seem to have stalled itself.


class _Place(NamedTuple):
    address: int
    size: int


def partners(drives: Drives, home: Drive) -> list[Drive]:
    """Where the second copy of a record may go: on another device if there is one."""
    others = [drive for drive in drives.all if drive is not home and drive.is_healthy]
    return [drive for drive in others if drive.device != home.device] or others


def _read(shelf: Shelf, place: _Place, _: object = None) -> Bytes | None:
    """None for a record that is damaged. Its checksum goes with it, and is looked at when the block is read."""
    try:
        with unreadable_is_damage():
            return read_record(shelf.locate([place.address]), place.size, Scratch()).copy()
    except CORRUPTION:
        return None


def _results(futures: dict[int, Future[Bytes | None]]) -> dict[int, Bytes | None]:
    """Of the reads that end, for as long as they keep coming."""
    left = set(futures.values())
    while left and (ended := wait(left, _READ_SECONDS, FIRST_COMPLETED).done):
        left -= ended
    for future in left:
        future.cancel()
    return {block: future.result() for block, future in futures.items() if not (future in left or future.exception())}


class Copier:
    """For one drive's writer, which calls it without the lock. A block's record is leased while it is copied."""

    def __init__(self, core: "Core", drives: Drives, drive: Drive) -> None:
        self._core, self._drives, self._drive = core, drives, drive
        self._placement, self._backlog = core.directory.placement, core.directory.backlog
        assert core.directory.tiers.disk is not None
        self._disk = core.directory.tiers.disk
        self._leased: dict[int, _Place] = {}
        self._leaving: dict[Shelf, list[int]] = {}  # Blocks in retired files, with the pinned ones last.

    def _lease(self, blocks: Iterable[int], most_bytes: int) -> dict[int, _Place]:
        """The first few, until `let_go`."""
        for block in blocks:
            self._placement.lease(self._disk, block)
            self._leased[block] = _Place(self._disk.place[block], self._disk.size[block])
            if (most_bytes := most_bytes - max(self._disk.size[block], PAGE_BYTES)) <= 0:
                break
        return dict(self._leased)

    def let_go(self) -> None:
        """Called with the lock held, and by others too if the drive stalls. What is written after that is trash."""
        while self._leased:
            block, _ = self._leased.popitem()
            if self._backlog.to_copy.get(block):
                self._backlog.to_copy[block] = False
            self._placement.unlease(self._disk, block)

    def _is_current(self, block: int) -> bool:
        return block in self._leased and self._is_at(block, self._leased[block].address)

    def _is_at(self, block: int, address: int) -> bool:
        return self._disk.place[block] == address and bool(self._placement.index.where[block] & self._disk.bit)

    def _labelled(self, read: dict[int, Bytes | None]) -> dict[int, Record]:
        """Gives up the records that could not be read."""
        records, seals, kind = {}, self._drive.shelves[0].seals, self._placement.index.kind
        with self._core.lock:
            for block in filter(self._is_current, read):
                record = read[block]
                if record is None or footprint(record.size, kind[block], seals) != self._disk.size[block]:
                    self._placement.lose(self._disk, block)
                    self._core.counters.damaged_blocks += 1
                else:
                    records[block] = entry_of(self._core, block, record.size), record
        return records

    def empty_retired(self, shelf: Shelf, batch_bytes: int, to: Drive) -> bool:
        """Moves a batch out of a folder's retired files, and says if it did. No other thread may be writing `to`."""
        shelf.plan()
        if not shelf.space.retired:
            return False
        with self._core.lock:
            disk, queue = self._disk, self._leaving.setdefault(shelf, [])
            if disk.used > self._drives.room + disk.leaving_bytes and self._drives.refit():
                return True  # What is about to be evicted need not be moved.
            if not queue:
                blocks = self._drives.blocks_in(list(shelf.space.retired))
                queue += sorted(blocks, key=lambda b: (disk.pins[b] > 0, -disk.place[b]))
                self._drop_copies(shelf)
            popped = (queue.pop() for _ in range(len(queue)))
            there = (
                b for b in popped if file_of(disk.place[b]) in shelf.space.retired and self._is_at(b, disk.place[b])
            )
            taken = self._lease((block for block in there if not disk.leases[block]), batch_bytes)
        try:
            self._move(shelf, to, self._labelled({block: _read(shelf, place) for block, place in taken.items()}))
        except (OSError, lmdb.Error) as error:
            shelf.space.keep_files(error)
        finally:
            with self._core.lock:
                self.let_go()
        return bool(taken)

    def _drop_copies(self, shelf: Shelf) -> None:
        """Second copies are not moved, but made again."""
        for block in [b for b, address in self._backlog.copies.items() if file_of(address) in shelf.space.retired]:
            self._backlog.drop_copy(block)

    def _move(self, shelf: Shelf, to: Drive, records: dict[int, Record]) -> None:
        try:
            addresses = to.writer.add(list(records.values()), tries=2)
        except NoSpaceError:
            return self._leave_behind(shelf, records)
        with self._core.lock:
            for (block, (entry, record)), address in zip(records.items(), addresses, strict=True):
                # A reader that has begun meanwhile keeps the old record. The block is moved on the next pass.
                if self._is_current(block) and self._disk.leases[block] == 1:
                    self._disk.place[block], address = address, self._disk.place[block]
                    if (copy := self._backlog.copies.get(block)) and self._drives.drive_of(copy) is to:
                        self._backlog.drop_copy(block)
                self._backlog.trash.append((address, footprint(record.size, entry.kind, shelf.seals)))

    def _leave_behind(self, shelf: Shelf, blocks: Iterable[int]) -> None:
        """Blocks that find no room are given up only for the sake of the cap, and never if they are pinned."""
        with self._core.lock:
            blocks = list(filter(self._is_current, blocks))
            if not shelf.space.is_above_cap or any(self._disk.pins[block] for block in blocks):
                raise OSError("its pinned blocks do not fit the new files")
            _log.warning("%d blocks in %s could not be moved to the new files.", len(blocks), shelf.folder.path)
            self._core.counters.damaged_blocks += self._core.directory.spilling.lose_all(self._disk, blocks)

    def _wanted_here(self) -> Iterable[int]:
        disk, drives, to_copy = self._disk, self._drives, self._backlog.to_copy
        sources = [d for d in drives.all if d.can_be_read and self._drive in partners(drives, d)]
        for block in list(islice(to_copy, _LOOKED_AT)) if sources else ():
            is_begun = to_copy.pop(block)  # It goes to the back, so that each gets its turn.
            if is_begun or (disk.pins[block] and self._is_at(block, disk.place[block])):
                is_mine = not is_begun and drives.drive_of(disk.place[block]) in sources
                to_copy[block] = is_begun or is_mine
                yield from [block] * is_mine

    def copy_pinned(self, batch_bytes: int) -> bool:
        """Makes a batch of second copies on this drive. Says whether it did."""
        backlog, drives = self._backlog, self._drives
        with self._core.lock:
            taken, futures = self._lease(self._wanted_here(), batch_bytes), {}
            for block, place in taken.items():
                read = partial(_read, drives.shelf_of(place.address), place)
                futures[block] = drives.drive_of(place.address).readers.workers.submit(read)
        try:
            records = self._labelled(_results(futures))
            try:
                addresses = self._drive.writer.add(list(records.values()))
            except NoSpaceError:
                addresses = []
                _log.warning("%s has no room for a second copy of %d pinned blocks.", self._drive.path, len(records))
            with self._core.lock:
                for block, address in zip_longest(records, addresses):
                    if self._is_current(block):
                        backlog.to_copy.pop(block, None)
                    if address and self._is_current(block):
                        backlog.keep_copy(block, address)
                    elif address:
                        backlog.trash.append((address, taken[block].size))
                backlog.has_new_copies |= bool(records and backlog.to_copy)
        finally:
            with self._core.lock:
                self.let_go()
        return bool(records)


def entry_of(core: "Core", block: int, record_bytes: int) -> Entry:
    index = core.directory.index
    parent, used_at = index.parent_key(block), index.used_at[block] + core.directory.clock.skew()
    low = bool(index.low[block])
    return Entry(index.key[block], parent, index.kind[block], index.end[block], low, used_at, record_bytes)
