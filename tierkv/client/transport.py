"""HTTP to the service: kept connections, a deadline on every call, and a pause after a failure."""

import contextlib
import http.client
import io
import itertools
import json
import logging
import os
import socket
import ssl
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

from tierkv.client.wire import BINARY, ROOT
from tierkv.errors import ConfigError, DiskError, Error, InputError, PinError, ServiceError
from tierkv.settings import is_seconds, is_url

_log = logging.getLogger("tierkv")
_ERRORS = {kind.__name__: kind for kind in (ConfigError, DiskError, InputError, PinError)}
_LEAST_BYTES_PER_SECOND = 20e6
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_KEPT_CONNECTIONS = 16
_MOST_VIEWS = 1024  # Of one system call.
BUFFER_BYTES = 4096
_LONGEST_SECONDS = 1e6
_MOST_JSON_BYTES = 2**28
_NONSENSE = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

Body = Callable[[], Iterable[bytes | memoryview]]
_Read = TypeVar("_Read")
Reader = Callable[[dict[str, Any]], _Read]


class KeyRefusedError(ServiceError):
    """The service does not know the API key."""


def refusal(url: str, status: int, body: bytes) -> Error:
    """The error that an answer stands for."""
    try:
        error = json.loads(body)["error"]
        return _ERRORS.get(error["type"], KeyRefusedError if status == 401 else ServiceError)(str(error["message"]))
    except _NONSENSE:
        return ServiceError(f"{url} answered {status}, and not as a tierkv service does.")


def key_header(api_key: str | None) -> dict[str, str]:
    key = os.environ.get("TIERKV_API_KEY", "") if api_key is None else api_key
    if not (isinstance(key, str) and key.isascii() and key.isprintable()):
        raise ConfigError("api_key must be printable ASCII text.")
    return {"Authorization": f"Bearer {key}"} if key else {}


class _Timed(io.RawIOBase):
    """A socket for one call. No wait is longer than `seconds`, and more time in all is earned only by moving bytes."""

    def __init__(self, sock: socket.socket, seconds: float) -> None:
        self._sock, self._seconds, self._due = sock, seconds, time.monotonic() + seconds

    def _arm(self) -> None:
        if (left := self._due - time.monotonic()) <= 0:
            raise TimeoutError("timed out")
        self._sock.settimeout(min(left, self._seconds))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._arm()
        count = self._sock.recv_into(buffer)
        self._due += count / _LEAST_BYTES_PER_SECOND
        return count

    def sendall(self, data: bytes | memoryview) -> None:
        self._arm()
        self._sock.sendall(data)
        self._due += len(data) / _LEAST_BYTES_PER_SECOND

    def makefile(self, mode: str) -> io.BufferedReader:
        return io.BufferedReader(self, BUFFER_BYTES)

    def read_scattered(self, views: list[memoryview]) -> int:
        if isinstance(self._sock, ssl.SSLSocket):
            return self.readinto(views[0])
        self._arm()
        count = self._sock.recvmsg_into(views[:_MOST_VIEWS])[0]
        self._due += count / _LEAST_BYTES_PER_SECOND
        return count


def scatter(response: http.client.HTTPResponse, views: list[memoryview]) -> bool:
    """Fills the views, which it uses up, with the next bytes of a body. False if the body ends first."""
    nbytes = sum(map(len, views))
    if len(views) == 1 or (response.length or 0) < nbytes:
        return all(response.readinto(view) == len(view) for view in views)
    buffered = response.fp.read1(len(views[0]))  # Each view is as long as the buffer at least, so this empties it.
    views[0][: len(buffered)], count = buffered, len(buffered)
    while count:
        done = 0
        while done < len(views) and count >= len(views[done]):
            count, done = count - len(views[done]), done + 1
        del views[:done]
        if not views:
            response.length = (response.length or 0) - nbytes
            return True
        views[0] = views[0][count:]
        count = cast(_Timed, response.fp.raw).read_scattered(views)
    return False


