"""The shapes and lengths, and the engine's tensor that all contenders share."""

import math
import os
from dataclasses import dataclass

import torch
import xxhash

from benchmarks.peers.worker import mapped_tensor
from tierkv.host.arena import memory_file


@dataclass(frozen=True)
class Case:
    """`shape` is of 16-bit items. The peers take KV in fp8 for half as many of those, as they only move its bytes."""

    name: str
    title: str
    shape: tuple[int, ...]
    is_fp8: bool = False
    is_slow: bool = False

    @property
    def nbytes(self) -> int:
        return 2 * math.prod(self.shape)


CASES = tuple(
    Case(f"{name}-{tokens // 1024}k", f"{title}, {tokens // 1024}k", (layers, 2, tokens, heads, width))
    for name, title, layers, heads, width in (("smol", "SmolLM2", 30, 3, 64), ("llama", "Llama-8B", 32, 8, 128))
    for tokens in (4096, 32768)
)
DISK_CASES = (
    Case("fp8", "Llama-8B in fp8, 8k", (32, 2, 8192, 8, 64), is_fp8=True),
    Case("slow", "Llama-8B, 8k, at 1 GB/s", (32, 2, 8192, 8, 128), is_slow=True),
)
LOOKUP = Case("lookup", "128k", (1, 2, 131072, 1, 4))  # A lookup moves no KV, so its size does not matter.


class EngineTensor:
    """In a memory file, on small pages as torch's own tensors are. Workers map it at `path`."""

    def __init__(self, case: Case, real: torch.Tensor) -> None:
        self._descriptor = memory_file()
        os.ftruncate(self._descriptor, case.nbytes)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.kv = mapped_tensor(self._descriptor, case.shape)
        self._real = real.to(torch.float8_e4m3fn).view(torch.bfloat16) if case.is_fp8 else real
        self.fill()

    def fill(self) -> None:
        """Keys from real keys and values from real values, each channel from one real channel.

        A wider model uses the channels again, but at other tokens, so that no block holds the same bytes twice.
        """
        channels = self._real.permute(1, 2, 0, 3, 4).flatten(2)
        (_, length, count), layers = channels.shape, self.kv.flatten(3)
        turns = -(-len(layers) * layers.shape[3] // count)
        channels = torch.cat([channels.roll(turn * 640, dims=1) for turn in range(turns)], dim=2)
        for layer, tile in zip(layers, channels.split(layers.shape[3], dim=2), strict=False):
            layer.unflatten(1, (-1, length)).copy_(tile[:, None])

    def stamp(self, number: int) -> int:
        """Changes a number in each block, so that no earlier prefix can pass for this one. Returns the digest."""
        self.kv[0, 0, ::64, 0, 0] = number
        return self.digest()

    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self.kv.view(torch.uint8).numpy().data)

    def close(self) -> None:
        del self.kv
        os.close(self._descriptor)
