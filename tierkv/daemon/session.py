"""What a cache does for one paged engine: it finds room and hits, and lends them to the engine's workers."""

import itertools
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from tierkv.client.wire import explanation_to_json
from tierkv.core.copy import BATCH_BYTES
from tierkv.core.core import Core
from tierkv.core.feed import Feed, Follower
from tierkv.core.load import Load
from tierkv.core.put import Put
from tierkv.core.remote_link import Search
from tierkv.core.stats import figures, gather_stats
from tierkv.daemon.packing import Row, Runs, pack_batch, split_keys
from tierkv.directory.history import Stage
from tierkv.directory.matching import NOTHING, Placed
from tierkv.directory.storing import Offer, Retention
from tierkv.keys import KeyMaker, Prefix
from tierkv.spans import cut

Lent = tuple[int, list[Row]]  # A batch's number, and its blocks.
RunLists = list[list[list[int]]]  # For each chain.


@dataclass
class _Request:
    prefix: Prefix
    search: Search | None = None
    pushed: int = 0  # The tokens that have been queued for the shared tier.
    declined_at: int | None = None  # The tokens that were taken, if the rest was not worth its room.
    looked: tuple[int, int, int, int] | None = None  # The limit, the tokens, those that the engine had, and the hit.
    is_counted: bool = False

    def found(self) -> Any:
        """What the shared tier has said that it has, if it has answered."""
        return self.search.result() if self.search and self.search.done else NOTHING


@dataclass
class _Load:
    load: Load
    lent: int = 0
    start: float = field(default_factory=time.monotonic)


