"""The one thread that writes to the shared tier."""

import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tierkv.clock import Deadline
from tierkv.core.disk import geometry
from tierkv.core.load import Load
from tierkv.core.remote_link import RETRY_SECONDS, waves
from tierkv.directory.matching import Piece
from tierkv.directory.queues import Queues
from tierkv.directory.tier import GPU
from tierkv.errors import RemoteError
from tierkv.keys import Prefix
from tierkv.native.jit import Bytes
from tierkv.remote.below import Batch, Below, Spot, spots_between

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
_MAX_KEYS = 2**19
_OFFER_SECONDS, _MAX_OFFERED = 10, 2**14


@dataclass(eq=False)
class _Job:
    """The blocks of a prefix that end after token `first`, and by token `last`. An offer is owed to no one."""

    prefix: Prefix
    first: int
    last: int
    ticket: int
    is_offer: bool = False

    @property
    def keys(self) -> int:
        return sum(self.prefix.tokens // c.group.block_tokens for c in self.prefix.chains) + 16  # For the job itself.


class Pusher:
    """Jobs wait as keys, with no buffer and no lease, so they can wait out an outage. A wave is copied out of the
    store before it is sent, so a slow server ties up no room. Its public methods are called with the lock held.
    """

    def __init__(self, core: "Core", below: Below) -> None:
        self._core, self._below = core, below
        self._placement, self._index = core.directory.placement, core.directory.index
        self._jobs: deque[_Job] = deque()
        self._offers: deque[_Job] = deque()  # They wait for the jobs, and are tried once.
        self._offered: OrderedDict[bytes, Deadline] = OrderedDict()  # By a hit's last key: when it may come again.
        self._keys = self._offer_keys = self._tickets = self._tries = self._failed_try = 0
        self._error = ""  # Why the last try failed, if it did.
        self._wave: object = None  # Stands for the blocks that have left the store and may yet reach the server.
        self._stopping = False
        self._wake, self._hurry = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="tierkv-push", daemon=True)
        self._thread.start()

    def add(self, prefix: Prefix, first: int, last: int) -> None:
        self._tickets += 1
        self._jobs.append(job := _Job(prefix, first, last, self._tickets))
        self._keys += job.keys
        while self._keys > _MAX_KEYS and len(self._jobs) > 2:
            oldest = self._jobs[1]  # The first is being written.
            del self._jobs[1]
            self._keys -= oldest.keys
            self._core.counters.remote_dropped_blocks += (oldest.last - oldest.first) // oldest.prefix.step
        self._wake.set()

    def offer(self, prefix: Prefix, last: int) -> None:
        """A prefix that is hit all the time is asked about only now and then."""
        key, offered = prefix.anchor.keys[last // prefix.anchor.group.block_tokens - 1], self._offered
        while offered and (len(offered) > _MAX_OFFERED or not next(iter(offered.values())).left):
            offered.popitem(last=False)
        if key not in offered and self._offer_keys < _MAX_KEYS // 8:
            offered[key] = Deadline(_OFFER_SECONDS)
            self._tickets += 1
            self._offers.append(job := _Job(prefix, 0, last, self._tickets, is_offer=True))
            self._offer_keys += job.keys
            self._wake.set()

    def flush(self, deadline: Deadline) -> None:
        """It waits for the offers too, but fails only for the jobs."""
        ticket, tries = self._tickets, self._tries

        def written(queue: deque[_Job]) -> bool:
            return not queue or queue[0].ticket > ticket

        def over() -> bool:
            # Jobs that came later may keep the offers waiting for ever.
            return written(self._jobs) and bool(self._jobs or written(self._offers))

        if not over():
            self._hurry.set()
            self._core.wait_until(lambda: over() or self._failed_try > tries, deadline)
        if not written(self._jobs):
            why = self._error or "It did not finish in time."
            raise RemoteError(f"The {self._below.name} has not taken all the blocks. {why}")

    def settle(self, deadline: Deadline) -> bool:
        """Waits until no block that was read from the store before now can still reach the server."""
        wave = self._wave
        return wave is None or self._core.wait_until(lambda: self._wave is not wave, deadline)

    def stop(self) -> None:
        """Called without the lock. A thread that is stuck on the network is left to end by itself."""
        self._stopping = True
        self._wake.set()
        self._hurry.set()
        self._thread.join(RETRY_SECONDS)

    def _run(self) -> None:
        while not self._stopping:
            self._wake.wait()
            self._wake.clear()
            while (queue := self._jobs or self._offers) and not self._stopping:
                if not self._try(queue[0]):
                    self._hurry.wait(RETRY_SECONDS)

    def _try(self, job: _Job) -> bool:
        with self._core.lock:
            self._tries += 1
            self._hurry.clear()
        try:
            self._push(job)
            error = ""
        except Exception as failure:
            error = self._below.describe(failure)
        if error and not (self._error or self._stopping):
            _log.warning("The %s takes no writes. They will be tried again. %s", self._below.name, error)
        with self._core.lock:
            self._error = error
            self._core.counters.remote_errors += bool(error)
            if job.is_offer and error:
                self._offer_keys = 0
                self._offers.clear()
                self._offered.clear()
            elif job.is_offer:
                self._offer_keys -= self._offers.popleft().keys
            elif error:
                self._failed_try = self._tries
            else:
                self._keys -= self._jobs.popleft().keys
            self._core.lock.notify_all()
        return not error

    def _push(self, job: _Job) -> None:
        prefix, index, lock = job.prefix, self._index, self._core.lock
        every = spots_between(prefix, job.first, job.last)
        with lock:
            known = [spot for spot in every if prefix.chains[spot.chain].kind.chained or spot.key in index.blocks]
            offered = [spot for spot in known if spot.key not in index.blocks or not index.low[index.blocks[spot.key]]]
        missing = self._below.missing(prefix, offered) if offered else []
        for wave in waves(prefix, missing):
            with lock:
                self._bring_down(wave)
                self._wave = object()
            try:
                end = self._send(prefix, wave)
            finally:
                with lock:
                    self._wave = None
                    lock.notify_all()
            if end is not None:
                self._core.count(remote_dropped_blocks=0 if job.is_offer else sum(s.end >= end for s in missing))
                return

    def _send(self, prefix: Prefix, wave: Sequence[Spot]) -> int | None:
        """Stops at a block of full attention that has left the store, and returns its end."""
        blocks, end = [], None
        for spot in wave:
            chain = prefix.chains[spot.chain]
            if (block := self._copy(spot.key)) is not None:
                blocks.append((spot, block, geometry(prefix.group if isinstance(prefix, Batch) else chain.group)))
            elif chain.kind.chained:
                end = spot.end
                break
        if blocks:
            start = time.monotonic()
            self._below.write(prefix, blocks)
            self._core.activity.note_store("remote", start)
        return end

    def _bring_down(self, wave: Sequence[Spot]) -> None:
        """Waits for blocks that only a caller's thread can move: those still arriving, and those only on the GPU."""
        placement, index, outbox = self._placement, self._index, self._placement.backlog.to_host

        def wait_while_moving() -> None:
            while not self._stopping and any(
                placement.arriving(b) or b in outbox or any(b in tier.filling for tier in placement.tiers.host_side)
                for b in filter(None, (index.blocks.get(spot.key) for spot in wave))
            ):
                self._core.nap(Deadline(RETRY_SECONDS))

        wait_while_moving()
        for block in (index.stored(spot.key) for spot in wave):
            if block and index.where[block] == GPU and block not in outbox:
                placement.backlog.want(block)
                outbox.push(block, Queues.LATE)
        wait_while_moving()

    def _copy(self, key: bytes) -> Bytes | None:
        """A block's bytes. That is no use of it: one that is only on disk passes through, and displaces nothing."""
        core, tiers = self._core, self._placement.tiers
        with core.lock:
            if self._stopping or not (block := self._index.stored(key)):
                return None
            load = Load(core).hold([Piece(1, 0, 0, block)], tiers.host_side[-1], on_host=True)
        with load:
            batch = load.await_batch(core.nap)
            try:
                return core.arena.read(batch[0].spans).copy() if batch else None
            finally:
                load.end(batch)
