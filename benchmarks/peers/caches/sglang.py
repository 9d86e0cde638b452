"""SGLang's `file` and `fast_file` back ends under its own host pool, with its compiled hash."""

from array import array

import torch

import tests.engines.sglang_stubs  # noqa: F401
from benchmarks.peers.caches import CHUNK_TOKENS, Cache, Setup

# isort: split
from sglang.srt.mem_cache.hicache_storage import HiCacheFile, HiCacheStorageConfig, PoolName, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS
from sglang.srt.mem_cache.storage.fast_file.fast_file_store import HiCacheFastFile
from sglang.srt.mem_cache.utils import get_hash_str
from sglang.srt.runtime_context import get_context


def _host_pool(setup: Setup):
    layers, _, _, heads, width = setup.shape
    ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: torch.zeros(dims, dtype=dtype)  # It cannot be page-locked.
    arguments = {"device": "cpu", "hicache_ratio": setup.chunks, "hicache_mem_layout": "page_first_direct"}
    with get_context().override_server_args(**arguments, hicache_io_backend="direct"):
        one_page = MHATokenToKVPool(CHUNK_TOKENS, CHUNK_TOKENS, torch.bfloat16, heads, width, layers, "cpu", False)
        pool = build_kv_host_pool(kv_pool=one_page, page_size=CHUNK_TOKENS)
    pool.pin_memory = False
    return pool


class Adapter(Cache):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._pool = _host_pool(setup)
        extra = {"max_size": setup.disk_bytes, "read_workers": 8, "enable_metadata_cache": True, "metadata_ttl": -1}
        config = HiCacheStorageConfig(0, 1, 0, 1, 0, 1, False, False, True, "bench", extra_config=extra)
        if setup.variant == "fast_file":
            self._files = HiCacheFastFile(config, self._pool, setup.folder)
        else:
            self._files = HiCacheFile(config, setup.folder)
        self._files.register_mem_host_pool_v2(self._pool, PoolName.KV)
        self._unwritten: list[str] = []

    def _pages(self, kv: torch.Tensor):
        """Each page of the pool, `[2, layers, tokens, kv_heads, head_dim]`, with its part of `kv`."""
        return zip(self._pool.kv_buffer.unbind(1), kv.transpose(0, 1).split(CHUNK_TOKENS, dim=2), strict=False)

    def _transfer(self, keys: list[str]) -> list[PoolTransfer]:
        return [PoolTransfer(name=PoolName.KV, host_indices=torch.arange(len(keys) * CHUNK_TOKENS), keys=keys)]

    def store(self, tokens: list[int], kv: torch.Tensor) -> None:
        self._unwritten = get_hash_str(tokens, page_size=CHUNK_TOKENS)
        for page, chunk in self._pages(kv):
            page.copy_(chunk)

    def settle(self) -> None:
        keys, self._unwritten = self._unwritten, []
        self._files.batch_set_v2(self._transfer(keys))

    def load(self, tokens: list[int], kv: torch.Tensor) -> int:
        keys = get_hash_str(tokens, page_size=CHUNK_TOKENS)
        found = self._files.batch_get_v2(self._transfer(keys[: self._files.batch_exists(keys)]))[PoolName.KV]
        for page, chunk in self._pages(kv):
            chunk.copy_(page)
        return sum(found) * CHUNK_TOKENS

    def lookup(self, tokens: list[int]) -> int:
        return self._files.batch_exists(get_hash_str(tokens, page_size=CHUNK_TOKENS)) * CHUNK_TOKENS

    def packed(self, tokens: list[int]) -> object:
        return array("q", tokens)

    def close(self) -> None:
        self._files.close()
