"""The blocks of an answer, as they come off the socket."""

import http.client
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from tierkv.client.transport import BUFFER_BYTES, scatter
from tierkv.keys import Slot
from tierkv.layout import Layout
from tierkv.spans import strided_runs


class Incoming:
    """Iterating gives each slot with its bytes, which are valid until the next. It ends early if the answer does."""

    def __init__(
        self,
        layout: Layout,
        response: http.client.HTTPResponse | None,
        slots: Sequence[Slot],
        failed: Callable[[Exception], None],
    ) -> None:
        self._layout, self._response, self.slots, self._failed = layout, response, slots, failed

    @cached_property
    def _staging(self) -> torch.Tensor:
        return staging_for(self._layout)

    def __iter__(self) -> Iterator[tuple[Slot, torch.Tensor]]:
        for slot in self.slots:
            data = self._staging[: self._layout.groups[slot.group].block_bytes]
            if not self._read([data.numpy().data]):
                return
            yield slot, data

    def fill(self, block: torch.Tensor) -> bool:
        """Reads the next block into a tensor, with no copy between if its runs are long. False if it did not come."""
        run, offsets = strided_runs(block.shape, block.stride(), block.itemsize, BUFFER_BYTES)
        if block.is_cpu and offsets.size:
            memory = torch.empty(0, dtype=torch.uint8, device="cpu").set_(block.untyped_storage()).numpy().data
            memory = memory[block.storage_offset() * block.itemsize :]
            return self._read([memory[offset : offset + run] for offset in offsets.tolist()])
        data = self._staging[: block.nbytes]
        if whole := self._read([data.numpy().data]):
            block.copy_(data.view(block.dtype).view(block.shape))
        return whole

    def _read(self, views: list[memoryview]) -> bool:
        try:
            return self._response is not None and scatter(self._response, views)
        except OSError as error:
            self._failed(error)
            return False


def staging_for(layout: Layout) -> torch.Tensor:
    return torch.from_numpy(np.empty(max(group.block_bytes for group in layout.groups), np.uint8))
