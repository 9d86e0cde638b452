"""The values that the store's methods take and return."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any

from tierkv.errors import InputError
from tierkv.expiry import Expiry

TIER_NAMES = ("gpu", "host", "disk")


class Priority(StrEnum):
    """LOW blocks leave a tier first and never displace a NORMAL one. A hit makes them NORMAL."""

    NORMAL = "normal"
    LOW = "low"


def parse_priority(value: object) -> Priority:
    if not isinstance(value, str) or value.lower() not in tuple(Priority):
        raise InputError(f"A priority must be Priority.NORMAL or Priority.LOW, not {value!r}.")
    return Priority(value.lower())


@dataclass(frozen=True)
class Hit:
    """The length of a stored prefix, and how many of its tokens each tier serves."""

    tokens: int
    by_tier: dict[str, int]


def miss() -> Hit:
    return Hit(0, dict.fromkeys(TIER_NAMES, 0))


@dataclass(frozen=True)
class Loaded(Hit):
    """A hit with its KV: a tensor, or a tuple with an entry per group if the layout was given `groups`."""

    kv: Any


@dataclass(frozen=True)
class Pin:
    """A pin as it stood when it was asked for. `expires_at` is None if it lasts until it is released."""

    id: str
    model: str
    tenant: str
    tokens: int
    nbytes: int
    tier: str
    expiry: Expiry | None
    expires_at: datetime | None


class Reason(StrEnum):
    """Why a match stopped."""

    COMPLETE = "complete"
    SHORTER_THAN_BLOCK = "shorter_than_block"
    NEVER_STORED = "never_stored"
    DIVERGES = "diverges"
    EVICTED = "evicted"
    DELETED = "deleted"
    IDLE = "idle"
    DAMAGED = "damaged"
    MISSING_WINDOW = "missing_window"
    MISSING_STATE = "missing_state"
    DECLINED = "declined"


_PHRASES = {
    Reason.COMPLETE: "that is the whole prompt",
    Reason.SHORTER_THAN_BLOCK: "the rest is shorter than a block",
    Reason.NEVER_STORED: "the next block was never stored, or left too long ago to be remembered",
    Reason.DIVERGES: "the next block differs from a stored prefix",
    Reason.EVICTED: "the next block was evicted",
    Reason.DECLINED: "the next block was declined, as it promised fewer hits than what it would have pushed out",
    Reason.DELETED: "the next block was deleted",
    Reason.IDLE: "the next block was removed for being idle",
    Reason.DAMAGED: "the next block was found damaged",
    Reason.MISSING_WINDOW: "more is stored, but its sliding window is missing",
    Reason.MISSING_STATE: "more is stored, but its recurrent state is missing",
}


@dataclass(frozen=True)
class Explanation:
    """Where a match stopped and why. `when` is the time that the block left; `text` is the prompt from `token` on."""

    reason: Reason
    token: int
    when: datetime | None = None
    text: str | None = None

    def __str__(self) -> str:
        when = f" (since {self.when:%Y-%m-%d %H:%M:%S} UTC)" if self.when else ""
        text = f" The prompt goes on: {self.text!r}" if self.text else ""
        return f"The match stops at token {self.token}: {_PHRASES[self.reason]}{when}.{text}"


@dataclass(frozen=True)
class TierStats:
    capacity_bytes: int = 0
    used_bytes: int = 0
    pinned_bytes: int = 0
    blocks: int = 0
    hit_tokens: int = 0
    evicted_blocks: int = 0


@dataclass(frozen=True)
class DriveStats:
    """`health` is "ok", "full", "failing", "stalled" or "missing". Bytes are those of records, as they lie on disk."""

    path: str
    health: str
    used_bytes: int = 0
    cap_bytes: int = 0
    written_bytes: int = 0
    errors: int = 0


@dataclass(frozen=True)
class Stats:
    """What the store holds now, and counts since it was opened."""

    tiers: dict[str, TierStats]
    requested_tokens: int
    hit_tokens: int
    stored_blocks: int
    dropped_blocks: int
    damaged_blocks: int
    damaged_files: int
    disk_errors: int
    device_errors: int
    timeouts: int
    leases: int
    pins: int
    file_bytes: int
    remote_errors: int = 0
    remote_dropped_blocks: int = 0
    drives: tuple[DriveStats, ...] = ()
