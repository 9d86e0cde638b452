"""The heap's holes go back to the system when a large index has grown or been read, and at no other time."""

import platform
import subprocess
import sys

import pytest

PROGRAM = """
import re, sys
from pathlib import Path
from tests.support.kv import LAYOUT, put, sequence
from tierkv import KVStore
from tierkv.core import heap

heap.MANY_ROWS, walls = 400, []

def resident_mib():
    return int(re.search(r"RssAnon:\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

def frees_holes(work):
    '''Leaves 64 MiB of holes in the heap, between allocations that stay.'''
    pieces = [b"x" * (2**16 + number % 2) for number in range(1088)]
    walls.append(pieces[::17])
    del pieces
    before = resident_mib()
    work()
    print(before - resident_mib() > 32, end=" ")

def open_store():
    (store := KVStore(LAYOUT, sys.argv[1], host="4MiB", disk="16MiB")).flush()
    return store

with open_store() as store:
    for name, blocks in (("small", 200), ("grows", 200), ("fits", 10), ("grows again", 200)):
        frees_holes(lambda: (put(store, sequence(name, blocks)), store.flush()))
frees_holes(lambda: open_store().close())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the holes are glibc's")
def test_each_size_of_a_large_index_gives_back_the_holes_in_the_heap(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path], text=True)
    assert printed.split() == ["False", "True", "False", "True", "True"]
