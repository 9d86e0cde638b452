"""The codec for bfloat16: a fixed Rice code for each exponent's distance below its channel's top.

The exponents of values that scatter about zero have much the same distribution in every model, and this code is within
4% of its entropy. Being fixed, it needs no histogram, and nearly all its steps are vector instructions. It works on
runs that fit the first-level cache, so a block is read from memory once. docs/disk-format.md gives the bytes.
"""

import numpy as np
from numpy import uint8, uint16, uint32, uint64
from numpy.typing import NDArray

from tierkv.disk.rice_vector import CAN_WRITE, RUN_STEP, write_ranks
from tierkv.native.jit import Bytes, Words, compiled, inner, load, signed, store
from tierkv.native.memory import prefetch

Floats = NDArray[np.float32]

RUN = 4096
_RANKS = 14  # So that the unary halves of eight ranks fit a word, with a byte to spare.
_TOP_OVER_MEAN = 2**2.4
_HEADROOM = 3
_ESCAPE = 0x80
_RUN_BYTES = 4 * RUN + 16  # More than any run can take.
SLACK = _RUN_BYTES + 1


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
    eighth, ranks, codes = distances.size // 8, scratch[:RUN], scratch[RUN:]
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
    eighth, marks = distances.size // 8, scratch[2 * RUN :]
    end = 0
    if CAN_WRITE:  # noqa: SIM102 (numba drops this branch where it could not compile it)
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
def tile(tops: Bytes, width: int) -> None:
    """Repeats the first `width`, so that a run is one flat loop wherever in a token it starts."""
    while width < tops.size:
        _copy(tops, tops[width : 2 * width])
        width *= 2


@inner
def subtract(top: int, source: Bytes, target: Bytes) -> None:
    for i in range(target.size):
        target[i] = uint8(top) - source[i]


@inner
def _split(words: Words, tops: Bytes, distances: Bytes, low: Bytes) -> None:
    for i in range(distances.size):
        word = words[i]
        distances[i] = tops[i] - uint8(word >> uint16(7))
        low[i] = uint8(word & uint16(0x7F)) | uint8(uint8(word >> uint16(8)) & uint8(0x80))


@compiled
def encode(words: Words, rows: int, width: int, out: Bytes, vector: bool) -> int:
    """Returns the payload's length, or 0 if these values do not suit the code. `width` is a multiple of 8.

    `out` has `SLACK` more bytes than the block. `vector` chooses the faster twin, where the processor has one.
    """
    size, at = words.size // rows, words.size
    sums, tops = np.empty(width, np.float32), np.empty(min(size, width + RUN), np.uint8)
    distances, scratch = np.empty(RUN, np.uint8), np.empty(3 * RUN, np.uint8)
    for first in range(0, words.size, size):
        row, ahead = words[first : first + size], signed(words.ctypes.data) + 2 * (first + size)
        top = out[at] = _find_tops(row, sums, tops) & 255
        at += 1
        tile(tops, width)
        for start in range(0, width, RUN):
            run = distances[: min(RUN, width - start)]
            subtract(top, tops[start:], run)
            at += _write_run(run, scratch, out[at:], ahead + 2 * start, vector)
            if at > 2 * words.size:
                return 0
        for start in range(0, size, RUN):
            run = distances[: min(RUN, size - start)]
            _split(row[start:], tops[start % width :], run, out[first + start :])
            at += _write_run(run, scratch, out[at:], ahead + 2 * start, vector)
            if at - words.size > (first + start + run.size + words.size // 16) // 2:
                return 0
    # Past 3.5 bits an exponent, the general codec does better.
    return at if 16 * (at - words.size) <= 7 * words.size else 0
