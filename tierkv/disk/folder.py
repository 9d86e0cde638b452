"""The cache folder: whose it is, which files it has, and the lock that gives it one owner."""

import contextlib
import errno
import fcntl
import json
import logging
import os
import re
import weakref
from functools import partial
from pathlib import Path

from tierkv.errors import FolderError

FORMAT = 1

_log = logging.getLogger("tierkv")
_MARKER, _LOCK, _PINS = "tierkv.json", "tierkv.lock", "pins.mdb"
_SHARD = re.compile(r"blocks-(\d{1,6})\.mdb")
_OURS = re.compile(r"tierkv\.(json|json\.new|lock|sock)|(pins|blocks-\d{1,6})\.mdb(-lock)?")
_HARMLESS = {"lost+found", ".DS_Store"}


class Folder:
    """An owner creates the folder if need be, and locks out all others. A visitor changes nothing."""

    def __init__(self, path: str | os.PathLike[str], owner: bool) -> None:
        self.path = Path(path).expanduser().absolute()
        self.pins_path = self.path / _PINS
        self.in_use = False  # For a visitor: whether it has an owner now.
        self._lock: int | None = None
        try:
            if owner and not self.path.exists():
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._check_files(owner)
            self.recorded_cap = self._read_marker()
            self._take_lock(owner)
        except OSError as error:
            raise FolderError(f"Cannot open {self.path} as a cache folder: {error.strerror}.") from None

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
                marker = json.loads(file.read(4096))
            if (version := int(marker["format"])) <= FORMAT:
                return int(marker["cap_bytes"])
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            _log.warning("%s is unreadable and is ignored.", self.path / _MARKER)
            return None
        raise FolderError(f"{self.path} has format {version}, and this tierkv reads up to {FORMAT}. Upgrade tierkv.")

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

    def record_cap(self, cap_bytes: int) -> None:
        if cap_bytes != self.recorded_cap:
            draft = self.path / f"{_MARKER}.new"
            draft.write_text(json.dumps({"format": FORMAT, "cap_bytes": cap_bytes}) + "\n")
            draft.replace(self.path / _MARKER)

    def shard_path(self, number: int) -> Path:
        return self.path / f"blocks-{number:04}.mdb"

    def shard_numbers(self) -> list[int]:
        names = (_SHARD.fullmatch(name) for name in os.listdir(self.path))
        return sorted(int(name[1]) for name in names if name and name[0] == self.shard_path(int(name[1])).name)

    def file_bytes(self) -> int:
        total = 0
        with contextlib.suppress(OSError):
            for name in filter(_OURS.fullmatch, os.listdir(self.path)):
                with contextlib.suppress(OSError):
                    total += (self.path / name).stat().st_size
        return total

    def sync(self) -> None:
        """Syncing a file does not sync its name, nor the removal of another."""
        descriptor = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno != errno.EINVAL:  # Some file systems have no such thing.
                raise
        finally:
            os.close(descriptor)

    def close(self) -> None:
        if self._lock is not None:
            # Closing alone would leave the lock with a child that was forked outside Python.
            fcntl.flock(self._lock, fcntl.LOCK_UN)
            os.close(self._lock)
            self._lock = None
