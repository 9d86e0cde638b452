"""The public face of the store: checks arguments, and hands the work on."""

from collections.abc import Sequence
from typing import Any

import torch

from tierkv.clock import Clock
from tierkv.core.core import Core
from tierkv.directory.matching import NOTHING
from tierkv.directory.storing import Offer
from tierkv.errors import ConfigError, InputError
from tierkv.expiry import Expiry
from tierkv.gpu.device import Device
from tierkv.keys import KeyMaker, Media, Prefix, Tokens
from tierkv.layout import Layout
from tierkv.results import Explanation, Hit, Loaded, Pin, Priority
from tierkv.settings import PathName
from tierkv.store import tensors
from tierkv.store.arguments import check_deletion
from tierkv.store.prefixes import load_prefix, offered, put_hints, put_offer
from tierkv.store.store import Store, open_core


class KVStore(Store):
    """KV by token prefix, in GPU pages, host memory and a folder on disk. Safe to call from many threads.

    `tenant`, `adapter` and `media` are parts of a prefix's identity, and mean the same in every method. Sizes are
    bytes or text such as "16GiB", and 0 turns a tier off. docs/api.md lists the settings.
    """

    def __init__(
        self,
        layout: Layout,
        path: PathName | Sequence[PathName] | None = None,
        *,
        _clock: Clock | None = None,
        _device: Device | None = None,
        _core: Core | None = None,
        _owns_core: bool = False,
        **settings: Any,
    ) -> None:
        if not isinstance(layout, Layout):
            raise ConfigError(f"A store needs a Layout, not {layout!r}.")
        self.layout, self._keys = layout, KeyMaker(layout)
        core = _core or open_core(layout, {"path": path, **settings}, clock=_clock, device=_device)
        super().__init__(core, is_owner=_owns_core or not _core)

    def _prefix(self, core: Core, tokens: Tokens, tenant: str, adapter: str, media: Media | None) -> Prefix:
        core.await_arrivals(prefix := self._keys.prefix(tokens, tenant, adapter, media))
        return prefix

    def put(
        self,
        tokens: Tokens,
        kv: Any,
        *,
        tenant: str = "",
        adapter: str = "",
        media: Media | None = None,
        priority: Priority | str = Priority.NORMAL,
        start: int = 0,
        prompt_tokens: int | None = None,
        ending: str | None = None,
        admission: str | None = None,
        timeout: float | None = None,
    ) -> int:
        """Copies the whole blocks that are not yet stored, and returns how many of the tokens would now hit.

        `kv` covers `tokens[start:]`, and may be overwritten once this returns. It waits for room for `timeout` at most.
        `ending` is any name for how the answer ended, and `admission` takes the place of the setting.
        """
        with self._call(uses_device=True) as core:
            prefix = self._keys.prefix(tokens, tenant, adapter, media)
            hints = put_hints(priority, prompt_tokens, ending, admission)
            sources, numbers = offered(self.layout, prefix, kv, start)
            return put_offer(core, Offer(prefix, numbers, **hints), sources, timeout)

    def lookup(self, tokens: Tokens, *, tenant: str = "", adapter: str = "", media: Media | None = None) -> Hit:
        """The longest stored prefix. It changes nothing and holds nothing, so a later `get` may find less."""
        with self._call() as core:
            prefix = self._prefix(core, tokens, tenant, adapter, media)
            return core.lookup(prefix, core.find(prefix))

    def load(
        self,
        tokens: Tokens,
        *,
        tenant: str = "",
        adapter: str = "",
        media: Media | None = None,
        out: Any = None,
        device: torch.device | str | None = None,
    ) -> Loaded:
        """The KV of the longest stored prefix, with its length and the tiers it came from.

        It fills the front of `out`, or new tensors on `device`, which by default is the store's own.
        """
        with self._call(uses_device=True) as core:
            prefix = self._prefix(core, tokens, tenant, adapter, media)
            targets = tensors.Targets(self.layout, prefix, out, device, core.gpu.pages.device if core.gpu else None)
            return targets.result(load_prefix(core, prefix, targets.limit, targets.make))

    def get(
        self,
        tokens: Tokens,
        *,
        tenant: str = "",
        adapter: str = "",
        media: Media | None = None,
        out: Any = None,
        device: torch.device | str | None = None,
    ) -> Any:
        """The `kv` of `load`: whole blocks, maybe none."""
        return self.load(tokens, tenant=tenant, adapter=adapter, media=media, out=out, device=device).kv

    def explain(
        self, tokens: Tokens, *, tenant: str = "", adapter: str = "", media: Media | None = None
    ) -> Explanation:
        """Where the match stops, and why."""
        with self._call() as core:
            prefix = self._prefix(core, tokens, tenant, adapter, media)
            return core.explain(prefix, core.find(prefix))

    def prefetch(
        self, tokens: Tokens, *, tenant: str = "", adapter: str = "", media: Media | None = None, wait: bool = False
    ) -> Hit:
        """Starts to bring a prefix up to the fastest tier that has room, and says where it is on return."""
        with self._call(uses_device=True) as core:
            prefix = self._prefix(core, tokens, tenant, adapter, media)
            if wait:
                core.pull(prefix)
            if (found := NOTHING if wait else core.find(prefix)) and core.remote:
                core.remote.pull_behind(prefix, found, None, lambda _: core.prefetch(prefix))
            else:
                core.prefetch(prefix, wait=wait)
            return core.lookup(prefix, found)

    def demote(
        self, tokens: Tokens, *, tenant: str = "", adapter: str = "", media: Media | None = None, to: str | None = None
    ) -> None:
        """Starts to send a prefix down, by default one tier. Blocks that are pinned or serve other sequences stay."""
        with self._call(uses_device=True) as core:
            core.demote(self._prefix(core, tokens, tenant, adapter, media), to)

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
        """Keeps a stored prefix in `tier`, by default the fastest. On return the pin would survive a crash.

        A `pin_id` of your own makes the call safe to repeat: the pin that has it is extended, not doubled.
        """
        with self._call(uses_device=True) as core:
            prefix = self._prefix(core, tokens, tenant, adapter, media)
            core.await_arrivals(prefix, lent_too=True)
            core.pull(prefix)
            return core.pins.add(self._keys.identity, prefix, expiry, tier, pin_id)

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
        """Removes a prefix and its descendants, a tenant, a model or everything, pins too. Returns the block count.

        On return no tier has them, no write in flight will bring them back, and a crash will not either.
        """
        with self._call() as core:
            check_deletion(tokens is not None, bool(adapter or media), tenant, model, everything)
            prefix = None if tokens is None else self._keys.prefix(tokens, tenant or "", adapter, media)
            if prefix and not prefix.whole_tokens:
                raise InputError(f"A prefix to delete needs a block of {prefix.step} tokens, not {prefix.tokens}.")
            return core.delete(prefix, model, tenant)

    def _reset(self) -> None:
        """Takes its model out of this machine's tiers, and leaves a shared tier as it is."""
        with self._call() as core:
            core.delete(None, self.layout.model, shared=False)
