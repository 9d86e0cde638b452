"""Finds and reads the pieces of a record without LMDB's map.

The map would bring a record in by page faults, into the page cache, at a fraction of the device's rate. A direct read
goes at the device's rate and crowds nothing out, and a file that is cut meanwhile gives a short read, not a signal.
"""

import os

from tierkv.disk.lmdb_pages import (
    BRANCH,
    GARBLED,
    HEADER,
    LARGE,
    LEAF,
    NODE,
    UNREADABLE,
    field,
    pages_for,
    read_page,
    run_length,
)
from tierkv.native.jit import Bytes, Numbers, compiled, fadvise, inner, memmove, pread
from tierkv.sizes import KIB

# A value needs one run of free pages, and under churn long runs are scarce. So records are cut into pieces.
STRIDE = 256 * KIB
PIECE_BYTES = STRIDE - HEADER
DIRECT_BYTES = 64 * KIB  # Smaller records go through the page cache, whose read-ahead serves them better.
_WILL_NEED = os.POSIX_FADV_WILLNEED


@inner
def _key(page: Bytes, node: int) -> int:
    """The serial and the piece's number as one. A separator may be shorter than a key."""
    key, size = 0, field(page, node + 6, 2)
    for i in range(8):
        key = key << 8 | (page[node + NODE + i] if i < size else 0)
    return key


@inner
def _find(file: int, root: int, path: Bytes, key: int) -> int:
    """The place of a piece's node in the last page of `path`, or 0, or what is wrong. `path` spares repeated reads."""
    number, node = root, 0
    for level in range(len(path)):
        page, is_leaf = path[level], level == len(path) - 1
        if number < 2:
            return GARBLED
        if field(page, 0, 8) != number:
            outcome = read_page(file, number, page, LEAF if is_leaf else BRANCH)
            if outcome < 0:
                page[:8].fill(0)  # Or the next search would take it for sound.
                return outcome
        low, high = 0, (field(page, 12, 2) - HEADER) // 2
        while high - low > 1:
            middle = (low + high) // 2
            if _key(page, field(page, HEADER + 2 * middle, 2)) <= key:
                low = middle
            else:
                high = middle
        node = field(page, HEADER + 2 * low, 2)
        number = field(page, node, 6)
    return node if node and _key(path[-1], node) == key and field(path[-1], node + 6, 2) == 8 else 0


@compiled
def locate(file: int, root: int, path: Bytes, serials: Numbers, found: Numbers, ends: Numbers, tails: Bytes) -> int:
    """Gives a row of `found` the first page and the size of each piece, and returns the rows filled.

    Each record's row of `ends` gets its first row and the one past its last, or in place of that what is wrong. A piece
    so small that it lies in the tree is its record's last. It has page 0, and goes to its row of `tails`.
    """
    count = 0
    for i, serial in enumerate(serials):
        ends[i, 0] = node = count
        for number in range(2**16):
            node = _find(file, root, path, serial << 16 | number)
            if node <= 0 or count == len(found):
                break
            leaf = path[-1]
            is_large = field(leaf, node + 4, 2) == LARGE
            found[count, 0] = field(leaf, node + NODE + 8, 8) if is_large else 0
            found[count, 1] = size = field(leaf, node, 4)
            count += 1
            if not is_large:
                memmove(tails[i].ctypes.data, leaf[node + NODE + 8 :].ctypes.data, size)
                break
        ends[i, 1] = node if node < 0 else count
    return count


@inner
def read_apart(file: int, direct: int, page_bytes: int, found: Numbers, tail: Bytes, out: Bytes) -> int:
    """Reads the pieces to `out`, each after its header. Returns their size, or what is wrong.

    `out` is aligned to a page. For a large record it tries the descriptor `direct` first. Pieces that lie side by side
    take one read.
    """
    direct = direct if len(found) and found[0, 1] >= DIRECT_BYTES else file
    filled = size = waiting = 0
    for i in range(len(found)):
        first, pages, is_last = found[i, 0], pages_for(found[i, 1], page_bytes), i + 1 == len(found)
        waiting, size = waiting + pages * page_bytes, size + found[i, 1]
        if filled + waiting > out.size or found[i, 1] > PIECE_BYTES or (found[i, 1] < PIECE_BYTES and not is_last):
            return GARBLED
        if not first:
            memmove(out[filled + HEADER :].ctypes.data, tail.ctypes.data, min(found[i, 1], tail.size))
        elif is_last or found[i + 1, 0] != first + pages:
            target, offset = out[filled:].ctypes.data, (first + pages) * page_bytes - waiting
            got = pread(direct, target, waiting, offset)
            got = got if got == waiting else pread(file, target, waiting, offset)
            if got != waiting:
                return UNREADABLE if got < 0 else GARBLED
            filled, waiting = filled + waiting, 0
    for i in range(len(found)):
        if found[i, 0] and run_length(out[i * STRIDE :], found[i, 0]) != pages_for(found[i, 1], page_bytes):
            return GARBLED
    return size


@inner
def place_of(byte: int) -> int:
    """Where `read_apart` leaves a byte of the record."""
    return byte + HEADER * (byte // PIECE_BYTES + 1)


@inner
def close_up(out: Bytes, start: int, size: int) -> int:
    """Makes one run of the record's bytes from `start` on, and returns where that begins."""
    first = place_of(start)
    for at in range(start - start % PIECE_BYTES + PIECE_BYTES, size, PIECE_BYTES):
        memmove(out[first + at - start :].ctypes.data, out[place_of(at) :].ctypes.data, min(PIECE_BYTES, size - at))
    return first


@compiled
def fetch(file: int, direct: int, page_bytes: int, found: Numbers, tail: Bytes, out: Bytes) -> int:
    """As `read_apart`, but the record is one run after the first header."""
    size = read_apart(file, direct, page_bytes, found, tail, out)
    close_up(out, 0, size)
    return size


@compiled
def check_headers(file: int, page_bytes: int, found: Numbers, header: Bytes) -> int:
    """Returns 0, or what is wrong. LMDB frees as many pages as a piece's header says.

    It first asks for all the headers at once, so that neither this nor LMDB waits for each in turn.
    """
    for i in range(len(found)):
        if found[i, 0]:
            fadvise(file, found[i, 0] * page_bytes, page_bytes, _WILL_NEED)
    for i in range(len(found)):
        if found[i, 0]:
            got = pread(file, header.ctypes.data, HEADER, found[i, 0] * page_bytes)
            if got != HEADER or run_length(header, found[i, 0]) != pages_for(found[i, 1], page_bytes):
                return UNREADABLE if got < 0 else GARBLED
    return 0
