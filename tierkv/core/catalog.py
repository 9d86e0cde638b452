"""Blocks by key and not by prefix: what is stored, and where blocks that come with their own keys belong."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from tierkv.core.core import Core
from tierkv.core.load import Load
from tierkv.directory.matching import Piece, match
from tierkv.directory.queues import NO_BLOCK
from tierkv.keys import Chain, Kind, Prefix

_LAST_END = 2**32 - 1  # That the index can hold.


class Label(NamedTuple):
    """All that the directory knows of a block. `parent` is empty for the first of a sequence."""

    key: bytes
    parent: bytes
    kind: Kind
    end: int


class Catalog:
    def __init__(self, core: Core) -> None:
        self._core, self._directory, self._index = core, core.directory, core.directory.index

    def has(self, keys: Iterable[bytes], or_arriving: bool = False) -> list[bool]:
        with self._core.lock:
            return [bool(self._index.stored(key)) or (or_arriving and self._directory.is_arriving(key)) for key in keys]

    def labels(self, blocks: Iterable[int]) -> list[Label]:
        """A parent comes before its children."""
        index = self._index
        with self._core.lock:
            ordered = reversed(index.tail_first(blocks))
            return [Label(index.key[b], index.key[index.parent[b]], index.kind[b], index.end[b]) for b in ordered]

    def of_prefix(self, prefix: Prefix) -> list[Label]:
        with self._core.lock:
            tokens = match(prefix, self._index.stored)
            keys = (key for chain in prefix.chains for key in chain.keys[: tokens // chain.group.block_tokens])
            return self.labels(filter(None, map(self._index.stored, keys)))

    def of_scope(self, model: str | None, tenants: Container[str | None]) -> list[Label]:
        """None is any."""
        index = self._index
        with self._core.lock:
            stored = (b for b in index.blocks.values() if index.where[b] and model in (None, index.kind[b].model))
            return self.labels(b for b in stored if None in tenants or index.kind[b].tenant in tenants)

    def tenants(self) -> set[str]:
        with self._core.lock:
            kinds = list(self._index.kind)
        return {kind.tenant for kind in kinds}

    def accounts(self) -> dict[str, dict[str, int]]:
        with self._core.lock:
            return self._directory.usage()

    def take_departures(self) -> list[bytes]:
        """The keys that have left since the last call."""
        with self._core.lock:
            departures = self._directory.placement.departures
            left, departures.news = departures.news or [], []
            return left

    def load(self, wanted: Sequence[tuple[bytes, int]]) -> Load:
        """Of blocks by key and size, up to the first that is gone. Each counts as one token."""
        pieces = list[Piece]()
        with self._core.lock:
            for number, (key, nbytes) in enumerate(wanted):
                if not (block := self._index.stored(key)) or self._index.kind[block].nbytes != nbytes:
                    break
                pieces.append(Piece(number + 1, 0, number, block))
            return Load(self._core).hold(pieces, self._directory.tiers.top)

    @contextlib.contextmanager
    def _holding(self, blocks: Callable[[], Iterable[int]]) -> Iterator[bool]:
        placement = self._directory.placement
        with self._core.lock:
            for block in (held := list(blocks())):
                placement.hold(block)
        try:
            yield bool(held)
        finally:
            with self._core.lock:
                for block in held:
                    placement.release(block)

    def planted(self, chain: Chain, tokens: int, after: bytes, linked: bool) -> contextlib.AbstractContextManager[bool]:
        """Gives pages of `tokens` tokens their places in the tree, and holds them there for a put to fill.

        Reopening keeps a record only if its parent is there and ends earlier. So a page counts its end from its
        parent's, and a batch whose parent is not stored starts a tree of its own. That batch is still worth storing:
        the engine may keep the head in its own memory for days, and never offer it again.
        """

        def plant() -> Iterator[int]:
            index, previous = self._index, self._index.stored(after)
            for key in chain.keys:
                parent = previous if linked and previous and index.end[previous] + tokens <= _LAST_END else NO_BLOCK
                end = (index.end[parent] if parent else 0) + tokens
                yield (previous := index.blocks.get(key) or index.add(key, chain.kind, end, parent))

        return self._holding(plant)

    def grafted(self, label: Label) -> contextlib.AbstractContextManager[bool]:
        """The same for a block that says where it belongs. False if it has no parent here that it could follow."""

        def graft() -> list[int]:
            index, parent = self._index, self._index.blocks.get(label.parent, NO_BLOCK)
            present = parent and self._directory.placement.present(parent)
            if label.parent and not (present and _follows(label, *self.labels([parent]))):
                return []
            block = index.blocks.get(label.key) or index.add(label.key, label.kind, label.end, parent)
            return [block] if index.kind[block] == label.kind else []

        return self._holding(graft)


def _follows(child: Label, parent: Label) -> bool:
    same_scope = (child.kind.model, child.kind.tenant) == (parent.kind.model, parent.kind.tenant)
    return same_scope and parent.kind.chained and parent.end + child.kind.chained <= child.end
