"""A running cache: by the folder that its engines were given, by its socket, or by its URL with `TIERKV_API_KEY`."""

import argparse
import contextlib
import os
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from tierkv.daemon.channel import SOCKET_NAME, VERSION, Channel, socket_path
from tierkv.errors import FolderError, InputError, ServiceError
from tierkv.settings import is_socket, is_url

WHERE = "the folder that the engines were given, the daemon's socket, or the service's URL"
_SECONDS, _SLOW_SECONDS = 30, 3600


class Prompt(NamedTuple):
    """A prefix. `tokens` has four bytes for each."""

    layout: Any
    tokens: bytes
    tenant: str | None
    adapter: str


def add_selection(parser: argparse.ArgumentParser) -> None:
    whose = parser.add_mutually_exclusive_group()
    whose.add_argument("--tenant", help="whose blocks (default: the key's own)")
    whose.add_argument("--cache-salt", metavar="SALT", help="the blocks of vLLM's requests with this cache_salt")
    parser.add_argument("--model", help="the model's fingerprint")


class OverHttp:
    def __init__(self, url: str) -> None:
        self.name = url.rstrip("/")

    def _call(self, method: str, route: str, *body: Any, seconds: float = _SECONDS) -> Any:
        from tierkv.client.transport import Transport

        with contextlib.closing(Transport(self.name, None, _SECONDS, quiet=True)) as transport:
            return transport.call(method, route, *body, seconds=seconds)

    def _body(self, prompt: Prompt) -> tuple[dict[str, Any], bytes]:
        return prompt._asdict() | {"tokens": len(prompt.tokens) // 4}, prompt.tokens

    def pins(self) -> Any:
        return self._call("GET", "/pins")["pins"]

    def unpin(self, pin_id: str) -> None:
        self._call("DELETE", f"/pins/{quote(pin_id, safe='')}")

    def flush(self) -> None:
        self._call("POST", "/flush", seconds=_SLOW_SECONDS)

    def stats(self) -> Any:
        return self._call("GET", "/stats")

    def layouts(self) -> Any:
        return self._call("GET", "/layouts")["layouts"]

    def explain(self, prompt: Prompt) -> Any:
        return self._call("POST", "/explain", *self._body(prompt))

    def delete(self, model: str | None, tenant: str | None, salt: str | None, everything: bool) -> int:
        body = _selection(model, tenant, salt) | {"everything": everything}
        return int(self._call("POST", "/delete", body, seconds=_SLOW_SECONDS)["blocks"])

    def resize(self, disk_bytes: int) -> None:
        self._call("POST", "/resize", {"disk": disk_bytes}, seconds=_SLOW_SECONDS)

    def export(self, file: int, prompt: Prompt | None, model: str | None, tenant: str | None, salt: str | None) -> Any:
        import asyncio

        from tierkv.extras import needs

        with needs("service", "`tierkv export` from a URL"):
            from tierkv.client.shipping import export_to
        body = self._body(prompt) if prompt else (_selection(model, tenant, salt), b"")
        return asyncio.run(export_to(file, self.name, *body))


def _selection(model: str | None, tenant: str | None, salt: str | None) -> dict[str, Any]:
    return {"model": model, "tenant": tenant} | ({} if salt is None else {"cache_salt": salt})


class OverSocket:
    def __init__(self, path: Path, name: object) -> None:
        self._path, self.name = path, str(name)

    def _call(self, *call: Any, layout: Any = None, descriptor: int | None = None) -> Any:
        try:
            with contextlib.closing(Channel.open(self._path)) as channel:
                channel.call(_SECONDS, "hello", VERSION, layout, {"only_asks": True})
                return channel.call(_SLOW_SECONDS, *call, descriptor=descriptor)
        except OSError as error:
            raise ServiceError(f"No answer from the cache at {self._path}: {error.strerror or error}.") from None

    def _pack(self, prompt: Prompt) -> Any:
        import numpy as np

        from tierkv.daemon.packing import pack_prompt

        return pack_prompt(np.frombuffer(prompt.tokens, "<u4"), prompt.tenant or "", prompt.adapter)

    def pins(self) -> Any:
        from tierkv.client.wire import expiry_from_json

        pins = self._call("pins")
        return [pin | {"expiry": pin["expiry"] and repr(expiry_from_json(pin["expiry"]))} for pin in pins]

    def unpin(self, pin_id: str) -> None:
        self._call("unpin", pin_id)

    def flush(self) -> None:
        self._call("flush")

    def stats(self) -> Any:
        return self._call("stats")

    def layouts(self) -> Any:
        return self._call("layouts")

    def explain(self, prompt: Prompt) -> Any:
        return self._call("explain", self._pack(prompt), layout=prompt.layout)

    def delete(self, model: str | None, tenant: str | None, salt: str | None, everything: bool) -> int:
        return int(self._call("delete", model, tenant, salt, everything))

    def resize(self, disk_bytes: int) -> None:
        self._call("resize", disk_bytes)

    def export(self, file: int, prompt: Prompt | None, model: str | None, tenant: str | None, salt: str | None) -> Any:
        layout, packed = (prompt.layout, self._pack(prompt)) if prompt else (None, None)
        return self._call("export", packed, model, tenant, salt, layout=layout, descriptor=file)


Reached = OverHttp | OverSocket


def _is_listening(path: Path) -> bool:
    try:
        Channel.open(path).close()
    except (ConnectionRefusedError, FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise FolderError(f"Cannot reach the cache at {path}: {error.strerror or error}.") from None
    return True


def running_caches(where: str) -> list[Reached]:
    """A folder has one daemon, which is named for its first replica. Engines that use none have a cache each."""
    if is_url(where) and not is_socket(where):
        return [OverHttp(where)]
    if is_socket(where) or (root := Path(where).expanduser()).is_socket():
        return [OverSocket(socket_path(where) if is_socket(where) else root, where)]
    own = [path for path in sorted(root.glob(f"*/{SOCKET_NAME}")) if _is_listening(path)]
    found: list[Reached] = [OverSocket(path, path.parent) for path in own]
    if _is_listening(root / SOCKET_NAME):
        shares = [
            path.parent for path in sorted(root.glob("replica*/tierkv.json")) if path.with_name(SOCKET_NAME) not in own
        ]
        found.insert(0, OverSocket(root / SOCKET_NAME, next(iter(shares), root)))
    elif root.name.startswith("replica") and _is_listening(
        shared := Path(os.path.abspath(root)).with_name(SOCKET_NAME)
    ):
        found.append(OverSocket(shared, root))
    if not found:
        raise FolderError(f"No engine is running on {root}. For a folder at rest, use `tierkv inspect`.")
    return found


def running_cache(where: str) -> Reached:
    first, *others = running_caches(where)
    if others:
        raise InputError(f"{where} has {1 + len(others)} caches, each in its engine. Name one, such as {first.name}.")
    return first
