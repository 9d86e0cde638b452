import threading

import pytest

from tests.support.audit import audit_idle
from tests.support.kv import BLOCK, HYBRID, LAYOUT, RECURRENT, kv_for, load, put, sequence
from tests.support.waiting import Gate, wait_for
from tierkv import Layout, Reason
from tierkv.core import copy
from tierkv.disk.shard import Shard
from tierkv.disk.survey import survey

SYSTEM = sequence("system", 2)
DOCUMENT = sequence("document", 2, after=SYSTEM)
QUESTIONS = [sequence(i, 1, after=DOCUMENT) for i in range(2)]
OTHER = sequence("other", 1, after=SYSTEM)


def hits(store, *sequences, **scope):
    return [store.lookup(tokens, **scope).tokens for tokens in sequences]


@pytest.mark.parametrize("layout", [LAYOUT, HYBRID, RECURRENT], ids=lambda layout: layout.model)
def test_a_prefix_goes_with_its_descendants_and_leaves_what_others_share(rig, tmp_path, layout):
    with rig.open(layout, tmp_path) as store:
        for tokens in (*QUESTIONS, OTHER):
            put(store, tokens)
    with rig.open(layout, tmp_path) as store:
        load(store, QUESTIONS[0])
        store.delete(DOCUMENT)
        assert hits(store, *QUESTIONS, OTHER) == [8, 8, 12]
        put(store, DOCUMENT)
        assert hits(store, *QUESTIONS) == [16, 16]
    with rig.open(layout, tmp_path) as store:
        assert hits(store, *QUESTIONS) == [16, 16]
        store.delete(OTHER)
        store.delete(QUESTIONS[0])
    assert survey(tmp_path, read_records=True).blocks == 0


def test_deletion_ends_the_pins_that_it_cuts_and_spares_a_pinned_head(cpu, tmp_path):
    store = cpu.open(LAYOUT, tmp_path)
    put(store, QUESTIONS[0])
    head = store.pin(SYSTEM)
    store.pin(QUESTIONS[0])
    assert store.delete(DOCUMENT) == 3
    store.close()
    store = cpu.open(LAYOUT, tmp_path)
    assert ([pin.id for pin in store.pins()], hits(store, DOCUMENT)) == ([head.id], [8])


def test_a_tenant_or_a_model_goes_from_the_whole_folder(cpu, tmp_path):
    second = Layout("second", layers=1, kv_heads=1, head_dim=8, block_tokens=4)
    for layout in (LAYOUT, second):
        with cpu.open(layout, tmp_path) as store:
            for tenant in ("", "acme", "globex"):
                put(store, SYSTEM, tenant=tenant)
                put(store, SYSTEM, tenant=tenant, adapter="sql")

    def left():
        return {(holding.model, holding.tenant) for holding in survey(tmp_path, read_records=True).holdings}

    with cpu.open(LAYOUT, tmp_path) as store:
        assert store.delete(tenant="acme") == 8
        assert store.delete(tenant="", model="test-model") == 4
    assert left() == {("test-model", "globex"), ("second", ""), ("second", "globex")}
    with cpu.open(LAYOUT, tmp_path) as store:
        assert store.delete(model="second") == 8
    assert left() == {("test-model", "globex")}


def test_a_write_that_lands_after_a_delete_is_removed_before_delete_returns(cpu, tmp_path, monkeypatch):
    store, gate = cpu.open(LAYOUT, tmp_path), Gate(monkeypatch, Shard, "add")
    put(store, DOCUMENT)
    gate.wait_for_arrival()
    deleting = threading.Thread(target=store.delete, args=(DOCUMENT,))
    deleting.start()
    wait_for(lambda: hits(store, DOCUMENT) == [0])
    assert deleting.is_alive()
    gate.open()
    deleting.join()
    assert [list(shard.scan()) for shard in store._core.disk.drives.shelves[0].shards.values()] == [[]]


def test_a_put_in_progress_stores_nothing_after_a_clear(cpu, monkeypatch):
    store, gate, stored = cpu.open(LAYOUT, timeout=0), Gate(monkeypatch, copy, "write_blocks"), []
    putting = threading.Thread(target=lambda: stored.append(store.put(DOCUMENT, kv_for(DOCUMENT))))
    putting.start()
    gate.wait_for_arrival()
    assert hits(store, DOCUMENT) == [0]
    store.delete(everything=True)
    gate.open()
    putting.join()
    assert (stored, store.stats().tiers["host"].blocks) == ([0], 0)


def test_a_reader_keeps_its_pages_through_a_delete(cpu, monkeypatch):
    store, loaded = cpu.open(LAYOUT, host=4 * BLOCK), []
    put(store, DOCUMENT)
    gate = Gate(monkeypatch, copy, "read_blocks")
    reading = threading.Thread(target=lambda: loaded.append(load(store, DOCUMENT).tokens))
    reading.start()
    gate.wait_for_arrival()
    store.delete(everything=True)
    assert put(store, sequence("b", 4)) == 0
    gate.open()
    reading.join()
    assert (loaded, put(store, sequence("b", 4))) == ([16], 16)


def test_idle_blocks_are_removed_with_no_call_to_the_store(cpu, tmp_path, clock):
    store = cpu.open(LAYOUT, tmp_path, max_idle=0.1, _clock=clock)
    pinned, busy = sequence("pinned", 1), sequence("busy", 1)
    for tokens in (DOCUMENT, pinned, busy):
        put(store, tokens)
    store.pin(pinned)
    audit_idle(store)
    clock.advance(0.08)
    load(store, busy)
    clock.advance(0.08)
    (shard,) = store._core.disk.drives.shelves[0].shards.values()
    wait_for(lambda: len(list(shard.scan())) == 2)
    assert hits(store, DOCUMENT, pinned, busy) == [0, 4, 4]
    assert store.explain(DOCUMENT).reason == Reason.IDLE
    store.close()

    clock.advance(1)
    assert hits(cpu.open(LAYOUT, tmp_path, max_idle=0.5, _clock=clock), pinned, busy) == [4, 0]
