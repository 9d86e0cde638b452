"""The scheduler's side: it decides what is copied, and owns the host memory and the disk."""

import atexit
import itertools
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from tierkv.client.front import FRONT_SETTINGS, FrontStore
from tierkv.client.options import read_settings
from tierkv.core.copy import BATCH_BYTES
from tierkv.core.put import Put
from tierkv.directory.history import Stage
from tierkv.directory.matching import Placed
from tierkv.directory.storing import Offer
from tierkv.disk.survey import first_model
from tierkv.errors import ConfigError, InputError
from tierkv.keys import Media, Tokens
from tierkv.paged.blocks import Blocks, Computed, PageTable, cut
from tierkv.paged.loads import PagedLoad
from tierkv.paged.messages import Arena, Copy, PageGroup, Plan, Report, Shard, Task
from tierkv.paged.request import Request
from tierkv.results import Hit, Priority, parse_priority
from tierkv.settings import Settings, is_url
from tierkv.sizes import parse_size
from tierkv.store.kvstore import KVStore
from tierkv.store.store import open_core

_log = logging.getLogger("tierkv")
_PAUSE = 63


@dataclass
class _Pending:
    ending: Callable[[bool], None]
    ranks_left: int
    request: Request
    ok: bool = True


class Arrival(NamedTuple):
    """A block of full attention, or of the spine, that a request has stored or loaded."""

    request: Request
    key: bytes
    start: int
    end: int


