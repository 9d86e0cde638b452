"""The daemon that engines start for their folder. Its tiers are the sum of their shares, and it ends after the last."""

import contextlib
import logging
import os
import socket
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tierkv.client.wire import layout_from_json
from tierkv.clock import Clock, Deadline
from tierkv.core.core import Core
from tierkv.core.disk import DiskTier
from tierkv.core.recorder import Recorder
from tierkv.core.sizing import Sizing
from tierkv.daemon.cache import Cache
from tierkv.daemon.channel import Channel
from tierkv.daemon.member import identity
from tierkv.daemon.server import Server
from tierkv.disk.folder import Folder
from tierkv.errors import ConfigError, Error, FolderError
from tierkv.keys import KeyMaker
from tierkv.layout import Layout
from tierkv.settings import Settings
from tierkv.sizes import KIB
from tierkv.store.arguments import FLUSH_SECONDS

_log = logging.getLogger("tierkv")
_FIRST_SECONDS = 60  # That it waits for the engine which started it.
_MUST_AGREE = ("encryption_keys", "remote", "max_idle")  # They are promises about where KV goes, and for how long.
_SHOULD_AGREE = ("write", "threads", "timeout", "pin_fraction", "eviction", "codec", "has_disk")
_MOST_UNSENT = 256 * KIB
_MOST_PAGES = 2**22  # In the first share. A page has a 32-bit number, and other shares may follow.


class _Forwarding(logging.Handler):
    """The daemon has no log of its own. Each engine gets its lines, unless it is not reading them."""

    def __init__(self) -> None:
        super().__init__()
        self.channels: set[Channel] = set()
        self._sending = threading.Lock()

    def emit(self, record: logging.LogRecord) -> None:
        for channel in list(self.channels):
            self.say(channel, ["log", [record.levelno, self.format(record)]])

    def say(self, channel: Channel, message: object) -> None:
        with self._sending, contextlib.suppress(OSError):
            if len(channel.unsent) < _MOST_UNSENT:
                channel.queue(message)
            channel.send_some()


class Shares:
    def __init__(self, listener: socket.socket, path: Path, let_go: Callable[[], object]) -> None:
        """`let_go` frees the folder for the next daemon."""
        self.log, self.ended, self._let_go = _Forwarding(), threading.Event(), let_go
        self._turn = threading.Lock()  # One engine joins or leaves at a time.
        self._present = Counter[str]()
        self._shares: dict[str, Settings] = {}
        self._is_ending = False
        self._recorder: Recorder | None = None
        self._address = listener, path

    def run(self) -> None:
        """Until the last engine has left."""
        with self._turn:
            self.server = Server(*self._address, None, self._attend)
        if not self.ended.wait(_FIRST_SECONDS):
            with self._turn:
                if not self._present.total():
                    self._end(None)
        self.ended.wait()

    def stop(self) -> None:
        with self._turn:
            self._end(None)

    @contextlib.contextmanager
    def _taking_turn(self) -> Iterator[None]:
        """An engine that comes too late loses its connection, and starts the next daemon."""
        while not self._turn.acquire(timeout=0.02):
            if self._is_ending:
                raise ConnectionResetError
        try:
            if self._is_ending:
                raise ConnectionResetError
            yield
        finally:
            self._turn.release()

    def _attend(
        self, channel: Channel, name: str, given: dict[str, Any], layout: Any, seen: Any, is_again: bool
    ) -> None:
        """An engine is there until it closes this channel, or dies. `seen` has the identity of each of its folders."""
        with self._taking_turn():
            self.log.channels.add(channel)
            self._present[name] += 1
            try:
                paths = list(map(self._own_name, given["path"], seen))
                self._join(name, Settings.parse(given | {"path": paths}), layout_from_json(layout), is_again)
                refusal = None
            except Exception as error:
                refusal = [type(error).__name__, str(error) if isinstance(error, Error) else repr(error)]
        if not refusal:
            self.log.say(channel, [None, None])
            channel.await_end()
        with self._taking_turn():
            self._present[name] -= 1
            if is_last := not self._present.total():
                self._end(channel)
            cache = self.server.cache
        if cache and not refusal:
            try:
                with cache.core.call() as core:
                    core.flush(Deadline(FLUSH_SECONDS))
            except Error as error:
                _log.warning("An engine is leaving with blocks unwritten. %s", error)
        self.log.channels.discard(channel)
        self.log.say(channel, refusal or [None, None])
        if is_last:
            self.ended.set()
        raise ConnectionResetError

    def _own_name(self, path: str, seen: list[int] | None) -> Path:
        """An engine may know a folder by another name, through a link or in another container."""
        if not seen:
            return Path(path)
        known = [folder for share in self._shares.values() for folder in share.paths]
        for folder in (*known, Path(path)):
            if identity(folder) == seen:
                return folder
        raise ConfigError(
            f"The daemon, which another engine started, does not see the folder {path}. Mount it for both."
        )

    def _join(self, name: str, settings: Settings, layout: Layout, is_again: bool) -> None:
        keys, caps = KeyMaker(layout), _folders(name, settings, is_again)
        Sizing.of(layout, keys.groups).capacities(settings)
        if not self.server.cache:
            self._first = settings
            self.server.cache = Cache(_open(caps, settings, layout), settings.encryption_keys)
        core, known = self.server.cache.core, self._shares.get(name)
        self._compare(settings)
        if known and self._present[name] > 1:
            if (known.host, known.disk) != (settings.host, settings.disk):
                _log.warning("Another engine has the share %s, and its host and disk hold for both.", name)
        else:
            shares = self._shares | {name: settings}
            if core.disk and settings.has_disk:
                _add_folders(core.disk, caps)
            core.grow_host(sum(share.host for share in shares.values()))
            self._shares = shares
        self.server.cache.admit(layout)
        if settings.trace and not self._recorder:
            core.recorder = self._recorder = Recorder(settings.trace, Clock())
        core.pins.adopt(keys.identity)

    def _compare(self, settings: Settings) -> None:
        first, advice = self._first, "Give all engines on a folder the same, or give them folders of their own."
        for name in _MUST_AGREE:
            if getattr(first, name) != getattr(settings, name):
                raise ConfigError(f"The daemon of this folder was started with another {name}. {advice}")
        differing = [name for name in _SHOULD_AGREE if getattr(first, name) != getattr(settings, name)]
        differing += ["host"] if settings.host and not first.host else []
        for name in differing:
            _log.warning("The daemon keeps the %s=%r that it was started with. %s", name, getattr(first, name), advice)

    def _end(self, last: Channel | None) -> None:
        if self._is_ending:
            return
        self._is_ending, cache = True, self.server.cache
        try:
            self.server.close(keep=last)
            if cache:
                cache.core.close(Deadline(FLUSH_SECONDS))
            if self._recorder:
                self._recorder.close(self._first.timeout)
        finally:
            self._let_go()
            if not last:
                self.ended.set()


