"""Checks an LMDB file before LMDB sees it. LMDB trusts its pages, so a cut or garbled file could kill the process.

Every page must be in one tree or else free, and every tree whole and in order. Only the headers of the pieces of
records are left for later: reading them all would take a seek for each 256 KiB of the cache.
"""

import contextlib
import errno
import os
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tierkv.disk import lmdb_pages
from tierkv.disk.record import DamageError
from tierkv.native.jit import Bytes, Numbers

NAMES, ENTRIES, PIECES = b"", b"entries", b"pieces"  # The first is the unnamed table, which lists the others.
PAGE_SIZES = (4096, 8192, 16384, 32768)  # A file keeps those of the kernel that it was made on, up to the last.
_META = struct.Struct("<Q2xH4xII16x48s48sQQ")
_TABLE = struct.Struct("<IHH5q")
_MAGIC, _META_PAGE, _INTEGER_KEYS, _NO_SUBDIR = 0xBEEFC0DE, 8, 8, 0x4000
_VISIT_SECONDS = 10
_MOST_UNWRITTEN = 2**20  # Pages past the end of the file. LMDB may free a new page without ever writing it.


class Table(NamedTuple):
    page_bytes: int  # Only in the table of free pages.
    flags: int
    depth: int
    branches: int
    leaves: int
    overflows: int
    items: int
    root: int

    @classmethod
    def of(cls, value: bytes) -> "Table":
        _require(len(value) == _TABLE.size, "a table's record has the wrong size")
        return cls(*_TABLE.unpack(value))


class Items(NamedTuple):
    """Each key and its value, end to end."""

    data: Bytes
    ends: Numbers
    key_sizes: Numbers
    flags: Numbers

    def pairs(self) -> Iterator[tuple[bytes, bytes]]:
        start, data = 0, self.data.data
        for end, key_size in zip(self.ends.tolist(), self.key_sizes.tolist(), strict=True):
            yield bytes(data[start : start + key_size]), bytes(data[start + key_size : end])
            start = end


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise DamageError(problem)


def require_sound(outcome: int, what: str) -> int:
    """Raises for what a loop over the pages found wrong."""
    if outcome == lmdb_pages.UNREADABLE:
        raise OSError(errno.EIO, f"{what} cannot be read")
    _require(outcome >= 0, f"{what} is garbled or cut short")
    return outcome


def _read_meta(file: int, number: int, page_bytes: int) -> tuple[int, int, Table, Table]:
    """The transaction, the last page, and the tables of free pages and of names."""
    data = os.pread(file, _META.size, number * page_bytes)
    _require(len(data) == _META.size, "it is cut short")
    own, flags, magic, version, free, main, last_page, transaction = _META.unpack(data)
    _require((own, flags, magic, version) == (number, _META_PAGE, _MAGIC, 1), "it is not a file of LMDB 0.9")
    _require(transaction % 2 == number or not transaction, "a transaction is in the wrong header")
    return transaction, last_page, Table.of(free), Table.of(main)


def _transactions(free: Items) -> list[int]:
    return [int.from_bytes(key, "little") for key, _ in free.pairs()]


