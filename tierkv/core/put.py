"""One put: leased room for an offer's blocks, a batch at a time."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tierkv.clock import Deadline
from tierkv.core.copy import BATCH_BYTES, Relay, copy_batch, copy_in
from tierkv.core.parts import Part
from tierkv.directory.matching import Placed
from tierkv.directory.storing import Offer
from tierkv.directory.tier import Move

if TYPE_CHECKING:
    from tierkv.core.core import Core

_FIRST_BYTES = BATCH_BYTES // 4  # Nothing is copied while the first batch is begun, so that one is small.


class Put:
    """`take`, `end` and `close` never wait. A driver fills each batch that it takes, and then ends it."""

    def __init__(self, core: "Core", offer: Offer, on_host: bool = False, lent: bool = False) -> None:
        """`on_host` passes over the GPU tier. `lent` says that another process fills the batches."""
        self._lent = lent
        if core.remote and not core.disk:  # What lies below gets only the blocks that memory has taken.
            offer = replace(offer, admission="all")
        self._core, self._placement, self._on_host = core, core.directory.placement, on_host
        with core.lock:
            self.progress = core.directory.begin_store(offer)

    def take(self, max_bytes: int, early: bool = False) -> list[Placed]:
        """The next blocks that have room. `early` is while the last batch is still being filled."""
        core, spans = self._core, self._placement.spans
        with core.lock:
            if not self._on_host and core.gpu and core.gpu.staging_full:
                return []
            begun = self.progress.begin(max_bytes, early, self._on_host)
            if self._lent:
                core.lent.update(piece.block for piece, _ in begun)
            return [Placed(piece, tier, spans(tier, block)) for piece, (block, _, tier) in begun if tier]

    def end(self, batch: list[Placed], ok: bool) -> None:
        """From now on its blocks can be found, if it went well. It may come after `close`."""
        with self._core.lock:
            if self._lent:
                self._core.lent.difference_update(item.piece.block for item in batch)
            self._placement.end_all([Move(item.piece.block, None, item.tier) for item in batch], ok)
            self._core.lock.notify_all()

    def close(self) -> int:
        """Returns the tokens up to the first block of full attention that found no room."""
        with self._core.lock:
            settled = self.progress.settled
            self.progress.close()
            self._core.lock.notify_all()
        return settled

    def await_batch(self, max_bytes: int, wait: Callable[[], bool]) -> list[Placed]:
        """As `take`, but it waits for room until `wait` says that the time is up."""
        with self._core.lock:
            while not (batch := self.take(max_bytes)) and not self.progress.done and wait():
                pass
            return batch

    def run(self, parts: Sequence[Part | None] | Relay, deadline: Deadline) -> int:
        """Copies it all from the caller's tensors and closes. Returns how many tokens would now hit."""
        core, limit, reached, waited, ahead = self._core, None, 0, False, list[Placed]()
        self._lent, start = callable(parts), time.monotonic()
        later_bytes = BATCH_BYTES if core.gpu else 2 * BATCH_BYTES

        def wait() -> bool:
            nonlocal waited
            waited, in_time = True, core.wait(deadline)
            core.counters.timeouts += not in_time
            return in_time

        def take_ahead() -> None:
            """In host memory, the room for the next batch is taken during this one's copy."""
            ahead[:] = ahead or self.take(later_bytes, early=True)

        try:
            while True:
                core.pump()
                batch = ahead[:] or self.await_batch(later_bytes if reached or core.gpu else _FIRST_BYTES, wait)
                if not batch:
                    break
                ahead.clear()
                reached = max(reached, *(item.spans[-1].end for item in batch))
                if callable(parts):
                    self.end(batch, ok := parts(batch))
                    failed = [] if ok else batch
                else:
                    copy = partial(copy_in, core, meanwhile=take_ahead, alone=waited)
                    failed = copy_batch(core, batch, parts, copy, self.end)
                if failed:
                    limit = min(item.piece.end for item in failed) - 1
                    break
        finally:
            with core.lock:
                self.end(ahead, False)
                self.close()
                tokens = self.progress.outcome(limit)
                core.count(stored_blocks=self.progress.stored, dropped_blocks=self.progress.dropped)
                core.pump()
        if self.progress.stored:
            core.activity.note_store("gpu" if core.directory.tiers.gpu else "host", start)
        if not core.gpu:  # With a device the arena is page-locked, and so resident.
            core.arena.warm_beyond(reached)
        return tokens
