import pytest
import torch

from tests.support.audit import audit_idle
from tests.support.kv import BLOCK, LAYOUT, assert_same, kv_for, load, put, sequence, tiers
from tests.support.late_device import COMPUTE, LAUNCH_FAILURE, LateDevice
from tierkv import DeviceError, InputError, KVStore
from tierkv.gpu import cuda, device, mover
from tierkv.gpu.mover import Run, merge, pair
from tierkv.spans import Span
from tierkv.store import tensors

A, B = sequence("a", 4), sequence("b", 4)


def copies(rig):
    return [(args[2], args[3]) for name, args in rig.device.calls if name == "memcpyAsync"][2:]  # After the check.


def test_runs_merge_only_where_both_sides_adjoin():
    runs = [Run(8, 108, 8), Run(0, 100, 8), Run(16, 200, 8), Run(32, 208, 8)]
    assert merge(runs) == [Run(0, 100, 16), Run(16, 200, 8), Run(32, 208, 8)]
    assert list(pair([Span(0, 6), Span(20, 2)], [Span(100, 2), Span(50, 6)])) == [(0, 100, 2), (2, 50, 4), (20, 54, 2)]


def test_a_sequence_moves_as_one_copy_each_way(late):
    store = late.open(LAYOUT, gpu=4 * BLOCK, host=16 * BLOCK)
    put(store, A)
    store.demote(A)
    audit_idle(store)
    load(store, A)
    assert copies(late) == [(4 * BLOCK, device.DEVICE_TO_HOST), (4 * BLOCK, device.HOST_TO_DEVICE)]


def test_exactly_the_arena_is_page_locked(late):
    late.open(LAYOUT, host=2**20 + BLOCK)
    assert list(late.device.registered.values()) == [2**20 + BLOCK]


