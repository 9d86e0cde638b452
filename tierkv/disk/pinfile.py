"""Pins on disk."""

import contextlib
import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import lmdb

from tierkv.disk import database
from tierkv.disk.database import PAGE_BYTES, Database, Room
from tierkv.disk.record import DamageError
from tierkv.disk.sealing import Seals
from tierkv.disk.structure import NAMES, main_table_bytes, page_bytes_of

_log = logging.getLogger("tierkv")
_BATCH = 64
_SPARE_PAGES = 20  # For the copies that a transaction makes of the pages that it changes.
_HASH = re.compile("([0-9a-f]{2})+")


@dataclass(frozen=True)
class PinRecord:
    """Hashes are in hex and times on the wall clock. With neither `sliding` nor `until`, the pin does not end."""

    layout: str
    tips: list[str]
    tier: str | None
    pinned_at: float
    sliding: float | None
    until: float | None

    def is_plausible(self) -> bool:
        hashes = [self.layout, *self.tips]
        times = [self.pinned_at, *(time for time in (self.sliding, self.until) if time is not None)]
        return (
            len(hashes) > 1
            and all(map(_HASH.fullmatch, hashes))
            and self.tier in (None, "gpu", "host", "disk")
            and all(type(time) in (int, float) and math.isfinite(time) for time in times)
            and (self.sliding is None or self.sliding > 0)
        )


def pin_footprint(pins: int, tips: int) -> int:
    """The bytes of file to allow for pins, whose tree pages may be only a third full."""
    return 3 * (240 * pins + 36 * tips)


def needed_bytes(path: Path) -> int:
    """What a file must be allowed, however low the cap. With just its present size, no pin might be removed."""
    if not path.exists():
        return 0
    try:
        used, page_bytes = main_table_bytes(path), page_bytes_of(path)
    except (DamageError, OSError):
        used, page_bytes = 0, PAGE_BYTES  # Loading it will tell.
    return max(path.stat().st_size, used + used // 64 + _SPARE_PAGES * page_bytes)


@dataclass
class FoundPins:
    records: dict[str, PinRecord] = field(default_factory=dict)
    names: dict[str, bytes] = field(default_factory=dict)  # The LMDB key of each.
    damaged: list[bytes] = field(default_factory=list)
    keys_needed: Counter[bytes] = field(default_factory=Counter)


def read_pins(source: Database, seals: Seals) -> FoundPins:
    found = FoundPins()
    for name, value in source.items(NAMES):
        try:
            fields = json.loads(seals.open_value(b"pin", name, value, found.keys_needed)[0])
            pin_id = fields.pop("id") if seals.keyring else name.decode()
            if not (record := PinRecord(**fields)).is_plausible():
                raise DamageError
            found.records[pin_id], found.names[pin_id] = record, name
        except (DamageError, ValueError, TypeError, OverflowError, RecursionError):
            found.damaged.append(name)
    return found


class PinFile:
    """Made when the first pin is saved. For one thread."""

    def __init__(self, path: Path, max_bytes: int, seals: Seals) -> None:
        self._seals = seals
        self._names: dict[str, bytes] = {}
        self._path = path
        self.max_bytes = max_bytes
        self._database: Database | None = None
        self.held: dict[str, int] = {}  # The footprint of each pin that it has.
        self.used = self.losses = 0

    @property
    def room(self) -> int:
        """`pin_footprint` is for plain pins, and an encrypted one may take a third more."""
        room = self.max_bytes - _SPARE_PAGES * PAGE_BYTES
        return room * 3 // 4 if self._seals.keyring else room

    @property
    def files(self) -> list[Database]:
        return [file] if (file := self._database) else []

    @property
    def file_bytes(self) -> int:
        return sum(file.length for file in self.files)

    def load(self) -> dict[str, PinRecord]:
        if database.is_blank(self._path):
            return {}
        try:
            with database.unreadable_is_damage():
                self._database = Database(self._path, self.max_bytes)
                self._database.found.clear()
                found = read_pins(self._database, self._seals)
        except database.CORRUPTION as error:
            self._lose(error)
            return {}
        self.losses += bool(found.damaged)
        for name in found.damaged:
            _log.warning("The record of pin %r is damaged. The pin is dropped.", name)
            with contextlib.suppress(lmdb.Error):
                self._database.write(lambda txn, name=name: txn.delete(name), Room.NONE)
        self._names = found.names
        self._note(found.records.items())
        return found.records

    def save(self, changes: Mapping[str, PinRecord | None]) -> bool:
        """None removes a pin. Returns False if the file had to be given up: then every pin needs saving again."""
        items = sorted(changes.items(), key=lambda item: (item[1] is not None, item[0]))
        try:
            if self._database:
                self._database.check_file()
            for start in range(0, len(items), _BATCH):
                self._write(items[start : start + _BATCH])
        except database.CORRUPTION as error:
            self._lose(error)
            return False
        return True

    def _write(self, items: list[tuple[str, PinRecord | None]]) -> None:
        def change(txn: lmdb.Transaction) -> None:
            for pin_id, record in items:
                if record:
                    txn.put(*self._pack(pin_id, record))
                elif name := self._names.get(pin_id):
                    txn.delete(name)

        if not self._database:
            database.remove(self._path)  # It was blank when it was loaded, so any other is not this store's.
            self._database = Database(self._path, self.max_bytes)
        self._database.max_bytes = self.max_bytes
        try:
            self._database.write(change, Room.TO_RECLAIM if len(items) > 1 else Room.NONE)
        except lmdb.MapFullError as error:
            if len(items) == 1:
                raise DamageError(str(error)) from None
            self._write(items[: len(items) // 2])
            self._write(items[len(items) // 2 :])
        else:
            self._note(items)

    def has(self, pin_id: str) -> bool:
        """Whether it may have a pin. A commit that failed may have been made all the same."""
        return pin_id in self._names

    def _note(self, items: Iterable[tuple[str, PinRecord | None]]) -> None:
        for pin_id, record in items:
            self.used -= self.held.pop(pin_id, 0)
            if record:
                self.held[pin_id] = pin_footprint(1, len(record.tips))
                self.used += self.held[pin_id]
            else:
                self._names.pop(pin_id, None)

    def _pack(self, pin_id: str, record: PinRecord) -> tuple[bytes, bytes]:
        """An id is the user's text, so an encrypted pin keeps it inside and goes under a random name."""
        fields = asdict(record) | ({"id": pin_id} if self._seals.keyring else {})
        name = self._names.setdefault(pin_id, os.urandom(16) if self._seals.keyring else pin_id.encode())
        return name, self._seals.seal_value(b"pin", name, json.dumps(fields, separators=(",", ":")).encode())

    def _lose(self, error: Exception) -> None:
        _log.warning("%s is damaged (%s) and is replaced.", self._path, error)
        self.losses += 1
        self.clear()

    def clear(self) -> None:
        """If the file cannot be removed, each later `save` tries again."""
        database.remove(self._path)
        database.sync_folder(self._path.parent)
        self._database, self._names, self.held, self.used = None, {}, {}, 0
