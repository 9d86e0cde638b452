"""Which prefixes a model with several pools can resume from."""

from collections.abc import Callable, Sequence
from typing import Any

from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolName, PoolTransferResult

from tierkv.errors import InputError


def leading(found: Sequence[bool]) -> int:
    return found.index(False) if False in found else len(found)


def _lengths(transfer: Any, found: Sequence[bool]) -> set[int]:
    """The lengths, in pages, for which one pool has all that is needed."""
    if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
        return set(range(1, leading(found) + 1))
    if transfer.hit_policy != PoolHitPolicy.TRAILING_PAGES:
        raise InputError(f"The {transfer.name} pool has the hit policy {transfer.hit_policy}, which tierkv lacks.")
    window, run, lengths = len(transfer.keys or ()) or 1, 0, set()
    for length, is_stored in enumerate(found, 1):
        run = run + 1 if is_stored else 0
        if run >= min(window, length):
            lengths.add(length)
    return lengths


def restorable(keys: list[str], transfers: Sequence[Any], has: Callable[[str, list[str]], list[bool]]) -> Any:
    """Lists every length and not just the longest: states have gaps, and the ranks must agree on one they all have."""
    keys = keys[: leading(has(PoolName.KV.value, keys))]
    common, longest = set(range(1, len(keys) + 1)), {PoolName.KV.value: len(keys)}
    for transfer in transfers:
        lengths = _lengths(transfer, has(transfer.name, keys))
        longest[transfer.name] = max(lengths, default=0)
        common &= lengths
    return PoolTransferResult(max(common, default=0), longest, sorted(common))
