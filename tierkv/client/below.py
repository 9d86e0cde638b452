"""The service as the tier below an engine's host memory."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tierkv.client import wire
from tierkv.client.options import require_welcome
from tierkv.client.store import RemoteStore
from tierkv.disk.codec import Geometry
from tierkv.errors import InputError
from tierkv.keys import KeyMaker, Media, Prefix, Slot, Tokens, token_array
from tierkv.native.jit import Bytes
from tierkv.remote.below import Reader, Spot

_log = logging.getLogger("tierkv")


@dataclass(frozen=True, slots=True)
class _Spelled(Prefix):
    """A prefix with what it was made from. The service takes no keys, so that no client can name another's blocks."""

    ids: NDArray[np.uint32]
    scope: dict[str, Any]
    to_pin: bool = False


def to_pin(prefix: Prefix) -> Prefix:
    """The service may not decline it."""
    assert isinstance(prefix, _Spelled)
    return replace(prefix, to_pin=True)


class SpellingKeys(KeyMaker):
    """Makes the prefixes that a `Service` needs."""

    def prefix(self, tokens: Tokens, tenant: str = "", adapter: str = "", media: Media | None = None) -> Prefix:
        made = super().prefix(ids := token_array(tokens).copy(), tenant, adapter, media)
        scope = {"tenant": tenant, "adapter": adapter, "media": media and dict(media)}
        return _Spelled(made.chains, made.anchor, made.step, made.tokens, ids, scope)

    def longer(self, prefix: Prefix, ids: NDArray[np.uint32], tenant: str, adapter: str, media: Media | None) -> Prefix:
        made = super().longer(prefix, ids, tenant, adapter, media)
        return _Spelled(made.chains, made.anchor, made.step, made.tokens, ids, _spelling(prefix)[1])


def _spelling(prefix: Prefix, end: int | None = None) -> tuple[NDArray[np.uint32], dict[str, Any]]:
    """The tokens to the end of the step in which `end` lies, or all of them."""
    assert isinstance(prefix, _Spelled)
    return prefix.ids[: None if end is None else end + -end % prefix.step], prefix.scope


class Service:
    """A `Below`. Unlike its store's own methods it raises on an outage, so that writes wait until it ends."""

    reads_at_once = 1  # A hit is one answer: the service has its windows and states only at its end.

    def __init__(self, store: RemoteStore) -> None:
        self._store, self._transport, self._groups = store, store._transport, store.layout.groups
        self.name = f"service at {self._transport.url}"

    def check(self) -> None:
        require_welcome(self._store)

    def describe(self, error: Exception) -> str:
        return (str(error) or type(error).__name__).rstrip(". ") + "."

    def _ask(self, route: str, prefix: Prefix, end: int, *body: Any, **fields: Any) -> int | None:
        """The tokens that hit. None if the service will never take this prefix, which must not hold up the rest."""
        ids, scope = _spelling(prefix, end)
        try:
            question, read = self._store._question(ids, **scope, **fields), partial(wire.count_from_json, "tokens")
            return int(self._transport.call("POST", route, *question, *body, read=read))
        except InputError as error:
            _log.warning("The %s refuses a prefix of %d tokens: %s", self.name, len(ids), error)
            return None

    def find(self, prefix: Prefix, lacking: Sequence[Spot], limit: int) -> Iterator[list[bytes]]:
        tokens = self._ask("/lookup", prefix, limit) or 0
        yield [spot.key for spot in lacking if spot.number in prefix.chains[spot.chain].needed(tokens)]

    def missing(self, prefix: Prefix, offered: Sequence[Spot]) -> list[Spot]:
        if (tokens := self._ask("/lookup", prefix, offered[-1].end, probe=True)) is None:
            return []
        return [spot for spot in offered if spot.number not in prefix.chains[spot.chain].needed(tokens)]

    def write(self, prefix: Prefix, blocks: Sequence[tuple[Spot, Bytes, Geometry]]) -> None:
        """The service makes a spine of its own, where the layout needs one."""
        sent = [(spot, block.data) for spot, block, _ in blocks if spot.chain < len(self._groups)]
        runs = [wire.as_ranges(s.number for s, _ in sent if s.chain == group) for group in range(len(self._groups))]
        data = [block for _, block in sent]
        insists = {"admission": "all"} if isinstance(prefix, _Spelled) and prefix.to_pin else {}
        self._ask("/store", prefix, blocks[-1][0].end, (sum(map(len, data)), data.copy), blocks=runs, **insists)

    @contextlib.contextmanager
    def reading(self, prefix: Prefix, tokens: int) -> Iterator[Reader]:
        stream: Iterator[tuple[Slot, Any]] | None = None

        def read(wave: Sequence[Spot]) -> tuple[dict[bytes, Bytes], int]:
            nonlocal stream
            if stream is None:
                have = (wave[0].end - 1) // prefix.step * prefix.step
                stream = iter(answer.enter_context(self._store._read_blocks(*_spelling(prefix), tokens, have))[1])
            return self._take(stream, wave), 0

        with contextlib.ExitStack() as answer:
            yield read

    def _take(self, stream: Iterator[tuple[Slot, Any]], wave: Sequence[Spot]) -> dict[bytes, Bytes]:
        """Passes over the blocks that the store already has. Spots and slots are in the same order."""
        blocks = {}
        for spot in wave:
            if spot.chain >= len(self._groups):
                blocks[spot.key] = np.zeros(1, np.uint8)
                continue
            slot, data = next((item for item in stream if item[0] >= spot[:3]), (None, None))
            if data is None or slot != spot[:3]:
                break
            blocks[spot.key] = data.numpy().copy()
        return blocks

    def delete(self, prefix: Prefix | None, model: str | None, tenant: str | None) -> int:
        if prefix:
            ids, scope = _spelling(prefix)
            return self._store.delete(ids, **scope)
        return self._store.delete(model=model, tenant=tenant, everything=(model, tenant) == (None, None))

    def close(self) -> None:
        self._transport.close()
