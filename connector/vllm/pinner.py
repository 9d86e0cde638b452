"""Makes requests' pins and deletions on a thread, since those wait for the disk and a step must not."""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierkv.connector.vllm.wishes import Making, PinWish
from tierkv.daemon.store import DaemonStore
from tierkv.errors import Error, PinError
from tierkv.expiry import Until
from tierkv.keys import digest
from tierkv.paged.machines import EveryMachine
from tierkv.store.kvstore import KVStore

_log = logging.getLogger("tierkv")
_MAX_WAITING = 1024


class Pinner:
    """Ids are hashes that cover the tenant, so a request can neither name nor end another tenant's pin."""

    def __init__(self, store: KVStore | DaemonStore | EveryMachine) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "tierkv-pins")
        self._room = threading.Semaphore(_MAX_WAITING)

    def _later(self, work: Callable[[], object]) -> Future[object]:
        def run() -> object:
            try:
                return work()
            except Error as error:
                _log.warning("A request's pin or deletion has failed: %s", error)
                raise
            finally:
                self._room.release()

        if self._room.acquire(blocking=False):
            return self._thread.submit(run)
        _log.warning("A request's pin is skipped, because %d others are waiting.", _MAX_WAITING)
        (refused := Future[object]()).set_exception(PinError(f"{_MAX_WAITING} other pins are waiting to be made."))
        return refused

    def _identify(self, tokens: NDArray[np.uint32], scope: dict[str, Any], *more: str) -> str:
        whole = tokens[: len(tokens) - len(tokens) % self._store.layout.block_tokens]
        media = sorted(item for item in scope["media"].items() if item[0] < len(whole))
        named = self._store.layout.model, scope["tenant"], scope["adapter"]
        return digest(*named, repr(media), whole.tobytes(), *more).hex()[:24]

    def _pin_stored(self, tokens: NDArray[np.uint32], scope: dict[str, Any], **pin: Any) -> None:
        layout = self._store.layout
        if any(group.reach is not None for group in layout.groups):
            # Windows and states are kept only at some points, so the pin ends at the last of them.
            tokens = tokens[: self._store.lookup(tokens, **scope).tokens]
        self._store.pin(tokens, **pin, **scope)

    def pin(self, tokens: NDArray[np.uint32], scope: dict[str, Any], wish: PinWish) -> Making:
        """Returns the id that the pin will have, and its making. The same wish for the same prefix renews one pin."""
        pin_id = self._identify(tokens, scope, repr(wish.expiry), str(wish.tier))
        options = {"expiry": wish.expiry, "tier": wish.tier, "pin_id": pin_id}
        return pin_id, self._later(lambda: self._pin_stored(tokens, scope, **options))

    def retain(self, tokens: NDArray[np.uint32], scope: dict[str, Any], lease: str, seconds: float) -> None:
        """A lease is a pin for each sequence retained under it. Retaining again never shortens one."""
        pin_id = _lease_prefix(scope["tenant"], lease) + self._identify(tokens, scope)
        until = datetime.now(UTC) + timedelta(seconds=seconds)

        def work() -> None:
            with contextlib.suppress(PinError):
                if (self._store.get_pin(pin_id).expires_at or until) >= until:
                    return
            self._pin_stored(tokens, scope, expiry=Until(until), pin_id=pin_id)

        self._later(work)

    def release(self, tenant: str, lease: str) -> None:
        def work() -> None:
            for pin in self._store.pins(tenant=tenant):
                if pin.id.startswith(_lease_prefix(tenant, lease)):
                    with contextlib.suppress(PinError):
                        self._store.unpin(pin.id)

        self._later(work)

    def delete(self, tenant: str) -> Future[object]:
        """It comes after the pins that were asked for before it, so it ends those too. Its result counts blocks."""
        return self._later(lambda: self._store.delete(tenant=tenant))

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)


def _lease_prefix(tenant: str, lease: str) -> str:
    return f"lease-{digest(tenant, lease).hex()[:24]}-"
