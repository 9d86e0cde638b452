"""How a scheduler reaches the daemon of another machine: through a port that one of its workers there has opened.

The worker hands each connection on to the daemon, and has no more to do with it. Keys and places cross it, and no KV.
"""

import contextlib
import hmac
import secrets
import socket
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tierkv.client.wire import layout_from_json, layout_to_json
from tierkv.clock import Deadline
from tierkv.daemon.channel import VERSION, Channel, not_for_children
from tierkv.errors import ConfigError, Error
from tierkv.layout import Layout

_SECRET_BYTES, _KNOCK_SECONDS, _MOST_KNOCKING = 32, 10, 64
_PROBE_SECONDS, _PROBES = 10, 6  # A machine that has vanished must not keep its leases.


class Ticket(NamedTuple):
    host: str
    port: int
    secret: bytes

    def __repr__(self) -> str:
        return f"{self.host}:{self.port}"


def _tune(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),
        (socket.TCP_KEEPIDLE, _PROBE_SECONDS),
        (socket.TCP_KEEPINTVL, _PROBE_SECONDS),
        (socket.TCP_USER_TIMEOUT, 1000 * _PROBES * _PROBE_SECONDS),
    ):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def knock(ticket: Ticket, layout: Layout, seconds: float) -> tuple[Channel, Path]:
    """A channel to that machine's daemon, which has yet to hear `hello`, and the daemon's socket there."""
    with contextlib.ExitStack() as undo:
        connection = undo.enter_context(socket.create_connection(ticket[:2], min(seconds, _KNOCK_SECONDS)))
        _tune(connection)
        connection.sendall(ticket.secret)
        path = Path((channel := Channel(connection)).call(seconds, "knock", layout_to_json(layout)))
        undo.pop_all()
    return channel, path


class Door:
    """`locate` gives the daemon's socket, and starts the daemon if need be. It is called until it has once returned."""

    def __init__(self, host: str, locate: Callable[[Layout], Path]) -> None:
        try:
            self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except OSError as error:
            raise ConfigError(f"Cannot open a port on {host} for the scheduler: {error.strerror}.") from None
        not_for_children().add(self._listener)
        self.ticket = Ticket(host, self._listener.getsockname()[1], secrets.token_bytes(_SECRET_BYTES))
        self._locate, self._locating = locate, threading.Lock()
        self._path: Path | None = None
        self._room = threading.Semaphore(_MOST_KNOCKING)
        threading.Thread(target=self._accept, name="tierkv-door", daemon=True).start()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            try:
                connection = self._listener.accept()[0]
            except OSError:
                time.sleep(0.1)
                continue
            if self._room.acquire(blocking=False):
                threading.Thread(target=self._admit, args=(connection,), name="tierkv-door", daemon=True).start()
            else:
                connection.close()

    def _has_secret(self, connection: socket.socket) -> bool:
        given, deadline = b"", Deadline(_KNOCK_SECONDS)
        while len(given) < _SECRET_BYTES and (left := deadline.left):
            connection.settimeout(left)
            if not (more := connection.recv(_SECRET_BYTES - len(given))):
                break
            given += more
        return hmac.compare_digest(given, self.ticket.secret)

    def _admit(self, connection: socket.socket) -> None:
        try:
            with connection, contextlib.suppress(OSError):
                if self._has_secret(connection):
                    _tune(connection)
                    self._hand_over(Channel(connection))
        finally:
            self._room.release()

    def _hand_over(self, channel: Channel) -> None:
        layout = channel.receive(Deadline(_KNOCK_SECONDS))[2]
        try:
            with self._locating:
                path = self._path = self._path or self._locate(layout_from_json(layout))
        except Error as error:
            return channel.send([type(error).__name__, f"On {self.ticket.host}: {error}"])
        channel.send([None, str(path)])
        with contextlib.closing(Channel.open(path)) as daemon, contextlib.suppress(Error):
            daemon.call(_KNOCK_SECONDS, "take", VERSION, descriptor=channel.socket.fileno())

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
