"""Many operations from eight threads on tiers of a few blocks, through the runtime that runs work late."""

import contextlib
import gc
import random
import sys
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.audit import audit, audit_idle
from tests.support.kv import BLOCK, LAYOUT, assert_same, kv_for, sequence
from tests.support.rigs import LateRig
from tests.torture.children import in_child, record_log
from tests.torture.folders import KEY, TENANTS
from tierkv import PinError, Sliding
from tierkv.core import heap
from tierkv.directory import departures, history
from tierkv.sizes import KIB, MIB

THREADS, ROUNDS = 8, 10
_CAP = 400 * KIB
_MOST_GROWTH = 4 * MIB


class _User:
    """Most sequences are new, so whatever the store keeps for each key would pile up. Their heads are shared."""

    def __init__(self, rig, store, known, seed):
        self.rig, self.store, self.known, self.choose = rig, store, known, random.Random(seed)
        self.figures = Counter()

    def run(self, count):
        acts = {self.put: 12, self.load: 16, self.look: 55, self.move: 12, self.pin: 2, self.delete: 1, self.watch: 2}
        for act in self.choose.choices(list(acts), list(acts.values()), k=count):
            act(*self.known[self.choose.randrange(self.choose.choice([8, len(self.known)]))])
            self.figures["operations"] += 1
        return self.figures

    def new(self):
        tenant, head = self.choose.choice(TENANTS), sequence(self.choose.randrange(4), self.choose.randrange(3))
        tokens = sequence(self.choose.random(), self.choose.randrange(1, 4), after=head)
        return tokens, tenant, kv_for(tokens, LAYOUT, tenant)

    def put(self, tokens, tenant, kv):
        if self.choose.random() < 0.7:
            tokens, tenant, kv = fresh = self.new()
            self.known[self.choose.randrange(self.choose.choice([8, len(self.known)]))] = fresh
        source, priority = self.rig.to_device(kv), self.choose.choice(["normal", "normal", "low"])
        self.store.put(tokens, source, tenant=tenant, priority=priority)
        self.rig.compute(source.zero_)

    def load(self, tokens, tenant, kv):
        loaded = self.store.load(tokens, tenant=tenant)
        assert_same(self.rig.to_host(loaded.kv), kv[:, :, : loaded.tokens])
        self.figures.update({f"{tier}_hits": 1 for tier, count in loaded.by_tier.items() if count})

    def look(self, tokens, tenant, _):
        self.choose.choice([self.store.lookup, self.store.explain])(tokens, tenant=tenant)

    def move(self, tokens, tenant, _):
        self.choose.choice([self.store.prefetch, self.store.demote])(tokens, tenant=tenant)

    def pin(self, tokens, tenant, _):
        with contextlib.suppress(PinError):
            if (pins := self.store.pins()) and self.choose.random() < 0.5:
                self.store.unpin(self.choose.choice(pins).id)
            else:
                tier = self.choose.choice(["gpu", "host", "disk"])
                self.store.pin(tokens, Sliding(self.choose.random() / 2 + 0.01), tenant=tenant, tier=tier)

    def delete(self, tokens, tenant, _):
        self.store.delete(tokens if self.choose.random() < 0.95 else None, tenant=tenant)

    def watch(self, *_):
        assert self.store.stats().file_bytes <= _CAP, "the files are over their cap"
        if (chance := self.choose.random()) < 0.1:
            audit(self.store)
        elif chance < 0.12:
            self.store.flush()


def _resident_bytes():
    """Not what malloc keeps once freed, such as the 7 MiB of Python's table of interned strings when it is rebuilt."""
    gc.collect()
    heap.trim()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) * KIB


def _said(log):
    """A full tier leaves out a block whose parent it has let go, and `flush` rightly says so."""
    return [said for record in log if "no room for their sequences" not in (said := record.getMessage())]


def _soak(folder, choose, number, operations):
    gc.freeze()
    sys.setswitchinterval(0.001)
    # These are bounded, but at full size they would be filling for most of the run, and would hide a leak.
    departures.REMEMBERED //= 16
    history.STRETCHES //= 16
    log, rig, figures, sizes = record_log(), LateRig(choose.random()), Counter(), []
    rig.device.calls = deque(maxlen=16)
    settings = [{}, {"write": "on_eviction", "eviction": "adaptive", "encryption_keys": KEY}][number % 2]
    store = rig.open(LAYOUT, folder, gpu=16 * BLOCK, host=32 * BLOCK, disk=_CAP, timeout=60, **settings)
    first = _User(rig, store, [], choose.random())
    known = [first.new() for _ in range(64)]
    with ThreadPoolExecutor(THREADS) as pool:
        for _ in range(ROUNDS):
            users = [_User(rig, store, known, choose.random()) for _ in range(THREADS)]
            figures += sum(pool.map(lambda user: user.run(operations // ROUNDS // THREADS), users), Counter())
            audit_idle(store)
            sizes.append(_resident_bytes())
            stats = store.stats()
            assert not _said(log), _said(log)
            assert (stats.timeouts, stats.damaged_blocks, stats.disk_errors) == (0, 0, 0), stats
    rig.finish()
    assert not _said(log), _said(log)
    assert all(figures[f"{tier}_hits"] for tier in ("gpu", "host", "disk"))
    growth = sizes[-1] - sizes[ROUNDS // 2 - 1]
    assert growth < _MOST_GROWTH, f"memory grows: {sizes}"
    return figures + Counter(most_KiB_of_growth=growth // KIB, most_KiB_of_files=stats.file_bytes // KIB)


def trial(choose, folder, number, operations):
    return in_child(_soak, folder, choose, number, operations, seconds=120 + operations / 50)
