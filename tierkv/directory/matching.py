"""How much of a prompt is stored, where, and why not more. Nothing here changes anything."""

from bisect import bisect_left
from collections.abc import Callable, Container, Iterable, Sequence, Set
from datetime import UTC, datetime
from functools import cache
from itertools import repeat
from operator import itemgetter
from typing import NamedTuple

from tierkv.directory.index import Index
from tierkv.directory.placement import Placement
from tierkv.directory.queues import NO_BLOCK
from tierkv.directory.tier import Tier
from tierkv.keys import Chain, Prefix
from tierkv.layout import Recurrent
from tierkv.results import TIER_NAMES, Explanation, Hit, Reason
from tierkv.spans import Spans

NOTHING: Set[bytes] = frozenset()


class Piece(NamedTuple):
    """A block as a part of one prefix: the `number`th of chain `chain`, ending at token `end`."""

    end: int
    chain: int
    number: int
    block: int


class Placed(NamedTuple):
    """A piece with leased room in memory."""

    piece: Piece
    tier: Tier
    spans: Spans


def leading(chain: Chain, stored: Callable[[bytes], object], start: int = 0) -> int:
    """How many of a chain's blocks are stored, from the first on. The first `start` are taken to be."""
    for count, key in enumerate(chain.keys[start:], start):
        if not stored(key):
            return count
    return len(chain.keys)


def _chained_tokens(prefix: Prefix, stored: Callable[[bytes], object]) -> int:
    tokens = min(leading(c, stored) * c.group.block_tokens for c in prefix.chains if c.kind.chained)
    return tokens - tokens % prefix.step


def _gap(prefix: Prefix, tokens: int, stored: Callable[[bytes], object]) -> tuple[Chain, int] | None:
    """A window or state block that a hit of `tokens` needs and lacks."""
    for chain in prefix.chains:
        if not chain.kind.chained:
            for number in reversed(chain.needed(tokens)):
                if not stored(chain.keys[number]):
                    return chain, number
    return None


def match(prefix: Prefix, stored: Callable[[bytes], object], limit: int | None = None) -> int:
    """The longest hit, in tokens."""
    tokens = _chained_tokens(prefix, stored)
    if limit is not None:
        tokens = min(tokens, limit - limit % prefix.step)
    while gap := _gap(prefix, tokens, stored):
        start = gap[1] * gap[0].group.block_tokens
        tokens = start - start % prefix.step
    return tokens


def pieces(index: Index, prefix: Prefix, tokens: int) -> list[Piece]:
    """The blocks of a hit, in the order of their tokens."""
    return sorted(
        Piece((number + 1) * chain.group.block_tokens, position, number, index.blocks[chain.keys[number]])
        for position, chain in enumerate(prefix.chains)
        for number in chain.needed(tokens)
    )


@cache
def _ranks(tiers: tuple[tuple[int, str], ...]) -> bytes:
    """For each value of a block's `where`, its fastest tier as an index of TIER_NAMES."""
    return bytes(next((TIER_NAMES.index(name) for bit, name in tiers if where & bit), 0) for where in range(256))


