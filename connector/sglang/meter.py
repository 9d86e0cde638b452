"""The sizes and speeds of recent batches, for SGLang's Prometheus histograms."""

import time
from collections import deque

_KEPT = 1024  # With metrics off, no one ever takes them.


class Meter:
    """One thread may `take` while others `note`."""

    def __init__(self) -> None:
        self._batches: deque[tuple[int, float]] = deque(maxlen=_KEPT)

    def note(self, pages: int, page_bytes: int, started: float) -> None:
        if pages:
            self._batches.append((pages, pages * page_bytes / 1e9 / max(time.perf_counter() - started, 1e-9)))

    def take(self) -> tuple[list[int], list[float]]:
        """The pages and the GB/s of each batch since the last call."""
        batches = [self._batches.popleft() for _ in range(len(self._batches))]
        return [pages for pages, _ in batches], [speed for _, speed in batches]
