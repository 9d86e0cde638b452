"""One load: a hit's blocks, leased in memory in the order of their tokens, a batch at a time."""

from collections.abc import Callable, Sequence, Set
from functools import partial
from typing import TYPE_CHECKING, Self

import torch

from tierkv.clock import Deadline
from tierkv.core.copy import BATCH_BYTES, Relay, copy_batch, copy_out, on_device
from tierkv.core.disk_reads import LEAST_PATIENCE, Delivery
from tierkv.core.parts import Part
from tierkv.directory import matching
from tierkv.directory.loading import Loading
from tierkv.directory.matching import NOTHING, Piece, Placed
from tierkv.directory.tier import Tier
from tierkv.disk.batch import Gate
from tierkv.disk.targets import Target
from tierkv.host.streaming import LEAST_BYTES, stream
from tierkv.keys import Prefix
from tierkv.sizes import MIB
from tierkv.spans import Span

if TYPE_CHECKING:
    from tierkv.core.core import Core

_PATIENCE = 0.1  # Seconds that a load waits for room in a fast tier before it goes round it.
_EVERYTHING = 2**62
# The first window is small, so that the disk starts soon, and its workers get a moment with the GIL before the next is
# leased. The last is deep enough that the disk has work while a batch is ended and another begun.
_DISK_WINDOWS, _HEAD_START = (24 * MIB, 128 * MIB, 384 * MIB), 0.001


