"""A store whose KV comes and goes as raw blocks, a chunk at a time.

Nothing is held between two chunks, so whoever is at the other end may stall or vanish at no cost to the tiers.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tierkv.directory.loading import Loading
from tierkv.directory.matching import Piece
from tierkv.directory.queues import NO_BLOCK
from tierkv.directory.storing import Offer
from tierkv.keys import Chain, Kind, Prefix, Slot, Tokens
from tierkv.layout import Recurrent
from tierkv.native.jit import Bytes
from tierkv.results import Hit, Priority, Reason
from tierkv.store import hits
from tierkv.store.assembly import Assembly
from tierkv.store.keyed import ONE_TOKEN, KeyedStore
from tierkv.store.shared import Deadline
from tierkv.store.tensors import Part, with_spine
from tierkv.store.transfers import run_load, run_put

_RAW = Recurrent(layers=1, width=1, block_tokens=1, dtype="float8_e5m2")  # Whole blocks, a byte an item.


class Label(NamedTuple):
    """All that the directory knows of a block. `parent` is empty for the first of a sequence."""

    key: bytes
    parent: bytes
    kind: Kind
    end: int


def _split(data: Bytes, sizes: Sequence[int]) -> Sequence[torch.Tensor]:
    return torch.from_numpy(data).split(list(sizes)) if sizes else ()


class BlockStore(KeyedStore):
    def prefix(self, tokens: Tokens, **scope: Any) -> Prefix:
        with self._call() as parts:
            return self._prefix(parts, tokens, **scope)

    def look(self, tokens: Tokens, asks_below: bool, **scope: Any) -> tuple[Hit, Reason | None]:
        """As `lookup`, with the reason if a whole block is missing."""
        with self._call() as parts:
            prefix = self._prefix(parts, tokens, **scope)
            found, shared = parts.find(prefix) if asks_below else hits.NOTHING, parts.shared
            with self._lock:
                hit = hits.look_up(shared, prefix, found)
                return hit, hits.explain(shared, prefix, found).reason if hit.tokens < prefix.whole_tokens else None

    def claim(self, prefix: Prefix, limit: int | None, have: int) -> tuple[Hit, Reason | None]:
        """As `look`, but counts as a use of the hit, and starts to read it from disk. `by_tier` is past `have`."""
        with self._call(uses_device=True) as parts:
            pulled, shared = parts.pull(prefix, limit), parts.shared
            with self._lock:
                claim = hits.Claim(shared, prefix, limit, pulled, have)
                claim.loading.close()
                shared.counters.requested_tokens += max(0, prefix.tokens - have)
                hit = Hit(claim.tokens, claim.count(claim.tokens))
                if parts.recorder:
                    parts.recorder.record("load", prefix, hit_tokens=hit.tokens)
                if hit.by_tier["disk"]:
                    parts.traffic.prefetch(prefix, hit.tokens, have)
                wanted = prefix.whole_tokens if limit is None else min(prefix.whole_tokens, limit - limit % prefix.step)
                return hit, hits.explain(shared, prefix, hits.NOTHING).reason if hit.tokens < wanted else None

    def read(self, prefix: Prefix, slots: Sequence[Slot], out: Bytes) -> Bytes:
        """The blocks, end to end, up to the first that is gone or damaged."""
        chains = prefix.chains
        with self._call(uses_device=True) as parts:
            wanted = [(chains[s.group].keys[s.number], chains[s.group].kind.nbytes) for s in slots]
            return read_keys(parts, wanted, out)

    def write(
        self, offer: Offer, slots: Sequence[Slot], data: Bytes, deadline: Deadline, last: bool, first: bool
    ) -> int:
        """One chunk of a put, which has whole steps. Returns how many tokens would now hit, or 0 after a gap."""
        prefix, groups = offer.prefix, self.layout.groups
        blocks: list[dict[int, torch.Tensor]] = [{} for _ in groups]
        for slot, block in zip(slots, _split(data, [groups[s.group].block_bytes for s in slots]), strict=True):
            blocks[slot.group][slot.number + 1] = block
        sources = with_spine([Part(_RAW, chosen) for chosen in blocks], prefix)
        reach = prefix.tokens if last else -(-slots[-1].end // prefix.step) * prefix.step
        numbers = [
            part.numbers(0) if part else range(reach // chain.group.block_tokens)
            for part, chain in zip(sources, prefix.chains, strict=True)
        ]
        settled = 0 if first else (slots[0].end - 1) // prefix.step * prefix.step
        with self._call(uses_device=True) as parts:
            if settled and not last and self._has_gap(parts, prefix, settled):
                return 0
            chunk = Offer(prefix, numbers, offer.low, offer.prompt_tokens, settled)
            stored = run_put(parts.traffic, chunk, sources, deadline)
            if last and not first:  # Makes the whole sequence the most recently used, and its head most of all.
                stored = run_put(parts.traffic, offer, sources, deadline)
            if last:
                parts.push(prefix, 0, stored)
                if parts.recorder:
                    priority = Priority.LOW if offer.low else Priority.NORMAL
                    parts.recorder.record("put", prefix, priority=priority, prompt_tokens=offer.prompt_tokens)
            return stored

    def _has_gap(self, parts: Assembly, prefix: Prefix, tokens: int) -> bool:
        """Whether full attention is missing just before `tokens`. A put would walk all the head to see that."""
        directory = parts.shared.directory
        keys = [c.keys[c.needed(tokens)[-1]] for c in prefix.chains[: len(self.layout.groups)] if c.kind.chained]
        with self._lock:
            return not all(directory.index.stored(key) or directory.is_arriving(key) for key in keys)


def read_keys(parts: Assembly, wanted: Sequence[tuple[bytes, int]], out: Bytes | None = None) -> Bytes:
    """Blocks by key and size, end to end, up to the first that is gone or damaged. It is no use of them."""
    shared, directory = parts.shared, parts.shared.directory
    sizes = [nbytes for _, nbytes in wanted]
    data, pieces = np.empty(sum(sizes), np.uint8) if out is None else out, list[Piece]()
    target = Part(_RAW, dict(enumerate(_split(data, sizes), 1)))
    with shared.lock:
        for number, (key, nbytes) in enumerate(wanted):
            if not (block := directory.index.stored(key)) or directory.index.kind[block].nbytes != nbytes:
                break
            pieces.append(Piece(number + 1, 0, number, block))
        loading = Loading(directory.placement, pieces, directory.tiers.top, deliver=True)
    try:
        failed_at = run_load(parts.traffic, loading, [target])
    finally:
        with shared.lock:
            loading.close(touch=False)
    return data[: sum(sizes[: len(pieces) if failed_at is None else failed_at - 1])]


def labels(parts: Assembly, blocks: Iterable[int]) -> list[Label]:
    """Called with the lock held. A parent comes before its children."""
    index = parts.shared.directory.index
    return [
        Label(index.key[b], index.key[index.parent[b]], index.kind[b], index.end[b])
        for b in reversed(index.tail_first(blocks))
    ]


def adopt(parts: Assembly, label: Label, data: Bytes) -> bool:
    """Stores a block under the key that it came with. False if it has no room, or no parent that it could follow."""
    shared, index, placement = parts.shared, parts.shared.directory.index, parts.shared.directory.placement
    with shared.lock:
        parent = index.blocks.get(label.parent, NO_BLOCK)
        if label.parent and not (parent and placement.present(parent) and _follows(label, *labels(parts, [parent]))):
            return False
        block = index.blocks.get(label.key) or index.add(label.key, label.kind, label.end, parent)
        if index.kind[block] != label.kind:
            return False
        placement.hold(block)
    try:
        chain = Chain(ONE_TOKEN, Kind(label.kind.model, label.kind.tenant, len(data), chained=True), [label.key])
        offer, source = Offer(Prefix((chain,), chain, 1, 1), [range(1)]), Part(_RAW, {1: torch.from_numpy(data)})
        return bool(run_put(parts.traffic, offer, [source], Deadline(shared.timeout)))
    finally:
        with shared.lock:
            placement.release(block)


def _follows(child: Label, parent: Label) -> bool:
    same_scope = (child.kind.model, child.kind.tenant) == (parent.kind.model, parent.kind.tenant)
    return same_scope and parent.kind.chained and parent.end + child.kind.chained <= child.end
