"""The cache folder: whose it is, which files it has, and the lock that gives it one owner."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import re
import weakref
from collections.abc import Container
from functools import partial
from pathlib import Path
from typing import Any

from tierkv.disk import database
from tierkv.errors import FolderError

FORMAT = 2

_log = logging.getLogger("tierkv")
_MARKER, _LOCK, _DRAFT = "tierkv.json", "tierkv.lock", "sealed-draft.mdb"
# Plain and encrypted files differ in name, so that nothing can take one for a damaged file of the other kind.
_PINS, _STEM = {False: "pins.mdb", True: "sealed-pins.mdb"}, {False: "blocks", True: "sealed"}
_SHARD = re.compile(r"\w+-(\d{1,6})\.mdb")
_OURS = re.compile(
    r"tierkv\.(json|json\.new|lock|sock)|(pins|sealed-pins|sealed-draft|(blocks|sealed)-\d{1,6})\.mdb(-lock)?"
)
_MOST_MARKER_BYTES = 2**18
_HARMLESS = {"lost+found", ".DS_Store"}


class Folder:
    """An owner creates the folder if need be, and locks out all others. A visitor changes nothing."""

    def __init__(self, path: str | os.PathLike[str], owner: bool, encrypted: bool | None = False) -> None:
        """Refuses a folder that is not wholly as `encrypted` says. None is for one that is about to be encrypted."""
        self.path = Path(path).expanduser().absolute()
        self.encrypted = encrypted is not False
        self.pins_path, self.draft_path = self.pins_file(self.encrypted), self.path / _DRAFT
        self._marker: dict[str, Any] = {}
        self.marker_is_damaged = self.was_remade = False
        self.marker_bytes = 0
        self.in_use = False  # For a visitor: whether it has an owner now.
        self._lock: int | None = None
        try:
            if owner:
                self._make()
            self.device = self.path.stat().st_dev
            self._check_files(owner)
            self.recorded_cap = self._read_marker()
            self._take_lock(owner)
            if encrypted is not None:
                self._check_encryption()
            if owner:
                database.remove(self.draft_path)
        except FolderError:
            self.close()
            raise
        except OSError as error:
            self.close()
            raise FolderError(f"Cannot open {self.path} as a cache folder: {error.strerror}.") from error

    @staticmethod
    def is_made(path: Path) -> bool:
        return os.path.exists(path / _LOCK) or os.path.exists(path / _MARKER)

    def _check_files(self, owner: bool) -> None:
        names = set(os.listdir(self.path)) - _HARMLESS
        if names & {_MARKER, _LOCK}:
            return
        if strangers := sorted(name for name in names if not _OURS.fullmatch(name)):
            raise FolderError(
                f"{self.path} is not a tierkv folder: it holds other files, such as {strangers[0]!r}. "
                "Nothing was changed. Give a cache folder, or an empty or new one."
            )
        if not names and not owner:
            raise FolderError(f"{self.path} is empty: no cache has been stored there.")

    def _read_marker(self) -> int | None:
        try:
            with open(self.path / _MARKER, "rb") as file:
                marker = json.loads(file.read(_MOST_MARKER_BYTES))
                self.marker_bytes = file.tell()
            if (version := int(marker["format"])) <= FORMAT:
                self._marker = marker
                return int(marker["cap_bytes"])
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            _log.warning("%s is unreadable and is ignored.", self.path / _MARKER)
            self.marker_is_damaged = True
            return None
        raise FolderError(f"{self.path} has format {version}, and this tierkv reads up to {FORMAT}. Upgrade tierkv.")

    def _check_encryption(self) -> None:
        other = not self.encrypted
        has_other = self.shard_numbers(other) or self.pins_file(other).exists()
        if self.encrypted and has_other:
            raise FolderError(
                f"{self.path} holds files that are not encrypted, and keys were given. Nothing was changed. If the "
                f"files are yours, encrypt them with `tierkv rekey --encrypt`. If not, delete {_PINS[False]} and "
                f"{_STEM[False]}-*.mdb."
            )
        if not self.encrypted and (has_other or self._marker.get("encrypted")):
            raise FolderError(
                f"{self.path} is encrypted, and no key was given. Nothing was changed. Give a store encryption_keys, "
                "or a command --key-file or TIERKV_ENCRYPTION_KEYS."
            )

    def _take_lock(self, owner: bool) -> None:
        if not owner and not (self.path / _LOCK).exists():
            return
        lock = os.open(self.path / _LOCK, os.O_RDWR | os.O_CREAT if owner else os.O_RDONLY, 0o600)
        try:
            fcntl.flock(lock, (fcntl.LOCK_EX if owner else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        except OSError as error:
            os.close(lock)
            if not isinstance(error, BlockingIOError):
                raise
            self.in_use = True
            if owner:
                raise self.in_use_error() from None
        else:
            self._lock = lock
            os.register_at_fork(after_in_child=partial(Folder._disown, weakref.ref(self)))

    @staticmethod
    def _disown(reference: "weakref.ref[Folder]") -> None:
        """A forked child shares the lock, and would keep the folder from its next owner if this one were killed."""
        if (folder := reference()) and folder._lock is not None:
            os.close(folder._lock)
            folder._lock = None

    def in_use_error(self) -> FolderError:
        return FolderError(
            f"{self.path} is in use by another store or process. A folder has one owner at a time: "
            "close the other, or use a different folder."
        )

    def claim(self) -> None:
        """Makes the folder again, with its lock, if either was deleted. Raises OSError if it cannot be had."""
        assert self._lock is not None
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.stat(self.path / _LOCK), os.fstat(self._lock)):
                return
        if next(place for place in (self.path, *self.path.parents) if place.exists()).stat().st_dev != self.device:
            raise OSError(errno.ENODEV, f"The file system of {self.path} has gone")
        self._make()
        old, had_other_owner = self._lock, (self.path / _LOCK).exists()
        try:
            self._take_lock(owner=True)
        except FolderError as error:
            raise OSError(errno.EBUSY, str(error)) from None
        try:
            if had_other_owner:  # No deletion could reach what that one left, and its files could pass for ours.
                self._marker = {}
                self.empty(pins_only=False)
        except BaseException:
            self.close()
            self._lock = old
            raise
        os.close(old)
        _log.warning("%s was deleted while in use, and has been made again.", self.path)
        self._marker, self.was_remade = {}, True

    def _make(self) -> None:
        new = [place for place in (self.path, *self.path.parents) if not place.exists()]
        if new:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        for place in new:
            with contextlib.suppress(PermissionError):
                database.sync_folder(place.parent)

    def empty(self, pins_only: bool) -> None:
        paths = [self.pins_path, *(() if pins_only else map(self.shard_path, self.shard_numbers()))]
        self.record_files(without=[path.name for path in paths])
        for path in paths:
            database.remove(path)
        self.sync()

    @property
    def roster(self) -> dict[str, Any]:
        roster = self._marker.get("roster")
        return roster if isinstance(roster, dict) else {}

    def record_roster(self, roster: dict[str, Any], cap_bytes: int) -> None:
        if roster != self.roster:
            self._write_marker((self._marker or self._new_marker(cap_bytes)) | {"roster": roster})

    def record_cap(self, cap_bytes: int, files: list[str] | None = None) -> None:
        """Lists the files too, since nothing else would show that one has gone missing."""
        files = self._filled_files() if files is None else files
        roster = {"roster": self.roster} if self.roster else {}
        self._write_marker(self._new_marker(cap_bytes) | {"files": files} | roster)

    def _new_marker(self, cap_bytes: int) -> dict[str, Any]:
        return {"format": 1, "cap_bytes": cap_bytes} | ({"format": FORMAT, "encrypted": True} if self.encrypted else {})

    def record_files(self, without: Container[str] | None = None) -> None:
        """Takes files off the list before they are removed. None is for all of them."""
        if isinstance(listed := self._marker.get("files"), list):
            kept = [] if without is None else [name for name in listed if name not in without]
            self._write_marker(self._marker | {"files": kept})

    def missing_files(self) -> list[str]:
        """Those that the marker lists, and that are gone or empty."""
        listed, filled = self._marker.get("files"), self._filled_files()
        return [str(name) for name in listed if name not in filled] if isinstance(listed, list) else []

    def _filled_files(self) -> list[str]:
        paths = (*map(self.shard_path, self.shard_numbers()), self.pins_path)
        return [path.name for path in paths if not database.is_blank(path)]

    def probe(self) -> None:
        """Raises if the folder takes no writes."""
        self._write_marker(self._marker, again=bool(self._marker))

    def _write_marker(self, marker: dict[str, Any], again: bool = False) -> None:
        if again or marker != self._marker:
            draft, text = self.path / f"{_MARKER}.new", json.dumps(marker) + "\n"
            with open(draft, "w") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path / _MARKER)
            self.sync()
            self._marker, self.marker_bytes = marker, len(text)

    def pins_file(self, encrypted: bool) -> Path:
        return self.path / _PINS[encrypted]

    def shard_path(self, number: int, encrypted: bool | None = None) -> Path:
        return self.path / f"{_STEM[self.encrypted if encrypted is None else encrypted]}-{number:04}.mdb"

    def shard_numbers(self, encrypted: bool | None = None) -> list[int]:
        names = filter(None, map(_SHARD.fullmatch, os.listdir(self.path)))
        return sorted(int(name[1]) for name in names if name[0] == self.shard_path(int(name[1]), encrypted).name)

    def file_bytes(self) -> int:
        total = 0
        with contextlib.suppress(OSError):
            for name in filter(_OURS.fullmatch, os.listdir(self.path)):
                with contextlib.suppress(OSError):
                    total += (self.path / name).stat().st_size
        return total

    def sync(self) -> None:
        database.sync_folder(self.path)

    def close(self) -> None:
        if self._lock is not None:
            # Closing alone would leave the lock with a child that was forked outside Python.
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            os.close(self._lock)
            self._lock = None
