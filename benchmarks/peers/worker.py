"""Runs in a contender's environment, and times what it is asked to. Calls and answers are pickles on a socket."""

import contextlib
import ctypes
import gc
import importlib
import mmap
import os
import random
import statistics
import sys
import time
import traceback
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.measuring import require, timed
from benchmarks.peers.caches import Cache, Setup

_CORES = sorted(os.sched_getaffinity(0))


def mapped_tensor(descriptor: int, shape: tuple[int, ...]) -> torch.Tensor:
    mapping = mmap.mmap(descriptor, 0, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
    return torch.frombuffer(mapping, dtype=torch.bfloat16).view(shape)


def prompt(number: int, length: int) -> list[int]:
    """Ids from a vocabulary of Llama's size, each an object of its own, as a tokenizer gives them."""
    return random.Random(number).choices(range(128_000), k=length)


def _bytes_read() -> int:
    """From the device, by this process."""
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["read_bytes"])


def _read_directly(path: str) -> None:
    with open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as file, mmap.mmap(-1, 2**22) as buffer:
        while file.readinto(buffer):
            pass


def _evict_pages(setup: Setup) -> None:
    """The kernel keeps the pages that a process has mapped, as LMDB's are, so those are let go first."""
    madvise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f"{setup.folder}/" in line and line.split()[1].endswith("s"):
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    for path in setup.files():
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:  # Some evict in the background.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _bind_threads(apart: bool) -> None:
    """On a busy machine the kernel may leave both threads of a copy on one core, for some contenders and not others.

    So in host memory the caller has the first core and all other threads the rest. With a disk, none is bound.
    """
    for thread in map(int, os.listdir("/proc/self/task")):
        cores = _CORES if not apart else _CORES[:1] if thread == os.getpid() else _CORES[1:] or _CORES
        with contextlib.suppress(ProcessLookupError):
            os.sched_setaffinity(thread, cores)


class Trials:
    def __init__(self) -> None:
        self._open: dict[str, tuple[Cache, torch.Tensor]] = {}

    def version(self, name: str, module: str, package: str) -> str:
        importlib.import_module(f"benchmarks.peers.caches.{module}")
        return version(package) if package else ""

    def open(self, name: str, module: str, setup: Setup, tensor: str) -> None:
        _bind_threads(apart=False)
        with open(tensor, "r+b") as file:
            kv = mapped_tensor(file.fileno(), setup.shape)
        self._open[name] = importlib.import_module(f"benchmarks.peers.caches.{module}").Adapter(setup), kv
        # As vLLM and SGLang do once started. A full collection of all that torch imports would land in some trial.
        gc.freeze()

    def close(self, name: str) -> None:
        self._open.pop(name)[0].close()
        gc.unfreeze()
        gc.collect()

    def store(self, name: str, number: int) -> tuple[float, float, float]:
        """The seconds that the caller waits, those until all is on the medium, and those of the process's CPU time."""
        cache, kv = self._open[name]
        tokens = prompt(number, kv.shape[2])
        _bind_threads(apart=not cache.setup.folder)
        used, wait = time.process_time(), timed(lambda: cache.store(tokens, kv))
        settling = timed(lambda: (cache.settle(), os.sync())) if cache.setup.folder else 0
        return wait, wait + settling, time.process_time() - used

    def load(self, name: str, number: int, cold: bool) -> tuple[float, float]:
        """The seconds that it takes, and those of the process's CPU time."""
        cache, kv = self._open[name]
        tokens, loaded = prompt(number, kv.shape[2]), []
        if cache.setup.folder:
            cache.forget(tokens)
        if cold:
            os.sync()
            _evict_pages(cache.setup)
        _bind_threads(apart=not cache.setup.folder)
        if cache.setup.ballast:
            _read_directly(cache.setup.ballast)
        before, used = _bytes_read(), time.process_time()
        seconds = timed(lambda: loaded.append(cache.load(tokens, kv)))
        used = time.process_time() - used
        require(loaded == [len(tokens)], f"{name} to load {len(tokens)} tokens, not {loaded[0]}")
        require(not cold or _bytes_read() - before > 0.6 * kv.nbytes, f"{name}'s cold load to read the device")
        return seconds, used

    def code(self, name: str) -> tuple[float, float]:
        cache, kv = self._open[name]
        return cache.code(kv)

    def lookup(self, name: str, number: int, packed: bool) -> float:
        cache, kv = self._open[name]
        tokens = prompt(number, kv.shape[2])
        given = cache.packed(tokens) if packed else tokens
        require(cache.lookup(given) == len(tokens), f"{name} to find every token")
        return statistics.median(timed(lambda: cache.lookup(given)) for _ in range(5))

    def crowd(self, name: str, blocks: int) -> None:
        cache, kv = self._open[name]
        cache.crowd(blocks, kv)

    def tokens_per_byte(self, name: str) -> float:
        cache = self._open[name][0]
        time.sleep(1)  # For evictions in the background.
        return cache.tokens_on_disk() / sum(512 * file.stat().st_blocks for file in cache.setup.files())


def main() -> None:
    connection, trials = Connection(int(sys.argv[1])), Trials()
    try:
        while True:
            method, *arguments = connection.recv()
            try:
                connection.send((getattr(trials, method)(*arguments), None))
            except (Exception, SystemExit):
                connection.send((None, traceback.format_exc()))
    except EOFError:
        os._exit(0)  # Some peers leave threads that never end.


if __name__ == "__main__":
    main()
