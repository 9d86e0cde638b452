import ctypes
import mmap
import os
import threading

import numpy as np
import torch

from tierkv import KVStore, Layout
from tierkv.host.arena import HostArena
from tierkv.sizes import MIB


def resident(tensor):
    pages = np.zeros(tensor.nbytes // mmap.PAGESIZE, np.uint8)
    arguments = ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.nbytes), ctypes.c_void_p(pages.ctypes.data)
    assert ctypes.CDLL(None).mincore(*arguments) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


def test_the_pages_that_the_next_put_will_fill_are_faulted_in_and_the_rest_are_not():
    kv = torch.arange(2 * MIB, dtype=torch.float32).view(2, 2, 1024, 4, 128)
    with KVStore(Layout("m", 2, 4, 128, torch.float32), host="64MiB") as store:
        store.put(range(1024), kv)
        for thread in threading.enumerate():
            if thread.name == "tierkv-warm":
                thread.join()
        assert 16 * MIB <= resident(store._core.arena.tensor) <= 18 * MIB
        assert torch.equal(store.get(range(1024)), kv)


def test_an_arena_is_shared_on_a_python_that_was_built_without_memory_files(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    arena = HostArena(MIB, shared=True)
    HostArena(MIB, address=arena.address).tensor[5] = 7
    assert arena.tensor[5] == 7
    assert not os.get_inheritable(int(arena.address.rpartition("/")[2]))
