"""A store for engines that name their pages themselves, and show no tokens."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from tierkv.directory.queues import NO_BLOCK
from tierkv.directory.storing import Offer
from tierkv.errors import InputError
from tierkv.keys import Chain, Kind, Prefix, digest
from tierkv.layout import Latent, Recurrent
from tierkv.remote.below import Batch
from tierkv.store.assembly import Assembly
from tierkv.store.hits import NOTHING, Claim
from tierkv.store.kvstore import KVStore
from tierkv.store.shared import Deadline
from tierkv.store.tensors import Part
from tierkv.store.transfers import run_load, run_put

# The directory sees a batch as a whole sequence of one-token blocks, wherever in the engine's sequence it starts.
ONE_TOKEN = Latent(layers=1, width=1, block_tokens=1)
_LAST_END = 2**32 - 1  # That the index can hold.


class KeyedStore(KVStore):
    """Each page is one block of a group of the layout. Its name must cover all the tokens up to its end.

    A page is a tensor of any shape and strides that has the block's bytes in items of the group's size.
    """

    tenant = ""  # Whose pages they are. The service has a store of its own for each tenant.

    def has_pages(self, group: int, names: Sequence[str]) -> list[bool]:
        """Changes and holds nothing, so a later `get_pages` may find less."""
        with self._call() as parts:
            keys = self._page_keys(group, names)
            found = parts.find(self._batch(group, list(dict.fromkeys(names)))) if parts.remote else NOTHING
            with self._lock:
                stored = [key in found or bool(parts.shared.directory.index.stored(key)) for key in keys]
            if parts.recorder and group == 0:
                parts.recorder.record_batch("load", keys, self.layout.groups[0], [*stored, False].index(False))
            return stored

    def get_pages(self, group: int, names: Sequence[str], out: Sequence[torch.Tensor]) -> int:
        """Fills `out` up to the first page that is missing or damaged, and returns the count. It leaves the rest."""
        with self._call() as parts:
            prefix, target = self._batch(group, names), self._part(group, names, out)
            page_tokens, pulled = self.layout.groups[group].block_tokens, NOTHING
            if parts.remote:
                with self._planted(parts, prefix.anchor, page_tokens, b"", linked=True):
                    pulled = parts.pull(prefix)
            with self._lock:
                claim = Claim(parts.shared, prefix, pulled=pulled)
            count, loading = claim.tokens, claim.loading
            try:
                if (failed_at := run_load(parts.traffic, loading, [target])) is not None:
                    count = failed_at - 1
            finally:
                with self._lock:
                    loading.close()
            if group == 0:  # The other groups hold the same tokens, which would be counted twice.
                with self._lock:
                    parts.shared.counters.requested_tokens += len(names) * page_tokens
                    claim.count(count, page_tokens)
            return count

    def put_pages(
        self,
        group: int,
        names: Sequence[str],
        pages: Sequence[torch.Tensor],
        *,
        after: str | None = None,
        linked: bool = True,
    ) -> int:
        """Copies the pages that are not yet stored, and returns how many would now hit, from the first on.

        `linked` pages follow one another and the page named `after`, and the last tier drops them tail first.
        Others, such as states, are each of use alone.
        """
        with self._call() as parts:
            prefix, source = self._batch(group, names), self._part(group, names, pages)
            parent = b"" if after is None else self._page_keys(group, [after])[0]
            with self._planted(parts, prefix.anchor, self.layout.groups[group].block_tokens, parent, linked):
                offer = Offer(prefix, [range(len(names))])
                stored = run_put(parts.traffic, offer, [source], Deadline(parts.shared.timeout))
            parts.push(prefix, 0, stored)
            if parts.recorder and group == 0:
                parts.recorder.record_batch(
                    "put", [*filter(None, [parent]), *prefix.anchor.keys], self.layout.groups[0]
                )
            return stored

    @contextlib.contextmanager
    def _planted(self, parts: Assembly, chain: Chain, tokens: int, parent_key: bytes, linked: bool) -> Iterator[None]:
        """Gives each page its place in the tree, and holds it there for the put to fill.

        Reopening keeps a record only if its parent is there and ends earlier. So a page counts its end from its
        parent's, and a batch whose parent is not stored starts a tree of its own. That batch is still worth storing:
        the engine may keep the head in its own memory for days, and never offer it again.
        """
        index, placement = parts.shared.directory.index, parts.shared.directory.placement
        held = []
        with self._lock:
            previous = index.stored(parent_key)
            for key in chain.keys:
                parent = previous if linked and previous and index.end[previous] + tokens <= _LAST_END else NO_BLOCK
                end = (index.end[parent] if parent else 0) + tokens
                previous = index.blocks.get(key) or index.add(key, chain.kind, end, parent)
                placement.hold(previous)
                held.append(previous)
        try:
            yield
        finally:
            with self._lock:
                for block in held:
                    placement.release(block)

    def _batch(self, group: int, names: Sequence[str]) -> Prefix:
        if len(set(names)) != len(names):
            raise InputError("A batch may name a page only once.")
        kind = Kind(self.layout.model, self.tenant, self.layout.groups[group].block_bytes, chained=True)
        chain = Chain(ONE_TOKEN, kind, self._page_keys(group, names))
        return Batch((chain,), chain, 1, len(names), self.layout.groups[group])

    def _part(self, group: int, names: Sequence[str], pages: Sequence[torch.Tensor]) -> Part:
        wanted = self.layout.groups[group]
        if len(pages) != len(names):
            raise InputError(f"There are {len(names)} names and {len(pages)} pages.")
        for page in pages:
            if (page.nbytes, page.itemsize) != (wanted.block_bytes, wanted.item_bytes):
                raise InputError(
                    f"A page has {page.nbytes} bytes of {page.dtype}, "
                    f"but the layout needs {wanted.block_bytes} of {wanted.dtype_name}."
                )
        # Pages lie anywhere in the engine's pool, so they are copied one at a time, as states are.
        return Part(Recurrent(layers=1, width=1, block_tokens=1, dtype=wanted.dtype), dict(enumerate(pages, 1)))

    def _page_keys(self, group: int, names: Sequence[str]) -> list[bytes]:
        scope = [self.tenant] if self.tenant else []
        return [digest(self._keys.identity, "page", group, name, *scope) for name in names]
