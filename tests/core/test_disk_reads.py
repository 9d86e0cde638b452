"""Loads whose blocks go from the disk straight into the caller's tensor."""

import pytest
import torch

from tests.support.audit import audit_idle
from tests.support.damage import damage_block
from tests.support.kv import assert_same, tiers
from tests.support.waiting import Gate, be_patient
from tierkv import Layout
from tierkv.core import copy, disk_reads
from tierkv.disk.batch import Batch

LAYOUT, TOKENS = Layout("direct", 3, 4, 64, block_tokens=32), list(range(512))
KV = torch.randn(3, 2, 512, 4, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
SORTS = {"rice": {}, "raw": {"codec": "none"}, "sealed": {"encryption_keys": "ab" * 32}}
OUTS = {
    "new": lambda: None,
    "plain": lambda: torch.zeros_like(KV),
    "heads first": lambda: torch.zeros(3, 2, 4, 600, 64, dtype=torch.bfloat16).transpose(2, 3),
    "unaligned": lambda: torch.zeros(KV.numel() + 1, dtype=torch.bfloat16)[1:].view(KV.shape),
}


@pytest.fixture(params=SORTS.values(), ids=SORTS)
def reopen(request, cpu, tmp_path):
    with cpu.open(LAYOUT, tmp_path, host="8MiB", **request.param) as store:
        store.put(TOKENS, KV)
    return lambda blocks=16, **settings: cpu.open(
        LAYOUT, tmp_path, host=blocks * LAYOUT.block_bytes, **request.param | settings
    )


@pytest.mark.parametrize("out", OUTS.values(), ids=OUTS)
@pytest.mark.parametrize("blocks", [16, 5, 0])
def test_the_caller_copies_nothing_and_what_has_room_stays_in_host_memory(reopen, monkeypatch, out, blocks):
    store = reopen(blocks)
    with monkeypatch.context() as patch:
        patch.setattr(copy.Stretch, "view", pytest.fail)
        patch.setattr(copy, "stream", pytest.fail)
        assert_same(store.get(TOKENS, out=out()), KV)
    again = store.load(TOKENS, out=out())
    assert_same(again.kv, KV)
    assert (again.by_tier["host"], again.by_tier["disk"]) == (32 * blocks, 512 - 32 * blocks)


@pytest.mark.parametrize("codec", ["auto", "none"])
def test_python_sees_no_plain_record(cpu, tmp_path, monkeypatch, codec):
    store = cpu.open(LAYOUT, tmp_path, host=0, codec=codec)
    store.put(TOKENS, KV)
    store.flush()
    monkeypatch.setattr(disk_reads, "unpack_record", None)
    assert_same(store.get(TOKENS), KV)


def test_a_tensor_with_short_runs_is_filled_by_the_caller(reopen):
    out = torch.zeros(3, 2, 512, 64, 4, dtype=torch.bfloat16).transpose(3, 4)
    assert_same(reopen(5).get(TOKENS, out=out), KV)


def test_autograd_hears_of_the_write(reopen):
    out = torch.zeros_like(KV)
    reopen().get(TOKENS, out=out)
    assert out._version > 0


def test_nothing_is_written_to_the_tensor_after_a_load_has_given_up(reopen, monkeypatch):
    store, gate, out = reopen(timeout=0.05), Gate(monkeypatch, Batch, "read"), torch.zeros_like(KV)
    assert store.load(TOKENS, out=out).tokens == 0
    gate.open()
    audit_idle(store)
    assert not out.any()
    be_patient(store)
    assert_same(store.get(TOKENS), KV)


@pytest.mark.parametrize("blocks", [16, 0])
def test_nothing_is_written_after_a_load_that_gives_up_among_busy_workers(reopen, blocks):
    store, out = reopen(blocks), torch.zeros_like(KV)
    for number in range(60):
        store.demote(TOKENS, to="disk")
        store._core.timeout = number * 2e-5
        found = store.get(TOKENS, out=out).clone()
        out.zero_()
        be_patient(store)
        audit_idle(store)
        assert not out.any()
        assert_same(found, KV[:, :, : found.shape[2]])


def test_a_damaged_block_ends_the_hit_and_none_of_it_is_written(cpu, tmp_path):
    with cpu.open(LAYOUT, tmp_path) as store:
        store.put(TOKENS, KV)
    damage_block(tmp_path, end=160)
    store, out = cpu.open(LAYOUT, tmp_path, host=0), torch.zeros_like(KV)
    loaded = store.load(TOKENS, out=out)
    assert_same(loaded.kv, KV[:, :, :128])
    assert (tiers(loaded), bool(out[:, :, 128:160].any()), store.stats().damaged_blocks) == ({"disk": 128}, False, 1)


def test_a_worker_that_is_short_of_memory_gives_a_miss_and_drops_no_record(reopen, monkeypatch):
    def short(*_, **__):
        raise MemoryError

    store = reopen()
    with monkeypatch.context() as patch:
        patch.setattr(Batch, "read", short)
        assert store.load(TOKENS).tokens == 0
        audit_idle(store)
    assert (store.load(TOKENS).tokens, store.stats().damaged_blocks, store.stats().timeouts) == (512, 0, 0)
