"""Pins on disk."""

import contextlib
import json
import logging
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import lmdb

from tierkv.disk import database
from tierkv.disk.database import PAGE_BYTES, Database
from tierkv.disk.record import DamageError, seal, unseal

_log = logging.getLogger("tierkv")
_BATCH = 64


@dataclass(frozen=True)
class PinRecord:
    """Hashes are in hex and times on the wall clock. With neither `sliding` nor `until`, the pin does not end."""

    layout: str
    tips: list[str]
    tier: str | None
    pinned_at: float
    sliding: float | None
    until: float | None


def pin_footprint(pins: int, tips: int) -> int:
    """The bytes of file to allow for pins, whose tree pages may be only a third full."""
    return 3 * (240 * pins + 36 * tips)


def read_pins(source: Database) -> tuple[dict[str, PinRecord], list[bytes]]:
    """The sound records by id, and the names of the damaged ones."""
    records, damaged = {}, []
    with source.env.begin() as txn:
        for name, value in txn.cursor():
            try:
                records[name.decode()] = PinRecord(**json.loads(unseal(name, value)))
            except (DamageError, ValueError, TypeError):
                damaged.append(name)
    return records, damaged


class PinFile:
    """Made when the first pin is saved. For one thread."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._database: Database | None = None
        self.room = max_bytes - 20 * PAGE_BYTES
        self.losses = 0

    def load(self) -> dict[str, PinRecord]:
        if not self._path.exists() or not self._path.stat().st_size:  # A full disk can leave it empty.
            return {}
        try:
            self._database = Database(self._path, self._max_bytes)
            records, damaged = read_pins(self._database)
            for name in damaged:
                _log.warning("The record of pin %r is damaged. The pin is dropped.", name)
                with contextlib.suppress(lmdb.Error), self._database.env.begin(write=True) as txn:
                    txn.delete(name)
        except database.CORRUPTION as error:
            self._lose(error)
            return {}
        return records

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

    def _write(self, items: list[tuple[str, PinRecord | None]], reclaimed: bool = False) -> None:
        self._database = self._database or Database(self._path, self._max_bytes)
        try:
            with self._database.env.begin(write=True) as txn:
                for pin_id, record in items:
                    name = pin_id.encode()
                    if record:
                        txn.put(name, seal(name, json.dumps(asdict(record), separators=(",", ":")).encode()))
                    else:
                        txn.delete(name)
        except lmdb.MapFullError as error:
            if not reclaimed:
                self._database.reclaim()
                return self._write(items, reclaimed=True)
            if len(items) == 1:
                raise DamageError(str(error)) from None
            self._write(items[: len(items) // 2])
            self._write(items[len(items) // 2 :])

    def _lose(self, error: Exception) -> None:
        _log.warning("%s is damaged (%s) and is replaced.", self._path, error)
        self.close()
        self.losses += 1
        database.remove(self._path)

    def sync(self) -> None:
        if self._database:
            self._database.sync()

    def close(self) -> None:
        if self._database:
            self._database.close()
            self._database = None
