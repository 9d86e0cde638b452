"""How a byte cap is shared among the files of a folder."""

from dataclasses import dataclass

from tierkv.disk.database import LOCK_FILE_BYTES, PAGE_BYTES
from tierkv.sizes import GIB, KIB, MIB

_MARKER_BYTES = 8 * KIB
_LEAST_PIN_BYTES = 32 * PAGE_BYTES
_SHARD_RESERVE = 32 * PAGE_BYTES  # Tree roots, and the copies that each transaction makes of them.
_FILL = 0.9  # LMDB needs the rest to find runs of free pages.
_MAX_SHARDS = 16


@dataclass(frozen=True)
class Budget:
    """Each file has a hard limit, and the limits add up to no more than the cap."""

    pin_bytes: int
    shards: int
    shard_bytes: int

    @classmethod
    def of(cls, cap_bytes: int, largest_record: int, pin_file_bytes: int = 0) -> "Budget":
        pin_bytes = max(min(cap_bytes // 100, GIB), _LEAST_PIN_BYTES, pin_file_bytes)
        rest = cap_bytes - pin_bytes - LOCK_FILE_BYTES - _MARKER_BYTES
        # Damage to a file's tree loses that file, so there are several, but each must hold many records.
        shards = max(1, min(_MAX_SHARDS, rest // max(256 * MIB, 64 * largest_record)))
        return cls(pin_bytes, shards, rest // shards - LOCK_FILE_BYTES)

    @property
    def shard_fill(self) -> int:
        return int((self.shard_bytes - _SHARD_RESERVE) * _FILL)

    @property
    def record_bytes(self) -> int:
        return self.shards * self.shard_fill


def least_cap(largest_record: int) -> int:
    cap = int(largest_record / _FILL)
    while (short := largest_record - Budget.of(cap, largest_record).record_bytes) > 0:
        cap += short + PAGE_BYTES
    return cap
