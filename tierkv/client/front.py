"""An engine's host memory in front of the service."""

from typing import Any

from tierkv.client.below import Service, SpellingKeys, to_pin
from tierkv.client.options import open_transport
from tierkv.client.store import RemoteStore
from tierkv.expiry import Expiry
from tierkv.keys import Media, Tokens
from tierkv.layout import Layout
from tierkv.results import Pin
from tierkv.store.kvstore import KVStore
from tierkv.store.store import open_core

# The settings that act on that memory.
FRONT_SETTINGS = ("host", "admission", "eviction", "keep_unretained", "max_idle", "retention", "trace")


class FrontStore(KVStore):
    """It reads through and writes behind, as to a shared tier. Its pins are the service's, and outlive the engine."""

    def __init__(self, layout: Layout, path: str, api_key: str | None = None, **settings: Any) -> None:
        self._service = RemoteStore(open_transport({"path": path, "api_key": api_key, **settings}), layout)
        core = open_core(layout, settings, shared_arena=True, below=Service(self._service))
        super().__init__(layout, _core=core, _owns_core=True)
        self._keys = SpellingKeys(layout)

    def pin(
        self,
        tokens: Tokens,
        expiry: Expiry | None = None,
        *,
        tenant: str = "",
        adapter: str = "",
        media: Media | None = None,
        tier: str | None = None,
        pin_id: str | None = None,
    ) -> Pin:
        """First sends what the service lacks of the prefix."""
        with self._call() as core:
            core.push(to_pin(self._prefix(core, tokens, tenant, adapter, media)))
            self.flush(core.timeout)
        return self._service.pin(tokens, expiry, tenant=tenant, adapter=adapter, media=media, tier=tier, pin_id=pin_id)

    def pins(self, *, tenant: str | None = None) -> list[Pin]:
        return self._service.pins(tenant=tenant)

    def get_pin(self, pin_id: str) -> Pin:
        return self._service.get_pin(pin_id)

    def extend_pin(self, pin_id: str, expiry: Expiry | None) -> Pin:
        return self._service.extend_pin(pin_id, expiry)

    def unpin(self, pin_id: str) -> None:
        self._service.unpin(pin_id)
