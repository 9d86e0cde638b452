from tierkv.clock import Clock


class HandClock(Clock):
    """Time passes only by `advance`. `jump` moves the system clock alone."""

    def __init__(self, now=1_800_000_000.0):
        self.now, self.offset = now, 0.0

    def wall(self):
        return self.now + self.offset

    def steady(self):
        return self.now

    def advance(self, seconds):
        self.now += seconds

    def jump(self, seconds):
        self.offset += seconds
