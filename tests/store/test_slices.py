"""Long deletions let other calls in between their steps, and end as if they had not."""

import pytest

from tests.support.audit import audit
from tests.support.kv import HYBRID, LAYOUT, load, put, sequence
from tierkv import Sliding
from tierkv.core import slices


@pytest.fixture
def between(monkeypatch):
    """Each slice is one step. After each, the next of the list's calls is made."""
    calls, sleep = [], slices.time.sleep

    def pause(seconds):
        return calls.pop(0)() if seconds == slices._BREAK_SECONDS and calls else sleep(0)

    monkeypatch.setattr(slices, "_SLICE_SECONDS", -1)
    monkeypatch.setattr(slices, "time", type("Time", (), {"sleep": pause, "monotonic": slices.time.monotonic}))
    return calls


@pytest.mark.parametrize("layout", [LAYOUT, HYBRID], ids=lambda layout: layout.model)
@pytest.mark.parametrize("by_prefix", [False, True])
@pytest.mark.parametrize("step", range(0, 40, 7))
def test_a_put_during_a_deletion_saves_no_old_block_and_leaves_no_orphan(cpu, between, layout, by_prefix, step):
    store, old, kept = cpu.open(layout, host="1MiB"), sequence("old", 6), sequence("kept", 4)
    put(store, old, tenant="t")
    store.pin(old, tenant="t")
    branch = sequence("branch", 3, after=old[:12])

    def meanwhile():
        put(store, branch, tenant="t")
        put(store, kept, tenant="other")  # It takes the rows that have been freed.
        audit(store)

    between += [lambda: None] * step + [meanwhile]
    store.delete(old if by_prefix else None, tenant="t")
    if between:
        between.clear()
        meanwhile()
    assert (load(store, old, tenant="t").tokens <= 12, load(store, kept, tenant="other").tokens) == (True, 16)
    assert load(store, branch, tenant="t").tokens == store.lookup(branch, tenant="t").tokens
    index = store._core.directory.index
    assert (store.pins(), [b for b in index.blocks.values() if not index.where[b]]) == ([], [])


def test_many_pins_that_end_together_are_all_gone_when_they_are_listed(cpu, between, clock):
    store = cpu.open(LAYOUT, host="1MiB", _clock=clock)
    put(store, sequence("a", 1))
    for _ in range(50):
        store.pin(sequence("a", 1), Sliding(5))
    clock.advance(6)
    store.lookup(sequence("a", 1))
    assert 40 < len(store._core.directory.pins.entries) < 50
    assert (store.stats().pins, store.pins()) == (0, [])
