"""The codec for bfloat16: a fixed Rice code for each exponent's distance below its channel's top.

The exponents of values that scatter about zero have much the same distribution in every model, and this code is within
4% of its entropy. Being fixed, it needs no histogram, and nearly all its steps are vector instructions. It works on
runs that fit the first-level cache, so a block is read from memory once. docs/disk-format.md gives the bytes.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numpy import uint8, uint16, uint32, uint64
from numpy.typing import NDArray

from tierkv.disk.rice_vector import AVAILABLE, DECLINED, RUN_STEP, read_ranks, write_ranks
from tierkv.disk.targets import place
from tierkv.native.jit import Bytes, Numbers, Words, compiled, inner, instruction, load, signed, store
from tierkv.native.memory import LINE, prefetch, read, stream, write

Floats = NDArray[np.float32]
Shape = tuple[int, int, int]  # Rows, width and items.
Gaps = tuple[int, int, int]  # Bytes that come before the first, the bytes from gap to gap, and those of a gap.

_RUN = 4096
_RANKS = 14  # So that the unary halves of eight ranks fit a word, with a byte to spare.
_TOP_OVER_MEAN = 2**2.4
_HEADROOM = 3
_ESCAPE = 0x80
_RUN_BYTES = 4 * _RUN + 16  # More than any run can take.
SLACK = _RUN_BYTES + 1

# For each byte of unary code: the zeros before each of its ones, a byte each; its ones; the zeros after the last.
_PARTS = [f"{byte:08b}"[::-1].split("1") for byte in range(256)]
_GAPS = np.array([sum(len(gap) << 8 * i for i, gap in enumerate(parts[:-1])) for parts in _PARTS], np.uint64)
_ONES = np.array([len(parts) - 1 for parts in _PARTS], np.uint8)
_TAILS = np.array([len(parts[-1]) for parts in _PARTS], np.uint8)


@inner
def _rank(distances: Bytes, ranks: Bytes) -> None:
    """The distances from most to least common are 2, 3, 1, 4, 5, 6, 7, 0, then 8 and up."""
    for i in range(distances.size):
        distance = distances[i]
        rank = uint8(distance - uint8(1)) if distance < uint8(8) else distance
        rank = uint8(distance - uint8(2)) if distance < uint8(4) else rank
        rank = uint8(2) if distance == uint8(1) else rank
        rank = uint8(7) if distance == uint8(0) else rank
        ranks[i] = rank if distance < uint8(_RANKS) else uint8(_ESCAPE)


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
def _gather_odd(ranks: Bytes, bit: int, odd: Bytes) -> None:
    mask = uint8(1 << bit)
    for i in range(odd.size):
        odd[i] |= mask if uint8(ranks[i] & uint8(1)) else uint8(0)


@inner
def _unary(ranks: Bytes, codes: Bytes, count: int) -> None:
    """For each eight ranks, their code with its length in the top byte, whose top bit says that one is an escape."""
    for i in range(count):
        eight, code, length = load(ranks, 8 * i), uint64(0), uint64(0)
        for shift in range(1, 64, 8):
            length += (eight >> uint64(shift)) & uint64(7)
            code |= uint64(1) << length
            length += uint64(1)
        escapes = uint64(1 << 63) if eight & uint64(0x8080808080808080) else uint64(0)
        store(codes, 8 * i, code | length << uint64(56) | escapes)


@inner
def _write_ranks(distances: Bytes, scratch: Bytes, escapes: Bytes, out: Bytes, ahead: int) -> int:
    """Writes the odd bits and the unary code, and returns their bytes. A byte of `escapes` stands for eight items."""
    eighth, ranks, codes = distances.size // 8, scratch[:_RUN], scratch[_RUN:]
    _rank(distances, ranks)
    odd = out[:eighth]
    for i in range(eighth):
        odd[i] = 0
    for bit in range(8):
        _gather_odd(ranks[bit * eighth :], bit, odd)
    _unary(ranks, codes, eighth)
    at, pending, bits = eighth, uint64(0), uint64(0)
    for i in range(eighth):
        prefetch((ahead + 16 * i,))
        code = load(codes, 8 * i)
        pending |= (code & uint64(2**56 - 1)) << bits
        bits += (code >> uint64(56)) & uint64(63)
        store(out, at, pending)
        at += signed(bits >> uint64(3))
        pending >>= bits & uint64(56)
        bits &= uint64(7)
        escapes[i] = code >> uint64(63)
    return at + signed(bits > 0)


@inner
def _write_run(distances: Bytes, scratch: Bytes, out: Bytes, ahead: int, vector: bool) -> int:
    """Returns the bytes written. Meanwhile it has as many items fetched from the address `ahead`."""
    eighth, marks = distances.size // 8, scratch[2 * _RUN :]
    end = 0
    if AVAILABLE:  # noqa: SIM102 (numba drops this branch where it could not compile it)
        if vector and not distances.size % RUN_STEP:
            end = 4 + write_ranks(distances, scratch, marks, out[4:], ahead)
    if not end:
        end = 4 + _write_ranks(distances, scratch, marks, out[4:], ahead)
    at = end
    store(marks, eighth, uint64(0))
    for word in range(0, eighth, 8):
        for mark in range(word, word + 8 if load(marks, word) else word):
            for i in range(8 * mark, 8 * mark + 8 if marks[mark] else 0):
                if distances[i] >= _RANKS:
                    out[at], out[at + 1], out[at + 2] = i & 255, i >> 8, distances[i]
                    at += 3
    unary, escapes = end - 4 - eighth, (at - end) // 3
    out[0], out[1], out[2], out[3] = unary & 255, unary >> 8, escapes & 255, escapes >> 8
    return at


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
    if unary_bytes > _RUN or end + 3 * escapes > code.size:
        return -1
    if AVAILABLE:  # noqa: SIM102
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


@inner
def _size(word: int) -> float:
    return uint32(uint32(word & uint16(0x7FFF)) << uint32(16)).view(np.float32)  # type: ignore[return-value]


@inner
def _add_sizes(words: Words, sums: Floats) -> None:
    for i in range(sums.size):
        sums[i] += _size(words[i])


@inner
def _add_four(a: Words, b: Words, c: Words, d: Words, sums: Floats) -> None:
    """As four calls of `_add_sizes`, with a quarter of the stores."""
    for i in range(sums.size):
        sums[i] = sums[i] + _size(a[i]) + _size(b[i]) + _size(c[i]) + _size(d[i])


@inner
def _find_tops(row: Words, sums: Floats, tops: Bytes) -> int:
    """Fills in each channel's top, and returns the row's. The mean size is a steadier guide than the mean exponent."""
    width = sums.size
    tokens, total = row.size // width, 0
    for i in range(width):
        sums[i] = 0
    for at in range(0, tokens // 4 * 4 * width, 4 * width):
        _add_four(row[at:], row[at + width :], row[at + 2 * width :], row[at + 3 * width :], sums)
    for token in range(tokens // 4 * 4, tokens):
        _add_sizes(row[token * width :], sums)
    scale = np.float32(_TOP_OVER_MEAN / tokens)
    for i in range(width):
        tops[i] = uint8(np.float32(sums[i] * scale).view(uint32) >> uint32(23))
        total += signed(tops[i])
    return (total + width // 2) // width + _HEADROOM


@inner
def _copy(source: Bytes, target: Bytes) -> None:
    for i in range(target.size):
        target[i] = source[i]


@inner
def _tile(tops: Bytes, width: int) -> None:
    """Repeats the first `width`, so that a run is one flat loop wherever in a token it starts."""
    while width < tops.size:
        _copy(tops, tops[width : 2 * width])
        width *= 2


@inner
def _subtract(top: int, source: Bytes, target: Bytes) -> None:
    for i in range(target.size):
        target[i] = uint8(top) - source[i]


@inner
def _split(words: Words, tops: Bytes, distances: Bytes, low: Bytes) -> None:
    for i in range(distances.size):
        word = words[i]
        distances[i] = tops[i] - uint8(word >> uint16(7))
        low[i] = uint8(word & uint16(0x7F)) | uint8(uint8(word >> uint16(8)) & uint8(0x80))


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
            prefetch((rest + i + _RUN,))
            _join_streamed((out + 2 * i, top + i, distance + i, rest + i))
        for i in range(at, at if streams else lines, LINE // 2):
            prefetch((rest + i + _RUN,))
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


@compiled
def encode(words: Words, rows: int, width: int, out: Bytes, vector: bool) -> int:
    """Returns the payload's length, or 0 if these values do not suit the code. `width` is a multiple of 8.

    `out` has `SLACK` more bytes than the block. `vector` chooses the faster twin, where the processor has one.
    """
    size, at = words.size // rows, words.size
    sums, tops = np.empty(width, np.float32), np.empty(min(size, width + _RUN), np.uint8)
    distances, scratch = np.empty(_RUN, np.uint8), np.empty(3 * _RUN, np.uint8)
    for first in range(0, words.size, size):
        row, ahead = words[first : first + size], signed(words.ctypes.data) + 2 * (first + size)
        top = out[at] = _find_tops(row, sums, tops) & 255
        at += 1
        _tile(tops, width)
        for start in range(0, width, _RUN):
            run = distances[: min(_RUN, width - start)]
            _subtract(top, tops[start:], run)
            at += _write_run(run, scratch, out[at:], ahead + 2 * start, vector)
            if at > 2 * words.size:
                return 0
        for start in range(0, size, _RUN):
            run = distances[: min(_RUN, size - start)]
            _split(row[start:], tops[start % width :], run, out[first + start :])
            at += _write_run(run, scratch, out[at:], ahead + 2 * start, vector)
            if at - words.size > (first + start + run.size + words.size // 16) // 2:
                return 0
    # Past 3.5 bits an exponent, the general codec does better.
    return at if 16 * (at - words.size) <= 7 * words.size else 0


@inner
def scratch_bytes(width: int) -> int:
    return width + 10 * _RUN + 2 * LINE


@inner
def decode_with(
    scratch: Bytes, low: Bytes, gaps: Gaps, codes: Bytes, shape: Shape, targets: Numbers, vector: bool
) -> bool:
    """`low` has a byte for each item, but for its gaps, and `codes` has the rest of the payload."""
    (rows, width, items), at = shape, 0
    size, distances, halves = items // rows, scratch[:_RUN], scratch[_RUN : 9 * _RUN + 2 * LINE]
    tops = scratch[9 * _RUN + 2 * LINE :][: min(size, width + _RUN)]
    for first in range(0, items, size):
        if at >= codes.size:
            return False
        top = signed(codes[at])
        at += 1
        for start in range(0, width, _RUN):
            run = distances[: min(_RUN, width - start)]
            taken = _read_run(codes[at:], halves, run, vector)
            if taken < 0:
                return False
            _subtract(top, run, tops[start : start + run.size])
            at += taken
        _tile(tops, width)
        for start in range(0, size, _RUN):
            run = distances[: min(_RUN, size - start)]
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