class Load:
    """It begins with `claim` or `hold`, and must be closed. Only `await_batch` and `run` wait.

    A driver reads each batch that it takes, and then ends it. Without `deliver` the blocks are only raised, as for a
    prefetch or a pin. The first `have` tokens are only held. It stops when nothing has come for the store's timeout.
    """

    def __init__(self, core: "Core", have: int = 0, deliver: bool = True) -> None:
        self._core, self._have, self._deliver = core, have, deliver
        self._loading: Loading | None = None
        self._origins: Sequence[int] = ()
        self._step, self._touches, self._stopped = 1, True, False
        self._parts: Sequence[Part | None] = ()  # Reads may fill these themselves, while the gate is open.
        self._gate: Gate | None = None
        self._windows = [2 * BATCH_BYTES]
        self._most = 0  # The tokens of the hit, less those from the first batch that failed.
        self._deadline = Deadline(2 * core.timeout)  # Until the claim. A pull ends by itself in half of that.

    def claim(
        self,
        prefix: Prefix,
        limit: int | None = None,
        pulled: Set[bytes] = NOTHING,
        usable: Callable[[int], bool] = bool,
    ) -> Self:
        """Holds the longest stored hit up to `limit`, if its length is `usable`. `pulled` came from the shared tier."""
        core = self._core
        with core.lock:
            if not self._stopped:
                origins = matching.locate(core.directory.placement, prefix, limit, pulled)
                self._origins, self._step = origins if usable(len(origins) * prefix.step) else (), prefix.step
                self._most = len(self._origins) * prefix.step
                self._loading = core.directory.begin_load(prefix, self._most, self._deliver, self._have)
                self._deadline = Deadline(core.timeout if self._deliver else max(core.timeout, LEAST_PATIENCE))
        return self

    def hold(self, pieces: list[Piece], top: Tier, on_host: bool = False) -> Self:
        """Holds some blocks, to raise them as far as `top`. That is no use of them. Called with the lock held."""
        self._loading = Loading(self._core.directory.placement, pieces, top, self._deliver, on_host=on_host)
        self._most, self._touches = pieces[-1].end if pieces else 0, False
        return self

    @property
    def claimed(self) -> int:
        return len(self._origins) * self._step

    @property
    def tokens(self) -> int:
        """Up to the first block that has not been taken, or whose batch failed."""
        with self._core.lock:  # Another thread may be half way through the claim.
            missing = self._loading.first_missing if self._loading else None
            tokens = self._most if missing is None else min(self._most, missing - 1)
        return tokens - tokens % self._step

    @property
    def over(self) -> bool:
        """Whether `take` will give no more."""
        with self._core.lock:
            return self._stopped or bool(self._loading and self._loading.done)

    def stop(self) -> None:
        self._stopped = True

    def _advance(self, loading: Loading, window_bytes: int, may_lift: bool = True) -> bool:
        """Starts the reads and the copies to the GPU that the window has room for. Says whether it started a copy."""
        core, targets = self._core, dict[int, Target]()

        def is_direct(piece: Piece) -> bool:
            part, nbytes = self._parts[piece.chain], core.directory.index.kind[piece.block].nbytes
            if not part or (core.gpu and on_device(core, part.cut(piece.number).tensor)):
                return False
            if target := part.target(piece.number, nbytes):
                targets[piece.block] = target
            return bool(target)

        try:
            if (reads := loading.begin_reads(window_bytes, is_direct if self._gate else None)) and core.disk:
                core.disk.reader.start(reads, Delivery(targets, self._gate or Gate(), loading.end_direct))
        except BaseException:
            loading.cancel_unstarted()
            raise
        lifts = loading.begin_lifts(window_bytes) if may_lift or not core.gpu else []
        if core.gpu:
            core.gpu.start_copies(lifts)
        return bool(lifts)

    def take(self, window_bytes: int, max_bytes: int = BATCH_BYTES, patient: bool = False) -> list[Placed]:
        """The next blocks that are in memory. At most `window_bytes` are leased at once, these among them.

        The time until a `patient` call does not count towards the timeout.
        """
        core, batch = self._core, list[Placed]()
        with core.lock:
            while (loading := self._loading) and not (self._stopped or batch):
                loading.impatient |= self._deadline.elapsed >= _PATIENCE
                self._advance(loading, window_bytes)
                if not (taken := loading.take(max_bytes)):
                    break
                self._deadline.renew()
                loading.give_back([item for item in taken if item.delivered])
                spans = core.directory.placement.spans
                batch = [Placed(i.piece, i.tier, spans(i.tier, i.piece.block)) for i in taken if not i.delivered]
            if patient:
                self._deadline.renew()
            elif not (batch or self._deadline.left or self.over):
                core.counters.timeouts += 1
                self.stop()
        return batch

    def end(self, batch: list[Placed], ok: bool = True) -> None:
        """It may come after `close`."""
        assert self._loading is not None
        with self._core.lock:
            self._loading.give_back(batch)
            self._deadline.renew()
            if not ok:
                self._fail(batch)
            self._core.lock.notify_all()

    def _fail(self, batch: list[Placed]) -> None:
        self._most = min(self._most, *(item.piece.end - 1 for item in batch))
        self.stop()

    def count(self, tokens: int, scale: int = 1) -> dict[str, int]:
        """Adds the hit's first `tokens`, each worth `scale`, to the statistics, and returns them by tier."""
        with self._core.lock:
            totals = self._core.counters.hit_tokens
            by_tier = matching.tally(self._origins[: tokens // self._step], self._step, totals, self._have).by_tier
            for name, served in by_tier.items():
                totals[name] += served * scale
        return by_tier

    def close(self) -> None:
        if self._gate:  # `run` was interrupted even as it ended.
            self._gate.shut()
        with self._core.lock:
            self.stop()
            if self._loading:
                self._loading.close(self._touches)
            self._core.lock.notify_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def step_prefetch(self, on_device: bool) -> bool:
        """Lets go of each block that has arrived. Says whether that was the last, and it has closed."""
        loading = self._loading
        assert loading is not None
        while True:
            lifting = self._advance(loading, _EVERYTHING, on_device)
            loading.give_back(batch := loading.take(_EVERYTHING))
            if lifting or batch:
                self._deadline.renew()
            if not batch:
                break
        # Only a caller's thread can start copies to the GPU, so only one of those can tell that it is stuck.
        if over := loading.done or (not self._deadline.left and (on_device or not self._core.gpu)):
            self.close()
        return over

    def await_batch(self, wait: Callable[[Deadline, float], object]) -> list[Placed]:
        """As `take`, but it gives none only when it is `over`. `wait` is told the most seconds to wait for."""
        with self._core.lock:
            while True:
                window = self._windows.pop(0) if self._windows[1:] else self._windows[0]
                # On a device, one half of the window is copied up while the other is delivered.
                batch = self.take(window, BATCH_BYTES if self._core.gpu else 2 * BATCH_BYTES)
                if batch or self.over:
                    return batch
                wait(self._deadline, _PATIENCE if window == self._windows[0] else _HEAD_START)

    def run(self, parts: Sequence[Part | None] | Relay = ()) -> int:
        """Brings it all to the caller's tensors, and returns `tokens`. Nothing writes to them after that.

        The disk's workers decode straight into tensors in host memory, in any order. So past a block that failed,
        those may have some of the blocks that follow it.
        """
        core = self._core
        if callable(parts):
            while not self._relay_whole(parts) and (batch := self.await_batch(core.wait)):
                self.end(batch, parts(batch))
            return self.tokens
        if len(parts) == 1 and parts[0] and self._copy_whole(parts[0]):
            return self.tokens
        self._deadline = Deadline(core.timeout)
        if core.disk and parts:
            self._parts, self._gate = parts, Gate(parts)
            self._windows = self._windows if core.gpu else list(_DISK_WINDOWS)
        try:
            while batch := self.await_batch(core.wait):
                reading = bool(core.disk) and any(tier.filling for tier in core.directory.tiers.host_side)
                copy = partial(copy_out, core, alone=reading)
                if not parts:
                    self.end(batch)
                elif failed := copy_batch(core, batch, parts, copy, lambda items, ok: self.end(items)):
                    self._fail(failed)
        finally:
            if self._gate:
                self._gate.shut()
            self._parts, self._gate = (), None
        return self.tokens

    def _relay_whole(self, relay: Relay) -> bool:
        """One message for a hit that is all in host memory. False if it must go the long way."""
        loading, host = self._loading, self._core.directory.tiers.host
        with self._core.lock:
            if self._stopped or not (loading and host and (offsets := loading.lease_whole())):
                return False
            sizes = [self._core.directory.index.kind[piece.block].nbytes for piece in loading.pieces]
        rows = zip(loading.pieces, offsets, sizes, strict=True)
        delivered = relay([Placed(piece, host, [Span(offset, nbytes)]) for piece, offset, nbytes in rows])
        with self._core.lock:
            loading.end_whole(delivered)
        return True

    def _copy_whole(self, part: Part) -> bool:
        """One copy for a hit that is all in host memory. It keeps no pipeline, which is most of a block's cost."""
        core, loading, delivered = self._core, self._loading, False
        assert loading is not None
        if not isinstance(part.data, torch.Tensor) or part.data.nbytes < LEAST_BYTES or on_device(core, part.data):
            return False
        with core.lock:
            offsets = loading.lease_whole()
        if offsets:
            try:
                delivered = stream(core.arena.tensor, offsets, part.cut(loading.first_number), into_arena=False)
            finally:
                with core.lock:
                    loading.end_whole(delivered)
        return delivered
