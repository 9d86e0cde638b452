"""One set of tiers for every model and tenant."""

import asyncio
import contextlib
import json
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar

from tierkv.clock import Deadline
from tierkv.core.core import Core
from tierkv.core.sizing import Sizing
from tierkv.daemon.cache import Cache
from tierkv.directory.quotas import Quota
from tierkv.disk.budget import Budget
from tierkv.disk.folder import Folder
from tierkv.errors import ConfigError, FolderError, PinError
from tierkv.expiry import Expiry
from tierkv.gpu.device import Device
from tierkv.keys import KeyMaker, Tokens
from tierkv.layout import Layout
from tierkv.results import Pin
from tierkv.service.buffers import Allowance, Buffers
from tierkv.service.callers import Caller
from tierkv.service.questions import Shape
from tierkv.service.settings import ServiceSettings
from tierkv.settings import DEFAULT_DISK_BYTES, Settings
from tierkv.sizes import KIB, MIB, format_size
from tierkv.store.kvstore import KVStore
from tierkv.store.named import NamedStore
from tierkv.store.raw import RawStore
from tierkv.store.store import Store

_LARGEST_BLOCK = 64 * MIB
_BLOCKS_A_STEP = 8  # Of the largest. The blocks that end at one multiple of the layout's step travel together.
_KEPT_LAYOUTS = 64  # For each tenant.
_PAGES = 16_384
_SHARED_OUT = 0.9  # Of the last tier. The rest is for records' headers, and for blocks on their way in and out.
_CLOSING_SECONDS = 120

_P = ParamSpec("_P")
_T = TypeVar("_T")


def _recorded_cap(path: Path) -> int:
    with contextlib.suppress(FolderError), contextlib.closing(Folder(path, False, None)) as folder:
        return max(folder.recorded_cap or 0, 0) or DEFAULT_DISK_BYTES
    return DEFAULT_DISK_BYTES


def _disk_bytes(settings: Settings) -> int:
    return sum(map(_recorded_cap, settings.paths)) if settings.disk is None else settings.disk


def _quotas(service: ServiceSettings, room: int) -> dict[str, Quota]:
    """They add up to less than the last tier, so it never has to evict one tenant's blocks for another's."""
    room, tenants = int(room * _SHARED_OUT), service.tenants
    given = [tenant.quota for tenant in tenants.values() if tenant.quota is not None]
    share = (room - sum(given)) // max(1, len(tenants) - len(given))
    if share <= 0 < len(tenants) - len(given):
        raise ConfigError(
            f"The quotas that are given take all of the {format_size(room)} that can be shared out. "
            "Give every tenant a quota, or raise the size of the last tier."
        )
    return {name: Quota(share if t.quota is None else t.quota, t.pins) for name, t in tenants.items()}


class Guest(NamedTuple):
    """One tenant's ways to the blocks of one layout."""

    store: KVStore
    raw: RawStore
    named: NamedStore


class _GatewayStore(KVStore):
    """Its pins count against a tenant's quota, so they are that tenant's to see and to release."""

    def pin(self, tokens: Tokens, expiry: Expiry | None = None, *, pin_id: str | None = None, **options: Any) -> Pin:
        caller = Caller(tenant := options.get("tenant", ""), admin=not tenant)
        try:
            return super().pin(tokens, expiry, pin_id=caller.own_pin(pin_id), **options)
        except PinError as error:
            raise PinError(caller.told(error)) from None


class Hub:
    def __init__(self, service: ServiceSettings, settings: Settings, device: Device | None = None) -> None:
        disk, memory = _disk_bytes(settings), max(settings.gpu, settings.host)
        self.max_block = service.max_block or min(_LARGEST_BLOCK, disk // (8 * len(settings.paths) or 1) or memory)
        page = min(max(1 << (max(memory or disk, _PAGES) // _PAGES).bit_length() - 1, 64), 64 * KIB)
        quotas = _quotas(service, Budget.of(disk, self.max_block).record_bytes if disk else memory)
        self.settings = settings
        sizing, is_mapped = Sizing(page, self.max_block, page), bool(service.socket)
        self.core = Core(settings, sizing, device=device, quotas=quotas, shared_arena=is_mapped)
        self.cache = Cache(self.core, settings.encryption_keys, self._admit)
        self.store = Store(self.core, is_owner=False)  # For calls that name no layout.
        self.catalog = self.cache.catalog
        self.draining = False
        self.buffers = Buffers()
        self.sending, self.receiving = (defaultdict[Caller, Allowance](Allowance) for _ in range(2))
        self._guests = defaultdict[Caller, OrderedDict[Shape, Guest]](OrderedDict)
        # Made only when needed. With a share for each tenant, the admin and the service, none waits for another's.
        self._threads = ThreadPoolExecutor((len(quotas) + 2) * service.max_requests, "tierkv-request")

    def _admit(self, layout: Layout) -> None:
        largest = max(group.block_bytes for group in layout.groups)
        if largest > self.max_block or layout.block_bytes > _BLOCKS_A_STEP * self.max_block:
            raise ConfigError(
                f"This layout has blocks of up to {largest:,} bytes, and {layout.block_bytes:,} bytes to the shortest "
                f"hit. This service takes {self.max_block:,} and {_BLOCKS_A_STEP} times that. "
                "Lower block_tokens, or raise the service's max_block."
            )
        self.core.add_groups(KeyMaker(layout).groups)

    def open_for_gateway(self, layout: Layout) -> KVStore:
        self._admit(layout)
        return _GatewayStore(layout, _core=self.core)

    def guest(self, caller: Caller, shape: Shape) -> Guest:
        """Called from the event loop."""
        guests, core = self._guests[caller], self.core
        if (guest := guests.pop(shape, None)) is None:
            self._admit(layout := shape.layout())
            guest = Guest(KVStore(layout, _core=core), RawStore(layout, core), NamedStore(layout, core, caller.tenant))
        guests[shape] = guest
        if len(guests) > _KEPT_LAYOUTS:
            guests.popitem(last=False)
        return guest

    def shapes(self, caller: Caller) -> list[Shape]:
        """Those that the caller has used lately, or for an admin those that anyone has."""
        chosen = self._guests.values() if caller.admin else [self._guests[caller]]
        mapped = [Shape.model_validate_json(json.dumps(one)) for one in self.cache.layouts() if caller.admin]
        return list(dict.fromkeys([*(shape for guests in chosen for shape in reversed(guests)), *mapped]))

    def tenants(self, caller: Caller, named: str | None, salt: str | None) -> list[str | None]:
        """What a name stands for in a deletion or an export. None is all, and `acme` has `acme/alice`."""
        if caller.admin:
            return self.cache.tenants(named, salt)
        names = self.cache.tenants(named or caller.tenant if salt is None else named, salt)
        return [*dict.fromkeys(caller.scope(name or "") for name in names)]

    def run(self, work: Callable[_P, _T], *args: _P.args, **options: _P.kwargs) -> asyncio.Future[_T]:
        """Starts work that may wait, off the event loop."""
        return asyncio.get_running_loop().run_in_executor(self._threads, partial(work, *args, **options))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self.core.close(Deadline(_CLOSING_SECONDS))
