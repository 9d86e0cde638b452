"""Four slow drives against one, writing and reading. Each is an image of our own that the kernel throttles.

It needs root. The drives are slow enough that two cores keep four of them busy.
"""

import contextlib
import os
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.measuring import interleaved, report, require, timed
from benchmarks.peers.throttle import Throttle, drive_image
from benchmarks.real_kv import LAYOUT, TOKENS, real_kv, tokens_named
from tierkv import KVStore
from tierkv.sizes import GIB

DRIVES, BYTES_PER_SECOND, COPIES = 4, 10**7, 3


def _store(paths: list[Path], kv: torch.Tensor) -> KVStore:
    return KVStore(LAYOUT, paths, host=2 * kv.nbytes, disk=len(paths) * GIB, timeout=600)


def _write(store: KVStore, kv: torch.Tensor) -> float:
    store.delete(everything=True)
    return timed(lambda: (store.put(tokens_named(0, kv.shape[2]), kv), store.flush(600)))


def _read(store: KVStore, kv: torch.Tensor) -> float:
    tokens, out, loaded = tokens_named(0, kv.shape[2]), torch.zeros_like(kv), []
    store.demote(tokens, to="disk")
    store.flush(600)
    seconds = timed(lambda: loaded.append(store.load(tokens, out=out)))
    require(loaded[0].by_tier["disk"] == len(tokens) and torch.equal(out, kv), "the whole prefix from disk")
    return seconds


def main() -> None:
    kv = real_kv().repeat(1, 1, COPIES, 1, 1)
    with contextlib.ExitStack() as undo:
        folder, mounts = Path(undo.enter_context(tempfile.TemporaryDirectory())), []
        try:
            mounts = [undo.enter_context(drive_image(folder / f"drive-{n}", GIB // 2)) for n in range(DRIVES)]
            throttle = undo.enter_context(Throttle([os.getpid()]))
            for mount in mounts:
                throttle.limit(mount, BYTES_PER_SECOND, writes=True)
        except OSError as error:
            print(f"Skipped. It needs root and control groups: {error}")
            return
        stores = {
            "one": undo.enter_context(_store([mounts[0] / "alone"], kv)),
            "four": undo.enter_context(_store([mount / "together" for mount in mounts], kv)),
        }
        print(f"One prefix of {COPIES * TOKENS:,} tokens, at {BYTES_PER_SECOND / 1e6:.0f} MB/s a drive")
        for name, trial in (("writing", _write), ("reading", _read)):
            seconds = interleaved({key: partial(trial, store, kv) for key, store in stores.items()}, 3, warm=False)
            stored = stores["one"].stats().tiers["disk"].used_bytes
            require(stored / seconds["one"] < 1.1 * BYTES_PER_SECOND, "the throttle to hold")
            report(f"{name}: one drive / its limit", stored / seconds["one"] / BYTES_PER_SECOND)
            report(f"{name}: four drives / one", seconds["one"] / seconds["four"], at_least=3.5)
