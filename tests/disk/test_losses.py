"""What a folder has lost is counted and logged, whatever became of it."""

import contextlib
import errno
import itertools
import json
import os

import lmdb
import pytest

from tests.disk.test_capacity import MEDIUM, fill, kept
from tests.support.damage import rewrite, shard_files
from tests.support.kv import LAYOUT, load, put, sequence
from tierkv import DiskError, FolderError
from tierkv.disk import budget, database
from tierkv.disk.database import PAGE_BYTES
from tierkv.disk.record import DamageError
from tierkv.disk.sealing import CHECKSUM_BYTES, Seals
from tierkv.disk.shard import Shard
from tierkv.disk.structure import check_structure
from tierkv.disk.survey import survey

A = sequence("a", 6)


@pytest.fixture
def folder(cpu, tmp_path):
    with cpu.open(LAYOUT, tmp_path) as store:
        put(store, A)
        store.pin(A, pin_id="mine")
    return tmp_path


@pytest.mark.parametrize("spoil", [os.unlink, lambda path: os.truncate(path, 0)], ids=["missing", "empty"])
@pytest.mark.parametrize("name", ["blocks-0001.mdb", "pins.mdb"])
def test_a_file_that_went_while_the_folder_was_closed_is_reported_once(cpu, folder, caplog, name, spoil):
    spoil(folder / name)
    assert f"{name}: it is missing or empty" in survey(folder, read_records=True).problems
    for files in (1, 0):
        caplog.clear()
        with cpu.open(LAYOUT, folder) as store:
            assert (store.stats().damaged_files, caplog.text.count(f"{name} is missing"), store.pins()) == (
                files,
                files,
                [],
            )


@pytest.mark.parametrize("nbytes", [0, PAGE_BYTES])
def test_a_file_whose_making_was_cut_short_is_no_loss(cpu, folder, nbytes):
    (folder / "blocks-0002.mdb").write_bytes((folder / "blocks-0001.mdb").read_bytes()[:nbytes])
    assert survey(folder, read_records=True).problems == []
    assert cpu.open(LAYOUT, folder).stats().damaged_files == 0


def test_a_lost_file_that_cannot_be_removed_at_once_does_not_bring_deleted_blocks_back(cpu, folder, monkeypatch):
    def unreadable(*_):
        raise DamageError("a tree cannot be read")

    def failing(_):
        raise OSError("Input/output error")

    with cpu.open(LAYOUT, folder) as store:
        with monkeypatch.context() as patch:
            patch.setattr(Shard, "remove", unreadable)
            patch.setattr(database, "remove", failing)
            for _ in range(2):
                with pytest.raises(DiskError):
                    store.delete(A)
        store.delete(A)
    assert load(cpu.open(LAYOUT, folder), A).tokens == 0


@pytest.mark.parametrize("bad", ["blocks-0002.mdb", "pins.mdb", "*"])
def test_a_bad_sector_costs_its_file_but_a_drive_that_reads_nothing_is_left_alone(cpu, tmp_path, monkeypatch, bad):
    def check(path):
        if path.match(bad):
            raise OSError(errno.EIO, "Input/output error")
        return check_structure(path)

    monkeypatch.setattr(budget, "SMALL_LOSS", 500_000)
    with cpu.open(MEDIUM, tmp_path, disk="16MiB") as store:
        fill(store, range(8))
        store.pin(sequence(0, 4))
    with monkeypatch.context() as patch:
        patch.setattr(database, "check_structure", check)
        with pytest.raises(FolderError, match="blocks-0001") if bad == "*" else contextlib.nullcontext():
            assert cpu.open(MEDIUM, tmp_path).stats().damaged_files == 1
            cpu.stores[-1].close()
    store = cpu.open(MEDIUM, tmp_path)
    lost = 8 - len(kept(store, range(8)))
    assert (len(store.pins()), lost in (range(1, 4) if "blocks" in bad else [0])) == (bad != "pins.mdb", True)


def test_a_garbled_list_of_files_is_counted_since_it_may_hide_a_loss(cpu, folder):
    (folder / "tierkv.json").write_text("{")
    assert cpu.open(LAYOUT, folder).stats().damaged_files == 1


def test_files_that_a_lower_cap_replaced_are_not_missed(cpu, tmp_path):
    with cpu.open(LAYOUT, tmp_path) as store:
        for i in range(80):
            put(store, sequence(i, 8))
    before = shard_files(tmp_path)
    for _ in range(2):
        with cpu.open(LAYOUT, tmp_path, disk=500_000) as store:
            assert store.stats().damaged_files == 0
    assert shard_files(tmp_path) != before


@pytest.mark.parametrize(
    "change", [{"tips": []}, {"tips": ["xyz"]}, {"pinned_at": None}, {"sliding": -1}, {"tier": []}]
)
def test_a_pin_record_that_makes_no_sense_is_a_counted_loss(cpu, folder, change):
    with lmdb.open(str(folder / "pins.mdb"), subdir=False) as env, env.begin(write=True) as txn:
        fields = json.loads(txn.get(b"mine")[CHECKSUM_BYTES:]) | change
        txn.put(b"mine", Seals().seal_value(b"pin", b"mine", json.dumps(fields).encode()))
    store = cpu.open(LAYOUT, folder)
    assert (store.pins(), store.stats().damaged_files, load(store, A).tokens) == ([], 1, 24)


def test_blocks_under_an_entry_that_can_have_none_are_dropped(cpu, folder):
    def unchain(value):
        body = value[CHECKSUM_BYTES:]
        return Seals().seal_value(b"entry", (3).to_bytes(6), body[:54] + b"\0" + body[55:])

    rewrite(folder, 12, unchain, table=b"entries")
    assert cpu.open(LAYOUT, folder).stats().tiers["disk"].blocks == 3


def test_an_entry_that_claims_more_than_memory_holds_is_a_miss_at_once(cpu, folder):
    def enlarge(value):
        body = value[CHECKSUM_BYTES:]
        return Seals().seal_value(b"entry", (3).to_bytes(6), body[:37] + (2**24).to_bytes(4, "little") + body[41:])

    with cpu.open(LAYOUT, folder) as store:
        store.unpin("mine")
    rewrite(folder, 12, enlarge, table=b"entries")
    store = cpu.open(LAYOUT, folder, host="1MiB")
    assert (store.lookup(A).tokens, load(store, A).tokens, store.stats().timeouts) == (24, 8, 0)


@pytest.mark.parametrize("commits", range(4))
def test_no_flipped_bit_in_a_header_undoes_the_last_commit_unseen(tmp_path, commits):
    path = tmp_path / "file.mdb"
    with lmdb.open(str(path), subdir=False, sync=False) as env:
        for number in range(5 + commits):
            with env.begin(write=True) as txn:
                txn.put(b"latest", bytes([number]))
    sound = path.read_bytes()
    check_structure(path)
    for page, bit in itertools.product((0, PAGE_BYTES), range(8)):
        spoilt = bytearray(sound)
        spoilt[page + 144] ^= 1 << bit
        path.write_bytes(spoilt)
        with contextlib.suppress(DamageError):
            check_structure(path)
            with lmdb.open(str(path), subdir=False, readonly=True, lock=False) as env, env.begin() as txn:
                assert txn.get(b"latest") == bytes([number])
