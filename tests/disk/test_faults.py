"""Damage, a full disk and a stalled one give misses. They never give wrong KV, a hang or a dead process."""

import contextlib
import os
import random
import resource
import shutil
import time

import lmdb
import pytest

from tests.support.audit import audit_idle
from tests.support.damage import damage_block, flip, rewrite, shard_files
from tests.support.errors import raise_once
from tests.support.kv import BLOCK, LAYOUT, load, put, sequence, tiers
from tests.support.waiting import Gate, be_patient, wait_for
from tierkv import DiskError, KVStore, Sliding
from tierkv.disk.batch import Batch
from tierkv.disk.shard import Shard
from tierkv.disk.shelf import Shelf
from tierkv.disk.space import Space
from tierkv.disk.survey import survey
from tierkv.disk.trash import Trash
from tierkv.store.raw import RawStore

A, B = sequence("a", 6), sequence("b", 6)


@pytest.fixture
def folder(cpu, tmp_path):
    with cpu.open(LAYOUT, tmp_path / "cache") as store:
        put(store, A)
    return tmp_path / "cache"


@pytest.mark.parametrize(
    "change",
    [flip, lambda value: None, lambda value: value[:-1], lambda value: value + b"x", lambda value: bytes(len(value))],
    ids=["flipped", "missing", "short", "long", "zeroed"],
)
def test_a_damaged_record_is_a_counted_miss_that_one_put_mends(rig, folder, change):
    rewrite(folder, 16, change)
    store = rig.open(LAYOUT, folder, gpu=8 * BLOCK if rig.has_device else 0)
    assert (store.lookup(A).tokens, load(store, A).tokens, store.lookup(A).tokens) == (24, 12, 12)
    assert put(store, A) == 24
    stats = store.stats()
    assert (stats.damaged_blocks, stats.stored_blocks, load(store, A).tokens) == (1, 1, 24)
    store.close()
    assert survey(folder, read_records=True).problems == []


def test_another_blocks_record_is_never_served(cpu, folder):
    taken = []
    rewrite(folder, 4, lambda value: taken.append(value) or value)
    rewrite(folder, 8, lambda value: taken[0])
    assert load(cpu.open(LAYOUT, folder), A).tokens == 4


def test_a_damaged_entry_costs_only_its_own_block(cpu, folder):
    rewrite(folder, 12, flip, table=b"entries")
    with cpu.open(LAYOUT, folder) as store:
        assert (store.stats().damaged_blocks, load(store, A).tokens) == (1, 8)
    found = survey(folder, read_records=True)
    assert (found.problems, found.blocks) == ([], 5)


def test_two_readers_of_one_damaged_record_both_miss_it(cpu, folder):
    damage_block(folder, 8)
    store = cpu.open(LAYOUT, folder)
    store.prefetch(A)
    assert load(store, A).tokens == 4
    audit_idle(store)
    assert store.stats().damaged_blocks == 1


def test_no_damage_to_the_files_gives_wrong_kv_or_stops_the_store(cpu, tmp_path):
    sequences = [sequence(i, 8) for i in range(6)]
    with cpu.open(LAYOUT, tmp_path / "sound") as store:
        for tokens in sequences:
            put(store, tokens)
            store.pin(tokens[:4])
    lost = 0
    for seed in range(80):
        choose, folder = random.Random(seed), shutil.copytree(tmp_path / "sound", tmp_path / str(seed))
        path = choose.choice([*shard_files(folder) * 6, *sorted(folder.iterdir())])
        data = bytearray(path.read_bytes()) or bytearray(1)
        page = choose.randrange(len(data)) // 4096 * 4096
        if seed % 4 == 0:
            del data[choose.randrange(len(data)) :]
        elif seed % 4 == 1:
            data[page : page + 4096] = bytes(4096)
        else:
            for _ in range(8):
                data[(page + choose.randrange(64 if seed % 4 == 2 else 4096)) % len(data)] ^= 1 << choose.randrange(8)
        path.write_bytes(data)
        survey(folder, read_records=True)
        with cpu.open(LAYOUT, folder) as store:
            lost += sum(load(store, tokens).tokens < 32 for tokens in sequences)
            for tokens in sequences * 3:  # Damage behind a gap shows only once the gap is filled.
                load(store, tokens)
                audit_idle(store)
                assert put(store, tokens) == 32
            store.flush()
            audit_idle(store)
        with cpu.open(LAYOUT, folder) as store:
            assert [load(store, tokens).tokens for tokens in sequences] == [32] * 6, seed
    assert lost > 50


