"""Two kinds of time, both in seconds since the epoch."""

import time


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
