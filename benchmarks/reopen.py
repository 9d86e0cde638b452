"""Opening a folder of a million blocks, against a bare scan of its LMDB keys. The files are in the page cache."""

import gc
import tempfile
from collections import deque
from pathlib import Path

import lmdb
import numpy as np
import torch

from benchmarks.measuring import interleaved, report, require, timed
from tierkv import KVStore, Layout

BLOCKS, RUN = 1_000_000, 1000
TINY = Layout("tiny", layers=1, kv_heads=1, head_dim=2, block_tokens=1)
SIZES = {"host": "8MiB", "disk": "2GiB"}


def fill(folder: str) -> None:
    kv = torch.zeros(1, 2, RUN, 1, 2, dtype=torch.bfloat16)
    with KVStore(TINY, folder, timeout=600, **SIZES) as store:
        for number in range(BLOCKS // RUN):
            store.put([number, *range(RUN - 1)], kv)
            store.flush()


def scan_keys(folder: str) -> None:
    """Every key of both tables, as fast as py-lmdb gives them, and nothing is kept."""
    for path in Path(folder).glob("blocks-*.mdb"):
        with lmdb.open(str(path), subdir=False, readonly=True, lock=False, max_dbs=2) as env:
            for table in (env.open_db(name, create=False) for name in (b"entries", b"pieces")):
                with env.begin(table) as txn:
                    deque(txn.cursor().iternext(values=False), 0)


def reopen(folder: str) -> float:
    stores = []
    gc.collect()
    seconds = timed(lambda: stores.append(KVStore(TINY, folder, **SIZES)))
    with stores[0] as store:
        require(store.stats().tiers["disk"].blocks == BLOCKS, "a million blocks")
        require(store.get([7, *range(RUN - 1)]).shape[2] == RUN, "a hit")
    return seconds


def bare_dict() -> float:
    """The index finds a block through a dict, so no opening can take less than making one."""
    keys, kept = np.frombuffer(np.random.default_rng(0).bytes(16 * BLOCKS), "V16"), []
    return timed(lambda: kept.append(dict(zip(keys.tolist(), range(BLOCKS), strict=True))))


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        fill(folder)
        trials = {"reopen": lambda: reopen(folder), "scan": lambda: timed(lambda: scan_keys(folder)), "dict": bare_dict}
        seconds = interleaved(trials, rounds=5)
    report("seconds to reopen a million blocks", seconds["reopen"])
    report("reopen / scan", seconds["reopen"] / seconds["scan"], at_most=3)
    report("the dict alone / scan", seconds["dict"] / seconds["scan"])
