"""Reads, checks and decodes a batch of records in compiled code. Any number of threads take its rows in turn.

The loop does sound plain records that are raw or in the Rice code. It hands any other to its twin in Python,
`record.unpack_record`, which also says what is wrong with a damaged one.
"""

import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numba
import numpy as np
import xxhash
from llvmlite import ir

from tierkv.disk import codec, rice_decoder
from tierkv.disk.codec import Method, suits_rice
from tierkv.disk.lmdb_pages import GARBLED, HEADER, field
from tierkv.disk.pieces import DIRECT_BYTES, PIECE_BYTES, close_up, place_of, read_apart
from tierkv.disk.record import HEADER_BYTES, VERSION
from tierkv.disk.shard import Located
from tierkv.disk.targets import NOWHERE, Target, scatter
from tierkv.keys import KEY_BYTES
from tierkv.native.jit import WORD, Bytes, Numbers, compiled, inner, instruction, load, signed, usleep
from tierkv.native.memory import LINE, add, call, evict

PENDING, FAILED, READ, DELIVERED = range(4)  # A row's status. The last says that the caller's tensor has it too.
_SHUT = 2**32
Hasher = tuple[int, int, int]
_NO_HASHER = 0, 0, 0
_RAW, _RICE = int(Method.RAW), int(Method.RICE)


class Gate:
    """Lets workers write to a caller's tensors until it is shut. Its word counts those that are at it now.

    A worker enters only once it has its record in memory, so a stalled disk can hold no one inside.
    """

    def __init__(self, tensors: object = None) -> None:
        self.word, self._tensors = np.zeros(1, np.int64), tensors

    def shut(self) -> None:
        """Waits for those inside, who have at most a block left to decode."""
        _shut(self.word)
        self._tensors = None


@compiled
def _shut(gate: Numbers) -> None:
    inside = add((signed(gate.ctypes.data), _SHUT))
    while inside % _SHUT:
        usleep(50)
        inside = add((signed(gate.ctypes.data), 0))


@inner
def _enter(gate: Numbers, targets: Numbers) -> bool:
    """Whether there is a caller's tensor that may be written. If so, `_leave` must follow."""
    enters = signed(add((signed(gate.ctypes.data), 1))) < _SHUT and signed(targets[1, 1]) > 0
    if not enters:
        _leave(gate)
    return enters


@inner
def _leave(gate: Numbers) -> None:
    add((signed(gate.ctypes.data), -1))


@functools.cache
def _hash_functions() -> Hasher:
    """The addresses of XXH3's calls, or zeros. The wheel exports them, but does not promise to."""
    library = ctypes.CDLL(getattr(getattr(xxhash, "_xxhash", None), "__file__", None))
    update = "update_dispatch" if hasattr(library, "XXH3_128bits_update_dispatch") else "update"
    try:
        reset, feed, digest = (
            ctypes.cast(library[f"XXH3_128bits_{name}"], ctypes.c_void_p).value or 0
            for name in ("reset", update, "digest")
        )
    except AttributeError:
        return _NO_HASHER
    return reset, feed, digest


@instruction(numba.boolean)
def _digests_to(builder: Any, function: Any, state: Any, high: Any, low: Any) -> Any:
    """The halves of the hash are given as stored, with their highest bytes first."""
    kind = ir.FunctionType(ir.LiteralStructType([WORD, WORD]), [WORD])
    found = builder.call(builder.inttoptr(function, kind.as_pointer()), [state])
    halves = [builder.bswap(builder.extract_value(found, number)) for number in range(2)]
    return builder.and_(builder.icmp_signed("==", halves[0], low), builder.icmp_signed("==", halves[1], high))


@inner
def _is_sound(pages: Bytes, length: int, key: Bytes, nbytes: int, hasher: Hasher, memory: Bytes) -> bool:
    """Whether a record is whole, and of a block with this key and size. docs/disk-format.md gives the offsets."""
    (reset, update, digest), record = hasher, pages[HEADER:]
    if not reset or length < HEADER_BYTES + 8 or record[16] != VERSION or record[18] not in (1, 2, 4):
        return False
    items = field(record, 36, 4) * np.float64(field(record, 40, 4)) * field(record, 44, 4)  # It cannot overflow.
    if items * record[18] != nbytes or load(record, 20) != load(key, 0) or load(record, 28) != load(key, 8):
        return False
    state = signed(memory.ctypes.data) + -signed(memory.ctypes.data) % LINE
    call((reset, state))
    for start in range(0, length, PIECE_BYTES):
        first = max(start, 16)
        call((update, state, signed(pages.ctypes.data) + place_of(first), min(start + PIECE_BYTES, length) - first))
    return bool(_digests_to((digest, state, signed(load(record, 0)), signed(load(record, 8)))))


