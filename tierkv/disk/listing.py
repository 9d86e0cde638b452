"""All the entries of a file as columns. An object for each would make a million blocks take many seconds to open."""

import ctypes
import functools
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tierkv.disk.record import ENTRY_FIELDS, DamageError, is_plausible, unpack_entry
from tierkv.disk.sealing import CHECKSUM_BYTES, Seals
from tierkv.disk.structure import Items
from tierkv.keys import Kind
from tierkv.native.jit import Bytes, Numbers, compiled, signed
from tierkv.native.memory import call

NAME_BYTES = 6
_BODY = NAME_BYTES + CHECKSUM_BYTES
_CHUNK = 4096  # Entries, so that each step finds them in the processor's cache.


class Listing(NamedTuple):
    """Sound entries. `fields` has the type `ENTRY_FIELDS`, and `kind` indexes `kinds`."""

    serials: Numbers
    fields: NDArray[Any]
    kind: Numbers
    kinds: list[Kind]


def _column(rows: Bytes, start: int, dtype: Any) -> NDArray[Any]:
    column: NDArray[Any] = rows[:, start : start + np.dtype(dtype).itemsize].view(dtype)[:, 0]
    return column


@functools.cache
def _hash_function() -> int:
    """The address of XXH3's call, or 0. The wheel exports it, but does not promise to."""
    library = ctypes.CDLL(getattr(getattr(xxhash, "_xxhash", None), "__file__", None))
    return ctypes.cast(getattr(library, "XXH3_64bits", 0), ctypes.c_void_p).value or 0


@compiled
def _hash_rows(function: int, rows: Bytes, start: int, sums: Numbers) -> None:
    for i in range(len(sums)):
        sums[i] = call((function, signed(rows.ctypes.data) + i * rows.shape[1] + start, rows.shape[1] - start))


def _check_sums(rows: Bytes) -> NDArray[np.bool_]:
    """A checksum covers the name and the body. This moves the name up to the body, over the checksum."""
    wanted, sums = _column(rows, NAME_BYTES, ">u8").copy(), np.empty(len(rows), np.uint64)
    _column(rows, CHECKSUM_BYTES, "V6")[:] = _column(rows, 0, "V6").copy()
    if len(rows) == _CHUNK and _hash_function():  # Fewer would not repay loading the loop.
        _hash_rows(_hash_function(), np.ascontiguousarray(rows), CHECKSUM_BYTES, sums.view(np.int64))
    else:
        covered = _column(rows, CHECKSUM_BYTES, f"V{rows.shape[1] - CHECKSUM_BYTES}").tolist()
        sums[:] = np.fromiter(map(xxhash.xxh3_64_intdigest, covered), np.uint64, len(rows))
    sound: NDArray[np.bool_] = sums == wanted
    return sound


def _decrypt(rows: Bytes, seals: Seals, tally: Counter[bytes]) -> NDArray[np.bool_]:
    """Leaves each body where a plain one would be."""
    sound, data, size = np.zeros(len(rows), np.bool_), rows.reshape(-1).data, rows.shape[1]
    for i, start in enumerate(range(0, len(data), size)):
        row = bytes(data[start : start + size])
        try:
            body = seals.open_value(b"entry", row[:NAME_BYTES], row[NAME_BYTES:], tally)[0]
        except DamageError:
            continue
        data[start + _BODY : start + _BODY + len(body)], sound[i] = body, True
    return sound


def _find_kinds(bodies: Bytes, known: dict[tuple[bytes, int], Kind]) -> tuple[Numbers, list[Kind]]:
    """Neighbours are mostly of one kind, so only the first of each run is unpacked. A damaged one has kind -1."""
    start = ENTRY_FIELDS.itemsize - 2
    names, nbytes = _column(bodies, start, f"S{bodies.shape[1] - start}"), _column(bodies, 0, ENTRY_FIELDS)["nbytes"]
    firsts = np.flatnonzero(np.r_[True, (names[1:] != names[:-1]) | (nbytes[1:] != nbytes[:-1])])
    numbers: dict[tuple[bytes, int], int] = {}
    kinds, runs = list[Kind](), []
    for first, pair in zip(firsts, zip(names[firsts].tolist(), nbytes[firsts].tolist(), strict=True), strict=True):
        if pair not in numbers:
            try:
                kinds.append(unpack_entry(bodies[first].tobytes(), known).kind)
                numbers[pair] = len(kinds) - 1
            except DamageError:
                numbers[pair] = -1
        runs.append(numbers[pair])
    return np.repeat(runs, np.diff(firsts, append=len(bodies))), kinds


def list_entries(items: Items, seals: Seals, tally: Counter[bytes]) -> tuple[list[Listing], list[int]]:
    """The sound entries, in parts, and the serials of the damaged ones."""
    if (items.key_sizes != NAME_BYTES).any():
        raise DamageError("an entry has no serial")
    sizes, listings, damaged = np.diff(items.ends, prepend=0), [], []
    known: dict[tuple[bytes, int], Kind] = {}
    by_size = np.argsort(sizes, kind="stable")
    for alike in np.split(by_size, np.flatnonzero(np.diff(sizes[by_size])) + 1):
        for first in range(0, len(alike), _CHUNK):
            size = sizes[alike[0]]
            rows = sliding_window_view(items.data, size)[items.ends[alike[first : first + _CHUNK]] - size]
            serials = _column(rows, 0, ">u2").astype(np.int64) << 32 | _column(rows, 2, ">u4")
            bodies, sound = rows[:, _BODY : max(size - seals.value_extra, 0)], np.zeros(len(rows), np.bool_)
            if bodies.shape[1] >= ENTRY_FIELDS.itemsize:
                sound = _decrypt(rows, seals, tally) if seals.keyring else _check_sums(rows)
                fields = _column(bodies, 0, ENTRY_FIELDS)
                sound &= is_plausible(fields["version"], fields["nbytes"], fields["record_bytes"])
            if sound.any():
                kind, kinds = _find_kinds(bodies if sound.all() else bodies[sound], known)
                sound[sound] = kind >= 0
                listings.append(
                    Listing(serials[sound], fields if sound.all() else fields[sound], kind[kind >= 0], kinds)
                )
            damaged += serials[~sound].tolist()
    return listings, damaged