class Transport:
    """Safe to call from many threads. Whatever goes wrong on the way is a ServiceError."""

    def __init__(self, url: str, api_key: str | None, timeout: float, quiet: bool = False) -> None:
        try:
            parts = urlsplit(url if is_url(url) and url.isascii() and url.isprintable() and " " not in url else "")
            self._address = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
        except ValueError:
            self._address = "", 0
        if not self._address[0] or "@" in parts.netloc or parts.query:
            raise ConfigError("The service's URL must be like http://127.0.0.1:8000. Give a key as api_key, not in it.")
        if not is_seconds(timeout) or not timeout:
            raise ConfigError(f"timeout must be a positive number of seconds, not {timeout!r}.")
        self.url, self.timeout, self._root = url.rstrip("/"), timeout, parts.path.rstrip("/") + ROOT
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._headers = {"Host": parts.netloc, "Content-Type": BINARY} | key_header(api_key)
        self._idle: list[socket.socket] = []
        self._pid, self._quiet = os.getpid(), quiet
        self._pause = self._retry_at = 0.0

    @property
    def resting(self) -> bool:
        """Whether the last call failed so lately that one which may miss should not wait for another."""
        return time.monotonic() < self._retry_at

    def _connect(self, seconds: float) -> socket.socket:
        sock = socket.create_connection(self._address, min(seconds, self.timeout))
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self._tls.wrap_socket(sock, server_hostname=self._address[0]) if self._tls else sock

    def _kept(self) -> socket.socket | None:
        if self._pid != os.getpid():  # A forked child must not read its parent's answers.
            self._pid, self._idle = os.getpid(), []
        with contextlib.suppress(IndexError):
            return self._idle.pop()
        return None

    def _ask(
        self, method: str, route: str, first: bytes, blocks: tuple[int, Body], seconds: float
    ) -> tuple[socket.socket, http.client.HTTPResponse]:
        headers = self._headers | {"Content-Length": str(len(first) + blocks[0])}
        while True:
            kept = self._kept()
            sock = kept or self._connect(seconds)
            try:
                request = http.client.HTTPConnection(*self._address)
                request.sock = timed = _Timed(sock, seconds)
                with contextlib.suppress(ConnectionError):  # It may have refused early, and have said why.
                    request.request(method, self._root + route, itertools.chain([first], blocks[1]()), headers)
                response = http.client.HTTPResponse(timed)  # type: ignore[arg-type]
                response.begin()
                return sock, response
            except BaseException as error:
                sock.close()
                if not (kept and isinstance(error, ConnectionError | ssl.SSLEOFError)):  # Closed while it was idle.
                    raise

    @contextlib.contextmanager
    def stream(
        self,
        method: str,
        route: str,
        head: Mapping[str, Any] | None = None,
        tokens: bytes = b"",
        blocks: tuple[int, Body] = (0, tuple),
        seconds: float | None = None,
    ) -> Iterator[http.client.HTTPResponse]:
        """Sends a line of JSON, the tokens, and `blocks`: their length, and what yields them."""
        try:
            body = b"" if head is None else json.dumps(head).encode() + b"\n" + tokens
        except TypeError as fault:
            raise InputError(f"An argument cannot be sent to the service: {fault}.") from None
        seconds = min(seconds or self.timeout, _LONGEST_SECONDS)
        with contextlib.ExitStack() as undo:
            try:
                sock, response = self._ask(method, route, body, blocks, seconds)
                undo.callback(sock.close)
                if response.status != 200:
                    error = refusal(self.url, response.status, response.read(2**16))
                    if isinstance(error, ServiceError) and response.status != 429:
                        self._failed(error)
                    raise error
                yield response
            except (OSError, http.client.HTTPException, UnicodeError) as error:
                self._failed(error)
                raise ServiceError(f"No answer from the service at {self.url}: {error}") from None
            if not response.length:  # An answer that broke off does not show that the service is well.
                self._pause = self._retry_at = 0
            if not response.will_close and response.length == 0 and len(self._idle) < _KEPT_CONNECTIONS:
                undo.pop_all()
                self._idle.append(sock)

    def call(self, method: str, route: str, *body: Any, read: Reader[Any] = dict, **options: Any) -> Any:
        """What `read` makes of the answer's JSON. It may trip over whatever a tierkv service would not have said."""
        with self.stream(method, route, *body, **options) as response:
            try:
                if not isinstance(answer := json.loads(response.read(_MOST_JSON_BYTES)), dict):
                    raise TypeError
                return read(answer)
            except _NONSENSE:
                raise http.client.HTTPException("it is not a tierkv service") from None

    def _failed(self, error: Exception) -> None:
        if not (self._pause or self._quiet):
            _log.warning("The service at %s failed (%s). Its blocks are misses until it answers.", self.url, error)
        self._pause = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE)
        # A service that hangs costs a whole timeout at each try, so those are spaced wider.
        self._retry_at = time.monotonic() + self._pause + (self.timeout if isinstance(error, TimeoutError) else 0)

    def close(self) -> None:
        while sock := self._kept():
            sock.close()
