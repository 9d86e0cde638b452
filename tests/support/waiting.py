"""Ways to hold a thread at a chosen point, so that a test needs no luck and no timing."""

import threading
import time

_GIVE_UP = 60


def wait_for(condition, seconds=_GIVE_UP):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)


def be_patient(store):
    """For a store whose timeout was short for a fault. What must succeed now may take long on a busy machine."""
    store._core.timeout = _GIVE_UP


class Gate:
    """Stalls each call of `owner.name` until it is opened."""

    def __init__(self, monkeypatch, owner, name):
        self._arrived, self._opened = threading.Event(), threading.Event()
        real = getattr(owner, name)

        def stalled(*args, **kwargs):
            self._arrived.set()
            self._opened.wait(_GIVE_UP)
            return real(*args, **kwargs)

        monkeypatch.setattr(owner, name, stalled)

    def wait_for_arrival(self):
        assert self._arrived.wait(_GIVE_UP)

    def open(self):
        self._opened.set()