@pytest.mark.parametrize("spoil", [lambda path: os.truncate(path, 8192), os.unlink], ids=["truncated", "deleted"])
def test_a_file_that_is_spoilt_after_a_good_lookup_gives_a_miss(cpu, folder, spoil):
    store = cpu.open(LAYOUT, folder)
    assert store.lookup(A).tokens == 24
    store.flush()
    spoil(shard_files(folder)[0])
    assert load(store, A).tokens == 0
    store.flush()
    audit_idle(store)
    put(store, A)
    store.flush()
    assert store.stats().damaged_files == 1
    store.close()
    assert load(cpu.open(LAYOUT, folder), A).tokens == 24


@contextlib.contextmanager
def no_file_may_grow_past(nbytes):
    """The kernel then fails writes as it does on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("write", ["behind", "on_eviction"])
def test_a_full_disk_stops_writes_and_nothing_else(rig, folder, write):
    store = rig.open(LAYOUT, folder, gpu=4 * BLOCK if rig.has_device else 0, host=12 * BLOCK, write=write)
    with no_file_may_grow_past(shard_files(folder)[0].stat().st_size):
        for i in range(30):
            assert put(store, sequence(i, 6)) == load(store, sequence(i, 6)).tokens == 24
        assert tiers(load(store, A)) == {"disk": 24}
        put(store, B)
        with pytest.raises(DiskError, match="takes no writes"):
            store.flush()
        with pytest.raises(DiskError):
            store.pin(B[:8])
        stats = store.stats()
        assert (stats.disk_errors > 0, stats.timeouts, stats.damaged_blocks, stats.pins) == (True, 0, 0, 0)
    store.flush()
    store.close()
    store = rig.open(LAYOUT, folder)
    assert [load(store, tokens).tokens for tokens in (A, B)] == [24, 24]


def test_a_store_opens_and_closes_on_a_full_disk(cpu, tmp_path):
    with no_file_may_grow_past(0), cpu.open(LAYOUT, tmp_path) as store:
        assert put(store, A) == load(store, A).tokens == 24
    with cpu.open(LAYOUT, tmp_path) as store:
        put(store, A)
        store.flush()


def test_a_stalled_write_delays_one_put_and_then_nothing(cpu, tmp_path, monkeypatch):
    store, gate = cpu.open(LAYOUT, tmp_path, host=12 * BLOCK, timeout=0.2), Gate(monkeypatch, Shard, "add")
    put(store, A)
    gate.wait_for_arrival()
    put(store, B)
    assert put(store, sequence("waits", 6), timeout=0.05) == 0
    assert load(store, A).tokens == 24
    with pytest.raises(DiskError, match="in time"):
        store.flush(timeout=0.05)

    wait_for(lambda: store.stats() and not store._core.directory.tiers.disk_open)
    timeouts = store.stats().timeouts
    assert [put(store, sequence(i, 6)) for i in range(5)] == [24] * 5
    assert store.stats().timeouts == timeouts
    be_patient(store)
    gate.open()
    store.flush()
    store.close()
    assert load(cpu.open(LAYOUT, tmp_path), sequence(4, 6)).tokens == 24


def test_a_stalled_read_gives_the_part_that_is_in_memory(cpu, folder, monkeypatch):
    store = cpu.open(LAYOUT, folder, timeout=0.3)
    wait_for(lambda: load(store, A[:8]).tokens == 8)
    gate = Gate(monkeypatch, Batch, "read")
    assert tiers(load(store, A)) == {"host": 8}
    be_patient(store)
    gate.open()
    audit_idle(store)
    assert load(store, A).tokens == 24


def test_a_prefetch_lets_go_of_its_blocks_when_a_read_stalls(cpu, folder, monkeypatch):
    store, gate = cpu.open(LAYOUT, folder, timeout=0.1), Gate(monkeypatch, Batch, "read")
    store.prefetch(A)
    gate.wait_for_arrival()
    wait_for(lambda: not any(store._core.directory.index.holds))
    be_patient(store)
    gate.open()
    audit_idle(store)
    assert load(store, A).tokens == 24


def test_the_reads_that_a_services_claims_begin_count_among_the_bounded_prefetches(folder, monkeypatch):
    with KVStore(LAYOUT, folder, host=8 * BLOCK, timeout=60) as store:
        raw, gate = RawStore(LAYOUT, store._core), Gate(monkeypatch, Batch, "read")
        claimed = {raw.claim(raw.prefix(A), None, 0).tokens for _ in range(300)}
        waiting = len(store._core.prefetches)
        gate.open()
        audit_idle(store)
    assert (claimed, waiting) == ({24}, 256)


def test_a_full_tier_takes_new_blocks_while_a_read_is_stalled(cpu, tmp_path, monkeypatch):
    store = cpu.open(LAYOUT, tmp_path, host=64 * BLOCK, disk=500_000)
    put(store, A[:4])
    store.demote(A[:4])
    store.flush()
    gate = Gate(monkeypatch, Batch, "read")
    store._core.timeout = 0.1
    assert load(store, A[:4]).tokens == 0
    be_patient(store)
    for i in range(80):
        assert put(store, sequence(i, 6), timeout=20) == 24
        store.flush(timeout=20)
    assert store.lookup(sequence(0, 6)).tokens == 0
    gate.open()
    store.close()
    assert load(cpu.open(LAYOUT, tmp_path), sequence(79, 6)).tokens == 24


def refuse(monkeypatch, owner, name):
    def full(*_):
        raise lmdb.DiskError("No space left on device")

    monkeypatch.setattr(owner, name, full)


def test_pins_uses_and_deletions_are_saved_while_no_block_can_be(cpu, folder, clock, monkeypatch):
    clock.now = time.time()
    with cpu.open(LAYOUT, folder, _clock=clock) as store:
        put(store, B)
        released = store.pin(B)
        refuse(monkeypatch, Shard, "add")
        put(store, sequence("unwritten", 6))
        store.unpin(released.id)
        store.delete(B)
        sliding = store.pin(A, Sliding(100))
        clock.advance(80)
        load(store, A)
    clock.advance(80)
    store = cpu.open(LAYOUT, folder, _clock=clock)
    assert ([pin.id for pin in store.pins()], load(store, B).tokens) == ([sliding.id], 0)


@pytest.mark.parametrize("flaw", ["empty pin file", "damaged entry"])
def test_a_folder_in_need_of_repair_opens_on_a_full_disk(cpu, folder, flaw):
    if flaw == "empty pin file":
        (folder / "pins.mdb").touch()
    else:
        rewrite(folder, 24, flip, table=b"entries")
    with no_file_may_grow_past(0), cpu.open(LAYOUT, folder) as store:
        assert load(store, A[:20]).tokens == 20


@pytest.mark.parametrize("moves", [0, 3])
def test_lowering_the_cap_on_a_full_disk_loses_nothing_that_fits(cpu, tmp_path, monkeypatch, moves):
    with cpu.open(LAYOUT, tmp_path) as store:
        for tokens in [A, *(sequence(i, 8) for i in range(80)), B]:
            put(store, tokens)
        store.pin(A)
    room, add = iter(range(moves, -1, -1)), Shard.add

    def add_until_full(shard, records):
        if not next(room, 0):
            raise lmdb.DiskError("No space left on device")
        return add(shard, records)

    monkeypatch.setattr(Shard, "add", add_until_full)
    with cpu.open(LAYOUT, tmp_path, disk=500_000) as store:
        assert (load(store, A).tokens, load(store, B).tokens) == (24, 24)
        store.delete(A)
    monkeypatch.undo()
    store = cpu.open(LAYOUT, tmp_path, disk=500_000)
    assert (load(store, A).tokens, load(store, B).tokens, store.stats().file_bytes <= 500_000) == (0, 24, True)


@pytest.mark.parametrize("step", [(Shelf, "_charge"), (Space, "note_added"), (Shelf, "throw_away"), (Trash, "add")])
def test_an_error_in_the_writers_bookkeeping_brings_no_deleted_block_back(cpu, tmp_path, monkeypatch, step):
    with cpu.open(LAYOUT, tmp_path) as store:
        struck = raise_once(monkeypatch, *step, MemoryError)
        put(store, A)
        for call in (store.flush, store.flush, lambda: store.delete(A)):
            with contextlib.suppress(DiskError):
                call()
        store.flush()
        assert struck
    with cpu.open(LAYOUT, tmp_path) as store:
        assert store.stats().tiers["disk"].blocks == 0
