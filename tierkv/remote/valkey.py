"""Valkey or Redis, alone or as a cluster. Each call is one pipeline."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tierkv.extras import needs
from tierkv.remote.address import Address

with needs("valkey", "A shared tier on Valkey or Redis"):
    import redis
    from redis.backoff import EqualJitterBackoff, NoBackoff
    from redis.retry import Retry

_Command = Callable[[Any, Any], object]  # Adds the command for one item to a pipeline.
_SCAN_COUNT = 4096
_RETRIES, _FIRST_PAUSE, _LONGEST_PAUSE = 3, 0.01, 0.1


class _Connections:
    """A client that closes when its last user has let go, so that it can be replaced under calls in progress."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.close = weakref.finalize(self, _close, client)
        self.close.atexit = False  # The store flushes at exit, maybe later.


def _close(client: Any) -> None:
    with contextlib.suppress(redis.RedisError):
        client.close()


class Valkey:
    """Every block expires when it has been unused for `idle` seconds, so a `volatile` policy can evict it too."""

    batches: Sequence[int] = (512, 1024, 2048, 4096)
    charges = False

    def __init__(self, address: Address, timeout: float, idle: float) -> None:
        self._idle_ms = max(1, int(idle * 1000))
        self._is_cluster = address.scheme.endswith("+cluster")
        self._connections: _Connections | None = None
        self._is_in_doubt = False
        self._arguments: dict[str, Any] = {
            "host": address.host,
            "port": address.port or 6379,
            "username": address.user or None,
            "password": address.password or None,
            "socket_timeout": timeout,
            "socket_connect_timeout": timeout,
            "protocol": 2,
        }
        if address.scheme.startswith(("valkeys", "rediss")):
            self._arguments |= {"ssl": True, "ssl_check_hostname": True, "ssl_ca_certs": address.options.get("ca")}
        if address.database:
            self._arguments["db"] = address.database

    def _open(self, retries: int) -> _Connections:
        """Starts from the URL. If only that node of a cluster is gone, the client that knows the others goes on."""
        retry = Retry(EqualJitterBackoff(_LONGEST_PAUSE, _FIRST_PAUSE), retries, (redis.ConnectionError,))
        try:
            return _Connections(
                (redis.RedisCluster if self._is_cluster else redis.Redis)(**self._arguments, retry=retry)
            )
        except (redis.RedisError, redis.exceptions.RedisClusterException):
            if self._connections is None:
                raise
            return self._connections

    def _connected(self) -> _Connections:
        """Not at the start, since a cluster's client cannot be made while the cluster is down.

        It is made again after a failure, since the URL's name may now lead to another primary or to other nodes.
        """
        if self._connections is None or self._is_in_doubt:
            self._is_in_doubt = False
            self._connections = self._open(_RETRIES)
        return self._connections

    def _each(self, items: Sequence[Any], command: _Command, aside: _Command | None = None) -> list[Any]:
        """`aside` goes with each command, and may be refused. A primary that was demoted is looked for once more."""

        def send() -> list[Any]:
            connections = self._connected()
            try:
                pipeline = connections.client.pipeline(transaction=False)
                for add in filter(None, (command, aside)):
                    for item in items:
                        add(pipeline, item)
                return [self._checked(answer) for answer in pipeline.execute(raise_on_error=False)[: len(items)]]
            except (redis.OutOfMemoryError, redis.exceptions.NoPermissionError):
                raise
            except Exception:
                if connections is self._connections:
                    self._is_in_doubt = True
                raise

        return Retry(NoBackoff(), 1, (redis.ReadOnlyError,)).call_with_retry(send, lambda _: None)

    def _checked(self, answer: Any) -> Any:
        if isinstance(answer, redis.exceptions.MovedError) and not self._is_cluster:
            raise redis.ResponseError("It is a node of a cluster, so use valkey+cluster://")
        if isinstance(answer, Exception):
            raise answer  # The pipeline's own error would quote the command, and so the block.
        return answer

    def _renew(self, pipeline: Any, name: str) -> None:
        pipeline.pexpire(name, self._idle_ms)

    def refuses(self, error: BaseException) -> bool:
        cause = error.__cause__ or error
        if isinstance(cause, redis.ResponseError) and not isinstance(cause, redis.exceptions.ClusterError):
            return True
        return isinstance(cause, redis.AuthenticationError) or any(
            words in str(error) for words in ("CERTIFICATE_VERIFY_FAILED", "Cluster mode is not enabled")
        )

    def has(self, names: Sequence[str], renew: bool = False) -> list[bool]:
        return list(map(bool, self._each(names, self._renew if renew else lambda to, name: to.exists(name))))

    def get(self, names: Sequence[str], renew: bool = False) -> list[bytes | None]:
        """Not GETEX, which is a write: a replica, or a user who may only read, would get nothing."""
        return self._each(names, lambda to, name: to.get(name), self._renew if renew else None)

    def put(self, items: Sequence[tuple[str, bytes | memoryview]], lasting: bool = False) -> None:
        self._each(items, lambda to, item: to.set(*item, px=None if lasting else self._idle_ms))

    def names(self, start: str) -> Iterator[str]:
        """An old connection may lead to a demoted primary, and a retry may take a cursor to another server.

        Either would leave names out and say nothing. So it has connections of its own, and later calls get new ones.
        """
        connections, self._is_in_doubt = self._open(retries=0), True
        for name in connections.client.scan_iter(f"{start}*", _SCAN_COUNT):
            yield name.decode(errors="replace")

    def delete(self, names: Sequence[str]) -> None:
        self._connections = self._open(_RETRIES)  # As for `names`. Another thread may still be making its new ones.
        self._each(names, lambda to, name: to.unlink(name))

    def close(self) -> None:
        if connections := self._connections:
            connections.close()
