"""Fills an empty directory with what was on the disk, a column at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tierkv.directory.placement import Placement
from tierkv.directory.queues import FIRST_BLOCK, NO_BLOCK, view
from tierkv.keys import KEY_BYTES, VACANT
from tierkv.results import Reason

_SLICE = 512
Spare = tuple[bytes, int, int]  # A key, and the address and size of a record.


class Found(NamedTuple):
    """The records that were on the disk when it was opened. A root's parent is zeros. `kind` holds objects."""

    key: NDArray[np.void]
    parent: NDArray[np.void]
    kind: NDArray[np.object_]
    chained: NDArray[np.bool_]
    end: NDArray[np.uint32]
    low: NDArray[np.bool_]
    used_at: NDArray[np.float64]
    address: NDArray[np.int64]
    size: NDArray[np.int64]


def _equal(keys: NDArray[np.void], others: Any) -> NDArray[np.bool_]:
    same = keys.view(np.uint64) == others.view(np.uint64)
    both: NDArray[np.bool_] = same[::2] & same[1::2]
    return both


def _link(found: Found, rank: NDArray[np.int64], blocks: dict[bytes, int]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Each record's parent as a block, and which records can never be reached.

    A parent must come before its child. A named page whose parent was stored again with a later end stays an orphan.
    """
    rows = np.arange(len(rank))
    follows = np.r_[False, _equal(found.parent[1:], found.key[:-1])][: len(rank)]
    is_root = _equal(found.parent, np.zeros(len(rank), f"V{KEY_BYTES}"))
    parents = np.where(follows, rows + (FIRST_BLOCK - 1), NO_BLOCK)
    apart = np.flatnonzero(~(follows | is_root))
    parents[apart] = [blocks.get(key, NO_BLOCK) for key in found.parent[apart].tolist()]
    above = np.where(parents, parents - FIRST_BLOCK, rows)
    lost = (parents != NO_BLOCK) & ~found.chained[above]
    early = rank[above] + (above >= rows) > rank
    parents[early], above[early] = NO_BLOCK, rows[early]
    lost[apart] |= found.parent[apart] == np.void(VACANT)
    for _ in range(len(rank).bit_length() if lost.any() else 0):  # Each round looks twice as far up.
        lost, above = lost | lost[above], above[above]
    return parents, lost


def _all_but_one(found: Found, keys: list[bytes]) -> NDArray[np.bool_]:
    """Of the records of each block. Named pages may differ in their ends, and the least suits every child."""
    order = np.lexsort((found.used_at, -found.end.astype(np.int64))).tolist()
    others = np.ones(len(keys), np.bool_)
    others[list(dict(zip(map(keys.__getitem__, order), order, strict=True)).values())] = False
    return others


def restore(placement: Placement, found: Found) -> list[Spare]:
    """Fills the disk tier, perhaps past its capacity. Records that can never be reached go to the trash.

    Returns the further records of the blocks that have several.
    """
    index, disk, spares = placement.index, placement.tiers.disk, list[Spare]()
    assert disk is not None
    while True:
        keys, rank = found.key.tolist(), 2 * found.end.astype(np.int64) + ~found.chained
        blocks = dict(zip(keys, range(FIRST_BLOCK, FIRST_BLOCK + len(keys)), strict=True))
        if len(blocks) < len(keys):
            useless = _all_but_one(found, keys)
            spares += zip(*(part[useless].tolist() for part in (found.key, found.address, found.size)), strict=True)
        else:
            parents, useless = _link(found, rank, blocks)
            placement.backlog.trash += zip(found.address[useless].tolist(), found.size[useless].tolist(), strict=True)
        if not useless.any():
            break
        found = Found(*(column[~useless] for column in found))  # type: ignore[arg-type]
    rows = slice(FIRST_BLOCK, FIRST_BLOCK + len(blocks))
    index.fill(blocks, keys, found.kind.tolist(), parents)
    heads = np.flatnonzero(parents == NO_BLOCK)
    for row, parent in zip(heads.tolist(), found.parent[heads].tolist(), strict=True):
        if any(parent):
            index.orphan(row + FIRST_BLOCK, parent)
    view(index.end)[rows], view(index.low)[rows], view(index.where)[rows] = found.end, found.low, disk.bit
    view(index.used_at)[rows] = np.minimum(found.used_at, placement.stamp())
    view(disk.size)[rows], view(disk.place)[rows] = found.size, found.address
    disk.used, disk.blocks = int(found.size.sum()), len(blocks)
    leaving = np.lexsort((-rank, found.used_at))  # The oldest first, and a sequence's tail before its head.
    disk.order.fill(leaving + FIRST_BLOCK, early=found.low[leaving])
    if index.on_key:
        for block in blocks.values():
            index.on_key(block, 1)
    return spares


def in_slices(found: Found) -> Iterator[Found]:
    """Parents before their children."""
    order = np.argsort(2 * found.end.astype(np.int64) + ~found.chained, kind="stable")
    for start in range(0, len(order), _SLICE):
        yield Found(*(column[order[start : start + _SLICE]] for column in found))  # type: ignore[arg-type]


def merge(placement: Placement, found: Found) -> list[Spare]:
    """As `restore`, for a directory that is in use. The tier's capacity grows to hold them."""
    index, disk, spares, now = placement.index, placement.tiers.disk, list[Spare](), placement.stamp()
    assert disk is not None
    for key, above, kind, chained, end, low, used_at, address, size in zip(*(c.tolist() for c in found), strict=True):
        block, parent = index.blocks.get(key, NO_BLOCK), index.blocks.get(above, NO_BLOCK)
        left = None if block else placement.departures.get(key)
        follows = index.kind[parent].chained and index.end[parent] + chained <= end if parent else not any(above)
        if not follows or (left and left.reason is Reason.DELETED):
            placement.backlog.trash.append((address, size))
        elif block and (disk.size[block] or index.kind[block] != kind):
            spares.append((key, address, size))
        else:
            if not block:
                block = index.add(key, kind, end, parent)
                index.low[block], index.used_at[block] = low, min(used_at, now)
            disk.occupy(block, size)
            disk.place[block] = address
            index.where[block] |= disk.bit
            placement.backlog.want_copy(block)
            if not disk.pins[block] and (index.low[block] or not parent):
                disk.order.push(block, early=bool(index.low[block]))
            elif not disk.pins[block]:
                disk.order.push_before(block, parent)
            placement.settle(block)
    disk.capacity = max(disk.capacity, disk.used)
    return spares
