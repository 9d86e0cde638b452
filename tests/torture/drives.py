"""One drive of three fails, stalls or is away while a store works and is killed. Then it comes back, or never does."""

import contextlib
import shutil
import signal
from collections import Counter

from tests.torture.children import Child, in_child
from tests.torture.faults import Disk, disk_is
from tests.torture.folders import SORTS, TOKENS, load
from tests.torture.kills import NAMES, Promises, Victim
from tierkv import DiskError, PinError

FAULTS = ("away", *list(Disk)[1:])


class _Unread(Victim):
    """For a drive that gives no reads. What only that one holds is lost, and cannot be pinned."""

    def new_pin(self, name, expiry):
        try:
            return super().new_pin(name, expiry)
        except (PinError, DiskError):
            if load(self.store, name) == TOKENS:
                raise


def _live(send, sort, paths, bad, fault, promises, choose):
    """No other call may raise: the other drives keep every promise."""
    kind = _Unread if fault in (Disk.FAILING, Disk.STALLED) else Victim
    victim = kind(sort.open(paths, timeout=4 if fault is Disk.STALLED else 60), promises, send, choose, False)
    for _ in range(0 if fault == "away" else choose.randrange(12)):
        victim.act()
    with contextlib.nullcontext() if fault == "away" else disk_is(fault, bad):
        while True:
            victim.act()


def _check(sort, paths, promises):
    with sort.open(paths) as store:
        pins = {int(pin.id): pin for pin in store.pins()}
        for name, expiries in promises.pinned.items():
            assert name in pins, f"pin {name} is lost"
            assert pins[name].expiry in expiries, f"pin {name} has an old expiry"
            assert load(store, name) == TOKENS, f"the blocks of pin {name} are lost"
        assert not pins.keys() & promises.unpinned, "a released pin is back"
        found = {name: load(store, name) for name in range(NAMES)}
        assert not [name for name in promises.deleted if found[name]], "deleted blocks are back"


def trial(choose, folder, number, lives):
    sort, promises, figures = SORTS[number % len(SORTS)], Promises(), Counter()
    paths, aside = [folder / name for name in "abc"], folder / "elsewhere"
    in_child(_check, sort, paths, promises)
    for life in range(lives):
        bad, fault, last = choose.choice(paths), FAULTS[(number + life) % len(FAULTS)], choose.randrange(20, 70)
        if fault == "away":
            bad.rename(aside)
        present = [path for path in paths if path.exists()]
        child = Child(_live, sort, present, bad, fault, promises, choose)
        for step, told in enumerate(child.messages()):
            promises = told
            if step == last:
                child.kill()
        child.check(-signal.SIGKILL)
        if fault == "away":
            aside.rename(bad)
        if is_replaced := choose.random() < 0.4:
            shutil.rmtree(bad)
        in_child(_check, sort, paths, promises)
        promises.flushed.clear()
        figures.update(faults=1, drives_replaced=is_replaced, promises_checked=sum(map(len, vars(promises).values())))
    return figures
