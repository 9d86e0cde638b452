"""Folders on their way into a disk tier: locked, checked and read."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lmdb
import numpy as np

from tierkv.core.disk_drives import Drives
from tierkv.directory.restoring import Found
from tierkv.disk.budget import Budget, least_cap
from tierkv.disk.folder import Folder
from tierkv.disk.listing import Listing
from tierkv.disk.pinfile import PinRecord
from tierkv.disk.record import ENTRY_FIELDS, HEADER_BYTES
from tierkv.disk.roster import Roster, is_unmounted
from tierkv.disk.sealing import Seals
from tierkv.disk.shard import footprint
from tierkv.disk.shelf import Shelf
from tierkv.errors import ConfigError, FolderError
from tierkv.keys import Kind
from tierkv.layout import MAX_NAME_BYTES
from tierkv.native.jit import Numbers
from tierkv.settings import DEFAULT_DISK_BYTES
from tierkv.sizes import format_size

_log = logging.getLogger("tierkv")
_COLUMNS = ("key", "parent", "chained", "end", "low", "used_at")
_MOST_THREADS = 8
_Part = tuple[Numbers, Numbers, Listing]


def most_bytes(seals: Seals, kind: Kind) -> int:
    """What a block takes of the files if it does not compress."""
    return footprint(kind.nbytes + HEADER_BYTES + seals.record_extra, kind, seals)


def _largest_record(nbytes: int, seals: Seals) -> int:
    return most_bytes(seals, Kind("x" * MAX_NAME_BYTES, "x" * MAX_NAME_BYTES, nbytes, True))


def check_fit(cap: int, budget: Budget | None, block_bytes: int, seals: Seals) -> None:
    largest = _largest_record(block_bytes, seals)
    if Budget.of(cap, largest).record_bytes < largest:
        raise ConfigError(
            f"disk={cap:,} bytes is too small for one block of {block_bytes:,} bytes and the files around it. "
            f"Give it at least {format_size(least_cap(largest) * 21 // 20)} for each folder, or 0 to turn it off."
        )
    if budget and largest > budget.shard_fill:
        raise ConfigError(
            f"A block of {block_bytes:,} bytes does not fit the files of this disk tier, "
            f"which hold {format_size(budget.shard_fill)} each. Lower block_tokens, or raise disk."
        )


def _found(parts: list[_Part]) -> Found:
    none = np.empty(0, np.int64)
    fields = [np.empty(0, ENTRY_FIELDS), *(listing.fields for *_, listing in parts)]
    kinds = (np.fromiter(listing.kinds, object)[listing.kind] for *_, listing in parts)
    return Found(
        **{name: np.concatenate([part[name] for part in fields]) for name in _COLUMNS},
        kind=np.concatenate([np.empty(0, object), *kinds]),
        address=np.concatenate([none, *(addresses for addresses, _, _ in parts)]),
        size=np.concatenate([none, *(sizes for _, sizes, _ in parts)]),
    )


class Opening:
    """Up to `may_miss` folders that the disk cannot give are left out.

    One that is in use, under another key or no cache folder is a mistake and not a fault, so that always raises.
    """

    def __init__(
        self, caps: Mapping[Path, int | None], drives: Drives, seals: Seals, largest_block: int, may_miss: int
    ) -> None:
        self._caps, self._may_miss, self._known = caps, may_miss, drives.roster
        self.shelves: list[Shelf] = []
        self.missing: dict[Path, int | None] = {}
        self.roster, self.damaged_files = Roster(), 0
        self._folders: list[Folder] = []
        for cap in filter(None, caps.values()):
            check_fit(cap, None, largest_block, seals)
        try:
            for path in sorted(caps, key=lambda path: not Folder.is_made(path)):  # Those first that know of the others.
                others = [*self._folders, *(shelf.folder for shelf in drives.shelves)]
                try:
                    if not Folder.is_made(path) and is_unmounted(path, others):
                        raise OSError("its file system is not mounted")
                    self._folders.append(folder := Folder(path, owner=True, encrypted=bool(seals.keyring)))
                    cap = caps[path] or max(folder.recorded_cap or 0, 0) or DEFAULT_DISK_BYTES
                    shelf = Shelf(folder, cap, _largest_record(largest_block, seals), seals, drives.files)
                except (FolderError, OSError) as error:
                    self._miss(path, error)
                    continue
                check_fit(cap, shelf.space.budget, largest_block, seals)
                self.shelves.append(shelf)
        except BaseException:
            self.close()
            raise
        self.shelves.sort(key=lambda shelf: list(caps).index(shelf.folder.path))

    def _miss(self, path: Path, error: Exception) -> None:
        if isinstance(error, FolderError) and not isinstance(error.__cause__, OSError):
            raise error
        self.missing[path] = self._caps[path]
        if len(self.missing) > self._may_miss:
            if isinstance(error, FolderError):
                raise error
            raise FolderError(f"Cannot open the cache in {path}: {error}") from error
        _log.warning("The cache goes on without %s, which cannot be opened: %s", path, error)
        self.shelves = [shelf for shelf in self.shelves if shelf.folder.path != path]
        for folder in [folder for folder in self._folders if folder.path == path]:
            self._folders.remove(folder)
            folder.close()

    def scan(self) -> tuple[Found, list[dict[str, PinRecord]]]:
        """The records of all the folders, and the pins of each."""
        parts, pins = list[_Part](), list[dict[str, PinRecord]]()
        self.roster = self._known.admit(self._folders)
        with ThreadPoolExecutor(_MOST_THREADS, "tierkv-open") as pool:
            outcomes = list((pool.map if self.shelves[1:] else map)(self._scan, self.shelves))
        for shelf, outcome in zip(self.shelves, outcomes, strict=True):
            if isinstance(outcome, Exception):
                self._miss(shelf.folder.path, outcome)
            else:
                parts += outcome[0]
                pins.append(outcome[1])
                self.damaged_files += outcome[2]
        for path in self.missing:
            self.roster.leave_out(path)
        return _found(parts), pins

    def _scan(self, shelf: Shelf) -> tuple[list[_Part], dict[str, PinRecord], int] | Exception:
        folder = shelf.folder
        try:
            self.roster.catch_up(folder)
            for name in (gone := folder.missing_files()):
                _log.warning("%s is missing or empty. What it held is lost.", folder.path / name)
            return list(shelf.scan()), shelf.pins.load(), len(gone) + folder.marker_is_damaged + shelf.pins.losses
        except (OSError, lmdb.Error) as error:
            return error

    def hand_over(self) -> list[Shelf]:
        shelves, self.shelves, self._folders = self.shelves, [], []
        return shelves

    def close(self) -> None:
        """Unlocks the folders that have not been handed over."""
        while self._folders:
            self._folders.pop().close()
