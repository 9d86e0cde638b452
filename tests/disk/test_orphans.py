"""Blocks whose parent was missing at the opening."""

import pytest
import torch

from tests.support.audit import audit_idle
from tests.support.damage import rewrite
from tests.support.kv import HYBRID, LAYOUT, load, put, sequence
from tests.support.service import serving, with_keys
from tierkv.directory.index import Index
from tierkv.directory.storing import Offer
from tierkv.store.named import NamedStore

A, B = sequence("a", 12), sequence("b", 11)


def lose(folder, *ends, nbytes=None):
    for end in ends:
        rewrite(folder, end, lambda _: None, table=b"entries", nbytes=nbytes)


def test_a_put_that_resumes_past_a_gap_passes_over_the_windows_in_it(cpu, tmp_path):
    with cpu.open(HYBRID, tmp_path) as store:
        put(store, A[:40])
        prefix = store._keys.prefix(A)
    lose(tmp_path, 36, nbytes=prefix.anchor.kind.nbytes)
    store = cpu.open(HYBRID, tmp_path)
    numbers = [range(len(chain.keys)) for chain in prefix.chains]
    with store._core.lock:
        store._core.directory.begin_store(Offer(prefix, numbers, settled=40, points=[40])).close()
    audit_idle(store)
    assert put(store, A) == load(store, A).tokens == 48


@pytest.mark.parametrize(("deleted", "left"), [(B[:4], 48), (A[:8], 0)])
def test_an_orphan_that_is_adopted_during_a_deletion_goes_only_with_its_own_prefix(cpu, tmp_path, deleted, left):
    with cpu.open(LAYOUT, tmp_path) as store:
        put(store, A)
    lose(tmp_path, 12)
    store = cpu.open(LAYOUT, tmp_path)
    with store._core.lock:
        next(steps := store._core.directory.deleting_prefix(store._keys.prefix(deleted)))
    put(store, A)
    store.pin(A)
    with store._core.lock:
        sum(steps)
    assert (load(store, A).tokens, len(store.pins())) == (left, bool(left))


def test_a_pin_is_checked_for_gaps_by_one_walk_of_each_chain(cpu, tmp_path, monkeypatch):
    with cpu.open(HYBRID, tmp_path) as store:
        put(store, A)
        store.pin(A[:24])
    lose(tmp_path, 36, nbytes=HYBRID.groups[0].block_bytes)
    walked, lineage = [], Index.lineage
    monkeypatch.setattr(Index, "lineage", lambda index, tip: walked.append(index.kind[tip]) or lineage(index, tip))
    assert len(cpu.open(HYBRID, tmp_path).pins()) == 1
    assert {kind.chained for kind in walked} == {True}


def test_named_pages_outlast_a_parent_that_is_stored_again_further_on(tmp_path):
    names = [str(number) for number in range(10)]
    pages = [torch.full((LAYOUT.block_bytes // 2,), number, dtype=torch.bfloat16) for number in range(10)]
    with NamedStore.open(LAYOUT, tmp_path) as store:
        store.put_pages(0, names[3:8], pages[3:8], after=names[2])
    lose(tmp_path, LAYOUT.block_tokens)
    with NamedStore.open(LAYOUT, tmp_path) as store:
        assert store.put_pages(0, names, pages) == 10
    with NamedStore.open(LAYOUT, tmp_path) as store:
        assert store.has_pages(0, names) == [True] * 10


def test_filling_a_gap_keeps_a_tenant_within_its_quota(tmp_path):
    settings = {"path": tmp_path, "disk": "16MiB"} | with_keys(quota="20KiB")
    with serving(**settings) as service:
        assert put(service.connect(LAYOUT, "acme"), A) == 48
    lose(tmp_path, *range(8, 48, 4))
    with serving(**settings) as service:
        client = service.connect(LAYOUT, "acme")
        put(client, B)
        client.pin(B)
        assert (put(client, A), load(client, A).tokens, load(client, B).tokens) == (12, 12, 44)
        assert service.hub.catalog.accounts()["acme"]["used_bytes"] <= 20 * 1024
