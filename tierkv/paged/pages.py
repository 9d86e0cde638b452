"""Where the bytes of a worker's pages lie, as tables for a copy. It never looks inside a page."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from tierkv.errors import ConfigError
from tierkv.native.jit import Numbers
from tierkv.native.page_copy import HEADER, LAYER, PIECE
from tierkv.paged.messages import PageShape
from tierkv.spans import run_axes

WIDEST_WORD = 16


class Piece(NamedTuple):
    """Bytes of one section of a block, from `offset` on, and the address at which they lie outside the engine."""

    section: int
    pages: tuple[int, ...]
    offset: int
    nbytes: int
    address: int


def describe(layers: Sequence[torch.Tensor]) -> tuple[str, PageShape]:
    """One group's signature, which is a part of each key, and the shape of its page."""
    if any(not isinstance(layer, torch.Tensor) or layer.ndim < 2 or layer.element_size() > 4 for layer in layers):
        raise ConfigError("Each layer must be a tensor of pages, with items of at most four bytes.")
    first = layers[0] if layers else torch.empty(1, 1)
    shape = PageShape(sum(layer[0].nbytes for layer in layers), first.element_size(), first.shape[-1])
    return repr([(t.dtype, tuple(t.shape[1:]), _order(t)) for t in layers]), shape


def _order(layer: torch.Tensor) -> list[int]:
    """The dimensions of a page from the outermost in memory. A back end may read its bytes by that order."""
    return sorted((dim for dim in range(1, layer.ndim) if layer.shape[dim] > 1), key=lambda dim: -layer.stride()[dim])


class PageTables:
    """Makes the tables of `native/page_copy.py`. A section is a list of layers, each a tensor of pages.

    In a record, a block's pages come just outside a page's last two dimensions. Those are the tokens and the channels
    in most engines, so each head's tokens lie together, as the codec likes them.
    """

    def __init__(self, sections: Sequence[Sequence[torch.Tensor]]) -> None:
        self._tensors = sections  # The tables have only their addresses.
        self.page_bytes: list[int] = []
        self.page_counts = [min(map(len, layers)) for layers in sections]
        self._layers: list[tuple[int, int]] = []  # Where each section's rows start, and their number.
        self._word = WIDEST_WORD
        rows, axes = [0] * HEADER, list[int]()
        axes_at = HEADER + LAYER * sum(map(len, sections))
        for layers in sections:
            self._layers.append((len(rows), len(layers)))
            start = 0
            for layer in layers:
                item = layer.element_size()
                run, own_axes = run_axes(layer.shape[1:], layer.stride()[1:], item)
                sizes = layer.data_ptr(), layer.stride(0) * item, math.prod(layer.shape[1:][-2:]) * item, run
                rows += (start, *sizes, axes_at + len(axes), len(own_axes))
                axes += (number for axis in reversed(own_axes) for number in axis)
                self._word = math.gcd(self._word, *sizes, *(stride for _, stride in own_axes))
                start += layer[0].nbytes
            self.page_bytes.append(start)
        self._head = np.array(rows + axes, np.int64)

    def table(self, is_load: bool, pieces: Sequence[Piece]) -> Numbers:
        pieces_at, rows, pages, word = len(self._head), list[int](), list[int](), self._word
        pages_at = pieces_at + PIECE * len(pieces)
        for section, numbers, offset, nbytes, address in pieces:
            rows += (*self._layers[section], pages_at + len(pages), len(numbers), offset, nbytes, address)
            pages += numbers
            word = math.gcd(word, offset, nbytes, address)
        table = np.concatenate([self._head, np.array(rows + pages, np.int64)])
        table[:HEADER] = is_load, word, pieces_at, len(pieces)
        return table
