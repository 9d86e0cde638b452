"""The host's work for each GB that goes to or from a device: runtime calls, and time in tierkv's own code.

The device is a fake whose work is counted and not done. The time of the calls inside CUDA and torch is left out.
"""

import statistics
from collections import Counter
from collections.abc import Callable

import torch

from benchmarks.measuring import report, require, timed
from benchmarks.real_kv import tokens_named
from tests.support.late_device import LateDevice
from tierkv import KVStore, Layout
from tierkv.gpu import device as cuda


class IdleDevice(LateDevice):
    """It works until it has a `counts`, because a store begins by checking its device."""

    counts: Counter[str] | None = None
    copied = 0

    def _enter(self, name, *args):
        if self.counts is not None:
            self.counts[name] += 1

    def empty(self, nbytes):
        """Once it counts, each buffer is the start of one that is never touched, as if from torch's cache."""
        if self.counts is None:
            return super().empty(nbytes)
        return self.untouched[:nbytes]

    def upload(self, table):
        if self.counts is None:
            return super().upload(table)
        self._enter("upload")
        return torch.from_numpy(table.copy())

    def holds(self, tensor):
        return True

    def _query(self, done):
        if self.counts is None:
            return super()._query(done)
        for work in self.streams.values():
            work.clear()
        return cuda.SUCCESS

    def memcpyAsync(self, target, source, nbytes, kind, stream):
        self.copied += nbytes
        super().memcpyAsync(target, source, nbytes, kind, stream)


def _measure(layout: Layout, tokens: int, rounds: int, gpu_tier: bool) -> None:
    nbytes, device = tokens // layout.block_tokens * layout.block_bytes, IdleDevice()
    store = KVStore(layout, gpu=nbytes * gpu_tier, host=nbytes, _device=device)
    device.counts, device.untouched = Counter(), torch.empty(nbytes, dtype=torch.uint8)
    kv = device.empty(nbytes).view(torch.bfloat16).view(layout.groups[0].shape(tokens))
    samples: dict[str, list[tuple[float, int, int]]] = {}

    def trial(name: str, work: Callable[[], object]) -> None:
        device.counts, device.copied = Counter(), 0
        seconds = timed(work)
        require(device.copied == nbytes, f"{name} to copy {nbytes} bytes, not {device.copied}")
        samples.setdefault(name, []).append((seconds, device.counts.total(), device.counts["memcpyAsync"]))

    for number in range(rounds):
        ids = tokens_named(number, tokens)
        if gpu_tier:
            trial("put and spill", lambda ids=ids: (store.put(ids, kv), store.demote(ids), store.flush()))
            trial("prefetch", lambda ids=ids: store.prefetch(ids, wait=True))
        else:
            trial("put to the host", lambda ids=ids: (store.put(ids, kv), store.flush()))
            trial("get from the host", lambda ids=ids: store.get(ids, out=kv))
        store.delete(everything=True)
    store.close()
    for name, values in samples.items():
        seconds, calls, copies = (statistics.median(column) / nbytes * 1e9 for column in zip(*values, strict=True))
        report(f"{name}: runtime calls a GB, {copies:.0f} of them copies", calls)
        report(f"{name}: ms of the host's time a GB", 1000 * seconds)


def host_costs(tokens: int, rounds: int) -> None:
    layout = Layout("8B", layers=32, kv_heads=8, head_dim=128)
    print("The host's share, for Llama-3.1-8B in blocks of 64 tokens. At 50 GB/s the copy of a GB takes 20 ms.")
    for gpu_tier in (False, True):
        _measure(layout, tokens, rounds, gpu_tier)
