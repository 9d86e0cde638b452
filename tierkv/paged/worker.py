"""A worker's side: it moves its own rank's bytes between its pages and the shared host memory."""

import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch

from tierkv.errors import ConfigError
from tierkv.gpu.cuda import CudaDevice
from tierkv.gpu.device import Device
from tierkv.gpu.mover import Job, Mover, Run, merge, pair
from tierkv.host.arena import HostArena
from tierkv.keys import digest
from tierkv.paged.blocks import cut
from tierkv.paged.messages import Arena, Copy, Plan, Report, Shard, Task, this_machine
from tierkv.paged.pages import LayerPages
from tierkv.spans import Span

_log = logging.getLogger("tierkv")
_DEVICE_SECONDS = 60


class _Part(NamedTuple):
    """One group's share of a task on the device, and what to do once it has landed."""

    job: Job
    then: Callable[[], None] | None


class PagedWorker:
    """For the thread that runs the model. `layers` has, for each group, a tensor of pages for each layer here.

    Pages are gathered and scattered on the model's own stream. So a page may be reused as soon as its step is
    over, and nothing has to be held back from the engine's allocator.
    """

    def __init__(self, layers: Sequence[Sequence[torch.Tensor]], *, _device: Device | None = None) -> None:
        places = {layer.device for group in layers for layer in group} or {torch.device("cpu")}
        self._place = places.pop()
        if places or self._place.type not in ("cpu", "cuda"):
            raise ConfigError(f"A worker's pages must all be on one CPU or CUDA device, and some are on {self._place}.")
        self._groups = [LayerPages(group) for group in layers]
        signature = digest(*(group.signature for group in self._groups)).hex()
        self.shard = Shard(secrets.token_hex(8), this_machine(), signature, tuple(g.shape for g in self._groups))
        self._device = _device or (CudaDevice(str(self._place)) if self._place.type == "cuda" else None)
        if self._device:
            trial = Mover(self._device, HostArena(2**20).tensor)
            try:
                trial.check_round_trip(_DEVICE_SECONDS)
            finally:
                trial.close(_DEVICE_SECONDS)
        self._arena: HostArena | None = None
        self._mover: Mover | None = None
        self._tried = False
        self._running: dict[int, tuple[list[_Part], bool]] = {}

    def _attach(self, arena: Arena) -> None:
        self._tried, self._offsets = True, arena.offsets[self.shard.worker]
        try:
            mapped = HostArena(arena.nbytes, address=arena.address)
            self._mover = Mover(self._device, mapped.tensor) if self._device else None
            self._arena = mapped
        except Exception as error:
            _log.error("This worker cannot use the cache's host memory, so nothing will be cached: %s", error)

    @torch.inference_mode()
    def run(self, plan: Plan) -> Report:
        """Call it after each forward pass is queued, and on empty steps. It reports the tasks that have ended."""
        if not self._tried:
            self._attach(plan.arena)
        for task in plan.tasks:
            parts: list[_Part] = []
            self._running[task.number] = parts, self._attempt(partial(self._start, task, parts))
        if self._mover and self._mover.busy:
            self._mover.poll()
        ended = []
        for number, (parts, ok) in list(self._running.items()):
            if all(part.job.ended for part in parts):
                del self._running[number]
                ok = ok and not any(part.job.failed for part in parts)
                ended.append((number, ok and all(self._attempt(part.then) for part in parts if part.then)))
        return Report(ended)

    def _attempt(self, work: Callable[[], None]) -> bool:
        if self._arena is None:
            return False
        try:
            work()
        except Exception as error:  # Out of device memory, most likely.
            _log.warning("A copy failed, and its blocks count as misses: %r", error)
            return False
        return True

    def _start(self, task: Task, parts: list[_Part]) -> None:
        for number, group in enumerate(self._groups):
            copies = [c for c in task.copies if c.group == number and any(page is not None for page in c.pages)]
            if copies and group.shape.nbytes:
                size = len(copies[0].pages) * group.shape.nbytes
                runs = [
                    run
                    for i, copy in enumerate(copies)
                    for run in pair([Span(i * size, size)], cut(copy.spans, self._offsets[number], size))
                ]
                nbytes = size * len(copies)
                buffer = (
                    self._device.empty(nbytes) if self._device else torch.empty(nbytes, dtype=torch.uint8, device="cpu")
                )
                if part := (self._load if task.is_load else self._save)(group, copies, buffer, runs):
                    parts.append(part)

    def _save(self, group: LayerPages, copies: list[Copy], buffer: torch.Tensor, runs: list[Run]) -> _Part | None:
        gather = partial(group.gather, buffer, self._indices([copy.pages for copy in copies]))
        if self._mover:
            self._mover.device.compute(gather, blocking=False)
            return _Part(self._mover.to_host(buffer, runs), None)
        gather()
        for here, there in self._views(buffer, runs):
            there.copy_(here)
        return None

    def _load(self, group: LayerPages, copies: list[Copy], buffer: torch.Tensor, runs: list[Run]) -> _Part | None:
        pages = [page for copy in copies for page in copy.pages]
        chosen = self._indices([i for i, page in enumerate(pages) if page is not None]) if None in pages else None
        table = self._indices([page or 0 for page in pages]).view(len(copies), -1)
        scatter = partial(group.scatter, buffer, table, chosen)
        if self._mover:
            # Scattered only once the copy is known to have worked.
            return _Part(self._mover.to_device(buffer, runs), partial(self._mover.device.compute, scatter, False))
        for here, there in self._views(buffer, runs):
            here.copy_(there)
        scatter()
        return None

    def _views(self, buffer: torch.Tensor, runs: list[Run]) -> list[tuple[torch.Tensor, torch.Tensor]]:
        assert self._arena is not None
        host = self._arena.tensor
        return [(buffer[r.device : r.device + r.nbytes], host[r.host : r.host + r.nbytes]) for r in merge(runs)]

    def _indices(self, values: Sequence[object]) -> torch.Tensor:
        # From page-locked memory, or the copy would make the host wait for the forward pass.
        indices = torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=self._place.type == "cuda")
        return indices.to(self._place, non_blocking=True)

    def close(self) -> None:
        if self._mover is None or self._mover.close(_DEVICE_SECONDS):
            self._mover = self._arena = None
