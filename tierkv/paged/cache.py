"""The scheduler's side: it decides what is copied."""

import atexit
import contextlib
import itertools
import os
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tierkv.client.front import FRONT_SETTINGS
from tierkv.client.options import read_settings
from tierkv.daemon.line import Line
from tierkv.daemon.store import DaemonStore
from tierkv.errors import ConfigError, InputError
from tierkv.keys import Media, Tokens
from tierkv.paged.blocks import Blocks, PageTable
from tierkv.paged.loads import Loads
from tierkv.paged.machines import EveryMachine, check_daemons, ranks_by_machine
from tierkv.paged.messages import PageGroup, Plan, Report, Shard, Task, this_machine
from tierkv.paged.opening import Opener
from tierkv.paged.request import Request
from tierkv.paged.site import BRIEF_SECONDS, Site, Work
from tierkv.paged.watch import Watch
from tierkv.results import Hit, Priority, miss, parse_priority
from tierkv.sizes import parse_size


@dataclass
class _Pending:
    work: Work
    line: Line
    ranks_left: int
    ok: bool = True


class PagedCache:
    """For the scheduler's thread. No method waits for the disk, the network or a worker.

    `store` has the methods of `KVStore` over the same blocks, for pins, deletion and statistics, from any thread.
    `path` may be the URL of a daemon, which then has the memory and the disk, or of a service, which has the disk.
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
        once, share, in_daemon = (settings.pop(name, None) for name in ("_once", "_share", "_daemon"))
        name = settings.pop("_name", "PagedCache")
        rank_bytes = max(1, parse_size(step_bytes, "step_bytes"))
        parsed = read_settings(given := {"path": path, **settings}, FRONT_SETTINGS)
        self._admission = settings.get("admission") or "learned"
        machines, blocks = ranks_by_machine(shards, parsed), partial(Blocks, model, groups, shards, block_tokens)
        doors = [None if (first := shards[ranks[0]]).machine == this_machine() else first._door for ranks in machines]
        with contextlib.ExitStack() as undo:
            opener = Opener(given, parsed, once, rank_bytes, undo, name)
            if machines[1:] or any(doors):
                check_daemons(parsed, bool(in_daemon))
                parts = (blocks(once is not False, machines, number) for number in range(len(machines)))
                opened = [
                    opener.open_one_of_several(part, share, door) for part, door in zip(parts, doors, strict=True)
                ]
            else:
                opened = [opener.open(blocks, share, bool(in_daemon))]
            self._undo = undo.pop_all()
        self.store, self._blocks, self._settings = opened[0].store, opened[0].blocks, parsed
        daemons = [one.store for one in opened if isinstance(one.store, DaemonStore)]
        self._everywhere = EveryMachine(daemons) if daemons[1:] else self.store
        self._sites = [Site(n, one.blocks, one.lines, rank_bytes, parsed.timeout) for n, one in enumerate(opened)]
        self._keys, self._step = [one.store._keys for one in opened], self.store.layout.block_tokens
        self._loads, self._watch = Loads(self._sites), Watch(self._sites)
        self._numbers = itertools.count()
        self._pending: dict[int, _Pending] = {}
        self._forgotten = deque[int]()  # Requests that the engine no longer refers to.
        atexit.register(self.close)

    def open(
        self,
        tokens: Tokens,
        *,
        tenant: str = "",
        adapter: str = "",
        media: Media | None = None,
        priority: Priority | str = Priority.NORMAL,
        to_pin: bool = False,
    ) -> Request:
        """A request that is `to_pin` is never declined."""
        request = Request(self._keys[0], tokens, (tenant, adapter, media), parse_priority(priority) is Priority.LOW)
        request._number, request._admission = next(self._numbers), "all" if to_pin else self._admission
        weakref.finalize(request, self._forgotten.append, request._number).atexit = False
        for keys in self._keys[1:]:
            request._stand_with(keys)
        for site in self._sites:
            site.share(request)
            site.line.tell("begin", request._number)
        self._forget()
        return request

    def _forget(self) -> None:
        while self._forgotten:
            number = self._forgotten.popleft()
            for site in self._sites:
                site.line.tell("forget", number)

    def ready(self, request: Request, have: int = 0) -> bool:
        """Asks the daemon, the shared tier or the service about a request, and says whether the answer has come.

        It is true at once where there is no one to ask, and after a tenth of the timeout whatever happens.
        """
        hit = self._look(request, have, searches=True)
        request._hit = ((have, len(request.tokens)), hit) if hit else None
        return hit is not None

    def lookup(self, request: Request, have: int = 0) -> Hit:
        """The stored tokens past the first `have`. It leaves the last token to be computed, and holds nothing."""
        known, request._hit = request._hit, None
        if known and known[0] == (have, len(request.tokens)):
            return known[1]
        return self._look(request, have, searches=False) or miss()

    def _look(self, request: Request, have: int, searches: bool) -> Hit | None:
        """The longest hit that every machine has. None if that may yet be heard."""
        while True:
            question = request._longest_hit if request._limit is None else request._limit, have, searches
            replies = [(site, site.look(request, question)) for site in self._sites]
            answers = [site.line.wait(reply, BRIEF_SECONDS if searches else site.patience) for site, reply in replies]
            silent = [site for site, reply in replies if reply.value is None]
            if silent and searches and all(site.is_answering for site in silent):
                return None
            request._limit = None
            for standing in request._standings:
                standing.asked = None
            if silent:
                return miss()
            if searches and not all(is_final for is_final, _, _ in answers):
                return None
            if len(lengths := {tokens for _, tokens, _ in answers}) == 1 or not min(lengths):
                return Hit(*min((answer[1:] for answer in answers), key=lambda hit: (hit[0], hit[1]["host"])))
            request._limit = have + min(
                lengths
            )  # A shorter hit needs other windows and states, so all are asked again.

    def load(self, request: Request, tables: Sequence[PageTable], tokens: int, have: int = 0) -> None:
        """Starts to fill the pages of `tokens` tokens after the first `have`. They are ours until `loaded` says."""
        self._check(tables)
        if request in self._loads:
            raise InputError("This request is already being loaded.")
        self._loads.begin(request, tables, have, have + tokens)

    def loaded(self) -> list[tuple[Request, int]]:
        """The loads that have ended, each with the tokens that its pages now hold. Compute the rest."""
        ended = list(self._loads.take_ended())
        for request, tokens in ended:
            self._watch.note_loaded(request, tokens)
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
        groups = zip(self.store.layout.groups, tables, strict=True)
        states = [(n + 1) * group.block_tokens for group, table in groups if isinstance(table, dict) for n in table]
        request._computed = max(request._computed, computed)
        for site in self._sites:
            site.save(request, tables, computed, states)

    def _check(self, tables: Sequence[PageTable]) -> None:
        groups = self.store.layout.groups
        if len(tables) != len(groups):
            raise InputError(f"There must be a page table for each of the {len(groups)} groups, not {len(tables)}.")
        if any((g.token_axis is None) != isinstance(t, dict) for g, t in zip(groups, tables, strict=True)):
            raise InputError("A page table must be a list or, for a recurrent group, a dict of the pages with a state.")

    def finish(self, request: Request, ending: str | None = None) -> None:
        """The request has ended or was aborted. A load in progress stops, and is still reported by `loaded`.

        `ending` is any name for how its answer ended, from which the policy learns.
        """
        self._loads.stop(request)
        for site in self._sites:
            site.finish(request, ending)
        request._computed = request._settled

    def plan(self) -> Plan:
        """The copies for the workers to start after this step's forward pass."""
        for site in self._sites:
            site.refresh().wait()
        self._forget()
        self._loads.advance()
        plans = []
        for site in self._sites:
            arena, works = site.end_step()
            plans.append(Plan(arena, [Task(next(self._numbers), work.is_load, work.copies) for work in works]))
            for task, work in zip(plans[-1].tasks, works, strict=True):
                self._pending[task.number] = _Pending(work, site.line, len(arena.sections))
        return Plan(plans[0].arena, plans[0].tasks, tuple(plans[1:])) if plans[1:] else plans[0]

    def _owner(self, task: Task) -> Request:
        return self._pending[task.number].work.request

    def report(self, report: Report) -> None:
        """A block counts as stored, or as loaded, only when every rank has said that it went well."""
        ended = defaultdict[Line, list[tuple[int, bool]]](list)
        for number, ok in report.ended:
            pending = self._pending[number]
            pending.ranks_left, pending.ok = pending.ranks_left - 1, pending.ok and ok
            if not pending.ranks_left:
                self._pending.pop(number).work.ending(pending.ok)
                ended[pending.line].append((pending.work.batch, pending.ok))
        for line, batches in ended.items():
            line.tell("end", batches, sum(not ok for _, ok in batches))
            line.wait()

    @property
    def busy(self) -> bool:
        """While this is true the engine must go on taking steps, even empty ones."""
        return bool(self._pending or self._loads) or any(site.busy for site in self._sites)

    def close(self) -> None:
        """Gives up the copies in flight, for which the store would wait in vain, and closes it. Runs at exit too."""
        atexit.unregister(self.close)
        self._pending.clear()
        self._loads = Loads(self._sites)
        for site in self._sites:
            site.close()
        self._undo.close()
