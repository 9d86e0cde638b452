"""The twins of the Rice codec's two inner loops for AVX-512. They take 64 items a step, and give the same bytes.

Each declines, with `DECLINED`, what it cannot do exactly as the portable loop does.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir

from tierkv.native.jit import WORD, Bytes, has_features, inner, instruction, load, signed, store
from tierkv.native.memory import llvm, prefetch, read, write

DECLINED = -2
CAN_WRITE = has_features("avx512bw", "bmi2")
CAN_READ = CAN_WRITE and has_features("avx512vbmi2")
RUN_STEP = 512  # Eight planes of odd bits, each a whole vector.

_DISTANCES = (2, 3, 1, 4, 5, 6, 7, 0, 8, 9, 10, 11, 12, 13)  # By rank.
_RANKS = (*map(_DISTANCES.index, range(len(_DISTANCES))), 0)  # By distance. The last is for escapes.
_BYTES, _BITS = ir.VectorType(ir.IntType(8), 64), ir.VectorType(ir.IntType(1), 64)


def _splat(builder: Any, word: Any) -> Any:
    lane = builder.insert_element(_BYTES(None), builder.trunc(word, ir.IntType(8)), WORD(0))
    return builder.shuffle_vector(lane, lane, ir.VectorType(ir.IntType(32), 64)(None))


def _table(builder: Any, entries: Any, indices: Any) -> Any:
    return llvm(builder, "x86.avx512.pshuf.b.512", _BYTES, _BYTES([*entries, *[0] * 16][:16] * 4), indices)


def _above(builder: Any, values: Any, most: int) -> Any:
    return builder.bitcast(builder.icmp_unsigned(">", values, _BYTES([most] * 64)), WORD)


@instruction(numba.int64)
def _list_ones(builder: Any, bits: Any, first: Any, places: Any) -> Any:
    """Writes the place of each one, counted from `first` and modulo 256, and returns how many there are."""
    every = builder.add(_BYTES(list(range(64))), _splat(builder, first))
    chosen = llvm(builder, "x86.avx512.mask.compress.v64i8", _BYTES, every, every, builder.bitcast(bits, _BITS))
    write(builder, places, chosen)
    return llvm(builder, "ctpop.i64", WORD, bits)


@instruction(numba.int64)
def _unrank(builder: Any, places: Any, odd: Any, mask: Any, distances: Any) -> Any:
    """The gap before each one is half a rank. Returns a bit for each gap that no encoder writes."""
    after, before = read(builder, builder.add(places, WORD(1)), _BYTES), read(builder, places, _BYTES)
    halves = builder.add(after, builder.not_(before))
    is_odd = builder.icmp_unsigned("!=", builder.and_(read(builder, odd, _BYTES), _splat(builder, mask)), _BYTES(None))
    choices = (_table(builder, _DISTANCES[parity::2], halves) for parity in (1, 0))
    write(builder, distances, builder.select(is_odd, *choices))
    return _above(builder, halves, len(_DISTANCES) // 2 - 1)


@inner
def read_ranks(code: Bytes, unary_bytes: int, places: Bytes, distances: Bytes) -> int:
    """`code` starts with a run's odd bits, and has its unary code. Returns 0, or -1 if that has the wrong count."""
    eighth, at = distances.size // 8, signed(places.ctypes.data)
    count, unusual, whole = 0, 0, unary_bytes // 8 * 8
    places[0] = 255  # A one just before the first bit.
    for i in range(0, whole, 8):
        bits = signed(load(code, eighth + i))
        unusual |= bits == 0  # A gap might then pass 255.
        count += _list_ones((bits, 8 * i, at + 1 + count))
    bits = 0
    for i in range(whole, unary_bytes):
        bits |= signed(code[eighth + i]) << 8 * (i - whole)
    if count + _list_ones((bits, 8 * whole, at + 1 + count)) != distances.size:
        return -1
    odd, out = signed(code.ctypes.data), signed(distances.ctypes.data)
    for bit in range(8):
        for i in range(0, eighth, 64):
            unusual |= _unrank((at + bit * eighth + i, odd + i, 1 << bit, out + bit * eighth + i))
    return DECLINED if unusual else 0


@instruction(numba.int64)
def _rank(builder: Any, distances: Any, odd: Any, mask: Any, fields: Any) -> Any:
    """Gives each item a byte with as many low bits set as its unary code is long. Returns a bit for each escape."""
    given = read(builder, distances, _BYTES)
    index = llvm(builder, "umin.v64i8", _BYTES, given, _BYTES([len(_DISTANCES)] * 64))
    oddness = builder.and_(_table(builder, [-(rank % 2) for rank in _RANKS], index), _splat(builder, mask))
    write(builder, odd, builder.or_(read(builder, odd, _BYTES), oddness))
    write(builder, fields, _table(builder, [2 ** (rank // 2 + 1) - 1 for rank in _RANKS], index))
    return _above(builder, given, len(_DISTANCES) - 1)


@instruction(numba.int64)
def _pack(builder: Any, fields: Any) -> Any:
    """The unary code of eight items: the top bit of each field is its one."""
    ones = builder.and_(fields, builder.not_(builder.lshr(fields, WORD(1))))
    return llvm(builder, "x86.bmi.pext.64", WORD, ones, fields)


_ones_in = instruction(numba.int64)(lambda builder, bits: llvm(builder, "ctpop.i64", WORD, bits))


@inner
def write_ranks(distances: Bytes, fields: Bytes, escapes: Bytes, out: Bytes, ahead: int) -> int:
    """Writes a run's odd bits and its unary code, and returns their bytes. `escapes` gets a bit for each item."""
    eighth, source, odd = distances.size // 8, signed(distances.ctypes.data), signed(out.ctypes.data)
    out[:eighth].fill(0)
    for bit in range(8):
        for i in range(0, eighth, 64):
            item = bit * eighth + i
            found = _rank((source + item, odd + i, 1 << bit, signed(fields.ctypes.data) + item))
            store(escapes, item // 8, np.uint64(found))
    at, pending, bits = eighth, 0, 0
    for i in range(0, distances.size, 16):
        prefetch((ahead + 2 * i,))
        first, second = signed(load(fields, i)), signed(load(fields, i + 8))
        code, length, more = _pack((first,)), _ones_in((first,)), _ones_in((second,))
        if length + more > 56:  # Rare. Else the sixteen go in one step, which halves the chain of shifts.
            pending, bits = pending | code << bits, bits + length
            store(out, at, np.uint64(pending))
            at, pending, bits, code, length = at + (bits >> 3), pending >> (bits & 56), bits & 7, 0, 0
        pending, bits = pending | (code | _pack((second,)) << length) << bits, bits + length + more
        store(out, at, np.uint64(pending))
        at, pending, bits = at + (bits >> 3), pending >> (bits & 56), bits & 7
    return at + (bits > 0)
