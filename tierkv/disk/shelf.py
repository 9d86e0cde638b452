"""The records and pins of a folder, over its several files. An address names a file of the tier and a serial in it."""

import contextlib
import errno
import itertools
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import lmdb
import numpy as np

from tierkv.disk import database
from tierkv.disk.budget import Budget, fill_of, share_out
from tierkv.disk.folder import Folder
from tierkv.disk.listing import Listing
from tierkv.disk.pinfile import PinFile, needed_bytes
from tierkv.disk.record import DamageError, Entry
from tierkv.disk.sealing import Seals
from tierkv.disk.shard import Located, Shard, footprint, footprints
from tierkv.native.jit import Bytes, Numbers
from tierkv.sizes import MIB, format_size

_log = logging.getLogger("tierkv")
SERIAL_BITS = 44
_SERIAL_MASK = 2**SERIAL_BITS - 1
_BATCH = 512
_RETRY_SECONDS = 60
_LEEWAY = 4096 * database.PAGE_BYTES  # For the removals from a file that is being emptied.
_MOST_LEFT_FREE = 64 * MIB  # Of a file system, for pins, removals and other programs. A small one is left 1%.

_Item = TypeVar("_Item")


def file_of(address: int) -> int:
    return address >> SERIAL_BITS


class NoSpaceError(Exception):
    """The file is within its share, but its free pages are too few or too scattered. Removing more records cures it."""


class Files:
    """Numbers the files of all the folders of a tier, for as long as it is open."""

    def __init__(self) -> None:
        self.shelves: dict[int, Shelf] = {}
        self._numbers = itertools.count(1)

    def take(self, shelf: "Shelf") -> int:
        self.shelves[number := next(self._numbers)] = shelf
        return number


