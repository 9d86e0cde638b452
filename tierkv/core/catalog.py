"""Blocks by key and not by prefix: what is stored, and where blocks that come with their own keys belong."""

import contextlib
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from tierkv.core.core import Core
from tierkv.core.load import Load
from tierkv.directory.matching import Piece, match
from tierkv.directory.queues import NO_BLOCK
from tierkv.keys import Chain, Kind, Prefix, salt_tenant
from tierkv.results import Reason

_LAST_END = 2**32 - 1  # That the index can hold.
_ROWS_A_SLICE = 4096


class Label(NamedTuple):
    """All that the directory knows of a block. `parent` is empty for the first of a sequence."""

    key: bytes
    parent: bytes
    kind: Kind
    end: int


class Catalog:
    def __init__(self, core: Core) -> None:
        self._core, self._directory, self._index = core, core.directory, core.directory.index

    def why_absent(self, key: bytes) -> Reason:
        with self._core.lock:
            left = self._directory.placement.departures.get(key)
        return left.reason if left else Reason.NEVER_STORED

    def has(self, keys: Iterable[bytes], or_arriving: bool = False) -> list[bool]:
        with self._core.lock:
            return [bool(self._index.stored(key)) or (or_arriving and self._directory.is_arriving(key)) for key in keys]

    def labels(self, blocks: Iterable[int]) -> list[Label]:
        """A parent comes before its children."""
        index = self._index
        with self._core.lock:
            ordered = reversed(index.tail_first(blocks))
            return [Label(index.key[b], index.parent_key(b), index.kind[b], index.end[b]) for b in ordered]

    def of_prefix(self, prefix: Prefix) -> list[Label]:
        with self._core.lock:
            tokens = match(prefix, self._index.stored)
            keys = (key for chain in prefix.chains for key in chain.keys[: tokens // chain.group.block_tokens])
            return self.labels(filter(None, map(self._index.stored, keys)))

    def of_scope(self, model: str | None, tenants: Container[str | None]) -> list[Label]:
        """None is any."""
        index, found = self._index, list[Label]()

        def listing() -> Iterator[int]:
            for block, kind in enumerate(index.kind):
                if index.where[block] and model in (None, kind.model) and (None in tenants or kind.tenant in tenants):
                    found.append(Label(index.key[block], index.parent_key(block), kind, index.end[block]))
                yield 0

        self._core.in_slices(listing)
        return sorted(found, key=lambda label: 2 * label.end - label.kind.chained)

    def _kinds(self) -> Iterable[Kind]:
        """It needs no lock, and lets go of the GIL as it goes."""
        kinds, found = self._index.kind, dict[int, Kind]()
        for start in range(0, len(kinds), _ROWS_A_SLICE):
            some = kinds[start : start + _ROWS_A_SLICE]
            found.update(zip(map(id, some), some, strict=True))
            time.sleep(0)
        return found.values()

    def tenants(self) -> set[str]:
        return {kind.tenant for kind in self._kinds()}

    def accounts(self) -> dict[str, dict[str, int]]:
        with self._core.lock:
            return self._directory.usage()

    def users(self, account: str) -> list[str]:
        """The tenants that share an account's key and quota, as `acme/alice` does that of `acme`."""
        known = self.tenants() if account in self._directory.accounts else ()
        return [tenant for tenant in known if tenant.startswith(f"{account}/")]

    def salted(self, salt: str) -> list[str]:
        """The tenants of a vLLM `cache_salt`: its own, and its name under the key of each engine that used it."""
        name = salt_tenant(salt)
        return [name, *(tenant for tenant in self.tenants() if tenant.endswith(f"/{name}"))]

    def models(self) -> set[str]:
        return {kind.model for kind in self._kinds()}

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

        Reopening keeps a record only if its parent ends earlier. So a page counts its end from its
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
