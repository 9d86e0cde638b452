"""A worker's copies on a device: with and without its buffer, and with host memory that is not all page-locked."""

import time

import pytest
import torch

from tests.paged.test_paged import PAGES, TOKENS, Ranks
from tests.support.late_device import COMPUTE, LateDevice
from tests.support.rigs import LateRig
from tierkv import DeviceError
from tierkv.gpu import mover
from tierkv.gpu.cuda import CudaDevice
from tierkv.paged import PagedWorker, page_mover
from tierkv.paged.page_mover import PageMover


def without_room(rig, monkeypatch):
    """Only the buffer is as large as the arena."""
    owner = rig.device if hasattr(rig, "device") else CudaDevice
    real = owner.empty

    def empty(*arguments):
        if arguments[-1] >= 2**20:
            raise torch.OutOfMemoryError
        return real(*arguments)

    monkeypatch.setattr(owner, "empty", empty)


def round_trip(engine):
    engine.save()
    tokens = engine.load()
    engine.close()
    return tokens


@pytest.mark.parametrize("buffer_bytes", [16, 400, 2**20])
def test_saves_pass_through_a_buffer_of_any_size(gpu_rig, monkeypatch, buffer_bytes):
    engine = Ranks(gpu_rig, 2)
    monkeypatch.setattr(page_mover, "BUFFER_BYTES", buffer_bytes)
    assert round_trip(engine) == 48


def test_with_no_room_for_a_buffer_saves_go_straight_to_the_host(gpu_rig, monkeypatch, caplog):
    without_room(gpu_rig, monkeypatch)
    assert round_trip(Ranks(gpu_rig, 2)) == 48
    assert "no room for a buffer" in caplog.text


@pytest.mark.parametrize("chunks", [0, 1, None], ids=["none locked", "one chunk locked", "all locked"])
def test_host_memory_is_locked_in_chunks_and_the_rest_is_used_as_it_is(gpu_rig, monkeypatch, chunks):
    engine = Ranks(gpu_rig, 1, host=4 * 4096)
    monkeypatch.setattr(mover, "LOCK_BYTES", 4096)
    if chunks is not None:
        clock = iter([0.0] * (1 + chunks))  # It runs out of time after so many.
        monkeypatch.setattr(mover, "time", type("Clock", (), {"monotonic": lambda: next(clock, 1e3), "sleep": int}))
    if hasattr(gpu_rig, "device"):
        gpu_rig.device.takes_pageable = chunks is not None
    engine.step()
    monkeypatch.setattr(mover, "time", time)
    assert engine.workers[0]._attachment.mover.locked_bytes == 4096 * (4 if chunks is None else chunks)
    engine.save(list(range(100, 149)))  # So that the next blocks lie across the first edge.
    assert round_trip(engine) == 48


def test_a_device_whose_kernels_cannot_reach_the_host_loads_through_the_buffer(late):
    late.device.reaches_host = False
    assert round_trip(Ranks(late, 1)) == 48


def test_with_neither_a_buffer_nor_locked_memory_blocks_are_misses(late, monkeypatch, caplog):
    engine = Ranks(late, 1)
    without_room(late, monkeypatch)
    late.device.failing = {"hostRegister": 0}
    assert round_trip(engine) == 0
    assert "neither a buffer" in caplog.text


def test_a_step_has_one_gather_and_its_loads_take_no_buffer_and_leave_the_model_alone(late, monkeypatch):
    engine, device = Ranks(late, 1), late.device
    engine.step()
    sizes, real = [], device.empty
    monkeypatch.setattr(device, "empty", lambda nbytes: sizes.append(nbytes) or real(nbytes))
    device.kernels.clear()
    requests = [engine.cache.open([n] * 13) for n in range(8)]
    for n, request in enumerate(requests):
        engine.cache.save(request, [[2 * n, 2 * n + 1]], 8)
    while engine.cache.busy:
        engine.step()
    assert device.kernels == [COMPUTE]

    device.calls.clear()
    for n, request in enumerate(requests):
        engine.cache.load(request, [[20 + 2 * n, 21 + 2 * n]], 8)
    ended = []
    while engine.cache.busy:
        engine.step()
        ended += engine.cache.loaded()
    assert [tokens for _, tokens in ended] == [8] * 8
    assert (device.kernels[1:], "memcpyAsync" in dict(device.calls)) == (
        [engine.workers[0]._attachment.mover._up],
        False,
    )
    assert (len(sizes), max(sizes) < 1024) == (2, True)  # The two tables.
    engine.close()


def test_the_buffer_is_never_more_than_256_mib(late, monkeypatch):
    sizes = []
    monkeypatch.setattr(late.device, "empty", sizes.append)
    PageMover(late.device, torch.zeros(4096, dtype=torch.uint8), None, 2**40).close(1)
    assert sizes == [256 * 2**20]


@pytest.mark.parametrize("page", [-2, PAGES])
def test_a_page_that_the_engine_does_not_have_is_never_touched(rig, page):
    engine = Ranks(rig, 1)
    engine.save()
    request = engine.cache.open(TOKENS)
    engine.cache.load(request, [[20, page]], 8)
    while not (ended := engine.cache.loaded()):
        engine.step()
    assert ended == [(request, 0)]
    engine.close()


@pytest.mark.parametrize("call", ["copy_pages", "memcpyAsync", "eventRecord", "streamWaitEvent"])
@pytest.mark.parametrize("after", range(3))
def test_a_failing_call_gives_a_miss_and_the_worker_goes_on(late, monkeypatch, call, after):
    engine = Ranks(late, 1)
    monkeypatch.setattr(page_mover, "BUFFER_BYTES", 1600)
    late.device.failing = {call: after}
    engine.save()
    assert (engine.load(), engine.cache.store.stats().device_errors) == (0, 1)
    assert round_trip(engine) == 48


def test_a_device_whose_kernel_does_nothing_is_refused():
    faulty = LateDevice()
    faulty.copy_pages = lambda *_: None
    with pytest.raises(DeviceError, match="did not return intact"):
        PagedWorker([[torch.zeros(2, 4)]], _device=faulty)


BUGS = {
    "a gather does not wait for the buffer": ("_wait_for_buffer", lambda self, stream: None),
    "a copy does not wait for its gather": (
        "_wait_for_compute",
        lambda self, stream: stream == self._down or self._wait(stream, COMPUTE),
    ),
    "a load does not wait for the pages' last owner": (
        "_wait_for_compute",
        lambda self, stream: stream == self._up or self._wait(stream, COMPUTE),
    ),
}


@pytest.mark.parametrize("bug", [None, *BUGS])
def test_the_late_device_catches_each_planted_bug_and_none_in_the_shipped_code(monkeypatch, bug):
    def goes_wrong(seed):
        engine = Ranks(rig := LateRig(seed), 1)
        with monkeypatch.context() as patch:
            patch.setattr(page_mover, "BUFFER_BYTES", 800)
            if bug:
                patch.setattr(PageMover, *BUGS[bug])
            try:
                engine.save()
                return engine.load() != 48 or bool(rig.device.violations)
            except AssertionError:
                return True
            finally:
                engine.close()

    caught = sum(map(goes_wrong, range(20)))
    assert caught >= 10 if bug else not caught
