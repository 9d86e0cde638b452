"""One file of records, under serial numbers.

Serial numbers, not block keys, name the records: a batch then lands on a few neighbouring tree pages, and the
removal of an old record can never hit a newer one of the same block.
"""

import contextlib
import os
import weakref
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lmdb
import numpy as np

from tierkv.disk import pieces
from tierkv.disk.database import PAGE_BYTES, Database, Room
from tierkv.disk.listing import NAME_BYTES, Listing, list_entries
from tierkv.disk.lmdb_pages import HEADER, PADDING
from tierkv.disk.pieces import PIECE_BYTES
from tierkv.disk.record import DamageError, Entry, pack_entry, unpack_entry
from tierkv.disk.sealing import KEY_ID_BYTES, Seals
from tierkv.disk.structure import PIECES, Table, require_sound
from tierkv.disk.workers import Scratch
from tierkv.keys import Kind
from tierkv.native.jit import Bytes, Numbers

_ENTRY_BYTES = 96
_NODE_BYTES = 32


def footprints(record_bytes: Any, name_bytes: Any, seals: Seals) -> Any:
    """The bytes of file that records take. What lives in tree pages counts double, as they may be half empty."""
    whole, rest = divmod(record_bytes, PIECE_BYTES)
    is_large = rest >= PAGE_BYTES // 2 - _NODE_BYTES
    pages = is_large * ((rest + HEADER - 1) // PAGE_BYTES + 1)
    in_tree = rest - is_large * rest + (whole + 1) * _NODE_BYTES + _ENTRY_BYTES + seals.value_extra + name_bytes
    return whole * (PIECE_BYTES + HEADER) + pages * PAGE_BYTES + 2 * in_tree


def footprint(record_bytes: int, kind: Kind, seals: Seals) -> int:
    return int(footprints(record_bytes, len(kind.model) + len(kind.tenant), seals))


def _name(serial: int) -> bytes:
    return serial.to_bytes(NAME_BYTES, "big")


class Located(NamedTuple):
    """Where some records lie, as `pieces.locate` says. It holds their `shard`, which keeps the descriptors open."""

    file: int
    direct: int
    page_bytes: int
    found: Numbers
    ends: Numbers
    tails: Bytes
    shard: object

    @classmethod
    def nowhere(cls) -> "Located":
        return cls(
            -1, -1, PAGE_BYTES, np.zeros((0, 2), np.int64), np.zeros((0, 2), np.int64), np.zeros((0, 0), np.uint8), None
        )

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self[:-1]

    @property
    def largest(self) -> int:
        """At least the bytes of any of the records."""
        return int(np.diff(self.ends).max(initial=1)) * PIECE_BYTES

    def room_for(self, record_bytes: int) -> int:
        return record_bytes + (record_bytes // PIECE_BYTES + 1) * (self.page_bytes + HEADER)

    def sound_pieces(self) -> Numbers:
        require_sound(int(self.ends.min(initial=0)), "a tree")
        return self.found


class Shard:
    """Any thread may read. One thread writes."""

    def __init__(self, path: Path, max_bytes: int | None, seals: Seals, live: bool = False) -> None:
        self.database = Database(path, max_bytes, live)
        self.seals = seals
        self.keys_needed: Counter[bytes] = Counter()  # By the entries read so far.
        self._env = self.database.env
        try:
            self._entries = self._env.open_db(b"entries", create=max_bytes is not None)
            self._pieces = self._env.open_db(PIECES, create=max_bytes is not None)
        except BaseException:
            self.database.close()
            raise
        self.used = 0
        self.last_serial = 0
        self._page_bytes = self.database.page_bytes
        self._direct = self.database.file.fileno()
        self._close_direct: Callable[[], object] = lambda: None
        with contextlib.suppress(OSError):  # Some file systems have no direct reads.
            self._direct = os.open(path, os.O_RDONLY | os.O_DIRECT)
            self._close_direct = weakref.finalize(self, os.close, self._direct)
            self._close_direct.atexit = False  # A store may still read while it closes at exit.

    def scan(self) -> Generator[tuple[int, Entry | None], None, None]:
        """Every serial with its entry, or with None if that is damaged."""
        kinds: dict[tuple[bytes, int], Kind] = {}
        with self._env.begin(db=self._entries) as txn:
            for name, value in txn.cursor():
                try:
                    entry = unpack_entry(self.seals.open_value(b"entry", name, value, self.keys_needed)[0], kinds)
                except DamageError:
                    entry = None
                yield int.from_bytes(name, "big"), entry

    def take_listing(self) -> tuple[list[Listing], list[int]]:
        """The sound entries that the file had when it was opened, and the serials of the others. Only once."""
        items = self.database.found.pop(b"entries", None)
        return list_entries(items, self.seals, self.keys_needed) if items else ([], [])

    def locate(self, serials: Sequence[int]) -> Located:
        """The records stay where they are until they are removed, and the tree for as long as the transaction lasts."""
        self.database.check_file()
        file, numbers, rows = self.database.file.fileno(), np.array(serials, np.int64), 40 * len(serials) + 64
        ends, tails = np.empty((len(serials), 2), np.int64), np.empty((len(serials), self._page_bytes), np.uint8)
        with self._env.begin() as txn:
            table = Table.of(bytes(txn.get(PIECES, b"")))
            path = np.zeros((table.depth, self._page_bytes + PADDING), np.uint8)
            while True:
                found = np.empty((rows, 2), np.int64)
                if (count := pieces.locate(file, table.root, path, numbers, found, ends, tails)) < rows:
                    return Located(file, self._direct, self._page_bytes, found[:count], ends, tails, self)
                rows *= 8

    def read(self, serial: int, most_bytes: int, scratch: Scratch) -> Bytes:
        """Reads one record into `scratch`, for the tools. No one may remove the record meanwhile."""
        where = self.locate([serial])
        out = scratch(where.room_for(most_bytes))
        return out[HEADER:][
            : require_sound(pieces.fetch(*where[:3], where.sound_pieces(), where.tails[0], out), "a piece")
        ]

    def _check_headers(self, serials: Sequence[int]) -> None:
        try:
            found, spare = self.locate(serials).sound_pieces(), np.empty(HEADER + PADDING, np.uint8)
            outcome = pieces.check_headers(self.database.file.fileno(), self._page_bytes, found, spare)
            require_sound(outcome, "the header of a piece")
        except OSError as error:  # Else one bad sector would stop every removal, and so every write, for good.
            raise DamageError(str(error)) from None

    def add(self, records: Sequence[tuple[Entry, Bytes]]) -> range:
        """Writes all or none, and returns their serials."""
        serials = range(self.last_serial + 1, self.last_serial + 1 + len(records))
        self._check_headers(serials)  # Of pieces that have lost their entry, and are about to be replaced.

        def put(txn: lmdb.Transaction) -> None:
            for serial, (entry, record) in zip(serials, records, strict=True):
                name = _name(serial)
                value = self.seals.seal_value(b"entry", name, pack_entry(entry), record[:KEY_ID_BYTES].tobytes())
                txn.put(name, value, db=self._entries)
                for number, start in enumerate(range(0, record.size, PIECE_BYTES)):
                    piece = record.data[start : start + PIECE_BYTES]
                    txn.put(name + number.to_bytes(2, "big"), piece, db=self._pieces)

        self.database.write(put, Room.TO_REMOVE)
        self.last_serial += len(records)
        self.database.check_file()
        return serials

    def drop_pages(self, serials: Sequence[int]) -> None:
        """Waits until the part of the file that has these records is written out, and takes it from the page cache."""
        found = self.locate(serials).sound_pieces()
        if (starts := found[found[:, 0] > 0, 0] * self._page_bytes).size:
            self.database.drop_pages(int(starts.min()), int(starts.max()) + HEADER + PIECE_BYTES)

    def remove(self, serials: Sequence[int]) -> None:
        self._check_headers(serials)
        delete = partial(self._delete, [_name(serial) for serial in serials])
        if len(serials) > 1:
            return self.database.write(delete, Room.TO_RECLAIM)
        try:
            self.database.write(delete, Room.NONE)
        except lmdb.MapFullError:
            # The list of the pages that a large record frees needs a run of free pages itself. That of a piece does
            # not. The entry goes last, so that a kill leaves no piece without one.
            for number in reversed(range(len(self.locate(serials).sound_pieces()))):
                self.database.write(partial(self._delete_piece, _name(serials[0]), number), Room.NONE)
            self.database.write(delete, Room.NONE)

    def _delete(self, names: list[bytes], txn: lmdb.Transaction) -> None:
        for name in names:
            txn.delete(name, db=self._entries)
            number = 0
            while self._delete_piece(name, number, txn):
                number += 1

    def _delete_piece(self, name: bytes, number: int, txn: lmdb.Transaction) -> bool:
        return txn.delete(name + number.to_bytes(2, "big"), db=self._pieces)

    def mark_used(self, uses: Sequence[tuple[int, bool, float]]) -> None:
        """Rewrites the priority and time of use of each serial."""

        def rewrite(txn: lmdb.Transaction) -> None:
            for serial, low, used_at in uses:
                name = _name(serial)
                try:
                    value = bytes(txn.get(name, b"", db=self._entries))
                    body, key_id = self.seals.open_value(b"entry", name, value, self.keys_needed)
                    old = unpack_entry(body, {})
                except DamageError:
                    continue  # The next scan counts it.
                entry = Entry(old.key, old.parent, old.kind, old.end, low, used_at, old.record_bytes)
                txn.put(name, self.seals.seal_value(b"entry", name, pack_entry(entry), key_id), db=self._entries)

        self.database.check_file()
        self.database.write(rewrite, Room.TO_RECLAIM)

    def close(self) -> None:
        self._close_direct()
        self.database.close()


def warm_up() -> None:
    """Loads or compiles the loops now, so that no request waits for them."""
    where = Located.nowhere()
    pieces.locate(-1, -1, where.tails, np.zeros(0, np.int64), where.found, where.ends, where.tails)
    pieces.check_headers(-1, PAGE_BYTES, where.found, np.zeros(0, np.uint8))
