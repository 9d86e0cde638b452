"""A store for engines that name their pages themselves, and show no tokens."""

import time
from collections.abc import Sequence
from typing import Any, Self

import torch

from tierkv.clock import Deadline
from tierkv.core.catalog import Catalog
from tierkv.core.copy import Relay
from tierkv.core.core import Core
from tierkv.core.load import Load
from tierkv.core.parts import Part
from tierkv.core.put import Put
from tierkv.directory.matching import NOTHING
from tierkv.directory.storing import Offer
from tierkv.errors import InputError
from tierkv.keys import ONE_TOKEN, Chain, KeyMaker, Kind, digest
from tierkv.layout import Group, Layout
from tierkv.remote.below import Batch
from tierkv.store.arguments import check_deletion
from tierkv.store.store import Store, open_core


def page_part(group: Group, names: Sequence[str], pages: Sequence[torch.Tensor]) -> Part:
    if len(pages) != len(names):
        raise InputError(f"There are {len(names)} names and {len(pages)} pages.")
    for page in pages:
        if (page.nbytes, page.itemsize) != (group.block_bytes, group.item_bytes):
            raise InputError(
                f"A page has {page.nbytes} bytes of {page.dtype}, "
                f"but the layout needs {group.block_bytes} of {group.dtype_name}."
            )
    return Part(dict(enumerate(pages)))


class NamedStore(Store):
    """Each page is one block of a group of the layout. Its name must cover all the tokens up to its end.

    A page is a tensor of any shape and strides that has the block's bytes in items of the group's size. The directory
    sees a batch as a whole sequence of one-token blocks, wherever in the engine's sequence it starts.
    """

    def __init__(self, layout: Layout, core: Core, tenant: str = "", is_owner: bool = False) -> None:
        super().__init__(core, is_owner)
        self.records = True  # Whether its calls go into the core's trace.
        self.admission: str | None = None  # For its puts, in place of the core's setting.
        self.layout, self._tenant, self._identity = layout, tenant, KeyMaker(layout).identity

    @classmethod
    def open(cls, layout: Layout, path: object = None, **settings: Any) -> Self:
        return cls(layout, open_core(layout, {"path": path, **settings}), is_owner=True)

    def has_pages(self, group: int, names: Sequence[str]) -> list[bool]:
        """Changes and holds nothing, so a later `get_pages` may find less."""
        with self._call() as core:
            keys = self._page_keys(group, names)
            found = core.find(self._batch(group, list(dict.fromkeys(names)))) if core.remote else NOTHING
            stored = [here or key in found for key, here in zip(keys, Catalog(core).has(keys), strict=True)]
            if group == 0:  # The other groups hold the same tokens, which would be counted twice.
                first, count = self.layout.groups[0], [*stored, False].index(False)
                core.activity.note_lookup(len(names) * first.block_tokens, count * first.block_tokens)
                if count < len(names):
                    core.activity.note_miss(Catalog(core).why_absent(keys[count]))
                if core.recorder and self.records:
                    core.recorder.record_batch("load", keys, first, count)
            return stored

    def get_pages(self, group: int, names: Sequence[str], out: Sequence[torch.Tensor] | Relay) -> int:
        """Fills `out` up to the first page that is missing or damaged, and returns the count.

        Each later page is left as it was, or has its own bytes.
        """
        with self._call() as core:
            prefix, target = self._batch(group, names), self._parts(group, names, out)
            page_tokens, pulled, start = self.layout.groups[group].block_tokens, NOTHING, time.monotonic()
            if core.remote:
                with Catalog(core).planted(prefix.anchor, page_tokens, b"", linked=True):
                    pulled = core.pull(prefix)
            with Load(core).claim(prefix, pulled=pulled) as load:
                count = load.run(target)
            core.offer(prefix, count, pulled)
            if group == 0:
                core.count(requested_tokens=len(names) * page_tokens)
                core.activity.note_load(load.count(count, page_tokens), start)
            return count

    def put_pages(
        self,
        group: int,
        names: Sequence[str],
        pages: Sequence[torch.Tensor] | Relay,
        *,
        after: str | None = None,
        linked: bool = True,
    ) -> int:
        """Copies the pages that are not yet stored, and returns how many would now hit, from the first on.

        `linked` pages follow one another and the page named `after`, and the last tier drops them tail first.
        Others, such as states, are each of use alone.
        """
        with self._call() as core:
            prefix, source = self._batch(group, names), self._parts(group, names, pages)
            parent = b"" if after is None else self._page_keys(group, [after])[0]
            with Catalog(core).planted(prefix.anchor, self.layout.groups[group].block_tokens, parent, linked):
                offer = Offer(prefix, [range(len(names))], admission=self.admission)
                stored = Put(core, offer).run(source, Deadline(core.timeout))
            core.push(prefix, 0, stored)
            if core.recorder and self.records and group == 0:
                core.recorder.record_batch("put", [*filter(None, [parent]), *prefix.anchor.keys], self.layout.groups[0])
            return stored

    def delete(self, *, tenant: str | None = None, model: str | None = None, everything: bool = False) -> int:
        with self._call() as core:
            check_deletion(False, False, tenant, model, everything)
            return core.delete(None, model, tenant)

    def _batch(self, group: int, names: Sequence[str]) -> Batch:
        if len(set(names)) != len(names):
            raise InputError("A batch may name a page only once.")
        kind = Kind(self.layout.model, self._tenant, self.layout.groups[group].block_bytes, chained=True)
        chain = Chain(ONE_TOKEN, kind, self._page_keys(group, names))
        return Batch((chain,), chain, 1, len(names), self.layout.groups[group])

    def _parts(self, group: int, names: Sequence[str], pages: Sequence[torch.Tensor] | Relay) -> list[Part] | Relay:
        return pages if callable(pages) else [page_part(self.layout.groups[group], names, pages)]

    def _page_keys(self, group: int, names: Sequence[str]) -> list[bytes]:
        scope = [self._tenant] if self._tenant else []
        return [digest(self._identity, "page", group, name, *scope) for name in names]
