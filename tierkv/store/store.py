"""What every adapter offers, however it names its blocks: pins by id, statistics and closing."""

import atexit
import os
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Self

from tierkv.clock import Deadline
from tierkv.core.core import Core
from tierkv.core.sizing import Sizing
from tierkv.core.stats import gather_stats
from tierkv.errors import ClosedError
from tierkv.expiry import Expiry
from tierkv.keys import KeyMaker
from tierkv.layout import Layout
from tierkv.results import Pin, Stats
from tierkv.settings import Settings
from tierkv.store.arguments import FLUSH_SECONDS, seconds_of


def open_core(layout: Layout, given: Mapping[str, Any], **options: Any) -> Core:
    """A core for one layout. `given` has the user's settings."""
    keys = KeyMaker(layout)
    core = Core(Settings.parse(given), Sizing.of(layout, keys.groups), layout_id=keys.identity, **options)
    core.add_groups(keys.groups)
    return core


class Store:
    def __init__(self, core: Core, is_owner: bool) -> None:
        """Only an owner closes the core."""
        self._core: Core | None = core
        self._is_owner, self._closing, self._pid = is_owner, threading.RLock(), os.getpid()
        if is_owner and core.has_threads:
            atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, uses_device: bool = False) -> AbstractContextManager[Core]:
        if (core := self._core) is None:
            raise ClosedError("The store is closed.")
        return core.call(uses_device)

    def pins(self, *, tenant: str | None = None) -> list[Pin]:
        """The pins of one tenant, or of all."""
        with self._call() as core:
            return core.pins.of_tenant(tenant)

    def get_pin(self, pin_id: str) -> Pin:
        with self._call() as core:
            return core.pins.get(pin_id)

    def extend_pin(self, pin_id: str, expiry: Expiry | None) -> Pin:
        """Gives a pin a new expiry, which counts from now."""
        with self._call() as core:
            return core.pins.extend(pin_id, expiry)

    def unpin(self, pin_id: str) -> None:
        """Ends a pin. Blocks that no other pin covers become the first to spill."""
        with self._call() as core:
            core.pins.remove(pin_id)

    def stats(self) -> Stats:
        with self._call() as core:
            return gather_stats(core)

    def flush(self, timeout: float | None = None) -> None:
        """Waits until all that was stored, and that the disk tier has room for, is on it and in any shared tier."""
        with self._call(uses_device=True) as core:
            core.flush(Deadline(seconds_of(timeout, FLUSH_SECONDS)))

    def close(self, timeout: float | None = None) -> None:
        """Flushes, and frees the memory and the folder. A failing disk is logged, not raised. Runs at exit too."""
        if os.getpid() != self._pid:
            return
        deadline = Deadline(seconds_of(timeout, FLUSH_SECONDS))
        if self._closing.acquire(timeout=deadline.left):
            try:
                core, self._core = self._core, None
                if core and self._is_owner:
                    core.close(deadline)
                    atexit.unregister(self.close)
            finally:
                self._closing.release()
