"""Compiled passes over a whole trace."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierkv.native.jit import compiled
from tierkv.planner.trace import LOADS, STORES, Trace

Counts = NDArray[np.int64]
_Column = NDArray[Any]
NEVER = 2**31 - 1


def _columns(trace: Trace) -> tuple[NDArray[np.uint32], NDArray[np.uint32], NDArray[np.uint8]]:
    return np.asarray(trace.parents), np.asarray(trace.tips), np.asarray(trace.flags)


def lru_hits(trace: Trace) -> Counts:
    """The blocks that hit in one LRU tier, for every capacity in blocks from zero to all of them."""
    by_distance = np.zeros(len(trace.parents), np.int64)
    depths, no_hits = np.asarray(trace.tokens) // trace.block_tokens, np.zeros((len(trace.tips), 0), np.int64)
    _stack_distances(*_columns(trace), depths, by_distance, np.zeros(0, np.int64), no_hits)
    return np.cumsum(by_distance)


def request_hits(
    trace: Trace, spaces: Counts, caches: Counts, capacities: list[int], most: _Column, step: int, at_points: bool
) -> Counts:
    """For each row and capacity, the blocks that hit in the LRU cache that `caches` gives that row.

    Rows share blocks only within one of `spaces`, which lies in one cache. A hit is at `most` so many blocks, and a
    multiple of `step`. With `at_points` it must end where an earlier prompt did, or where prompts parted.
    """
    (parents, tips, flags), depths = _columns(trace), np.asarray(trace.tokens) // trace.block_tokens
    room = min(int(depths.sum(dtype=np.int64)), (int(spaces.max()) + 1) * len(parents)) + 1
    own_parents, own_tips = np.zeros(room, np.uint32), np.zeros_like(tips)
    own_parents = own_parents[
        : _set_apart(parents, tips, np.argsort(spaces, kind="stable"), spaces, own_parents, own_tips)
    ]
    rows = np.argsort(caches, kind="stable")  # One cache's rows after another's, so that one stack serves for all.
    columns, hits = (
        (own_parents, own_tips[rows], flags[rows], depths[rows]),
        np.zeros((len(rows), len(capacities)), np.int64),
    )
    _stack_distances(*columns, np.zeros(len(own_parents), np.int64), np.array(capacities, np.int64), hits)
    hits[:] = np.minimum(hits, most[rows, None]) // step * step
    if at_points:
        _cut_to_points(*columns, most[rows].astype(np.int64), step, hits)
    hits[rows] = hits.copy()
    return hits


@compiled
def _set_apart(
    parents: _Column, tips: _Column, rows: _Column, spaces: _Column, own_parents: _Column, own_tips: _Column
) -> int:
    """Numbers the blocks anew for each space. `rows` has those of one space together. Returns the count."""
    numbers, count, first, space = np.zeros(len(parents), np.int64), 1, 1, -1
    for row in rows:
        if spaces[row] != space:
            space, first = spaces[row], count
        block, child = tips[row], 0
        while block and numbers[block] < first:
            numbers[block] = count
            own_parents[child], child, count, block = count if child else 0, count, count + 1, parents[block]
        own_parents[child], own_tips[row] = numbers[block] if child else 0, numbers[tips[row]]
    return count


@compiled
def _cut_to_points(
    parents: _Column, tips: _Column, flags: _Column, depths: _Column, ends: _Column, step: int, hits: _Column
) -> None:
    is_seen, is_point = np.zeros(len(parents), np.bool_), np.zeros(len(parents), np.bool_)
    chain, last_point = np.zeros(depths.max() + 1, np.int64), np.zeros(depths.max() + 1, np.int64)
    for row in range(len(tips)):
        block, known = tips[row], 0
        for depth in range(np.int64(depths[row]), 0, -1):
            chain[depth], block = block, parents[block]
        for depth in range(1, depths[row] + 1):
            last_point[depth] = depth if is_point[chain[depth]] else last_point[depth - 1]
            known += is_seen[chain[depth]]
            is_seen[chain[depth]] |= flags[row] & STORES > 0
        for column in range(hits.shape[1]):
            hits[row, column] = last_point[hits[row, column]]
        if flags[row] & STORES:
            is_point[chain[ends[row]]] = is_point[chain[known - known % step]] = True


@compiled
def _stack_distances(
    parents: _Column,
    tips: _Column,
    flags: _Column,
    depths: _Column,
    by_distance: _Column,
    capacities: _Column,
    hits: _Column,
) -> None:
    """Mattson's stack, counted by rows and not by blocks.

    The blocks whose last use is one row lie side by side in the stack, and later rows only ever take away their head.
    So one sum in a Fenwick tree over the rows places a whole run of them.
    """
    last_row = np.zeros(len(parents), np.uint32)  # Counted from 1.
    ends = np.zeros(len(tips) + 1, np.int64)  # The depth at which each row's run ends.
    tree = np.zeros(len(tips) + 1, np.int64)
    total = 0
    for row in range(1, len(tips) + 1):
        block, depth, flag = tips[row - 1], np.int64(depths[row - 1]), flags[row - 1]
        if not flag:
            continue
        while block and not last_row[block] and not flag & STORES:
            block, depth = parents[block], depth - 1
        ends[row] = depth
        # The runs come deepest first, which is oldest first, so taking one out does not move those still to come.
        while block:
            owner, run = np.int64(last_row[block]), 0
            offset, node = total - ends[owner], owner - 1
            while node > 0:
                offset -= tree[node]
                node &= node - 1
            while block and last_row[block] == owner:
                if owner and flag & LOADS:
                    by_distance[offset + depth] += 1
                last_row[block], block, depth, run = row, parents[block], depth - 1, run + 1
            if owner and flag & LOADS:
                for column in range(len(capacities)):
                    reach = min(depth + run, capacities[column] - offset)
                    if reach > max(depth, hits[row - 1, column]):
                        hits[row - 1, column] = reach
            if owner:
                total -= run
                while owner < len(tree):
                    tree[owner] -= run
                    owner += owner & -owner
        total, node = total + ends[row], np.int64(row)
        while node < len(tree):
            tree[node] += ends[row]
            node += node & -node


def next_uses(trace: Trace) -> NDArray[np.int32]:
    """For each block of each row in turn, head first, the next row that loads that block."""
    uses = np.empty(int((np.asarray(trace.tokens) // trace.block_tokens).sum(dtype=np.int64)), np.int32)
    _next_uses(*_columns(trace), uses)
    return uses


@compiled
def _next_uses(parents: _Column, tips: _Column, flags: _Column, uses: _Column) -> None:
    following, position = np.full(len(parents), NEVER, np.int32), len(uses)
    for row in range(len(tips) - 1, -1, -1):
        block = tips[row]
        while block:
            position -= 1
            uses[position] = following[block]
            if flags[row] & LOADS:
                following[block] = row
            block = parents[block]


def lifetime_hits(trace: Trace, seconds: float, least_tokens: int) -> Counts:
    """Each request's hit tokens in a cache with no bound that keeps a block for `seconds` after its last use."""
    hits, wanted = np.zeros(len(trace.tips), np.int64), np.asarray(trace.tokens) >= least_tokens
    parents, tips, flags = _columns(trace)
    _lifetime_hits(parents, tips, flags * wanted, np.asarray(trace.times), float(seconds), hits)
    return hits[flags & LOADS > 0] * trace.block_tokens


@compiled
def _lifetime_hits(
    parents: _Column, tips: _Column, flags: _Column, times: _Column, seconds: float, hits: _Column
) -> None:
    used_at = np.full(len(parents), -np.inf)
    for row in range(len(tips)):
        block = tips[row]
        while block and flags[row]:
            is_live = times[row] - used_at[block] <= seconds
            hits[row] += is_live
            if is_live or flags[row] & STORES:
                used_at[block] = times[row]
            block = parents[block]
