"""When a pin ends."""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta
from numbers import Real
from typing import Protocol, runtime_checkable

from tierkv.errors import InputError


@runtime_checkable
class Expiry(Protocol):
    """A strategy for ending a pin."""

    def deadline(self, pinned_at: float, used_at: float) -> float:
        """When the pin ends, given when it was made and last hit. All three are seconds since the epoch.

        It is asked again when its last answer comes due, so a later hit may move the deadline on but not back.
        It runs under the store's lock: be quick, and do not call the store.
        """


@dataclass(frozen=True, init=False)
class Sliding:
    """Ends a pin once it has had no hit for `seconds`."""

    seconds: float

    def __init__(self, seconds: float | timedelta) -> None:
        if isinstance(seconds, timedelta):
            seconds = seconds.total_seconds()
        if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
            raise InputError(f"Sliding needs a positive number of seconds or a timedelta, not {seconds!r}.")
        object.__setattr__(self, "seconds", float(seconds))

    def deadline(self, pinned_at: float, used_at: float) -> float:
        return used_at + self.seconds


@dataclass(frozen=True)
class Until:
    """Ends a pin at a time on the system clock. A datetime with no zone is local time."""

    when: datetime

    def __post_init__(self) -> None:
        if not isinstance(self.when, datetime):
            raise InputError(f"Until needs a datetime, not {self.when!r}. For a duration use Sliding.")
        try:
            self.when.timestamp()
        except (ValueError, OverflowError):
            raise InputError(f"{self.when} is out of range. For a pin that never ends, give no expiry.") from None

    def deadline(self, pinned_at: float, used_at: float) -> float:
        return self.when.timestamp()
