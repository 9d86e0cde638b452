"""Long work on the directory, in slices of time between which others have the lock and the GIL."""

import threading
import time
from collections.abc import Callable, Iterator

_SLICE_SECONDS, _BREAK_SECONDS = 0.0003, 0.00002


def one(steps: Iterator[int]) -> tuple[int, bool]:
    """The sum of the steps of one slice of time, and whether they were the last."""
    total, end = 0, time.monotonic() + _SLICE_SECONDS
    for count in steps:
        total += count
        if time.monotonic() > end:
            return total, False
    return total, True


def run(lock: threading.Condition, begin: Callable[[], Iterator[int]], between: Callable[[], None]) -> int:
    """Adds up all the steps. `begin` and `between` are called with the lock held."""
    with lock:
        total, is_over = one(steps := begin())
    while not is_over:
        time.sleep(_BREAK_SECONDS)
        with lock:
            more, is_over = one(steps)
            total += more
            between()
    return total
