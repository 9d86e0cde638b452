"""The tree pages of an LMDB 0.9 file, read with plain reads by loops that trust nothing in them.

A page starts with its number in 8 bytes, 2 unused, its flags, and the two ends of its free space. The places of its
nodes follow. A node is a size or a child's number in 4 bytes, flags, the key's size, the key and then the value. A
large value lies in a run of pages of its own, after a header that counts them, and the node has the first one's number.
"""

import numpy as np

from tierkv.native.jit import Bytes, Numbers, compiled, inner, load, memmove, pread, signed

HEADER, NODE = 16, 8
BRANCH, LEAF, OVERFLOW = 1, 2, 4  # Of a page.
LARGE, TABLE = 1, 2  # Of a node.
MOST_DEPTH, MOST_KEY = 32, 511
PADDING = 8  # After a page in memory, since `field` loads eight bytes.
GARBLED, UNREADABLE = -1, -2


@inner
def field(data: Bytes, at: int, nbytes: int) -> int:
    return signed(load(data, at) & (np.uint64(2**64 - 1) >> np.uint64(64 - 8 * nbytes)))


@inner
def read_page(file: int, number: int, page: Bytes, flags: int) -> int:
    """Returns how many nodes it has, all of them within the page, or else what is wrong."""
    size = page.size - PADDING
    got = pread(file, page.ctypes.data, size, number * size)
    if got != size:
        return UNREADABLE if got < 0 else GARBLED
    lower, upper = field(page, 12, 2), field(page, 14, 2)
    if field(page, 0, 8) != number or field(page, 10, 2) != flags or lower & 1 or not HEADER < lower <= upper <= size:
        return GARBLED
    taken = 0
    for place in range(HEADER, lower, 2):
        node = field(page, place, 2)
        if node < upper or node & 1 or node + NODE > size:
            return GARBLED
        length = NODE + field(page, node + 6, 2)
        if length > NODE + MOST_KEY:
            return GARBLED
        if flags == LEAF:
            length += 8 if field(page, node + 4, 2) == LARGE else field(page, node, 4)
        if node + length > size:
            return GARBLED
        taken += length + (length & 1)
    return (lower - HEADER) // 2 if taken == size - upper else GARBLED


@inner
def pages_for(nbytes: int, page_bytes: int) -> int:
    return (HEADER + nbytes - 1) // page_bytes + 1


@inner
def run_length(header: Bytes, number: int) -> int:
    """The pages of a large value by its header, or 0 if that is none."""
    return field(header, 12, 4) if field(header, 0, 8) == number and field(header, 10, 2) == OVERFLOW else 0


@inner
def _claim(owned: Bytes, first: int, count: int) -> bool:
    if not 0 <= first <= owned.size - count:
        return False
    for number in range(first, first + count):
        if owned[number]:
            return False
        owned[number] = 1
    return True


@inner
def _compare(key: Bytes, other: Bytes, numeric: bool) -> int:
    common = min(key.size, other.size)
    for i in range(common):
        at = common - 1 - i if numeric else i
        if key[at] != other[at]:
            return 1 if key[at] > other[at] else -1
    return key.size - other.size


@compiled
def walk(file: int, table: Numbers, numeric: bool, owned: Bytes, path: Bytes, data: Bytes, items: Numbers) -> int:
    """Checks a tree, and marks its pages in `owned`. Returns 0, or what is wrong.

    `table` is its depth, its counts of branch, leaf and overflow pages and of items, and its root. The counts are
    left as what the walk did not find. `path` has a row for a page of each level, and one for the last key.

    If `items` has rows, each key and value go to `data`, and their row gets their end, the key's size and the flags.
    If not, no large value is read, and not even its header is checked.
    """
    depth, page_bytes, last = table[0], path.shape[1] - PADDING, path[-1]
    counts, places = np.zeros(depth, np.int64), np.zeros(depth, np.int64)
    level, entering, last_size, may_equal, end, item = 0, table[5], 0, 0, 0, 0
    while level >= 0:
        page, is_leaf = path[level], level == depth - 1
        if entering >= 0:
            if not _claim(owned, entering, 1):
                return GARBLED
            counts[level] = read_page(file, entering, page, LEAF if is_leaf else BRANCH)
            if counts[level] < (1 if is_leaf or numeric else 2):
                return min(counts[level], GARBLED)
            table[2 if is_leaf else 1] -= 1
            places[level], entering = 0, -1
        if places[level] == counts[level]:
            level -= 1
            continue
        node = field(page, HEADER + 2 * places[level], 2)
        size, flags, key_size = field(page, node, 4), field(page, node + 4, 2), field(page, node + 6, 2)
        key = page[node + NODE : node + NODE + key_size]
        if is_leaf or places[level]:  # The first key of a branch page means nothing.
            if (numeric and key_size != 8) or _compare(key, last[:last_size], numeric) + may_equal <= 0:
                return GARBLED
            memmove(last.ctypes.data, key.ctypes.data, key_size)
            last_size, may_equal = key_size, 0 if is_leaf else 1
        places[level] += 1
        if not is_leaf:
            level, entering = level + 1, size | flags << 32
            continue
        table[4] -= 1
        first, pages = field(page, node + NODE + key_size, 8), pages_for(size, page_bytes)
        if len(items):
            if item == len(items) or end + key_size + max(size, HEADER) > data.size:
                return GARBLED
            memmove(data[end:].ctypes.data, key.ctypes.data, key_size + (0 if flags == LARGE else size))
            value = data[end + key_size :]
            end += key_size + size
            items[item, 0], items[item, 1], items[item, 2] = end, key_size, flags
            item += 1
            if flags == LARGE:
                if pread(file, value.ctypes.data, HEADER, first * page_bytes) != HEADER:
                    return GARBLED
                if run_length(value, first) < pages:
                    return GARBLED
                pages = run_length(value, first)
                if pread(file, value.ctypes.data, size, first * page_bytes + HEADER) != size:
                    return GARBLED
        if flags == LARGE:
            if not _claim(owned, first, pages):
                return GARBLED
            table[3] -= pages
        elif flags and not (flags == TABLE and len(items)):
            return GARBLED
    return 0
