"""One rank's pools and the store behind them. Its methods may raise; the back end turns that into a miss."""

import contextlib
import logging
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import torch

from tierkv.client.options import open_transport, require_welcome
from tierkv.client.pages import RemotePages
from tierkv.connector.sglang.meter import Meter
from tierkv.connector.sglang.options import Options
from tierkv.connector.sglang.pools import Pool
from tierkv.daemon.channel import Channel, socket_path
from tierkv.daemon.member import Member, NoSocketError, subfolders
from tierkv.daemon.store import DaemonStore
from tierkv.errors import ServiceError
from tierkv.keys import digest
from tierkv.layout import Layout
from tierkv.settings import Settings, is_socket, is_url
from tierkv.sizes import MIB
from tierkv.store.named import NamedStore

_log = logging.getLogger("tierkv")
# SGLang has a host tier of its own. This one only has to carry a burst of pages until the disk has them.
_HOST_BYTES = 256 * MIB


class Pages:
    """Each pool is a group of the layout, so all of them share one folder and one cap. The first is the anchor."""

    def __init__(self, pools: Mapping[str, Pool], identity: bytes, options: Options, share: str) -> None:
        self.pools = dict(pools)
        self.reads, self.writes = Meter(), Meter()
        self._groups = {name: number for number, name in enumerate(pools)}
        model = digest(identity, *(pool.identity for pool in pools.values())).hex()
        layout = Layout(f"sglang:{model}", groups=[pool.group for pool in pools.values()])
        self.store = _open(layout, options, share)

    def has(self, name: str, keys: list[str]) -> list[bool]:
        return self.store.has_pages(self._groups[name], keys)

    def load(self, name: str, keys: list[str], indices: torch.Tensor | None) -> int:
        pool = self.pools[name]
        return pool.fill(pool.starts(indices, len(keys)), lambda out: self.get(name, keys, out))

    def save(self, name: str, keys: list[str], indices: torch.Tensor | None, after: str | None, linked: bool) -> int:
        pool = self.pools[name]
        return self.put(name, keys, pool.read(pool.starts(indices, len(keys))), after, linked)

    def get(self, name: str, keys: list[str], out: list[torch.Tensor]) -> int:
        started = time.perf_counter()
        count = self.store.get_pages(self._groups[name], keys, out)
        self.reads.note(count, self.pools[name].group.block_bytes, started)
        return count

    def put(self, name: str, keys: list[str], pages: list[torch.Tensor], after: str | None, linked: bool) -> int:
        started = time.perf_counter()
        count = self.store.put_pages(self._groups[name], keys, pages, after=after, linked=linked)
        self.writes.note(count, self.pools[name].group.block_bytes, started)
        return count


def _open(layout: Layout, options: Options, share: str) -> NamedStore | RemotePages | DaemonStore:
    path = options.settings.path
    if is_socket(path):
        return _reach(socket_path(str(path)), layout, options.settings, share).greeted()
    if is_url(path):
        store = RemotePages(open_transport(options.given), layout)
        with contextlib.suppress(ServiceError):  # An engine may start before its service.
            require_welcome(store)
        return store
    given = {"host": max(_HOST_BYTES, 2 * layout.block_bytes), **options.given}
    if path and options.in_daemon:
        try:
            return _join(layout, Settings.parse(given), share)
        except NoSocketError as error:
            _log.warning("%s The cache runs in the engine's process, and is not shared.", error)
    return NamedStore.open(layout, **given | {"path": subfolders(options.settings, share)})


def _join(layout: Layout, settings: Settings, share: str) -> DaemonStore:
    member = Member(share, settings, layout)
    store = _reach(member.path, layout, settings, share, records=bool(settings.trace))
    store.on_close = member.leave
    return store


def _reach(socket: Path, layout: Layout, settings: Settings, share: str, records: bool = True) -> DaemonStore:
    dial, name = partial(Channel.open, socket), f"SGLang {share}"
    return DaemonStore(dial, layout, settings.timeout, name, records=records, admission=settings.admission)
