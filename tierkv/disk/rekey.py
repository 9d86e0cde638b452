"""Rewrites a folder under its first key, a file at a time.

LMDB keeps old bytes in its free pages, so only a new file is rid of plaintext, or of what an old key opens.
"""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import lmdb

from tierkv.disk import database
from tierkv.disk.folder import Folder
from tierkv.disk.pinfile import PinFile, PinRecord, read_pins
from tierkv.disk.record import DamageError, Entry
from tierkv.disk.sealing import Seals
from tierkv.disk.shard import Shard
from tierkv.disk.workers import Scratch
from tierkv.errors import FolderError
from tierkv.keys import VACANT
from tierkv.native.jit import Bytes
from tierkv.sizes import MIB

_BATCH_BYTES = 16 * MIB


@dataclass
class Rekeyed:
    path: str
    key: str
    blocks: int = 0
    pins: int = 0
    damaged: int = 0  # Records, pins and files that were left out.


def rekey(path: str | os.PathLike[str], keys: Sequence[bytes], encrypt: bool) -> Rekeyed:
    """With `encrypt`, plain files are trusted and taken in. If it is cut short, running it again finishes the job."""
    seals = Seals(keys)
    assert seals.keyring is not None
    Folder(path, owner=False, encrypted=None).close()  # An owner would make the folder if it were missing.
    with closing(Folder(path, owner=True, encrypted=None if encrypt else True)) as folder:
        result = Rekeyed(str(folder.path), seals.keyring.ids[0].hex())
        sources = ((True, seals), (False, Seals()))
        try:
            # The encrypted files go first: a wrong key then shows before any plain one is taken in.
            shards = [(folder.shard_path(n, kind), old) for kind, old in sources for n in folder.shard_numbers(kind)]
            pins = _read_pins([(folder.pins_file(kind), old) for kind, old in reversed(sources)], result)
            for source, old in shards:
                _copy_shard(source, old, folder, seals, result)
                folder.record_files()
                database.remove(source)
            folder.record_files()
            _write_pins(pins, folder, seals)
            folder.record_cap(folder.recorded_cap or 0)
            folder.sync()
        except (OSError, lmdb.Error) as error:
            raise FolderError(f"Cannot rewrite {folder.path}: {error}. Nothing is lost. Run this again.") from error
        finally:
            database.remove(folder.draft_path)
    return result


def _copy_shard(source: Path, old: Seals, folder: Folder, new: Seals, result: Rekeyed) -> None:
    try:
        if not database.is_blank(source):
            reader = Shard(source, None, old)
            _copy_records(reader, Shard(folder.draft_path, 4 * source.stat().st_size + 4 * _BATCH_BYTES, new), result)
            _adopt(folder, folder.shard_path(max(folder.shard_numbers(), default=0) + 1))
    except database.CORRUPTION:
        database.remove(folder.draft_path)
        result.damaged += 1


def _copy_records(reader: Shard, writer: Shard, result: Rekeyed) -> None:
    batch: list[tuple[Entry, Bytes]] = []
    scratch, batch_bytes = Scratch(), 0
    for serial, entry in list(reader.scan()):
        try:
            if entry is None:
                raise DamageError("its entry is unreadable")
            if entry.parent == VACANT:
                continue
            record = reader.seals.open_record(entry.key, reader.read(serial, entry.record_bytes, scratch))
        except DamageError:
            result.damaged += 1
            continue
        record = writer.seals.seal_record(entry.key, record)
        batch.append((replace(entry, record_bytes=record.size), record))
        result.blocks += 1
        if (batch_bytes := batch_bytes + max(record.size, database.PAGE_BYTES)) >= _BATCH_BYTES:
            writer.add(batch)
            batch, batch_bytes = [], 0
    writer.add(batch)


def _read_pins(sources: list[tuple[Path, Seals]], result: Rekeyed) -> dict[str, PinRecord]:
    pins: dict[str, PinRecord] = {}
    for path, seals in sources:
        try:
            if not database.is_blank(path):
                found = read_pins(database.Database(path, None), seals)
                pins |= found.records
                result.damaged += len(found.damaged)
        except database.CORRUPTION:
            result.damaged += 1
    result.pins = len(pins)
    return pins


def _write_pins(pins: dict[str, PinRecord], folder: Folder, seals: Seals) -> None:
    database.remove(folder.draft_path)
    if pins:
        size = sum(path.stat().st_size for path in map(folder.pins_file, (True, False)) if path.exists())
        if not PinFile(folder.draft_path, 4 * size + MIB, seals).save(pins):
            raise OSError("the pins do not fit their file")
        _adopt(folder, folder.pins_path)
    else:
        database.remove(folder.pins_path)
    database.remove(folder.pins_file(encrypted=False))


def _adopt(folder: Folder, path: Path) -> None:
    folder.draft_path.replace(path)
    database.remove(folder.draft_path)
    folder.sync()
