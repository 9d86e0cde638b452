"""Follows vLLM's requests through the scheduler, and turns them into loads and stores."""

import logging
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.kv_cache_utils import get_block_hash, resolve_kv_cache_block_sizes

from tierkv.clock import Deadline
from tierkv.connector.vllm.config import Options, describe_model, page_groups
from tierkv.connector.vllm.events import Events
from tierkv.connector.vllm.identity import Identity, tenant_of
from tierkv.connector.vllm.messages import Hello, Orders
from tierkv.connector.vllm.pinner import Pinner
from tierkv.connector.vllm.wishes import Leases, Wishes, read_hints, read_wishes
from tierkv.daemon.control import ControlServer
from tierkv.errors import DiskError
from tierkv.keys import digest
from tierkv.paged import PagedCache, Request
from tierkv.paged.blocks import PageTable

_log = logging.getLogger("tierkv")
_NULL_PAGE = 0  # What vLLM puts in a page table where a window has moved on.
_ADAPTER_SECONDS = 5


@dataclass
class _Tracked:
    """`request` is None until an adapter has been hashed, and for good if the request is not to be cached."""

    wishes: Wishes
    leases: Leases
    adapter: tuple[Future[str], Deadline] | None = None
    request: Request | None = None
    scope: dict[str, Any] = field(default_factory=dict)
    have: int = 0
    by_tier: dict[str, int] = field(default_factory=dict)
    loaded_tokens: int = 0
    failed: bool = False
    yields: bool = False
    pin_id: str | None = None