def locate(
    placement: Placement, prefix: Prefix, limit: int | None = None, below: Container[bytes] = ()
) -> Sequence[int]:
    """The `origins` of the longest hit, which so has as many steps."""
    index, chain, step = placement.index, prefix.anchor, prefix.step
    if not below and len(prefix.chains) == 1 and chain.group.block_tokens == step:
        places = _places(index, chain.keys if limit is None else chain.keys[: limit // step])
        if places is not None:
            return places.translate(_ranks(tuple((tier.bit, tier.name) for tier in placement.tiers.all)))
    return origins(placement, prefix, match(prefix, index.stored, limit), below)


def locate_with(placement: Placement, prefix: Prefix, found: Set[bytes], limit: int | None = None) -> Sequence[int]:
    """As `locate`, counting the blocks that were `found` in the shared tier."""
    stored = placement.index.stored
    if below := {key for key in found if not stored(key)}:
        return origins(placement, prefix, match(prefix, lambda key: key in below or stored(key), limit), below)
    return locate(placement, prefix, limit)


def _places(index: Index, keys: list[bytes]) -> bytes | None:
    """The `where` of each leading block that is stored. None if the tree does not link them as the keys do.

    It finds the last known key and climbs from there. In a large index each look-up by key would miss the caches.
    """
    count, parent = bisect_left(keys, True, key=lambda key: key not in index.blocks), index.parent
    if not count:
        return b""
    block = index.blocks[keys[count - 1]]
    # `NO_BLOCK` is stored nowhere, so it ends a whole hit. With it `pick` also gives a tuple for one block.
    blocks = [NO_BLOCK, block, *[block := parent[block] for _ in repeat(None, count - 1)]]
    pick = itemgetter(*reversed(blocks))
    if pick(index.key) != (*keys[:count], b""):
        return None
    places = bytes(pick(index.where))
    return places[: places.index(0)]


def origins(placement: Placement, prefix: Prefix, tokens: int, below: Container[bytes] = ()) -> list[int]:
    """For each step of a hit, the slowest tier that any of its blocks must come from, as an index of TIER_NAMES.

    The blocks of `below` come from a tier past the last of those.
    """
    index, step = placement.index, prefix.step
    rank = _ranks(tuple((tier.bit, tier.name) for tier in placement.tiers.all))
    slowest = [0] * (tokens // step)
    for chain in prefix.chains:
        per_step = step // chain.group.block_tokens
        for number in chain.needed(tokens):
            key = chain.keys[number]
            tier_rank = len(TIER_NAMES) if below and key in below else rank[index.where[index.blocks[key]]]
            if tier_rank > slowest[number // per_step]:
                slowest[number // per_step] = tier_rank
    return slowest


def tally(steps: Sequence[int], step: int, names: Iterable[str] = TIER_NAMES, have: int = 0) -> Hit:
    """Adds up `origins` by tier, but for the first `have` tokens."""
    steps = steps[have // step :]
    by_tier = {
        name: steps.count(rank) * step - (have % step if rank in steps[:1] else 0) for rank, name in enumerate(names)
    }
    return Hit(sum(by_tier.values()), by_tier)


def explain(placement: Placement, prefix: Prefix, found: Set[bytes] = NOTHING) -> Explanation:
    """Looks only at the prefix's own keys and their siblings, all of which belong to its tenant."""
    index = placement.index
    tokens = match(prefix, index.stored)
    if found and tokens < (tokens := len(locate_with(placement, prefix, found)) * prefix.step) < prefix.whole_tokens:
        return Explanation(Reason.NEVER_STORED, tokens)  # The shared tier keeps no history.
    whole = Reason.COMPLETE if 0 < tokens == prefix.tokens else Reason.SHORTER_THAN_BLOCK
    return shortfall(placement, prefix, tokens, prefix.whole_tokens) or Explanation(whole, tokens)


def shortfall(placement: Placement, prefix: Prefix, tokens: int, wanted: int) -> Explanation | None:
    """Why a hit of `tokens` is not one of `wanted`, or None if that is stored. It looks only past the hit."""
    index = placement.index
    stops = [(c, leading(c, index.stored, tokens // c.group.block_tokens)) for c in prefix.chains if c.kind.chained]
    chained = min(wanted, *(count * chain.group.block_tokens for chain, count in stops))
    chained -= chained % prefix.step
    if gap := _gap(prefix, chained, index.stored) if chained > tokens else None:
        chain, number = gap
        reason = Reason.MISSING_STATE if isinstance(chain.group, Recurrent) else Reason.MISSING_WINDOW
    elif chained == wanted:
        return None
    else:
        chain, number = min(stops, key=lambda stop: (stop[1] + 1) * stop[0].group.block_tokens)
        parent = number and index.blocks.get(chain.keys[number - 1])
        forks = parent and index.forks(parent, index.blocks.get(chain.keys[number], 0))
        reason = Reason.DIVERGES if forks else Reason.NEVER_STORED
    if left := placement.departures.get(chain.keys[number]):
        reason = reason if gap and left.reason is Reason.EVICTED else left.reason
        return Explanation(reason, tokens, datetime.fromtimestamp(left.when, UTC))
    return Explanation(reason, tokens)
