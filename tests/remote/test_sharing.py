"""What one store puts, another finds."""

import contextlib
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch

from tests.paged.test_paged import TOKENS, Ranks
from tests.support.kv import BLOCK, HYBRID, LAYOUT, RECURRENT, WINDOWED, assert_same, kv_for, load, put, sequence, tiers
from tests.support.service import serving, with_keys
from tests.support.waiting import wait_for
from tierkv import KVStore, Layout, Priority, Reason
from tierkv.clock import Deadline
from tierkv.core import remote_link
from tierkv.core.core import Core
from tierkv.core.sizing import Sizing
from tierkv.settings import Settings
from tierkv.store.named import NamedStore

S3 = pytest.param("s3", marks=pytest.mark.slow)  # SeaweedFS takes no write for 15 s, so one quick test alone uses it.
EVERY_SERVER = pytest.mark.parametrize("server", ["valkey", "cluster", S3], indirect=True)
A = sequence("a", 6)


def share(rig, settings, *sequences, layout=LAYOUT, **options):
    """Stores sequences through a store that is gone afterwards."""
    with rig.open(layout, **settings) as store:
        for tokens in sequences:
            put(store, tokens, **options)


@pytest.fixture
def short_waves(monkeypatch):
    monkeypatch.setattr(remote_link, "_WAVE_BLOCKS", 2)


def test_a_prefix_from_a_process_that_just_exited_hits_in_an_empty_folder(cpu, valkey, s3, space, tmp_path):
    urls = [server.url(space) for server in (valkey, s3)]
    script = f"""
from tests.support.kv import *
from tests.support.waiting import wait_for
from tierkv import KVStore, RemoteError
stores = [KVStore(LAYOUT, remote=url, timeout=200) for url in {urls}]
for store in stores:
    put(store, {A})

def flushed():  # A SeaweedFS that has just started may refuse writes for some seconds.
    try:
        return stores[1].flush() is None
    except RemoteError:
        return False

wait_for(flushed)
"""
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
    for number, url in enumerate(urls):
        assert tiers(load(cpu.open(LAYOUT, tmp_path / str(number), remote=url, timeout=200), A)) == {"remote": 24}


@EVERY_SERVER
def test_a_hit_is_counted_for_the_tier_and_then_is_the_stores_own(cpu, settings, server, space, short_waves):
    share(cpu, settings, A)
    store = cpu.open(LAYOUT, **settings)
    put(store, A[:8])
    longer = sequence("b", 40, after=A)
    assert tiers(store.lookup(longer)) == {"host": 8, "remote": 16}
    assert store.stats().tiers["host"].blocks == 2
    assert (store.explain(A).reason, store.explain(longer).token) == (Reason.COMPLETE, 24)
    assert [tiers(load(store, longer)) for _ in range(2)] == [{"host": 8, "remote": 16}, {"host": 24}]
    stats = store.stats()
    assert (stats.tiers["remote"].hit_tokens, stats.hit_tokens, stats.remote_errors) == (16, 48, 0)
    assert store.lookup(A, tenant="other").tokens == store.lookup(A, adapter="other").tokens == 0
    assert len(server.objects(space)) == 6


def test_results_have_no_remote_tier_unless_there_is_one(cpu, settings):
    plain, shared = cpu.open(LAYOUT), cpu.open(LAYOUT, **settings)
    for store, names in ((plain, ["gpu", "host", "disk"]), (shared, ["gpu", "host", "disk", "remote"])):
        assert list(store.lookup(A).by_tier) == list(store.load([]).by_tier) == list(store.stats().tiers) == names


@pytest.mark.parametrize("codec", ["auto", "none"])
def test_records_are_compressed_unless_told_otherwise(cpu, settings, server, space, codec):
    layout = Layout("wide", layers=2, kv_heads=2, head_dim=64)
    with cpu.open(layout, codec=codec, **settings) as store:
        store.put(range(64), torch.randn(2, 2, 64, 2, 64).bfloat16())
    assert [len(value) < 0.8 * layout.block_bytes for value in server.objects(space).values()] == [codec == "auto"]


@pytest.mark.parametrize("layout", [HYBRID, WINDOWED, RECURRENT], ids=lambda layout: layout.model)
def test_windows_and_states_come_with_their_hit(cpu, settings, layout, short_waves):
    share(cpu, settings | {"retention": 8}, A, layout=layout, prompt_tokens=16)
    store = cpu.open(layout, **settings)
    assert load(store, A[:15]).tokens == (12 if layout is WINDOWED else 8)
    assert load(store, sequence("b", 2, after=A)).tokens == 24


@pytest.mark.parametrize("sizes", [{"host": 0}, {"host": 2 * BLOCK}, {"host": 2 * BLOCK, "write": "on_eviction"}])
def test_a_prefix_larger_than_memory_goes_both_ways_through_the_disk(cpu, settings, tmp_path, sizes, short_waves):
    tokens = sequence("long", 40)
    writer = cpu.open(LAYOUT, tmp_path / "one", **settings | sizes)
    put(writer, tokens)
    writer.flush()
    assert tiers(load(cpu.open(LAYOUT, tmp_path / "two", **settings | sizes), tokens)) == {"remote": 160}


def test_with_no_disk_a_load_is_as_long_as_memory_allows(cpu, settings):
    share(cpu, settings, A)
    store = cpu.open(LAYOUT, **settings | {"host": 4 * BLOCK})
    assert store.lookup(A).tokens == load(store, A).tokens == 16


