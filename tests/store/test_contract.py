"""What every store must do, with no device, on the late fake one, and on real CUDA."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.support.audit import audit, audit_idle
from tests.support.kv import BLOCK, HYBRID, LAYOUT, assert_same, kv_for, load, put, sequence, tiers
from tierkv import Layout
from tierkv.layout import ITEM_BYTES

# Blocks of GPU and of host memory, and whether there is a disk.
SHAPES = [(8, 0, False), (4, 16, False), (4, 8, True), (4, 0, True), (0, 16, False), (0, 4, True), (0, 0, True)]


def open_shape(rig, path, shape, layout=LAYOUT, **settings):
    gpu, host, disk = shape
    if gpu and not rig.has_device:
        gpu, host = 0, gpu + host
    sizes = {"gpu": gpu * layout.block_bytes, "host": host * layout.block_bytes, "disk": "8MiB" if disk else 0}
    return rig.open(layout, path, **sizes, **settings)


def get_on_device(rig, store, tokens):
    out = rig.to_device(torch.zeros_like(kv_for(tokens)))
    return rig.to_host(store.get(tokens, out=out))


@pytest.mark.parametrize("dtype", ITEM_BYTES)
@pytest.mark.parametrize("tier", ["gpu", "host", "disk"])
def test_every_bit_pattern_comes_back_from_every_tier(rig, tmp_path, dtype, tier):
    layout = Layout("m", layers=2, kv_heads=2, head_dim=64, dtype=dtype, block_tokens=32)
    tokens, shape = list(range(256)), layout.groups[0].shape(256)
    words = torch.arange(2**16).repeat(4).to(torch.int16)  # NaNs, infinities and subnormals among them.
    kv = words.view(torch.uint8)[: 2**17 * ITEM_BYTES[dtype]].view(getattr(torch, dtype)).view(shape)
    tier = "host" if tier == "gpu" and not rig.has_device else tier
    store = rig.open(layout, tmp_path, **{"host": 0, "disk": 0, tier: "4MiB"})

    assert store.put(tokens, rig.to_device(kv)) == 256
    loaded = store.load(tokens, out=rig.to_device(torch.zeros(shape, dtype=kv.dtype)))

    assert tiers(loaded) == {tier: 256}
    assert_same(rig.to_host(loaded.kv), kv)
    assert_same(store.get(tokens, device="cpu"), kv)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_hit_is_the_longest_prefix_in_whole_blocks(rig, tmp_path, shape):
    store = open_shape(rig, tmp_path, shape)
    tokens = [*sequence("a", 3), 7, 8]
    assert store.put(tokens, rig.to_device(kv_for(tokens))) == 12

    for asked, hit in [(tokens, 12), (tokens[:12], 12), (tokens[:11], 8), ([*tokens[:5], 1, 2, 3], 4), ([1], 0)]:
        assert store.lookup(asked).tokens == hit
        assert_same(get_on_device(rig, store, asked), kv_for(asked[:hit]))
    assert load(store, []).tokens == 0


@pytest.mark.parametrize("write", ["behind", "on_eviction"])
@pytest.mark.parametrize("shape", [shape for shape in SHAPES if shape[2]])
def test_a_prefix_larger_than_all_memory_is_stored_and_reloaded(rig, tmp_path, shape, write):
    store = open_shape(rig, tmp_path, shape, write=write)
    first, second = sequence("a", 70), sequence("b", 70)
    for tokens in (first, second):
        assert store.put(tokens, rig.to_device(kv_for(tokens))) == 280
    for tokens in (first, second, first):
        assert_same(get_on_device(rig, store, tokens), kv_for(tokens))
    store.close()
    assert tiers(load(open_shape(rig, tmp_path, shape), second)) == {"disk": 280}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_source_may_be_overwritten_as_soon_as_put_returns(rig, tmp_path, shape):
    store = open_shape(rig, tmp_path, shape)
    tokens = sequence("a", 6)
    source = rig.to_device(kv_for(tokens))
    store.put(tokens, source)
    rig.compute(source.zero_)
    assert_same(get_on_device(rig, store, tokens), kv_for(tokens))


def test_blocks_spill_down_the_tiers_and_a_hit_brings_them_back(gpu_rig, tmp_path):
    store = open_shape(gpu_rig, tmp_path, (2, 4, True))
    a, b, c = (sequence(name, 2) for name in "abc")
    for tokens in (a, b, c):
        store.put(tokens, gpu_rig.to_device(kv_for(tokens)))
        store.flush()
    assert [tiers(store.lookup(tokens)) for tokens in (a, b, c)] == [{"disk": 8}, {"host": 8}, {"gpu": 8}]

    assert tiers(load(store, a)) == {"disk": 8}
    audit_idle(store)
    assert [tiers(store.lookup(tokens)) for tokens in (a, c)] == [{"gpu": 8}, {"host": 8}]


def test_only_blocks_not_yet_stored_are_copied(rig, tmp_path):
    store = open_shape(rig, tmp_path, (8, 8, False))
    tokens = sequence("a", 5)
    put(store, tokens[:12])
    spoiled = kv_for(tokens)
    spoiled[:, :, :12] = 0
    store.put(tokens, rig.to_device(spoiled))
    assert load(store, tokens).tokens == 20
    assert store.stats().stored_blocks == 5


def test_kv_may_cover_just_the_end_of_a_stored_prefix(rig, tmp_path):
    store = open_shape(rig, tmp_path, (8, 8, False))
    tokens = sequence("a", 5)
    assert store.put(tokens, kv_for(tokens)[:, :, 6:], start=6) == 0
    put(store, tokens[:8])
    assert store.put(tokens, kv_for(tokens)[:, :, 6:], start=6) == 20
    assert load(store, tokens).tokens == 20


def test_tokens_may_be_a_list_an_array_or_a_tensor(rig, tmp_path):
    store = open_shape(rig, tmp_path, (4, 4, False))
    tokens = sequence("a", 2)
    put(store, tokens)
    forms = [tuple(tokens), np.array(tokens, np.int32), np.array(tokens, ">u8"), torch.tensor([tokens])]
    assert [store.lookup(form).tokens for form in forms] == [8] * 4


def test_strided_tensors_are_stored_and_filled_in_place(rig, tmp_path):
    store = open_shape(rig, tmp_path, (4, 8, False))
    tokens = sequence("a", 6)
    heads_first = rig.to_device(kv_for(tokens).transpose(2, 3).contiguous())
    store.put(tokens, heads_first.transpose(2, 3))

    buffer = rig.to_device(torch.ones(2, 2, 2, 18, 8, dtype=torch.bfloat16))
    assert store.load(tokens, out=buffer.transpose(2, 3)).tokens == 16
    filled = rig.to_host(buffer).transpose(2, 3)
    assert_same(filled[:, :, :16], kv_for(tokens[:16]))
    assert bool((filled[:, :, 16:] == 1).all())


@pytest.mark.parametrize("shape", SHAPES)
def test_tenants_and_adapters_stay_apart_in_every_tier(rig, tmp_path, shape):
    store = open_shape(rig, tmp_path, shape)
    tokens = sequence("a", 2)
    put(store, tokens, tenant="acme")
    put(store, tokens, adapter="sql")
    store.demote(tokens, tenant="acme")
    store.flush()
    assert [load(store, tokens, **scope).tokens for scope in ({}, {"tenant": "sql"}, {"adapter": "acme"})] == [0] * 3
    assert [load(store, tokens, **scope).tokens for scope in ({"tenant": "acme"}, {"adapter": "sql"})] == [8] * 2


@pytest.mark.parametrize("shape", SHAPES)
def test_nothing_comes_back_after_a_clear_with_writes_in_flight(rig, tmp_path, shape):
    store = open_shape(rig, tmp_path, shape)
    sequences = [sequence(name, 3) for name in range(6)]
    for tokens in sequences:
        store.put(tokens, rig.to_device(kv_for(tokens)))
    store.delete(everything=True)
    audit_idle(store)
    assert [tier.blocks for tier in store.stats().tiers.values()] == [0, 0, 0]
    store.close()
    reopened = open_shape(rig, tmp_path, shape)
    assert [reopened.lookup(tokens).tokens for tokens in sequences] == [0] * 6


@pytest.mark.parametrize("layout", [LAYOUT, HYBRID], ids=["plain", "hybrid"])
@pytest.mark.parametrize("shape", [(4, 8, True), (4, 0, True), (6, 12, False), (0, 4, True)])
def test_many_threads_on_tiny_tiers_never_read_wrong_kv(rig, tmp_path, shape, layout):
    store = open_shape(rig, tmp_path, shape, layout)
    sequences = [sequence(i, 1 + i % 7, after=sequence(i % 2, 2)) for i in range(12)]

    def work(seed):
        choose, hits = random.Random(seed), 0
        for _ in range(25):
            tokens, action = choose.choice(sequences), choose.random()
            if action < 0.4:
                put(store, tokens, priority=choose.choice(["normal", "normal", "low"]))
            elif action < 0.85:
                hits += load(store, tokens).tokens
            else:
                choose.choice([store.delete, store.prefetch, store.demote])(tokens)
            audit(store)
        return hits

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(work, range(4))) > 0
    assert (store.stats().timeouts, store.stats().damaged_blocks) == (0, 0)


def test_two_hits_that_each_exceed_the_pool_both_complete(rig, tmp_path):
    store = open_shape(rig, tmp_path, (2, 4, True))
    sequences = [sequence(name, 60) for name in "ab"]
    for tokens in sequences:
        put(store, tokens)
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda tokens: load(store, tokens).tokens, sequences * 2)) == [240] * 4


def test_a_lookup_changes_nothing(rig, tmp_path):
    store = open_shape(rig, tmp_path, (4, 0, False))
    a, b, c = (sequence(name, 2) for name in "abc")
    put(store, a)
    put(store, b)
    audit_idle(store)
    before = store.stats()
    assert store.lookup(a).tokens == 8
    assert store.stats() == before
    put(store, c)
    assert [store.lookup(tokens).tokens for tokens in (a, b, c)] == [0, 8, 8]


def test_stats_count_what_happened(cpu):
    store = cpu.open(LAYOUT, host=4 * BLOCK)
    assert put(store, sequence("a", 6)) == 16
    load(store, sequence("a", 5))
    put(store, sequence("b", 1))
    stats = store.stats()
    assert (stats.requested_tokens, stats.hit_tokens, stats.stored_blocks, stats.dropped_blocks) == (20, 16, 5, 2)
    host = stats.tiers["host"]
    assert (host.capacity_bytes, host.used_bytes, host.blocks) == (4 * BLOCK, 4 * BLOCK, 4)
    assert (host.hit_tokens, host.evicted_blocks) == (16, 1)


def test_inference_mode_and_the_default_device_make_no_difference(cpu, tmp_path):
    tokens = sequence("a", 3)
    kv = kv_for(tokens)
    with torch.inference_mode():
        out = torch.zeros_like(kv)
        with torch.device("meta"):
            store = cpu.open(LAYOUT, tmp_path)
            store.put(tokens, kv)
    with torch.device("meta"):
        found = store.get(tokens), store.get(tokens, out=out)
    for tensor in found:
        assert_same(tensor, kv)


def for_clients():
    """By name. The one test left out moves blocks between a GPU tier and its caller's device, which no client can."""
    return {
        name: test
        for name, test in globals().items()
        if name.startswith("test_") and "gpu_rig" not in test.__code__.co_varnames
    }
