"""Gathers a worker's pages into rows of bytes, and scatters them back. It never looks inside a page."""

import math
from collections.abc import Iterator, Sequence

import torch

from tierkv.errors import ConfigError
from tierkv.paged.messages import PageShape

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class LayerPages:
    """One group's layers, each a tensor whose first dimension is the page. Strides do not matter."""

    def __init__(self, layers: Sequence[torch.Tensor]) -> None:
        if any(not isinstance(layer, torch.Tensor) or layer.ndim < 2 or layer.element_size() > 4 for layer in layers):
            raise ConfigError("Each layer must be a tensor of pages, with items of at most four bytes.")
        self.signature = repr([(t.dtype, tuple(t.shape[1:]), _order(t)) for t in layers])
        self._sizes = [layer[0].nbytes for layer in layers]
        # The widest integers that every layer's rows divide into, since torch copies by the element.
        width = math.gcd(8, *map(_alignment, layers))
        self._layers = [layer.detach().view(_INTEGERS[width]) for layer in layers]
        first = layers[0] if layers else torch.empty(1, 1)
        self.shape = PageShape(sum(self._sizes), first.element_size(), first.shape[-1])

    def _parts(self, buffer: torch.Tensor, blocks: int, pages: int) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each layer with its `[blocks, pages, *page]` view of the buffer.

        In the buffer, a block's pages come just outside a page's last two dimensions. Those are the tokens and the
        channels in most engines, so each head's tokens lie together, as the codec likes them.
        """
        rows, start = buffer.view(blocks, -1), 0
        for layer, size in zip(self._layers, self._sizes, strict=True):
            outer, inner = layer.shape[1:-2], layer.shape[1:][-2:]
            part = rows[:, start : (start := start + pages * size)].view(layer.dtype)
            yield layer, part.unflatten(1, (*outer, pages, *inner)).movedim(1 + len(outer), 1)

    def gather(self, buffer: torch.Tensor, pages: torch.Tensor) -> None:
        """`pages` is `[blocks, pages of a block]`."""
        for layer, part in self._parts(buffer, *pages.shape):
            part.copy_(layer.index_select(0, pages.view(-1)).unflatten(0, pages.shape))

    def scatter(self, buffer: torch.Tensor, pages: torch.Tensor, chosen: torch.Tensor | None) -> None:
        """`chosen` has the positions in the flattened `pages` to fill, if not all."""
        targets = pages if chosen is None else pages.view(-1)[chosen]
        for layer, part in self._parts(buffer, *pages.shape):
            layer[targets] = part if chosen is None else part.flatten(0, 1)[chosen]


def _order(layer: torch.Tensor) -> list[int]:
    """The dimensions of a page from the outermost in memory. A back end may read its bytes by that order."""
    return sorted((dim for dim in range(1, layer.ndim) if layer.shape[dim] > 1), key=lambda dim: -layer.stride()[dim])


def _alignment(layer: torch.Tensor) -> int:
    if layer.stride(-1) != 1:
        return layer.element_size()
    return math.gcd(layer.shape[-1], int(layer.storage_offset()), *layer.stride()[:-1]) * layer.element_size()