@inner
def _decode(pages: Bytes, length: int, nbytes: int, targets: Numbers, memory: Bytes, vector: bool) -> bool:
    """Most of a sound record is used where it lies, between the headers of its pieces."""
    record, items = pages[HEADER:], nbytes // 2
    rows, tokens, width = field(record, 36, 4), field(record, 40, 4), field(record, 44, 4)
    if record[17] == _RAW and length == HEADER_BYTES + nbytes:
        for start in range(0, length, PIECE_BYTES):
            first = max(start, HEADER_BYTES)
            scatter(targets, first - HEADER_BYTES, pages[place_of(first) :][: min(start + PIECE_BYTES, length) - first])
        return True
    if record[17] != _RICE or not suits_rice(tokens, width, record[18]) or length <= HEADER_BYTES + items:
        return False
    codes = pages[close_up(pages, HEADER_BYTES + items, length) :][: length - HEADER_BYTES - items]
    low, gaps = record[HEADER_BYTES:], (HEADER_BYTES, PIECE_BYTES, HEADER)
    return rice_decoder.decode_with(memory, low, gaps, codes, (rows, width, items), targets, vector)


@compiled
def _read_rows(table: Any, where: Any, pages: Bytes, hasher: Hasher, vector: bool) -> tuple[int, int]:
    """Takes rows until none is left, or until one is for the twin. Returns that, and its length or what is wrong."""
    taken, status, sizes, keys, targets, gate = table
    file, direct, page_bytes, found, ends, tails = where
    memory = np.empty(rice_decoder.scratch_bytes(sizes.max() // 32), np.uint8)  # A row has 16 tokens or more.
    while True:
        row = add((signed(taken.ctypes.data), 1))
        if row >= len(status):
            return -1, 0
        if ends[row, 1] < 0:
            return row, ends[row, 1]
        length = read_apart(file, direct, page_bytes, found[ends[row, 0] : ends[row, 1]], tails[row], pages)
        is_sound = _is_sound(pages, length, keys[row], sizes[row], hasher, memory)
        if not is_sound or pages[HEADER + 17] not in (_RAW, _RICE):
            close_up(pages, 0, length)
            return row, length
        delivers = _enter(gate, targets[row])
        chosen = targets[row, 0 if targets[row, 0, 1] else 1 : 2 if delivers else 1]
        done = _decode(pages, length, sizes[row], chosen, memory, vector)
        if delivers:
            _leave(gate)
        if not done:
            return row, GARBLED
        add((signed(status.ctypes.data) + 8 * row, DELIVERED if delivers else READ))
        evict(pages[: place_of(length) if length >= DIRECT_BYTES else 0])


@compiled
def _deliver(gate: Numbers, targets: Numbers, block: Bytes) -> bool:
    delivers = _enter(gate, targets)
    if delivers:
        scatter(targets[1:], 0, block)
        _leave(gate)
    return delivers


@compiled
def _take_all(taken: Numbers, rows: int) -> int:
    return min(rows, signed(add((signed(taken.ctypes.data), rows))))


class Batch:
    """A row for each block: its key, its size, its host pages if any, and its place in the caller's tensor if any."""

    def __init__(self, rows: Sequence[tuple[bytes, int, Target | None, Target | None]], gate: Gate) -> None:
        self._rows, self._gate = rows, gate  # The table has only the addresses of what these own.
        self._taken, self.status = np.zeros(1, np.int64), np.zeros(len(rows), np.int64)
        self._sizes = np.array([row[1] for row in rows], np.int64)
        self._keys = np.frombuffer(bytearray().join(row[0] for row in rows), np.uint8).reshape(-1, KEY_BYTES)
        table = [[target.row(nbytes) if target else NOWHERE for target in pair] for _, nbytes, *pair in rows]
        self._targets = np.array(table, np.int64).reshape(-1, 2, len(NOWHERE))

    def read(
        self, where: Located, scratch: Bytes, compiled_decoding: bool = True, vector: bool = True
    ) -> Iterator[tuple[int, int]]:
        """Yields each row that is for the twin, with the length of its record, which `scratch` has after a
        page's header, or else with what is wrong.
        """
        state = self._taken, self.status, self._sizes, self._keys, self._targets, self._gate.word
        hasher = _hash_functions() if compiled_decoding else _NO_HASHER
        while (left := _read_rows(state, where.arrays, scratch, hasher, vector))[0] >= 0:
            yield left

    def deliver(self, row: int, block: Bytes) -> None:
        """Ends a row that the twin has decoded, into its host pages if it has any."""
        if block.size != self._sizes[row]:
            raise IndexError("The block does not fit its target.")
        self.status[row] = DELIVERED if _deliver(self._gate.word, self._targets[row], block) else READ

    def take_rest(self) -> range:
        """The rows that no thread has begun. None will now."""
        return range(_take_all(self._taken, len(self.status)), len(self.status))


def warm_up(sealed: bool = False) -> None:
    """Loads or compiles the loops now, and those of the codec, so that no request waits for them."""
    codec.warm_up(decodes_rice=sealed or _hash_functions() == _NO_HASHER)
    batch, nothing = Batch([(bytes(KEY_BYTES), 0, None, None)], gate := Gate()), np.zeros(0, np.uint8)
    batch.take_rest()
    batch.deliver(0, nothing)
    list(batch.read(Located.nowhere(), nothing))
    gate.shut()
