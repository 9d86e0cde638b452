"""Threads that encode and decode."""

import contextlib
import mmap
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from tierkv.disk.codec import Codec
from tierkv.native.jit import Bytes
from tierkv.sizes import HUGE_PAGE

_Result = TypeVar("_Result")


class Scratch:
    """Memory that is used again and again, and starts at a page. Into huge pages a direct read is much faster."""

    def __init__(self) -> None:
        self._memory: Bytes = np.empty(0, np.uint8)

    def __call__(self, nbytes: int) -> Bytes:
        if self._memory.size < nbytes:
            size = nbytes + (-nbytes % HUGE_PAGE if nbytes > HUGE_PAGE // 8 else 0)
            mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(OSError):
                mapping.madvise(mmap.MADV_HUGEPAGE)
            self._memory = np.frombuffer(mapping, np.uint8)
        return self._memory[:nbytes]


class Slots:
    """A `Scratch` for each of some threads. Small ones lie side by side, and share their huge pages."""

    def __init__(self, count: int) -> None:
        self._memory: Bytes = np.empty((count, 0), np.uint8)
        self._large = [Scratch() for _ in range(count)]

    def __call__(self, number: int, nbytes: int) -> Bytes:
        """A thread that outgrows its slot makes new ones. The others keep the old for as long as they use them."""
        if nbytes >= HUGE_PAGE:
            return self._large[number](nbytes)
        if (memory := self._memory).shape[1] < nbytes:
            size = nbytes + nbytes // 32
            size += -size % mmap.PAGESIZE
            memory = self._memory = Scratch()(len(memory) * size).reshape(-1, size)
        return memory[number, :nbytes]


class Bench:
    """What a worker thread keeps from job to job."""

    def __init__(self, number: int = 0) -> None:
        self.number = number
        self.codec, self.scratch = Codec(), Scratch()


class Workers:
    """Daemon threads, unlike the standard pool's: one that is stuck on a dead disk must not stop the process exiting.

    Each job holds leases on its blocks, and the windows of loads and writes bound those, and so the queue.
    """

    def __init__(self, name: str, count: int) -> None:
        self.count = count
        self._jobs: queue.SimpleQueue[tuple[Callable[[Bench], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, args=(Bench(number),), name=f"tierkv-{name}", daemon=True)
            for number in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Callable[[Bench], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        self._jobs.put((job, future))
        return future

    def _work(self, bench: Bench) -> None:
        while item := self._jobs.get():
            try:
                if item[1].set_running_or_notify_cancel():
                    item[1].set_result(item[0](bench))
            except BaseException as error:  # No thread may die of a job: its future would never end.
                item[1].set_exception(error)
            del item

    def close(self, timeout: float) -> bool:
        """Lets the queued jobs finish, and says whether the threads have ended."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(timeout / len(self._threads))
        return not any(thread.is_alive() for thread in self._threads)
