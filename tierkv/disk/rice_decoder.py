"""The decoder of the code in `rice`. It trusts nothing in a payload, and writes straight to a block's targets."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numpy import uint8, uint64

from tierkv.disk.rice import RUN, subtract, tile
from tierkv.disk.rice_vector import CAN_READ, DECLINED, RUN_STEP, read_ranks
from tierkv.disk.targets import place
from tierkv.native.jit import Bytes, Numbers, compiled, inner, instruction, signed, store
from tierkv.native.memory import LINE, prefetch, read, stream, write

Shape = tuple[int, int, int]  # Rows, width and items.
Gaps = tuple[int, int, int]  # Bytes that come before the first, the bytes from gap to gap, and those of a gap.

# For each byte of unary code: the zeros before each of its ones, a byte each; its ones; the zeros after the last.
_PARTS = [f"{byte:08b}"[::-1].split("1") for byte in range(256)]
_GAPS = np.array([sum(len(gap) << 8 * i for i, gap in enumerate(parts[:-1])) for parts in _PARTS], np.uint64)
_ONES = np.array([len(parts) - 1 for parts in _PARTS], np.uint8)
_TAILS = np.array([len(parts[-1]) for parts in _PARTS], np.uint8)


@inner
def _unrank(halves: Bytes, odd: Bytes, bit: int, distances: Bytes) -> None:
    mask = uint8(1 << bit)
    for i in range(distances.size):
        rank = uint8(uint8(halves[i] + halves[i]) | uint8(uint8(odd[i] & mask) != uint8(0)))
        distance = uint8(rank + uint8(1)) if rank < uint8(7) else rank
        distance = uint8(rank + uint8(2)) if rank < uint8(2) else distance
        distance = uint8(1) if rank == uint8(2) else distance
        distances[i] = uint8(0) if rank == uint8(7) else distance


@inner
def _short(code: Bytes, at: int) -> int:
    return signed(code[at]) + 256 * signed(code[at + 1])


@inner
def _read_ranks(code: Bytes, unary_bytes: int, halves: Bytes, distances: Bytes) -> int:
    """`code` starts with a run's odd bits, and has its unary code. Returns 0, or -1 if that has the wrong count."""
    eighth = distances.size // 8
    unary, count, tail = code[eighth : eighth + unary_bytes], 0, uint64(0)
    for i in range(unary.size):
        byte = unary[i]
        store(halves, count, _GAPS[byte] + tail)
        count += signed(_ONES[byte])
        tail = uint64(_TAILS[byte])
    if count != distances.size:
        return -1
    for bit in range(8):
        _unrank(halves[bit * eighth :], code, bit, distances[bit * eighth : (bit + 1) * eighth])
    return 0


@inner
def _read_run(code: Bytes, scratch: Bytes, distances: Bytes, vector: bool) -> int:
    """Returns the bytes read, or -1."""
    if code.size < 4:
        return -1
    unary_bytes, escapes, outcome = _short(code, 0), _short(code, 2), DECLINED
    end = 4 + distances.size // 8 + unary_bytes
    if unary_bytes > RUN or end + 3 * escapes > code.size:
        return -1
    if CAN_READ:  # noqa: SIM102
        if vector and not distances.size % RUN_STEP:
            outcome = read_ranks(code[4:], unary_bytes, scratch, distances)
    if (_read_ranks(code[4:], unary_bytes, scratch, distances) if outcome == DECLINED else outcome) < 0:
        return -1
    for at in range(end, end + 3 * escapes, 3):
        place = _short(code, at)
        if place >= distances.size:
            return -1
        distances[place] = code[at + 2]
    return end + 3 * escapes


