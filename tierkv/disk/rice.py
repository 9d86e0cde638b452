"""The codec for bfloat16: a fixed Rice code for each exponent's distance below its channel's top.

The exponents of values that scatter about zero have much the same distribution in every model, and this code is within
4% of its entropy. Being fixed, it needs no histogram, and nearly all its steps are vector instructions. It works on
runs that fit the first-level cache, so a block is read from memory once. docs/disk-format.md gives the bytes.
"""

import numpy as np
from numpy import uint8, uint16, uint32, uint64
from numpy.typing import NDArray

from tierkv.native.jit import Bytes, Words, compiled, inner, load, signed, store

Floats = NDArray[np.float32]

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
def _write_run(distances: Bytes, scratch: Bytes, out: Bytes) -> int:
    """Returns the bytes written."""
    eighth, ranks, codes, marked = distances.size // 8, scratch[:_RUN], scratch[_RUN:], scratch[2 * _RUN :]
    _rank(distances, ranks)
    odd = out[4 : 4 + eighth]
    for i in range(eighth):
        odd[i] = 0
    for bit in range(8):
        _gather_odd(ranks[bit * eighth :], bit, odd)
    _unary(ranks, codes, eighth)
    at, pending, bits, marks = 4 + eighth, uint64(0), uint64(0), 0
    for i in range(eighth):
        code = load(codes, 8 * i)
        pending |= (code & uint64(2**56 - 1)) << bits
        bits += (code >> uint64(56)) & uint64(63)
        store(out, at, pending)
        at += signed(bits >> uint64(3))
        pending >>= bits & uint64(56)
        bits &= uint64(7)
        if code >> uint64(63):
            store(marked, 8 * marks, uint64(i))
            marks += 1
    end = at = at + signed(bits > 0)
    for mark in range(marks):
        first = 8 * signed(load(marked, 8 * mark))
        for i in range(first, first + 8):
            if ranks[i] == _ESCAPE:
                out[at], out[at + 1], out[at + 2] = i & 255, i >> 8, distances[i]
                at += 3
    unary, escapes = end - 4 - eighth, (at - end) // 3
    out[0], out[1], out[2], out[3] = unary & 255, unary >> 8, escapes & 255, escapes >> 8
    return at


@inner
def _short(code: Bytes, at: int) -> int:
    return signed(code[at]) + 256 * signed(code[at + 1])


@inner
def _read_run(code: Bytes, halves: Bytes, distances: Bytes) -> int:
    """Returns the bytes read, or -1."""
    if code.size < 4:
        return -1
    eighth, unary_bytes, escapes = distances.size // 8, _short(code, 0), _short(code, 2)
    end = 4 + eighth + unary_bytes
    if unary_bytes > _RUN or end + 3 * escapes > code.size:
        return -1
    unary, count, tail = code[4 + eighth : end], 0, uint64(0)
    for i in range(unary.size):
        byte = unary[i]
        store(halves, count, _GAPS[byte] + tail)
        count += signed(_ONES[byte])
        tail = uint64(_TAILS[byte])
    if count != distances.size:
        return -1
    for bit in range(8):
        _unrank(halves[bit * eighth :], code[4:], bit, distances[bit * eighth : (bit + 1) * eighth])
    for at in range(end, end + 3 * escapes, 3):
        place = _short(code, at)
        if place >= distances.size:
            return -1
        distances[place] = code[at + 2]
    return end + 3 * escapes


@inner
def _add_sizes(words: Words, sums: Floats) -> None:
    for i in range(sums.size):
        sums[i] += uint32(uint32(words[i] & uint16(0x7FFF)) << uint32(16)).view(np.float32)


@inner
def _find_tops(row: Words, sums: Floats, tops: Bytes) -> int:
    """Fills in each channel's top, and returns the row's. The mean size is a steadier guide than the mean exponent."""
    width = sums.size
    tokens, total = row.size // width, 0
    for i in range(width):
        sums[i] = 0
    for token in range(tokens):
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


@inner
def _join(words: Words, tops: Bytes, distances: Bytes, low: Bytes) -> None:
    for i in range(distances.size):
        exponent, rest = uint16(uint8(tops[i] - distances[i])), uint16(low[i])
        words[i] = uint16(exponent << uint16(7)) | uint16(uint16(rest * uint16(0x101)) & uint16(0x807F))


@compiled
def encode(words: Words, rows: int, width: int, out: Bytes) -> int:
    """Returns the payload's length, or 0 if these values do not suit the code. `width` is a multiple of 8.

    `out` has `SLACK` more bytes than the block.
    """
    size, at = words.size // rows, words.size
    sums, tops = np.empty(width, np.float32), np.empty(min(size, width + _RUN), np.uint8)
    distances, scratch = np.empty(_RUN, np.uint8), np.empty(3 * _RUN, np.uint8)
    for first in range(0, words.size, size):
        row = words[first : first + size]
        top = out[at] = _find_tops(row, sums, tops) & 255
        at += 1
        _tile(tops, width)
        for start in range(0, width, _RUN):
            run = distances[: min(_RUN, width - start)]
            _subtract(top, tops[start:], run)
            at += _write_run(run, scratch, out[at:])
            if at > 2 * words.size:
                return 0
        for start in range(0, size, _RUN):
            run = distances[: min(_RUN, size - start)]
            _split(row[start:], tops[start % width :], run, out[first + start :])
            at += _write_run(run, scratch, out[at:])
            if at - words.size > (first + start + run.size + words.size // 16) // 2:
                return 0
    # Past 3.5 bits an exponent, the general codec does better.
    return at if 16 * (at - words.size) <= 7 * words.size else 0


@compiled
def decode(payload: Bytes, rows: int, width: int, words: Words) -> bool:
    """False if the payload is not a block of this shape."""
    size, at = words.size // rows, words.size
    tops = np.empty(min(size, width + _RUN), np.uint8)
    distances, halves = np.empty(_RUN, np.uint8), np.empty(8 * _RUN + 8, np.uint8)
    for first in range(0, words.size, size):
        if at >= payload.size:
            return False
        top = signed(payload[at])
        at += 1
        for start in range(0, width, _RUN):
            run = distances[: min(_RUN, width - start)]
            taken = _read_run(payload[at:], halves, run)
            if taken < 0:
                return False
            _subtract(top, run, tops[start : start + run.size])
            at += taken
        _tile(tops, width)
        for start in range(0, size, _RUN):
            run = distances[: min(_RUN, size - start)]
            taken = _read_run(payload[at:], halves, run)
            if taken < 0:
                return False
            _join(words[first + start :], tops[start % width :], run, payload[first + start :])
            at += taken
    return at == len(payload)
