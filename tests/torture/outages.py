"""A disk, a device or a thread that fails under a store in use, and then works again if it can."""

import contextlib
import itertools
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.support.audit import audit_idle
from tests.support.late_device import LAUNCH_FAILURE, LateDevice
from tests.support.waiting import be_patient, wait_for
from tests.torture.children import in_child
from tests.torture.faults import Disk, calls_struck, disk_is
from tests.torture.folders import SORTS, TOKENS, delete, load, pin, put, tenant_of, tokens_of
from tierkv import DeviceError, DiskError, PinError, disk
from tierkv.core.device import DeviceJobs

TIMEOUT = 0.5
_BOUND = 15  # Seconds. A call may wait for the timeout at several steps, and the machine may be busy.
_KEPT, _DELETED, _OLD, _LATER = 0, 1, range(2, 10), range(50, 56)


@contextlib.contextmanager
def _disk(state, store, folder, device, choose):
    with disk_is(state, folder):
        yield calls_struck


@contextlib.contextmanager
def _failing_copies(store, folder, device, choose):
    calls = ["memcpyAsync", "memcpyAsync", "eventRecord", "streamWaitEvent"]
    real, struck = device._enter, []

    def enter(name, *args):
        if name in chosen and choose.random() < 0.15:
            struck.append(name)
            raise RuntimeError(f"cudaErrorInvalidValue: injected into {name}")
        real(name, *args)

    chosen, device._enter = calls[: choose.randrange(2, 5)], enter
    yield struck.__len__
    device._enter = real


@contextlib.contextmanager
def _dead_device(store, folder, device, choose):
    device.status = LAUNCH_FAILURE
    yield lambda: store.stats().device_errors


class _Assassin:
    """Raises in one of the store's threads as it enters a function, any but those of the directory's bookkeeping."""

    def __init__(self):
        self.thread, self.struck = None, 0
        threading.settrace(self._trace)

    def _trace(self, frame, event, _):
        if threading.current_thread().name != self.thread:
            return
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        on_files = module.startswith(f"{disk.__name__}.") and not self.lock._is_owned()
        if on_files or frame.f_code is DeviceJobs.carry_on.__code__:
            self.calls -= 1
            if self.calls < 0:
                self.thread, self.struck = None, self.struck + 1
                print("Raising in", module, function, file=sys.stderr, flush=True)
                raise self.error

    @contextlib.contextmanager
    def strike(self, thread, store, folder, device, choose):
        self.error = choose.choice([MemoryError, SystemExit])  # No `except Exception` sees the second.
        self.calls = choose.randrange(2 if thread == "tierkv-device" else choose.choice([8, 100]))
        self.lock, self.thread = store._core.lock, thread
        yield lambda: self.struck
        self.thread = None


def _use(store, choose, worker):
    """Returns the seconds of the longest call."""
    longest = 0
    for _ in range(8):
        name, old = choose.randrange(10 + 10 * worker, 20 + 10 * worker), choose.choice(_OLD)
        calls = [partial(put, store, name), partial(load, store, name), partial(load, store, old), store.stats]
        calls.append(partial(store.prefetch, tokens_of(old), tenant=tenant_of(old)))
        promises = [partial(store.flush, TIMEOUT), partial(delete, store, name), partial(_pin_briefly, store, name)]
        for call in [*calls, *choose.sample(promises, choose.random() < 0.4)]:
            start = time.monotonic()
            with contextlib.suppress(*([] if call in calls else [DiskError, DeviceError, PinError])):
                call()
            longest = max(longest, time.monotonic() - start)
    return longest


def _pin_briefly(store, name):
    store.unpin(pin(store, name).id)


def _check(sort, folder, fault, choose):
    on_device = "device" in fault or choose.random() < 0.3
    device, assassin = LateDevice(choose.random()), _Assassin()
    faults = {f"{state.name.lower().replace('_', '-')} disk": partial(_disk, state) for state in list(Disk)[1:]}
    faults |= {"failing device copy": _failing_copies, "dead device": _dead_device}
    faults |= {f"dead {name} thread": partial(assassin.strike, f"tierkv-{name}") for name in _THREADS}
    # As in real use, the batches that a stalled disk holds on to are small beside the host tier.
    # The disk must evict nothing, and a tiny block's record takes several times its KV.
    opened = partial(sort.open, folder, host=6 * sort.sequence_bytes, disk=60 * sort.sequence_bytes + 2**23)
    with opened() as store:
        for name in (_KEPT, _DELETED, *_OLD):
            put(store, name)
        pin(store, _KEPT, tier="host")
    settings = {"gpu": 2 * sort.sequence_bytes, "_device": device} if on_device else {}
    store = opened(timeout=TIMEOUT, write=choose.choice(["behind", "on_eviction"]), **settings)

    with faults[fault](store, folder, device, choose) as struck, ThreadPoolExecutor() as pool:
        with contextlib.suppress(DiskError):
            delete(store, _DELETED)
        longest = 0
        while not (longest and struck()):
            longest = max(longest, *pool.map(partial(_use, store, choose), range(2)))
            if fault == "dead device thread":  # It works only while no one calls.
                time.sleep(0.6)
        assert longest < _BOUND, f"a call took {longest:.0f} seconds"
        if fault != "failing device copy":
            assert load(store, _KEPT) == TOKENS, "memory no longer serves"
            fresh = itertools.count(100)
            wait_for(lambda: put(store, name := next(fresh)) == load(store, name) == TOKENS)

    be_patient(store)
    store.flush(60)
    for name in _LATER:
        assert put(store, name) == load(store, name) == TOKENS, "the store has not recovered"
    store.flush(60)
    audit_idle(store)
    store.close()
    assert device.violations == []
    with opened() as store:
        kept = _LATER if fault in _MAY_DROP_RECORDS else [*_LATER, *_OLD, _KEPT]
        lost = {name: tokens for name in kept if (tokens := load(store, name)) < TOKENS}
        assert not lost, f"blocks are not on the disk: by sequence, it has only {lost} of {TOKENS} tokens"
        assert load(store, _DELETED) == 0, "deleted blocks are back"
        assert store.stats().damaged_files == 0
    return Counter(outages=1, most_seconds_in_a_call=longest)


_THREADS = ("write", "encode", "read", "device")
_MAY_DROP_RECORDS = ("failing disk", "dead read thread")  # One that cannot be read counts as damaged.
FAULTS = (
    *(f"{state} disk" for state in ("full", "read-only", "failing", "stalled")),
    "failing device copy",
    "dead device",
    *(f"dead {name} thread" for name in _THREADS),
)


def trial(choose, folder, number):
    return in_child(_check, choose.choice(SORTS), folder, FAULTS[number % len(FAULTS)], choose)
