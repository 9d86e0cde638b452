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
    _stack_distances(*_columns(trace), np.asarray(trace.tokens) // trace.block_tokens, by_distance)
    return np.cumsum(by_distance)


@compiled
def _stack_distances(parents: _Column, tips: _Column, flags: _Column, depths: _Column, by_distance: _Column) -> None:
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
