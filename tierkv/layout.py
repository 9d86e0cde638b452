"""The shape of a model's KV: its groups of layers and the bytes of a block of each."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

from tierkv.errors import ConfigError
from tierkv.sizes import GIB, format_size

if TYPE_CHECKING:
    import torch

DType: TypeAlias = "torch.dtype | str"

MAX_BLOCK_BYTES = GIB
MAX_NAME_BYTES = 255
ITEM_BYTES = {
    "bfloat16": 2,
    "float16": 2,
    "float32": 4,
    "float8_e4m3fn": 1,
    "float8_e4m3fnuz": 1,
    "float8_e5m2": 1,
    "float8_e5m2fnuz": 1,
}


def _whole(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return operator.index(value)


@dataclass(frozen=True, kw_only=True)
class _Group:
    layers: int
    dtype: DType = "bfloat16"
    block_tokens: int = 64

    token_axis: ClassVar[int | None]

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if name == "window":
                object.__setattr__(self, name, None if value is None else _whole(name, value, least=2))
            elif name != "dtype":
                object.__setattr__(self, name, _whole(name, value))
        if self.dtype_name not in ITEM_BYTES:
            raise ConfigError(f"dtype {self.dtype!r} is not supported. Use one of: {', '.join(ITEM_BYTES)}.")
        if self.block_bytes > MAX_BLOCK_BYTES:
            raise ConfigError(
                f"A block would take {format_size(self.block_bytes)}, and the limit is "
                f"{format_size(MAX_BLOCK_BYTES)}. Lower block_tokens or split the group."
            )

    def shape(self, tokens: int) -> tuple[int, ...]:
        """The shape of this group's tensor for `tokens` tokens."""
        raise NotImplementedError

    @property
    def reach(self) -> int | None:
        """How many of its last tokens a hit needs the blocks of. None is all."""
        return None

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype_name]

    @property
    def block_bytes(self) -> int:
        return math.prod(self.shape(self.block_tokens)) * self.item_bytes


@dataclass(frozen=True, kw_only=True)
class Attention(_Group):
    """Keys and values, `[layers, 2, tokens, kv_heads, head_dim]`. `window` counts the attending token too."""

    kv_heads: int
    head_dim: int
    window: int | None = None

    token_axis = 2

    def shape(self, tokens: int) -> tuple[int, ...]:
        return (self.layers, 2, tokens, self.kv_heads, self.head_dim)

    @property
    def reach(self) -> int | None:
        return self.window and self.window - 1


@dataclass(frozen=True, kw_only=True)
class Latent(_Group):
    """One vector a token and layer, as in MLA: `[layers, tokens, width]`."""

    width: int
    window: int | None = None

    token_axis = 1

    def shape(self, tokens: int) -> tuple[int, ...]:
        return (self.layers, tokens, self.width)

    @property
    def reach(self) -> int | None:
        return self.window and self.window - 1


@dataclass(frozen=True, kw_only=True)
class Recurrent(_Group):
    """A state of `[layers, width]`, of which a snapshot can be kept at each multiple of `block_tokens`."""

    width: int

    token_axis = None

    def shape(self, tokens: int) -> tuple[int, ...]:
        return (self.layers, self.width)

    @property
    def reach(self) -> int | None:
        return 1


Group = Attention | Latent | Recurrent


@dataclass(frozen=True, init=False)
class Layout:
    """A model's fingerprint and groups. The five numbers are the short form for one group of full attention.

    `model` must change whenever the weights or the configuration do. `rank` and `ranks` name a parallel shard.
    """

    model: str
    groups: tuple[Group, ...]
    rank: int
    ranks: int
    _grouped: bool

    def __init__(
        self,
        model: str,
        layers: int | None = None,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        dtype: "DType | None" = None,
        block_tokens: int | None = None,
        *,
        groups: Sequence[Group] | None = None,
        rank: int = 0,
        ranks: int = 1,
    ) -> None:
        if not isinstance(model, str) or not 0 < len(model.encode(errors="surrogatepass")) <= MAX_NAME_BYTES:
            raise ConfigError(f"model must be a fingerprint of 1 to {MAX_NAME_BYTES} bytes of text, not {model!r}.")
        if _whole("rank", rank, least=0) >= _whole("ranks", ranks):
            raise ConfigError(f"rank must be below ranks, but {rank} is not below {ranks}.")
        short: dict[str, Any] = {"layers": layers, "kv_heads": kv_heads, "head_dim": head_dim}
        short |= {k: v for k, v in (("dtype", dtype), ("block_tokens", block_tokens)) if v is not None}
        if groups is not None:
            if any(value is not None for value in short.values()):
                raise ConfigError("Give a layout either groups or the numbers of one group, not both.")
            if not isinstance(groups, Sequence) or not groups or not all(isinstance(g, Group) for g in groups):
                raise ConfigError(f"groups must be a list of Attention, Latent and Recurrent, not {groups!r}.")
        object.__setattr__(self, "model", model)
        object.__setattr__(self, "groups", (Attention(**short),) if groups is None else tuple(groups))
        object.__setattr__(self, "rank", int(rank))
        object.__setattr__(self, "ranks", int(ranks))
        object.__setattr__(self, "_grouped", groups is not None)

    @property
    def block_tokens(self) -> int:
        """The length of every hit is a multiple of this: the first point where all groups' blocks end together."""
        return math.lcm(*(group.block_tokens for group in self.groups))

    @property
    def block_bytes(self) -> int:
        """The bytes of `block_tokens` tokens, over all groups."""
        return sum(self.block_tokens // group.block_tokens * group.block_bytes for group in self.groups)
