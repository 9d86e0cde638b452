"""One adapter for each contender. All move the same tensor, `[layers, 2, tokens, kv_heads, head_dim]` in bf16.

The peers copy to and from an engine only on a GPU. Here torch's `copy_` does that step for them, a chunk at a time,
straight between the tensor and the peer's own pool. Their keys, index, pool, threads and files are their own.
"""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import torch

CHUNK_TOKENS = 256  # LMCache's default. The other peers' defaults are smaller, which is slower.


@dataclass(frozen=True)
class Setup:
    shape: tuple[int, ...]
    variant: str
    folder: str | None
    disk_bytes: int
    is_fp8: bool = False
    ballast: str | None = None

    @property
    def token_bytes(self) -> int:
        return 2 * math.prod(self.shape) // self.shape[2]

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return (*self.shape[:2], CHUNK_TOKENS, *self.shape[3:])

    @property
    def chunk_bytes(self) -> int:
        return CHUNK_TOKENS * self.token_bytes

    @property
    def chunks(self) -> int:
        """The host pool's size: one prefix, and a little to spare."""
        return self.shape[2] // CHUNK_TOKENS + 2

    def files(self) -> list[Path]:
        return [Path(parent, name) for parent, _, names in os.walk(self.folder or "") for name in names]


class Cache:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def store(self, tokens: list[int], kv: torch.Tensor) -> None:
        """Returns when the caller may overwrite `kv`."""
        raise NotImplementedError

    def load(self, tokens: list[int], kv: torch.Tensor) -> int:
        raise NotImplementedError

    def lookup(self, tokens: list[int]) -> int:
        raise NotImplementedError

    def packed(self, tokens: list[int]) -> object:
        """The tokens in the form that `lookup` takes fastest."""
        return tokens

    def settle(self) -> None:
        """Waits until the kernel has all that was stored."""

    def forget(self, tokens: list[int]) -> None:
        """Drops the copy in host memory, so that the next load is from disk."""

    def tokens_on_disk(self) -> int:
        return CHUNK_TOKENS * sum(file.stat().st_size >= self.setup.chunk_bytes for file in self.setup.files())

    def close(self) -> None:
        pass
