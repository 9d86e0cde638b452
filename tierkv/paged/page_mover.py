"""A step's copies between an engine's pages on a device and the host arena.

A save is gathered on the model's own stream, so no later step can overtake it. It goes to a fixed buffer on the device,
which a copy engine then empties beside the model's work. A load needs no buffer: a kernel on a stream of its own reads
the page-locked arena and writes the pages.
"""

import logging
from collections.abc import Iterator, Sequence

import torch

from tierkv.errors import DeviceError
from tierkv.gpu import device as cuda
from tierkv.gpu.device import Device
from tierkv.gpu.mover import Job, Mover, Run
from tierkv.host.arena import HostArena
from tierkv.paged.pages import WIDEST_WORD, PageTables, Piece
from tierkv.sizes import KIB, MIB, format_size

_log = logging.getLogger("tierkv")
BUFFER_BYTES = 256 * MIB
# Grids, as thread blocks for each piece and pieces at once. The model waits for a gather, so that takes the whole
# device. A copy over the bus cannot use more than a few processors, and takes them from the model.
_WHOLE_DEVICE, _FEW_PROCESSORS = (64, 64), (8, 4)


class PageMover(Mover):
    def __init__(
        self, device: Device, host: torch.Tensor, tables: PageTables, buffer_bytes: int, used_bytes: int | None = None
    ) -> None:
        super().__init__(device, host, used_bytes)
        self._tables, self._buffer = tables, None
        nbytes = min(BUFFER_BYTES, buffer_bytes + -buffer_bytes % WIDEST_WORD)
        try:
            self._buffer = device.empty(nbytes)
        except torch.OutOfMemoryError:
            _log.warning("The device has no room for a buffer of %s, so saves hold up the model.", format_size(nbytes))

    def start(self, is_load: bool, pieces: Sequence[Piece]) -> list[Job]:
        """The pieces' addresses are in the arena. A page is free to be written once its save has been started."""
        direct, staged = list[Piece](), list[Piece]()
        reach = self._host.data_ptr() + (self.locked_bytes if self.device.reaches_host else 0)
        for piece in pieces:
            reachable = piece.address + piece.nbytes <= reach
            (direct if reachable and (is_load or self._buffer is None) else staged).append(piece)
        if staged and self._buffer is None:
            raise DeviceError("There is neither a buffer on the device nor page-locked host memory to copy through.")
        with self.device.current():
            jobs = [self._direct(is_load, direct)] if direct else []
            return jobs + [self._staged(is_load, *wave) for wave in self._waves(staged)]

    def _direct(self, is_load: bool, pieces: list[Piece]) -> Job:
        job = Job(self._up if is_load else self.device.compute_stream())
        with self._failing(job):
            job.keep = table = self.device.upload(self._tables.table(is_load, pieces))
            if is_load:  # For the table, and for whatever is still queued for the pages' last owner.
                self._wait_for_compute(job.stream)
            self.device.copy_pages(table, _FEW_PROCESSORS, job.stream)
        return self._mark_end(job)

    def _waves(self, pieces: list[Piece]) -> Iterator[tuple[list[Piece], list[Run]]]:
        """As much as fills the buffer each time: the pieces with their addresses in it, and their runs to the arena."""
        if self._buffer is None:
            return
        buffer, room, host = self._buffer.data_ptr(), self._buffer.numel(), self._host.data_ptr()
        wave, runs, used = list[Piece](), list[Run](), 0
        for section, pages, offset, nbytes, address in pieces:
            while nbytes:
                size = min(nbytes, room - used)
                wave.append(Piece(section, pages, offset, size, buffer + used))
                runs.append(Run(used, address - host, size))
                offset, nbytes, address, used = offset + size, nbytes - size, address + size, used + size
                if used == room:
                    yield wave, runs
                    wave, runs, used = [], [], 0
        if wave:
            yield wave, runs

    def _staged(self, is_load: bool, pieces: list[Piece], runs: list[Run]) -> Job:
        """Every job that uses the buffer ends on one stream, whichever way it goes, so they take turns."""
        assert self._buffer is not None
        job, compute = Job(self._down), self.device.compute_stream()
        with self._failing(job):
            job.keep = table = self.device.upload(self._tables.table(is_load, pieces))
            if not is_load:
                self._wait_for_buffer(compute)
                self.device.copy_pages(table, _WHOLE_DEVICE, compute)
            self._wait_for_compute(job.stream)
            self._queue(job.stream, self._buffer, runs, cuda.HOST_TO_DEVICE if is_load else cuda.DEVICE_TO_HOST)
            if is_load:
                self.device.copy_pages(table, _WHOLE_DEVICE, job.stream)
        return self._mark_end(job)

    def _wait_for_buffer(self, stream: int) -> None:
        if any(job.stream == self._down for job in self._jobs):
            self._wait(stream, self._down)


def check_device(device: Device, timeout: float) -> None:
    """Loads a pattern into scattered pages and saves it back in another order. It compiles the kernel too."""
    pages, page_bytes = 8, 4 * KIB
    nbytes = pages * page_bytes
    host = HostArena(2 * nbytes).tensor
    sent = (torch.arange(nbytes, device="cpu") % 251).to(torch.uint8)
    host[:nbytes] = sent

    def pieces(order: range, start: int) -> list[Piece]:
        return [Piece(0, (page,), 0, page_bytes, start + n * page_bytes) for n, page in enumerate(order)]

    try:
        tables = PageTables([[device.empty(nbytes).view(pages, 8, 4, -1).transpose(1, 2)]])
        mover = PageMover(device, host, tables, nbytes // 2)
        try:
            jobs = mover.start(True, pieces(range(pages), host.data_ptr()))
            mover.drain(timeout)
            jobs += mover.start(False, pieces(range(pages)[::-1], host.data_ptr() + nbytes))
            ended = mover.drain(timeout) and not any(job.failed for job in jobs)
        finally:
            mover.close(timeout)
    except torch.OutOfMemoryError:
        raise DeviceError("The CUDA device has no memory left for a check of its copies.") from None
    if not ended or not torch.equal(host[nbytes:].view(pages, -1).flip(0), sent.view(pages, -1)):
        raise DeviceError("Pages sent to the CUDA device and back did not return intact, so it is not used.")
