"""The service from its socket to its last flush."""

import contextlib
import logging
import socket
import ssl
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from tierkv.daemon import server as daemon
from tierkv.errors import ConfigError
from tierkv.gpu.device import Device
from tierkv.service.app import make_app
from tierkv.service.connections import Watched
from tierkv.service.gateway.app import open_gateway
from tierkv.service.hub import Hub
from tierkv.service.meter import SAMPLE_SECONDS
from tierkv.service.settings import AllSettings, ServiceSettings

_DRAIN_SECONDS = 30
_TICKS_A_SECOND = 10  # uvicorn's.


class Server(uvicorn.Server):
    """`listen` returns when a signal, or `should_exit`, has stopped it and the requests in progress have ended."""

    def __init__(self, app: FastAPI, settings: ServiceSettings, listener: socket.socket) -> None:
        config = uvicorn.Config(
            app,
            http=partial(Watched, stall_seconds=settings.stall_seconds),  # type: ignore[arg-type]
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_DRAIN_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
            ssl_certfile=settings.tls_cert,
            ssl_keyfile=settings.tls_key,
        )
        try:
            config.load()
        except (OSError, ssl.SSLError) as error:
            raise ConfigError(f"Cannot use tls_cert={settings.tls_cert!r} and its key: {error}") from None
        super().__init__(config)
        self._state, self._listener = app.state, listener
        self.hub: Hub = app.state.hub
        host, port = listener.getsockname()[:2]
        self.url = f"{'https' if settings.tls_cert else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"

    def listen(self) -> None:
        self.run([self._listener])

    async def on_tick(self, counter: int) -> bool:
        if counter % (SAMPLE_SECONDS * _TICKS_A_SECOND) == 0:
            self._state.meter.history.append(self._state.meter.sample())
            await self.hub.run(self._state.events.hand_out)
        self.hub.draining = await super().on_tick(counter)
        return self.hub.draining


def _is_news(record: logging.LogRecord) -> bool:
    """A load that is cut short is the service's way to report a miss, and no fault."""
    return "without completing response" not in str(record.msg)


def _bind(settings: ServiceSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.bind else socket.AF_INET
    listener = socket.socket(family, proto=socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((settings.bind, settings.port))
    except (OSError, TypeError) as error:
        listener.close()
        raise ConfigError(f"Cannot listen on port {settings.port} of {settings.bind}: {error}") from None
    return listener


@contextlib.contextmanager
def open_server(settings: AllSettings, device: Device | None = None) -> Iterator[Server]:
    """On leaving, it flushes the cache and frees the folder."""
    logging.getLogger("uvicorn.error").addFilter(_is_news)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(_bind(settings.service))
        hub = stack.enter_context(contextlib.closing(Hub(settings.service, settings.store, device)))
        if path_given := settings.service.socket:
            place = Path(path_given).expanduser().absolute()
            stack.callback(
                daemon.Server(daemon.bind(place, int(settings.service.socket_mode, 8)), place, hub.cache).close
            )
        gateway = None
        if settings.gateway.model or settings.gateway.upstream:
            path, keys = next(iter(hub.settings.paths), None), hub.settings.encryption_keys
            gateway = open_gateway(settings.gateway, hub.open_for_gateway, path, keys)
            stack.callback(gateway.close)
        server = Server(make_app(hub, settings.service, gateway), settings.service, listener)
        listener.listen()
        yield server
