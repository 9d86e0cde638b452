"""Messages over a stream socket. Each is JSON after its length, and may bring a file descriptor with it."""

import array
import contextlib
import functools
import json
import os
import select
import socket
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from tierkv import errors
from tierkv.clock import Deadline
from tierkv.settings import UNIX
from tierkv.sizes import KIB, MIB

VERSION = 1
SOCKET_NAME = "tierkv.sock"  # In the folder that an engine was given.
_MOST_BYTES, _READ_BYTES = 256 * MIB, 64 * KIB
_LONGEST_ADDRESS, _FOR_EVER = 100, 2e6  # Bytes and seconds.
_AT_ONCE, _ROOM_FOR_ONE = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL), socket.CMSG_SPACE(4)
_CLOSE_ON_EXEC = int(socket.MSG_CMSG_CLOEXEC)
_encode, _decode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode, json.JSONDecoder().decode


def socket_path(url: str) -> Path:
    if not (path := url[len(UNIX) :]) or "\0" in path:
        raise errors.ConfigError(f"{url!r} names no socket. Give one such as unix:///run/tierkv/tierkv.sock.")
    return Path(path).expanduser().absolute()


@contextlib.contextmanager
def short_address(path: Path) -> Iterator[str]:
    """A socket's real path may be past the 108 bytes that an address can have."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    descriptor = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{path.name}"
    finally:
        os.close(descriptor)


@functools.cache
def not_for_children() -> weakref.WeakSet[Any]:
    """What a forked child closes. With a copy of a socket, it would hide its parent's death from the other end."""
    kept = weakref.WeakSet[Any]()
    os.register_at_fork(after_in_child=lambda: [item.close() for item in list(kept)])
    return kept


def outcome(answer: list[Any]) -> Any:
    """The value in an answer, or else its error, raised."""
    kind, value = answer
    if kind is not None:
        raise getattr(errors, kind, errors.Error)(value)
    return value


class Channel:
    """For one thread at a time, but for `cut`. Its faults are OSError, TimeoutError among them."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        not_for_children().add(connection)
        self.socket, self.unsent = connection, bytearray()
        self._unread, self._descriptor = bytearray(), -1
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)

    @classmethod
    def open(cls, path: Path) -> Self:
        with contextlib.ExitStack() as undo, short_address(path) as address:
            connection = undo.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(1)
            connection.connect(address)
            undo.pop_all()
        return cls(connection)

    def queue(self, message: object) -> None:
        text = _encode(message).encode()
        self.unsent += len(text).to_bytes(4, "little") + text

    def send_some(self) -> None:
        """As much as can go without waiting."""
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent, _AT_ONCE)]
        except BlockingIOError:
            pass

    def send(self, message: object, deadline: Deadline | None = None, descriptor: int | None = None) -> None:
        self.queue(message)
        if descriptor is not None:
            del self.unsent[: socket.send_fds(self.socket, [self.unsent[:1]], [descriptor])]
        self.send_some()
        while self.unsent:
            if not self._await(select.POLLOUT, deadline):
                raise TimeoutError("it takes no messages")
            self.send_some()

    def _await(self, events: int, deadline: Deadline | None) -> bool:
        poller = self._readable
        if events != select.POLLIN:
            (poller := select.poll()).register(self.socket, events)
        return bool(poller.poll(1000 * deadline.left if deadline and deadline.left < _FOR_EVER else None))

    def receive(self, deadline: Deadline | None = None) -> Any:
        """The next message. After a TimeoutError it may be called again."""
        unread = self._unread
        while len(unread) < 4 or len(unread) < (end := 4 + int.from_bytes(unread[:4], "little")):
            if len(unread) >= 4 and int.from_bytes(unread[:4], "little") > _MOST_BYTES:
                raise ConnectionError("it does not speak tierkv's protocol")
            while self.unsent and self._await(select.POLLIN | select.POLLOUT, deadline) and self.is_quiet():
                self.send_some()
            if deadline and not self._await(select.POLLIN, deadline):
                raise TimeoutError("it did not answer in time")
            data, extras, _, _ = self.socket.recvmsg(_READ_BYTES, _ROOM_FOR_ONE, _CLOSE_ON_EXEC)
            for *_, extra in extras:
                for descriptor in array.array("i", extra):
                    self._keep(descriptor)
            if not data:
                raise ConnectionResetError("it has closed the connection")
            unread += data
        text = unread[4:end]
        del unread[:end]
        try:
            return _decode(text.decode())
        except (ValueError, RecursionError):
            raise ConnectionError("it does not speak tierkv's protocol") from None

    def _keep(self, descriptor: int) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
        self._descriptor = descriptor

    def take_descriptor(self) -> int:
        """The one that came with the last message. It is the caller's to close."""
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor < 0:
            raise ConnectionError("a file descriptor did not arrive")
        return descriptor

    def call(self, seconds: float, name: str, *arguments: object, descriptor: int | None = None) -> Any:
        self.send([True, name, *arguments], deadline := Deadline(seconds), descriptor)
        return outcome(self.receive(deadline))

    def await_end(self, deadline: Deadline | None = None) -> bool:
        """Until the other end has gone, or `cut`. It reads nothing, so another thread may go on using the channel."""
        return self._await(select.POLLRDHUP, deadline)

    def is_quiet(self) -> bool:
        """Whether nothing has come, not even the end."""
        return not self._readable.poll(0)

    def cut(self) -> None:
        """Wakes whoever waits on it, at both ends."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._keep(-1)
        self.socket.close()
