"""The records and pins of a folder, over its several files. An address names a file of the tier and a serial in it."""

import contextlib
import errno
import itertools
import logging
import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import lmdb
import numpy as np

from tierkv.disk import database
from tierkv.disk.budget import Budget, fill_of
from tierkv.disk.folder import Folder
from tierkv.disk.listing import Listing
from tierkv.disk.pinfile import PinFile, needed_bytes
from tierkv.disk.record import DamageError, Entry
from tierkv.disk.sealing import Seals
from tierkv.disk.shard import Located, Shard, footprint, footprints
from tierkv.disk.space import Space
from tierkv.disk.trash import Trash
from tierkv.disk.workers import Workers
from tierkv.native.jit import Bytes, Numbers

_log = logging.getLogger("tierkv")
SERIAL_BITS = 44
_SERIAL_MASK = 2**SERIAL_BITS - 1
_BATCH = 512
_CHECKERS = 4  # Threads that check the files' trees at an opening.
_FILES_A_BATCH = 2  # In which a batch replaces records. Each costs two commits.
_MOST_TRASH, _MOST_FILL = 0.04, 1.04

_Item = TypeVar("_Item")
Record = tuple[Entry, Bytes]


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
        self.space = Space(folder.path, self.shards, cap, self.budget_for(cap))
        self._current = self._last_number = 0
        self._to_unlink: list[Path] = []
        self.lost: list[int] = []  # Files given up as damaged.
        self.uses: defaultdict[int, dict[int, tuple[bool, float]]] = defaultdict(dict)  # To be saved, by file.
        self.trash = Trash()
        self._stored = self.damaged_entries = 0
        self.answered_at = 0.0
        self.kept = database.KeptOpen(0)
        self.pins = PinFile(folder.pins_path, self.space.budget.pin_bytes, seals)

    def budget_for(self, cap: int) -> Budget:
        return Budget.of(cap, self._largest_record, needed_bytes(self.folder.pins_path))

    def set_cap(self, cap: int, budget: Budget) -> None:
        self.space.set_cap(cap, budget)
        self.pins.max_bytes = budget.pin_bytes

    @property
    def used(self) -> int:
        """By the records that are not in the trash."""
        return self._stored - self.trash.nbytes

    @property
    def file_bytes(self) -> int:
        """As they were last seen, so that it never waits for the disk."""
        return self.space.file_bytes + self.pins.file_bytes + self.folder.marker_bytes

    def scan(self) -> Iterator[tuple[Numbers, Numbers, Listing]]:
        """Opens the files and yields their entries in parts, with the records' addresses and footprints."""
        numbers = self.folder.shard_numbers()
        self._last_number, paths = max(numbers, default=0), list(map(self.folder.shard_path, numbers))
        for path in filter(database.is_blank, paths[:]):
            database.remove(path)
            paths.remove(path)
        with ThreadPoolExecutor(_CHECKERS, "tierkv-open") as pool:
            checks = {path: pool.submit(Shard, path, self.space.budget.shard_bytes, self.seals) for path in paths}
            yield from self._list(checks)

    def _list(self, checks: dict[Path, Future[Shard]]) -> Iterator[tuple[Numbers, Numbers, Listing]]:
        for path, check in checks.items():
            number = self._files.take(self)
            try:
                shard = self.shards[number] = check.result()
                listings, damaged = shard.take_listing()
            except database.CORRUPTION as error:
                self._lose(number, path, error)
                continue
            except OSError as error:
                # A bad sector costs its file. If most files fail it is the drive, and that may recover.
                failed = sum(isinstance(other.exception(), OSError) for other in checks.values())
                if error.errno != errno.EIO or 2 * failed > len(checks):
                    raise OSError(error.errno, error.strerror, path.name) from None
                self._lose(number, path, error)
                continue
            if damaged:
                _log.warning("%s has %d damaged entries. Their blocks are dropped.", path, len(damaged))
                self.damaged_entries += len(damaged)
                shard.last_serial = max(damaged)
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
        self._stored += nbytes

    def locate(self, addresses: Sequence[int]) -> Located:
        """They are all in one file."""
        if not (shard := self.shards.get(file_of(addresses[0]))):
            raise DamageError("its file was lost")
        return shard.locate([address & _SERIAL_MASK for address in addresses])

    def plan(self) -> None:
        """Deletes the retired files that are empty, and has the cap shared out anew if need be."""
        for number in self.space.retired:
            if not self.shards[number].used:
                self._discard(number, self.shards[number].database.path)
        self.space.plan(self.used)

    def _choose(self, size: int, free: int) -> int:
        """Stays with one file while it has room: the loss of a file then costs some sequences, not a bit of each."""

        def room_in(number: int) -> int:
            live = self.shards[number].used - self.trash.bytes_of(number)
            return fill_of(self.space.limit_to_add(number, free)) - live

        if self._current in self.space.limits and room_in(self._current) >= size:
            return self._current
        best = max(self.space.limits, key=room_in, default=0)
        limit = self.space.next_limit
        if (not best or room_in(best) < size) and limit and (fill_of(min(limit, free)) >= size or (free and not best)):
            shard = Shard(self.folder.shard_path(self._last_number + 1), limit, self.seals)
            self.shards[best := self._files.take(self)] = shard
            self.space.add_file(best)
            self._last_number += 1
        if not best:
            raise OSError(errno.ENOSPC, "There is no space for a file of blocks")
        self._current = best
        return best

    def add(self, records: Sequence[Record], helpers: Workers | None = None) -> list[int]:
        """Returns their addresses. With `helpers`, they take the places of records in the trash if they can.

        If it raises, those that were written are in the trash.
        """
        self.plan()
        sizes = [footprint(entry.record_bytes, entry.kind, self.seals) for entry, _ in records]
        addresses, free = [0] * len(records), self.space.free_bytes()
        try:
            for number in self.trash.fullest(self.space.limits, _FILES_A_BATCH):
                pairs = self.trash.match(number, {i: size for i, size in enumerate(sizes) if not addresses[i]})
                chosen, size = {address: records[i] for i, address in pairs.items()}, sum(sizes[i] for i in pairs)
                if pairs and helpers and self._replace(number, chosen, size, free, helpers):
                    for i, address in pairs.items():
                        addresses[i] = address
            if rest := [i for i, address in enumerate(addresses) if not address]:
                new = self._append([records[i] for i in rest], sum(sizes[i] for i in rest), free)
                for i, address in zip(rest, new, strict=True):
                    addresses[i] = address
            self.space.note_added(sum(sizes))
        except BaseException:
            self.throw_away([(address, size) for address, size in zip(addresses, sizes, strict=True) if address])
            raise
        return addresses

    def _replace(self, number: int, new: dict[int, Record], size: int, free: int, helpers: Workers) -> bool:
        """`new` has a record for each of some addresses in the trash. Says whether the file had room for them."""
        shard, old = self.shards[number], sum(map(self.trash.of(number).__getitem__, new))
        if size > old and shard.used + size - old > _MOST_FILL * fill_of(self.space.limit_to_add(number, free)):
            return False
        try:
            with self._adding_to(number, free):
                shard.replace([address & _SERIAL_MASK for address in new], list(new.values()), helpers)
        except NoSpaceError:
            return False
        # They leave the trash last. If a step raises before that, they are still there to be removed.
        self._charge(shard, size - old)
        self.trash.take(number, new)
        return True

    def _append(self, records: Sequence[Record], size: int, free: int) -> list[int]:
        if fill_of(free) < size:
            self.space.measure(free)
        shard = self.shards[number := self._choose(size, free)]
        if shard.used + size > fill_of(self.space.limit_to_add(number, free)):
            self._empty_trash_of(number)
        attempts, first = shard.database.attempts, shard.last_serial + 1
        try:
            with self._adding_to(number, free):
                addresses = [number << SERIAL_BITS | serial for serial in shard.add(records)]
            self._charge(shard, size)
        except NoSpaceError:
            if shard.database.length + free < min(size, self.space.limits.get(number, 0)):
                raise OSError(errno.ENOSPC, "There is no space for a batch of blocks") from None
            raise
        except BaseException:
            if shard.database.attempts > attempts:  # If they were written after all, no deletion could reach them.
                shard.last_serial = first + len(records) - 1
                self.throw_away((number << SERIAL_BITS | first + i, 0) for i in range(len(records)))
            raise
        return addresses

    @contextlib.contextmanager
    def _adding_to(self, number: int, free: int) -> Iterator[None]:
        if not (shard := self.shards.get(number)):
            raise NoSpaceError
        shard.database.max_bytes, shard.database.kept = self.space.limit_to_add(number, free), self.kept
        try:
            yield
        except lmdb.MapFullError:
            self._current = 0
            raise NoSpaceError from None
        except database.CORRUPTION as error:
            self._lose(number, shard.database.path, error)
            raise NoSpaceError from None
        except (OSError, lmdb.Error) as error:
            if not free or os.strerror(errno.EDQUOT) not in str(error):
                raise
            self.space.note_quota()
            raise NoSpaceError from None
        self.answered_at = time.monotonic()

    def throw_away(self, records: Iterable[tuple[int, int]]) -> None:
        """Takes the address and footprint of each. They stay in their files until `empty_trash`, or are replaced."""
        for address, size in records:
            if (number := file_of(address)) in self.shards:
                self.trash.add(number, address, size)
                self.uses.get(number, {}).pop(address, None)

    def empty_trash(self, most_files: int | None = None) -> None:
        """Those files first that have waited longest, and then more while it takes too much of the files' slack."""
        self._unlink_discarded()
        self.plan()
        for number in list(dict.fromkeys([*self.trash.files()[:most_files], *self.space.retired])):
            self._empty_trash_of(number)
        while self.trash.nbytes > _MOST_TRASH * self.space.room:
            self._empty_trash_of(*self.trash.fullest(self.shards, 1))

    def _empty_trash_of(self, number: int) -> None:
        addresses = sorted(self.trash.of(number))
        for start in range(0, len(addresses), _BATCH):
            batch = addresses[start : start + _BATCH]
            self._change(number, Shard.remove, [address & _SERIAL_MASK for address in batch])
            if shard := self.shards.get(number):
                self._charge(shard, -self.trash.take(number, batch))

    def save_uses(self, most_files: int | None = None) -> None:
        """Those files first that have waited longest."""
        self.plan()
        for number in list(self.uses)[:most_files]:
            items = sorted((address & _SERIAL_MASK, *use) for address, use in self.uses[number].items())
            for start in range(0, len(items), _BATCH):
                self._change(number, Shard.mark_used, items[start : start + _BATCH])
            del self.uses[number]

    def _change(
        self, number: int, change: Callable[[Shard, list[_Item]], Any], items: list[_Item], may_grow: bool = False
    ) -> None:
        """Even a removal needs free pages, so a batch that finds none in the file or on the disk is halved."""
        if not (shard := self.shards.get(number)):
            return
        shard.is_retired, is_removal = number in self.space.retired, change is Shard.remove
        shard.database.max_bytes, shard.database.kept = self.space.limit_to_change(number, may_grow), self.kept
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
            elif is_removal and not may_grow:  # The pages kept back lay beyond a limit that is lower now.
                self._change(number, change, items, may_grow=True)
            elif is_removal:
                self._lose(number, shard.database.path, error)
        self.answered_at = time.monotonic()

    def _lose(self, number: int, path: Path, error: Exception) -> None:
        _log.warning("%s is damaged (%s). Its blocks are dropped.", path, error)
        self.lost.append(number)
        self._discard(number, path)

    def _discard(self, number: int, path: Path) -> None:
        if shard := self.shards.pop(number, None):
            self._charge(shard, -shard.used)
        self.trash.take(number, list(self.trash.of(number)))
        self.kept.close()
        self.space.drop_file(number)
        self._to_unlink.append(path)
        self._unlink_discarded()

    def _unlink_discarded(self) -> None:
        """A lost file that stayed would bring back the blocks deleted since, so a removal fails until it has gone."""
        if self._to_unlink:
            self.folder.claim()
            with contextlib.suppress(OSError):
                self.folder.record_files(without=[path.name for path in self._to_unlink])
            for path in self._to_unlink:
                database.remove(path)
            self.folder.sync()
            self._to_unlink.clear()

    def check_files(self) -> None:
        for number, shard in list(self.shards.items()):
            try:
                shard.database.check_file()
            except DamageError as error:
                self._lose(number, shard.database.path, error)
        if self.space.is_cramped:
            self.space.measure(self.space.free_bytes())
        with contextlib.suppress(OSError):
            self.record()

    def record(self) -> None:
        """Brings the folder's marker up to date."""
        files = [shard.database for shard in self.shards.values()] + self.pins.files
        self.folder.record_cap(self.space.cap, sorted(file.path.name for file in files if file.is_filled))