class _Check:
    def __init__(self, file: int) -> None:
        self._file = file
        first = _read_meta(file, 0, 0)
        self._page_bytes = size = first[2].page_bytes
        _require(size in PAGE_SIZES, f"its pages have {size} bytes")
        second = _read_meta(file, 1, size)
        _require(second[2].page_bytes == size, "its headers differ")
        newer, self._older = (second, first) if second[0] > first[0] else (first, second)
        self._transaction, last_page, self._free, self._main = newer
        self._written = os.fstat(file).st_size // size
        _require(0 < last_page < self._written + _MOST_UNWRITTEN, "it is cut short")
        self._owned = np.zeros(last_page + 1, np.uint8)
        self._owned[:2] = 1

    def run(self) -> dict[bytes, Items]:
        found = {NAMES: (main := self._walk(self._main, "the table of names"))}
        for (name, value), flags in zip(main.pairs(), main.flags, strict=True):
            if flags == lmdb_pages.TABLE:
                found[name] = self._walk(Table.of(value), f"the table {name!r}", keep=name != PIECES)
                _require(lmdb_pages.TABLE not in found[name].flags, "a table lies in another")
        self._claim_free(free := self._walk(self._free, "the table of free pages", numeric=True))
        _require(self._owned.all(), "a page is neither in use nor free")
        self._check_order(free)
        return found

    def read(self, name: bytes) -> Items | None:
        main = self._walk(self._main, "the table of names")
        if name == NAMES:
            return main
        record = dict(main.pairs()).get(name)
        return self._walk(Table.of(record), f"the table {name!r}") if record else None

    def _check_order(self, free: Items) -> None:
        """A flipped bit in a header could make LMDB take the older one, and so quietly undo the last deletion.

        A transaction lists the pages that it freed under its number, and only one that starts a tree frees none.
        """
        older, _, older_free, _ = self._older
        problem = "its headers are out of order"
        _require(older == max(0, self._transaction - 1), problem)
        _require(all(latest >= older for latest in _transactions(free)[-1:]), problem)
        self._owned = np.zeros(self._written, np.uint8)
        try:
            freed_before = _transactions(self._walk(older_free, "the older table of free pages", numeric=True))
        except DamageError:
            return  # Nothing else will read it.
        _require(max(freed_before, default=0) <= older, problem)

    def _walk(self, table: Table, what: str, numeric: bool = False, keep: bool = True) -> Items:
        _require(table.flags == (_INTEGER_KEYS | _NO_SUBDIR if numeric else 0), f"{what} has the wrong flags")
        numbers = np.array(table[2:], np.int64)
        nbytes = (table.leaves + table.overflows) * self._page_bytes
        possible = min(table[2:7]) >= 0 and 8 * table.items <= nbytes <= self._written * self._page_bytes
        _require(possible and table.depth <= lmdb_pages.MOST_DEPTH, f"{what} has impossible counts")
        data = np.empty(nbytes + lmdb_pages.HEADER if keep else 0, np.uint8)
        items = np.zeros((table.items if keep else 0, 3), np.int64)
        if table.depth or table.root != -1:
            _require(table.depth and table.root >= 0, f"{what} has no root")
            path = np.zeros((table.depth + 1, self._page_bytes + lmdb_pages.PADDING), np.uint8)
            require_sound(
                lmdb_pages.walk(self._file, numbers, numeric, self._owned[: self._written], path, data, items), what
            )
        _require(not numbers[1:5].any(), f"{what} has the wrong counts")
        return Items(data, *items.T)

    def _claim_free(self, free: Items) -> None:
        _require(lmdb_pages.TABLE not in free.flags, "a table lies in another")
        for key, value in free.pairs():
            _require(0 < int.from_bytes(key, "little") <= self._transaction, "pages were freed in no transaction")
            _require(value and len(value) % 8 == 0, "a list of free pages is cut short")
            count, numbers = int.from_bytes(value[:8], "little"), np.frombuffer(value, np.uint64)[1:]
            in_order = count == numbers.size and (numbers[1:] < numbers[:-1]).all()
            _require(in_order and (numbers < self._owned.size).all(), "a list of free pages is garbled")
            _require(not self._owned[numbers].any(), "a page is both in use and free")
            self._owned[numbers] = 1


def check_structure(path: Path) -> dict[bytes, Items]:
    """Raises DamageError, or returns what each named table holds. That of the pieces is left empty."""
    with open(path, "rb") as file:
        return _Check(file.fileno()).run()


def read_table(path: Path, name: bytes) -> Items | None:
    """One table of a file that its owner may be writing to. A walk that two commits overtook is made again."""
    deadline, page_bytes = time.monotonic() + _VISIT_SECONDS, page_bytes_of(path)

    def commits(file: int) -> int:
        return max(_read_meta(file, number, page_bytes)[0] for number in range(2))

    with open(path, "rb") as file:
        while time.monotonic() < deadline:
            before = commits(file.fileno())
            try:
                items = _Check(file.fileno()).read(name)
                if commits(file.fileno()) <= before + 1:
                    return items
            except DamageError:
                if commits(file.fileno()) == before:
                    raise
    raise OSError(errno.EBUSY, "It changes faster than it can be read")


def page_bytes_of(path: Path) -> int:
    """The size of a file's own pages, or the least there is if its header does not say."""
    with open(path, "rb") as file, contextlib.suppress(DamageError):
        if (size := _read_meta(file.fileno(), 0, 0)[2].page_bytes) in PAGE_SIZES:
            return size
    return PAGE_SIZES[0]


def main_table_bytes(path: Path) -> int:
    """What the pages of the unnamed table take, by the first header, which may be one transaction behind."""
    with open(path, "rb") as file:
        _, _, free, main = _read_meta(file.fileno(), 0, 0)
        return min((main.branches + main.leaves + main.overflows) * free.page_bytes, os.fstat(file.fileno()).st_size)
