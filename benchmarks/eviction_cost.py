"""What the adaptive policy, with admission, adds to a hit and to a put that evicts, and the memory of its history."""

import gc
import itertools
import random
import time
import tracemalloc
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.measuring import interleaved, report, require
from benchmarks.real_kv import tokens_named
from tierkv import KVStore, Layout
from tierkv.directory.history import STRETCHES, History, Stage, Visit
from tierkv.keys import Chain, Kind, Prefix
from tierkv.sizes import MIB

# Tiny blocks, so that bookkeeping is all the cost there is and no copy hides it.
LAYOUT = Layout("tiny", layers=1, kv_heads=1, head_dim=2, block_tokens=16)
KV = torch.zeros(1, 2, 1024, 1, 2, dtype=torch.bfloat16)
CALLS = 256  # Enough for each trial to include an update of the estimates.


def taught(eviction: str) -> KVStore:
    """A full store, where some sequences have come back and most have not."""
    store, chance = (
        KVStore(LAYOUT, host=200 * 64 * LAYOUT.block_bytes, eviction=eviction, admission="learned"),
        random.Random(0),
    )
    for number in range(600):
        store.put(tokens_named(chance.choice((number % 50, number)), 1024), KV)
    store.put(tokens_named(0, 1024), KV)
    return store


def calls() -> None:
    stores, fresh = {eviction: taught(eviction) for eviction in ("lru", "adaptive")}, itertools.count(1000)
    hot = tokens_named(0, 1024)

    def trial(call: Callable[[KVStore], int], store: KVStore) -> float:
        start = time.thread_time()
        counts = [call(store) for _ in range(CALLS)]
        require(min(counts) == 1024, "whole hits, and no put to be declined")
        return (time.thread_time() - start) / CALLS

    for name, call in (
        ("get", lambda store: store.load(hot).tokens),
        ("put", lambda store: store.put(tokens_named(next(fresh), 1024), KV)),
    ):
        seconds = interleaved({f"{name}, {kind}": partial(trial, call, store) for kind, store in stores.items()}, 5)
        report(f"{name}, adaptive / LRU", seconds[f"{name}, adaptive"] / seconds[f"{name}, lru"], at_most=1.2)


def memory() -> None:
    chance, kind = random.Random(0), Kind("tiny", "", 1, chained=True)
    tracemalloc.start()
    history = History()
    for _ in range(STRETCHES + 1000):
        keys = chance.randbytes(64 * 16)
        chain = Chain(LAYOUT.groups[0], kind, [keys[at : at + 16] for at in range(0, len(keys), 16)])
        history.record(Visit(Stage.PUT, Prefix((chain,), chain, 16, 1024)), ())
    gc.collect()
    report("MiB of a full history, for sequences of 64 blocks", tracemalloc.get_traced_memory()[0] / MIB)
    tracemalloc.stop()


def main() -> None:
    calls()
    memory()
