"""The caller's side of a copy: its tensors seen as blocks, and torch's copies between those and spans."""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import numpy as np
import torch

from tierkv.disk.targets import Target
from tierkv.host.streaming import Cut
from tierkv.native.memory import LINE
from tierkv.spans import Span, Spans, strided_runs

# Copies go through integer views: they keep every bit of a NaN, and torch has few operations for fp8.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


@dataclass(frozen=True)
class Part:
    """One chain's blocks: a tensor for each, by its number, or one tensor of them all.

    That has `size` tokens a block along `axis`, and its first token is at `start`.
    """

    data: torch.Tensor | Mapping[int, torch.Tensor]
    axis: int = 0
    size: int = 1
    start: int = 0

    def numbers(self, tokens: int) -> Container[int]:
        """The blocks that it has whole."""
        return self.data if isinstance(self.data, Mapping) else range(-(-self.start // self.size), tokens // self.size)

    def cut(self, first: int) -> Cut:
        """Its blocks from one on. A block with a tensor of its own is cut alone."""
        if isinstance(self.data, Mapping):
            return Cut(block := self.data[first], 0, 0, block.shape[0] if block.ndim else 1)
        return Cut(self.data, self.axis, first * self.size - self.start, self.size)

    def target(self, number: int, nbytes: int) -> Target | None:
        """Where a worker can write a block of `nbytes`. None unless it lies in host memory, in long runs."""
        if not isinstance(self.data, Mapping):
            first, step, count = self._first_target
            number -= self.start // self.size
        else:
            (first, step, count), number = _first_target(self.cut(number)), 0
        fits = first and 0 <= number < count and first.run * len(first.offsets) == nbytes
        return Target(first.address + number * step, first.run, first.offsets) if first and fits else None

    @cached_property
    def _first_target(self) -> tuple[Target | None, int, int]:
        return _first_target(self.cut(self.start // self.size))

    def blocks(self, first: int, count: int) -> torch.Tensor:
        """A view of shape `[count, *block]`. Those with tensors of their own come one at a time."""
        if isinstance(self.data, Mapping):
            view = self.data[first].detach()[None]
        else:
            view = self.data.detach().narrow(self.axis, first * self.size - self.start, count * self.size)
            view = view.unflatten(self.axis, (count, self.size)).movedim(self.axis, 0)
        return view.view(_INTEGERS[view.itemsize])


def _first_target(cut: Cut) -> tuple[Target | None, int, int]:
    """That of the first block, the bytes from there to the next, and the count of blocks."""
    tensor, axis, start, size = cut
    if type(tensor) is not torch.Tensor or not (tensor.is_cpu and tensor.ndim) or tensor.is_neg() or start:
        return None, 0, 0
    shape, strides = tensor.shape, tensor.stride()
    run, offsets = strided_runs((*shape[:axis], size, *shape[axis + 1 :]), strides, tensor.itemsize, LINE)
    if not offsets.size or run % 2:
        return None, 0, 0
    torch.autograd.graph.increment_version(tensor)
    return Target(tensor.data_ptr(), run, offsets), size * strides[axis] * tensor.itemsize, shape[axis] // size


def _runs(placed: Sequence[Spans]) -> Iterator[tuple[int, int, Spans]]:
    """(first, count, spans) for each run of blocks that lie side by side. A scattered block is a run of its own."""
    first = 0
    for i, (last, after) in enumerate(zip_longest(placed, placed[1:], fillvalue=Spans()), 1):
        if len(last) == len(after) == 1 and sum(last[0]) == after[0].offset:
            continue
        start = placed[first][0].offset
        yield first, i - first, last if len(last) > 1 else [Span(start, last[0].end - start)]
        first = i


def _copied_in_host(memory: torch.Tensor, placed: Sequence[Spans], blocks: torch.Tensor, into_arena: bool) -> bool:
    """Raw bytes are on their way to or from a socket. One thread copies them, and leaves them in its cache."""
    if blocks.ndim == 2 and blocks.dtype is torch.uint8 and blocks.is_cpu and memory.is_cpu:
        arena = memory.numpy()
        for block, spans in zip(blocks.numpy(), placed, strict=True):
            for span in spans:
                ours, theirs, block = arena[span.offset : span.end], block[: span.nbytes], block[span.nbytes :]
                np.copyto(*((ours, theirs) if into_arena else (theirs, ours)))
        return True
    return False


def write_blocks(memory: torch.Tensor, placed: Sequence[Spans], blocks: torch.Tensor) -> None:
    """Copies `blocks[i]` to the spans `placed[i]` of a byte tensor."""
    if _copied_in_host(memory, placed, blocks, into_arena=True):
        return
    for first, count, spans in _runs(placed):
        source = blocks[first : first + count]
        views = [memory[span.offset : span.end] for span in spans]
        if len(views) == 1:
            views[0].view(source.dtype).view(source.shape).copy_(source)
            continue
        chunks = source.contiguous().view(-1).view(torch.uint8).split([span.nbytes for span in spans])
        for view, chunk in zip(views, chunks, strict=True):
            view.copy_(chunk)


def read_blocks(memory: torch.Tensor, placed: Sequence[Spans], blocks: torch.Tensor) -> None:
    if _copied_in_host(memory, placed, blocks, into_arena=False):
        return
    for first, count, spans in _runs(placed):
        target = blocks[first : first + count]
        views = [memory[span.offset : span.end] for span in spans]
        target.copy_((views[0] if len(views) == 1 else torch.cat(views)).view(target.dtype).view(target.shape))
