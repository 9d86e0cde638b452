"""The tree of known blocks.

A block is a row number into typed columns, not an object: that takes a third of the memory, and gives the
garbage collector of the engine's process nothing to walk.
"""

from array import array
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from tierkv.directory.queues import FIRST_BLOCK, NO_BLOCK, view, widen
from tierkv.keys import Kind

_NO_KIND = Kind("", "", 0, chained=False)


class Index:
    """A block may be hollow: known for the sake of a descendant, a pin or a request, and stored nowhere.

    An orphan is a block whose parent was not on the disk at the opening. It joins the tree when that parent is added.
    """

    def __init__(self) -> None:
        self.blocks: dict[bytes, int] = {}
        self.key: list[bytes] = []  # Empty once the block is deleted. Its row lives on until its last lease ends.
        self.kind: list[Kind] = []
        self.end = array("I")  # The position just past the block's last token.
        self.used_at = array("d")
        self.low = bytearray()
        self.where = bytearray()  # A bit for each tier that has a complete copy.
        self.holds = array("I")  # Requests in progress. A held block leaves no tier.
        self.parent = array("I")
        self.first_child = array("I")
        self._next_sibling = array("I")
        self._prev_sibling = array("I")
        self.orphans: dict[int, bytes] = {}  # The key of each one's parent.
        self._waiting: dict[bytes, set[int]] = {}  # The same, the other way round.
        self._spare = array("I")
        self._growers: list[Callable[[int], None]] = []
        self.on_key: Callable[[int, int], None] | None = None  # Hears of each block that comes (1) or goes (-1).

    def on_grow(self, grow: Callable[[int], None]) -> None:
        """Keeps someone else's columns as long as these."""
        self._growers.append(grow)

    def _grow(self) -> None:
        old = len(self.key)
        size = old + old // 16 + 256
        self.key += [b""] * (size - old)
        self.kind += [_NO_KIND] * (size - old)
        widen(size, self.end, self.used_at, self.low, self.where, self.holds)
        widen(size, self.parent, self.first_child, self._next_sibling, self._prev_sibling)
        for grow in self._growers:
            grow(size)
        self._spare.extend(reversed(range(max(old, FIRST_BLOCK), size)))

    def add(self, key: bytes, kind: Kind, end: int, parent: int) -> int:
        if not self._spare:
            self._grow()
        block = self.blocks[key] = self._spare.pop()
        self.key[block], self.kind[block], self.end[block] = key, kind, end
        if parent:
            self._link(block, parent)
        if key in self._waiting and kind.chained:
            for child in [child for child in self._waiting[key] if end + self.kind[child].chained <= self.end[child]]:
                self._stop_waiting(child)
                self._link(child, block)
        if self.on_key:
            self.on_key(block, 1)
        return block

    def _link(self, block: int, parent: int) -> None:
        self.parent[block] = parent
        sibling = self._next_sibling[block] = self.first_child[parent]
        self.first_child[parent] = block
        if sibling:
            self._prev_sibling[sibling] = block

    def orphan(self, block: int, parent_key: bytes) -> None:
        self.orphans[block] = parent_key
        self._waiting.setdefault(parent_key, set()).add(block)

    def _stop_waiting(self, block: int) -> None:
        waiting = self._waiting[key := self.orphans.pop(block)]
        waiting.remove(block)
        if not waiting:
            del self._waiting[key]

    def parent_key(self, block: int) -> bytes:
        """Empty for the first block of a sequence."""
        return self.orphans.get(block) or self.key[self.parent[block]]

    def fill(self, blocks: dict[bytes, int], keys: list[bytes], kinds: list[Kind], parents: NDArray[np.int64]) -> None:
        """As an `add` of each to an empty index, from `FIRST_BLOCK` on. The caller sets `end` and tells `on_key`."""
        keys[:0], kinds[:0] = [b""] * FIRST_BLOCK, [_NO_KIND] * FIRST_BLOCK
        self.blocks, self.key, self.kind = blocks, keys, kinds
        self._grow()
        view(self.parent)[FIRST_BLOCK : FIRST_BLOCK + len(parents)] = parents
        children = np.flatnonzero(parents)
        children = children[np.argsort(parents[children], kind="stable")]
        parents, children = parents[children], children + FIRST_BLOCK
        is_last = np.diff(parents, append=0) != 0
        view(self.first_child)[parents[is_last]] = children[is_last]
        elder = np.flatnonzero(~is_last)
        view(self._next_sibling)[children[elder + 1]] = children[elder]
        view(self._prev_sibling)[children[elder]] = children[elder + 1]

    def forget_key(self, block: int) -> None:
        if self.key[block]:
            del self.blocks[self.key[block]]
            self.key[block] = b""
            if block in self.orphans:
                self._stop_waiting(block)
            if self.on_key:
                self.on_key(block, -1)

    def remove(self, block: int) -> int:
        """Frees the row of a block with no children, and returns its parent."""
        self.forget_key(block)
        parent, before, after = self.parent[block], self._prev_sibling[block], self._next_sibling[block]
        if before:
            self._next_sibling[before] = after
        elif parent:
            self.first_child[parent] = after
        if after:
            self._prev_sibling[after] = before
        self.parent[block] = self._prev_sibling[block] = self._next_sibling[block] = NO_BLOCK
        self.kind[block], self.low[block], self.used_at[block] = _NO_KIND, 0, 0
        self._spare.append(block)
        return parent

    def in_use(self, block: int) -> bool:
        return self.kind[block] is not _NO_KIND

    def stored(self, key: bytes) -> int:
        """The block with this key if a tier has it complete, else `NO_BLOCK`."""
        block = self.blocks.get(key, NO_BLOCK)
        return block if block and self.where[block] else NO_BLOCK

    def children(self, block: int) -> Iterator[int]:
        child = self.first_child[block]
        while child:
            yield child
            child = self._next_sibling[child]

    def forks(self, block: int, other_than: int) -> bool:
        """Whether a sequence goes on from `block` by another way than `other_than`."""
        return any(c != other_than and self.key[c] and self.kind[c].chained for c in self.children(block))

    def lineage(self, block: int) -> Iterator[int]:
        """A block, then its ancestors."""
        while block:
            yield block
            block = self.parent[block]

    def tail_first(self, blocks: Iterable[int]) -> list[int]:
        return sorted(blocks, key=lambda block: (-self.end[block], self.kind[block].chained))
