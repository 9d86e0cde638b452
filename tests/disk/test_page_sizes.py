"""Kernels with other page sizes, and folders that move between them. LMDB takes the kernel's, up to 32 KiB."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.damage import shard_files
from tierkv.disk.database import is_blank
from tierkv.disk.structure import page_bytes_of

VISIT = """
import mmap, sys
import torch
mmap.PAGESIZE = int(sys.argv[2])
from tests.support.kv import LAYOUT, load, put, sequence
from tierkv import KVStore
from tierkv.disk.survey import survey

with KVStore(LAYOUT, sys.argv[1], host="1MiB", disk="8MiB") as store:
    earlier = len(store.pins())
    hits = [load(store, sequence(number, 2)).tokens for number in range(earlier)]
    put(store, sequence(earlier, 2))
    store.pin(sequence(earlier, 2))
    damaged = store.stats().damaged_files
found = survey(sys.argv[1], read_records=True)
print(hits, damaged, found.pins, found.blocks, found.problems)
"""


def visit(folder, page_bytes):
    library = folder.with_name(f"{page_bytes}.so")
    source = Path(__file__).with_name("page_size.c")
    subprocess.check_call(["cc", "-shared", "-fPIC", f"-DPAGE_BYTES={page_bytes}", "-o", library, source, "-ldl"])
    command = [sys.executable, "-c", VISIT, folder, str(page_bytes)]
    return subprocess.check_output(command, env=os.environ | {"LD_PRELOAD": str(library)}, text=True).strip()


@pytest.mark.parametrize("kernels", [(65536, 65536, 4096), (4096, 65536)], ids=str)
def test_pins_and_blocks_outlive_a_reopening_on_any_kernel(tmp_path, kernels):
    folder = tmp_path / "cache"
    for number, page_bytes in enumerate(kernels):
        assert visit(folder, page_bytes) == f"{[8] * number} 0 {number + 1} {2 * number + 2} []"
    (blocks,) = shard_files(folder)
    own = min(kernels[0], 32768)
    assert page_bytes_of(blocks) == own
    for size, blank in ((2 * own + 1, False), (2 * own, True), (own, True), (10, True)):
        os.truncate(blocks, size)
        assert is_blank(blocks) == blank
