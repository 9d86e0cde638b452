"""The disk's threads outlive whatever is raised in them, and stuck ones tie up little memory."""

import contextlib

import pytest

from tests.support.audit import audit_idle
from tests.support.errors import raise_once
from tests.support.kv import BLOCK, LAYOUT, load, put, sequence
from tests.support.waiting import Gate, be_patient, wait_for
from tierkv import DiskError
from tierkv.core import disk_reads
from tierkv.disk.batch import Batch
from tierkv.disk.codec import Codec
from tierkv.disk.shard import Shard
from tierkv.disk.workers import Scratch

A, B = sequence("a", 12), sequence("b", 8)


@pytest.mark.parametrize("error", [MemoryError, SystemExit])
@pytest.mark.parametrize(("owner", "name"), [(Scratch, "__call__"), (Codec, "encode"), (Shard, "add")])
def test_writes_resume_after_an_error_in_a_thread(cpu, tmp_path, monkeypatch, owner, name, error):
    with cpu.open(LAYOUT, tmp_path, threads=1) as store:
        raised = raise_once(monkeypatch, owner, name, error)
        put(store, A)
        with contextlib.suppress(DiskError):
            store.flush(20)
        store.flush(20)
        assert (raised, store.stats().disk_errors) == ([error], 1)
    assert load(cpu.open(LAYOUT, tmp_path), A).tokens == 48


def test_a_read_that_is_cut_short_by_an_exit_is_a_miss(cpu, tmp_path, monkeypatch):
    with cpu.open(LAYOUT, tmp_path) as store:
        put(store, A[:4])
    store = cpu.open(LAYOUT, tmp_path)
    raise_once(monkeypatch, Batch, "read", SystemExit)
    assert (load(store, A).tokens, store.stats().timeouts) == (0, 0)


def test_reads_that_queue_for_a_stalled_disk_give_their_room_back(cpu, tmp_path, monkeypatch):
    with cpu.open(LAYOUT, tmp_path) as store:
        put(store, A)
    monkeypatch.setattr(disk_reads, "LEAST_PATIENCE", 0)
    store = cpu.open(LAYOUT, tmp_path, host=12 * BLOCK, threads=1, timeout=0.1)
    gate = Gate(monkeypatch, Batch, "read")
    store.prefetch(A)
    wait_for(lambda: store.stats().tiers["host"].used_bytes <= 3 * BLOCK)
    be_patient(store)
    assert put(store, B) == load(store, B).tokens == 32
    gate.open()
    audit_idle(store)
    assert (load(store, A).tokens, store.stats().damaged_blocks) == (48, 0)
