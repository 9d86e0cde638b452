"""Follows vLLM's requests through the scheduler, and turns them into loads and stores."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from vllm.v1.core.kv_cache_utils import get_block_hash, resolve_kv_cache_block_sizes

from tierkv.clock import Deadline
from tierkv.connector.announcement import announce
from tierkv.connector.vllm.config import Options, describe_model, hashes_look_ahead, lookahead
from tierkv.connector.vllm.deletions import Deletions
from tierkv.connector.vllm.events import Events
from tierkv.connector.vllm.groups import page_groups, recomputes_partly, warn_of_partial_pages
from tierkv.connector.vllm.identity import Identity, tenant_of
from tierkv.connector.vllm.messages import Hello, Orders, Receipt
from tierkv.connector.vllm.metrics import Reporter
from tierkv.connector.vllm.pinner import Pinner
from tierkv.connector.vllm.tables import page_tables
from tierkv.connector.vllm.wishes import Leases, Making, Wishes, answer, read_hints, read_wishes
from tierkv.daemon.store import DaemonStore
from tierkv.errors import Error
from tierkv.keys import digest
from tierkv.paged import PagedCache, Request
from tierkv.results import Explanation

_log = logging.getLogger("tierkv")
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
    pins: dict[int, Making] = field(default_factory=dict)
    why: Callable[[], Explanation | None] | None = None


@dataclass
class _Loading:
    request_id: str
    page_ids: list[int]  # Of the first group.
    wanted: int
    announced: bool = False  # The workers know that it has no more tasks.


def _ending(request: Any) -> str:
    """An answer that stops by itself shows in its last tokens whether it calls a tool or ends the turn."""
    reason = str(request.get_finished_reason())
    return digest(reason, *request.output_token_ids[-2:]).hex()[:16] if reason == "stop" else reason


class SchedulerSide:
    def __init__(self, config: Any, cache_config: Any, manager: Any, options: Options, hellos: list[Hello]) -> None:
        self._groups, self._manager, self._identity = page_groups(config, cache_config), manager, Identity()
        warn_of_partial_pages(config, self._groups)
        self._first, self._partly = min(self._groups), recomputes_partly(cache_config, self._groups)
        self._ranks, self._lookahead, self._speculates = len(hellos), lookahead(config), bool(config.speculative_config)
        self._doubts_own_hits = self._lookahead and not hashes_look_ahead(config)
        self.loads_blocks = bool(config.kv_transfer_config.is_kv_consumer)
        self._stores_blocks = bool(config.kv_transfer_config.is_kv_producer)
        model, weights = config.model_config, self._identity.weights(config, options.fingerprint)
        described = describe_model(config, options.vllm_version)
        fingerprint = digest(weights, described, *(hello.contents for hello in hellos)).hex()
        settings, shards = options.settings, [hello.shard for hello in hellos]
        if "retention" not in settings:  # Then it keeps the windows and states that vLLM's own cache does.
            settings = {"retention": cache_config.prefix_cache_retention_interval, "keep_unretained": False} | settings
        name = f"vLLM {model.served_model_name}, {settings['_share']}"
        self.cache = PagedCache(fingerprint, [*self._groups.values()], shards, **settings, _name=name)
        self.reporter, store = Reporter(self.cache._watch), self.cache.store
        verbs = " and ".join(
            verb for verb, does in (("load", self.loads_blocks), ("store", self._stores_blocks)) if does
        )
        announce(verbs, store.layout, self.cache._settings, isinstance(store, DaemonStore), store.stats)
        self._pinner = Pinner(self.cache._everywhere)
        self._deletions = Deletions(self._pinner, manager, config.parallel_config.data_parallel_index)
        publishes = config.kv_events_config and config.kv_events_config.enable_kv_cache_events
        self._hash_tokens = resolve_kv_cache_block_sizes(cache_config, config)[1]
        self.events = (
            Events(self.cache, self._groups, manager, self._hash_tokens, options.event_medium) if publishes else None
        )
        # With both of vLLM's caches off, a medium is named by its request's id and not by its contents.
        media = model.multimodal_config
        self._media_is_hashed = config.cache_config.enable_prefix_caching or bool(media and media.mm_processor_cache_gb)
        self._tracked: dict[str, _Tracked] = {}
        self._loading: dict[Request, _Loading] = {}
        self._endings: dict[str, list[int]] = {}
        self._greeted = self._needs_keys = False

    def _track(self, request: Any) -> _Tracked:
        if (tracked := self._tracked.get(request.request_id)) is None:
            wishes = read_wishes(request.kv_transfer_params, request.cache_salt)
            tracked = self._tracked[request.request_id] = _Tracked(
                wishes, read_hints(getattr(request, "kv_hints", None))
            )
            self._deletions.note_request(request)
            for lease in tracked.leases.release:
                self._pinner.release(tenant_of(request), lease)
            # Embeddings are not in the keys, and streamed input rewrites its tokens.
            unkeyed = (
                request.prompt_embeds is not None or request.resumable or request.num_prompt_tokens <= self._lookahead
            )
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
        """A block's key must cover the tokens after it that a drafter reads. So keys are made from that far on."""
        ahead, prompt = self._lookahead, request.prompt_token_ids
        tracked.scope = self._identity.scope(request, adapter, ahead)
        priority, to_pin = tracked.wishes.priority, bool(tracked.wishes.pins or tracked.leases.retain)
        ours = self.cache.open(prompt[ahead:] if ahead else prompt, priority=priority, to_pin=to_pin, **tracked.scope)
        tracked.request, ours.tag, ours._left_over = ours, request, 0 if ahead else 1

    def _catch_up(self, ours: Request, theirs: Any) -> None:
        if theirs.num_tokens > (known := len(ours.tokens) + self._lookahead):
            ours.extend(theirs.all_token_ids[known:])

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
        if self._identity.in_doubt:
            self._needs_keys = True  # Only now, since new weights may come at any time before the first request.
            return None
        tracked = self._track(request)
        tracked.have = have
        # A request whose load failed has given up its pages but not its place ahead of other loads. If their pages
        # were what it lacked, vLLM would wait for ever. So it lets them by at every other step. Nor does it
        # load again, since the pages that vLLM reserved for its first load would count against a second.
        tracked.yields = tracked.failed and not tracked.yields
        if tracked.adapter or tracked.yields or (tracked.wishes.delete and self._deletions.is_running(request)):
            return None
        # Scoring a prompt needs its logits, so it must be computed. From 0.35 on, vLLM sees to that itself.
        is_scored = getattr(request, "skip_reading_prefix_cache", False)
        if not (tracked.request and self.loads_blocks) or is_scored or tracked.failed:
            return 0
        self._catch_up(tracked.request, request)
        if not self.cache.ready(tracked.request, have):
            return None
        hit = self.cache.lookup(tracked.request, have)
        tracked.by_tier = hit.by_tier
        if tracked.wishes.explain and not tracked.why:
            tracked.why = self.cache._watch.explain(tracked.request)
        return hit.tokens

    def origins(self, request: Any) -> dict[str, int]:
        return {tier: tokens for tier, tokens in self._tracked[request.request_id].by_tier.items() if tokens}

    def load(self, request: Any, page_ids: tuple[list[int], ...], tokens: int) -> None:
        tracked = self._tracked[request.request_id]
        assert tracked.request is not None
        wanted = tracked.have + tokens
        last = {number: wanted // group.page_tokens - 1 for number, group in self._groups.items()}
        tables = page_tables(
            self._groups, page_ids, [(number, page_ids[number][at], at) for number, at in last.items()]
        )
        self.cache.load(tracked.request, tables, tokens, tracked.have)
        self._loading[tracked.request] = _Loading(request.request_id, page_ids[self._first], wanted)

    def orders(self, output: Any) -> Orders:
        """Called before vLLM counts this step's tokens as computed."""
        offers = output.kv_connector_block_state.boundary_state_offloads
        self._deletions.note_step(output)
        pinning = []
        for request_id, scheduled in output.num_scheduled_tokens.items() if self._stores_blocks else ():
            if (tracked := self._tracked.get(request_id)) and tracked.request:
                try:
                    if self._save(tracked, scheduled, offers.get(request_id, ())):
                        pinning.append(tracked)
                except Exception:
                    self._give_up(request_id)
        plan = self.cache.plan()
        for tracked in pinning:
            self._pin(tracked)
        owners = {t.number: self._loading[self.cache._owner(t)].request_id for t in plan._every_task() if t.is_load}
        for request, loading in self._loading.items():
            if not loading.announced and (tokens := self.cache._loads.planned(request)) is not None:
                self._announce(loading, tokens)
        self._end_loads()
        orders = Orders(plan, owners, self._endings, self._identity.question() if self._needs_keys else 0)
        self._greeted, self._needs_keys, self._endings = True, False, {}
        return orders

    def report(self, receipt: Receipt) -> None:
        self.cache.report(receipt.report)
        self.reporter.note_work()
        self._identity.hear(receipt.weights, self._ranks)
        self._end_loads()  # Now, since vLLM looks at the request again before the next orders.

    def _save(self, tracked: _Tracked, scheduled: int, offers: Sequence[tuple[int, int, int]]) -> bool:
        """Says whether pins are due."""
        ours, wishes = tracked.request, tracked.wishes.pins
        assert ours is not None
        request: Any = ours.tag
        # Past `num_tokens` come drafts, and tokens that a step still in flight has yet to report.
        computed = min(request.num_computed_tokens + scheduled, request.num_tokens - self._lookahead)
        offers = offers and [offer for offer in offers if self._holds_state(request, *offer)]
        if offers or self.cache.has_news(ours, computed):
            self._catch_up(ours, request)
            points = request.shared_prefix_boundary, *(wish.tokens for wish in wishes), *(end for _, _, end in offers)
            ours._points = {point for point in points if point}
            states = [(group, page, end // self._groups[group].page_tokens - 1) for group, page, end in offers]
            blocks = self._manager.get_blocks(request.request_id).blocks
            trusted = tracked.have if self._doubts_own_hits else 0
            self.cache.save(ours, page_tables(self._groups, blocks, states, trusted), computed)
        return len(tracked.pins) < len(wishes) and computed >= request.num_prompt_tokens - self._lookahead

    def _pin(self, tracked: _Tracked) -> None:
        if ours := tracked.request:
            for number, wish in enumerate(tracked.wishes.pins):
                tokens = ours.tokens[: ours._prompt_hit][: wish.tokens]
                if number not in tracked.pins and not self.cache.has_news(ours, len(tokens)):
                    tracked.pins[number] = self._pinner.pin(tokens, tracked.scope, wish)

    def _holds_state(self, request: Any, group: int, page: int, end: int) -> bool:
        """A state may be offered a step after it was computed, by when its page may have gone to another request."""
        if group not in self._groups or end % self._groups[group].page_tokens:
            return False
        if self._speculates and end >= request.num_tokens > request.num_prompt_tokens:
            return False  # A step that checks drafts puts the state in its page only after the connector has saved.
        block_hash = self._manager.block_pool.blocks[page].block_hash
        return bool(block_hash and get_block_hash(block_hash) == request.block_hashes[end // self._hash_tokens - 1])

    def _announce(self, loading: _Loading, tokens: int) -> None:
        size, loading.announced = self._groups[self._first].page_tokens, True
        lost = loading.page_ids[tokens // size : -(-loading.wanted // size)] if tokens < loading.wanted else []
        self._endings[loading.request_id] = lost

    def _end_loads(self) -> None:
        for request, tokens in self.cache.loaded():
            if not (loading := self._loading.pop(request)).announced:
                self._announce(loading, tokens)
            if tracked := self._tracked.get(loading.request_id):  # Else it was aborted.
                tracked.failed = tokens < loading.wanted
                if self._partly or not tracked.failed:
                    tracked.loaded_tokens += tokens - tracked.have

    def finish(self, request: Any, pages: Sequence[list[int]]) -> dict[str, Any] | None:
        """Returns what the response is to say of the cache."""
        deleted = self._deletions.finish(request, pages)
        if not (tracked := self._tracked.pop(request.request_id, None)):
            return None
        self.reporter.note_work()
        if tracked.request:
            self.cache.finish(tracked.request, _ending(request))
            for lease, seconds in tracked.leases.retain.items():
                self._pinner.retain(tracked.request.tokens[: tracked.request._settled], tracked.scope, lease, seconds)
        if not tracked.wishes.asked:
            return None
        why = tracked.why and tracked.why()
        return {"tierkv": answer(tracked.wishes, tracked.loaded_tokens, tracked.pins, why) | deleted}

    @property
    def busy(self) -> bool:
        """The first step, even an empty one, lets the workers map and page-lock the host memory before any traffic."""
        is_telling = self.cache._watch.busy or self.reporter.busy
        return self.cache.busy or is_telling or bool(self._endings) or not self._greeted

    @property
    def has_requests(self) -> bool:
        return bool(self._tracked)

    def reset(self, is_pause: bool) -> bool:
        """Requests that began before it store nothing more. Only a reset that was asked for deletes anything."""
        for tracked in self._tracked.values():
            if tracked.request:
                self.cache.finish(tracked.request)
            tracked.request = tracked.adapter = None
        if is_pause:
            self._identity.doubt()
            return True
        self._identity.reset()
        try:
            self.cache._everywhere._reset()
        except Error as error:
            _log.warning("This engine no longer finds its old blocks, but they may not all be deleted. %s", error)
            return False
        return True

    def close(self) -> None:
        self._identity.close()
        self._pinner.close()
        self.cache.close()
