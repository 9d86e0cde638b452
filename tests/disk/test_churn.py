"""LMDB needs free pages even to remove a record, so no use of a file may leave it without them."""

import random
from contextlib import closing, suppress

import lmdb
import numpy as np
import pytest

from tierkv.disk.database import PAGE_BYTES
from tierkv.disk.folder import Folder
from tierkv.disk.record import Entry
from tierkv.disk.sealing import Seals
from tierkv.disk.shard import Shard, footprint
from tierkv.disk.shelf import Files, NoSpaceError, Shelf, file_of
from tierkv.disk.structure import check_structure
from tierkv.keys import Kind
from tierkv.sizes import KIB, MIB

KIND = Kind("m" * 32, "", 16 * MIB, True)


def record(size):
    return Entry(b"k" * 16, b"", KIND, 4, False, 0.0, size), np.zeros(size, np.uint8)


def fill(shard, pages):
    serials = []
    with suppress(lmdb.MapFullError):
        while True:
            serials += shard.add([record(pages * PAGE_BYTES - 100)])
    return serials


@pytest.fixture
def shelf(tmp_path):
    with closing(Folder(tmp_path, owner=True)) as folder:
        yield Shelf(folder, MIB, KIB, Seals(), Files())


@pytest.mark.parametrize("seed", range(3))
def test_a_file_whose_tree_pages_thin_out_is_never_given_up(shelf, seed):
    """A record of just over a quarter of a page keeps a page to itself, which is twice its footprint."""
    choose, live, refused = random.Random(seed), [], 0
    size = footprint(1400, KIND, shelf.seals)
    for _ in range(400):
        batch = [record(1400)] * choose.choice([1, 2, 8, 8])
        choose.shuffle(live)
        over = max(0, len(live) + len(batch) - shelf.space.budget.record_bytes // size)
        try:
            shelf.throw_away([(live.pop(), size) for _ in range(over)])
            shelf.empty_trash()
            live += shelf.add(batch)
        except NoSpaceError:
            refused += 1
            shelf.throw_away([(live.pop(), size) for _ in batch])
        for address in live[:: choose.choice([2, 99, 99, 99])]:
            shelf.uses[file_of(address)][address] = False, 1.0
        shelf.save_uses()
        assert not shelf.lost
    assert 0 < refused < 300


def test_a_large_record_is_removed_though_no_two_free_pages_adjoin(tmp_path):
    """The list of the pages that it frees would itself need a run of them."""
    shard = Shard(tmp_path / "file", 10 * MIB, Seals())
    (large,), singles = shard.add([record(8 * MIB)]), fill(shard, pages=1)
    for serial in singles[::2]:
        shard.remove([serial])
    pairs = fill(shard, pages=2)
    shard.remove([large])
    assert [serial for serial, _ in shard.scan()] == singles[1::2] + pairs
    assert len(fill(shard, pages=MIB // PAGE_BYTES)) >= 7
    check_structure(tmp_path / "file")