def _joiner(put: Any, count: int) -> Any:
    """An instruction that puts `count` items together."""
    narrow, wide = (ir.VectorType(ir.IntType(bits), count) for bits in (8, 16))

    def emit(builder: Any, out: Any, *sources: Any) -> None:
        tops, distances, low = (read(builder, source, narrow) for source in sources)
        exponents = builder.shl(builder.zext(builder.sub(tops, distances), wide), wide([7] * count))
        put(builder, out, builder.or_(exponents, builder.and_(builder.sext(low, wide), wide([~0x7F80] * count))))

    return instruction(numba.void)(emit)


_join_streamed, _join_line, _join_one = _joiner(stream, LINE // 2), _joiner(write, LINE // 2), _joiner(write, 1)


@inner
def _join(target: Numbers, first: int, tops: Bytes, distances: Bytes, low: Bytes) -> None:
    """Writes a run, whose first item is number `first` of the block."""
    top, distance, rest = signed(tops.ctypes.data), signed(distances.ctypes.data), signed(low.ctypes.data)
    at = 0
    while at < distances.size:
        address, nbytes, streams = place(target, 2 * (first + at), 2 * (distances.size - at))
        out, lines, end = address - 2 * at, at + nbytes // LINE * (LINE // 2), at + (nbytes + 1) // 2
        for i in range(at, lines if streams else at, LINE // 2):
            prefetch((rest + i + RUN,))
            _join_streamed((out + 2 * i, top + i, distance + i, rest + i))
        for i in range(at, at if streams else lines, LINE // 2):
            prefetch((rest + i + RUN,))
            _join_line((out + 2 * i, top + i, distance + i, rest + i))
        for i in range(lines, end):
            _join_one((out + 2 * i, top + i, distance + i, rest + i))
        at = end


@inner
def _join_run(targets: Numbers, first: int, tops: Bytes, distances: Bytes, low: Bytes, gaps: Gaps) -> None:
    (before, every, gap), done = gaps, 0
    while done < distances.size:
        item = first + done
        part = distances[done : done + every - (before + item) % every]
        for number in range(len(targets)):
            _join(targets[number], item, tops[done:], part, low[item + (before + item) // every * gap :])
        done += part.size


@inner
def _read_ahead(address: int, nbytes: int) -> None:
    for at in range(address, address + nbytes, LINE):
        prefetch((at,))


@inner
def scratch_bytes(width: int) -> int:
    return width + 10 * RUN + 2 * LINE


@inner
def decode_with(
    scratch: Bytes, low: Bytes, gaps: Gaps, codes: Bytes, shape: Shape, targets: Numbers, vector: bool
) -> bool:
    """`low` has a byte for each item, but for its gaps, and `codes` has the rest of the payload."""
    (rows, width, items), at = shape, 0
    size, distances, halves = items // rows, scratch[:RUN], scratch[RUN : 9 * RUN + 2 * LINE]
    tops = scratch[9 * RUN + 2 * LINE :][: min(size, width + RUN)]
    for first in range(0, items, size):
        if at >= codes.size:
            return False
        top = signed(codes[at])
        at += 1
        for start in range(0, width, RUN):
            run = distances[: min(RUN, width - start)]
            taken = _read_run(codes[at:], halves, run, vector)
            if taken < 0:
                return False
            subtract(top, run, tops[start : start + run.size])
            at += taken
        tile(tops, width)
        for start in range(0, size, RUN):
            run = distances[: min(RUN, size - start)]
            taken = _read_run(codes[at:], halves, run, vector)
            if taken < 0:
                return False
            _read_ahead(signed(codes.ctypes.data) + at + 2 * taken, taken)
            _join_run(targets, first + start, tops[start % width :], run, low, gaps)
            at += taken
    return at == codes.size


@compiled
def decode(payload: Bytes, shape: Shape, targets: Numbers, vector: bool) -> bool:
    """False if the payload is not a block of this shape. The targets may then have some of it."""
    scratch, items = np.empty(scratch_bytes(shape[1]), np.uint8), shape[2]
    return decode_with(scratch, payload, (0, items + 1, 0), payload[items:], shape, targets, vector)
