"""`kill -9` during opening, stores, eviction, deletion and changes of pins. Each folder lives through many."""

import signal
import time
from collections import Counter
from dataclasses import dataclass, field

from tests.support.late_device import LateDevice
from tests.torture import faults
from tests.torture.children import Child, in_child
from tests.torture.folders import SORTS, TOKENS, delete, load, pin, put, tenant_of, tokens_of
from tierkv import Sliding
from tierkv.disk import budget
from tierkv.disk.survey import survey

_RECENT = 4  # A tight disk has room for so many sequences, and for the pins.
NAMES = 60


@dataclass
class Promises:
    """A promise is struck out before the call that may undo it, and written in after the call that makes it."""

    flushed: set = field(default_factory=set)
    deleted: set = field(default_factory=set)
    pinned: dict = field(default_factory=dict)  # A name -> the expiries that its pin may have.
    unpinned: set = field(default_factory=set)


class Victim:
    def __init__(self, store, promises, send, choose, tight):
        self.store, self.promises, self.choose, self.tight = store, promises, choose, tight
        self.tell = lambda: send(promises)
        self.recent = []

    def act(self):
        self.choose.choices([self.put, self.flush, self.delete, self.pin], [5, 2, 1, 2])[0]()
        self.tell()

    def _make_way(self):
        if self.tight:
            del self.recent[: 1 - _RECENT]
            self.promises.flushed &= set(self.recent)

    def put(self):
        name = self.choose.randrange(NAMES)
        self.promises.deleted.discard(name)
        self._make_way()
        self.tell()
        assert put(self.store, name) == TOKENS
        self.recent.append(name)
        return name

    def flush(self):
        self.store.flush()
        self.promises.flushed |= set(self.recent) - {None}

    def delete(self):
        name = self.choose.choice(
            [*(n for n in self.recent[-3:] if n is not None), *self.promises.pinned, self.choose.randrange(NAMES)]
        )
        whole_tenant = self.choose.random() < 0.15
        names = {other for other in range(NAMES) if tenant_of(other) == tenant_of(name)} if whole_tenant else {name}
        self.recent = [None if other in names else other for other in self.recent]
        self.promises.flushed -= names
        self.promises.pinned = {other: kept for other, kept in self.promises.pinned.items() if other not in names}
        self.tell()
        self.store.delete(tenant=tenant_of(name)) if whole_tenant else delete(self.store, name)
        self.promises.deleted |= names
        self.promises.unpinned |= names

    def pin(self):
        held = [int(pin.id) for pin in self.store.pins()]
        if len(held) >= 2:
            self.promises.pinned.pop(name := self.choose.choice(held), None)
            self._make_way()  # On the disk, the release of a pin counts as a use.
            self.recent.append(None)
            self.tell()
            self.store.unpin(str(name))
            self.promises.unpinned.add(name)
            return
        name = held[0] if held and self.choose.random() < 0.4 else self.put()
        expiry = Sliding(self.choose.randrange(10**5, 10**6))
        self.promises.unpinned.discard(name)
        self.promises.pinned.get(name, []).append(expiry)
        self.tell()
        if self.store.extend_pin(str(name), expiry) if name in held else self.new_pin(name, expiry):
            self.promises.pinned[name] = [expiry]

    def new_pin(self, name, expiry):
        return pin(self.store, name, expiry)


def live(send, sort, paths, settings, tight, promises, choose, fuse=0, file_sizes=None):
    if file_sizes:
        budget.MIB, budget.SMALL_LOSS = file_sizes
    faults.kill_at_change(fuse, paths[0].parent)
    device = {"gpu": 3 * sort.sequence_bytes, "_device": LateDevice(fuse)} if choose.random() < 0.25 else {}
    victim = Victim(sort.open(paths, **settings, **device), promises, send, choose, tight)
    while True:
        victim.act()


def check(sort, paths, settings, promises, closes):
    problems = [
        problem for path in paths if any(path.glob("*.json")) for problem in survey(path, True, sort.keys).problems
    ]
    assert not problems, problems
    store = sort.open(paths, **settings)
    pins = {int(pin.id): pin for pin in store.pins()}
    for name, expiries in promises.pinned.items():
        assert name in pins, f"pin {name} is lost"
        assert pins[name].expiry in expiries, f"pin {name} has an old expiry"
    assert not pins.keys() & promises.unpinned, "a released pin is back"
    found = {name: load(store, name) for name in range(NAMES)}
    for name in {*promises.flushed, *pins}:
        why = store.explain(tokens_of(name), tenant=tenant_of(name))
        assert found[name] == TOKENS, f"sequence {name} is lost, with {promises} and pins {list(pins)}. {why}"
    assert not [name for name in promises.deleted if found[name]], "deleted blocks are back"
    stats = store.stats()
    assert (stats.damaged_blocks, stats.damaged_files) == (0, 0)
    if closes:
        store.close()


def tight_cap(sort, choose):
    """A cap that changes has the next owner move records to new files, and that may be killed too."""
    return 440_000 + choose.randrange(9, 14) * (sort.sequence_bytes + 6000)


def trial(choose, folder, number, lives):
    sort, tight, promises = SORTS[number % len(SORTS)], number // len(SORTS) % 2 != number % 2, Promises()
    figures, paths = Counter(), [folder / name for name in "ab"[: 1 + (number % 3 == 0)]]
    for _ in range(lives):
        cap = {"disk": len(paths) * tight_cap(sort, choose)} if tight else {}
        # As after a version that made fewer files: those that are now too large are split in the background.
        sizes = None if tight else choose.choice([None, None, (2**20, 10**9), (budget.MIB, 400_000)])
        settings = cap | {"write": choose.choice(["behind", "on_eviction"])}
        if tight:
            promises.flushed.clear()
        fuse = choose.choice([0, 0, 0, choose.randrange(1, 12), choose.randrange(1, 300), choose.randrange(1, 300)])
        child = Child(live, sort, paths, settings, tight, promises, choose, fuse, sizes)
        last, delay = choose.randrange(80), choose.random() * 0.003
        for step, told in enumerate(child.messages()):
            promises = told
            if step == last and not fuse:
                time.sleep(delay)
                child.kill()
        child.check(-signal.SIGKILL)
        in_child(check, sort, paths, settings, promises, choose.random() < 0.5)
        figures.update(kills=1, within_a_write=bool(fuse), promises_checked=sum(map(len, vars(promises).values())))
    return figures
