"""tierkv with its default settings, but for the sizes."""

import numpy as np
import torch

from benchmarks.measuring import require, timed
from benchmarks.peers.caches import Cache, Setup
from tierkv import KVStore, Layout
from tierkv.disk.codec import SLACK, Codec, Geometry, Method


class Adapter(Cache):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        layers, _, _, heads, width = setup.shape
        self._dtype = torch.float8_e4m3fn if setup.is_fp8 else torch.bfloat16
        self._store = KVStore(
            Layout("bench", layers, heads, width * 2 // self._dtype.itemsize, self._dtype),
            setup.folder,
            host="2GiB" if setup.variant == "roomy" else setup.chunks * setup.chunk_bytes,
            disk=setup.disk_bytes,
            timeout=600,
        )

    def store(self, tokens: list[int], kv: torch.Tensor) -> None:
        require(self._store.put(tokens, kv.view(self._dtype)) == len(tokens), "tierkv to store every token")

    def load(self, tokens: list[int], kv: torch.Tensor) -> int:
        return self._store.load(tokens, out=kv.view(self._dtype)).by_tier["disk" if self.setup.folder else "host"]

    def lookup(self, tokens: list[int]) -> int:
        return self._store.lookup(tokens).tokens

    def packed(self, tokens: list[int]) -> object:
        return np.array(tokens, np.uint32)

    def crowd(self, blocks: int, kv: torch.Tensor) -> None:
        """Stores so many other blocks, in sequences of a thousand."""
        tokens = np.zeros(1000 * self._store.layout.block_tokens, np.uint32)
        for tokens[0] in range(blocks // 1000):
            self._store.put(tokens, kv[:, :, : len(tokens)])
        require(self._store.stats().tiers["host"].blocks == blocks, f"{blocks} blocks stored")

    def code(self, kv: torch.Tensor) -> tuple[float, float]:
        """The seconds to encode all of `kv` on one core, and to decode it, by the first 128 MiB."""
        layers, _, _, heads, width = kv.shape
        shape, codec = Geometry(2 * layers, 64, heads * width, 2), Codec()
        parts = kv.split(shape.tokens, dim=2)[: 2**27 // shape.nbytes]
        blocks = [part.contiguous().view(torch.uint8).numpy().ravel() for part in parts]
        out, payloads = np.zeros(shape.nbytes + SLACK, np.uint8), []
        for block in blocks:
            method, length = codec.encode(block, shape, out)
            require(method is Method.RICE, "the Rice code")
            payloads.append(out[:length].copy())
        codec.decode(Method.RICE, payloads[0], shape, back := out[: shape.nbytes])
        encoding = timed(lambda: [codec.encode(block, shape, out) for block in blocks])
        decoding = timed(lambda: [codec.decode(Method.RICE, payload, shape, back) for payload in payloads])
        require(np.array_equal(back, blocks[-1]), "the codec to give a block back")
        share = len(blocks) * shape.nbytes / kv.nbytes
        return encoding / share, decoding / share

    def settle(self) -> None:
        self._store.flush(600)

    def forget(self, tokens: list[int]) -> None:
        self._store.demote(tokens, to="disk")
        self.settle()

    def tokens_on_disk(self) -> int:
        return self._store.stats().tiers["disk"].blocks * self._store.layout.block_tokens

    def close(self) -> None:
        self._store.close()
