"""A prefix that hits in a store reaches a shared tier that lacks it."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.paged.test_paged import Ranks
from tests.remote.test_sharing import S3, A, share
from tests.support.kv import BLOCK, HYBRID, LAYOUT, load, put, sequence, tiers
from tests.support.service import serving
from tests.support.waiting import Gate
from tierkv import Priority
from tierkv.core import remote_writes
from tierkv.remote.records import Records
from tierkv.store.named import NamedStore


def empty(server, space):
    for name in server.objects(space):
        server.remove(name)


@pytest.mark.parametrize("layout", [LAYOUT, HYBRID], ids=lambda layout: layout.model)
def test_a_folder_from_before_the_shared_tier_shares_what_is_loaded_and_no_more(cpu, settings, tmp_path, layout):
    share(cpu, {"path": tmp_path}, A, unused := sequence("unused", 3), layout=layout)
    with cpu.open(layout, tmp_path, **settings) as store:
        assert (tiers(load(store, A)), store.lookup(unused).tokens) == ({"disk": 24}, 12)
    assert [load(cpu.open(layout, **settings), tokens).tokens for tokens in (A, unused)] == [24, 0]


@pytest.mark.parametrize("server", ["valkey", S3], indirect=True)
def test_a_hit_refills_a_server_that_was_emptied(cpu, settings, server, space):
    store = cpu.open(LAYOUT, **settings)
    put(store, A)
    put(store, low := sequence("low", 2), priority=Priority.LOW)
    store.flush()
    empty(server, space)
    assert [load(store, tokens).tokens for tokens in (A, low)] == [24, 8]
    store.flush()
    assert len(server.objects(space)) == 8


def test_a_hot_prefix_is_asked_about_only_now_and_then(cpu, settings, monkeypatch):
    asked, missing = [], Records.missing
    monkeypatch.setattr(Records, "missing", lambda *given: asked.append(len(given[2])) or missing(*given))
    store = cpu.open(LAYOUT, **settings)
    put(store, A)
    for seconds, tokens in ((0, A[:8]), (1000, A)):
        monkeypatch.setattr(remote_writes, "_OFFER_SECONDS", seconds)
        for _ in range(3):
            load(store, tokens)
            store.flush()
    assert asked == [6, 2, 2, 2, 6]


def test_an_engine_that_has_nothing_new_to_store_refills_it(cpu, settings, server, space, monkeypatch):
    monkeypatch.setattr(remote_writes, "_OFFER_SECONDS", 0)
    engine = Ranks(cpu, 1, **settings)
    for _ in range(2):
        empty(server, space)
        engine.save()
        engine.cache.store.flush()
        assert len(server.objects(space)) == 6
    engine.close()


def test_named_pages_and_a_service_refill_it(settings, server, space):
    page = torch.randn(BLOCK // 2).bfloat16()
    with NamedStore.open(LAYOUT, **settings) as named, serving(**settings) as service:
        client = service.connect(LAYOUT)
        named.put_pages(0, ["a"], [page])
        put(client, A)
        for store in (named, client):
            store.flush()
        empty(server, space)
        assert (named.get_pages(0, ["a"], [page]), load(client, A).tokens) == (1, 24)
        for store in (named, client):
            store.flush()
        assert len(server.objects(space)) == 7


def test_a_hit_does_not_bring_back_what_its_store_then_deletes(cpu, settings, server, space, tmp_path, monkeypatch):
    share(cpu, {"path": tmp_path}, A)
    gate, store = Gate(monkeypatch, Records, "missing"), cpu.open(LAYOUT, tmp_path, **settings)
    load(store, A)
    gate.wait_for_arrival()
    store.delete(A)
    gate.open()
    store.flush()
    assert (server.objects(space), store.stats().remote_dropped_blocks) == ({}, 0)


def test_a_load_from_the_server_does_not_undo_a_deletion_that_overtakes_it(cpu, settings, server, space, monkeypatch):
    share(cpu, settings, A)
    store = cpu.open(LAYOUT, **settings)
    gate = Gate(monkeypatch, store._core, "offer")
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(load, store, A)
        gate.wait_for_arrival()
        cpu.open(LAYOUT, **settings).delete(A)
        gate.open()
        assert loading.result().tokens == 24
    store.flush()
    assert server.objects(space) == {}
