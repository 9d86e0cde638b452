"""Calls to the service for one layout, with KV as raw blocks."""

import contextlib
import http.client
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypeVar

from tierkv.client import wire
from tierkv.client.incoming import Incoming
from tierkv.client.transport import Reader, Transport
from tierkv.errors import ClosedError, ServiceError
from tierkv.keys import Media, Slot, Tokens, check_name, token_array
from tierkv.layout import Layout
from tierkv.results import Hit, miss
from tierkv.store.arguments import seconds_of

SLOW_SECONDS = 12.0  # The service's own default limit, and a little more.
_WORTH_A_LOOKUP_BYTES = 2**16

_Read = TypeVar("_Read")


class BlockClient:
    def __init__(self, transport: Transport, layout: Layout) -> None:
        self.layout = layout
        self._open_transport: Transport | None = transport
        self._described = wire.layout_to_json(layout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _transport(self) -> Transport:
        if self._open_transport is None:
            raise ClosedError("The store is closed.")
        return self._open_transport

    def _question(
        self, tokens: Tokens, tenant: str = "", adapter: str = "", media: Media | None = None, **more: Any
    ) -> tuple[dict[str, Any], bytes]:
        array = token_array(tokens)
        head = {"layout": self._described, "tokens": len(array), "tenant": check_name("tenant", tenant)}
        if check_name("adapter", adapter):
            head["adapter"] = adapter
        if hashes := wire.media_to_json(media):
            head["media"] = hashes
        return head | more, array.tobytes()

    def _try(self, route: str, *body: Any, read: Reader[_Read], **options: Any) -> _Read | None:
        """None if the service cannot answer now."""
        with contextlib.suppress(ServiceError):
            return None if self._transport.resting else self._transport.call("POST", route, *body, read=read, **options)
        return None

    def _must(self, method: str, route: str, *body: Any, read: Reader[_Read], seconds: float = SLOW_SECONDS) -> _Read:
        seconds = max(seconds, self._transport.timeout)
        answer: _Read = self._transport.call(method, route, *body, read=read, seconds=seconds)
        return answer

    def _try_hit(self, route: str, question: tuple[dict[str, Any], bytes], **options: Any) -> Hit:
        read = partial(wire.hit_from_json, most=question[0]["tokens"])
        return self._try(route, *question, read=read, **options) or miss()

    def _write_blocks(
        self,
        tokens: Tokens,
        scope: dict[str, Any],
        numbers: Sequence[Sequence[int]],
        read: Callable[[Slot], bytes | memoryview],
        **options: Any,
    ) -> int:
        """Offers, for each group, the blocks with these ascending numbers. Returns how many tokens would now hit.

        `read` gives a block's bytes, which are sent before it is called again. It may be asked for a block twice.
        """
        groups, seconds = self.layout.groups, seconds_of(options.get("timeout"), 0) + self._transport.timeout
        if sum(len(chosen) * g.block_bytes for chosen, g in zip(numbers, groups, strict=True)) > _WORTH_A_LOOKUP_BYTES:
            stored = self._try_hit("/lookup", self._question(tokens, **scope, probe=True)).tokens
            numbers = [
                [n for n in chosen if group.reach is not None or n >= stored // group.block_tokens]
                for chosen, group in zip(numbers, groups, strict=True)
            ]
        slots = wire.slots(groups, numbers)
        question = self._question(tokens, **scope, blocks=list(map(wire.as_ranges, numbers)), **options)
        blocks = sum(groups[slot.group].block_bytes for slot in slots), lambda: map(read, slots)
        count = partial(wire.count_from_json, "tokens", most=question[0]["tokens"])
        return self._try("/store", *question, blocks, read=count, seconds=seconds) or 0

    @contextlib.contextmanager
    def _read_blocks(
        self, tokens: Tokens, scope: dict[str, Any], limit: int | None = None, have: int = 0
    ) -> Iterator[tuple[Hit, Incoming]]:
        """The longest hit up to `limit`, and its blocks that end after token `have`, which alone `by_tier` counts.

        If the service fails, the hit is empty or the blocks end early.
        """
        question = self._question(tokens, **scope, limit=limit, have=have)
        with contextlib.ExitStack() as stack:
            try:
                if self._transport.resting:
                    raise ServiceError
                response = stack.enter_context(self._transport.stream("POST", "/load", *question))
                hit = self._announced(response, min(question[0]["tokens"], 2**32 if limit is None else limit), have)
            except ServiceError:
                yield miss(), self._receive(None, [])
                return
            yield hit, self._receive(response, wire.hit_slots(self.layout.groups, hit.tokens, have))

    def _announced(self, response: http.client.HTTPResponse, most: int, have: int) -> Hit:
        with contextlib.suppress(ValueError):
            pairs = (item.split("=") for item in response.getheader("Tierkv-Tiers", "").split(","))
            by_tier, groups = {name: int(count) for name, count in pairs}, self.layout.groups
            if (
                0 <= (tokens := int(response.getheader("Tierkv-Tokens", ""))) <= most
                and not tokens % self.layout.block_tokens
            ):
                nbytes = sum(groups[slot.group].block_bytes for slot in wire.hit_slots(groups, tokens, have))
                if response.length == nbytes:
                    return wire.hit_from_json({"tokens": tokens, "by_tier": by_tier}, most)
        raise ServiceError

    def _receive(self, response: http.client.HTTPResponse | None, slots: list[Slot]) -> Incoming:
        return Incoming(self.layout, response, slots, self._transport._failed)

    def close(self, timeout: float | None = None) -> None:
        """Ends the connections. What was stored is the service's to flush."""
        transport, self._open_transport = self._open_transport, None
        if transport:
            transport.close()
