"""Resident memory beyond the host pool, and bytes of index for a block."""

import gc
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.measuring import report, require
from benchmarks.real_kv import LAYOUT, real_kv, tokens_named
from tierkv import KVStore, Layout
from tierkv.disk.batch import warm_up
from tierkv.sizes import GIB, MIB

BLOCKS = 1_000_000
STATED_OVERHEAD_MIB = 128
TINY = Layout("tiny", layers=1, kv_heads=1, head_dim=2, block_tokens=1)


def anonymous_bytes() -> int:
    """Pages of the mapped files are the kernel's cache, which it takes back at will, so they do not count."""
    gc.collect()
    return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def overhead() -> None:
    """The pool is just above a power of two, where an allocator that rounds up would double it."""
    kv, pool = real_kv(), GIB + 8 * MIB
    out = torch.ones_like(kv)
    before = anonymous_bytes()
    warm_up()
    compiler, peak = anonymous_bytes() - before, 0
    with tempfile.TemporaryDirectory() as folder, KVStore(LAYOUT, folder, host=pool, disk="2GiB") as store:
        for number in range(40):
            store.put(tokens_named(number), kv)
            require(store.load(tokens_named(max(0, number - 15)), out=out).tokens == 4096, "a hit")
            peak = max(peak, anonymous_bytes() - before)
        require(store.stats().tiers["host"].used_bytes > 0.99 * pool, "a full pool")
    report("MiB beyond the host pool", (peak - pool) / MIB, at_most=STATED_OVERHEAD_MIB)
    report("of which numba's runtime, MiB", compiler / MIB)


def index(folder: str, fill: bool) -> None:
    """Blocks of 8 bytes, so that nearly all the growth is index."""
    kv = torch.zeros(1, 2, 100, 1, 2, dtype=torch.bfloat16)
    warm_up()
    before = anonymous_bytes()
    with KVStore(TINY, folder, host=BLOCKS * TINY.block_bytes, disk="2GiB") as store:
        for number in range(BLOCKS // 100 if fill else 0):
            store.put(tokens_named(number, 100), kv)
            if number % 100 == 0:
                store.flush()
        store.flush()
        tiers = store.stats().tiers
        require((tiers["host"].blocks, tiers["disk"].blocks) == (BLOCKS * fill, BLOCKS), "a million blocks")
        grown = anonymous_bytes() - before - tiers["host"].used_bytes
    report(f"index bytes a block, {'in host and on disk' if fill else 'after reopening'}", grown / BLOCKS, at_most=400)


def main() -> None:
    real_kv()
    with tempfile.TemporaryDirectory() as folder:
        for work, *args in ((overhead,), (index, folder, True), (index, folder, False)):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                pool.submit(work, *args).result()
