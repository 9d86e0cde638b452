"""The records of a folder, over its several files. An address names a file and a serial in it."""

import contextlib
import logging
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import lmdb
import numpy as np

from tierkv.disk import database
from tierkv.disk.budget import Budget
from tierkv.disk.folder import Folder
from tierkv.disk.listing import Listing
from tierkv.disk.pieces import DIRECT_BYTES
from tierkv.disk.record import DamageError, Entry
from tierkv.disk.sealing import Seals
from tierkv.disk.shard import Located, Shard, footprint, footprints
from tierkv.disk.workers import Scratch, Workers
from tierkv.native.jit import Bytes, Numbers

_log = logging.getLogger("tierkv")
_SERIAL_BITS = 44
_SERIAL_MASK = 2**_SERIAL_BITS - 1
_BATCH = 512

_Item = TypeVar("_Item")


def file_of(address: int) -> int:
    return address >> _SERIAL_BITS


class NoSpaceError(Exception):
    """The file is within its share, but its free pages are too few or too scattered. Removing more records cures it."""


class Shelf:
    """Any thread may `locate`. All else is for one thread, which collects `lost` after each change."""

    def __init__(self, folder: Folder, budget: Budget, seals: Seals) -> None:
        self.seals = seals
        self._folder = folder
        self.budget = budget
        self._shards: dict[int, Shard] = {}
        self._retired: set[int] = set()  # Files that the present cap has no place for.
        self._unsynced: set[int] = set()
        self._current = self._last_number = 0
        self._dropper: Workers | None = None
        self._cached: tuple[Shard, range] | None = None  # Large records whose pages have yet to be dropped.
        self._given_up = weakref.WeakSet[Shard]()
        self._to_unlink: list[Path] = []
        self.lost: list[int] = []  # Files given up as damaged.
        self.damaged_entries = 0

    def scan(self) -> Iterator[tuple[Numbers, Numbers, Listing]]:
        """Opens the files and yields their entries in parts, with the records' addresses and footprints."""
        for number in self._folder.shard_numbers():
            self._last_number = number
            path = self._folder.shard_path(number)
            size = path.stat().st_size
            retired = size > self.budget.shard_bytes or len(self._shards) - len(self._retired) >= self.budget.shards
            try:
                limit = size + 4096 * database.PAGE_BYTES if retired else self.budget.shard_bytes
                shard = self._shards[number] = Shard(path, limit, self.seals)
                listings, damaged = shard.take_listing()
            except database.CORRUPTION as error:
                self._lose(number, error)
                continue
            if retired:
                self._retired.add(number)
            if damaged:
                _log.warning("%s has %d damaged entries. Their blocks are dropped.", path, len(damaged))
                self.damaged_entries += len(damaged)
                with contextlib.suppress(OSError, lmdb.Error):  # On a full disk they wait for the next scan.
                    self._change(number, Shard.remove, damaged)
            for listing in listings if number in self._shards else ():
                names = np.array([len(kind.model) + len(kind.tenant) for kind in listing.kinds], np.int64)
                sizes = footprints(listing.fields["record_bytes"].astype(np.int64), names[listing.kind], self.seals)
                shard.last_serial = int(listing.serials.max(initial=shard.last_serial))
                shard.used += int(sizes.sum())
                yield number << _SERIAL_BITS | listing.serials, sizes, listing

    def locate(self, addresses: Sequence[int]) -> Located:
        """They are all in one file."""
        if not (shard := self._shards.get(file_of(addresses[0]))):
            raise DamageError("its file was lost")
        return shard.locate([address & _SERIAL_MASK for address in addresses])

    def add(self, records: Sequence[tuple[Entry, Bytes]]) -> list[int]:
        """Writes all or none, and returns their addresses."""
        self.drop_pages()
        size = sum(footprint(entry.record_bytes, entry.kind, self.seals) for entry, _ in records)
        number = self._choose(size)
        shard = self._shards[number]
        self._unsynced.add(number)
        try:
            serials = shard.add(records)
        except lmdb.MapFullError:
            self._current = 0
            raise NoSpaceError from None
        except database.CORRUPTION as error:
            self._lose(number, error)
            raise NoSpaceError from None
        shard.used += size
        if any(record.size >= DIRECT_BYTES for _, record in records):
            self._cached = shard, serials
        return [number << _SERIAL_BITS | serial for serial in serials]

    def drop_pages(self) -> None:
        """Starts to take the last batch from the page cache. Its reads will be direct, so it would only crowd it.

        That waits for the next batch, so that the reads of the removals between do not queue behind its writes.
        """
        if self._cached:
            (shard, serials), self._cached = self._cached, None
            self._dropper = self._dropper or Workers("drop", 1)
            self._dropper.submit(lambda _: shard.drop_pages(serials))

    def _choose(self, size: int) -> int:
        """Stays with one file while it has room: the loss of a file then costs some sequences, not a bit of each."""
        usable = {number: shard.used for number, shard in self._shards.items() if number not in self._retired}
        if self._current in usable and usable[self._current] + size <= self.budget.shard_fill:
            return self._current
        self._current = min(usable, key=usable.__getitem__, default=0)
        if len(usable) < self.budget.shards and (not usable or usable[self._current] + size > self.budget.shard_fill):
            number = self._last_number + 1
            try:
                self._shards[number] = Shard(self._folder.shard_path(number), self.budget.shard_bytes, self.seals)
            except Exception:
                database.remove(self._folder.shard_path(number))
                raise
            self._current = self._last_number = number
        return self._current

    def remove(self, records: list[tuple[int, int]]) -> None:
        """Takes (address, footprint) pairs off the list as it removes them, so a failure leaves the rest there."""
        self._unlink_lost()
        records.sort(reverse=True)
        while records:
            number = file_of(records[-1][0])
            batch = [record for record in records[-_BATCH:] if file_of(record[0]) == number]
            self._change(number, Shard.remove, [address & _SERIAL_MASK for address, _ in batch])
            if shard := self._shards.get(number):
                shard.used -= sum(size for _, size in batch)
            del records[-len(batch) :]

    def mark_used(self, uses: Sequence[tuple[int, bool, float]]) -> None:
        """Takes (address, low, time of use)."""
        by_shard = defaultdict(list)
        for address, low, used_at in sorted(uses):
            by_shard[file_of(address)].append((address & _SERIAL_MASK, low, used_at))
        for number, items in by_shard.items():
            for start in range(0, len(items), _BATCH):
                self._change(number, Shard.mark_used, items[start : start + _BATCH])

    def _change(self, number: int, change: Callable[[Shard, list[_Item]], Any], items: list[_Item]) -> None:
        """Even a removal needs free pages, so a batch that finds none in the file or on the disk is halved."""
        if not (shard := self._shards.get(number)):
            return
        self._unsynced.add(number)
        try:
            change(shard, items)
        except database.CORRUPTION as error:
            self._lose(number, error)
        except lmdb.Error as error:
            if len(items) > 1:
                self._change(number, change, items[: len(items) // 2])
                self._change(number, change, items[len(items) // 2 :])
            elif not isinstance(error, lmdb.MapFullError):
                raise
            elif change is Shard.remove:  # Only a file that was written with no pages kept back.
                self._lose(number, error)

    def _lose(self, number: int, error: Exception) -> None:
        path = self._folder.shard_path(number)
        _log.warning("%s is damaged (%s). Its blocks are dropped.", path, error)
        # Not closed: a reader may still be in its map, which goes with the last reference.
        if shard := self._shards.pop(number, None):
            self._given_up.add(shard)
        self.lost.append(number)
        self._to_unlink.append(path)
        self._unlink_lost()

    def _unlink_lost(self) -> None:
        """A lost file that stayed would bring back the blocks deleted since, so a removal fails until it has gone."""
        while self._to_unlink:
            database.remove(self._to_unlink[-1])
            self._to_unlink.pop()

    def is_lost(self, address: int) -> bool:
        return file_of(address) in self.lost

    @property
    def needs_repacking(self) -> bool:
        return bool(self._retired)

    def repack(self, is_pinned: Callable[[int], bool]) -> Iterator[tuple[int, int]]:
        """Empties and deletes the retired files. Yields each old address with its new one, or with 0.

        If the disk fails, or a pinned record finds no room, it raises, and the files that are left can still be read.
        """
        scratch = Scratch()
        with contextlib.suppress(OSError):
            self._folder.record_files(any_may_go=True)
        for number in sorted(self._retired):
            if shard := self._shards.get(number):
                entries = {number << _SERIAL_BITS | serial: entry for serial, entry in shard.scan() if entry}
                for address in sorted(entries, key=is_pinned, reverse=True):
                    try:
                        record = shard.read(address & _SERIAL_MASK, entries[address].record_bytes, scratch)
                        yield address, self.add([(entries[address], record)])[0]
                    except NoSpaceError:
                        if is_pinned(address):
                            raise OSError("its pinned blocks do not fit the new files") from None
                        yield address, 0
                    except database.CORRUPTION:
                        yield address, 0
                self._shards.pop(number).close()
                database.remove(self._folder.shard_path(number))
            self._retired.remove(number)

    def check_files(self) -> None:
        for number, shard in list(self._shards.items()):
            try:
                shard.database.check_file()
            except DamageError as error:
                self._lose(number, error)
        with contextlib.suppress(OSError):
            self._folder.record_files()

    def sync(self) -> None:
        for number in self._unsynced & self._shards.keys():
            self._shards[number].database.sync()
        self._unsynced.clear()
        self._folder.sync()

    def stop(self, timeout: float) -> bool:
        """Says whether its own thread has left the files, as it must before `close`."""
        self.drop_pages()
        return not self._dropper or self._dropper.close(timeout)

    def close(self) -> None:
        while self._shards:
            self._shards.popitem()[1].close()
        for shard in self._given_up:
            shard.close()
