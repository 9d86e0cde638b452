"""Opens one machine's cache for a scheduler: in this process, in front of a service, or in a daemon."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tierkv.client.front import FrontStore
from tierkv.client.wire import layout_to_json
from tierkv.daemon.cache import Cache
from tierkv.daemon.channel import SOCKET_NAME, VERSION, Channel, socket_path
from tierkv.daemon.clients import introduction
from tierkv.daemon.door import Ticket, knock
from tierkv.daemon.line import Dialer, Line, LocalLine, SocketLine
from tierkv.daemon.member import JOINING_SECONDS, Member, NoSocketError, subfolders
from tierkv.daemon.server import Server, bind
from tierkv.daemon.session import Session
from tierkv.daemon.store import DaemonStore
from tierkv.disk.survey import first_model
from tierkv.errors import ConfigError
from tierkv.paged.blocks import Blocks
from tierkv.settings import UNIX, Settings, is_socket, is_url
from tierkv.store.arguments import FLUSH_SECONDS
from tierkv.store.kvstore import KVStore
from tierkv.store.store import open_core

_log = logging.getLogger("tierkv")


class Opened(NamedTuple):
    blocks: Blocks
    store: KVStore | DaemonStore
    lines: Callable[[], Line]  # Gives the present one.


class Opener:
    """`blocks` makes the layout, given whether equal pages are stored once. `once` is None to ask the folder.

    An engine with a `share` keeps its blocks in the subfolder of that name, and by default in the folder's daemon.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        settings: Settings,
        once: bool | None,
        rank_bytes: int,
        undo: contextlib.ExitStack,
        name: str,
    ) -> None:
        self._client = introduction(name)
        self._given, self._settings, self._once, self._rank_bytes, self._undo = given, settings, once, rank_bytes, undo

    def open(
        self, blocks: Callable[[bool], Blocks], share: str | None, in_daemon: bool, or_here: bool = True
    ) -> Opened:
        path, chosen = self._settings.path, blocks(self._once is not False)
        if is_socket(path):
            return self.reach(chosen, partial(Channel.open, socket := socket_path(str(path))), socket)
        if is_url(path):
            return self._run_here(chosen, FrontStore(chosen.layout, **self._given), None)
        if share and path and in_daemon:
            try:
                return self._join(chosen, blocks(False), share)
            except NoSocketError as error:
                if not or_here:
                    raise
                _log.warning("%s The cache runs in the engine's process, and is not shared.", error)
        folders = subfolders(self._settings, share or "") or []
        keys, large = self._settings.encryption_keys, blocks(False)
        chosen = self._stored_form(
            chosen, large, lambda names: next(filter(None, (first_model(one, names, keys) for one in folders)), None)
        )
        given = {**self._given, "path": folders or None}
        store = KVStore(chosen.layout, _core=open_core(chosen.layout, given, shared_arena=True), _owns_core=True)
        return self._run_here(chosen, store, folders[0] / SOCKET_NAME if share and path else None)

    def open_one_of_several(self, blocks: Blocks, share: str | None, door: Ticket | None) -> Opened:
        """That of one of a replica's machines. With no `door` it is this one."""
        if not door:
            return self.open(lambda _: blocks, share, in_daemon=True, or_here=False)
        try:
            channel, socket = knock(door, blocks.layout, JOINING_SECONDS)
        except OSError as error:
            raise ConfigError(f"Cannot reach the worker at {door} for its machine's cache: {error}.") from None
        channel.close()
        return self.reach(blocks, lambda: knock(door, blocks.layout, max(self._settings.timeout, 1))[0], socket, door)

    def _stored_form(self, small: Blocks, large: Blocks, first_of: Callable[[list[str]], str | None]) -> Blocks:
        """Pages that are equal on several ranks are stored once, unless the folder has them with every copy."""
        names = [small.layout.model, large.layout.model]
        if self._once is not None or small.layout == large.layout or first_of(names) != large.layout.model:
            return small
        _log.warning(
            "%s has every rank's copy of pages that are equal on several ranks, and tierkv goes on with that form. "
            "Stop the engine and empty the folder to have them stored once, in %.0f%% of the room.",
            self._settings.path,
            100 * sum(small.filled_bytes) / sum(large.filled_bytes),
        )
        return large

    def _terms(self, blocks: Blocks) -> dict[str, Any]:
        settings, has_own = self._settings, {"retention", "keep_unretained"} & self._given.keys()
        return {
            "filled_bytes": blocks.filled_bytes,
            "step_bytes": self._rank_bytes * blocks.ranks_per_block,
            "retention": [settings.retention, settings.keep_unretained] if has_own else None,
        }

    def _run_here(self, blocks: Blocks, store: KVStore, socket: Path | None) -> Opened:
        self._undo.callback(store.close)
        assert store._core is not None
        cache = Cache(store._core, self._settings.encryption_keys)
        line = LocalLine(Session(cache.core, cache.feed, store._keys, self._terms(blocks), is_remote=False))
        self._undo.callback(line.close)
        if socket:
            try:
                cache.admit(blocks.layout)
                self._undo.callback(Server(bind(socket), socket, cache).close)
            except ConfigError as error:
                _log.warning("Commands such as `tierkv stats` will not reach this cache. %s", error)
        return Opened(blocks, store, lambda: line)

    def _join(self, small: Blocks, large: Blocks, share: str) -> Opened:
        def join(blocks: Blocks) -> Path:
            member = Member(share, self._settings, blocks.layout)
            self._undo.callback(member.leave, FLUSH_SECONDS + self._settings.timeout)
            return member.path

        def first_of(names: list[str]) -> str | None:
            with DaemonStore(dial, small.layout, FLUSH_SECONDS) as store:
                return next(filter(store._pool.call("has_models", names).__contains__, names), None)

        dial = partial(Channel.open, socket := join(small))
        if (chosen := self._stored_form(small, large, first_of)) is not small:
            join(chosen)  # So that its pins are raised.
        return self.reach(chosen, dial, socket)

    def reach(self, blocks: Blocks, dial: Callable[[], Channel], socket: Path, door: Ticket | None = None) -> Opened:
        """`socket` is the daemon's, as that machine's workers see it."""
        timeout, hello = (
            self._settings.timeout,
            (VERSION, layout_to_json(blocks.layout), {"terms": self._terms(blocks), "client": self._client}),
        )

        def open_line() -> SocketLine:
            with contextlib.ExitStack() as undo:
                channel = undo.enter_context(contextlib.closing(dial()))
                line = SocketLine(channel, f"{UNIX}{socket}", channel.call(max(timeout, 1), "hello", *hello), timeout)
                undo.pop_all()
            return line

        self._undo.callback((dialer := Dialer(open_line, f"{socket} on {door.host}" if door else str(socket))).close)
        store = self._undo.enter_context(DaemonStore(dial, blocks.layout, timeout, is_patient=True))
        return Opened(blocks, store, lambda: dialer.line)
