"""A worker's hold on the host memory of one run of a cache."""

import atexit
import logging
import mmap
import os
import threading

import torch

from tierkv.clock import Deadline
from tierkv.daemon.channel import VERSION, Channel, socket_path
from tierkv.daemon.pool import follow_growth, map_memory
from tierkv.gpu.device import Device
from tierkv.host.arena import HostArena
from tierkv.paged.messages import Arena
from tierkv.paged.page_mover import PageMover
from tierkv.paged.pages import PageTables

_log = logging.getLogger("tierkv")
DEVICE_SECONDS = 60
_DAEMON_SECONDS, _RETRY_SECONDS = 30, 10
_stuck: list[object] = []  # What a device may still be copying to, which must stay mapped and stay lent.


class Attachment:
    """Use `host` and `mover` with the `turn` taken. They are None until the memory is ready, and once it has gone.

    A daemon's memory is attached by a thread, which keeps a connection open for as long as this worker may copy. The
    daemon gives none of the session's room to others until then. When the daemon dies, the thread lets its memory go.
    """

    def __init__(self, arena: Arena, device: Device | None, tables: PageTables, seconds: float) -> None:
        self.turn = threading.Lock()
        self.host: torch.Tensor | None = None
        self.mover: PageMover | None = None
        self._arena, self._device, self._tables = arena, device, tables
        self._channel: Channel | None = None
        self._retry: Deadline | None = None
        self._ready, self._is_closed, self._pid = threading.Event(), False, os.getpid()
        self._thread = threading.Thread(target=self._attend, name="tierkv-memory", daemon=True)
        if arena.session:
            self._thread.start()
            atexit.register(self.close)  # A thread that frees a tensor while Python is exiting aborts the process.
            self._ready.wait(seconds)
        elif arena.address:
            try:
                self._use(HostArena(arena.nbytes, address=arena.address))
            except Exception as error:
                _log.error("This worker cannot use the cache's host memory, so nothing will be cached: %s", error)

    def serves(self, arena: Arena) -> bool:
        is_due = self._retry is not None and not self._retry.left
        return (arena.address, arena.session) == (self._arena.address, self._arena.session) and not is_due

    def _use(self, mapped: HostArena) -> None:
        """At first, and again when it has grown."""
        nbytes, mover = min(mapped.nbytes + -mapped.nbytes % mmap.PAGESIZE, mapped.tensor.numel()), self.mover
        if mover:
            mover.lock_pages(nbytes)
        elif self._device:
            mover = PageMover(self._device, mapped.tensor, self._tables, min(self._arena.step_bytes, nbytes), nbytes)
        with self.turn:
            self.host, self.mover = None if self._is_closed else mapped.tensor, mover

    def _attend(self) -> None:
        try:
            self._channel = channel = Channel.open(socket_path(self._arena.address))
            channel.call(_DAEMON_SECONDS, "hello", VERSION, None, {})
            mapped, nbytes = map_memory(channel, _DAEMON_SECONDS, self._arena.session, bool(self._device))
            if self._device:
                self._device.ignore_captures()
            for _ in () if self._is_closed else follow_growth(channel, mapped, nbytes):
                self._use(mapped)
                self._ready.set()
        except Exception as error:
            _log.warning("This worker cannot use the daemon's memory, so nothing is cached until it can: %s", error)
            self._retry = Deadline(_RETRY_SECONDS)
        finally:
            self._ready.set()
            if self._let_go() and self._channel:
                self._channel.close()

    def _let_go(self) -> bool:
        """False if copies may still be running."""
        with self.turn:
            mover, self.mover, self.host = self.mover, None, None
            if mover and not mover.close(DEVICE_SECONDS):
                _stuck.append((mover, self._channel))
                return False
        return True

    def poll(self) -> None:
        with self.turn:
            if self.mover and self.mover.busy:
                self.mover.poll()

    def close(self, seconds: float = DEVICE_SECONDS) -> None:
        """`seconds` is for the thread to let go of the memory."""
        atexit.unregister(self.close)
        if self._pid != os.getpid():
            return
        with self.turn:
            self._is_closed, self.host = True, None
            is_idle = not self.mover or self.mover.drain(DEVICE_SECONDS)
        if not self._arena.session:
            self._let_go()
        elif is_idle and self._channel:
            self._channel.cut()
            self._thread.join(seconds)
