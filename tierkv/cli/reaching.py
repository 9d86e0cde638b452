"""A running store: an engine's through its folder, or a service through its URL, with `TIERKV_API_KEY`."""

import contextlib
from typing import Any
from urllib.parse import quote

from tierkv.daemon import control
from tierkv.settings import is_url

_SECONDS, _FLUSH_SECONDS = 30, 150


def call(url: str, method: str, route: str, *body: Any, **options: Any) -> Any:
    from tierkv.client.transport import Transport

    with contextlib.closing(Transport(url, None, _SECONDS, quiet=True)) as transport:
        return transport.call(method, route, *body, **options)


def running_stores(where: str) -> list[str]:
    return [where.rstrip("/")] if is_url(where) else list(map(str, control.running_stores(where)))


def ask(where: str, command: str, **arguments: str) -> Any:
    if not is_url(where):
        return control.ask(where, command, **arguments)
    match command:
        case "pins":
            return call(where, "GET", "/pins")["pins"]
        case "unpin":
            return call(where, "DELETE", f"/pins/{quote(arguments['pin_id'], safe='')}")
        case "flush":
            return call(where, "POST", "/flush", seconds=_FLUSH_SECONDS)
    return call(where, "GET", "/stats")