@pytest.mark.parametrize("sizes", [{"gpu": "1MiB"}, {"gpu": "1MiB", "host": 0, "write": "on_eviction"}])
def test_blocks_leave_and_reach_a_gpu_tier(gpu_rig, settings, tmp_path, sizes):
    writer, reader = (gpu_rig.open(LAYOUT, tmp_path / n if "host" in sizes else None, **settings | sizes) for n in "ab")
    writer.put(A, gpu_rig.to_device(kv_for(A)))
    writer.flush()
    loaded = reader.load(A)
    assert_same(gpu_rig.to_host(loaded.kv), kv_for(A))
    assert (tiers(loaded), tiers(reader.lookup(A))) == ({"remote": 24}, {"gpu": 24})


def test_low_blocks_stay_in_their_store(cpu, settings, server, space):
    share(cpu, settings, A, priority=Priority.LOW)
    assert server.objects(space) == {}


def test_a_pin_and_a_prefetch_bring_their_prefix_in(cpu, settings):
    share(cpu, settings, A, b := sequence("b", 3), c := sequence("c", 3))
    store = cpu.open(LAYOUT, **settings)
    assert store.pin(A).tokens == 24
    assert tiers(store.prefetch(b, wait=True)) == {"host": 12}
    assert store.prefetch(c).tokens == 12
    wait_for(lambda: tiers(store.lookup(c)) == {"host": 12})


def test_loads_of_one_prefix_at_once_all_get_all_of_it(cpu, settings, short_waves):
    share(cpu, settings, tokens := sequence("long", 30))
    store = cpu.open(LAYOUT, **settings)
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda _: load(store, tokens).tokens, range(6))) == [120] * 6


@pytest.mark.parametrize("server", ["valkey", S3], indirect=True)
def test_named_pages_are_shared_and_outlive_a_restart(cpu, settings, tmp_path):
    names, pages = list("abcd"), [torch.randn(BLOCK // 2).bfloat16() for _ in range(4)]
    with NamedStore.open(LAYOUT, **settings) as store:
        store.put_pages(0, names[:2], pages[:2])
        store.put_pages(0, names[2:], pages[2:], after="b")
    out = [torch.zeros_like(page) for page in pages]
    with NamedStore.open(LAYOUT, tmp_path, **settings) as store:
        store.put_pages(0, ["x", "a"], [pages[3], pages[0]])
        assert store.has_pages(0, ["a", "b", *"efghijkl", "d"]) == [True, True, *[False] * 8, True]
        assert store.get_pages(0, names, out) == 4
        assert store.stats().tiers["remote"].hit_tokens == 12
    assert_same(torch.stack(out), torch.stack(pages))
    with NamedStore.open(LAYOUT, tmp_path) as store:
        assert store.has_pages(0, names) == [True] * 4


@pytest.mark.parametrize("have", [0, 12])
def test_a_paged_engine_loads_what_another_saved(cpu, settings, have):
    first, second = Ranks(cpu, 2, **settings), Ranks(cpu, 2, **settings)
    first.save()
    first.close()
    assert second.load(have) == 48
    assert second.cache.store.stats().tiers["remote"].hit_tokens == 48 - have
    assert second.cache.ready(second.cache.open(TOKENS))
    second.close()


def test_guests_of_several_layouts_share_through_their_hosts_tier(settings, server, space, tmp_path):
    layouts, page = (LAYOUT, HYBRID, RECURRENT), torch.randn(BLOCK // 2).bfloat16()
    out, settings = torch.zeros_like(page), settings | {"encryption_keys": "33" * 32}

    @contextlib.contextmanager
    def guests(folder):
        largest = Layout("host", layers=4, kv_heads=4, head_dim=32, block_tokens=4)
        parsed = Settings.parse(settings | {"path": tmp_path / folder})
        host = Core(parsed, Sizing(256, largest.block_bytes, 256))
        try:
            yield [KVStore(layout, _core=host) for layout in layouts], partial(NamedStore, LAYOUT, host)
        finally:
            host.close(Deadline(200))

    with guests("one") as (stores, keyed):
        assert [put(store, A, tenant="acme") for store in stores] == [24] * 3
        keyed("acme").put_pages(0, ["a"], [page])
    with guests("two") as (stores, keyed):
        assert [tiers(load(store, A, tenant="acme")) for store in stores] == [{"remote": 24}] * 3
        assert keyed("").has_pages(0, ["a"]) == [False]
        assert keyed("acme").get_pages(0, ["a"], [out]) == 1
        assert_same(out, page)
        stores[0].delete(tenant="acme")
    assert server.objects(space) == {}


def test_a_service_takes_a_tail_whose_head_only_the_shared_tier_has(cpu, settings):
    long = sequence("long", 200)  # Enough for the client to ask what it may leave out.
    share(cpu, settings, long[:400])
    with serving(**settings) as service:
        store = service.connect(LAYOUT)
        assert (put(store, long), load(store, long).tokens) == (800, 800)


def test_deleting_a_tenant_of_a_service_reaches_its_users_in_the_shared_tier(settings):
    with serving(**settings, **with_keys()) as service:
        acme, globex = (service.connect(LAYOUT, who) for who in ("acme", "globex"))
        for store, user in ((acme, ""), (acme, "alice"), (globex, "alice")):
            put(store, A, tenant=user)
        acme.flush()
        assert acme.delete(everything=True) == 12
        assert [store.lookup(A, tenant="alice").tokens for store in (acme, globex)] == [0, 24]


def test_close_leaves_the_arena_to_no_other_thread(settings):
    """A daemon thread that frees a tensor while Python exits aborts the process."""
    for name in range(10):
        with KVStore(LAYOUT, **settings) as store:
            put(store, sequence(name, 2))
            store.flush()
            arena = weakref.ref(store._core.arena)
        assert arena() is None
