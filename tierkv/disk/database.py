"""One LMDB file, opened only after its structure has been checked.

LMDB has the file open only while it is being written, and with no lock file. All reading is by plain reads. So an idle
file costs no descriptor and no map, and a stalled or dead disk cannot reach a reader through a page fault.
"""

import contextlib
import ctypes
import errno
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from functools import cache
from pathlib import Path
from typing import NamedTuple

import lmdb

from tierkv.disk.record import DamageError
from tierkv.disk.structure import NAMES, PAGE_SIZES, Items, Table, check_structure, page_bytes_of, read_table

PAGE_BYTES = min(mmap.PAGESIZE, PAGE_SIZES[-1])  # Of a new file. One from another machine has its own.
_PUNCH_HOLE = 3  # With the flag that keeps the file's size.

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


class View(NamedTuple):
    """The record of each named table after some commit. Its pages stay as they are until two more have been made."""

    commits: int
    tables: dict[bytes, bytes]

    def table(self, name: bytes) -> Table:
        return Table.of(self.tables[name]) if name in self.tables else Table(0, 0, 0, 0, 0, 0, 0, -1)


class Descriptors:
    """Two for one file, which close with the last reference. The second bypasses the page cache where that can be."""

    file = direct = -1

    def __init__(self, path: Path, flags: int = os.O_RDONLY) -> None:
        self.file = self.direct = os.open(path, flags)
        with contextlib.suppress(OSError):
            self.direct = os.open(path, flags | os.O_DIRECT)

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        for descriptor in {self.file, self.direct} - {-1}:
            close(descriptor)


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@contextlib.contextmanager
def unreadable_is_damage() -> Iterator[None]:
    """Else one bad sector would stop every opening or removal, and so every write, for good."""
    try:
        yield
    except OSError as error:
        if error.errno != errno.EIO:
            raise
        raise DamageError(str(error)) from None


def remove(path: Path) -> None:
    for name in (path, Path(f"{path}-lock")):
        name.unlink(missing_ok=True)


