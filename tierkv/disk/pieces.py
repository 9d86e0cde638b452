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
def locate(file: int, root: int, path: Bytes, serials: Numbers, found: Numbers, tail: Bytes) -> int:
    """Gives a row of `found` the first page and the size of each piece. Returns the rows filled, or what is wrong.

    A piece so small that it lies in the tree is its record's last. It has page 0, and goes to `tail`.
    """
    count = 0
    for serial in serials:
        for number in range(2**16):
            node = _find(file, root, path, serial << 16 | number)
            if node < 0 or count == len(found):
                return node if node < 0 else count
            if not node:
                break
            leaf = path[-1]
            is_large = field(leaf, node + 4, 2) == LARGE
            found[count, 0] = field(leaf, node + NODE + 8, 8) if is_large else 0
            found[count, 1] = size = field(leaf, node, 4)
            count += 1
            if not is_large:
                memmove(tail.ctypes.data, leaf[node + NODE + 8 :].ctypes.data, size)
                break
    return count


@compiled
def fetch(file: int, direct: int, page_bytes: int, found: Numbers, tail: Bytes, out: Bytes) -> int:
    """Joins the pieces at the start of `out`, which is aligned to a page. Returns their size, or what is wrong.

    It tries the descriptor `direct` first. Pieces that lie side by side take one read.
    """
    filled = size = waiting = 0
    for i in range(len(found)):
        first, pages = found[i, 0], pages_for(found[i, 1], page_bytes)
        waiting += pages * page_bytes
        if filled + waiting > out.size:
            return GARBLED
        if first and (i + 1 == len(found) or found[i + 1, 0] != first + pages):
            target, offset = out[filled:].ctypes.data, (first + pages) * page_bytes - waiting
            got = pread(direct, target, waiting, offset)
            got = got if got == waiting else pread(file, target, waiting, offset)
            if got != waiting:
                return UNREADABLE if got < 0 else GARBLED
            filled, waiting = filled + waiting, 0
    start = 0
    for i in range(len(found)):
        first, pages = found[i, 0], pages_for(found[i, 1], page_bytes)
        if first and run_length(out[start:], first) != pages:
            return GARBLED
        source = out[start + HEADER :].ctypes.data if first else tail.ctypes.data
        memmove(out[size:].ctypes.data, source, found[i, 1])
        start, size = start + pages * page_bytes, size + found[i, 1]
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
