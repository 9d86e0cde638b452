"""A store whose tiers are in the service."""

from functools import partial
from typing import Any
from urllib.parse import quote, urlencode

import numpy as np
import torch

from tierkv.client import wire
from tierkv.client.blocks import SLOW_SECONDS, BlockClient
from tierkv.client.incoming import staging_for
from tierkv.client.transport import KeyRefusedError, Transport
from tierkv.core.parts import Part
from tierkv.errors import ConfigError, PinError, ServiceError
from tierkv.expiry import Expiry
from tierkv.keys import Media, Slot, Tokens, token_array
from tierkv.layout import Layout
from tierkv.results import Explanation, Hit, Loaded, Pin, Priority, Stats, parse_priority
from tierkv.store import tensors
from tierkv.store.arguments import FLUSH_SECONDS, check_start, seconds_of


def connect(url: str, layout: Layout, *, api_key: str | None = None, timeout: float = 2.0) -> "RemoteStore":
    """A store in the service at `url`, with the methods of `KVStore`. `api_key` defaults to `TIERKV_API_KEY`.

    If the service is gone, or slower than `timeout`, lookups and loads miss and `put` stores nothing until it is back.
    Calls that promise something raise ServiceError instead.
    """
    if not isinstance(layout, Layout):
        raise ConfigError(f"A store needs a Layout, not {layout!r}.")
    store = RemoteStore(Transport(url, api_key, timeout), layout)
    try:
        store._transport.call("POST", "/lookup", *store._question([], probe=True))
    except KeyRefusedError:
        raise
    except ServiceError:
        pass  # It may come up later.
    return store


class RemoteStore(BlockClient):
    """Made by `connect`. Safe to call from many threads."""

    def lookup(self, tokens: Tokens, **scope: Any) -> Hit:
        return self._try_hit("/lookup", self._question(tokens, **_scope(**scope)))

    def prefetch(self, tokens: Tokens, *, wait: bool = False, **scope: Any) -> Hit:
        question = self._question(tokens, **_scope(**scope), wait=bool(wait))
        return self._try_hit("/prefetch", question, seconds=SLOW_SECONDS if wait else None)

    def demote(self, tokens: Tokens, *, to: str | None = None, **scope: Any) -> None:
        self._try("/demote", *self._question(tokens, **_scope(**scope), to=to), read=dict)

    def explain(self, tokens: Tokens, **scope: Any) -> Explanation:
        question = self._question(tokens, **_scope(**scope))
        return self._must("POST", "/explain", *question, read=wire.explanation_from_json, seconds=0)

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
        array, groups = token_array(tokens), self.layout.groups
        check_start(start, len(array))
        parts = tensors.source_parts(self.layout, kv, len(array), start)
        offered = [part.numbers(len(array)) for part in parts]
        numbers = [[n for n in range(len(array) // g.block_tokens) if n in offered[i]] for i, g in enumerate(groups)]
        staging = staging_for(self.layout)

        def read(slot: Slot) -> memoryview:
            block = parts[slot.group].blocks(slot.number, 1)
            staged = staging[: block.nbytes].view(block.dtype).view(block.shape)
            if block.is_cpu:  # On one thread: torch's others would take the core that the service is receiving on.
                np.copyto(staged.numpy(), block.numpy())
            else:
                staged.copy_(block)
            return staging.numpy().data[: block.nbytes]

        options = {"priority": parse_priority(priority), "prompt_tokens": prompt_tokens, "timeout": timeout}
        hints = {name: hint for name, hint in (("ending", ending), ("admission", admission)) if hint is not None}
        return self._write_blocks(array, _scope(**scope), numbers, read, **options, **hints)

    def load(
        self, tokens: Tokens, *, out: Any = None, device: torch.device | str | None = None, **scope: Any
    ) -> Loaded:
        layout, chains = self.layout, wire.keyless_chains(self.layout.groups)
        outs, limit = tensors.check_out(layout, out)
        place = tensors.result_device(outs, device, torch.device("cpu"))

        def targets(count: int) -> list[Part]:
            return [tensors.target_part(chain, count, given, place) for chain, given in zip(chains, outs, strict=True)]

        with self._read_blocks(tokens, _scope(**scope), limit) as (hit, blocks):
            parts, arrived = targets(hit.tokens), 0
            for slot in blocks.slots:
                if not blocks.fill(parts[slot.group].blocks(slot.number, 1)):
                    break
                arrived += 1
        count, by_tier = hit.tokens, dict(hit.by_tier)
        if missing := blocks.slots[arrived:]:
            # What came before the failure is a hit in itself, unless that needs a window or a state of its own.
            if all(chain.kind.chained for chain in chains):
                count = left = (missing[0].end - 1) // layout.block_tokens * layout.block_tokens
            else:
                count, left, parts = 0, 0, targets(0)
            for name, served in by_tier.items():
                by_tier[name], left = min(served, left), max(0, left - served)
        return Loaded(count, by_tier, tensors.result(layout, parts, count))

    def get(self, tokens: Tokens, **options: Any) -> Any:
        return self.load(tokens, **options).kv

    def pin(
        self,
        tokens: Tokens,
        expiry: Expiry | None = None,
        *,
        tier: str | None = None,
        pin_id: str | None = None,
        **scope: Any,
    ) -> Pin:
        question = self._question(tokens, **_scope(**scope), expiry=wire.expiry_to_json(expiry), tier=tier, id=pin_id)
        if self._transport.resting:  # Engines pin as they serve, and must not wait out an outage at each request.
            raise ServiceError(f"The service at {self._transport.url} is not answering, so nothing is pinned.")
        return self._must("POST", "/pins", *question, read=wire.pin_from_json)

    def pins(self, *, tenant: str | None = None) -> list[Pin]:
        query = "" if tenant is None else "?" + urlencode({"tenant": tenant})
        return self._must("GET", f"/pins{query}", read=lambda answer: list(map(wire.pin_from_json, answer["pins"])))

    def get_pin(self, pin_id: str) -> Pin:
        return self._must("GET", _pin_route(pin_id), read=wire.pin_from_json)

    def extend_pin(self, pin_id: str, expiry: Expiry | None) -> Pin:
        return self._must("PATCH", _pin_route(pin_id), {"expiry": wire.expiry_to_json(expiry)}, read=wire.pin_from_json)

    def unpin(self, pin_id: str) -> None:
        self._must("DELETE", _pin_route(pin_id), read=dict)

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
        head, data = self._question([] if tokens is None else tokens, tenant or "", adapter, media)
        head |= {"tenant": tenant, "model": model, "everything": everything is True}
        if tokens is None:
            del head["tokens"], head["layout"]
        count = partial(wire.count_from_json, "blocks")
        return self._must("POST", "/delete", head, data, read=count, seconds=FLUSH_SECONDS)

    def stats(self) -> Stats:
        """The whole service's for an admin, and else the tenant's own."""
        return self._must("GET", "/stats", read=wire.stats_from_json)

    def flush(self, timeout: float | None = None) -> None:
        self._must("POST", "/flush", read=dict, seconds=seconds_of(timeout, FLUSH_SECONDS))


def _scope(tenant: str = "", adapter: str = "", media: Media | None = None) -> dict[str, Any]:
    return {"tenant": tenant, "adapter": adapter, "media": media}


def _pin_route(pin_id: str) -> str:
    if not isinstance(pin_id, str) or not pin_id:
        raise PinError(f"There is no pin {pin_id!r}.")
    return f"/pins/{quote(pin_id, safe='', errors='replace')}"
