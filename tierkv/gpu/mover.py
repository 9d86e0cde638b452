"""DMA between the device and the host arena, on a stream per direction.

An event query from another thread can break the capture of a CUDA graph. So calls come from a thread of the engine's,
but for `spill` and `poll(apart=True)`. Those never touch the compute stream, and may come from a thread that has
called `Device.ignore_captures`. The caller serialises the calls.
"""

import bisect
import contextlib
import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tierkv.errors import DeviceError
from tierkv.gpu import device as cuda
from tierkv.gpu.device import Device
from tierkv.sizes import GIB, format_size
from tierkv.spans import Spans

_log = logging.getLogger("tierkv")
POLL_SECONDS = 0.0001
LOCK_BYTES = 4 * GIB  # One call for hundreds of GiB fails on some drivers, and cannot be cut short.
_LOCK_SECONDS = 120  # An engine's first step pays for it, and vLLM ends an engine whose step takes 300 s.


class Run(NamedTuple):
    """Bytes to copy, by their offsets in a device tensor and in the host arena."""

    device: int
    host: int
    nbytes: int


def pair(device: Spans, host: Spans) -> Iterator[Run]:
    """The runs that copy one block between its spans on each side."""
    spans, (at, left) = iter(host), (0, 0)
    for offset, nbytes in device:
        while nbytes:
            if not left:
                at, left = next(spans)
            size = min(nbytes, left)
            yield Run(offset, at, size)
            offset, nbytes, at, left = offset + size, nbytes - size, at + size, left - size


def merge(runs: Iterable[Run]) -> list[Run]:
    merged: list[Run] = []
    for run in sorted(runs):
        if merged and (last := merged[-1]).device + last.nbytes == run.device and last.host + last.nbytes == run.host:
            merged[-1] = Run(last.device, last.host, last.nbytes + run.nbytes)
        else:
            merged.append(run)
    return merged


@dataclass(eq=False)
class Job:
    """Work on one stream. It has `ended` only when none of it can still run, even if it has `failed`."""

    stream: int
    keep: object = None  # Tensors that torch must not hand out again before the end.
    event: int | None = None
    failed: bool = False
    ended: bool = False


