"""The shared tier as a store sees it: read through, and written behind, a prefix at a time.

It is outside the directory, because other processes fill and empty it. A pull makes its blocks the store's own, and
all else then goes on as if they had been put.
"""

import bisect
import contextlib
from collections.abc import Callable, Iterator, Set
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING

from tierkv.clock import Deadline
from tierkv.core.remote_link import Link, Search
from tierkv.core.remote_reads import Pull
from tierkv.core.remote_writes import Pusher
from tierkv.directory.history import Stage
from tierkv.directory.matching import NOTHING, leading, match
from tierkv.directory.storing import Offer
from tierkv.disk.workers import Workers
from tierkv.errors import ConfigError, RemoteError
from tierkv.keys import Prefix
from tierkv.remote.below import Batch, Below, spots

if TYPE_CHECKING:
    from tierkv.core.core import Core

_PULLERS = 4


class RemoteTier:
    """Only `flush` and `delete` raise. Call it without the lock, unless a method says otherwise."""

    def __init__(self, core: "Core", below: Below) -> None:
        self._core, self._directory = core, core.directory
        self._link, self._pusher = Link(core, below), Pusher(core, below)
        self._pullers = Workers("pull", _PULLERS)
        self._deletions: list[tuple[str | None, str | None]] = []  # The model and tenant of each in progress.
        self._core.counters.hit_tokens["remote"] = 0

    def check(self) -> None:
        if not self._directory.tiers.host_side:
            raise ConfigError("Blocks reach the shared tier through host memory. Give host a size, or give a path.")
        self._link.check()

    def _readable(self, prefix: Prefix) -> bool:
        kind = prefix.anchor.kind
        return self._link.up and not any(
            m in (None, kind.model) and t in (None, kind.tenant) for m, t in self._deletions
        )

    def search(self, prefix: Prefix, limit: int | None = None) -> Search | None:
        """Starts a lookup, unless the answer could add nothing. It does not wait."""
        limit = self._fitting(prefix, prefix.whole_within(limit))
        with self._core.lock:
            worthwhile = self._readable(prefix) and match(prefix, self._directory.index.stored, limit) < limit
        return Search(self._link, prefix, limit) if worthwhile else None

    def _fitting(self, prefix: Prefix, limit: int) -> int:
        """With no disk, a hit must be whole in host memory before it is loaded, so no longer one is promised."""
        if self._directory.tiers.disk or not (host := self._directory.tiers.host) or isinstance(prefix, Batch):
            return limit

        def nbytes(tokens: int) -> int:
            return sum(len(chain.needed(tokens)) * host.cost(chain.kind.nbytes) for chain in prefix.chains)

        return bisect.bisect(range(prefix.step, limit + 1, prefix.step), host.capacity, key=nbytes) * prefix.step

    def find(self, prefix: Prefix, limit: int | None = None) -> Set[bytes]:
        """The keys of blocks that the shared tier has and the store lacks. It waits a tenth of the timeout at most."""
        search = self.search(prefix, limit)
        return search.result() if search else NOTHING

    def pull(self, prefix: Prefix, limit: int | None = None) -> Set[bytes]:
        """Brings in what would lengthen the hit, as far as there is room and time, and returns its keys."""
        deadline = Deadline(self._core.timeout)
        return self._pull(prefix, self.find(prefix, limit), limit, deadline, None)

    def pull_behind(
        self, prefix: Prefix, found: Set[bytes], limit: int | None, then: Callable[[Set[bytes]], object]
    ) -> Future[Set[bytes]]:
        """Does not wait. `then` gets the keys with the lock held, before any of their blocks can be evicted."""
        deadline = Deadline(self._core.timeout)
        return self._pullers.submit(lambda _: self._pull(prefix, found, limit, deadline, then))

    def _pull(
        self,
        prefix: Prefix,
        found: Set[bytes],
        limit: int | None,
        deadline: Deadline,
        then: Callable[[Set[bytes]], object] | None,
    ) -> Set[bytes]:
        lock, stored = self._core.lock, self._directory.index.stored
        with lock:
            usable = found and deadline.left and self._readable(prefix)
            tokens = match(prefix, lambda key: key in found or stored(key), limit) if usable else 0
            wanted = [spot for spot in spots(prefix, (c.needed(tokens) for c in prefix.chains)) if not stored(spot.key)]
            if not wanted:
                if then:
                    then(NOTHING)
                return NOTHING
            numbers = [{spot.number for spot in wanted if spot.chain == n} for n in range(len(prefix.chains))]
            # From here the directory knows the blocks, so a deletion reaches them while they are on their way.
            offer = Offer(prefix, numbers, prompt_tokens=tokens, stage=Stage.PREFETCH)
            pull = Pull(self._core, offer, partial(self._core.nap if then else self._core.wait, deadline))
        try:
            with contextlib.closing(self._link.read(prefix, tokens, wanted, deadline)) as waves:
                pull.run(waves)
        finally:
            with lock:
                pull.put.close()
                if then:
                    then(pull.keys)
        return pull.keys

    def push(self, prefix: Prefix, first: int = 0, last: int | None = None) -> None:
        """Queues the NORMAL blocks that end after token `first` and by `last`. It does not wait, lock held or not."""
        last = prefix.whole_tokens if last is None else min(last, prefix.whole_tokens)
        if first < last:
            with self._core.lock:
                self._pusher.add(prefix, first, last)

    def offer(self, prefix: Prefix, tokens: int, pulled: Set[bytes] = NOTHING) -> None:
        """Tells of a hit, so that the shared tier gets what it lacks of the store's own part. It does not wait."""
        if pulled:
            own = leading(prefix.anchor, lambda key: key not in pulled) * prefix.anchor.group.block_tokens
            tokens = min(tokens, own - own % prefix.step)
        with self._core.lock:
            if tokens and self._readable(prefix):
                self._pusher.offer(prefix, tokens)

    def flush(self, deadline: Deadline) -> None:
        """Called with the lock held."""
        self._pusher.flush(deadline)

    @contextlib.contextmanager
    def barring_pulls(self, prefix: Prefix | None, model: str | None, tenant: str | None) -> Iterator[None]:
        """Keeps blocks from coming back between their deletion from the store and their deletion here."""
        scope = (prefix.anchor.kind.model, prefix.anchor.kind.tenant) if prefix else (model, tenant)
        with self._core.lock:
            self._deletions.append(scope)
        try:
            yield
        finally:
            with self._core.lock:
                self._deletions.remove(scope)

    def delete(self, prefix: Prefix | None, model: str | None, tenant: str | None) -> int:
        """The store must have let go of the blocks already, so that no later write can have them."""
        below, why = self._link.below, "A write to it did not end in time."
        with self._core.lock:
            settled = self._pusher.settle(Deadline(self._core.timeout))
        try:
            if settled:
                return below.delete(prefix, model, tenant)
        except Exception as error:
            why = below.describe(error)
        self._core.count(remote_errors=1)
        raise RemoteError(
            f"The blocks are gone from this store, but the {below.name} may still have them. {why} "
            "Delete them again when it is back."
        )

    def close(self) -> None:
        self._pusher.stop()
        self._link.close()
        self._pullers.close(0)
