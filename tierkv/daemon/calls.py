"""What one connection can ask of a cache. Each public method is a call, made on the connection's own thread."""

import os
import secrets
import time
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from tierkv.client import wire
from tierkv.clock import Deadline
from tierkv.daemon.cache import Cache
from tierkv.daemon.channel import Channel
from tierkv.daemon.clients import Client
from tierkv.daemon.packing import Runs, pack_batch, split_keys, unpack_prompt
from tierkv.daemon.session import RunLists, Session
from tierkv.directory.matching import Placed
from tierkv.directory.storing import Offer
from tierkv.errors import ClosedError, ConfigError, InputError
from tierkv.keys import Prefix
from tierkv.store.arguments import check_deletion
from tierkv.store.kvstore import KVStore
from tierkv.store.named import NamedStore
from tierkv.store.prefixes import counted_lookup, load_prefix, put_offer
from tierkv.store.store import Store

_DEVICE_SECONDS = 2.0  # A killed worker's socket may close before its driver has stopped its copies.
_GROWTH_SECONDS = 1.0


class Calls:
    def __init__(self, cache: Cache, channel: Channel, is_closing: Callable[[], bool]) -> None:
        self._cache, self._core, self._channel, self._is_closing = cache, cache.core, channel, is_closing
        self._any = Store(cache.core, is_owner=False)
        self._session: Session | None = None
        self._token = ""
        self._client: Client | None = None
        self._held: tuple[Session, bool] | None = None  # For a worker, with whether it has a device.

    def _greet(self, described: dict[str, Any] | None, options: dict[str, Any]) -> dict[str, Any]:
        if described:
            layout = wire.layout_from_json(described)
            if not options.get("only_asks"):
                self._cache.admit(layout)
            self._store, self._named = KVStore(layout, _core=self._core), NamedStore(layout, self._core)
            self._named.records, self._named.admission = options.get("records", True), options.get("admission")
        if terms := options.get("terms"):
            self._session = Session(self._core, self._cache.feed, self._store._keys, terms, is_remote=True)
            self._session._on_tokens = self._count
            self._token = secrets.token_hex(16)
            self._cache.sessions[self._token] = self._session
        if said := options.get("client"):
            self._client = self._cache.clients.arrive(said, self._store.layout.model)
        return {"id": self._cache.id, "pid": os.getpid(), "token": self._token, "has_disk": bool(self._core.disk)}

    def _count(self, requested_tokens: int, hit_tokens: int) -> None:
        self._cache.clients.count(self._client, requested_tokens, hit_tokens)

    def _find(self, name: str) -> Callable[..., Any]:
        found: Callable[..., Any] | None = getattr(self._session or self, name, None)
        if not callable(found) or name.startswith("_") or name in ("close", "hold", "leave"):
            raise InputError(f"The daemon has no call {name!r}.")
        return found

    def _end(self) -> None:
        """The other process has closed the connection, so it makes no more copies."""
        if self._client:
            self._cache.clients.leave(self._client)
        if self._session:
            del self._cache.sessions[self._token]
            self._session.close()
            self._session.leave()
        if self._held:
            session, has_device = self._held
            time.sleep(_DEVICE_SECONDS * (has_device and session.has_lent))
            session.leave()

    # Memory.

    def memory(self, token: str | None = None, has_device: bool = False) -> int:
        """Sends the arena, and gives its bytes. A worker names a session, whose leases then wait for it."""
        if self._core.gpu:
            raise ConfigError("This cache has a GPU tier, which other processes cannot map.")
        if token is not None:
            if self._held or not ((session := self._cache.sessions.get(token)) and session.hold()):
                raise ClosedError("The scheduler has left the daemon.")
            self._held = session, has_device
        self._channel.send([None, None], descriptor=self._core.arena.descriptor)
        return self._core.arena.nbytes

    def await_growth(self, nbytes: int) -> int:
        """Answers when the arena has more bytes than these."""
        while self._core.arena.nbytes <= nbytes:
            if self._channel.await_end(Deadline(_GROWTH_SECONDS)):
                raise ConnectionResetError
        return self._core.arena.nbytes

    def _relay(self, claimed: int, batch: list[Placed]) -> bool:
        """However long the other process takes, the batch stays its own."""
        try:
            self._channel.send(["copy", [claimed, pack_batch(batch)]])
            return self._channel.receive() is True
        except OSError:
            if self._is_closing():
                raise
            self._channel.await_end()
            return False

    # A store by prefix.

    def _prefix(self, packed: list[Any], is_patient: bool = False) -> Prefix:
        tenant, tokens, texts = packed
        prefix = self._store._keys.of_keys(tenant, tokens, list(map(split_keys, texts)))
        self._core.await_arrivals(prefix, lent_too=is_patient)
        return prefix

    def lookup(self, packed: list[Any], is_patient: bool) -> tuple[int, dict[str, int]]:
        """A paged engine's store is patient. It looks only in order to pin, and that is not counted."""
        core, prefix = self._core, self._prefix(packed, is_patient)
        hit = core.lookup(prefix, core.find(prefix)) if is_patient else counted_lookup(core, prefix)
        return hit.tokens, hit.by_tier

    def put(self, packed: list[Any], runs: RunLists, hints: dict[str, Any], timeout: float | None) -> int:
        offer = Offer(self._prefix(packed), list(map(Runs, runs)), **hints)
        with self._core.call() as core:
            return put_offer(core, offer, partial(self._relay, 0), timeout)

    def load(self, packed: list[Any], limit: int | None) -> tuple[int, dict[str, int]]:
        with self._core.call() as core:
            hit = load_prefix(core, self._prefix(packed), limit, lambda claimed: partial(self._relay, claimed))
        self._count(packed[1], hit.tokens)
        return hit.tokens, hit.by_tier

    def explain(self, prompt: dict[str, Any]) -> dict[str, Any]:
        return wire.explanation_to_json(self._store.explain(**unpack_prompt(prompt)))

    def prefetch(self, prompt: dict[str, Any], wait: bool) -> tuple[int, dict[str, int]]:
        hit = self._store.prefetch(**unpack_prompt(prompt), wait=wait)
        return hit.tokens, hit.by_tier

    def demote(self, prompt: dict[str, Any], to: str | None) -> None:
        self._store.demote(**unpack_prompt(prompt), to=to)

    def delete_prefix(self, prompt: dict[str, Any]) -> int:
        return self._store.delete(**unpack_prompt(prompt))

    def pin(self, prompt: dict[str, Any], expiry: Any, tier: str | None, pin_id: str | None) -> dict[str, Any]:
        options: dict[str, Any] = {"expiry": wire.expiry_from_json(expiry), "tier": tier, "pin_id": pin_id}
        return wire.pin_to_json(self._store.pin(**unpack_prompt(prompt) | options))

    # A store of named pages.

    def has_pages(self, group: int, names: list[str]) -> list[bool]:
        self._count(0 if group else len(names) * self._named.layout.groups[0].block_tokens, 0)
        return self._named.has_pages(group, names)

    def get_pages(self, group: int, names: list[str]) -> int:
        count = self._named.get_pages(group, names, partial(self._relay, 0))
        self._count(0, 0 if group else count * self._named.layout.groups[0].block_tokens)
        return count

    def put_pages(self, group: int, names: list[str], after: str | None, linked: bool) -> int:
        return self._named.put_pages(group, names, partial(self._relay, 0), after=after, linked=linked)

    # The whole cache.

    def pins(self, tenant: str | None = None) -> list[dict[str, Any]]:
        return list(map(wire.pin_to_json, self._any.pins(tenant=tenant)))

    def get_pin(self, pin_id: str) -> dict[str, Any]:
        return wire.pin_to_json(self._any.get_pin(pin_id))

    def extend_pin(self, pin_id: str, expiry: Any) -> dict[str, Any]:
        return wire.pin_to_json(self._any.extend_pin(pin_id, wire.expiry_from_json(expiry)))

    def unpin(self, pin_id: str) -> None:
        self._any.unpin(pin_id)

    def stats(self) -> dict[str, Any]:
        return asdict(self._any.stats())

    def flush(self, timeout: float | None = None) -> None:
        self._any.flush(timeout)

    def layouts(self) -> list[dict[str, Any]]:
        return self._cache.layouts()

    def has_models(self, models: list[str]) -> list[str]:
        return sorted(self._cache.catalog.models().intersection(models))

    def delete(self, model: str | None, tenant: str | None, salt: str | None, everything: bool) -> int:
        check_deletion(False, False, tenant if salt is None else "", model, everything)
        return self._cache.delete(model, self._cache.tenants(tenant, salt), salt is not None)

    def reset(self) -> None:
        self._store._reset()

    def resize(self, disk_bytes: int) -> None:
        self._cache.resize(disk_bytes)

    def export(self, prompt: dict[str, Any] | None, model: str | None, tenant: str | None, salt: str | None) -> Any:
        """Writes an archive to the file that came with the call."""
        cache = self._cache
        try:
            with open(self._channel.take_descriptor(), "wb") as file, self._core.call() as core:
                if not prompt:
                    return cache.export(cache.catalog.of_scope(model, set(cache.tenants(tenant, salt))), file)
                core.pull(prefix := self._store._keys.prefix(**unpack_prompt(prompt)))
                return cache.export(cache.catalog.of_prefix(prefix), file)
        except OSError as error:
            raise InputError(f"Cannot write the archive: {error.strerror}.") from None
