"""The check of a file's pages and the reads that go round LMDB's map, against LMDB itself and py-lmdb's own checker."""

import ctypes
import errno
import mmap
import os
import random
import struct
import subprocess

import lmdb
import lmdb.verify
import numpy as np
import pytest
import torch

from tests.support.damage import shard_files
from tierkv import Layout
from tierkv.disk.record import DamageError, Entry
from tierkv.disk.sealing import Seals
from tierkv.disk.shard import Shard
from tierkv.disk.structure import check_structure
from tierkv.disk.workers import Scratch
from tierkv.keys import Kind

PIECE = 262_128
SIZES = [1, 2021, 2022, 2023, 4080, 4081, 70_000, PIECE - 1, PIECE, PIECE + 1, 2 * PIECE, 3 * PIECE + 5000]


def add(shard, sizes, choose):
    records = [np.frombuffer(choose.randbytes(size), np.uint8) for size in sizes]
    kinds = [Kind("m", "t" * choose.randrange(3), 2**20, choose.random() < 0.5) for _ in sizes]
    entries = [Entry(choose.randbytes(16), b"", k, 4, False, 1.5, size) for k, size in zip(kinds, sizes, strict=True)]
    return dict(zip(shard.add(list(zip(entries, records, strict=True))), records, strict=True))


def churn(path, sizes, rounds, count):
    choose, held = random.Random(0), {}
    shard = Shard(path, 2**28, Seals())
    for _ in range(rounds):
        held |= add(shard, choose.choices(sizes, k=count), choose)
        gone = choose.sample(sorted(held), len(held) // 3)
        shard.remove(gone)
        held = {serial: held[serial] for serial in held.keys() - gone}
    return held


@pytest.mark.parametrize(("sizes", "count"), [(SIZES, 20), ([9, 700, 1500], 900)], ids=["large", "deep"])
@pytest.mark.parametrize("direct", [True, False])
def test_a_churned_file_is_sound_and_reads_as_lmdb_reads_it(tmp_path, monkeypatch, sizes, count, direct):
    held, real_open = churn(tmp_path / "file", sizes, 6, count), os.open

    def open_without_direct(path, flags, *rest):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(path, flags, *rest)

    if not direct:
        monkeypatch.setattr(os, "open", open_without_direct)
    shard = Shard(tmp_path / "file", None, Seals())
    scratch, (listings, damaged) = Scratch(), shard.take_listing()
    assert all(np.array_equal(shard.read(serial, r.size, scratch), r) for serial, r in held.items())
    assert shard.read(max(held) + 9, 100, scratch).size == 0
    listed = {
        serial: (bytes(fields["key"]), part.kinds[kind], fields["record_bytes"])
        for part in listings
        for serial, fields, kind in zip(part.serials, part.fields, part.kind, strict=True)
    }
    assert (listed, damaged) == ({serial: (e.key, e.kind, e.record_bytes) for serial, e in shard.scan()}, [])


def test_what_passes_the_check_is_sound_for_py_lmdb_too_and_can_be_changed(tmp_path):
    held = churn(tmp_path / "sound", [9, 700, 1500, 5000], 4, 30)
    sound, path, refused = (tmp_path / "sound").read_bytes(), tmp_path / "spoilt", 0
    for seed in range(600):
        choose, data = random.Random(seed), bytearray(sound)
        page = 4096 * choose.choice([0, 1, *range(len(data) // 4096)])
        node = struct.unpack_from("<H", data, page + 16)[0] % 4000
        at = page + choose.choice([choose.randrange(24), choose.randrange(152), node + choose.randrange(24)])
        data[at] ^= 1 << choose.randrange(8)
        path.write_bytes(data)
        try:
            shard = Shard(path, 2**28, Seals())
            shard.remove([*held, *(serial for serial, _ in shard.scan())])
            add(shard, [700, 9000], choose)
        except (DamageError, lmdb.IncompatibleError):
            refused += 1
        else:
            assert lmdb.verify.verify(str(path), subdir=False) == [], seed
    assert 60 < refused < 550


def test_a_piece_with_a_garbled_header_is_neither_read_nor_given_to_lmdb_to_free(tmp_path):
    shard = Shard(path := tmp_path / "file", 2**28, Seals())
    ((serial, record),) = add(shard, [70_000], random.Random(0)).items()
    data = bytearray(path.read_bytes())
    data[data.index(record.tobytes()) - 2] = 0x7F
    path.write_bytes(data)
    check_structure(path)
    shard = Shard(path, 2**28, Seals())
    for use in (lambda: shard.read(serial, record.size, Scratch()), lambda: shard.remove([serial])):
        with pytest.raises(DamageError, match="piece"):
            use()


def cached_share(path):
    mapped = np.memmap(path, mode="r")
    resident = np.zeros(mapped.size // mmap.PAGESIZE, np.uint8)
    assert ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(mapped.size), resident.ctypes) == 0
    return (resident & 1).mean()


def test_large_records_do_not_stay_in_the_page_cache(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(lmdb, "open", lmdb.open.func)  # With its syncs, since only clean pages can be dropped.
    if subprocess.check_output(["stat", "-fc", "%T", tmp_path], text=True).strip() in ("tmpfs", "zfs"):
        pytest.skip("this file system keeps its pages whatever it is told")
    layout, kv = Layout("wide", 8, 4, 128), torch.randn(8, 2, 1536, 4, 128).bfloat16()
    with cpu.open(layout, tmp_path, host=0, disk="1GiB") as store:
        store.put(range(1536), kv)
    with cpu.open(layout, tmp_path, host=0) as store:
        assert torch.equal(store.get(range(1536)), kv)
    (path,) = shard_files(tmp_path)
    dropped = cached_share(path)
    path.read_bytes()
    assert dropped < 0.5 * cached_share(path)  # The kernel passes over pages that it is busy with.


def test_among_many_entries_just_the_one_with_a_flipped_bit_is_damaged(tmp_path):
    add(Shard(path := tmp_path / "file", 2**28, Seals()), [9] * 15_000, random.Random(0))
    data, name = bytearray(path.read_bytes()), (77).to_bytes(6, "big")
    data[data.index(name + dict(Shard(path, None, Seals()).database.items(b"entries"))[name]) + 20] ^= 1
    path.write_bytes(data)
    listings, damaged = Shard(path, None, Seals()).take_listing()
    assert (sum(len(listing.serials) for listing in listings), damaged) == (14_999, [77])
