"""How the layers of a transformers cache correspond to the groups of a layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import DynamicCache, cache_utils

from tierkv.connector.transformers.refusal import UncacheableError
from tierkv.errors import ConfigError
from tierkv.layout import Attention, Group, Latent, Recurrent

_KNOWN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}

KeysAndValues = tuple[torch.Tensor, torch.Tensor]


@dataclass
class Bundle:
    """The layers of one group. `shapes` has the (heads, dim) of the keys and of the values, or a state's shape."""

    field_name: str  # "keys", "conv_states" or "recurrent_states"
    state_index: int
    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    window: int | None
    layers: dict[int, torch.device] = field(default_factory=dict)

    @property
    def is_state(self) -> bool:
        return self.field_name != "keys"

    @property
    def device(self) -> torch.device:
        return next(iter(self.layers.values()))

    @property
    def token_axis(self) -> int:
        return 2 if self.shapes[0] == self.shapes[1] else 1

    def group(self, block_tokens: int, state_tokens: int) -> Group:
        common: dict[str, Any] = {"layers": len(self.layers), "dtype": self.dtype}
        if self.is_state:
            return Recurrent(width=math.prod(self.shapes[0]), block_tokens=state_tokens, **common)
        common |= {"block_tokens": block_tokens, "window": self.window}
        if self.token_axis == 2:
            return Attention(kv_heads=self.shapes[0][0], head_dim=self.shapes[0][1], **common)
        return Latent(width=sum(map(math.prod, self.shapes)), **common)

    def stack(self, layers: Sequence[KeysAndValues]) -> torch.Tensor:
        """The group's tensor, from one row's `[heads, tokens, dim]` keys and values of each layer."""
        pairs = [[part.to(self.device).transpose(0, 1) for part in pair] for pair in layers]
        if self.token_axis == 2:
            return torch.stack([part for pair in pairs for part in pair]).view(len(pairs), 2, *pairs[0][0].shape)
        return torch.stack([torch.cat([part.flatten(1) for part in pair], dim=1) for pair in pairs])

    def unstack(self, batch: torch.Tensor, position: int) -> KeysAndValues:
        """Views of one layer as `[batch, heads, tokens, dim]`, from a batch of the group's tensors."""
        if self.token_axis == 2:
            keys, values = batch[:, position].unbind(1)
        else:
            halves = batch[:, position].split([math.prod(shape) for shape in self.shapes], dim=2)
            keys, values = (half.unflatten(2, shape) for half, shape in zip(halves, self.shapes, strict=True))
        return keys.transpose(1, 2), values.transpose(1, 2)

    def state(self, layer: Any) -> torch.Tensor:
        tensor: torch.Tensor = getattr(layer, self.field_name)[self.state_index]
        return tensor

    def snapshot(self, cache: Any, row: int) -> torch.Tensor:
        return torch.stack([self.state(cache.layers[i])[row].flatten().to(self.device) for i in self.layers])


