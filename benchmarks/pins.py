"""Lookups, loads and stores with 100,000 sliding pins, against the same store with none."""

import itertools
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.measuring import interleaved, report, require, timed
from benchmarks.real_kv import tokens_named
from tierkv import KVStore, Layout, Sliding

PINS = 100_000
# Tiny blocks, so that bookkeeping is all the cost there is and no copy hides it.
LAYOUT = Layout("tiny", layers=1, kv_heads=1, head_dim=2, block_tokens=16)
KV = torch.zeros(1, 2, 1024, 1, 2, dtype=torch.bfloat16)


def filled(pinned: bool) -> KVStore:
    """Half the pins are on prefixes of their own, and half on the one that the timed calls hit."""
    store = KVStore(LAYOUT, host=(PINS + 2000) * LAYOUT.block_bytes)
    store.put(tokens_named(0, 1024), KV)
    for number in range(1, PINS // 2 + 1):
        store.put(tokens_named(number, 16), KV[:, :, :16])
        for tokens in (tokens_named(number, 16), tokens_named(0, 16)) if pinned else ():
            store.pin(tokens, Sliding(3600 + number))
    for number in range(1000):  # Fills the rest, so that each timed store evicts.
        store.put(tokens_named(PINS + number, 1024), KV)
    store.put(tokens_named(0, 1024), KV)
    return store


def main() -> None:
    stores, fresh, hot = {"none": filled(False), "pins": filled(True)}, itertools.count(2 * PINS), tokens_named(0, 1024)
    calls: dict[str, Callable[[KVStore], int]] = {
        "lookup": lambda store: store.lookup(hot).tokens,
        "get": lambda store: store.load(hot).tokens,
        "put": lambda store: store.put(tokens_named(next(fresh), 1024), KV),
    }

    def trial(call: Callable[[KVStore], int], store: KVStore) -> float:
        return timed(lambda: require(all(call(store) == 1024 for _ in range(100)), "whole hits")) / 100

    for name, call in calls.items():
        seconds = interleaved({f"{name}, {kind}": partial(trial, call, store) for kind, store in stores.items()}, 15)
        report(f"{name} with pins / without", seconds[f"{name}, pins"] / seconds[f"{name}, none"], at_most=1.2)
    require(stores["pins"].stats().pins == PINS, "all the pins to stand")
