"""How a byte cap is shared among the files of a folder."""

from collections.abc import Mapping
from dataclasses import dataclass

from tierkv.disk.database import PAGE_BYTES
from tierkv.sizes import GIB, KIB, MIB

_MARKER_BYTES = 24 * KIB
_LEAST_PIN_BYTES = 32 * PAGE_BYTES
_SHARD_RESERVE = 32 * PAGE_BYTES  # Tree roots, and the copies that each transaction makes of them.
_LARGE_FILE = 128 * MIB  # Its slack has room for those many times over.
_FILL = 0.9  # LMDB needs the rest to find runs of free pages.
_MAX_SHARDS = 128
SMALL_LOSS = 10**9  # Damage to a file's tree loses that file. None need be smaller than this, or 1% of the cap.


def fill_of(file_bytes: int) -> int:
    """The bytes of records that a file of this size is meant for."""
    return int((file_bytes - (_SHARD_RESERVE if file_bytes < _LARGE_FILE else 0)) * _FILL)


@dataclass(frozen=True)
class Budget:
    """Each file has a hard limit, and the limits add up to no more than the cap."""

    pin_bytes: int
    shards: int
    shard_bytes: int

    @classmethod
    def of(cls, cap_bytes: int, largest_record: int, pin_file_bytes: int = 0) -> "Budget":
        pin_bytes = max(min(cap_bytes // 100, GIB), _LEAST_PIN_BYTES, pin_file_bytes)
        rest = cap_bytes - pin_bytes - _MARKER_BYTES
        # Small files bound what damage costs, but each must hold many records.
        shards = max(rest // max(256 * MIB, 64 * largest_record), -(-rest // max(SMALL_LOSS, 8 * largest_record)))
        shards = max(1, min(_MAX_SHARDS, shards))
        return cls(pin_bytes, shards, rest // shards)

    @property
    def shard_fill(self) -> int:
        return fill_of(self.shard_bytes)

    @property
    def file_bytes(self) -> int:
        return self.shards * self.shard_bytes

    @property
    def record_bytes(self) -> int:
        return self.shards * self.shard_fill

    def next_to_split(self, lengths: Mapping[int, int]) -> int:
        """The smallest of the files that would be too large a loss, or 0."""
        most = max(SMALL_LOSS, self.shard_bytes * _MAX_SHARDS // 100)
        return min((number for number in lengths if lengths[number] > most), key=lengths.__getitem__, default=0)

    def room_beside(self, length: int) -> int:
        """For records, while a file of this length is being emptied."""
        return int(_FILL * (self.file_bytes - length))


def least_cap(largest_record: int) -> int:
    cap = int(largest_record / _FILL)
    while (short := largest_record - Budget.of(cap, largest_record).record_bytes) > 0:
        cap += short + PAGE_BYTES
    return cap


def share_out(budget: Budget, lengths: Mapping[int, int], used: int) -> tuple[dict[int, int], int]:
    """The limit of each file that is to stay, and the bytes that are left for new ones. A file cannot be made smaller.

    The other files are to be emptied. Those are the ones that the cap has no place for, and else one that is too large
    a loss, if the `used` bytes of all the records fit beside it.
    """
    limits, left = dict[int, int](), budget.file_bytes
    least = budget.shard_bytes // 4  # To make a file and to keep it alike, or its records would move for ever.
    for number in sorted(lengths, key=lambda number: -lengths[number]):
        if max(lengths[number], least) <= left:
            limits[number] = min(left, max(lengths[number], budget.shard_bytes))
            left -= limits[number]
    large = budget.next_to_split(lengths)
    if large and len(limits) == len(lengths) and used <= budget.room_beside(lengths[large]):
        del limits[large]
    elif limits and (rest := left % budget.shard_bytes) < least:
        limits[next(reversed(limits))] += rest
        left -= rest
    return limits, left