def sync_folder(path: Path) -> None:
    """Syncing a file does not sync its name, nor the removal of another."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems have no such thing.
            raise
    finally:
        os.close(descriptor)


def punch_hole(descriptor: int, start: int, nbytes: int) -> None:
    """Gives a part of a file back to the file system, if that can take it."""
    _libc().fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(nbytes))


def is_blank(path: Path) -> bool:
    """Whether a file is missing, or has at most its headers, as when a kill or a full disk cut its making short."""
    length = path.stat().st_size if path.exists() else 0
    return not length or (length <= 2 * PAGE_SIZES[-1] and length <= 2 * page_bytes_of(path))


class KeptOpen:
    """The few files that one writer changed last. Opening a file costs about as much as a small commit."""

    def __init__(self, most: int = 4) -> None:
        self._most = most
        self._open: dict[Database, tuple[int, lmdb.Environment]] = {}

    def take(self, database: "Database", max_bytes: int) -> lmdb.Environment | None:
        size, env = self._open.pop(database, (0, None))
        if env and size != max_bytes:
            env.close()
        return env if size == max_bytes else None

    def keep(self, database: "Database", max_bytes: int, env: lmdb.Environment) -> None:
        self._open[database] = max_bytes, env
        self.close(all_but=self._most)

    def close(self, all_but: int = 0) -> None:
        while len(self._open) > all_but:
            self._open.pop(next(iter(self._open)))[1].close()


class Database:
    """The file never grows past `max_bytes`, which may change between writes. With None it is only to be read.

    One thread at a time may write. Each commit is synced before it counts, so a power cut undoes none.
    """

    def __init__(self, path: Path, max_bytes: int | None, tables: Sequence[bytes] = (), live: bool = False) -> None:
        """`live` says that another process has checked the file and is writing to it."""
        self.path, self.max_bytes, self._tables = path, max_bytes, tables
        self.found: dict[bytes, Items] = {}  # What the check read, for whoever takes it.
        self.view, self.page_bytes, self.length = View(0, {}), PAGE_BYTES, 0
        self.kept = KeptOpen(0)
        self.attempts = self._inode = 0  # A commit that seems to fail may have been made all the same.
        self._is_named = self._is_sure = True
        if max_bytes is not None and is_blank(path):
            remove(path)
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
            self._is_named = False
        elif not live:
            self.found, self.page_bytes = check_structure(path), page_bytes_of(path)
            self.view = View(0, {name: value for name, value in self.found[NAMES].pairs() if name in self.found})
            if max_bytes is not None:  # Earlier versions kept a table of readers.
                Path(f"{path}-lock").unlink(missing_ok=True)
        self.check_file()

    @property
    def is_filled(self) -> bool:
        return self.length > 2 * self.page_bytes

    def check_file(self, descriptor: int | None = None) -> None:
        """Raises if the file was cut, deleted or replaced while in use. LMDB would not survive a cut one."""
        length = self.length
        try:
            status = os.stat(self.path if descriptor is None else descriptor)
        except (FileNotFoundError, NotADirectoryError):
            raise DamageError(f"{self.path.name} was deleted while in use") from None
        self._inode = self._inode or status.st_ino
        if status.st_size < length or status.st_ino != self._inode:
            raise DamageError(f"{self.path.name} was cut short or replaced while in use")
        self.length = max(self.length, status.st_size)

    def open(self, flags: int = os.O_RDONLY) -> Descriptors:
        try:
            opened = Descriptors(self.path, flags)
        except (FileNotFoundError, NotADirectoryError):
            raise DamageError(f"{self.path.name} was deleted while in use") from None
        self.check_file(opened.file)
        return opened

    def items(self, table: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The keys and values of a table as it is now, even while another thread or process writes."""
        found = None if is_blank(self.path) else read_table(self.path, table)
        return found.pairs() if found else iter(())

    def write(self, change: Callable[..., object], leaving: Room) -> None:
        """Commits `change`, or raises `MapFullError` if it would not leave that room.

        `change` is given the transaction and each named table, and may be run twice.
        """
        try:
            self._write(change, leaving)
        except lmdb.MapFullError:
            # LMDB reuses the pages that a transaction freed only two transactions later. This is the one between.
            with contextlib.suppress(lmdb.MapFullError):
                self._write(lambda txn, *_: txn.put(b"nudge", b"") and txn.delete(b"nudge"), Room.NONE)
            self._write(change, leaving)

    def _write(self, change: Callable[..., object], leaving: Room) -> None:
        with self._environment() as env:
            if not self._is_sure:
                with env.begin() as txn:
                    self.view = View(self.view.commits + 1, self._table_records(txn))
            with env.begin(write=True) as txn:
                change(txn, *(env.open_db(name, txn=txn) for name in self._tables))
                self._require_room(env, txn, leaving)
                self._is_sure = False
                self.attempts += 1
            with env.begin() as txn:
                self.view, self._is_sure = View(self.view.commits + 1, self._table_records(txn)), True
        self.check_file()
        if not self._is_named:
            sync_folder(self.path.parent)
            self._is_named = True

    def _table_records(self, txn: lmdb.Transaction) -> dict[bytes, bytes]:
        return {name: bytes(record) for name in self._tables if (record := txn.get(name))}

    @contextlib.contextmanager
    def _environment(self) -> Iterator[lmdb.Environment]:
        assert self.max_bytes is not None
        self.check_file()
        if self.length and not self.is_filled:  # Its making was cut short.
            os.truncate(self.path, 0)
            self.length = 0
        size = max(self.max_bytes - self.max_bytes % PAGE_BYTES, PAGE_BYTES)
        env = self.kept.take(self, size) or self._open_to_write(size)
        try:
            yield env
        except BaseException:
            env.close()
            raise
        self.kept.keep(self, size, env)

    def _open_to_write(self, size: int) -> lmdb.Environment:
        """It first reads from the device itself. A dead one then gives an error, and not a signal in LMDB's map."""
        opened = self.open()
        try:
            os.preadv(opened.direct, [mmap.mmap(-1, self.page_bytes)], 0)
        except OSError as error:
            if error.errno != errno.EINVAL:  # The device has larger blocks than the file's pages.
                raise
        return lmdb.open(
            str(self.path), size, subdir=False, lock=False, readahead=False, mode=0o600, max_dbs=2, lib_version=0
        )

    def _require_room(self, env: lmdb.Environment, txn: lmdb.Transaction, leaving: Room) -> None:
        """LMDB does not say how many pages it could still give out, so this takes them and gives them back."""
        assert self.max_bytes is not None
        # About what a transaction on one record copies: a path in each tree. Larger files have deeper trees.
        path_pages = min(8 + self.max_bytes // self.page_bytes // 64, 32)
        ballast = bytes(self.page_bytes // 2)  # Too large for a tree page, so it takes a page of its own.
        trial = env.begin(write=True, parent=txn)
        try:
            for number in range(leaving * path_pages):
                trial.put(b"\xff%c" % number, ballast)
        finally:
            trial.abort()
