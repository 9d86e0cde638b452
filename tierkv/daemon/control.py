"""A Unix socket in the cache folder, through which an operator reaches the store inside a running engine.

Only the engine's own user can connect. A request and its answer are each one line of JSON.
"""

import contextlib
import json
import logging
import os
import socket
import socketserver
import threading
from collections.abc import Iterator
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tierkv.errors import Error, FolderError, InputError
from tierkv.results import Pin

if TYPE_CHECKING:
    from tierkv.store.kvstore import KVStore

_log = logging.getLogger("tierkv")
_NAME = "tierkv.sock"
_MAX_REQUEST_BYTES = 4096
_CLIENT_SECONDS, _SERVER_SECONDS = 5, 150


@contextlib.contextmanager
def _address(folder: Path | str) -> Iterator[str]:
    """A short name for the socket. Its real path may be past the 108 bytes that an address can have."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield f"/proc/self/fd/{descriptor}/{_NAME}"
    finally:
        os.close(descriptor)


def _describe(pin: Pin) -> dict[str, Any]:
    shown = {field.name: getattr(pin, field.name) for field in fields(pin)}
    return shown | {
        "expiry": pin.expiry and repr(pin.expiry),
        "expires_at": pin.expires_at and pin.expires_at.isoformat(),
    }


class ControlServer(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, store: "KVStore", folder: Path) -> None:
        super().__init__("", socketserver.BaseRequestHandler, bind_and_activate=False)
        self._store, self._path = store, folder / _NAME
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._path.unlink(missing_ok=True)
            os.fchmod(self.fileno(), 0o600)
            with _address(folder) as address:
                self.socket.bind(address)
            self.server_activate()
        except OSError as error:
            _log.warning("`tierkv pins` and `tierkv stats` will not reach this store: %s", error)
            self.server_close()
        else:
            threading.Thread(target=self.serve_forever, name="tierkv-control", daemon=True).start()

    def finish_request(self, client: Any, _: object) -> None:
        with contextlib.suppress(OSError), client.makefile("rb") as stream:
            client.settimeout(_CLIENT_SECONDS)
            try:
                answer = {"result": self._do(**json.loads(stream.readline(_MAX_REQUEST_BYTES)))}
            except (Error, ValueError, TypeError, RecursionError) as error:
                answer = {"error": str(error)}
            client.sendall(json.dumps(answer).encode() + b"\n")

    def _do(self, command: str, pin_id: str = "") -> Any:
        match command:
            case "pins":
                return [_describe(pin) for pin in self._store.pins()]
            case "unpin":
                return self._store.unpin(pin_id)
            case "stats":
                return asdict(self._store.stats())
            case "flush":
                return self._store.flush()
        raise InputError(f"There is no command {command!r}.")

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # This wakes the loop, or raises if there is none.
            self.shutdown()
            self._path.unlink()
        self.server_close()


def running_stores(path: str | os.PathLike[str]) -> list[Path]:
    """The folder itself, or those of its replicas, that an engine is now serving from."""
    root, found = Path(path).expanduser(), []
    for folder in (name.parent for name in (*root.glob(_NAME), *sorted(root.glob(f"*/{_NAME}")))):
        with contextlib.suppress(ConnectionRefusedError), _connect(folder):
            found.append(folder)
    if not found:
        raise FolderError(f"No engine is running on {root}. For a folder at rest, use `tierkv inspect`.")
    return found


@contextlib.contextmanager
def _connect(folder: Path | str) -> Iterator[socket.socket]:
    try:
        with socket.socket(socket.AF_UNIX) as connection, _address(folder) as address:
            connection.settimeout(_SERVER_SECONDS)
            connection.connect(address)
            yield connection
    except ConnectionRefusedError:
        raise
    except OSError as error:
        raise FolderError(f"Cannot reach the engine on {folder}: {error}") from None


def ask(folder: Path | str, command: str, **arguments: str) -> Any:
    with (
        contextlib.suppress(ConnectionRefusedError),
        _connect(folder) as connection,
        connection.makefile("rb") as stream,
    ):
        connection.sendall(json.dumps({"command": command, **arguments}).encode() + b"\n")
        if (line := stream.readline()).endswith(b"\n"):
            answer = json.loads(line)
            if "error" in answer:
                raise Error(answer["error"])
            return answer["result"]
    raise FolderError(f"The engine on {folder} has stopped.")