class Shelf:
    """Any thread may `locate` and `set_cap`. All else is for one thread, which collects `lost` after each change."""

    def __init__(self, folder: Folder, cap: int, largest_record: int, seals: Seals, files: Files) -> None:
        self.folder, self.seals, self._files, self._largest_record = folder, seals, files, largest_record
        self.shards: dict[int, Shard] = {}
        self.retired: frozenset[int] = frozenset()  # Files that are being emptied, since the cap has no place for them.
        self._limits: dict[int, int] = {}
        self._unshared = 0  # Bytes of the cap that no file has been given.
        self._planned: Budget | None = None
        self._current = self._last_number = 0
        self._to_unlink: list[Path] = []
        self._keep_until = self._quota_until = 0.0
        self._space: int | None = None  # The bytes of records that the file system has room for, if the cap has more.
        self.lost: list[int] = []  # Files given up as damaged.
        self.uses: defaultdict[int, dict[int, tuple[bool, float]]] = defaultdict(dict)  # To be saved, by file.
        self.used = self.damaged_entries = 0
        self.answered_at = 0.0
        self.kept = database.KeptOpen(0)
        self.pins = PinFile(folder.pins_path, 0, seals)
        self.set_cap(cap, self.budget_for(cap))

    def budget_for(self, cap: int) -> Budget:
        return Budget.of(cap, self._largest_record, needed_bytes(self.folder.pins_path))

    def set_cap(self, cap: int, budget: Budget) -> None:
        self.cap, self.budget, self.pins.max_bytes, self._keep_until = cap, budget, budget.pin_bytes, 0

    @property
    def room(self) -> int:
        """The bytes of records that it is meant to hold."""
        return self.budget.record_bytes if (space := self._space) is None else min(space, self.budget.record_bytes)

    @property
    def is_cramped(self) -> bool:
        return self._space is not None

    @property
    def file_bytes(self) -> int:
        """As they were last seen, so that it never waits for the disk."""
        return self._shard_bytes() + self.pins.file_bytes + self.folder.marker_bytes

    def _shard_bytes(self) -> int:
        return sum(shard.database.length for shard in list(self.shards.values()))

    def scan(self) -> Iterator[tuple[Numbers, Numbers, Listing]]:
        """Opens the files and yields their entries in parts, with the records' addresses and footprints."""
        for self._last_number in self.folder.shard_numbers():  # noqa: B020
            path, number = self.folder.shard_path(self._last_number), self._files.take(self)
            if database.is_blank(path):
                database.remove(path)
                continue
            try:
                shard = self.shards[number] = Shard(path, self.budget.shard_bytes, self.seals)
                listings, damaged = shard.take_listing()
            except database.CORRUPTION as error:
                self._lose(number, path, error)
                continue
            if damaged:
                _log.warning("%s has %d damaged entries. Their blocks are dropped.", path, len(damaged))
                self.damaged_entries += len(damaged)
                shard.last_serial = max(damaged)
                self._limits[number] = max(shard.database.length, self.budget.shard_bytes)
                with contextlib.suppress(OSError, lmdb.Error):  # On a full disk they wait for the next scan.
                    self._change(number, Shard.remove, damaged)
            for listing in listings if number in self.shards else ():
                names = np.array([len(kind.model) + len(kind.tenant) for kind in listing.kinds], np.int64)
                sizes = footprints(listing.fields["record_bytes"].astype(np.int64), names[listing.kind], self.seals)
                shard.last_serial = int(listing.serials.max(initial=shard.last_serial))
                self._charge(shard, int(sizes.sum()))
                yield number << SERIAL_BITS | listing.serials, sizes, listing

    def _charge(self, shard: Shard, nbytes: int) -> None:
        shard.used += nbytes
        self.used += nbytes

    def locate(self, addresses: Sequence[int]) -> Located:
        """They are all in one file."""
        if not (shard := self.shards.get(file_of(addresses[0]))):
            raise DamageError("its file was lost")
        return shard.locate([address & _SERIAL_MASK for address in addresses])

    # Which files it has, and how large each may be.

    def plan(self) -> None:
        """Shares the cap out anew if it has changed, and deletes the retired files that are empty."""
        for number in self.retired:
            if not self.shards[number].used:
                self._discard(number, self.shards[number].database.path)
        if self._keep_until and time.monotonic() > self._keep_until:
            self._keep_until, self._planned = 0, None
        if self._planned is not (budget := self.budget):
            lengths = {number: shard.database.length for number, shard in self.shards.items()}
            self._limits, self._unshared = share_out(budget, lengths)
            if self._keep_until:
                self._limits = lengths | self._limits
            self._planned, self.retired = budget, frozenset(lengths.keys() - self._limits.keys())

    @property
    def is_above_cap(self) -> bool:
        return self._shard_bytes() > self.budget.file_bytes

    def keep_files(self, why: object) -> None:
        """The retired files cannot be emptied now. They stay in use for a while."""
        if self.is_above_cap:
            _log.warning("%s stays above its cap for now: %s", self.folder.path, why)
        self._keep_until, self._planned = time.monotonic() + _RETRY_SECONDS, None
        self.plan()

    def _free_bytes(self) -> int:
        """What its files may still take of the file system."""
        status = os.statvfs(self.folder.path)
        if time.monotonic() < self._quota_until:
            return 0
        if not status.f_blocks:  # It does not say.
            return self.cap
        left = min(_MOST_LEFT_FREE, status.f_blocks * status.f_frsize // 100)
        return max(0, status.f_bavail * status.f_frsize - left)

    def _measure_space(self, free: int) -> None:
        lengths = [shard.database.length for shard in self.shards.values()]
        space = sum(map(fill_of, lengths[1:])) + fill_of(sum(lengths[:1]) + free)
        was_cramped, self._space = self.is_cramped, space if 0 < space < self.budget.record_bytes else None
        if self.is_cramped and not was_cramped:
            _log.warning(
                "There is no space left under %s. It holds %s of its cap of %s, and old blocks make way for new ones.",
                *(self.folder.path, format_size(sum(lengths)), format_size(self.cap)),
            )

    def _choose(self, size: int, free: int) -> int:
        """Stays with one file while it has room: the loss of a file then costs some sequences, not a bit of each."""

        def room_in(number: int) -> int:
            return fill_of(self._limit(number, free)) - self.shards[number].used

        if self._current in self._limits and room_in(self._current) >= size:
            return self._current
        best = max(self._limits, key=room_in, default=0)
        limit = min(self._unshared, self.budget.shard_bytes)
        if (not best or room_in(best) < size) and limit and (fill_of(min(limit, free)) >= size or (free and not best)):
            shard = Shard(self.folder.shard_path(self._last_number + 1), limit, self.seals)
            self.shards[best := self._files.take(self)] = shard
            self._limits[best], self._unshared, self._last_number = limit, self._unshared - limit, self._last_number + 1
        if not best:
            raise OSError(errno.ENOSPC, "There is no space for a file of blocks")
        self._current = best
        return best

    def _limit(self, number: int, free: int) -> int:
        return min(self._limits[number], self.shards[number].database.length + free)

    # Changes.

    def add(self, records: Sequence[tuple[Entry, Bytes]]) -> list[int]:
        """Writes all or none, and returns their addresses."""
        self.plan()
        sizes = [footprint(entry.record_bytes, entry.kind, self.seals) for entry, _ in records]
        if fill_of(free := self._free_bytes()) < sum(sizes):
            self._measure_space(free)
        shard = self.shards[number := self._choose(sum(sizes), free)]
        shard.database.max_bytes, shard.database.kept = self._limit(number, free), self.kept
        try:
            serials = shard.add(records)
        except lmdb.MapFullError:
            self._current = 0
            if shard.database.max_bytes < self._limits[number] and fill_of(self._shard_bytes() + free) < sum(sizes):
                raise OSError(errno.ENOSPC, "There is no space for a batch of blocks") from None
            raise NoSpaceError from None
        except database.CORRUPTION as error:
            self._lose(number, shard.database.path, error)
            raise NoSpaceError from None
        except (OSError, lmdb.Error) as error:
            if not free or os.strerror(errno.EDQUOT) not in str(error):  # A quota does not show in the free space.
                raise
            self._quota_until = time.monotonic() + _RETRY_SECONDS
            return self.add(records)
        self._charge(shard, sum(sizes))
        self.answered_at = time.monotonic()
        return [number << SERIAL_BITS | serial for serial in serials]

    def remove(self, records: list[tuple[int, int]]) -> None:
        """Takes (address, footprint) pairs off the list as it removes them, so a failure leaves the rest there."""
        self._unlink_discarded()
        self.plan()
        records.sort(reverse=True)
        while records:
            number = file_of(records[-1][0])
            batch = [record for record in records[-_BATCH:] if file_of(record[0]) == number]
            self._change(number, Shard.remove, [address & _SERIAL_MASK for address, _ in batch])
            if shard := self.shards.get(number):
                self._charge(shard, -sum(size for _, size in batch))
            del records[-len(batch) :]

    def save_uses(self, most_files: int | None = None) -> None:
        """Those files first that have waited longest."""
        self.plan()
        for number in list(self.uses)[:most_files]:
            items = sorted((address & _SERIAL_MASK, *use) for address, use in self.uses[number].items())
            for start in range(0, len(items), _BATCH):
                self._change(number, Shard.mark_used, items[start : start + _BATCH])
            del self.uses[number]

    def _change(self, number: int, change: Callable[[Shard, list[_Item]], Any], items: list[_Item]) -> None:
        """Even a removal needs free pages, so a batch that finds none in the file or on the disk is halved."""
        if not (shard := self.shards.get(number)):
            return
        shard.is_retired = number in self.retired
        length, shard.database.kept = shard.database.length, self.kept
        shard.database.max_bytes = length + _LEEWAY if shard.is_retired else self._limits.get(number, length)
        try:
            change(shard, items)
        except database.CORRUPTION as error:
            self._lose(number, shard.database.path, error)
        except lmdb.Error as error:
            if len(items) > 1:
                self._change(number, change, items[: len(items) // 2])
                self._change(number, change, items[len(items) // 2 :])
            elif not isinstance(error, lmdb.MapFullError):
                raise
            elif change is Shard.remove:  # Only a file that was written with no pages kept back.
                self._lose(number, shard.database.path, error)
        self.answered_at = time.monotonic()

    def _lose(self, number: int, path: Path, error: Exception) -> None:
        _log.warning("%s is damaged (%s). Its blocks are dropped.", path, error)
        self.lost.append(number)
        self._discard(number, path)

    def _discard(self, number: int, path: Path) -> None:
        if shard := self.shards.pop(number, None):
            self._charge(shard, -shard.used)
        self.kept.close()
        self._limits.pop(number, None)
        self._planned, self.retired = None, self.retired - {number}
        self._to_unlink.append(path)
        self._unlink_discarded()

    def _unlink_discarded(self) -> None:
        """A lost file that stayed would bring back the blocks deleted since, so a removal fails until it has gone."""
        if self._to_unlink:
            self.claim()
            with contextlib.suppress(OSError):
                self.folder.record_files(without=[path.name for path in self._to_unlink])
            for path in self._to_unlink:
                database.remove(path)
            self.folder.sync()
            self._to_unlink.clear()

    def claim(self) -> None:
        """Makes the folder again if it was deleted. Raises if it cannot be had."""
        if self.folder.claim():  # Another store may have come and gone. No deletion could reach what it left.
            ours = {shard.database.path for shard in self.shards.values()}
            for path in set(map(self.folder.shard_path, self.folder.shard_numbers())) - ours:
                database.remove(path)

    def check_files(self) -> None:
        for number, shard in list(self.shards.items()):
            try:
                shard.database.check_file()
            except DamageError as error:
                self._lose(number, shard.database.path, error)
        if self.is_cramped:
            self._measure_space(self._free_bytes())
        with contextlib.suppress(OSError):
            self.record()

    def record(self) -> None:
        """Brings the folder's marker up to date."""
        files = [shard.database for shard in self.shards.values()] + self.pins.files
        self.folder.record_cap(self.cap, sorted(file.path.name for file in files if file.is_filled))
