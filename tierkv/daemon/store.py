"""A store whose tiers are in a daemon. It makes the keys and the copies itself, in memory that both have mapped."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Self

import torch

from tierkv.client import store as over_http
from tierkv.client import wire
from tierkv.client.blocks import SLOW_SECONDS
from tierkv.core.copy import copy_lent
from tierkv.daemon.channel import Channel, socket_path
from tierkv.daemon.packing import Row, pack_prefix, pack_prompt, unpack_batch
from tierkv.daemon.pool import Copier, Pool
from tierkv.errors import ConfigError, ServiceError
from tierkv.expiry import Expiry
from tierkv.keys import KeyMaker, Media, Tokens
from tierkv.layout import Layout
from tierkv.results import Explanation, Hit, Loaded, Pin, Priority, Stats, miss
from tierkv.settings import is_socket
from tierkv.store import tensors
from tierkv.store.arguments import FLUSH_SECONDS, check_deletion, seconds_of
from tierkv.store.named import page_part
from tierkv.store.prefixes import Parts, offered, put_hints

_log = logging.getLogger("tierkv")


def connect(
    url: str, layout: Layout, *, api_key: str | None = None, timeout: float = 2.0
) -> "over_http.RemoteStore | DaemonStore":
    """A store in the service at `url`, or in the daemon at `unix://PATH`, with the methods of `KVStore`.

    If that is gone, or slower than `timeout`, lookups and loads miss and `put` stores nothing until it is back. Calls
    that promise something raise ServiceError instead. `api_key` is for HTTP, and defaults to `TIERKV_API_KEY`.
    """
    if not is_socket(url):
        return over_http.connect(url, layout, api_key=api_key, timeout=timeout)
    if not isinstance(layout, Layout):
        raise ConfigError(f"A store needs a Layout, not {layout!r}.")
    if api_key is not None:
        raise ConfigError("A socket takes no api_key: whoever may open it can read the whole cache.")
    return DaemonStore(partial(Channel.open, socket_path(url)), layout, seconds_of(timeout, 2.0), "connect").greeted()


def _hit(answer: Any) -> Hit:
    return Hit(*answer) if answer else miss()


class DaemonStore:
    """Made by `connect`. Safe to call from many threads. It has the methods of `NamedStore` too."""

    def __init__(
        self, dial: Callable[[], Channel], layout: Layout, timeout: float, name: str = "", **options: Any
    ) -> None:
        """With `is_patient`, a lookup waits for blocks that an engine is copying. The rest go to the daemon."""
        self.layout, self._keys, self._is_patient = layout, KeyMaker(layout), options.pop("is_patient", False)
        self._pool = Pool(dial, wire.layout_to_json(layout), options, timeout, name)
        self._slow = max(timeout, SLOW_SECONDS)
        self.on_close: Callable[[float], object] = float

    def greeted(self) -> Self:
        """A daemon that refuses the layout is an error. One that is not there may come up later."""
        with contextlib.suppress(ServiceError):
            self._pool.call("layouts")  # Any cheap call, for the greeting that goes before it.
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def lookup(self, tokens: Tokens, *, tenant: str = "", adapter: str = "", media: Media | None = None) -> Hit:
        prefix = pack_prefix(self._keys.prefix(tokens, tenant, adapter, media))
        return _hit(self._pool.attempt("lookup", prefix, self._is_patient))

    def put(
        self,
        tokens: Tokens,
        kv: Any,
        *,
        priority: Priority | str = Priority.NORMAL,
        start: int = 0,
        prompt_tokens: int | None = None,
        ending: str | None = None,
        admission: str | None = None,
        timeout: float | None = None,
        **scope: Any,
    ) -> int:
        prefix, seconds = self._keys.prefix(tokens, **scope), seconds_of(timeout, 0) + self._pool.timeout
        sources, offers = offered(self.layout, prefix, kv, start)
        pairs = zip(prefix.chains, offers, strict=True)
        runs = [wire.as_ranges(filter(numbers.__contains__, range(len(chain.keys)))) for chain, numbers in pairs]
        arguments = pack_prefix(prefix), runs, put_hints(priority, prompt_tokens, ending, admission), timeout
        return self._pool.attempt("put", *arguments, seconds=seconds, copy=_copier(lambda _: sources, True)) or 0

    def load(
        self, tokens: Tokens, *, out: Any = None, device: torch.device | str | None = None, **scope: Any
    ) -> Loaded:
        prefix = self._keys.prefix(tokens, **scope)
        targets = tensors.Targets(self.layout, prefix, out, device, None)
        copy = _copier(lru_cache(1)(targets.make), False)
        if not (hit := _hit(self._pool.attempt("load", pack_prefix(prefix), targets.limit, copy=copy))).tokens:
            targets.make(0)
        return targets.result(hit)

    def get(self, tokens: Tokens, **options: Any) -> Any:
        return self.load(tokens, **options).kv

    def prefetch(self, tokens: Tokens, *, wait: bool = False, **scope: Any) -> Hit:
        prompt, seconds = pack_prompt(tokens, **scope), self._slow if wait else None
        return _hit(self._pool.attempt("prefetch", prompt, bool(wait), seconds=seconds))

    def demote(self, tokens: Tokens, *, to: str | None = None, **scope: Any) -> None:
        self._pool.attempt("demote", pack_prompt(tokens, **scope), to)

    def explain(self, tokens: Tokens, **scope: Any) -> Explanation:
        return wire.explanation_from_json(self._pool.call("explain", pack_prompt(tokens, **scope)))

    def pin(
        self,
        tokens: Tokens,
        expiry: Expiry | None = None,
        *,
        tier: str | None = None,
        pin_id: str | None = None,
        **scope: Any,
    ) -> Pin:
        arguments = pack_prompt(tokens, **scope), wire.expiry_to_json(expiry), tier, pin_id
        if self._pool.is_resting:  # Engines pin as they serve, and must not wait out an outage at each request.
            raise ServiceError("The daemon is not answering, so nothing is pinned.")
        return wire.pin_from_json(self._pool.call("pin", *arguments, seconds=3 * self._slow))

    def pins(self, *, tenant: str | None = None) -> list[Pin]:
        return list(map(wire.pin_from_json, self._pool.call("pins", tenant, seconds=self._slow)))

    def get_pin(self, pin_id: str) -> Pin:
        return wire.pin_from_json(self._pool.call("get_pin", pin_id))

    def extend_pin(self, pin_id: str, expiry: Expiry | None) -> Pin:
        return wire.pin_from_json(
            self._pool.call("extend_pin", pin_id, wire.expiry_to_json(expiry), seconds=self._slow)
        )

    def unpin(self, pin_id: str) -> None:
        self._pool.call("unpin", pin_id, seconds=self._slow)

    def delete(
        self,
        tokens: "Tokens | None" = None,
        *,
        tenant: str | None = None,
        adapter: str = "",
        media: Media | None = None,
        model: str | None = None,
        everything: bool = False,
    ) -> int:
        check_deletion(tokens is not None, bool(adapter or media), tenant, model, everything)
        if tokens is None:
            return int(self._pool.call("delete", model, tenant, None, everything, seconds=FLUSH_SECONDS))
        prompt = pack_prompt(tokens, tenant or "", adapter, media)
        return int(self._pool.call("delete_prefix", prompt, seconds=FLUSH_SECONDS))

    def _reset(self) -> None:
        self._pool.call("reset", seconds=FLUSH_SECONDS)

    def stats(self) -> Stats:
        """The whole cache's."""
        return wire.stats_from_json(self._pool.call("stats", seconds=self._slow))

    def flush(self, timeout: float | None = None) -> None:
        self._pool.call("flush", timeout, seconds=seconds_of(timeout, FLUSH_SECONDS) + self._pool.timeout)

    def has_pages(self, group: int, names: Sequence[str]) -> list[bool]:
        return self._pool.attempt("has_pages", group, list(names)) or [False] * len(names)

    def get_pages(self, group: int, names: Sequence[str], out: Sequence[torch.Tensor]) -> int:
        part = page_part(self.layout.groups[group], names, out)
        return self._pool.attempt("get_pages", group, list(names), copy=_copier(lambda _: [part], False)) or 0

    def put_pages(
        self,
        group: int,
        names: Sequence[str],
        pages: Sequence[torch.Tensor],
        *,
        after: str | None = None,
        linked: bool = True,
    ) -> int:
        part = page_part(self.layout.groups[group], names, pages)
        arguments = group, list(names), after, linked
        return self._pool.attempt("put_pages", *arguments, copy=_copier(lambda _: [part], True)) or 0

    def close(self, timeout: float | None = None) -> None:
        """Ends the connections. What was stored is the daemon's to flush."""
        seconds = seconds_of(timeout, FLUSH_SECONDS)
        self._pool.close()
        self.on_close(seconds)


def _copier(parts: Callable[[int], Parts], into_arena: bool) -> Copier:
    def copy(arena: torch.Tensor, claimed: int, rows: list[Row]) -> bool:
        try:
            copy_lent(arena, unpack_batch(rows), parts(claimed), into_arena)
        except (torch.OutOfMemoryError, torch.AcceleratorError) as error:
            _log.warning("A copy on the device failed, and its blocks count as misses: %s", error)
            return False
        return True

    return copy
