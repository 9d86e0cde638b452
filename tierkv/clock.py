"""Two kinds of time, both in seconds since the epoch, and deadlines."""

import time

LONGEST_SECONDS = 1e8  # The standard library's waits overflow at some hundreds of years.


class Clock:
    """`wall` follows the system clock. `steady` starts equal to it and ignores its jumps."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def wall(self) -> float:
        return time.time()

    def steady(self) -> float:
        return time.monotonic() + self._offset

    def skew(self) -> int:
        """What to add to a steady time to get a wall time. Whole seconds, so that jitter reorders nothing."""
        return round(self.wall() - self.steady())


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._seconds = min(seconds, LONGEST_SECONDS)
        self.renew()

    def renew(self) -> None:
        self._start = time.monotonic()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def left(self) -> float:
        return max(0.0, self._seconds - self.elapsed)