class CacheMap:
    """Learnt from a cache that the model has filled with `tokens` tokens, not from names in its configuration."""

    def __init__(self, config: Any, filled: Any, tokens: int) -> None:
        self._config = config
        bundles: dict[tuple[Any, ...], Bundle] = {}
        for number, layer in enumerate(filled.layers):
            name = type(layer).__name__
            if name not in _KNOWN_LAYERS or type(layer) is not getattr(cache_utils, name):
                raise UncacheableError(f"layer {number} of its cache is a {name}, a kind that tierkv does not know")
            for key, device in _contents(layer, number, tokens):
                bundles.setdefault(key, Bundle(*key)).layers[number] = device
        if not bundles:
            raise UncacheableError("it keeps nothing in a transformers cache")
        self.bundles = list(bundles.values())
        self.states = [bundle for bundle in self.bundles if bundle.is_state]
        self.window_layers = {layer for bundle in self.bundles if bundle.window for layer in bundle.layers}
        first = self.bundles[0]
        self.is_plain = len(self.bundles) == 1 and not (first.is_state or first.window) and first.token_axis == 2

    def groups(self, block_tokens: int, state_tokens: int) -> list[Group]:
        try:
            return [bundle.group(block_tokens, state_tokens) for bundle in self.bundles]
        except ConfigError as error:
            raise UncacheableError(f"its cache cannot be stored: {error}") from None

    def read(self, cache: Any) -> list[torch.Tensor]:
        """All that the first row of a cache holds, a tensor per group."""
        return [
            bundle.snapshot(cache, 0)
            if bundle.is_state
            else bundle.stack([(cache.layers[i].keys[0], cache.layers[i].values[0]) for i in bundle.layers])
            for bundle in self.bundles
        ]

    def build(self, rows: Sequence[Sequence[torch.Tensor] | None], columns: int) -> Any:
        """A cache `columns` long, in which each row's tensors end at the last column. None is a row of padding."""
        cache = DynamicCache(config=self._config)
        if not columns or not any(rows):
            return cache
        for number, bundle in enumerate(self.bundles):
            tensors = [row[number] if row else None for row in rows]
            (_set_states if bundle.is_state else _set_tokens)(cache, bundle, tensors, columns)
        return cache


def _contents(layer: Any, number: int, tokens: int) -> list[tuple[tuple[Any, ...], torch.device]]:
    found: list[tuple[tuple[Any, ...], torch.device]] = []
    if (keys := getattr(layer, "keys", None)) is not None:
        window, values = getattr(layer, "sliding_window", None), layer.values
        length = min(tokens, window - 1) if window else tokens
        if any(t.ndim != 4 or (t.shape[0], t.shape[2], t.dtype) != (1, length, keys.dtype) for t in (keys, values)):
            raise UncacheableError(f"layer {number} of its cache does not hold one key and one value for each token")
        shapes = tuple((tensor.shape[1], tensor.shape[3]) for tensor in (keys, values))
        found.append((("keys", 0, shapes, keys.dtype, window), keys.device))
    for name in ("conv_states", "recurrent_states"):
        for index, state in getattr(layer, name, {}).items():
            if state is not None:
                found.append(((name, index, (tuple(state.shape[1:]),), state.dtype, None), state.device))
    return found


def _set_tokens(cache: Any, bundle: Bundle, rows: list[torch.Tensor | None], columns: int) -> None:
    axis, kept = bundle.token_axis, min(columns, bundle.window - 1) if bundle.window else columns
    first = next(row for row in rows if row is not None)
    if len(rows) == 1 and first.shape[axis] >= kept:
        batch = first.narrow(axis, first.shape[axis] - kept, kept)[None]
    else:
        batch = first.new_zeros(len(rows), *first.shape[:axis], kept, *first.shape[axis + 1 :])
        for target, row in zip(batch, rows, strict=True):
            if row is not None:
                length = min(kept, row.shape[axis])
                target.narrow(axis, kept - length, length).copy_(row.narrow(axis, row.shape[axis] - length, length))
    for position, (number, device) in enumerate(bundle.layers.items()):
        layer = cache.layers[number]
        keys, values = (part.to(device) for part in bundle.unstack(batch, position))
        layer.lazy_initialization(keys, values)
        layer.keys, layer.values = keys, values
        if bundle.window:
            layer.cumulative_length = columns


def _set_states(cache: Any, bundle: Bundle, rows: list[torch.Tensor | None], columns: int) -> None:
    first = next(row for row in rows if row is not None)
    batch = torch.stack([torch.zeros_like(first) if row is None else row for row in rows])
    for position, (number, device) in enumerate(bundle.layers.items()):
        layer, state = cache.layers[number], batch[:, position].unflatten(1, bundle.shapes[0]).to(device)
        layer.lazy_initialization(**{bundle.field_name: state, "state_idx": bundle.state_index})
        bundle.state(layer).copy_(state)
        layer.has_previous_state[bundle.state_index] = True
        layer.cumulative_length_linear.fill_(columns)