class Session:
    """No method waits. But for `note`, they take and give plain values, which may have crossed a socket.

    A batch is lent until `end`, or else until the scheduler and every worker that has the memory have left.
    """

    def __init__(self, core: Core, feed: Feed, keys: KeyMaker, terms: dict[str, Any], is_remote: bool) -> None:
        """`terms` has the bytes that the workers fill of each group's blocks, and the engine's own settings."""
        self._core, self._feed, self._keys, self._is_remote = core, feed, keys, is_remote
        self._filled, self._step_bytes = terms["filled_bytes"], terms["step_bytes"]
        self._retention = Retention(*terms["retention"]) if terms["retention"] else None
        self._requests: dict[int, _Request] = {}
        self._loads: dict[int, _Load] = {}
        self._lent: dict[int, Callable[[bool], None]] = {}
        self._numbers, self._saving_bytes = itertools.count(), 0
        self._own = Counter[str]()  # This engine's part of the core's counts.
        self._follower: Follower | None = None
        self._holders, self._holding = 1, threading.Lock()
        self._on_tokens: Callable[[int, int], None] = lambda requested, hit: None

    def note(self, request: int, prefix: Prefix) -> None:
        self._requests.setdefault(request, _Request(prefix)).prefix = prefix

    def note_keys(self, request: int, tenant: str, tokens: int, texts: list[str]) -> None:
        """Those that follow the keys which it has of the request."""
        keys = list(map(split_keys, texts))
        if known := self._requests.get(request):
            for chain, more in zip(known.prefix.chains, keys, strict=True):
                chain.keys.extend(more)
            keys = [chain.keys for chain in known.prefix.chains]
        self.note(request, self._keys.of_keys(tenant, tokens, keys))

    def forget(self, request: int) -> None:
        self._requests.pop(request, None)

    def begin(self, request: int) -> None:
        prefix = self._requests[request].prefix
        self._on_tokens(prefix.tokens, 0)
        self._core.count(requested_tokens=prefix.tokens)
        if self._core.recorder:
            self._core.recorder.record("load", prefix)

    def look(self, request: int, limit: int, have: int, searches: bool) -> tuple[bool, int, dict[str, int]]:
        """Whether the shared tier has answered, if it `searches` that, and the hit past `have`."""
        own, remote = self._requests[request], self._core.remote
        whole = limit - limit % own.prefix.step
        if searches and remote and not own.search and have < whole:
            own.search = remote.search(own.prefix, whole)
        is_final = not own.search or own.search.done
        hit = self._core.lookup(own.prefix, own.found(), limit, have)
        if not own.looked or limit >= own.looked[0]:  # A lower limit is another machine's shortfall.
            own.looked = limit, own.prefix.tokens, have, hit.tokens
        return is_final, hit.tokens, hit.by_tier

    def _count_lookup(self, own: _Request) -> None:
        """A request that waits looks many times. Only the last look before it goes on is counted."""
        if own.looked and not own.is_counted:
            (limit, tokens, have, found), own.is_counted = own.looked, True
            self._core.activity.note_lookup(max(0, tokens - have), found)
            self._core.note_miss(own.prefix, have + found, limit)

    def explain(self, request: int) -> dict[str, Any]:
        own = self._requests[request]
        return explanation_to_json(self._core.explain(own.prefix, own.found()))

    def _count(self, **increments: int) -> None:
        self._own.update(increments)
        self._core.count(**increments)

    def _lend(self, batch: list[Placed], ending: Callable[[bool], None]) -> Lent:
        self._lent[number := next(self._numbers)] = ending
        return number, pack_batch(batch)

    def end(self, batches: list[tuple[int, bool]], failed_copies: int = 0) -> None:
        for number, ok in batches:
            self._lent.pop(number)(ok)
        self._count(device_errors=failed_copies)
        self._core.pump()

    # Loads.

    def load(self, number: int, request: int, have: int, wanted: int, paged: RunLists) -> tuple[bool, int]:
        """`paged` has the blocks that the engine gave pages for. There is no claim until any pull has ended."""
        own, load, runs = self._requests[request], Load(self._core, have), list(map(Runs, paged))
        prefix, found, own.search = own.prefix, own.found(), None

        def has_pages(tokens: int) -> bool:
            """For all that the engine will read. Only a window may lack some."""
            pairs = zip(runs, prefix.chains, strict=False)
            whole = ((given, c) for given, c in pairs if c.kind.chained or c.group.token_axis is None)
            return all(block in given for given, chain in whole for block in chain.needed(tokens))

        self._loads[number], claim = _Load(load), partial(load.claim, prefix, wanted, usable=has_pages)
        if found and self._core.remote:
            self._core.remote.pull_behind(prefix, found, wanted, claim)
        else:
            claim()
        self._count_lookup(own)
        return load.over, load.tokens

    def advance(self) -> list[tuple[int, list[Lent], bool, int]]:
        """For each load, the batches that are now in host memory, whether there will be no more, and its tokens."""
        states, window = [], max(self._step_bytes // max(len(self._loads), 1), 1)
        for number, own in self._loads.items():
            batches, is_over = [], own.load.over
            # The time that the workers take is no stall.
            while not is_over and (batch := own.load.take(window, patient=bool(own.lent))):
                batches.append(self._lend(batch, partial(self._delivered, own, batch)))
                own.lent += 1
            states.append((number, batches, is_over or own.load.over, own.load.tokens))
        self._core.pump()
        return states

    def _delivered(self, own: _Load, batch: list[Placed], ok: bool) -> None:
        own.lent -= 1
        own.load.end(batch, ok)

    def end_load(self, number: int, tokens: int) -> None:
        """The engine has `tokens` from it."""
        (own := self._loads.pop(number)).load.close()
        if tokens:
            self._core.activity.note_load(by_tier := own.load.count(tokens), own.start)
            self._on_tokens(0, sum(by_tier.values()))
            self._own.update({f"{tier}_hit_tokens": count for tier, count in by_tier.items()})

    # Saves.

    def save(self, request: int, computed: RunLists, hints: dict[str, Any]) -> tuple[int, list[Lent]]:
        """The tokens up to the first block that found no room, and the batches to fill."""
        own, batches, start = self._requests[request], [], time.monotonic()
        self._count_lookup(own)
        if own.declined_at is not None:  # To the policy, a second offer would look like a request that came back.
            return own.declined_at, []
        offer = Offer(own.prefix, list(map(Runs, computed)), **hints, retention=self._retention)
        put = Put(self._core, offer, lent=self._is_remote)
        try:
            while self._saving_bytes < self._step_bytes and (batch := put.take(BATCH_BYTES)):
                self._saving_bytes += (nbytes := self._pad(own.prefix, batch))
                batches.append(self._lend(batch, partial(self._saved, own, put, batch, nbytes, start)))
        finally:
            settled = put.close()
            self._count(stored_blocks=put.progress.stored)
        own.declined_at = settled if put.progress.declined else None
        return settled, batches

    def _pad(self, prefix: Prefix, batch: list[Placed]) -> int:
        """Padding goes to disk too, and must not be someone's old KV. Returns the batch's bytes."""
        nbytes = 0
        for piece, _, spans in batch:
            size = prefix.chains[piece.chain].kind.nbytes
            filled = self._filled[piece.chain] if piece.chain < len(self._filled) else 0
            for span in cut(spans, filled, size - filled):
                self._core.arena.read([span])[:] = 0
            nbytes += size
        return nbytes

    def _saved(self, own: _Request, put: Put, batch: list[Placed], nbytes: int, start: float, ok: bool) -> None:
        self._saving_bytes -= nbytes
        put.end(batch, ok)
        if ok:
            self._core.activity.note_store("host", start)
        if ok and self._core.remote:
            # The first push starts at token 0: the store may have a head that the shared tier has lost.
            ends = [item.piece.end for item in batch]
            self._core.push(own.prefix, min(own.pushed, min(ends) - 1), max(ends))
            own.pushed = max(own.pushed, *ends)

    def finish(self, request: int, prompt_tokens: int, computed: int, settled: int, hints: dict[str, Any]) -> None:
        own = self._requests[request]
        self._count_lookup(own)
        prefix, was_declined = own.prefix, own.declined_at is not None
        if self._core.recorder and computed:
            self._core.recorder.record_put(prefix, hints["low"], prompt_tokens, hints.get("ending"))
        self._count(dropped_blocks=0 if was_declined else max(0, computed - settled) // prefix.step)
        # Each offer made only its own blocks recent. This puts the sequence's head back above its tail.
        if settled or was_declined:
            offer = Offer(prefix, [()] * len(prefix.chains), **hints, stage=Stage.FINISH, retention=self._retention)
            Put(self._core, offer).close()
            if not own.pushed:  # It had nothing new, so it has not yet asked the shared tier.
                self._core.offer(prefix, settled)
        self._core.pump()

    # Watching, and the end.

    def watch(self, keys: str) -> str:
        """Adds to the keys that it watches, and gives those that are not stored now."""
        self._follower = self._follower or self._feed.follow(watching=True)
        return b"".join(self._feed.watch(self._follower, split_keys(keys))).hex()

    def stats(self) -> dict[str, Any]:
        return figures(self._core, gather_stats(self._core, ends_pins=False)) | {"own": dict(self._own)}

    def close(self) -> None:
        """The scheduler has gone. It must still `leave`."""
        while self._loads:
            self._loads.popitem()[1].load.close()
        if self._follower:
            self._feed.leave(self._follower)
        self._requests.clear()

    def hold(self) -> bool:
        """For a worker that is about to map the memory. False if it is too late."""
        with self._holding:
            self._holders += bool(self._holders)
            return bool(self._holders)

    @property
    def has_lent(self) -> bool:
        return bool(self._lent)

    def leave(self) -> None:
        with self._holding:
            self._holders -= 1
            is_last = not self._holders
        if is_last:
            self.end([(number, False) for number in self._lent])