def _folders(name: str, settings: Settings, is_again: bool) -> dict[Path, int | None]:
    """An engine that has outlived a daemon leaves its folders their caps, which an operator may have changed."""
    cap, folders = settings.disk and settings.disk // len(settings.paths), (path / name for path in settings.paths)
    return {folder: None if is_again and os.path.exists(folder / "tierkv.json") else cap for folder in folders}


def _add_folders(disk: DiskTier, caps: dict[Path, int | None]) -> None:
    """Several drives join at once, as a sequence lies across them. One that fails costs only its room."""
    wanted = {path: cap for path, cap in caps.items() if path not in disk.caps or cap not in (None, disk.caps[path])}
    if wanted:
        disk.set_caps(wanted, may_miss=len(caps) - 1)


def _siblings(settings: Settings) -> dict[Path, int | None]:
    """The folders of the other shares. Their blocks may be the heads of this one's, and deletions must reach them."""
    found: dict[Path, int | None] = {}
    for marker in (marker for path in settings.paths for marker in sorted(path.glob("replica*/tierkv.json"))):
        try:
            with contextlib.closing(Folder(marker.parent, False, bool(settings.encryption_keys))) as folder:
                if not folder.in_use:
                    found[marker.parent] = None
        except FolderError as error:
            _log.warning("The daemon leaves out %s. %s", marker.parent, error)
    return found


def _open(caps: dict[Path, int | None], settings: Settings, layout: Layout) -> Core:
    """Other layouts may follow, so its pages are small. Each engine brings its own trace and admission."""
    keys, sizes = KeyMaker(layout), [group.block_bytes for group in layout.groups]
    page = min(max(min(sizes) // 32, 64, settings.host // _MOST_PAGES), 64 * KIB)
    exact = sizes[0] & -sizes[0]  # The largest page that wastes none of such a block.
    page = min(page, exact) if len(set(sizes)) == 1 and exact >= 4 * KIB else page
    sizing = Sizing(1 << page.bit_length() - 1, max(sizes), 0)
    folders = _siblings(settings) | caps if settings.has_disk else None
    options: dict[str, Any] = {"shared_arena": True, "may_grow": True, "layout_id": keys.identity, "folders": folders}
    return Core(replace(settings, trace=None, admission="all"), sizing, **options)
