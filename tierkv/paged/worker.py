"""A worker's side: it moves its own rank's bytes between its pages and the shared host memory."""

import logging
import secrets
from collections.abc import Iterator, Sequence

import torch

from tierkv.errors import ConfigError, InputError
from tierkv.gpu.cuda import CudaDevice
from tierkv.gpu.device import Device
from tierkv.gpu.mover import Job
from tierkv.keys import digest
from tierkv.native import page_copy
from tierkv.paged.attachment import DEVICE_SECONDS, Attachment
from tierkv.paged.messages import Arena, Layer, Plan, Report, Section, Shard, Task, this_machine
from tierkv.paged.page_mover import check_device
from tierkv.paged.pages import PageTables, Piece, describe
from tierkv.spans import cut

_log = logging.getLogger("tierkv")
# That a step waits for the host memory: at the start, and after the daemon has been replaced.
_FIRST_SECONDS, _LATER_SECONDS = 240, 1


class PagedWorker:
    """For the thread that runs the model. `layers` has, for each group, a tensor of pages for each layer here.

    Pages are gathered on the model's own stream. So a page may be reused as soon as its step is over, and nothing has
    to be held back from the engine's allocator.
    """

    def __init__(
        self,
        layers: Sequence[Sequence[torch.Tensor]],
        *,
        _device: Device | None = None,
        _copies: Sequence[Sequence[int]] = (),
    ) -> None:
        """`_copies` has, for each of those layers, the number of consecutive ranks whose pages are equal."""
        signatures, shapes = zip(*map(describe, layers), strict=True) if layers else ((), ())
        places = {layer.device for group in layers for layer in group} or {torch.device("cpu")}
        place = places.pop()
        if places or place.type not in ("cpu", "cuda"):
            raise ConfigError(f"A worker's pages must all be on one CPU or CUDA device, and some are on {place}.")
        self._layers = [list(group) for group in layers]
        listed = tuple(
            tuple(Layer(layer[0].nbytes, _copies[g][n] if _copies else 1) for n, layer in enumerate(group))
            for g, group in enumerate(layers)
        )
        self.shard = Shard(secrets.token_hex(8), this_machine(), digest(*signatures).hex(), shapes, listed)
        self._device = _device or (CudaDevice(str(place)) if place.type == "cuda" else None)
        if self._device:
            check_device(self._device, DEVICE_SECONDS)
        else:
            page_copy.copy_pages(PageTables([]).table(False, []))  # Now, so that no step waits for numba.
        self._attachment: Attachment | None = None
        self._running: list[tuple[list[int], list[Job]]] = []  # Tasks, and the jobs that they share.
        self._ended: list[tuple[int, bool]] = []

    def _attach(self, arena: Arena) -> Attachment:
        old = self._attachment
        if old and (not arena.address or old.serves(arena)):
            return old
        if old:
            old.close(_LATER_SECONDS)
        else:
            sections = arena.sections[self.shard.worker]
            self._tables = PageTables([self._layers_of(section) for section in sections])
            self._sections: list[list[tuple[int, Section]]] = [[] for _ in self._layers]
            for number, section in enumerate(sections):
                self._sections[section.group].append((number, section))
        self._attachment = Attachment(arena, self._device, self._tables, _LATER_SECONDS if old else _FIRST_SECONDS)
        return self._attachment

    def _layers_of(self, section: Section) -> list[torch.Tensor]:
        layers = self._layers[section.group]
        return [layers[number] for number in section.layers or range(len(layers)) if layers[number].numel()]

    def run(self, plan: Plan) -> Report:
        """Call it after each forward pass is queued, and on empty steps. It reports the tasks that have ended."""
        self._start(plan, is_load=False)
        self._start(plan, is_load=True)
        return self._poll()

    def _start(self, plan: Plan, is_load: bool) -> None:
        """Starts the plan's loads or its saves, all as one copy. The loads may start before the forward pass."""
        plan = plan._for(self.shard.worker)
        attachment = self._attach(plan.arena)
        if not (tasks := [task for task in plan.tasks if task.is_load == is_load]):
            return
        numbers = [task.number for task in tasks]
        try:
            with attachment.turn:
                if attachment.host is not None:
                    pieces = [piece for task in tasks for piece in self._pieces(task, attachment.host)]
                    self._running.append((numbers, self._copy(is_load, pieces)))
                    return
        except Exception as error:
            _log.warning("A copy failed, and its blocks count as misses: %r", error)
        self._give_up(numbers)

    def _give_up(self, tasks: list[int]) -> None:
        self._ended += [(number, False) for number in tasks]

    def _pieces(self, task: Task, memory: torch.Tensor) -> Iterator[Piece]:
        host, end, tables = memory.data_ptr(), memory.numel(), self._tables
        for group, given, spans in task.copies:
            if any(span.offset < 0 or span.end > end for span in spans):
                raise InputError(f"{spans} are not in the host memory.")
            pages = tuple(-1 if page is None else page for page in given)
            for number, section in self._sections[group]:
                if task.is_load or section.stores:
                    # The copy checks nothing, and a wrong address would end the engine.
                    count, nbytes = tables.page_counts[number], len(pages) * tables.page_bytes[number]
                    if not all(page is None or 0 <= page < count for page in given):
                        raise InputError(f"Pages {given} of group {group} are not among its {count}.")
                    offset = 0
                    for span in cut(spans, section.offset, nbytes):
                        yield Piece(number, pages, offset, span.nbytes, host + span.offset)
                        offset += span.nbytes

    def _copy(self, is_load: bool, pieces: list[Piece]) -> list[Job]:
        if self._attachment and self._attachment.mover:
            return self._attachment.mover.start(is_load, pieces)
        page_copy.copy_pages(self._tables.table(is_load, pieces))
        return []

    def _poll(self) -> Report:
        if self._attachment and self._running:
            self._attachment.poll()
        ended, self._ended, running, self._running = self._ended, [], self._running, []
        for numbers, jobs in running:
            if all(job.ended for job in jobs):
                ok = not any(job.failed for job in jobs)
                ended += [(number, ok) for number in numbers]
            else:
                self._running.append((numbers, jobs))
        return Report(ended)

    def close(self) -> None:
        if self._attachment:
            self._attachment.close()
