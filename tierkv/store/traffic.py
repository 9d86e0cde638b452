"""Starts the directory's moves on the device and the disk, and tells it when they end.

Every method here is called with the lock held.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from tierkv.directory.loading import Loading
from tierkv.directory.tier import Move, Tier
from tierkv.gpu.mover import POLL_SECONDS, Job, Mover, Run, pair
from tierkv.host import streaming
from tierkv.keys import Prefix
from tierkv.native import key_chain
from tierkv.sizes import MIB
from tierkv.store.disk_reader import DiskReader
from tierkv.store.shared import Deadline, Shared
from tierkv.store.write_behind import WriteBehind

BATCH_BYTES = 64 * MIB
_STAGING_BYTES = 4 * BATCH_BYTES
_EVERYTHING = 2**62
_LONGEST_NAP = 0.25
_MAX_PREFETCHES = 256


class Gpu(NamedTuple):
    mover: Mover
    pages: torch.Tensor


class Traffic:
    def __init__(self, shared: Shared, gpu: Gpu | None) -> None:
        self.shared = shared
        self.gpu = gpu
        self.reader: DiskReader | None = None
        self.writer: WriteBehind | None = None
        self.prefetches: list[Loading] = []
        self.pumped_at = time.monotonic()
        self._directory = shared.directory
        self._endings: dict[Job, tuple[Callable[[bool], None], int]] = {}
        if shared.arena.tensor.nbytes >= streaming.LEAST_BYTES:
            # Now, so that no request waits for numba.
            streaming.prepare()
            key_chain.prepare()

    def memory(self, tier: Tier) -> torch.Tensor:
        return self.gpu.pages if self.gpu and tier is self._directory.tiers.gpu else self.shared.arena.tensor

    def on_device(self, tensor: torch.Tensor) -> bool:
        return self.gpu is not None and self.gpu.mover.device.holds(tensor)

    def capturing(self) -> bool:
        """Whether this thread is capturing a CUDA graph, and so can neither start a copy nor see one end."""
        return self.gpu is not None and self.gpu.mover.device.capturing()

    @property
    def staging_full(self) -> bool:
        """Whether the device buffers of the copies in flight have reached their bound."""
        return sum(staged for _, staged in self._endings.values()) >= _STAGING_BYTES

    def watch(self, job: Job, ending: Callable[[bool], None], staged_bytes: int = 0) -> None:
        """`ending` is told, by a later `pump`, whether the job went well."""
        self._endings[job] = ending, staged_bytes

    def jobs(self) -> list[Job]:
        return list(self._endings)

    def abandon(self, ending: Callable[[bool], None]) -> None:
        """Fails a copy that was cut short, but only once what it had queued on the device can run no more."""
        if any(watched is ending for watched, _ in self._endings.values()):
            return
        if self.gpu:
            self.watch(self.gpu.mover.fence(), lambda ok: ending(False))
        else:
            ending(False)

    def end_moves(self, moves: list[Move], ok: bool) -> None:
        placement = self._directory.placement
        for move in moves:
            (placement.finish if ok else placement.fail)(move)

    def pump(self) -> None:
        """Notes what has ended and starts what can start. It calls CUDA, so it is only for a caller's thread."""
        self._directory.pins.expire()
        if self.writer and self.reader:
            self.writer.check_stall()
            self.reader.check_stall()
        if self.gpu and not self.capturing():
            self.pumped_at = time.monotonic()
            self._poll(self.gpu.mover)
            self.step_prefetches(on_device=True)
            self.start_copies(self._directory.spilling.begin_spills())
        elif not self.gpu:
            self.step_prefetches(on_device=False)
        if self.writer:
            self.writer.wake_if_needed()

    def pump_spills(self) -> bool:
        """The part of `pump` that leaves the compute stream alone. Says whether there is more of it to come."""
        assert self.gpu is not None
        self._poll(self.gpu.mover, apart=True)
        self.start_copies(self._directory.spilling.begin_spills())
        if self.writer:
            self.writer.wake_if_needed()
        return self.gpu.mover.busy or bool(self._directory.backlog.to_host.first())

    def _poll(self, mover: Mover, apart: bool = False) -> None:
        ended = mover.poll(apart) if mover.busy else []
        for job in ended:
            self.shared.counters.device_errors += job.failed
            self._endings.pop(job)[0](not job.failed and not mover.broken)
        if mover.broken and (gpu := self._directory.tiers.gpu) and gpu.open:
            gpu.open = False
            self.shared.counters.damaged_blocks += self._directory.spilling.lose_all(gpu)
        if ended:
            self.shared.lock.notify_all()

    def start_copies(self, moves: list[Move]) -> None:
        """The moves all go one way between GPU pages and host pages."""
        if not moves:
            return
        assert self.gpu is not None
        spans, runs = self._directory.placement.spans, list[Run]()
        down = moves[0].source is self._directory.tiers.gpu
        for block, source, target in moves:
            assert source is not None
            assert target is not None
            ends = spans(source, block), spans(target, block)
            runs += pair(*ends) if down else pair(*ends[::-1])
        job = (self.gpu.mover.spill if down else self.gpu.mover.to_device)(self.gpu.pages, runs)
        self.watch(job, lambda ok: self.end_moves(moves, ok))

    def advance(self, loading: Loading, window_bytes: int, on_device: bool = True) -> None:
        for move in loading.begin_reads(window_bytes):
            assert self.reader is not None
            self.reader.start(move)
        if on_device or not self.gpu:
            self.start_copies(loading.begin_lifts(window_bytes))

    def prefetch(self, prefix: Prefix, tokens: int | None = None, have: int = 0, wait: bool = False) -> None:
        """Begins to raise a hit of `tokens`, by default the longest, unless too many are on their way already."""
        if len(self.prefetches) < _MAX_PREFETCHES:
            tokens = self._directory.lookup(prefix).tokens if tokens is None else tokens
            self.prefetches.append(loading := self._directory.begin_load(prefix, tokens, deliver=False, have=have))
            if wait:
                self.wait_until(lambda: loading not in self.prefetches, Deadline(self.shared.timeout))

    def step_prefetches(self, on_device: bool) -> None:
        for loading in list(self.prefetches):
            self.advance(loading, _EVERYTHING, on_device)
            while batch := loading.take(_EVERYTHING):
                loading.give_back(batch)
                self.advance(loading, _EVERYTHING, on_device)
            if loading.done or (self.reader and self.reader.is_overdue(loading.awaited)):
                self.prefetches.remove(loading)
                loading.close()
                self.shared.lock.notify_all()

    def wait(self, deadline: Deadline, at_most: float = _LONGEST_NAP) -> bool:
        """Lets go of the lock until something may have changed. False if the time is up."""
        if self.gpu and not self.capturing():
            self.start_copies(self._directory.spilling.begin_spills())
        if self.writer:
            self.writer.wake_if_needed()
        if not deadline.left:
            return False
        self.shared.lock.wait(min(deadline.left, POLL_SECONDS if self.gpu and self.gpu.mover.busy else at_most))
        self.pump()
        return True

    def wait_until(self, done: Callable[[], object], deadline: Deadline) -> bool:
        self.pump()
        while not done():
            if not self.wait(deadline):
                self.shared.counters.timeouts += 1
                return False
        return True
