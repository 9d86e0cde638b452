"""Copies between the caller's tensors and leased pages. Called without the lock."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

import torch

from tierkv.clock import Deadline
from tierkv.core.device import DeviceJobs, Ending
from tierkv.core.parts import Part, read_blocks, write_blocks
from tierkv.directory.matching import Placed
from tierkv.directory.tier import GPU
from tierkv.gpu.mover import Run, pair
from tierkv.host.streaming import stream
from tierkv.sizes import MIB
from tierkv.spans import Span, Spans

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
BATCH_BYTES = 64 * MIB
# Has another process copy a batch, and says whether it did. It raises only if that process may still be copying, and
# the batch's room is then never given to another.
Relay = Callable[[list[Placed]], bool]


class Stretch(NamedTuple):
    """Blocks of one group that follow each other and lie in one tier. `part` is the caller's side of them."""

    items: list[Placed]
    part: Part | None

    def view(self) -> torch.Tensor | None:
        return self.part.blocks(self.items[0].piece.number, len(self.items)) if self.part else None

    @property
    def on_gpu(self) -> bool:
        return self.items[0].tier.bit == GPU

    @property
    def placed(self) -> list[Spans]:
        return [item.spans for item in self.items]


def _stretches(items: Sequence[Placed], parts: Sequence[Part | None]) -> Iterator[Stretch]:
    for chain, part in enumerate(parts):
        ordered = sorted(item for item in items if item.piece.chain == chain)
        joins, first = not part or not isinstance(part.data, Mapping), 0
        for end, (item, after) in enumerate(zip_longest(ordered, ordered[1:]), 1):
            if not (joins and after and after.tier is item.tier and after.piece.number == item.piece.number + 1):
                run, first = ordered[first:end], end
                yield Stretch(run, part)


def copy_batch(
    core: "Core",
    batch: list[Placed],
    parts: Sequence[Part | None],
    copy: Callable[[Stretch, Ending], object],
    end: Callable[[list[Placed], bool], None],
) -> list[Placed]:
    """Copies each stretch, and returns the blocks that failed. Whatever happens, `end` hears of each block once."""
    unreported, failed = {item.piece.block: item for item in batch}, list[Placed]()

    def reporter(stretch: Stretch) -> Ending:
        def report(ok: bool) -> None:
            items, claimed[:] = claimed[:], []
            end(items, ok)

        claimed = [unreported.pop(item.piece.block) for item in stretch.items]
        return report

    try:
        for stretch in _stretches(batch, parts):
            report = reporter(stretch)
            try:
                if copy(stretch, report) is False:
                    failed += stretch.items
            except BaseException as error:
                with core.lock:
                    core.gpu.abandon(report) if core.gpu else report(False)
                if not isinstance(error, torch.OutOfMemoryError | torch.AcceleratorError):
                    raise
                core.count(device_errors=1)
                _log.warning("A copy on the device failed, and its blocks count as misses: %s", error)
                failed += stretch.items
    finally:
        if unreported:
            end(list(unreported.values()), False)
    return failed


def on_device(core: "Core", tensor: torch.Tensor) -> bool:
    return core.gpu is not None and core.gpu.mover.device.holds(tensor)


def _streamed(
    core: "Core", stretch: Stretch, into_arena: bool, alone: bool, meanwhile: Callable[[], object] | None = None
) -> bool:
    if core.gpu and stretch.part and on_device(core, stretch.part.cut(stretch.items[0].piece.number).tensor):
        return False
    return _stream(core.arena.tensor, stretch, into_arena, alone, meanwhile)


def _stream(
    arena: torch.Tensor, stretch: Stretch, into_arena: bool, alone: bool, meanwhile: Callable[[], object] | None = None
) -> bool:
    """Does the whole of a large copy within host memory, or else nothing."""
    items, part = stretch
    offsets = [span.offset for item in items for span in item.spans]
    if not part or stretch.on_gpu or len(offsets) != len(items):
        return False
    cut = part.cut(items[0].piece.number)
    if cut.tensor.ndim < 2:  # Raw bytes for a socket are better left in the cache.
        return False
    return stream(arena, offsets, cut, into_arena, meanwhile, alone)