@pytest.mark.parametrize("chunks", [0, 2, 99])
def test_a_store_splits_its_copies_at_each_locked_chunk_and_goes_on_if_one_is_refused(
    late, monkeypatch, caplog, chunks
):
    monkeypatch.setattr(mover, "LOCK_BYTES", 3 * BLOCK // 2)
    late.device.failing, late.device.takes_pageable = {"hostRegister": chunks}, True
    store = late.open(LAYOUT, host=12 * BLOCK)
    assert (len(late.device.registered), "not page-locked" in caplog.text) == (min(chunks, 8), chunks < 8)
    assert [put(store, A), put(store, B), load(store, A).tokens, load(store, B).tokens] == [16] * 4
    store.close()


@pytest.mark.parametrize("gpu", [0, 8 * BLOCK])
def test_put_returns_while_the_device_is_still_busy(late, gpu):
    store = late.open(LAYOUT, gpu=gpu, host=8 * BLOCK, timeout=0)
    late.device.paused = set(late.device.streams)
    assert store.put(A, late.to_device(kv_for(A))) == 16
    assert (store.lookup(A).tokens, store.stats().leases) == (0, 4)
    late.device.paused = set()
    audit_idle(store)
    assert load(store, A).tokens == 16


def test_the_compute_stream_runs_on_while_copies_are_stuck(late):
    store = late.open(LAYOUT, gpu=8 * BLOCK, host=16 * BLOCK)
    for tokens in (A, B):
        put(store, tokens)
    store.demote(A)
    audit_idle(store)
    late.device.paused = set(late.device.streams) - {COMPUTE}
    store.prefetch(A)
    store.demote(B)
    assert [bool(late.device.streams[stream]) for stream in late.device.paused] == [True, True]
    assert late.to_host(late.to_device(torch.ones(4))).sum() == 4
    late.device.paused = set()
    audit_idle(store)
    assert [tiers(store.lookup(tokens)) for tokens in (A, B)] == [{"gpu": 16}, {"host": 16}]


@pytest.mark.parametrize("call", ["memcpyAsync", "eventRecord", "streamWaitEvent"])
@pytest.mark.parametrize("after", range(6))
@pytest.mark.parametrize("gpu", [0, 4 * BLOCK])
def test_a_failing_call_gives_a_miss_and_the_store_goes_on(late, call, after, gpu):
    store = late.open(LAYOUT, gpu=gpu, host=16 * BLOCK)
    late.device.failing = {call: after}
    for tokens in (A, B) * 4:
        store.put(tokens, late.to_device(kv_for(tokens)))
        found = late.to_host(store.get(tokens, out=late.to_device(torch.zeros_like(kv_for(tokens)))))
        assert_same(found, kv_for(tokens[: found.shape[2]]))
    audit_idle(store)
    assert (store.stats().device_errors, put(store, A), load(store, A).tokens) == (1, 16, 16)


def test_a_dead_device_is_not_mistaken_for_a_busy_one(late):
    store = late.open(LAYOUT, gpu=8 * BLOCK, host=16 * BLOCK)
    put(store, A)
    audit_idle(store)
    late.device.status = LAUNCH_FAILURE
    store.put(B, late.to_device(kv_for(B)))
    assert [store.lookup(tokens).tokens for tokens in (A, B)] == [0, 0]
    assert (store.stats().timeouts, store.stats().leases) == (0, 0)
    put(store, A)
    assert tiers(load(store, A)) == {"host": 16}


def test_running_out_of_device_memory_for_a_buffer_gives_a_miss(late, monkeypatch):
    def full(nbytes):
        raise torch.OutOfMemoryError

    store = late.open(LAYOUT, host=16 * BLOCK)
    put(store, A)
    source, out = late.to_device(kv_for(B)), late.to_device(kv_for(B))
    monkeypatch.setattr(late.device, "empty", full)
    assert (store.put(B, source), store.load(A, out=out).tokens, store.stats().device_errors) == (0, 0, 2)


def test_no_cuda_call_is_made_during_a_graph_capture(late):
    store = late.open(LAYOUT, gpu=8 * BLOCK, timeout=0.01)
    late.device.paused = {COMPUTE}
    store.put(A, late.to_device(kv_for(A)))
    late.device.is_capturing = True
    assert (store.lookup(A).tokens, store.stats().timeouts) == (0, 0)
    with pytest.raises(DeviceError, match="capturing"):
        store.get(A)
    late.device.is_capturing, late.device.paused = False, set()


@pytest.mark.parametrize("fault", ["short copies", "streamCreateWithFlags", "memcpyAsync"])
def test_a_device_that_fails_its_round_trip_is_refused(tmp_path, fault):
    faulty = LateDevice()
    if fault == "short copies":
        faulty.memcpyAsync = lambda to, source, nbytes, *rest: LateDevice.memcpyAsync(
            faulty, to, source, nbytes - 1, *rest
        )
    else:
        faulty.failing = {fault: 0}
    with pytest.raises(DeviceError, match=r"did not return intact|Cannot make a CUDA stream"):
        KVStore(LAYOUT, tmp_path, gpu=BLOCK, _device=faulty)
    assert (faulty.registered, list(faulty.streams), list(tmp_path.iterdir())) == ({}, [COMPUTE], [])


@pytest.mark.skipif(torch.cuda.is_available(), reason="with a device, made-up handles would reach the driver")
def test_real_cupy_takes_every_call_that_the_mover_makes(late):
    """With no driver, a well-formed call gets the driver's error. A wrong name, count or type gets Python's."""
    pytest.importorskip("cupy")
    runtime = cuda.load_runtime()
    with late.open(LAYOUT, gpu=4 * BLOCK) as store:
        late.device.failing = {"eventRecord": 0}
        put(store, A)
    calls = dict(late.device.calls)
    assert calls.keys() == {name for name in vars(device.Runtime) if not name.startswith("_")}
    for name, args in calls.items():
        if name.endswith("Query"):
            assert getattr(runtime, name)(*args) not in (device.SUCCESS, device.NOT_READY)
        else:
            with pytest.raises(RuntimeError, match=r"cudaError(InsufficientDriver|NoDevice)"):
                getattr(runtime, name)(*args)
    assert (runtime.memcpyHostToDevice, runtime.memcpyDeviceToHost) == (device.HOST_TO_DEVICE, device.DEVICE_TO_HOST)
    assert (runtime.streamNonBlocking, runtime.eventDisableTiming) == (
        device.STREAM_NON_BLOCKING,
        device.EVENT_DISABLE_TIMING,
    )


@pytest.mark.gpu
def test_a_real_store_follows_the_callers_stream():
    with KVStore(LAYOUT, gpu=4 * BLOCK, host=16 * BLOCK) as store, torch.cuda.stream(torch.cuda.Stream()):
        for tokens in (A, B):
            source = kv_for(tokens).cuda()
            torch.cuda._sleep(20_000_000)
            store.put(tokens, source.clone())
        for tokens in (A, B):
            assert_same(store.get(tokens), kv_for(tokens))


def test_running_out_of_device_memory_for_the_result_gives_a_miss(late, monkeypatch):
    def empty(group, tokens, device, real=tensors._empty):
        if tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(group, tokens, device)

    store = late.open(LAYOUT)
    put(store, A)
    monkeypatch.setattr(tensors, "_empty", empty)
    assert (load(store, A).tokens, store.stats().device_errors) == (0, 1)


def test_a_device_that_is_not_there_is_refused_by_name(cpu):
    with pytest.raises(InputError, match="cuda:99"):
        cpu.open(LAYOUT).get(A, device="cuda:99")


def test_nothing_is_still_queued_for_the_pages_when_the_store_opens(late):
    late.open(LAYOUT, gpu=8 * BLOCK)
    assert not late.device.streams[COMPUTE]
