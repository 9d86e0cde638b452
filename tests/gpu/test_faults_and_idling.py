"""A device that has died, and a process that has stopped calling the store."""

import threading

import pytest
import torch

from tests.support.audit import audit_idle
from tests.support.kv import BLOCK, LAYOUT, assert_same, kv_for, load, put, sequence, tiers
from tests.support.late_device import COMPUTE, LAUNCH_FAILURE
from tests.support.waiting import wait_for
from tierkv import DeviceError, KVStore, PinError
from tierkv.core import device

A, B = sequence("a", 4), sequence("b", 4)


@pytest.fixture(autouse=True)
def _soon_idle(monkeypatch):
    monkeypatch.setattr(device, "QUIET_SECONDS", 0.01)


def on_disk(store):
    """Without a call to the store, which would do the work itself."""
    directory = store._core.directory
    with store._core.lock:
        return sum(bool(where & directory.tiers.disk.bit) for where in directory.index.where)


@pytest.mark.parametrize(("host", "lower"), [(16 * BLOCK, "host"), (0, "disk")])
def test_after_the_device_dies_new_pins_go_a_tier_lower(late, tmp_path, host, lower):
    store = late.open(LAYOUT, tmp_path, gpu=16 * BLOCK, host=host)
    put(store, A)
    store.flush()
    late.device.status = LAUNCH_FAILURE
    store.put(B, late.to_device(kv_for(B)))
    with pytest.raises(PinError, match="device has failed"):
        store.pin(A, tier="gpu")
    assert store.pins() == []
    assert store.pin(A).tier == lower
    assert tiers(load(store, A)) == {lower: 16}


def test_a_pin_that_finds_the_device_dead_says_so_and_can_be_made_again(late):
    store = late.open(LAYOUT, gpu=16 * BLOCK, host=16 * BLOCK, timeout=3600)
    put(store, A)
    store.demote(A)
    audit_idle(store)
    late.device.status = LAUNCH_FAILURE
    with pytest.raises(PinError, match="device has failed"):
        store.pin(A, pin_id="mine")
    assert store.pin(A, pin_id="mine").tier == "host"


@pytest.mark.parametrize(("gpu", "host"), [(64, 64), (64, 0), (0, 64)])
def test_an_idle_process_writes_its_last_blocks(gpu_rig, tmp_path, gpu, host):
    tokens = sequence("more than passes through transit at once", 40)
    store = gpu_rig.open(LAYOUT, tmp_path, gpu=gpu * BLOCK, host=host * BLOCK)
    assert store.put(tokens, gpu_rig.to_device(kv_for(tokens))) == len(tokens)
    wait_for(lambda: on_disk(store) == 40)
    store.close()
    with KVStore(LAYOUT, tmp_path) as reopened:
        assert_same(reopened.get(tokens), kv_for(tokens))
    assert "tierkv-device" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("lost_event", [False, True])
def test_idle_work_leaves_a_capturing_stream_alone(late, tmp_path, lost_event):
    store = late.open(LAYOUT, tmp_path, gpu=16 * BLOCK, host=16 * BLOCK)
    with store._core.lock:
        late.device.paused = {COMPUTE}
        store.put(A, late.to_device(kv_for(A)))
        late.device.failing = {"eventRecord": 0} if lost_event else {}
        store.put(B, late.to_device(kv_for(B)))
        late.device.is_capturing, late.device.paused = True, set()
    wait_for(lambda: on_disk(store) == (4 if lost_event else 8))
    late.device.is_capturing = False
    assert late.device.violations == []


def test_a_thread_that_could_break_a_capture_leaves_the_work_to_callers(late, tmp_path, monkeypatch, caplog):
    def refuse():
        raise DeviceError("no such mode")

    monkeypatch.setattr(late.device, "ignore_captures", refuse)
    store = late.open(LAYOUT, tmp_path, gpu=16 * BLOCK)
    wait_for(lambda: "no such mode" in caplog.text)
    put(store, A)
    store.flush()
    assert on_disk(store) == 4


@pytest.mark.gpu
def test_a_real_capture_survives_idle_work(tmp_path):
    graph, count = torch.cuda.CUDAGraph(), torch.zeros(1, device="cuda")
    with KVStore(LAYOUT, tmp_path, gpu=16 * BLOCK) as store:
        store._core.lock.acquire()  # So that the work is still to do when the capture begins.
        store.put(A, kv_for(A).cuda())
        with torch.cuda.graph(graph):
            store._core.lock.release()
            count += 1
            wait_for(lambda: on_disk(store) == 4)
        graph.replay()
        assert count.item() == 1
