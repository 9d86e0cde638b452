"""The store's arrivals and departures as vLLM's KV events, under vLLM's own block hashes."""

import itertools
from collections.abc import Iterator
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils

from tierkv.core.catalog import Catalog
from tierkv.paged import PagedCache
from tierkv.paged.cache import Arrival


class Events:
    """The tiers are one medium. A block from before a restart is announced when a request first loads it."""

    def __init__(self, cache: PagedCache, hash_tokens: int, group: int) -> None:
        self._cache, self._hash_tokens, self._group = cache, hash_tokens, group
        self._catalog = Catalog(cache._core)
        self._medium = MEDIUM_STORAGE if cache._core.disk else MEDIUM_CPU
        self._announced: dict[bytes, list[Any]] = {}
        cache._arrivals = []
        self._catalog.take_departures()

    def take(self) -> list[Any]:
        left, arrivals, self._cache._arrivals = self._catalog.take_departures(), self._cache._arrivals or [], []
        gone = [block_hash for key in left for block_hash in self._announced.pop(key, ())]
        events = [BlockRemoved(block_hashes=gone, medium=self._medium, group_idx=self._group)] if gone else []
        for arrival in itertools.compress(arrivals, self._catalog.has(arrival.key for arrival in arrivals)):
            if arrival.key not in self._announced:
                events += self._stored(arrival)
        return events

    def _stored(self, arrival: Arrival) -> Iterator[Any]:
        request: Any = arrival.request.tag
        size, lora = self._hash_tokens, request.lora_request
        first, last = arrival.start // size, arrival.end // size
        if first == last or last > len(request.block_hashes):
            return
        hashes = [kv_cache_utils.maybe_convert_block_hash(h) for h in request.block_hashes[max(first - 1, 0) : last]]
        self._announced[arrival.key] = hashes[first - last :]
        extras = [
            kv_cache_utils.generate_block_hash_extra_keys(request, n * size, (n + 1) * size, 0)[0]
            for n in range(first, last)
        ]
        yield BlockStored(
            block_hashes=hashes[first - last :],
            parent_block_hash=hashes[0] if first else None,
            token_ids=list(request.all_token_ids[first * size : last * size]),
            block_size=size,
            lora_id=lora.adapter_id if lora else None,
            medium=self._medium,
            lora_name=lora.name if lora else None,
            extra_keys=kv_cache_utils.to_event_extra_keys(extras),
            group_idx=self._group,
        )
