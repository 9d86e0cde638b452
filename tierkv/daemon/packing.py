"""Prefixes and places as the lists that cross the socket."""

import base64
import bisect
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tierkv.client.wire import media_to_json
from tierkv.directory.matching import Piece, Placed
from tierkv.directory.tier import HOST, Tier
from tierkv.keys import KEY_BYTES, Media, Prefix, Tokens, token_array
from tierkv.spans import Span, Spans

Row = list[int]  # A block's end, chain and number, and then the offset and the length of each of its spans.


def pack_prefix(prefix: Prefix, known: int = 0) -> list[Any]:
    """Leaves out the keys of the first `known` tokens."""
    counts = ((chain.keys, chain.group.block_tokens) for chain in prefix.chains)
    keys = [b"".join(own[known // size : prefix.tokens // size]).hex() for own, size in counts]
    return [prefix.anchor.kind.tenant, prefix.tokens, keys]


def split_keys(text: str) -> list[bytes]:
    keys: list[bytes] = np.frombuffer(bytes.fromhex(text), f"V{KEY_BYTES}").tolist()
    return keys


def pack_prompt(tokens: Tokens, tenant: str = "", adapter: str = "", media: Media | None = None) -> dict[str, Any]:
    """For the rarer calls, whose keys the daemon makes."""
    hashes = list(media_to_json(media).items())
    ids = base64.b64encode(token_array(tokens).tobytes()).decode()
    return {"tokens": ids, "tenant": tenant, "adapter": adapter, "media": hashes}


def unpack_prompt(packed: dict[str, Any]) -> dict[str, Any]:
    """The keywords of a `KVStore`'s methods."""
    tokens = np.frombuffer(base64.b64decode(packed["tokens"]), "<u4")
    return packed | {"tokens": tokens, "media": {at: bytes.fromhex(value) for at, value in packed["media"]}}


def pack_batch(batch: Iterable[Placed]) -> list[Row]:
    return [[*piece[:3], *itertools.chain(*spans)] for piece, _, spans in batch]


def spans_of(row: Row) -> Spans:
    return [Span(row[at], row[at + 1]) for at in range(3, len(row), 2)]


def unpack_batch(rows: list[Row]) -> list[Placed]:
    tier = Tier("host", HOST, 0)
    return [Placed(Piece(row[0], row[1], row[2], 0), tier, spans_of(row)) for row in rows]


class Runs:
    """Block numbers, as ascending runs of [first, stop]."""

    def __init__(self, runs: Sequence[Sequence[int]]) -> None:
        self._edges = list(itertools.chain(*runs))

    def __contains__(self, number: Any) -> bool:
        return bool(bisect.bisect(self._edges, number) % 2)
