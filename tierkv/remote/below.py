"""What a store needs of the tier below it, which is a Valkey, a bucket or a tierkv service."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tierkv.disk.codec import Geometry
from tierkv.keys import Prefix
from tierkv.layout import Group
from tierkv.native.jit import Bytes


@dataclass(frozen=True, slots=True)
class Batch(Prefix):
    """Pages of `group` that an engine has named itself. It says neither where they start nor what they follow."""

    group: Group


class Spot(NamedTuple):
    """The `number`th block of chain `chain` of a prefix, which ends at token `end`."""

    end: int
    chain: int
    number: int
    key: bytes


# Gives those of some blocks that are there and whole, by key, and the count of the damaged.
Reader = Callable[[Sequence[Spot]], tuple[dict[bytes, Bytes], int]]


def spots(prefix: Prefix, numbers: Iterable[Iterable[int]]) -> list[Spot]:
    """Some blocks of each chain, in the order of their tokens."""
    return sorted(
        Spot((number + 1) * chain.group.block_tokens, position, number, chain.keys[number])
        for position, (chain, chosen) in enumerate(zip(prefix.chains, numbers, strict=True))
        for number in chosen
    )


def spots_between(prefix: Prefix, first: int, last: int) -> list[Spot]:
    """The blocks that end after token `first`, and by token `last`."""
    return spots(prefix, (range(first // c.group.block_tokens, last // c.group.block_tokens) for c in prefix.chains))


class Below(Protocol):
    """Every method may raise anything, and may take as long as the network does. Many threads call it at once."""

    name: str  # To follow "the" in a message.
    reads_at_once: int  # Of one `Reader`. If it is 1, they come in the order of their tokens.

    def check(self) -> None:
        """Returns if the server answers. A ConfigError says that waiting will not help."""

    def describe(self, error: Exception) -> str:
        """The error in words, with no secret."""

    def find(self, prefix: Prefix, lacking: Sequence[Spot], limit: int) -> Iterator[list[bytes]]:
        """The keys that it has of `lacking`, a round trip at a time. It may leave out those that lengthen no hit."""

    def reading(self, prefix: Prefix, tokens: int) -> AbstractContextManager[Reader]:
        """For the blocks of a hit of `tokens`. To enter and to leave it does not wait."""

    def missing(self, prefix: Prefix, offered: Sequence[Spot]) -> list[Spot]:
        """Those that should be written. The rest count as used."""

    def write(self, prefix: Prefix, blocks: Sequence[tuple[Spot, Bytes, Geometry]]) -> None: ...

    def delete(self, prefix: Prefix | None, model: str | None, tenant: str | None) -> int:
        """Removes a prefix and its descendants, or else all of a model and a tenant, where None is any."""

    def close(self) -> None: ...
