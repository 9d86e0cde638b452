"""A store may be closed at any moment, and then lets go of all that it had."""

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.support.kv import BLOCK, LAYOUT, load, put, sequence
from tests.support.late_device import LateDevice
from tests.support.waiting import Gate
from tierkv import ClosedError, KVStore
from tierkv.core import put as putting
from tierkv.disk.shard import Shard

A = sequence("a", 6)


def test_a_call_that_outlasts_close_keeps_what_it_uses_and_then_frees_it(rig, tmp_path, monkeypatch):
    store = rig.open(LAYOUT, tmp_path, gpu=2 * BLOCK if rig.has_device else 0, timeout=60)
    gate = Gate(monkeypatch, putting, "copy_in")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(put, store, A)
        gate.wait_for_arrival()
        store.close(timeout=0)
        with pytest.raises(ClosedError):
            store.lookup(A)
        gate.open()
        assert running.result() == 24
    assert load(rig.open(LAYOUT, tmp_path), A).tokens == 24


def test_a_signal_handler_may_close_the_store_in_the_middle_of_a_call(cpu, tmp_path, monkeypatch):
    store, copy_in = cpu.open(LAYOUT, tmp_path), putting.copy_in
    monkeypatch.setattr(putting, "copy_in", lambda *a, **k: (store.close(timeout=5), copy_in(*a, **k)))
    assert put(store, A) == 24
    assert load(cpu.open(LAYOUT, tmp_path), A).tokens == 24


def test_a_second_close_waits_for_the_first(cpu, tmp_path, monkeypatch):
    store, gate = cpu.open(LAYOUT, tmp_path), Gate(monkeypatch, Shard, "add")
    put(store, A)
    with ThreadPoolExecutor() as pool:
        closings = [pool.submit(store.close) for _ in "12"]
        gate.wait_for_arrival()
        ended, _ = wait(closings, timeout=0.1)
        gate.open()
    assert not ended


def test_close_frees_the_memory_with_no_help_from_the_collector(tmp_path):
    gc.disable()
    try:
        with KVStore(LAYOUT, tmp_path, gpu=4 * BLOCK, max_idle=1000, _device=LateDevice()) as store:
            put(store, A)
            store.prefetch(A)
            memory = [weakref.ref(store._core.arena), weakref.ref(store._core)]
        assert [kept() for kept in memory] == [None, None]
    finally:
        gc.enable()


def test_any_finite_timeout_will_do(tmp_path):
    store = KVStore(LAYOUT, tmp_path, timeout=1e30)
    put(store, A)
    store.close(timeout=1e30)


_DIES_BEFORE_ITS_CHILD = """
import os, sys
from tierkv.disk.folder import Folder
folder = Folder(sys.argv[1], owner=True)
if os.fork() == 0:
    print(flush=True)
    sys.stdin.read()
os._exit(0)
"""


def test_a_forked_child_does_not_keep_the_folder_of_a_dead_owner_locked(cpu, tmp_path):
    command = [sys.executable, "-c", _DIES_BEFORE_ITS_CHILD, os.fspath(tmp_path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        owner.wait()
        cpu.open(LAYOUT, tmp_path)
