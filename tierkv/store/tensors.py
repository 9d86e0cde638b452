"""The caller's tensors: checked against the layout, and made for a result."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tierkv.core.parts import Part
from tierkv.errors import InputError
from tierkv.keys import Chain, Prefix
from tierkv.layout import Group, Layout
from tierkv.native.memory import LINE
from tierkv.results import Hit, Loaded


def _check(tensor: object, group: Group, name: str, tokens: range) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        raise InputError(f"{name} must be a dense torch tensor with data, not a {type(tensor).__name__}.")
    if tensor.is_neg() or (type(tensor) is torch.Tensor and tensor.numel() and not tensor.untyped_storage().data_ptr()):
        raise InputError(f"{name} does not have its values in memory: it is a negated view, or its storage was freed.")
    if tensor.dtype != getattr(torch, group.dtype_name):
        raise InputError(f"{name} has dtype {tensor.dtype}, but the layout says torch.{group.dtype_name}.")
    axis = group.token_axis
    length = tensor.shape[axis] if axis is not None and tensor.ndim > axis else tokens[-1]
    if tuple(tensor.shape) != group.shape(length) or length not in tokens:
        wanted = list(group.shape(length if length in tokens else tokens[-1]))
        raise InputError(f"{name} has shape {list(tensor.shape)}, but the layout and the tokens need {wanted}.")
    return tensor


def _entries(layout: Layout, value: Any, name: str) -> list[tuple[Group, Any, str]]:
    if not layout._grouped:
        return [(layout.groups[0], value, name)]
    if not isinstance(value, list | tuple) or len(value) != len(layout.groups):
        raise InputError(f"{name} must be a list with an entry for each of the layout's {len(layout.groups)} groups.")
    return [(group, value[i], f"{name}[{i}]") for i, group in enumerate(layout.groups)]


def source_parts(layout: Layout, kv: Any, tokens: int, start: int) -> list[Part]:
    parts = []
    for group, entry, name in _entries(layout, kv, "kv"):
        if group.token_axis is not None:
            lengths = range(tokens + 1) if group.reach else range(tokens - start, tokens - start + 1)
            tensor = _check(entry, group, name, lengths)
            parts.append(Part(tensor, group.token_axis, group.block_tokens, tokens - tensor.shape[group.token_axis]))
            continue
        if not isinstance(entry, Mapping):
            raise InputError(f"{name} must map a token count to the state after that many tokens.")
        for position, snapshot in entry.items():
            if not isinstance(position, int) or not 0 < position <= tokens or position % group.block_tokens:
                raise InputError(
                    f"{name} has a state at {position!r}. It must be at a multiple of {group.block_tokens} "
                    f"within the {tokens} tokens."
                )
            _check(snapshot, group, f"{name}[{position}]", range(1))
        parts.append(Part({position // group.block_tokens - 1: state for position, state in entry.items()}))
    return parts


def check_out(layout: Layout, out: Any) -> tuple[list[torch.Tensor | None], int | None]:
    """The tensor to fill for each group, and the most tokens that they have room for."""
    if out is None:
        return [None] * len(layout.groups), None
    tensors: list[torch.Tensor | None] = []
    room = None
    for group, entry, name in _entries(layout, out, "out"):
        tensors.append(entry)
        if entry is None:
            continue
        if group.reach is not None or group.token_axis is None:
            raise InputError(f"{name} must be None: only groups of full attention can be filled in place.")
        has_axis = isinstance(entry, torch.Tensor) and entry.ndim > group.token_axis
        length = entry.shape[group.token_axis] if has_axis else group.block_tokens
        _check(entry, group, name, range(length, length + 1))
        if any(size > 1 and not stride for size, stride in zip(entry.shape, entry.stride(), strict=True)):
            raise InputError(f"{name} is an expanded tensor, whose elements share memory. Give a real one.")
        room = length if room is None else min(room, length)
    return tensors, room


def result_device(outs: list[torch.Tensor | None], asked: torch.device | str | None, own: torch.device) -> torch.device:
    if asked is None:
        return next((tensor.device for tensor in outs if tensor is not None), own)
    try:
        return torch.empty(0, device=asked).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:  # Torch's ways to say that it has none.
        raise InputError(f"device={asked!r} is not a torch device that is here: {error}") from None


def target_part(chain: Chain, tokens: int, out: torch.Tensor | None, device: torch.device) -> Part:
    group, needed = chain.group, chain.needed(tokens)
    if group.token_axis is None:
        return Part({number: _empty(group, 1, device) for number in needed})
    if out is None:
        out = _empty(group, len(needed) * group.block_tokens, device)
    return Part(out, group.token_axis, group.block_tokens, needed.start * group.block_tokens)


def _empty(group: Group, tokens: int, device: torch.device) -> torch.Tensor:
    shape, dtype = group.shape(tokens), getattr(torch, group.dtype_name)
    if device.type != "cpu" or not tokens:
        return torch.empty(shape, dtype=dtype, device=device)
    # numpy asks for huge pages and torch does not. Faulting in small ones would take longer than the copy.
    nbytes = math.prod(shape) * group.item_bytes
    memory = np.empty(nbytes + LINE, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % LINE :][:nbytes]).view(dtype).view(shape)


def result(layout: Layout, parts: Sequence[Part], tokens: int) -> Any:
    entries = [
        {(number + 1) * group.block_tokens: state for number, state in part.data.items()}
        if isinstance(part.data, Mapping)
        else part.data.narrow(part.axis, 0, tokens - part.start)
        for group, part in zip(layout.groups, parts, strict=True)
    ]
    return tuple(entries) if layout._grouped else entries[0]


def with_spine(parts: list[Part], prefix: Prefix) -> list[Part | None]:
    """A part for each chain. The spine has no bytes worth copying."""
    return [*parts, *[None] * (len(prefix.chains) - len(parts))]


class Targets:
    """The tensors that one load fills: the caller's `out`, or new ones. `own` is the store's device, if it has one."""

    def __init__(
        self, layout: Layout, prefix: Prefix, out: Any, device: torch.device | str | None, own: torch.device | None
    ) -> None:
        self._layout, self._prefix, (self._outs, self.limit) = layout, prefix, check_out(layout, out)
        self._device = result_device(self._outs, device, own or torch.device("cpu"))
        self._parts: list[Part] = []

    def make(self, tokens: int) -> list[Part | None]:
        pairs = zip(self._prefix.chains, self._outs, strict=False)
        self._parts = [target_part(chain, tokens, given, self._device) for chain, given in pairs]
        return with_spine(self._parts, self._prefix)

    def result(self, hit: Hit) -> Loaded:
        return Loaded(hit.tokens, hit.by_tier, result(self._layout, self._parts, hit.tokens))
