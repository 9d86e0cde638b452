"""One LMDB file, opened only after its structure has been checked."""

import contextlib
import ctypes
import mmap
import os
import re
import time
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from pathlib import Path

import lmdb

from tierkv.disk.record import DamageError
from tierkv.disk.structure import PAGE_SIZES, Items, check_structure, page_bytes_of

PAGE_BYTES = min(mmap.PAGESIZE, PAGE_SIZES[-1])  # Of a new file. One from another machine has its own.
MAX_READERS = 126
LOCK_FILE_BYTES = 16384
_READER_SECONDS = 1.0
_WRITE_AND_WAIT = 7  # The three flags of sync_file_range.

# Errors that say the file is bad, not that the disk is full or failing.
CORRUPTION = (
    DamageError,
    lmdb.CorruptedError,
    lmdb.PageNotFoundError,
    lmdb.PanicError,
    lmdb.InvalidError,
    lmdb.IncompatibleError,
    lmdb.CursorFullError,
    lmdb.PageFullError,
    lmdb.VersionMismatchError,
)


class Room(IntEnum):
    """What a transaction must leave pages for. Even a removal needs some, so a file with none is stuck for good."""

    NONE = 0  # For a step that must be made, and cannot be split.
    TO_RECLAIM = 1
    TO_REMOVE = 2


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def remove(path: Path) -> None:
    for name in (path, Path(f"{path}-lock")):
        name.unlink(missing_ok=True)


def is_blank(path: Path) -> bool:
    """Whether a file is missing, or has at most its headers, as when a kill or a full disk cut its making short."""
    return not path.exists() or path.stat().st_size <= 2 * page_bytes_of(path)


class Database:
    """The file never grows past `max_bytes`. With `max_bytes` None it is opened only to be read."""

    def __init__(self, path: Path, max_bytes: int | None, live: bool = False) -> None:
        """`live` says that another process has checked the file and is writing to it."""
        self.path = path
        self.found: dict[bytes, Items] = {}  # What the check read, for whoever takes it.
        if max_bytes is not None and is_blank(path):
            path.unlink(missing_ok=True)
        elif not live:
            self.found = check_structure(path)
        if max_bytes is None:
            self.env = lmdb.open(str(path), subdir=False, readonly=True, lock=live, max_dbs=2)
        else:
            self.env = self._open_to_write(max_bytes)
        self.page_bytes: int = self.env.stat()["psize"]
        self._ballast = bytes(self.page_bytes // 2)  # Too large for a tree page, so it takes a page of its own.
        # About what a transaction on one record copies: a path in each tree. Larger files have deeper trees.
        self._path_pages = min(8 + (max_bytes or 0) // self.page_bytes // 64, 32)
        self.file = open(path, "rb")  # noqa: SIM115 (closed in close)
        self._length = 0
        self.check_file()

    def _open_to_write(self, max_bytes: int) -> lmdb.Environment:
        # LMDB maps its lock file, and a page of it with no room on the disk would be a SIGBUS. Give it room first.
        lock = os.open(f"{self.path}-lock", os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            os.posix_fallocate(lock, 0, LOCK_FILE_BYTES // 2)
        finally:
            os.close(lock)
        return lmdb.open(
            str(self.path),
            subdir=False,
            map_size=max_bytes - max_bytes % PAGE_BYTES,
            mode=0o600,
            max_dbs=2,
            max_readers=MAX_READERS,
            sync=False,
            readahead=False,
            lib_version=0,
        )

    def check_file(self) -> None:
        """Raises if the file was cut or deleted while open. Reading the map of a cut file would be fatal."""
        length = self._length
        status = os.fstat(self.file.fileno())
        if status.st_size < length or not status.st_nlink:
            raise DamageError(f"{self.path.name} was cut short or deleted while in use")
        self._length = max(self._length, status.st_size)

    def write(self, change: Callable[[lmdb.Transaction], object], leaving: Room) -> None:
        """Commits `change`, which may be run twice, or raises `MapFullError` if it would not leave that room."""
        try:
            self._write(change, leaving)
        except lmdb.MapFullError:
            self._reclaim()
            self._write(change, leaving)

    def _write(self, change: Callable[[lmdb.Transaction], object], leaving: Room) -> None:
        with self.env.begin(write=True) as txn:
            change(txn)
            # LMDB does not say how many pages it could still give out, so take them and give them back.
            trial = self.env.begin(write=True, parent=txn)
            try:
                for number in range(leaving * self._path_pages):
                    trial.put(b"\xff%c" % number, self._ballast)
            finally:
                trial.abort()

    def _reclaim(self) -> None:
        """Makes the pages freed so far fit for use. Raises if a reader goes on holding them."""
        self._wait_for_readers()
        # LMDB reuses the pages that a transaction freed only two transactions later. This is the one between.
        with contextlib.suppress(lmdb.MapFullError), self.env.begin(write=True) as txn:
            txn.put(b"nudge", b"")
            txn.delete(b"nudge")
        self._wait_for_readers()

    def _wait_for_readers(self) -> None:
        """Until none has an outdated view. A reader may be a visitor from another process, even a dead one."""
        latest, deadline = self.env.info()["last_txnid"], time.monotonic() + _READER_SECONDS
        self.env.reader_check()
        while any(int(view) < latest for view in re.findall(r" (\d+)$", self.env.readers(), re.MULTILINE)):
            if time.monotonic() > deadline:
                raise OSError(f"a slow reader holds the free pages of {self.path.name}")
            time.sleep(0.001)

    def drop_pages(self, start: int, end: int) -> None:
        """Only clean pages can be dropped. A failed write is still reported by `sync`, which has another descriptor."""
        file, span = self.file.fileno(), (ctypes.c_int64(start), ctypes.c_int64(end - start))
        _libc().sync_file_range(file, *span, _WRITE_AND_WAIT)
        os.posix_fadvise(file, start, end - start, os.POSIX_FADV_DONTNEED)

    def sync(self) -> None:
        self.env.sync(True)

    def close(self) -> None:
        with contextlib.suppress(lmdb.Error):
            self.env.close()
        self.file.close()

    def __del__(self) -> None:
        if hasattr(self, "file"):
            self.file.close()
