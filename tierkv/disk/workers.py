"""Threads that encode and decode."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np

from tierkv.disk.codec import Codec
from tierkv.disk.planes import Bytes

_Result = TypeVar("_Result")


class Bench:
    """What a worker thread keeps from job to job."""

    def __init__(self) -> None:
        self.codec = Codec()
        self._scratch: Bytes = np.empty(0, np.uint8)

    def scratch(self, nbytes: int) -> Bytes:
        if self._scratch.size < nbytes:
            self._scratch = np.empty(nbytes, np.uint8)
        return self._scratch[:nbytes]


class Workers:
    """Daemon threads, unlike the standard pool's: one that is stuck on a dead disk must not stop the process exiting.

    Each job holds a lease on a block's room in memory, and that bounds the queue.
    """

    def __init__(self, name: str, count: int) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[Bench], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._threads = [threading.Thread(target=self._work, name=f"tierkv-{name}", daemon=True) for _ in range(count)]
        for thread in self._threads:
            thread.start()

    def submit(self, job: Callable[[Bench], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        self._jobs.put((job, future))
        return future

    def _work(self) -> None:
        bench = Bench()
        while item := self._jobs.get():
            try:
                item[1].set_result(item[0](bench))
            except Exception as error:
                item[1].set_exception(error)
            del item

    def close(self, timeout: float) -> bool:
        """Lets the queued jobs finish, and says whether the threads have ended."""
        for _ in self._threads:
            self._jobs.put(None)
        for thread in self._threads:
            thread.join(timeout / len(self._threads))
        return not any(thread.is_alive() for thread in self._threads)
