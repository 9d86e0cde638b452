"""Looks at a cache folder from outside, and changes nothing."""

import os
from collections import Counter
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tierkv.disk.database import Database, is_blank
from tierkv.disk.folder import Folder
from tierkv.disk.pinfile import read_pins
from tierkv.disk.record import DamageError, Entry, unpack_record
from tierkv.disk.sealing import Seals
from tierkv.disk.shard import Shard
from tierkv.disk.workers import Bench
from tierkv.errors import FolderError
from tierkv.keys import VACANT


@dataclass
class Holding:
    """The blocks of one model and tenant."""

    model: str
    tenant: str
    blocks: int = 0
    low_blocks: int = 0
    raw_bytes: int = 0
    stored_bytes: int = 0
    last_used: float = 0


@dataclass
class Survey:
    path: str
    in_use: bool
    cap_bytes: int | None
    file_bytes: int
    blocks: int = 0
    pins: int = 0
    holdings: list[Holding] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    keys: dict[str, int] = field(default_factory=dict)  # By the id of each key given, the blocks and pins that need it.


def survey(path: str | os.PathLike[str], read_records: bool, keys: Sequence[bytes] = ()) -> Survey:
    """Reads every entry and pin. With `read_records` it also checks and decodes every block."""
    seals, keys_needed = Seals(keys), Counter[bytes]()
    with closing(Folder(path, owner=False, encrypted=bool(keys))) as folder:
        if folder.in_use and read_records:
            raise folder.in_use_error()
        result = Survey(str(folder.path), folder.in_use, folder.recorded_cap, folder.file_bytes())
        holdings: dict[tuple[str, str], Holding] = {}

        def visit_shard(file: Path) -> None:
            shard = Shard(file, None, seals, live=result.in_use)
            for entry in _sound_entries(shard, result, read_records):
                scope = entry.kind.model, entry.kind.tenant
                _count(holdings.setdefault(scope, Holding(*scope)), entry)
            keys_needed.update(shard.keys_needed)

        def visit_pins(file: Path) -> None:
            found = read_pins(Database(file, None, live=result.in_use), seals)
            result.pins = len(found.records)
            result.problems += [f"{file.name}: pin {name!r} is damaged" for name in found.damaged]
            keys_needed.update(found.keys_needed)

        if not folder.in_use:
            result.problems += [f"{name}: it is missing or empty" for name in folder.missing_files()]
        for number in folder.shard_numbers():
            _visit(folder.shard_path(number), visit_shard, result)
        _visit(folder.pins_path, visit_pins, result)
    result.holdings = sorted(holdings.values(), key=lambda holding: -holding.stored_bytes)
    result.blocks = sum(holding.blocks for holding in result.holdings)
    result.keys = {key_id.hex(): keys_needed[key_id] for key_id in seals.keyring.ids} if seals.keyring else {}
    return result


def first_model(path: str | os.PathLike[str], among: Container[str], keys: Sequence[bytes] = ()) -> str | None:
    """The first of these models that the folder has a block of. Faults are left for its owner to report."""
    with suppress(FolderError), closing(Folder(path, owner=False, encrypted=bool(keys))) as folder:
        for number in () if folder.in_use else folder.shard_numbers():
            with suppress(DamageError, OSError):
                for _, entry in Shard(folder.shard_path(number), None, Seals(keys)).scan():
                    if entry and entry.kind.model in among:
                        return entry.kind.model
    return None


def _visit(file: Path, visit: Callable[[Path], None], result: Survey) -> None:
    try:
        if not is_blank(file):
            visit(file)
    except (DamageError, OSError) as error:
        if result.in_use and not os.path.exists(file):
            return  # Its owner has moved its records to other files.
        if isinstance(error, OSError):
            raise FolderError(f"Cannot read {file}: {error.strerror}.") from None
        result.problems.append(f"{file.name}: the file is damaged: {error}")


def _sound_entries(shard: Shard, result: Survey, read_records: bool) -> Iterator[Entry]:
    bench = Bench()
    for serial, entry in list(shard.scan()):
        try:
            if entry is None:
                raise DamageError("its entry is unreadable")
            if entry.parent == VACANT:
                continue
            if read_records:
                record = shard.seals.open_record(entry.key, shard.read(serial, entry.record_bytes, bench.scratch))
                unpack_record(bench.codec, entry.key, record, np.empty(entry.kind.nbytes, np.uint8))
        except DamageError as error:
            result.problems.append(f"{shard.database.path.name}: record {serial} is damaged: {error}")
        else:
            yield entry


def _count(holding: Holding, entry: Entry) -> None:
    holding.blocks += 1
    holding.low_blocks += entry.low
    holding.raw_bytes += entry.kind.nbytes
    holding.stored_bytes += entry.record_bytes
    holding.last_used = max(holding.last_used, entry.used_at)
