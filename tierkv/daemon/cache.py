"""A running core as its socket offers it: the engines on it, and what an operator can do to it."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO

from tierkv.cipher import Keyring
from tierkv.client.wire import layout_to_json
from tierkv.core.catalog import Catalog, Label
from tierkv.core.core import Core
from tierkv.core.feed import Feed
from tierkv.daemon.clients import Clients
from tierkv.daemon.session import Session
from tierkv.errors import InputError
from tierkv.keys import KeyMaker
from tierkv.layout import Layout
from tierkv.sizes import format_size
from tierkv.store.archive import Frames
from tierkv.store.raw import read_keys

_KEPT_LAYOUTS = 256
_QUOTAS_OF_A_CAP = 0.8  # The rest is for the files around the records.


class Cache:
    def __init__(self, core: Core, keys: Sequence[bytes] = (), admit: Callable[[Layout], object] | None = None) -> None:
        """`keys` are those of its encryption. `admit` raises ConfigError for a layout that the core cannot take."""
        self.core, self.catalog, self.feed = core, Catalog(core), Feed(core)
        self.keyring = Keyring(keys) if keys else None
        self.id = secrets.token_hex(8)  # Of this run, and so of its memory.
        self.sessions: dict[str, Session] = {}  # By the token that lets a worker in.
        self.clients = Clients()
        self._admit = admit or (lambda layout: core.add_groups(KeyMaker(layout).groups))
        # A gateway's part in a deletion. It is given the tenants if they are deleted whole, and the count so far.
        self.delete_beyond: Callable[[Sequence[str | None] | None, int], int] = lambda tenants, count: count
        self._layouts: dict[Layout, None] = {}

    def admit(self, layout: Layout) -> None:
        self._admit(layout)
        self._layouts = dict.fromkeys([layout, *self._layouts][:_KEPT_LAYOUTS])

    def layouts(self) -> list[dict[str, Any]]:
        """The latest first."""
        return list(map(layout_to_json, self._layouts))

    def tenants(self, tenant: str | None, salt: str | None) -> list[str | None]:
        """Those that a selection stands for, where None is all. What is given as a tenant may have been a salt."""
        if salt is not None:
            if tenant is not None or not salt:
                raise InputError("Give a tenant or a cache salt, but not both, and no empty salt.")
            return [*self.catalog.salted(salt)]
        return [tenant, *self.catalog.users(tenant), *self.catalog.salted(tenant)] if tenant else [tenant]

    def delete(self, model: str | None, tenants: Sequence[str | None], by_salt: bool) -> int:
        return self.delete_beyond(None if by_salt or model is not None else tenants, self._delete(model, tenants))

    def _delete(self, model: str | None, tenants: Sequence[str | None]) -> int:
        """Each name costs a pass over the index, so a later one that has no blocks here is left out."""
        with self.core.call() as core:
            if core.remote:  # It must be told each name. An account goes last, or its users would be counted twice.
                return sum(core.delete(None, model, tenant) for tenant in reversed(dict.fromkeys(tenants)))
            count, known = core.delete(None, model, tenants[0]), self.catalog.tenants() if tenants[1:] else ()
            return count + sum(core.delete(None, model, tenant) for tenant in set(tenants[1:]) if tenant in known)

    def resize(self, disk_bytes: int) -> None:
        """Tenants' quotas add up to less than the tier, so that none can push out another's blocks. That must hold."""
        quotas = sum(account["quota_bytes"] for account in self.catalog.accounts().values())
        with self.core.call() as core:
            if not core.disk:
                raise InputError("This cache has no disk tier, so there is none to resize.")
            if disk_bytes < min(quotas / _QUOTAS_OF_A_CAP, sum(core.disk.caps.values())):
                raise InputError(
                    f"The tenants' quotas take {format_size(quotas)}. Lower those, and restart the service."
                )
            core.disk.resize(disk_bytes)

    def pack(self, frames: Frames, labels: list[Label]) -> bytes:
        """Blocks as a part of an archive. It leaves out what has gone since it was listed."""
        found = ((label, read_keys(self.core, [(label.key, label.kind.nbytes)])) for label in labels)
        return b"".join(frames.block(label, data) for label, data in found if len(data))

    def export(self, labels: list[Label], file: BinaryIO) -> dict[str, int]:
        frames = Frames.new(self.keyring)
        nbytes = file.write(frames.head) + sum(file.write(self.pack(frames, [label])) for label in labels)
        return {"blocks": frames.count, "bytes": nbytes + file.write(frames.end())}
