"""The files of a folder: how many, how they are written over, and what happens when their file system is full."""

import contextlib
import os
import shutil
from pathlib import Path

import lmdb.verify
import pytest
import torch

from tests.disk.test_capacity import LARGE, MEDIUM, file_bytes, fill, kept
from tests.support.damage import shard_files
from tests.support.kv import LAYOUT, load, put, sequence
from tests.support.waiting import wait_for
from tests.torture.cuts import make_image, mounted
from tierkv import DiskError, Layout
from tierkv.disk import budget, shard, space
from tierkv.disk.budget import Budget, share_out
from tierkv.disk.survey import survey
from tierkv.sizes import KIB, MIB


@pytest.mark.parametrize("folders", [1, 2, 8, 64])
@pytest.mark.parametrize("record", [KIB, 8 * MIB, 65 * MIB])
def test_from_100_gb_up_no_file_has_more_than_a_hundredth_of_the_cap(folders, record):
    for cap in (100 * 10**9, 129 * 10**9, 10**12, 8 * 10**12, 10**15):
        assert Budget.of(cap // folders, record).shard_bytes <= cap / 100


@pytest.mark.parametrize(
    ("cap", "released_room"),
    [(2**26, 59_639_169), (20 * 2**30, 19_131_933_808), (10**11, 89_097_854_512), (8 * 10**12, 7_199_031_486_864)],
)
def test_a_cap_has_room_for_all_that_the_first_release_kept_under_it(cap, released_room):
    assert Budget.of(cap, MIB).record_bytes >= released_room


def test_a_file_that_is_made_for_the_rest_of_the_cap_is_not_given_up_again():
    two_files = Budget(0, 2, 100 * MIB)
    for length in range(101 * MIB, 200 * MIB, MIB):
        if left := share_out(two_files, {1: length}, 0)[1]:
            assert share_out(two_files, {1: length, 2: MIB}, 0) == ({1: length, 2: left}, 0)


def _open_files(folder):
    links = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
    maps = Path("/proc/self/maps").read_text().splitlines()
    return sum(str(folder) in link for link in links), sum(str(folder) in line for line in maps)


@pytest.mark.slow
def test_descriptors_and_maps_do_not_grow_with_the_files(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "SMALL_LOSS", 400_000)
    with cpu.open(MEDIUM, tmp_path, host=0, disk=32 * MIB) as store:
        fill(store, range(120))
    with cpu.open(MEDIUM, tmp_path, host=0, threads=1) as store:
        assert len(kept(store, range(120))) == 120
        store.flush()
        (descriptors, maps), readers = _open_files(tmp_path), store._core.disk.drives.all[0].readers.count
        assert maps <= 4
        # A reader that wakes late still holds the two of a read that the others have finished.
        assert descriptors <= 12 + 2 * readers < 40 < len(shard_files(tmp_path))
    assert _open_files(tmp_path) == (0, 0)


@pytest.mark.parametrize("keys", [None, "ab" * 32])
@pytest.mark.slow
def test_a_file_that_would_be_too_large_a_loss_is_split_behind_the_opening(cpu, tmp_path, monkeypatch, keys):
    def files():
        return sorted(tmp_path.glob("*-0*.mdb"))

    with cpu.open(MEDIUM, tmp_path, disk=32 * MIB, encryption_keys=keys) as store:
        fill(store, range(20))
        pin = store.pin(sequence(3, 4), tier="disk")
    (old,) = files()
    monkeypatch.setattr(budget, "SMALL_LOSS", 500_000)
    with cpu.open(MEDIUM, tmp_path, host=0, encryption_keys=keys) as store:
        assert len(kept(store, range(20))) == 20
        wait_for(lambda: not old.exists())
    assert (len(files()) > 4, max(path.stat().st_size for path in files()) < 600_000) == (True, True)
    store = cpu.open(MEDIUM, tmp_path, encryption_keys=keys)
    assert (len(kept(store, range(20))), store.pins(), store.stats().damaged_files) == (20, [pin], 0)


@pytest.mark.slow
def test_a_full_folder_of_large_files_opens_whole_and_splits_them_as_new_blocks_come(cpu, tmp_path, monkeypatch):
    cap, layout, names = (
        128 * MIB,
        Layout("wide", layers=4, kv_heads=2, head_dim=1024, block_tokens=4),
        iter(range(300)),
    )
    kv = torch.zeros(4, 2, 128, 2, 1024, dtype=torch.bfloat16)

    def write(store):
        store.put([next(names)] * 128, kv)
        store.flush()
        return store.stats().tiers["disk"]

    monkeypatch.setattr(budget, "_LARGE_FILE", 4 * MIB)
    monkeypatch.setattr(space, "_RETRY_SECONDS", 0.05)  # A move may find no room at its first try.
    monkeypatch.setattr(budget, "SMALL_LOSS", cap // 11)
    with cpu.open(layout, tmp_path, host=0, disk=cap, codec="none") as store:
        fill(store, ["pinned"])
        pin = store.pin(sequence("pinned", 4))
        while not (full := write(store)).evicted_blocks:
            pass
    old = shard_files(tmp_path)
    monkeypatch.setattr(budget, "SMALL_LOSS", cap // 19)
    with cpu.open(layout, tmp_path, host=0, codec="none") as store:
        store.flush()
        assert (store.stats().tiers["disk"].blocks, shard_files(tmp_path)) == (full.blocks, old)
        while (blocks := write(store).blocks) < full.blocks or any(path.exists() for path in old):
            assert (blocks > 0.85 * full.blocks, store.stats().file_bytes <= cap) == (True, True)
        assert (kept(store, ["pinned"]), store.pins(), store.stats().damaged_blocks) == (["pinned"], [pin], 0)
    assert max(path.stat().st_size for path in shard_files(tmp_path)) < cap // 14


@pytest.mark.parametrize("keys", [None, "ab" * 32])
def test_a_full_tier_writes_over_its_evicted_records_and_lmdb_reads_them(cpu, tmp_path, monkeypatch, keys):
    written, overwrite, snapshots = [], shard.overwrite, []

    def watched(opened, page_bytes, pieces, helpers):
        written.extend(pieces)
        writes = overwrite(opened, page_bytes, pieces, helpers)
        if not snapshots:  # As a kill would leave it, between the two commits.
            assert not any(write.result() for write in writes)
            snapshots.append(shutil.copytree(tmp_path / "cache", tmp_path / "killed"))
        return writes

    monkeypatch.setattr(shard, "overwrite", watched)
    with cpu.open(LARGE, tmp_path / "cache", host=0, disk=12 * MIB, codec="none", encryption_keys=keys) as store:
        fill(store, range(10))
        assert (kept(store, range(10))[-4:], len(written) > 20) == ([6, 7, 8, 9], True)
    for folder in (tmp_path / "cache", *snapshots):
        assert survey(folder, True, (bytes.fromhex(keys),) if keys else ()).problems == []
        assert [lmdb.verify.verify(str(path), subdir=False) for path in folder.glob("*.mdb")] == [[]]
        store = cpu.open(LARGE, folder, host=0, encryption_keys=keys)
        assert (len(kept(store, range(10))) >= 3, store.stats().damaged_blocks) == (True, 0)


@pytest.fixture
def small_disk(tmp_path):
    try:
        place = make_image(tmp_path / "disk.img", "16M")
    except OSError as error:
        pytest.skip(f"no file system can be mounted here: {error}")
    with mounted(tmp_path / "disk.img", place):
        yield place


@pytest.mark.slow
def test_on_a_full_file_system_old_blocks_make_way_and_a_lower_cap_gives_room_back(cpu, small_disk, caplog):
    folder, ballast = small_disk / "cache", small_disk / "ballast"
    ballast.write_bytes(bytes(4 * MIB))
    with cpu.open(MEDIUM, folder, host=0) as store:
        fill(store, ["pinned"])
        store.pin(sequence("pinned", 4))
        fill(store, range(80))
        left, stats = kept(store, range(80)), store.stats()
        assert (left, 20 < len(left) < 60) == (list(range(80 - len(left), 80)), True)
        assert (stats.disk_errors, stats.drives[0].health, caplog.text.count("no space")) == (0, "full", 1)
    with cpu.open(MEDIUM, folder, host=0, disk=3 * MIB) as store:
        assert (kept(store, ["pinned", 79]), file_bytes(folder) <= 3 * MIB) == (["pinned", 79], True)


@pytest.mark.slow
def test_a_file_system_with_no_room_at_all_fails_the_flush_until_it_has_some(cpu, small_disk):
    store, ballast = cpu.open(LAYOUT, small_disk / "cache"), small_disk / "ballast"
    with contextlib.suppress(OSError):
        ballast.write_bytes(bytes(16 * MIB))
    put(store, tokens := sequence("a", 6))
    with pytest.raises(DiskError, match="no space"):
        store.flush()
    ballast.unlink()
    store.close()
    assert load(cpu.open(LAYOUT, small_disk / "cache"), tokens).tokens == 24
