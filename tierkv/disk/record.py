"""The bytes of a record, which holds a block, and of its entry, which says what the block is."""

import os
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from tierkv.cipher import SEAL_BYTES
from tierkv.disk.codec import SLACK, Codec, Geometry, Method
from tierkv.keys import KEY_BYTES, VACANT, Kind
from tierkv.layout import MAX_BLOCK_BYTES
from tierkv.native.jit import Bytes

VERSION = 1
_CHECKSUM_BYTES = 16
_HEADER = struct.Struct("<16sBBBx16sIII")
_ENTRY = struct.Struct("<B16s16sIIId??B")
ENTRY_FIELDS = np.dtype(
    {
        "names": ["version", "key", "parent", "end", "nbytes", "record_bytes", "used_at", "low", "chained", "cut"],
        "formats": ["u1", "V16", "V16", "<u4", "<u4", "<u4", "<f8", "?", "?", "u1"],
    }
)
_NO_PARENT = bytes(KEY_BYTES)

HEADER_BYTES = _HEADER.size
PACKING_BYTES = HEADER_BYTES + SLACK
_MOST_EXTRA = HEADER_BYTES + SEAL_BYTES


class DamageError(Exception):
    """What was read is not what was written."""


def pack_record(codec: Codec, key: bytes, block: Bytes, shape: Geometry, out: Bytes | None = None) -> Bytes:
    """The record is the start of `out`, which has `PACKING_BYTES` more than the block, or of a new array."""
    out = np.empty(block.size + PACKING_BYTES, np.uint8) if out is None else out
    method, length = codec.encode(block, shape, out[_HEADER.size :])
    record = out[: _HEADER.size + length]
    _HEADER.pack_into(record.data, 0, b"", VERSION, method, shape.item_bytes, key, *shape[:3])
    record.data[:_CHECKSUM_BYTES] = xxh3_128_digest(record.data[_CHECKSUM_BYTES:])
    return record


def unpack_record(codec: Codec, key: bytes, record: Bytes, out: Bytes) -> None:
    """Fills `out` with the block, or raises DamageError."""
    if record.size < _HEADER.size:
        raise DamageError("it is missing or cut short")
    checksum, version, method, item_bytes, found, rows, tokens, width = _HEADER.unpack_from(record.data)
    if checksum != xxh3_128_digest(record.data[_CHECKSUM_BYTES:]):
        raise DamageError("its checksum is wrong")
    shape = Geometry(rows, tokens, width, item_bytes)
    if version != VERSION or found != key or shape.nbytes != out.size or item_bytes not in (1, 2, 4):
        raise DamageError("it is not the record of this block")
    try:
        codec.decode(Method(method), record[_HEADER.size :], shape, out)
    except ValueError as error:
        raise DamageError(f"it does not decode: {error}") from None


@dataclass(frozen=True, slots=True)
class Entry:
    """All that the directory needs of a block without reading it. `used_at` is on the wall clock."""

    key: bytes
    parent: bytes
    kind: Kind
    end: int
    low: bool
    used_at: float
    record_bytes: int


def vacant_entry(record_bytes: int) -> Entry:
    """For a record that is being written over. No block is its parent, so an opening removes it."""
    kind = Kind("", "", min(max(record_bytes, 1), MAX_BLOCK_BYTES), False)
    return Entry(os.urandom(KEY_BYTES), VACANT, kind, 0, True, 0.0, record_bytes)


def pack_entry(entry: Entry) -> bytes:
    kind = entry.kind
    model, tenant = (name.encode(errors="surrogatepass") for name in (kind.model, kind.tenant))
    fixed = (VERSION, entry.key, entry.parent, entry.end, kind.nbytes, entry.record_bytes, entry.used_at)
    return _ENTRY.pack(*fixed, entry.low, kind.chained, len(model)) + model + tenant


def is_plausible(version: Any, nbytes: Any, record_bytes: Any) -> Any:
    """For one entry, or for columns of them."""
    return (version == VERSION) & (nbytes > 0) & (nbytes <= MAX_BLOCK_BYTES) & (record_bytes <= nbytes + _MOST_EXTRA)


def unpack_entry(body: bytes, kinds: dict[tuple[bytes, int], Kind]) -> Entry:
    """`kinds` lets the entries of one scan share their `Kind`."""
    try:
        version, key, parent, end, nbytes, record_bytes, used_at, low, chained, cut = _ENTRY.unpack_from(body)
        if not is_plausible(version, nbytes, record_bytes):
            raise DamageError("it is not an entry of this format")
        if (kind := kinds.get(shared := (body[_ENTRY.size - 2 :], nbytes))) is None:
            names = body[_ENTRY.size :]
            model, tenant = (name.decode(errors="surrogatepass") for name in (names[:cut], names[cut:]))
            kind = kinds[shared] = Kind(model, tenant, nbytes, chained)
    except (struct.error, UnicodeError) as error:
        raise DamageError(str(error)) from None
    return Entry(key, b"" if parent == _NO_PARENT else parent, kind, end, low, used_at, record_bytes)
