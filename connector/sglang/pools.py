"""SGLang's host pools, seen as pages that the store can copy."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import l3_page_span
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKOnlyPoolHost, MHATokenToKVPoolHost
from sglang.srt.mem_cache.pool_host.mla import MLATokenToKVPoolHost

from tierkv.errors import ConfigError, InputError
from tierkv.keys import digest
from tierkv.layout import ITEM_BYTES, Group, Latent, Recurrent

# Exactly these give a view of the whole page. A subclass may give a copy, and a load into that would be lost.
_VIEWED = (MHATokenToKVPoolHost, MHATokenToKOnlyPoolHost, MLATokenToKVPoolHost)
_TOKEN_AXIS = {"layer_first": -3, "page_first": -4, "page_first_direct": -3, "page_head": -3}
_FLOATS = {1: "float8_e5m2", 2: "float16", 4: "float32"}


def _dtype_name(dtype: torch.dtype) -> str:
    """The codec is lossless on any bits, so packed and integer items pass as floats of their size."""
    name = str(dtype).removeprefix("torch.")
    return name if name in ITEM_BYTES else _FLOATS[dtype.itemsize]


class Pool:
    """Attention pages move in place. Those of other pools pass through a buffer, in SGLang's flat form."""

    def __init__(self, name: str, host: Any, page_tokens: int) -> None:
        self.host = host
        self._span: int = l3_page_span(host)
        self._in_place = type(host) in _VIEWED and host.layout in _TOKEN_AXIS
        try:
            sample: torch.Tensor = host.get_data_page(0, flat=not self._in_place)
        except Exception as error:
            raise ConfigError(
                f"tierkv cannot store the {name} pool: {type(host).__name__} gives no whole pages. {error}"
            ) from error
        self._sample_dtype, self._nbytes = sample.dtype, sample.nbytes
        self.group = self._attention_group(sample) if self._in_place else self._flat_group(page_tokens)
        traits = ("layout", "dtype", "temporal_dtype", "storage_format_tag", "start_layer", "end_layer")
        self.identity = digest(
            name, type(host).__name__, self._span, str(sample.shape), *(str(getattr(host, t, None)) for t in traits)
        )

    def _attention_group(self, sample: torch.Tensor) -> Group:
        """The codec finds each channel's typical exponent along the tokens, so it must know which axis they are."""
        axis, shape = _TOKEN_AXIS[self.host.layout], sample.shape
        rows, width = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        return Latent(layers=rows, block_tokens=shape[axis], width=width, dtype=_dtype_name(sample.dtype))

    def _flat_group(self, page_tokens: int) -> Group:
        # A Mamba page is offered as bytes, and nearly all of them are its temporal state.
        dtype = getattr(self.host, "temporal_dtype", self._sample_dtype)
        if not self._nbytes or self._nbytes % dtype.itemsize:
            dtype = torch.uint8
        # An anchor may have no bytes of its own. Its pages must still be found, so each gets one.
        width = max(1, self._nbytes // dtype.itemsize)
        return Recurrent(layers=1, width=width, block_tokens=page_tokens, dtype=_dtype_name(dtype))

    def starts(self, indices: torch.Tensor | None, pages: int) -> list[int]:
        """The first slot of each page."""
        if indices is None or indices.numel() != pages * self._span:
            raise InputError(f"{pages} pages need {pages * self._span} slots, not {getattr(indices, 'shape', None)}.")
        return indices[:: self._span].tolist()

    def as_block(self, flat: torch.Tensor) -> torch.Tensor:
        """A view of a flat page, in the items that the store expects."""
        if not self._nbytes:
            return torch.zeros(1, dtype=torch.uint8)
        return flat.view(getattr(torch, self.group.dtype_name))

    def blank(self) -> torch.Tensor:
        return torch.empty(self._nbytes // self._sample_dtype.itemsize, dtype=self._sample_dtype)

    def read(self, starts: Sequence[int]) -> list[torch.Tensor]:
        if self._in_place:
            return [self.host.get_data_page(start, flat=False) for start in starts]
        return [self.as_block(self.host.get_data_page(start, flat=True)) for start in starts]

    def fill(self, starts: Sequence[int], load: Callable[[list[torch.Tensor]], int]) -> int:
        """`load` fills the first of the tensors that it is given, and says how many."""
        if self._in_place:
            return load(self.read(starts))
        flats = [self.blank() for _ in starts]
        count = load([self.as_block(flat) for flat in flats])
        for start, flat in zip(starts[:count], flats, strict=False):
            self.host.set_from_flat_data_page(start, flat)
        return count
