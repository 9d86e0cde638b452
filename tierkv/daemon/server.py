"""Listens on a Unix socket, and gives each connection a thread."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tierkv.clock import Deadline
from tierkv.daemon.cache import Cache
from tierkv.daemon.calls import Calls
from tierkv.daemon.channel import VERSION, Channel, not_for_children, short_address
from tierkv.errors import ConfigError, Error, InputError, ServiceError

_log = logging.getLogger("tierkv")
MAX_CONNECTIONS = 4096
_TICK_SECONDS, _CLOSING_SECONDS = 0.5, 10


def bind(path: Path, mode: int = 0o600) -> socket.socket:
    """A listening socket. It takes the place of one that a killed process has left."""
    with contextlib.suppress(OSError), contextlib.closing(Channel.open(path)):
        raise ConfigError(f"Another process is listening on {path}. Stop it, or give another path.")
    listener = socket.socket(socket.AF_UNIX)
    not_for_children().add(listener)
    try:
        path.parent.mkdir(mode=0o700 | (mode & 0o044) * 5 // 4, parents=True, exist_ok=True)
        if path.is_socket():
            path.unlink()
        os.fchmod(listener.fileno(), 0o600)
        with short_address(path) as address:
            listener.bind(address)
        path.chmod(mode)
        listener.listen(MAX_CONNECTIONS)
    except OSError as error:
        listener.close()
        raise ConfigError(f"Cannot listen on {path}: {error.strerror or error}.") from None
    return listener


def _status(path: Path) -> os.stat_result | None:
    with contextlib.suppress(OSError):
        return path.stat()
    return None


class Server:
    """Whoever connects may do anything to the cache, and read all of it.

    A message is [whether it wants an answer, a call's name, its arguments], and an answer is [an error's class or
    null, its message or the value]. The first call is `hello`. Or else it is `join`, whose channel goes to `on_join`,
    or `take`, which hands over a connection that another process has accepted.
    """

    def __init__(
        self, listener: socket.socket, path: Path, cache: Cache | None, on_join: Callable[..., None] | None = None
    ) -> None:
        self.cache, self._listener, self._path, self._on_join = cache, listener, path, on_join
        self._threads: dict[Channel, threading.Thread] = {}
        self._is_closing, self._file = False, _status(path)
        self._accepting = threading.Thread(target=self._accept, name="tierkv-accept", daemon=True)
        self._accepting.start()

    def _accept(self) -> None:
        while not self._is_closing:
            try:
                self._listener.settimeout(_TICK_SECONDS)
                self._start(self._listener.accept()[0])
            except TimeoutError:
                pass
            except OSError:  # It is closing, or out of descriptors.
                time.sleep(0 if self._is_closing else _TICK_SECONDS)
            if self._file and not self._is_closing and not os.path.lexists(self._path):
                self._bind_again(self._file.st_mode & 0o777)
            if cache := self.cache:  # What callers keep going, when there are none.
                cache.feed.hand_out()
                if not cache.core.gpu:
                    cache.core.pump()

    def _bind_again(self, mode: int) -> None:
        """Its folder was deleted. It would go on serving KV that no one could reach it to delete."""
        with contextlib.suppress(ConfigError):
            old, self._listener = self._listener, bind(self._path, mode)
            self._file = _status(self._path)
            old.close()

    def _start(self, connection: socket.socket) -> None:
        channel = Channel(connection)
        try:
            if len(self._threads) >= MAX_CONNECTIONS:
                raise RuntimeError(f"it has {MAX_CONNECTIONS} already")
            thread = threading.Thread(target=self._serve, args=(channel,), name="tierkv-connection", daemon=True)
            self._threads[channel] = thread
            thread.start()
        except RuntimeError as error:
            _log.warning("The daemon refuses a connection: %s", error)
            self._threads.pop(channel, None)
            channel.close()

    def _serve(self, channel: Channel) -> None:
        calls: Calls | None = None
        try:
            while True:
                wants_answer, name, *arguments = channel.receive()
                try:
                    if calls:
                        value = calls._find(name)(*arguments)
                    else:
                        calls, value = self._open(channel, name, *arguments)
                    answer = [None, value]
                except Error as error:
                    answer = [type(error).__name__, str(error)]
                if wants_answer:
                    channel.send(answer)
                elif answer[0]:
                    _log.warning("An engine's call failed: %s", answer[1])
        except Exception as error:
            if not isinstance(error, OSError):
                _log.exception("A connection to the daemon is dropped.")
            with contextlib.suppress(OSError):  # Until it has closed its own end, it may still be copying.
                channel.socket.shutdown(socket.SHUT_WR)
                channel.await_end()
            if calls and not self._is_closing:
                calls._end()
        finally:
            channel.close()
            del self._threads[channel]

    def _open(self, channel: Channel, name: str, version: object = None, *arguments: Any) -> tuple[Calls | None, Any]:
        """What serves the connection from now on, if it has said hello, and the answer."""
        if version != VERSION:
            raise ConfigError(
                f"The daemon speaks version {VERSION} of its protocol, and this tierkv speaks {version}. "
                "Install the same release for both, or stop every engine on the folder so that the daemon ends."
            )
        if name == "join" and self._on_join:
            self._on_join(channel, *arguments)
            return None, None
        if name == "take":
            self._start(socket.socket(fileno=channel.take_descriptor()))
            return None, None
        if name == "join":
            raise ConfigError(f"{self._path} belongs to another process. To use it, give unix://{self._path} as path.")
        if name != "hello":
            raise InputError(f"A connection must begin with hello, not {name!r}.")
        if not self.cache:
            raise ServiceError("The daemon is still opening its folders.")
        calls = Calls(self.cache, channel, lambda: self._is_closing)
        return calls, calls._greet(*arguments)

    def close(self, keep: Channel | None = None) -> None:
        """What is lent stays lent: those who have it may not have noticed, so it must never go to another."""
        if self._is_closing:
            return
        self._is_closing = True
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._accepting.join(_CLOSING_SECONDS)
        with contextlib.suppress(OSError):
            if self._file and os.path.samestat(self._file, self._path.stat()):  # Else it is another daemon's by now.
                self._path.unlink()
        self._listener.close()
        others, deadline = {c: t for c, t in dict(self._threads).items() if c is not keep}, Deadline(_CLOSING_SECONDS)
        for channel in others:
            channel.cut()
        for thread in others.values():
            thread.join(deadline.left)
        self.cache = None
