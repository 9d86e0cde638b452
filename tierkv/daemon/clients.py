"""Who is connected to a daemon, for the live page."""

import os
import secrets
import socket
import threading
import time
from dataclasses import dataclass
from typing import Any


def introduction(name: str) -> dict[str, Any]:
    """What a client says of itself on each of its connections."""
    return {"id": secrets.token_hex(8), "name": name, "host": socket.gethostname(), "pid": os.getpid()}


@dataclass
class Client:
    id: str
    name: str
    host: str
    pid: int
    model: str
    since: float
    connections: int = 0
    requested_tokens: int = 0
    hit_tokens: int = 0


class Clients:
    """A client is listed while it has a connection."""

    def __init__(self) -> None:
        self._present: dict[str, Client] = {}
        self._lock = threading.Lock()

    def arrive(self, said: dict[str, Any], model: str) -> Client:
        client = Client(str(said["id"]), str(said["name"]), str(said["host"]), int(said["pid"]), model, time.time())
        with self._lock:
            client = self._present.setdefault(client.id, client)
            client.connections += 1
        return client

    def count(self, client: Client | None, requested_tokens: int, hit_tokens: int) -> None:
        if client:
            with self._lock:
                client.requested_tokens += requested_tokens
                client.hit_tokens += hit_tokens

    def leave(self, client: Client) -> None:
        with self._lock:
            client.connections -= 1
            if not client.connections:
                del self._present[client.id]

    def listed(self) -> list[dict[str, Any]]:
        """The first to come is first."""
        with self._lock:
            return [dict(vars(client)) for client in self._present.values()]
