"""A model's decode steps a second on one core, while the cache writes at full rate on the others.

A thread of the model's process stores, in a store of its own or in a daemon. To tell the cost of the GIL from that of
sharing memory and the processor's cache, the same writes also run wholly in another process.
"""

import contextlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring import interleaved, report, require
from benchmarks.real_kv import LAYOUT, real_kv, tokens_named
from tests.support.service import serve_command
from tierkv import KVStore, connect
from tierkv.cli.demo import DEFAULT_MODEL
from tierkv.connector.transformers.pretrained import load_model

STEPS, PROMPT = 8, 16
OWN, DAEMON, APART = "in a store of its own", "in a daemon", "from another process"


@contextlib.contextmanager
def open_store(where: str) -> Iterator[Any]:
    with tempfile.TemporaryDirectory() as folder:
        if where != DAEMON:
            with KVStore(LAYOUT, folder, host="192MiB", disk="512MiB") as store:
                yield store
            return
        flags = "--path", f"{folder}/cache", "--socket", f"{folder}/socket", "--max-block", "2MiB"
        with serve_command("--host", "192MiB", "--disk", "512MiB", *flags):
            yield connect(f"unix://{folder}/socket", LAYOUT, timeout=30)


def write(commands: Connection, cores: set[int], where: str) -> None:
    """Between each two commands, stores as fast as a full disk tier takes it. Answers with the GB/s."""
    os.sched_setaffinity(0, cores)  # This thread, and those that it starts.
    torch.set_num_threads(1)
    kv, numbers = real_kv(), itertools.count()
    with open_store(where) as store:
        while not store.stats().tiers["disk"].evicted_blocks:
            store.put(tokens_named(next(numbers)), kv)
            store.flush()
        commands.send("full")
        while commands.recv():
            start, puts = time.perf_counter(), 0
            while not commands.poll():
                require(store.put(tokens_named(next(numbers)), kv) == kv.shape[2], "every block stored")
                puts += 1
            store.flush()
            commands.recv()
            commands.send(puts * kv.nbytes / (time.perf_counter() - start) / 1e9)


def clocks() -> tuple[float, float, float]:
    """The time, and how much of it this thread has spent on a core and in the queue for one."""
    queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
    return time.perf_counter(), time.thread_time(), queued


def main() -> None:
    own, *others = sorted(os.sched_getaffinity(0))
    require(others, "a second core")
    real_kv()
    os.sched_setaffinity(0, {own})
    torch.set_num_threads(1)
    model, _ = load_model(DEFAULT_MODEL)
    writers, workers = {}, []
    for name in (OWN, DAEMON, APART):
        kind = multiprocessing.get_context("spawn").Process if name == APART else threading.Thread
        writers[name], theirs = multiprocessing.Pipe()
        workers.append(kind(target=write, args=(theirs, set(others), name), daemon=True))
        workers[-1].start()
        require(writers[name].poll(300) and writers[name].recv(), "the writer to fill its disk tier")
    notes: dict[str, list[tuple[float, ...]]] = {name: [] for name in writers}

    @torch.no_grad()
    def decode(name: str) -> float:
        token = torch.arange(PROMPT)[None]
        cache = model(token, logits_to_keep=1).cache
        if writer := writers.get(name):
            writer.send(True)
        start = clocks()
        for _ in range(STEPS):
            token = model(token[:, -1:], cache=cache).logits.argmax(-1)
        seconds, running, queued = (now - then for now, then in zip(clocks(), start, strict=True))
        if writer:
            writer.send(True)
            notes[name].append((writer.recv(), 1 - (running + queued) / seconds, queued / seconds))
        return seconds

    seconds = interleaved({name: lambda name=name: decode(name) for name in ("idle", *writers)}, rounds=9)
    for writer, worker in zip(writers.values(), workers, strict=True):
        writer.send(False)
        worker.join()
    report("decode steps a second, idle", STEPS / seconds["idle"])
    for name, rounds in notes.items():
        rate, asleep, queued = map(statistics.median, zip(*rounds, strict=True))
        lost = 100 * (1 - seconds["idle"] / seconds[name])
        report(f"{name}, at {rate:.2f} GB/s: steps lost, %", lost, at_most=3 if name == DAEMON else None)
        report("  time asleep, as for the GIL, %", 100 * asleep)
        report("  time queued for the core, which is 0 if it is free, %", 100 * queued)
