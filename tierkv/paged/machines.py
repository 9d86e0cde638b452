"""A replica whose ranks are on several machines. Each machine's daemon has its own ranks' part of every block."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tierkv.client.front import FRONT_SETTINGS
from tierkv.client.options import read_settings
from tierkv.daemon.channel import socket_path
from tierkv.daemon.door import Door
from tierkv.daemon.member import Member
from tierkv.daemon.store import DaemonStore
from tierkv.errors import ConfigError, Error, PinError
from tierkv.keys import Tokens
from tierkv.layout import Layout
from tierkv.paged.messages import Shard, this_machine
from tierkv.results import Hit, Pin
from tierkv.settings import Settings, is_socket, is_url


def has_daemons(settings: Settings, in_daemon: bool) -> bool:
    return is_socket(settings.path) or bool(settings.path and in_daemon and not is_url(settings.path))


def check_daemons(settings: Settings, in_daemon: bool) -> None:
    if not has_daemons(settings, in_daemon):
        raise ConfigError(
            "Ranks on several machines need a daemon on each. Give a folder or unix://SOCKET as path, and leave "
            '"daemon" out. For a cache in memory alone, add "disk": 0.'
        )


def ranks_by_machine(shards: Sequence[Shard], settings: Settings) -> list[list[int]]:
    """A worker with no door must be able to reach the scheduler's own memory, or its daemon's socket."""
    here, machines = this_machine(), dict[str, list[int]]()
    for rank, shard in enumerate(shards):
        is_near = not shard._door and is_socket(settings.path) and shard.machine.split()[:1] == here.split()[:1]
        machines.setdefault(here if is_near else shard.machine, []).append(rank)
    if any(machine != here and not shards[ranks[0]]._door for machine, ranks in machines.items()):
        raise ConfigError("The workers share host memory with the scheduler, so all must run on its machine.")
    return list(machines.values())


class Outpost:
    """For a worker that may be on another machine than its scheduler. `given` is that machine's own settings."""

    def __init__(self, host: str, given: Mapping[str, Any]) -> None:
        self._share = given["_share"]
        self._member: Member | None = None
        own = {name: value for name, value in given.items() if not name.startswith("_")}
        self._settings = read_settings(own, FRONT_SETTINGS, also=("block_tokens", "step_bytes"))
        check_daemons(self._settings, given["_daemon"])
        self.door = Door(host, self._locate)

    def _locate(self, layout: Layout) -> Path:
        if is_socket(path := self._settings.path):
            return socket_path(str(path))
        self._member = Member(self._share, self._settings, layout)
        return self._member.path

    def close(self) -> None:
        self.door.close()
        if self._member:
            self._member.leave()


class EveryMachine:
    """What a connector asks of a store, asked of each machine's. A pin stands only if it stands on all."""

    def __init__(self, stores: Sequence[DaemonStore]) -> None:
        self.stores, self.layout = stores, stores[0].layout

    def lookup(self, tokens: Any, **scope: Any) -> Hit:
        while True:
            hits = [store.lookup(tokens, **scope) for store in self.stores]
            if (shortest := min(hits, key=lambda hit: hit.tokens)).tokens == max(hit.tokens for hit in hits):
                return shortest
            tokens = tokens[: shortest.tokens]

    def pin(self, tokens: Tokens, *, pin_id: str, **options: Any) -> Pin:
        with contextlib.ExitStack() as undo:
            for store in self.stores:
                try:
                    store.get_pin(pin_id)
                except PinError:
                    undo.callback(_release, store, pin_id)
                pin = store.pin(tokens, pin_id=pin_id, **options)
            undo.pop_all()
        return pin

    def get_pin(self, pin_id: str) -> Pin:
        return [store.get_pin(pin_id) for store in self.stores].pop()

    def pins(self, *, tenant: str | None = None) -> list[Pin]:
        """Those of any machine, so that one which some have lost can still be released."""
        return list({pin.id: pin for store in self.stores for pin in store.pins(tenant=tenant)}.values())

    def unpin(self, pin_id: str) -> None:
        with contextlib.ExitStack() as each:
            for store in self.stores:
                each.enter_context(contextlib.suppress(PinError))
                each.callback(store.unpin, pin_id)

    def delete(self, *, tenant: str) -> int:
        counts = list[int]()
        with contextlib.ExitStack() as each:
            for store in self.stores:
                each.callback(lambda store: counts.append(store.delete(tenant=tenant)), store)
        return sum(counts)

    def _reset(self) -> None:
        with contextlib.ExitStack() as each:  # One that fails does not keep the others from it.
            for store in self.stores:
                each.callback(store._reset)


def _release(store: DaemonStore, pin_id: str) -> None:
    with contextlib.suppress(Error):
        store.unpin(pin_id)