class SchedulerSide:
    def __init__(self, config: Any, cache_config: Any, pool: Any, options: Options, hellos: list[Hello]) -> None:
        self._groups, self._pool, self._identity = page_groups(config, cache_config), pool, Identity()
        model = config.model_config
        weights = options.fingerprint or self._identity.weights(model.model, model.revision)
        fingerprint = digest(weights, describe_model(config), *(hello.contents for hello in hellos)).hex()
        shards = [hello.shard for hello in hellos]
        self.cache = PagedCache(fingerprint, self._groups, shards, options.url or options.folder, **options.settings)
        self._pinner = Pinner(self.cache.store)
        self._control = ControlServer(self.cache.store, options.folder) if options.folder else None
        publishes = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        self._hash_tokens = resolve_kv_cache_block_sizes(cache_config, config)[1]
        self.events = Events(self.cache, self._hash_tokens) if publishes else None
        # With both of vLLM's caches off, a medium is named by its request's id and not by its contents.
        media = model.multimodal_config
        self._media_is_hashed = config.cache_config.enable_prefix_caching or bool(media and media.mm_processor_cache_gb)
        self._tracked: dict[str, _Tracked] = {}
        self._loading: dict[Request, tuple[str, list[int], int]] = {}
        self._greeted = False

    def _track(self, request: Any) -> _Tracked:
        if (tracked := self._tracked.get(request.request_id)) is None:
            tracked = _Tracked(read_wishes(request.kv_transfer_params), read_hints(getattr(request, "kv_hints", None)))
            self._tracked[request.request_id] = tracked
            for lease in tracked.leases.release:
                self._pinner.release(tenant_of(request), lease)
            # Embeddings are not in the keys, and streamed input rewrites its tokens.
            unkeyed = request.prompt_embeds is not None or request.resumable
            if tracked.wishes.skip or unkeyed or (request.mm_features and not self._media_is_hashed):
                return tracked
            if request.lora_request:
                tracked.adapter = self._identity.adapter(request.lora_request), Deadline(_ADAPTER_SECONDS)
            else:
                self._open(tracked, request, "")
        if tracked.adapter and (tracked.adapter[0].done() or not tracked.adapter[1].left):
            hashing, tracked.adapter = tracked.adapter[0], None
            if hashing.done() and not hashing.exception():
                self._open(tracked, request, hashing.result())
        return tracked

    def _open(self, tracked: _Tracked, request: Any, adapter: str) -> None:
        tracked.scope = self._identity.scope(request, adapter)
        tracked.request = self.cache.open(request.prompt_token_ids, priority=tracked.wishes.priority, **tracked.scope)
        tracked.request.tag = request

    def _give_up(self, request_id: str) -> None:
        """An exception that reached vLLM's scheduler would end the engine."""
        _log.exception("Request %s goes on without the cache.", request_id)
        self._tracked[request_id] = _Tracked(Wishes(), Leases())

    def lookup(self, request: Any, have: int) -> int | None:
        try:
            return self._lookup(request, have)
        except Exception:
            self._give_up(request.request_id)
            return 0

    def _lookup(self, request: Any, have: int) -> int | None:
        tracked = self._track(request)
        # A request whose load failed has given up its pages but not its place ahead of other loads. If their pages
        # were what it lacked, vLLM would wait for ever. So it lets them by at every other step. Nor does it
        # load again, since the pages that vLLM reserved for its first load would count against a second.
        tracked.yields = tracked.failed and not tracked.yields
        if tracked.adapter or tracked.yields:
            return None
        # Scoring a prompt needs its logits, so it must be computed. From 0.35 on, vLLM sees to that itself.
        if not tracked.request or getattr(request, "skip_reading_prefix_cache", False) or tracked.failed:
            return 0
        _catch_up(tracked.request, request)
        if not self.cache.ready(tracked.request, have):
            return None
        hit = self.cache.lookup(tracked.request, have)
        tracked.have, tracked.by_tier = have, hit.by_tier
        return hit.tokens

    def origins(self, request: Any) -> dict[str, int]:
        return {tier: tokens for tier, tokens in self._tracked[request.request_id].by_tier.items() if tokens}

    def load(self, request: Any, page_ids: tuple[list[int], ...], tokens: int) -> None:
        tracked = self._tracked[request.request_id]
        assert tracked.request is not None
        last = [(tracked.have + tokens) // group.page_tokens - 1 for group in self._groups]
        tables = self._tables(page_ids, [(n, page_ids[n][at], at) for n, at in enumerate(last)])
        self.cache.load(tracked.request, tables, tokens, tracked.have)
        self._loading[tracked.request] = request.request_id, page_ids[0], tracked.have + tokens

    def _tables(self, page_ids: tuple[list[int], ...], states: list[tuple[int, int, int]]) -> list[PageTable]:
        """`states` has (group, page, its number in the sequence). Those of other groups are ignored."""
        return [
            {at: page for of, page, at in states if of == number and page != _NULL_PAGE}
            if group.recurrent
            else [None if page == _NULL_PAGE else page for page in page_ids[number]]
            for number, group in enumerate(self._groups)
        ]

    def orders(self, output: Any) -> Orders:
        """Called before vLLM counts this step's tokens as computed."""
        pages = output.kv_connector_block_state
        for request_id, scheduled in output.num_scheduled_tokens.items():
            if (tracked := self._tracked.get(request_id)) and tracked.request:
                try:
                    self._save(tracked, scheduled, pages)
                except Exception:
                    self._give_up(request_id)
        self._greeted, orders = True, Orders(self.cache.plan())
        for request, tokens in self.cache.loaded():
            self._end_load(request, tokens, orders)
        return orders

    def _save(self, tracked: _Tracked, scheduled: int, pages: Any) -> None:
        assert tracked.request is not None
        request: Any = tracked.request.tag
        # Past `num_tokens` come drafts, and tokens that a step still in flight has yet to report.
        computed = min(request.num_computed_tokens + scheduled, request.num_tokens)
        states = [
            (group, page, end // size - 1)
            for group, page, end in pages.boundary_state_offloads.get(request.request_id, ())
            if end % (size := self._groups[group].page_tokens) == 0 and self._holds_state(page, request, end)
        ]
        if states or self.cache.has_news(tracked.request, computed):
            _catch_up(tracked.request, request)
            self.cache.save(tracked.request, self._tables(pages.get_block_ids(request.request_id), states), computed)
        if (wish := tracked.wishes.pin) and not tracked.pin_id and computed >= request.num_prompt_tokens:
            tokens = tracked.request.tokens[: request.num_prompt_tokens - 1][: wish.tokens]
            if not self.cache.has_news(tracked.request, len(tokens)):
                tracked.pin_id = self._pinner.pin(tokens, tracked.scope, wish)

    def _holds_state(self, page: int, request: Any, end: int) -> bool:
        """A state may be offered a step after it was computed, by when its page may have gone to another request."""
        block_hash = self._pool.blocks[page].block_hash
        return bool(block_hash and get_block_hash(block_hash) == request.block_hashes[end // self._hash_tokens - 1])

    def _end_load(self, request: Request, tokens: int, orders: Orders) -> None:
        request_id, page_ids, wanted = self._loading.pop(request)
        orders.loaded.add(request_id)
        if not (tracked := self._tracked.get(request_id)):
            return  # Aborted. vLLM frees its pages on hearing that the load has ended.
        # vLLM can cut a request back to its first bad page only if it has one page table.
        partly = len(self._groups) == 1 and not (self._groups[0].window or self._groups[0].recurrent)
        if tokens == wanted or partly:
            tracked.loaded_tokens += tokens - tracked.have
        if tokens < wanted:
            tracked.failed = True
            if partly:
                size = self._groups[0].page_tokens
                orders.invalid_pages.update(page_ids[tokens // size : wanted // size])
            else:
                orders.failed.add(request_id)

    def finish(self, request: Any) -> dict[str, Any] | None:
        """Returns what the response is to say of the cache."""
        if not (tracked := self._tracked.pop(request.request_id, None)):
            return None
        if tracked.request:
            self.cache.finish(tracked.request)
            for lease, seconds in tracked.leases.retain.items():
                self._pinner.retain(tracked.request.tokens[: tracked.request._settled], tracked.scope, lease, seconds)
        if not tracked.wishes.asked:
            return None
        return {
            "tierkv": {"loaded_tokens": tracked.loaded_tokens, "pin": tracked.pin_id, "error": tracked.wishes.error}
        }

    @property
    def busy(self) -> bool:
        """The first step, even an empty one, lets the workers map and page-lock the host memory before any traffic."""
        return self.cache.busy or not self._greeted

    @property
    def has_requests(self) -> bool:
        return bool(self._tracked)

    def reset(self) -> bool:
        """Requests that began before it store nothing more."""
        self._identity.reset()
        for tracked in self._tracked.values():
            if tracked.request:
                self.cache.finish(tracked.request)
            tracked.request = tracked.adapter = None
        try:
            self.cache.store.delete(model=self.cache.store.layout.model)
        except DiskError as error:
            _log.warning("The cache is reset in memory, but not yet in every tier below. %s", error)
            return False
        return True

    def close(self) -> None:
        self._identity.close()
        self._pinner.close()
        if self._control:
            self._control.close()
        self.cache.close()


def _catch_up(ours: Request, theirs: Any) -> None:
    if theirs.num_tokens > len(ours.tokens):
        ours.extend(theirs.all_token_ids[len(ours.tokens) :])
