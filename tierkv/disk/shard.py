"""One file of records, under serial numbers.

Serial numbers, not block keys, name the records: a batch then lands on a few neighbouring tree pages, and the
removal of an old record can never hit a newer one of the same block. A record that replaces another takes its serial.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import lmdb
import numpy as np

from tierkv.disk import pieces
from tierkv.disk.database import PAGE_BYTES, Database, Room, punch_hole, unreadable_is_damage
from tierkv.disk.listing import NAME_BYTES, Listing, list_entries
from tierkv.disk.lmdb_pages import HEADER, PADDING
from tierkv.disk.overwriting import Piece, overwrite
from tierkv.disk.pieces import PIECE_BYTES
from tierkv.disk.record import DamageError, Entry, pack_entry, unpack_entry, vacant_entry
from tierkv.disk.sealing import KEY_ID_BYTES, Seals
from tierkv.disk.structure import ENTRIES, PIECES, require_sound
from tierkv.disk.workers import Scratch, Workers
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


def _cut(record: Bytes) -> list[Bytes]:
    return [record[start : start + PIECE_BYTES] for start in range(0, record.size, PIECE_BYTES)]


class Located(NamedTuple):
    """Where some records lie, as `pieces.locate` says. `holder` keeps the descriptors open."""

    file: int
    direct: int
    page_bytes: int
    found: Numbers
    ends: Numbers
    tails: Bytes
    holder: object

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


def read_record(where: Located, most_bytes: int, scratch: Scratch) -> Bytes:
    """The one record that was located, as it is stored."""
    out = scratch(where.room_for(min(most_bytes, where.largest)))
    return out[HEADER:][: require_sound(pieces.fetch(*where[:3], where.sound_pieces(), where.tails[0], out), "a piece")]


class Shard:
    """Any thread may read. One thread at a time writes."""

    def __init__(self, path: Path, max_bytes: int | None, seals: Seals, live: bool = False) -> None:
        self.database = Database(path, max_bytes, (ENTRIES, PIECES), live)
        self.seals = seals
        self.keys_needed: Counter[bytes] = Counter()  # By the entries read so far.
        self.used = 0
        self.last_serial = 0
        self.is_retired = False  # Then the room of removed records goes back to the file system, for their new files.
        self._page_bytes = self.database.page_bytes

    def scan(self) -> Iterator[tuple[int, Entry | None]]:
        """Every serial with its entry, or with None if that is damaged."""
        kinds: dict[tuple[bytes, int], Kind] = {}
        for name, value in self.database.items(ENTRIES):
            try:
                entry = unpack_entry(self.seals.open_value(b"entry", name, value, self.keys_needed)[0], kinds)
            except DamageError:
                entry = None
            yield int.from_bytes(name, "big"), entry

    def take_listing(self) -> tuple[list[Listing], list[int]]:
        """The sound entries that the file had when it was opened, and the serials of the others. Only once."""
        items = self.database.found.pop(ENTRIES, None)
        return list_entries(items, self.seals, self.keys_needed) if items else ([], [])

    def locate(self, serials: Sequence[int]) -> Located:
        """The records stay where they are until they are removed. A search that the writer overtook is made again."""
        opened, numbers, rows = self.database.open(), np.array(serials, np.int64), 40 * len(serials) + 64
        ends, tails = np.empty((len(serials), 2), np.int64), np.empty((len(serials), self._page_bytes), np.uint8)
        while True:
            table = (view := self.database.view).table(PIECES)
            path, found = np.zeros((table.depth, self._page_bytes + PADDING), np.uint8), np.empty((rows, 2), np.int64)
            if (count := pieces.locate(opened.file, table.root, path, numbers, found, ends, tails)) == rows:
                rows *= 8
            elif self.database.view.commits <= view.commits + 1:
                return Located(opened.file, opened.direct, self._page_bytes, found[:count], ends, tails, opened)

    def read(self, serial: int, most_bytes: int, scratch: Scratch) -> Bytes:
        """Reads one record into `scratch`, for the tools. No one may remove the record meanwhile."""
        return read_record(self.locate([serial]), most_bytes, scratch)

    def _sound(self, serials: Sequence[int]) -> Located:
        with unreadable_is_damage():
            (where := self.locate(serials)).sound_pieces()
        return where

    def _check_headers(self, where: Located, found: Numbers) -> None:
        """Of pieces that LMDB is about to free."""
        with unreadable_is_damage():
            outcome = pieces.check_headers(where.file, self._page_bytes, found, np.empty(HEADER + PADDING, np.uint8))
            require_sound(outcome, "the header of a piece")

    def _put_entry(self, txn: lmdb.Transaction, entries: Any, serial: int, entry: Entry, key_id: bytes = b"") -> None:
        name = _name(serial)
        txn.put(name, self.seals.seal_value(b"entry", name, pack_entry(entry), key_id), db=entries)

    def add(self, records: Sequence[tuple[Entry, Bytes]]) -> range:
        """Writes all or none, and returns their serials."""
        serials = range(self.last_serial + 1, self.last_serial + 1 + len(records))
        where = self._sound(serials)  # Pieces that have lost their entry, or those of a commit that seemed to fail.
        self._put(serials, records, where, set(), [])
        self.last_serial += len(records)
        return serials

    def replace(self, serials: Sequence[int], records: Sequence[tuple[Entry, Bytes]], helpers: Workers) -> None:
        """Puts records in the place of others. If it raises, those must still be removed.

        The old entries are first made orphans, so that a crash leaves nothing that could be taken for a block.
        """
        where, overwritten, rows = self._sound(serials), list[Piece](), set[int]()
        last_page = self.database.length // self._page_bytes
        for (_, record), (start, end) in zip(records, where.ends.tolist(), strict=True):
            for row, (first, size), piece in zip(
                range(start, end), where.found[start:end].tolist(), _cut(record), strict=False
            ):
                if size == piece.size >= pieces.DIRECT_BYTES and 2 <= first < last_page - size // self._page_bytes:
                    overwritten.append((first, piece))
                    rows.add(row)

        def make_orphans(txn: lmdb.Transaction, entries: Any, _: Any) -> None:
            for serial, (start, end) in zip(serials, where.ends.tolist(), strict=True):
                self._put_entry(txn, entries, serial, vacant_entry(int(where.found[start:end, 1].sum())))

        self.database.write(make_orphans, Room.TO_RECLAIM)
        writes = overwrite(self.database.open(os.O_WRONLY), self._page_bytes, overwritten, helpers)
        try:
            self._put(serials, records, where, rows, writes)
        finally:
            wait(writes)

    def _put(
        self,
        serials: Sequence[int],
        records: Sequence[tuple[Entry, Bytes]],
        old: Located,
        overwritten: Set[int],
        writes: list[Future[None]],
    ) -> None:
        """`overwritten` has the rows of the `old` pieces that `writes` are replacing. LMDB is given the rest."""
        self._check_headers(old, np.delete(old.found, list(overwritten), axis=0))

        def put(txn: lmdb.Transaction, entries: Any, parts: Any) -> None:
            for serial, (entry, record), (start, end) in zip(serials, records, old.ends.tolist(), strict=True):
                self._put_entry(txn, entries, serial, entry, record[:KEY_ID_BYTES].tobytes())
                name, cut = _name(serial), _cut(record)
                for number, piece in enumerate(cut):
                    if start + number >= end or start + number not in overwritten:
                        txn.put(name + number.to_bytes(2, "big"), piece.data, db=parts)
                for number in range(len(cut), end - start):
                    _delete_piece(name, number, txn, entries, parts)
            for write in writes:
                write.result()

        self.database.write(put, Room.TO_REMOVE)
        if any(record.size >= pieces.DIRECT_BYTES for _, record in records):
            with contextlib.suppress(OSError):
                self._drop_pages(serials, set(old.found[list(overwritten), 0].tolist()))

    def _drop_pages(self, serials: Sequence[int], uncached: Set[int]) -> None:
        """Takes these records from the page cache. Their reads will be direct, so they would only crowd it."""
        where, spans = self.locate(serials), list[list[int]]()
        for first, size in sorted(where.sound_pieces().tolist()):
            if first and first not in uncached:
                start, end = first * self._page_bytes, first * self._page_bytes + HEADER + size
                if not spans or start > spans[-1][1] + pieces.STRIDE:
                    spans.append([start, end])
                spans[-1][1] = end + -end % self._page_bytes
        for start, end in spans:
            os.posix_fadvise(where.file, start, end - start, os.POSIX_FADV_DONTNEED)

    def remove(self, serials: Sequence[int]) -> None:
        where = self._sound(serials)
        self._check_headers(where, found := where.found)
        self._remove(serials)
        if self.is_retired and (runs := found[found[:, 0] > 0].tolist()):
            opened = self.database.open(os.O_WRONLY)
            for first, size in runs:
                punch_hole(opened.file, first * self._page_bytes, size + HEADER)

    def _remove(self, serials: Sequence[int]) -> None:
        delete = partial(_delete, [_name(serial) for serial in serials])
        if len(serials) > 1:
            return self.database.write(delete, Room.TO_RECLAIM)
        try:
            self.database.write(delete, Room.NONE)
        except lmdb.MapFullError:
            # The list of the pages that a large record frees needs a run of free pages itself. That of a piece does
            # not. The entry goes last, so that a kill leaves no piece without one.
            for number in reversed(range(len(self.locate(serials).sound_pieces()))):
                self.database.write(partial(_delete_piece, _name(serials[0]), number), Room.NONE)
            self.database.write(delete, Room.NONE)

    def mark_used(self, uses: Sequence[tuple[int, bool, float]]) -> None:
        """Rewrites the priority and time of use of each serial."""

        def rewrite(txn: lmdb.Transaction, entries: Any, _: Any) -> None:
            for serial, low, used_at in uses:
                name = _name(serial)
                try:
                    value = bytes(txn.get(name, b"", db=entries))
                    body, key_id = self.seals.open_value(b"entry", name, value, self.keys_needed)
                    old = unpack_entry(body, {})
                except DamageError:
                    continue  # The next scan counts it.
                entry = Entry(old.key, old.parent, old.kind, old.end, low, used_at, old.record_bytes)
                self._put_entry(txn, entries, serial, entry, key_id)

        self.database.write(rewrite, Room.TO_RECLAIM)


def _delete(names: list[bytes], txn: lmdb.Transaction, entries: Any, parts: Any) -> None:
    for name in names:
        txn.delete(name, db=entries)
        number = 0
        while _delete_piece(name, number, txn, entries, parts):
            number += 1


def _delete_piece(name: bytes, number: int, txn: lmdb.Transaction, _: Any, parts: Any) -> bool:
    return txn.delete(name + number.to_bytes(2, "big"), db=parts)


def warm_up() -> None:
    """Loads or compiles the loops now, so that no request waits for them."""
    where = Located.nowhere()
    pieces.locate(-1, -1, where.tails, np.zeros(0, np.int64), where.found, where.ends, where.tails)
    pieces.check_headers(-1, PAGE_BYTES, where.found, np.zeros(0, np.uint8))
