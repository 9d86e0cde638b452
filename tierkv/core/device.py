"""A store's work on the device: its pages there, the copies in flight, and a thread that carries them on when idle.

But for opening and closing, every method is called with the lock held.
"""

import logging
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from tierkv.directory.tier import Move
from tierkv.errors import DeviceError
from tierkv.gpu.device import Device
from tierkv.gpu.mover import Job, Mover, Run, pair
from tierkv.sizes import MIB, format_size

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
QUIET_SECONDS = 0.25  # While calls come closer together than this, they do the work and the thread calls no CUDA.
_BUSY_SECONDS = 0.005
_CHECK_SECONDS = 60
_STAGING_BYTES = 256 * MIB

Ending = Callable[[bool], None]


class DeviceJobs:
    def __init__(self, core: "Core", device: Device) -> None:
        self._core, self.mover = core, Mover(device, core.arena.tensor)
        self._endings: dict[Job, tuple[Ending, int]] = {}
        self._polled_at = time.monotonic()

    def take_pages(self, nbytes: int) -> None:
        try:
            # The check waits for this stream, so no write by the pages' last owner can land on a put from another.
            self.pages = self.mover.device.empty(nbytes)
            self.mover.check_round_trip(_CHECK_SECONDS)
        except torch.OutOfMemoryError:
            raise DeviceError(f"The device has no room for gpu={format_size(nbytes)}. Lower it.") from None
        except RuntimeError as error:
            raise DeviceError(f"The CUDA device failed its check: {error}") from error

    @property
    def staging_full(self) -> bool:
        """Whether the device buffers of the copies in flight have reached their bound."""
        return sum(staged for _, staged in self._endings.values()) >= _STAGING_BYTES

    def watch(self, job: Job, ending: Ending, staged_bytes: int = 0) -> None:
        """`ending` is told, by a later `poll`, whether the job went well."""
        self._endings[job] = ending, staged_bytes

    def jobs(self) -> list[Job]:
        return list(self._endings)

    def abandon(self, ending: Ending) -> None:
        """Fails a copy that was cut short, but only once what it had queued on the device can run no more."""
        if not any(watched is ending for watched, _ in self._endings.values()):
            self.watch(self.mover.fence(), lambda ok: ending(False))

    def poll(self, apart: bool = False) -> None:
        """`apart` leaves the compute stream alone."""
        core, mover = self._core, self.mover
        self._polled_at = self._polled_at if apart else time.monotonic()
        ended = mover.poll(apart) if mover.busy else []
        for job in ended:
            core.counters.device_errors += job.failed
            self._endings.pop(job)[0](not job.failed and not mover.broken)
        if mover.broken and (gpu := core.directory.tiers.gpu) and gpu.open:
            gpu.open = False
            core.counters.damaged_blocks += core.directory.spilling.lose_all(gpu)
        if ended:
            core.lock.notify_all()

    def start_spills(self) -> None:
        self.start_copies(self._core.directory.spilling.begin_spills())

    def start_copies(self, moves: list[Move]) -> None:
        """The moves all go one way between GPU pages and host pages."""
        if not moves:
            return
        placement, runs = self._core.directory.placement, list[Run]()
        down = moves[0].source is placement.tiers.gpu
        for block, source, target in moves:
            assert source is not None
            assert target is not None
            ends = placement.spans(source, block), placement.spans(target, block)
            runs += pair(*ends) if down else pair(*ends[::-1])
        job = (self.mover.spill if down else self.mover.to_device)(self.pages, runs)
        self.watch(job, lambda ok: placement.end_all(moves, ok))

    def run_idle(self, stopping: threading.Event) -> None:
        """A thread's loop, so that an idle process's last blocks reach the disk."""
        pause = QUIET_SECONDS
        try:
            self.mover.device.ignore_captures()
            while not stopping.wait(pause):
                with self._core.lock:
                    quiet = time.monotonic() - self._polled_at >= QUIET_SECONDS
                    pause = _BUSY_SECONDS if quiet and self.carry_on() else QUIET_SECONDS
        except BaseException as error:
            _log.warning("Blocks on the device will now go down only during calls to the store: %s", error)

    def carry_on(self) -> bool:
        """Says whether there is more to come."""
        self.poll(apart=True)
        self.start_spills()
        self._core.wake_writer()
        return self.mover.busy or bool(self._core.directory.backlog.to_host.first())

    def close(self, timeout: float) -> None:
        if not self.mover.close(timeout):
            _log.warning("The device did not finish its copies, so their memory is kept until the process ends.")
            # A parked thread's reference outlives everything else: freed memory must never take a late DMA.
            threading.Thread(target=lambda kept: threading.Event().wait(), args=(self.mover,), daemon=True).start()