class PagedCache:
    """For the scheduler's thread. No method waits for the disk, the network or a worker.

    `store` is a `KVStore` over the same blocks, for pins, deletion and statistics, from any thread. `path` may be the
    URL of a service, which then takes the place of the disk and keeps the pins.
    """

    def __init__(
        self,
        model: str,
        groups: Sequence[PageGroup],
        shards: Sequence[Shard],
        path: str | os.PathLike[str] | None = None,
        *,
        block_tokens: int = 64,
        step_bytes: int | str = "1GiB",
        **settings: Any,
    ) -> None:
        if settings.get("gpu") or settings.get("device"):
            raise ConfigError("The engine's own pages are the GPU tier here, so gpu and device cannot be set.")
        if type(block_tokens) is not int or block_tokens < 1:
            raise ConfigError(f"block_tokens must be a whole number of at least 1, not {block_tokens!r}.")
        once, rank_bytes = settings.pop("_once", None), max(1, parse_size(step_bytes, "step_bytes"))
        parsed = read_settings(given := {"path": path, **settings}, FRONT_SETTINGS)
        self._blocks = _stored_form(partial(Blocks, model, groups, shards, block_tokens), once, parsed)
        self._ranks, self._step_bytes = len(shards), rank_bytes * self._blocks.ranks_per_block
        layout = self._blocks.layout
        self.store = (
            FrontStore(layout, **given)
            if is_url(path)
            else KVStore(layout, _core=open_core(layout, given, shared_arena=True), _owns_core=True)
        )
        assert self.store._core is not None
        self._core, self._keys = self.store._core, self.store._keys
        arena, self._recorder = self._core.arena, self._core.recorder
        self._arena = Arena(str(arena.address), arena.tensor.numel(), self._blocks.sections, rank_bytes)
        self._step = self.store.layout.block_tokens
        self._tasks: list[Task] = []
        self._numbers = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._loads: dict[Request, PagedLoad] = {}
        self._saving_bytes = 0
        self._arrivals: list[Arrival] | None = None  # A connector that publishes events sets it to a list.
        atexit.register(self.close)

    def open(
        self,
        tokens: Tokens,
        *,
        tenant: str = "",
        adapter: str = "",
        media: Media | None = None,
        priority: Priority | str = Priority.NORMAL,
    ) -> Request:
        request = Request(self._keys, tokens, (tenant, adapter, media), parse_priority(priority) is Priority.LOW)
        self._core.count(requested_tokens=len(request.tokens))
        if self._recorder:
            self._recorder.record("load", request._prefix)
        return request

    def ready(self, request: Request, have: int = 0) -> bool:
        """Asks the shared tier or the service about a request, and says whether `lookup` would count the answer.

        It is true at once where there is no one to ask, and after a tenth of the timeout whatever happens.
        """
        limit = request._longest_hit // self._step * self._step
        if (remote := self._core.remote) and not request._search and have < limit:
            request._search = remote.search(request._current_prefix(), limit)
        return not request._search or request._search.done

    def lookup(self, request: Request, have: int = 0) -> Hit:
        """The stored tokens past the first `have`. It leaves the last token to be computed, and holds nothing."""
        return self._core.lookup(request._current_prefix(), request._found(), request._longest_hit, have)

    def load(self, request: Request, tables: Sequence[PageTable], tokens: int, have: int = 0) -> None:
        """Starts to fill the pages of `tokens` tokens after the first `have`. They are ours until `loaded` says."""
        self._check(tables)
        if request in self._loads:
            raise InputError("This request is already being loaded.")
        self._loads[request] = PagedLoad(self._core, self._blocks, request, (have, have + tokens), tables)

    def loaded(self) -> list[tuple[Request, int]]:
        """The loads that have ended, each with the tokens that its pages now hold. Compute the rest."""
        ended = []
        for request in [request for request, load in self._loads.items() if load.over]:
            ended.append((request, tokens := self._loads.pop(request).close()))
            self._announce(request, range(tokens // request._prefix.anchor.group.block_tokens))
        return ended

    def has_news(self, request: Request, computed: int) -> bool:
        """Whether `save` would have anything to do. It spares an engine building page tables at every step."""
        return computed - computed % self._step > request._settled

    def save(self, request: Request, tables: Sequence[PageTable], computed: int) -> None:
        """Stores the new blocks among the first `computed` tokens, as they will be after this step's forward pass.

        What finds no room now is offered again by later calls, and is counted as dropped if it never does.
        """
        self._check(tables)
        computed = min(computed, len(request.tokens)) // self._step * self._step
        states = self._state_ends(tables)
        request._computed, request._pause = max(request._computed, computed), request._pause - 1
        if not states and (computed <= request._settled or request._pause >= 0):
            return
        prefix = request._current_prefix()
        numbers = [
            Computed(self._blocks, tables[i], i, computed // chain.group.block_tokens)
            if i < len(tables)
            else range(computed // chain.group.block_tokens)
            for i, chain in enumerate(prefix.chains)
        ]
        settled = min([request._settled, *((end - 1) // self._step * self._step for end in states)])
        put = Put(
            self._core, Offer(prefix, numbers, request._low, request._prompt_hit, settled, points=request._points)
        )
        try:
            while self._saving_bytes < self._step_bytes and (batch := put.take(BATCH_BYTES)):
                self._start_saving(request, tables, put, batch)
        finally:
            settled = put.close()
            self._core.count(stored_blocks=put.progress.stored)
        request._pause = request._patience = 0 if settled > request._settled else min(2 * request._patience + 1, _PAUSE)
        request._settled = min(settled, max(computed, request._settled))

    def _state_ends(self, tables: Sequence[PageTable]) -> list[int]:
        groups = zip(self.store.layout.groups, tables, strict=True)
        return [(n + 1) * group.block_tokens for group, table in groups if isinstance(table, dict) for n in table]

    def _check(self, tables: Sequence[PageTable]) -> None:
        groups = self.store.layout.groups
        if len(tables) != len(groups):
            raise InputError(f"There must be a page table for each of the {len(groups)} groups, not {len(tables)}.")
        if any((g.token_axis is None) != isinstance(t, dict) for g, t in zip(groups, tables, strict=True)):
            raise InputError("A page table must be a list or, for a recurrent group, a dict of the pages with a state.")

    def _start_saving(self, request: Request, tables: Sequence[PageTable], put: Put, batch: list[Placed]) -> None:
        copies, nbytes, pieces = [], 0, [item.piece for item in batch]
        for piece, _, spans in batch:
            size = request._prefix.chains[piece.chain].kind.nbytes
            filled = self._blocks.filled_bytes[piece.chain] if piece.chain < len(tables) else 0
            for span in cut(spans, filled, size - filled):
                self._core.arena.read([span])[:] = 0  # Padding goes to disk too, and must not be someone's old KV.
            if filled:
                copies.append(
                    Copy(piece.chain, self._blocks.pages_of(tables[piece.chain], piece.chain, piece.number), spans)
                )
            nbytes += size
        self._saving_bytes += nbytes

        def ending(ok: bool) -> None:
            self._saving_bytes -= nbytes
            put.end(batch, ok)
            prefix = request._prefix
            self._announce(request, [p.number for p in pieces if prefix.chains[p.chain] is prefix.anchor])
            if not ok:
                request._settled = 0
            elif self._core.remote:
                # The first push starts at token 0: the store may have a head that the shared tier has lost.
                ends = [piece.end for piece in pieces]
                self._core.push(prefix, min(request._pushed, min(ends) - 1), max(ends))
                request._pushed = max(request._pushed, *ends)

        self._add_task(request, False, copies, ending)

    def _announce(self, request: Request, numbers: Sequence[int]) -> None:
        if self._arrivals is not None:
            anchor = request._prefix.anchor
            size = anchor.group.block_tokens
            self._arrivals += [Arrival(request, anchor.keys[n], n * size, (n + 1) * size) for n in numbers]

    def _add_task(self, request: Request, is_load: bool, copies: list[Copy], ending: Callable[[bool], None]) -> None:
        self._tasks.append(Task(number := next(self._numbers), is_load, copies))
        self._pending[number] = _Pending(ending, self._ranks, request)

    def finish(self, request: Request) -> None:
        """The request has ended or was aborted. A load in progress stops, and is still reported by `loaded`."""
        if load := self._loads.get(request):
            load.load.stop()
        prefix = request._prefix
        if self._recorder and request._computed:
            self._recorder.record_put(prefix, request._low, request._prompt_tokens)
        self._core.count(dropped_blocks=max(0, request._computed - request._settled) // self._step)
        if request._settled:
            # Each offer made only its own blocks recent. This puts the sequence's head back above its tail.
            offer = Offer(
                prefix,
                numbers=[()] * len(prefix.chains),
                low=request._low,
                prompt_tokens=request._prompt_hit,
                output_tokens=len(request.tokens) - request._prompt_tokens,
                stage=Stage.FINISH,
                points=request._points,
            )
            Put(self._core, offer).close()
            if not request._pushed:  # It had nothing new to store, so it has not yet asked the shared tier.
                self._core.offer(prefix, request._settled)
        self._core.pump()
        request._computed = request._settled

    def plan(self) -> Plan:
        """The copies for the workers to start after this step's forward pass."""
        for request, load in self._loads.items():
            for batch, copies in load.advance(max(self._step_bytes // len(self._loads), 1)):
                self._add_task(request, True, copies, partial(load.delivered, batch))
        if self._loads:
            self._core.pump()
        tasks, self._tasks = self._tasks, []
        return Plan(self._arena, tasks)

    def _owner(self, task: Task) -> Request:
        return self._pending[task.number].request

    def _planned(self, request: Request) -> int | None:
        """The tokens that its load will give if the copies go well, or None if it may yet have more copies."""
        load = self._loads[request]
        return load.tokens if load.load.over else None

    def report(self, report: Report) -> None:
        """A block counts as stored, or as loaded, only when every rank has said that it went well."""
        for number, ok in report.ended:
            pending = self._pending[number]
            pending.ranks_left, pending.ok = pending.ranks_left - 1, pending.ok and ok
            if not pending.ranks_left:
                self._core.count(device_errors=not pending.ok)
                self._pending.pop(number).ending(pending.ok)
        if report.ended:
            self._core.pump()

    @property
    def busy(self) -> bool:
        """While this is true the engine must go on taking steps, even empty ones."""
        return bool(self._pending or self._loads)

    def close(self) -> None:
        """Gives up the copies in flight, for which the store would wait in vain, and closes it. Runs at exit too."""
        atexit.unregister(self.close)
        while self._pending:
            self._pending.popitem()[1].ending(False)
        while self._loads:
            self._loads.popitem()[1].close()
        self.store.close()


def _stored_form(blocks: Callable[[bool], Blocks], once: bool | None, settings: Settings) -> Blocks:
    """Pages that are equal on several ranks are stored once, unless the folder has them in the form with every copy."""
    small, large = blocks(once is not False), blocks(False)
    if once is None and small.layout != large.layout and settings.path and not is_url(settings.path):
        names = small.layout.model, large.layout.model
        if large.layout.model in (first_model(path, names, settings.encryption_keys) for path in settings.paths):
            _log.warning(
                "%s has every rank's copy of pages that are equal on several ranks, and tierkv goes on with that form. "
                "Stop the engine and empty the folder to have them stored once, in %.0f%% of the room.",
                settings.path,
                100 * sum(small.filled_bytes) / sum(large.filled_bytes),
            )
            return large
    return small
