"""A CUDA device in host memory that runs queued work late, in a seeded order.

It keeps only the promises that CUDA makes: work runs in order within a stream, and after any event that the stream
waits for. A fake that copied at once would hide every ordering bug.
"""

import contextlib
import ctypes
import random
import threading
import weakref
from collections import deque

import numpy as np
import torch

from tierkv.gpu import device as cuda
from tierkv.native import page_copy

COMPUTE = 0
POISON = 0xEE
LAUNCH_FAILURE = 719


class Marker:
    reached = False


class LateDevice:
    def __init__(self, seed=0):
        self.runtime = self
        self.streams = {COMPUTE: deque()}
        self.events = {}
        self.registered = {}
        self.calls = []  # One example of each runtime call's name and arguments, and every memcpyAsync.
        self.violations = []
        self.failing = {}  # A call's name -> how many more of it succeed before one raises.
        self.status = cuda.SUCCESS  # What the queries report once the device has died.
        self.paused = set()  # Streams that make no progress by themselves.
        self.is_capturing = False
        self.reaches_host = True
        self.takes_pageable = False  # Else a copy of host memory that is not page-locked is a violation.
        self.kernels = []  # The stream of each.
        self.relaxed = set()  # Threads that may call the runtime while another captures.
        self._allocations = {}
        self._handles = iter(range(1, 2**31))
        self._random = random.Random(seed)
        self._lock = threading.RLock()

    # The engine's side.

    def current(self):
        return contextlib.nullcontext()

    def capturing(self):
        return self.is_capturing

    def ignore_captures(self):
        self.relaxed.add(threading.current_thread())

    def compute_stream(self):
        return COMPUTE

    def empty(self, nbytes):
        tensor = torch.zeros(nbytes, dtype=torch.uint8)
        with self._lock:
            self._allocations = {at: kept for at, kept in self._allocations.items() if kept() is not None}
            self._allocations[tensor.data_ptr()] = weakref.ref(tensor.untyped_storage())
        # Torch hands out memory that the last owner's queued kernels have yet to write.
        self.compute(lambda: tensor.fill_(POISON), blocking=False)
        return tensor

    def holds(self, tensor):
        kept = self._allocations.get(tensor.untyped_storage().data_ptr())
        return kept is not None and kept() is not None

    def compute(self, operation, blocking):
        with self._lock:
            self.streams[COMPUTE].append(operation)
            while blocking and self.streams[COMPUTE]:
                self._step(COMPUTE)

    def upload(self, table):
        tensor, values = self.empty(table.nbytes), torch.from_numpy(table.copy()).view(torch.uint8)
        self.compute(lambda: tensor.copy_(values), blocking=False)
        return tensor

    def copy_pages(self, table, grid, stream):
        """Like a real kernel, it has only the table's address."""
        self._enter("copy_pages", stream)
        self.kernels.append(stream)
        address, nbytes = table.data_ptr(), table.nbytes

        def run():
            if not _inside(address, nbytes, self._live()):
                return self.violations.append("a kernel's table was freed before it ran")
            rows = np.frombuffer(ctypes.string_at(address, nbytes), np.int64).copy()
            if rows[0] not in (0, 1):
                return self.violations.append("a kernel ran before its table had arrived")
            reachable = self._live() | (self._locked() if self.reaches_host else {})
            pieces = rows[rows[2] :][: rows[3] * page_copy.PIECE].reshape(-1, page_copy.PIECE)
            if not all(_inside(at, size, reachable) for *_, size, at in pieces):
                return self.violations.append("a kernel ran outside live device memory or page-locked host memory")
            page_copy.copy_pages(rows)

        self.streams[stream].append(run)

    def _live(self):
        return {at: storage.nbytes() for at, kept in self._allocations.items() if (storage := kept()) is not None}

    def _locked(self):
        """To a kernel, page-locked chunks that adjoin are one."""
        joined = {}
        for address, nbytes in sorted(self.registered.items()):
            start = next((at for at, size in joined.items() if at + size == address), address)
            joined[start] = joined.get(start, 0) + nbytes
        return joined

    # The runtime's side.

    def _enter(self, name, *args):
        if (thread := threading.current_thread()) in self.relaxed:
            if name.startswith(("stream", "eventRecord")) and COMPUTE in args:
                self.violations.append(f"{name} was called on the compute stream from the thread {thread.name}")
        elif thread.name.startswith("tierkv"):
            self.violations.append(f"{name} was called from the thread {thread.name}")
        elif self.is_capturing:
            self.violations.append(f"{name} was called during a graph capture")
        if name == "memcpyAsync" or all(name != seen for seen, _ in self.calls):
            self.calls.append((name, args))
        if name in self.failing:
            self.failing[name] -= 1
            if self.failing[name] < 0:
                del self.failing[name]
                raise RuntimeError(f"cudaErrorInvalidValue: injected into {name}")

    def streamCreateWithFlags(self, flags):
        self._enter("streamCreateWithFlags", flags)
        self.streams[stream := next(self._handles)] = deque()
        return stream

    def streamDestroy(self, stream):
        self._enter("streamDestroy", stream)
        del self.streams[stream]

    def streamQuery(self, stream):
        self._enter("streamQuery", stream)
        return self._query(lambda: not self.streams[stream])

    def streamWaitEvent(self, stream, event):
        self._enter("streamWaitEvent", stream, event)
        self.streams[stream].append(("wait", self.events[event]))

    def eventCreateWithFlags(self, flags):
        self._enter("eventCreateWithFlags", flags)
        self.events[event := next(self._handles)] = None
        return event

    def eventDestroy(self, event):
        self._enter("eventDestroy", event)
        del self.events[event]

    def eventRecord(self, event, stream):
        self._enter("eventRecord", event, stream)
        self.events[event] = Marker()
        self.streams[stream].append(("record", self.events[event]))

    def eventQuery(self, event):
        self._enter("eventQuery", event)
        return self._query(lambda: self.events[event].reached)

    def hostRegister(self, address, nbytes, flags):
        self._enter("hostRegister", address, nbytes, flags)
        self.registered[address] = nbytes

    def hostUnregister(self, address):
        self._enter("hostUnregister", address)
        if not self.status and any(work for stream, work in self.streams.items() if stream != COMPUTE):
            self.violations.append("host memory was unregistered with copies queued")
        del self.registered[address]

    def memcpyAsync(self, target, source, nbytes, kind, stream):
        self._enter("memcpyAsync", target, source, nbytes, kind, stream)
        on_device, on_host = (target, source) if kind == cuda.HOST_TO_DEVICE else (source, target)

        overlaps = any(at < on_host + nbytes and on_host < at + size for at, size in self.registered.items())
        is_pageable = self.takes_pageable and not overlaps

        def copy():
            if _inside(on_device, nbytes, self._live()) and (is_pageable or _inside(on_host, nbytes, self.registered)):
                ctypes.memmove(target, source, nbytes)
            else:
                self.violations.append("a copy ran outside live device memory or page-locked host memory")

        self.streams[stream].append(copy)

    def _query(self, done):
        with self._lock:
            if self.status:
                return self.status
            for _ in range(self._random.choice((0, 0, 1, 2, 8))):
                if busy := [stream for stream, work in self.streams.items() if work and stream not in self.paused]:
                    self._step(self._random.choice(busy))
            return cuda.SUCCESS if done() else cuda.NOT_READY

    def _step(self, stream):
        work = self.streams[stream][0]
        if callable(work):
            with torch.inference_mode():  # Whichever thread gets to run it, a kernel may write to any tensor.
                work()
        elif work[0] == "record":
            work[1].reached = True
        elif not work[1].reached:
            return
        self.streams[stream].popleft()


def _inside(address, nbytes, ranges):
    return any(start <= address and address + nbytes <= start + length for start, length in ranges.items())
