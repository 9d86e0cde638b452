"""The store's arrivals and departures as vLLM's KV events, under vLLM's own block hashes."""

from collections.abc import Iterator
from typing import Any

from vllm.distributed.kv_events import MEDIUM_CPU, MEDIUM_STORAGE, BlockRemoved, BlockStored
from vllm.v1.core import kv_cache_utils

from tierkv.paged import PagedCache, PageGroup
from tierkv.paged.watch import Arrival


class Events:
    """The tiers are one medium. A block from before a restart is announced when a request first loads it.

    Routers match prompts against a group of full attention, page by page, and pass over other kinds. So the events
    speak of the first such group, in its own pages.
    """

    def __init__(
        self, cache: PagedCache, groups: dict[int, PageGroup], manager: Any, hash_tokens: int, medium: str | None
    ) -> None:
        self._watch, self._hash_tokens = cache._watch, hash_tokens
        self._group = min(groups, key=lambda number: (bool(groups[number].window or groups[number].recurrent), number))
        self._page_tokens = groups[self._group].page_tokens
        self._kind, self._window = manager.kv_cache_event_metadata[self._group]
        self._medium = medium or (MEDIUM_STORAGE if cache._sites[0].line.has_disk else MEDIUM_CPU)
        self._announced: dict[bytes, list[Any]] = {}
        self._watch.follow()

    def take(self) -> list[Any]:
        left, arrivals = self._watch.news(self._announced)
        gone = [block_hash for key in left for block_hash in self._announced.pop(key, ())]
        events = [BlockRemoved(block_hashes=gone, medium=self._medium, group_idx=self._group)] if gone else []
        for arrival in arrivals:
            if arrival.key not in self._announced:
                events += self._stored(arrival)
        return events

    def _stored(self, arrival: Arrival) -> Iterator[Any]:
        request: Any = arrival.request.tag
        size, lora = self._page_tokens, request.lora_request
        first, last, stride = arrival.start // size, arrival.end // size, size // self._hash_tokens
        if first == last or last * stride > len(request.block_hashes):
            return
        ends = range(max(first, 1) * stride, last * stride + 1, stride)  # A page has the hash of its last part.
        hashes = [kv_cache_utils.maybe_convert_block_hash(request.block_hashes[end - 1]) for end in ends]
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
            kv_cache_spec_kind=self._kind,
            kv_cache_spec_sliding_window=self._window,
        )
