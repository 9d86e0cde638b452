"""A client's connections to a daemon, one for each call in progress, and its mapping of the daemon's memory."""

import contextlib
import logging
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tierkv.clock import Deadline
from tierkv.daemon.channel import VERSION, Channel, outcome
from tierkv.daemon.clients import introduction
from tierkv.daemon.packing import Row
from tierkv.errors import ClosedError, ConfigError, InputError, ServiceError
from tierkv.host.arena import HostArena
from tierkv.sizes import MIB

_log = logging.getLogger("tierkv")
REST_SECONDS = 1.0
_ENDING_SECONDS = 60  # To unmap hundreds of gigabytes.
_WARMING_BYTES = 64 * MIB

Copier = Callable[[torch.Tensor, int, list[Row]], bool]  # Given the arena, the tokens of the hit, and a batch.


def map_memory(channel: Channel, seconds: float, *worker: object) -> tuple[HostArena, int]:
    """The daemon's arena, of which nothing is mapped in yet, and the bytes of it that are in use."""
    channel.call(seconds, "memory", *worker)
    arena = HostArena(0, address=channel.take_descriptor())
    return arena, outcome(channel.receive(Deadline(seconds)))


def follow_growth(channel: Channel, arena: HostArena, nbytes: int) -> Iterator[int]:
    """Maps in the arena's pages, and gives its bytes each time that it has all. It ends when the channel does."""
    with contextlib.suppress(OSError):
        while True:
            while arena.nbytes < nbytes:
                if not channel.is_quiet():
                    return
                arena.grow(min(nbytes, arena.nbytes + _WARMING_BYTES))
            yield nbytes
            nbytes = channel.call(math.inf, "await_growth", nbytes)


class _Memory:
    """It lets go of the arena when the daemon has gone. Else a dead daemon's memory would stay beside its heir's."""

    def __init__(self, channel: Channel, daemon: str, seconds: float) -> None:
        self.daemon, self._channel = daemon, channel
        arena, nbytes = map_memory(channel, seconds)
        self.arena: HostArena | None = arena
        self._thread = threading.Thread(target=self._watch, args=(nbytes,), name="tierkv-memory", daemon=True)
        self._thread.start()
        self._pid = os.getpid()

    def _watch(self, nbytes: int) -> None:
        assert self.arena is not None
        for _ in follow_growth(self._channel, self.arena, nbytes):
            pass
        self.arena = None
        self._channel.close()

    def close(self) -> None:
        if self._pid == os.getpid() and self._thread is not threading.current_thread():
            self._channel.cut()
            self._thread.join(_ENDING_SECONDS)


class Pool:
    def __init__(
        self, dial: Callable[[], Channel], layout: object, options: dict[str, bool], timeout: float, name: str = ""
    ) -> None:
        """With a `name`, the daemon lists it among its clients."""
        self._dial, self._layout, self._options, self.timeout, self._name = dial, layout, options, timeout, name
        self._is_closed = self._is_warned = False
        self._start()

    def _start(self) -> None:
        self._pid, self._mapping = os.getpid(), threading.Lock()
        self._hello = VERSION, self._layout, {**self._options, "client": self._name and introduction(self._name)}
        self._idle: list[tuple[Channel, str]] = []
        self._memory: _Memory | None = None
        self._rest: Deadline | None = None

    @property
    def is_resting(self) -> bool:
        """Whether a call has just timed out, so that others should not wait too."""
        return bool(self._rest and self._rest.left)

    def _open(self) -> tuple[Channel, str]:
        channel = self._dial()
        try:
            return channel, channel.call(self.timeout, "hello", *self._hello)["id"]
        except BaseException:
            channel.close()
            raise

    def _take(self) -> tuple[Channel, str]:
        if self._is_closed:
            raise ClosedError("The store is closed.")
        if self._pid != os.getpid():
            self._start()
        while True:
            try:
                channel, daemon = self._idle.pop()
            except IndexError:
                return self._open()
            if channel.is_quiet():
                return channel, daemon
            channel.close()

    def _arena(self, daemon: str) -> torch.Tensor:
        with self._mapping:
            if not (self._memory and self._memory.daemon == daemon and self._memory.arena):
                self._memory = _Memory(*self._open(), self.timeout)
                # At exit too: a thread that frees a tensor while Python is exiting aborts the process.
                weakref.finalize(self, self._memory.close)
            if self._memory.daemon != daemon or not (arena := self._memory.arena):
                raise ConnectionResetError("it has been replaced")
            return arena.tensor

    def call(self, name: str, *arguments: object, seconds: float | None = None, copy: Copier | None = None) -> Any:
        """`seconds` is for each of the daemon's messages. It may ask for copies before it answers."""
        channel, deadline = None, Deadline(self.timeout if seconds is None else seconds)
        try:
            channel, daemon = self._take()
            try:
                channel.send([True, name, *arguments], deadline)
            except (TypeError, ValueError) as error:
                raise InputError(f"An argument of {name} is of the wrong kind: {error}") from None
            while (answer := channel.receive(deadline))[0] == "copy" and copy:
                ok = copy(self._arena(daemon), *answer[1])
                deadline.renew()
                channel.send(ok, deadline)
            self._idle.append((channel, daemon))
            channel, self._rest, self._is_warned = None, None, False
        except OSError as error:
            self._rest = Deadline(REST_SECONDS) if isinstance(error, TimeoutError) else None
            raise ServiceError(f"No answer from the daemon: {error}.") from None
        finally:
            if channel:  # The daemon takes back what it lent on it.
                channel.close()
        if answer[0] == ClosedError.__name__:
            raise ServiceError("The daemon is stopping.")
        return outcome(answer)

    def attempt(self, name: str, *arguments: object, seconds: float | None = None, copy: Copier | None = None) -> Any:
        """None if the daemon cannot answer now."""
        try:
            return None if self.is_resting else self.call(name, *arguments, seconds=seconds, copy=copy)
        except (ServiceError, ConfigError) as error:
            if not self._is_warned:
                _log.warning("The cache gives misses until its daemon is back. %s", error)
            self._is_warned = True
            return None

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop()[0].close()
        if self._memory:
            self._memory.close()
