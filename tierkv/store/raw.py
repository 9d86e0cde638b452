"""A store whose KV comes and goes as raw blocks, a chunk at a time.

Nothing is held between two chunks, so whoever is at the other end may stall or vanish at no cost to the tiers.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from tierkv.clock import Deadline
from tierkv.core.catalog import Catalog, Label
from tierkv.core.core import Core
from tierkv.core.load import Load
from tierkv.core.parts import Part
from tierkv.core.put import Put
from tierkv.directory.storing import Offer
from tierkv.keys import ONE_TOKEN, Chain, KeyMaker, Kind, Prefix, Slot, Tokens
from tierkv.layout import Layout
from tierkv.native.jit import Bytes
from tierkv.results import Hit
from tierkv.store.prefixes import counted_lookup
from tierkv.store.tensors import with_spine


def _split(data: Bytes, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
    return torch.from_numpy(data).split(list(sizes)) if sizes else ()


class RawStore:
    def __init__(self, layout: Layout, core: Core) -> None:
        self.layout, self.keys, self._core = layout, KeyMaker(layout), core

    def prefix(self, tokens: Tokens, **scope: Any) -> Prefix:
        with self._core.call() as core:
            core.await_arrivals(prefix := self.keys.prefix(tokens, **scope))
            return prefix

    def look(self, tokens: Tokens, is_probe: bool, **scope: Any) -> Hit:
        """A probe is not counted, and does not ask the shared tier."""
        with self._core.call() as core:
            core.await_arrivals(prefix := self.keys.prefix(tokens, **scope))
            return core.lookup(prefix) if is_probe else counted_lookup(core, prefix)

    def claim(self, prefix: Prefix, limit: int | None, have: int) -> Hit:
        """As `look`, but counts as a use of the hit, and starts to read it from disk. `by_tier` is past `have`."""
        with self._core.call(uses_device=True) as core:
            with Load(core, have).claim(prefix, limit, pulled := core.pull(prefix, limit)) as load:
                hit = Hit(load.claimed, load.count(load.claimed))
            core.offer(prefix, hit.tokens, pulled)
            core.count(requested_tokens=max(0, prefix.tokens - have))
            if core.recorder:
                core.recorder.record("load", prefix, hit_tokens=hit.tokens)
            if hit.by_tier["disk"]:
                core.prefetch(prefix, hit.tokens, have)
            core.note_miss(prefix, hit.tokens, limit)
            return hit

    def read(self, prefix: Prefix, slots: Sequence[Slot], out: Bytes) -> Bytes:
        """The blocks, end to end, up to the first that is gone or damaged."""
        chains = prefix.chains
        with self._core.call(uses_device=True) as core:
            return read_keys(core, [(chains[s.group].keys[s.number], chains[s.group].kind.nbytes) for s in slots], out)

    def write(
        self, offer: Offer, slots: Sequence[Slot], data: Bytes, deadline: Deadline, last: bool, first: bool
    ) -> int:
        """One chunk of a put, which has whole steps. Returns how many tokens would now hit, or 0 after a gap."""
        prefix, groups = offer.prefix, self.layout.groups
        blocks: list[dict[int, torch.Tensor]] = [{} for _ in groups]
        for slot, block in zip(slots, _split(data, [groups[s.group].block_bytes for s in slots]), strict=True):
            blocks[slot.group][slot.number] = block
        sources = with_spine([Part(chosen) for chosen in blocks], prefix)
        reach = prefix.tokens if last else -(-slots[-1].end // prefix.step) * prefix.step
        numbers = [*blocks, *(range(reach // spine.group.block_tokens) for spine in prefix.chains[len(blocks) :])]
        settled = 0 if first else (slots[0].end - 1) // prefix.step * prefix.step
        offer = replace(offer, continues=not first)
        with self._core.call(uses_device=True) as core:
            if settled and not last and self._has_gap(prefix, settled):
                return 0
            stored = Put(core, replace(offer, numbers=numbers, settled=settled)).run(sources, deadline)
            if last and not first:  # Makes the whole sequence the most recently used, and its head most of all.
                stored = Put(core, offer).run(sources, deadline)
            if last:
                core.push(prefix, 0, stored)
                if core.recorder:
                    ending = None if offer.ending is None else str(offer.ending)
                    core.recorder.record_put(prefix, offer.low, offer.prompt_tokens, ending)
            return stored

    def _has_gap(self, prefix: Prefix, tokens: int) -> bool:
        """Whether full attention is missing just before `tokens`. A put would walk all the head to see that."""
        keys = [c.keys[c.needed(tokens)[-1]] for c in prefix.chains[: len(self.layout.groups)] if c.kind.chained]
        return not all(Catalog(self._core).has(keys, or_arriving=True))


def read_keys(core: Core, wanted: Sequence[tuple[bytes, int]], out: Bytes | None = None) -> Bytes:
    """Blocks by key and size, end to end, up to the first that is gone or damaged. It is no use of them."""
    sizes = [nbytes for _, nbytes in wanted]
    data = np.empty(sum(sizes), np.uint8) if out is None else out
    with Catalog(core).load(wanted) as load:
        return data[: sum(sizes[: load.run([Part(dict(enumerate(_split(data, sizes))))])])]


def adopt(core: Core, label: Label, data: Bytes) -> bool:
    """Stores a block under the key that it came with. False if it has no room, or no parent that it could follow."""
    chain = Chain(ONE_TOKEN, Kind(label.kind.model, label.kind.tenant, len(data), chained=True), [label.key])
    offer, source = Offer(Prefix((chain,), chain, 1, 1), [range(1)]), Part({0: torch.from_numpy(data)})
    with Catalog(core).grafted(label) as has_place:
        return has_place and bool(Put(core, offer).run([source], Deadline(core.timeout)))