class Mover:
    def __init__(self, device: Device, host: torch.Tensor, used_bytes: int | None = None) -> None:
        self.device = device
        self.broken = False  # An error was reported for queued work. CUDA does not recover from those.
        self._cuda = device.runtime
        self._host = host
        self._jobs: list[Job] = []
        self._events: list[int] = []
        self._streams: list[int] = []
        self.locked_bytes = 0  # From the start of the arena. Copies of the rest are slower, and the caller waits.
        self._locked: list[int] = []  # Where each page-locked chunk starts.
        try:
            with device.current():
                for _ in range(2):
                    self._streams.append(self._cuda.streamCreateWithFlags(cuda.STREAM_NON_BLOCKING))
            self.lock_pages(used_bytes or host.numel())
        except RuntimeError as error:
            self.close(0)
            raise DeviceError(f"Cannot make a CUDA stream: {error}") from error
        self._down, self._up = self._streams

    def lock_pages(self, nbytes: int) -> None:
        """Page-locks the arena up to here. Another thread may do so when it has grown, while copies go on."""
        deadline = time.monotonic() + _LOCK_SECONDS
        try:
            while (left := nbytes - self.locked_bytes) > 0:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it has taken {_LOCK_SECONDS} s")
                address, size = self._host.data_ptr() + self.locked_bytes, min(left, LOCK_BYTES)
                with self.device.current():
                    self._cuda.hostRegister(address, size, cuda.HOST_REGISTER_PORTABLE)
                self._locked.append(self.locked_bytes)
                self.locked_bytes += size
        except (RuntimeError, TimeoutError) as error:
            rest = format_size(nbytes - self.locked_bytes)
            _log.warning("%s of host memory is not page-locked, so copies of it are slower: %s", rest, error)

    def to_host(self, memory: torch.Tensor, runs: Iterable[Run]) -> Job:
        return self._copy(Job(self._down, memory), memory, runs, cuda.DEVICE_TO_HOST)

    def to_device(self, memory: torch.Tensor, runs: Iterable[Run]) -> Job:
        return self._copy(Job(self._up, memory), memory, runs, cuda.HOST_TO_DEVICE)

    def spill(self, memory: torch.Tensor, runs: Iterable[Run]) -> Job:
        """As `to_host`, for bytes whose writing has been seen to end. So it need not queue behind the model's work."""
        return self._copy(Job(self._down, memory), memory, runs, cuda.DEVICE_TO_HOST, after_compute=False)

    def fence(self, keep: object = None) -> Job:
        """A job that ends when all that is now queued on the compute stream has run."""
        with self.device.current():
            return self._mark_end(Job(self.device.compute_stream(), keep))

    def _copy(self, job: Job, memory: torch.Tensor, runs: Iterable[Run], kind: int, after_compute: bool = True) -> Job:
        with self.device.current():
            with self._failing(job):
                # Loads wait too: a write that is still queued for this memory would land on top of them.
                if after_compute:
                    self._wait_for_compute(job.stream)
                self._queue(job.stream, memory, runs, kind)
            return self._mark_end(job)

    def _queue(self, stream: int, memory: torch.Tensor, runs: Iterable[Run], kind: int) -> None:
        """CUDA refuses a copy that crosses the edge of a page-locked chunk."""
        on_device, on_host = memory.data_ptr(), self._host.data_ptr()
        edges = [*self._locked, self.locked_bytes, 2**63]
        for device, host, nbytes in merge(runs):
            while size := min(nbytes, edges[bisect.bisect(edges, host)] - host):
                ends = on_device + device, on_host + host
                target, source = ends if kind == cuda.HOST_TO_DEVICE else ends[::-1]
                self._cuda.memcpyAsync(target, source, size, kind, stream)
                device, host, nbytes = device + size, host + size, nbytes - size

    def _wait_for_compute(self, stream: int) -> None:
        self._wait(stream, self.device.compute_stream())

    def _wait(self, stream: int, other: int) -> None:
        event = self._record(other)
        # The wait is for the record as it stands now, so the event is free to be recorded again.
        self._events.append(event)
        self._cuda.streamWaitEvent(stream, event)

    def _record(self, stream: int) -> int:
        if not self._events:
            self._events.append(self._cuda.eventCreateWithFlags(cuda.EVENT_DISABLE_TIMING))
        self._cuda.eventRecord(self._events[-1], stream)
        return self._events.pop()

    def _mark_end(self, job: Job) -> Job:
        with self._failing(job):
            job.event = self._record(job.stream)
        self._jobs.append(job)
        return job

    @contextlib.contextmanager
    def _failing(self, job: Job) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _log.warning("A CUDA call failed, and its blocks count as misses: %s", error)
            job.failed = True

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def poll(self, apart: bool = False) -> list[Job]:
        """The jobs that have ended since the last call. `apart` leaves those that only the compute stream knows of."""
        ended, running = [], set()
        with self.device.current():
            for job in self._jobs:
                if apart and job.event is None and job.stream not in self._streams:
                    running.add(job.stream)
                if job.stream in running:
                    continue
                status = self._cuda.streamQuery(job.stream) if job.event is None else self._cuda.eventQuery(job.event)
                if status == cuda.NOT_READY:
                    running.add(job.stream)
                    continue
                if status != cuda.SUCCESS:
                    _log.warning("The CUDA device reports error %d. The GPU tier is given up.", status)
                    job.failed = self.broken = True
                if job.event is not None:
                    self._events.append(job.event)
                job.ended, job.keep = True, None
                ended.append(job)
        self._jobs = [job for job in self._jobs if not job.ended]
        return ended

    def drain(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while self._jobs and (self.poll() or time.monotonic() < deadline):
            time.sleep(POLL_SECONDS)
        return not self._jobs

    def check_round_trip(self, timeout: float) -> None:
        """Sends a pattern up, changes it on the compute stream, and brings it down. Uses the start of the arena."""
        host = self._host[: 2**20]
        sent = (torch.arange(host.numel(), device="cpu") % 251).to(torch.uint8)
        host.copy_(sent)
        memory, runs = self.device.empty(host.numel()), [Run(0, 0, host.numel())]
        jobs = [self.to_device(memory, runs)]
        if self.drain(timeout):
            host.zero_()
            self.device.compute(memory.bitwise_not_, blocking=False)
            jobs.append(self.to_host(memory, runs))
        if not self.drain(timeout) or any(job.failed for job in jobs) or not torch.equal(host, ~sent):
            raise DeviceError("Bytes sent to the CUDA device and back did not return intact, so it is not used.")

    def close(self, timeout: float) -> bool:
        """Drains, then unregisters. If it returns False copies may still run, and the memory must stay mapped."""
        if not self.drain(timeout):
            return False
        with self.device.current(), contextlib.suppress(RuntimeError):
            self.locked_bytes = 0
            while self._locked:
                self._cuda.hostUnregister(self._host.data_ptr() + self._locked.pop())
            while self._events:
                self._cuda.eventDestroy(self._events.pop())
            while self._streams:
                self._cuda.streamDestroy(self._streams.pop())
        return True