def copy_lent(arena: torch.Tensor, batch: list[Placed], parts: Sequence[Part | None], into_arena: bool) -> None:
    """For a process that has mapped another's arena. The copy has ended when it returns."""
    for stretch in _stretches(batch, parts):
        if _stream(arena, stretch, into_arena, alone=False):
            continue
        if (blocks := stretch.view()) is not None:
            (write_blocks if into_arena else read_blocks)(arena, stretch.placed, blocks)
        elif into_arena:
            arena[[item.spans[0].offset for item in stretch.items]] = 0


def _staging(gpu: DeviceJobs, stretch: Stretch, nbytes: int) -> tuple[torch.Tensor, list[Spans], list[Run]]:
    """A device buffer for a stretch, each block's place in it, and the runs between it and the host pages."""
    size = nbytes // len(stretch.items)
    placed = [[Span(i * size, size)] for i in range(len(stretch.items))]
    runs = [run for here, there in zip(placed, stretch.placed, strict=True) for run in pair(here, there)]
    return gpu.mover.device.empty(nbytes), placed, runs


def copy_in(core: "Core", stretch: Stretch, ending: Ending, meanwhile: Callable[[], object], alone: bool) -> None:
    """Calls `ending`, now or from a later pump, unless it raises.

    When it returns, the caller may overwrite its tensor: on the device, the reads are ahead in its stream.
    It may call `meanwhile`, while other threads copy. `alone` leaves the other cores to the disk.
    """
    if _streamed(core, stretch, into_arena=True, alone=alone, meanwhile=meanwhile):
        return ending(True)
    blocks, gpu = stretch.view(), core.gpu
    if gpu and stretch.on_gpu:
        pages, device = gpu.pages, gpu.mover.device
        source = (
            torch.zeros(len(stretch.items), 1, dtype=torch.uint8, device=pages.device) if blocks is None else blocks
        )
        blocking = blocks is not None and not device.holds(blocks)
        device.compute(lambda: write_blocks(pages, stretch.placed, source), blocking)
        with core.lock:
            return gpu.watch(gpu.mover.fence(keep=source), ending)
    if blocks is None:
        for item in stretch.items:
            core.arena.tensor[item.spans[0].offset] = 0  # The spine's byte goes to disk, and must not be old KV.
    elif gpu and on_device(core, blocks):
        buffer, placed, runs = _staging(gpu, stretch, blocks.nbytes)
        gpu.mover.device.compute(lambda: write_blocks(buffer, placed, blocks), blocking=False)
        with core.lock:
            return gpu.watch(gpu.mover.to_host(buffer, runs), ending, staged_bytes=blocks.nbytes)
    else:
        write_blocks(core.arena.tensor, stretch.placed, blocks)
    return ending(True)


def copy_out(core: "Core", stretch: Stretch, ending: Ending, alone: bool) -> bool:
    """Says whether the caller's tensor has the blocks, or will by the time its stream reads it.

    Calls `ending` once the pages are no longer being read, unless it raises.
    """
    gpu = core.gpu
    if _streamed(core, stretch, into_arena=False, alone=alone) or (blocks := stretch.view()) is None:
        ending(True)
    elif gpu and stretch.on_gpu:
        pages = gpu.pages
        gpu.mover.device.compute(lambda: read_blocks(pages, stretch.placed, blocks), not on_device(core, blocks))
        with core.lock:
            gpu.watch(gpu.mover.fence(), ending)
    elif gpu and on_device(core, blocks):
        buffer, placed, runs = _staging(gpu, stretch, blocks.nbytes)
        with core.lock:
            gpu.watch(job := gpu.mover.to_device(buffer, runs), ending, staged_bytes=blocks.nbytes)
        # Only the host can turn a failed copy into a miss, so the host waits, not the compute stream.
        if not core.wait_until(lambda: job.ended, Deadline(core.timeout)) or job.failed:
            return False
        gpu.mover.device.compute(lambda: read_blocks(buffer, placed, blocks), blocking=False)
    else:
        read_blocks(core.arena.tensor, stretch.placed, blocks)
        ending(True)
    return True
