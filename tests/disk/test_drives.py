"""Several drives: each takes its part, and one that fails, stalls or is missing costs only its blocks."""

import contextlib
import errno
import os
import shutil
import threading
import time

import pytest

from tests.disk.test_capacity import MEDIUM, file_bytes, fill, kept
from tests.support.audit import audit_idle
from tests.support.damage import shard_files
from tests.support.kv import LAYOUT, load, put, sequence
from tests.support.waiting import wait_for
from tierkv import ConfigError, DiskError, FolderError
from tierkv.disk import roster
from tierkv.disk.database import Database
from tierkv.disk.folder import Folder
from tierkv.disk.shard import Shard
from tierkv.disk.survey import survey
from tierkv.sizes import MIB

A, B = sequence("a", 6), sequence("b", 6)


@pytest.fixture
def paths(tmp_path):
    return [tmp_path / name for name in ("one", "two", "three")]


def blocks_in(paths):
    return [survey(path, read_records=False).blocks for path in paths]


def health(store):
    return [drive.health for drive in store.stats().drives]


class Fault:
    """Makes the commits under one folder fail, or else wait, until it ends."""

    def __init__(self, monkeypatch, folder, stalls):
        self._over, write = threading.Event(), Database.write

        def faulty(database, *arguments):
            if database.path.parent == folder and not self._over.wait(60 * stalls):
                raise OSError("Input/output error")
            return write(database, *arguments)

        monkeypatch.setattr(Database, "write", faulty)
        self.end = self._over.set


def test_blocks_spread_over_the_drives_and_each_keeps_to_its_share(cpu, paths):
    with cpu.open(MEDIUM, paths, host=0, disk=6 * MIB) as store:
        fill(store, range(60))
        drives = store.stats().drives
        assert [(drive.path, drive.health, drive.cap_bytes) for drive in drives] == [
            (str(p), "ok", 2 * MIB) for p in paths
        ]
        assert all(drive.written_bytes > drive.used_bytes > 1.2 * MIB for drive in drives)
        assert sum(drive.used_bytes for drive in drives) == store.stats().tiers["disk"].used_bytes
        left = kept(store, range(60))
        audit_idle(store)
    assert (left, len(left) > 30) == (list(range(60 - len(left), 60)), True)
    assert all(file_bytes(path) <= 2 * MIB for path in paths)
    assert kept(cpu.open(MEDIUM, paths[::-1]), range(60)) == left


@pytest.mark.parametrize("lost", range(3))
def test_pins_outlive_the_loss_of_any_one_drive_and_then_of_another(cpu, paths, lost):
    with cpu.open(MEDIUM, paths, disk=6 * MIB) as store:
        put(store, tokens := sequence("long", 24))
        pin = store.pin(tokens, tier="disk")
        assert (sum(blocks_in(paths)), all(blocks_in(paths))) == (48, True)
    for _ in range(2):
        shutil.rmtree(paths.pop(lost % len(paths)))
        with cpu.open(MEDIUM, paths) as store:
            assert (store.pins(), load(store, tokens).tokens) == ([pin], 96)
    assert blocks_in(paths) == [24]


def test_a_pin_outlives_a_drive_that_is_lost_while_the_store_runs(cpu, paths):
    store = cpu.open(LAYOUT, paths[:2], host=0)
    put(store, A)
    pin = store.pin(A)
    for path in paths[:2]:
        os.unlink(shard_files(path)[0])
        store.flush()
        assert (load(store, A).tokens, blocks_in(paths[:2])) == (24, [6, 6])
    store.unpin(pin.id)
    assert sum(blocks_in(paths[:2])) == 6
    audit_idle(store)


@pytest.mark.parametrize("change", ["nothing", "unpin", "delete"])
def test_a_drive_that_was_away_brings_back_nothing_that_was_undone(cpu, paths, change):
    with cpu.open(LAYOUT, paths[:2]) as store:
        for tokens in (A, B):
            put(store, tokens)
        store.pin(A, pin_id="a")
        store.pin(B, pin_id="b")
    with cpu.open(LAYOUT, paths[0]) as store:
        {"nothing": store.flush, "unpin": lambda: store.unpin("a"), "delete": lambda: store.delete(A)}[change]()
    for _ in range(2):
        with cpu.open(LAYOUT, paths[:2]) as store:
            assert sorted(pin.id for pin in store.pins()) == (["a", "b"] if change == "nothing" else ["b"])
            assert [load(store, tokens).tokens for tokens in (A, B)] == [24 * (change != "delete"), 24]
            assert store.stats().damaged_files == 0


@pytest.mark.parametrize("fault", ["missing", "failing"])
@pytest.mark.parametrize("change", ["pin", "delete"])
def test_a_drive_that_is_bad_from_the_day_it_gets_a_partner_brings_back_nothing_deleted(
    cpu, paths, monkeypatch, fault, change
):
    def refuse(real):
        def call(folder, *arguments):
            if folder.path == paths[0]:
                raise OSError(errno.EIO, "Input/output error")
            return real(folder, *arguments)

        return call

    with cpu.open(LAYOUT, paths[0]) as store:
        put(store, A)
        store.pin(A, pin_id="a")
    with monkeypatch.context() as patch:
        name = "_take_lock" if fault == "missing" else "_write_marker"
        patch.setattr(Folder, name, refuse(getattr(Folder, name)))
        Fault(patch, paths[0], stalls=False)
        with cpu.open(LAYOUT, paths[:2]) as store:
            put(store, B)
            store.delete(A) if change == "delete" else store.unpin(store.pin(B).id)
    for _ in range(2):
        with cpu.open(LAYOUT, paths[:2]) as store:
            assert (load(store, A).tokens, len(store.pins())) == ((0, 0) if change == "delete" else (24, 1))
            assert load(store, B).tokens == 24


def test_what_a_flush_confirms_on_a_drive_that_has_just_caught_up_outlives_a_kill(cpu, paths, tmp_path, monkeypatch):
    store = cpu.open(LAYOUT, paths[:2])
    fill(store, range(4))
    fault = Fault(monkeypatch, paths[0], stalls=False)
    for name in range(2):
        store.delete(sequence(name, 4))
    fault.end()
    store.flush()
    with store._core.lock:  # So that no round of writes begins.
        ignored = shutil.ignore_patterns("*.new")
        copies = [shutil.copytree(path, tmp_path / "killed" / path.name, ignore=ignored) for path in paths[:2]]
    assert kept(cpu.open(LAYOUT, copies), range(4)) == [2, 3]


def test_a_drive_that_is_added_under_the_same_total_takes_the_others_excess(cpu, paths):
    with cpu.open(MEDIUM, paths[0], host=0, disk=8 * MIB, codec="none") as store:
        fill(store, range(40))
        pin = store.pin(sequence(0, 4))
    with cpu.open(MEDIUM, paths[:2], host=0, disk=8 * MIB) as store:
        assert (kept(store, range(40)), store.stats().damaged_blocks) == (list(range(40)), 0)
        assert all(file_bytes(path) <= 4 * MIB for path in paths[:2])
    assert [cpu.open(MEDIUM, path, host=0).pins() for path in paths[:2]] == [[pin], [pin]]


def test_a_drive_that_cannot_be_opened_is_left_out_and_enlarges_no_share(cpu, paths, caplog):
    paths[1].touch()
    with cpu.open(LAYOUT, paths, disk=6 * MIB) as store:
        assert put(store, A) == 24
        assert {drive.path: drive.health for drive in store.stats().drives}[str(paths[1])] == "missing"
        store._core.disk.resize(9 * MIB)
        assert store._core.disk.caps == {paths[0]: 3 * MIB, paths[2]: 3 * MIB}
    assert f"goes on without {paths[1]}" in caplog.text
    with pytest.raises(FolderError, match="Cannot open"):
        cpu.open(LAYOUT, [paths[1] / "x", paths[1] / "y"])


def test_a_folder_is_not_made_where_its_drive_should_be_mounted(cpu, paths, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(roster, "_mount_of", lambda path: str(path) if path == paths[1] else "/")
        cpu.open(LAYOUT, paths).close()
    shutil.rmtree(paths[1])
    assert (health(cpu.open(LAYOUT, paths)), paths[1].exists()) == (["ok", "ok", "missing"], False)


def test_a_mistake_on_one_drive_is_an_error_that_leaves_the_others_free(cpu, paths):
    other = cpu.open(LAYOUT, paths[2])
    with pytest.raises(FolderError, match="in use"):
        cpu.open(LAYOUT, paths)
    other.close()
    cpu.open(LAYOUT, paths)


@pytest.mark.parametrize("path", [[], ["a", "a/"], ["a", "a/b"], ["a", ""], ["a", 3], ["a", "http://b"], ["a"] * 65])
def test_a_list_that_is_no_set_of_drives_is_refused(cpu, path):
    with pytest.raises(ConfigError, match="path must be"):
        cpu.open(LAYOUT, path)


def test_a_path_with_a_comma_is_one_folder_and_gets_a_warning(cpu, tmp_path, caplog):
    assert health(cpu.open(LAYOUT, tmp_path / "a,b")) == ["ok"]
    assert "has a comma" in caplog.text


@pytest.mark.parametrize("recovers", [False, True])
@pytest.mark.parametrize("stalls", [False, True])
@pytest.mark.slow
def test_the_others_keep_the_promises_of_a_drive_that_takes_no_writes(
    cpu, paths, tmp_path, monkeypatch, caplog, stalls, recovers
):
    store, names = cpu.open(LAYOUT, paths[:2], timeout=8), range(10)
    put(store, A)
    store.pin(A)
    fault = Fault(monkeypatch, paths[0], stalls)
    try:
        fill(store, names)
        store.delete(A)
        store.pin(sequence(0, 4), pin_id="new")
        assert health(store)[1] == "ok" != health(store)[0]
        if recovers:
            fault.end()
            wait_for(lambda: store.flush() or health(store) == ["ok", "ok"])
            store.close()
        copies = [shutil.copytree(path, tmp_path / "killed" / path.name) for path in paths[:2]]
    finally:
        fault.end()
    store = cpu.open(LAYOUT, copies)
    assert (load(store, A).tokens, [pin.id for pin in store.pins()], kept(store, names)) == (0, ["new"], list(names))
    assert ("It is emptied" in caplog.text, caplog.text.count("takes no writes") <= 1) == (not recovers, True)


def test_with_every_drive_failing_no_promise_is_made(cpu, paths, monkeypatch):
    store = cpu.open(LAYOUT, paths[:2])
    faults = [Fault(monkeypatch, path, stalls=False) for path in paths[:2]]
    put(store, A)
    with pytest.raises(DiskError, match="takes no writes"):
        store.flush()
    for fault in faults:
        fault.end()
    store.flush()
    assert sum(blocks_in(paths[:2])) == 6


@pytest.mark.parametrize("promise", ["flush", "pin"])
def test_a_promise_that_finds_its_blocks_file_gone_writes_them_again(cpu, paths, monkeypatch, promise):
    store = cpu.open(LAYOUT, paths[0])
    put(store, A)
    store.flush()
    os.unlink(shard_files(paths[0])[0])
    add = Shard.add
    monkeypatch.setattr(Shard, "add", lambda *given: time.sleep(0.1) or add(*given))
    store.flush() if promise == "flush" else store.pin(A)
    assert blocks_in(paths[:1]) == [6]


def test_a_folder_that_is_deleted_while_open_is_made_again_with_its_lock_and_pins(cpu, paths):
    with cpu.open(LAYOUT, paths[0], disk=8 * MIB) as store:
        put(store, A)
        pin = store.pin(A)
        paths[0].rename(paths[1])
        put(store, B)
        store.flush()
        with pytest.raises(FolderError, match="in use"):
            cpu.open(LAYOUT, paths[0])
    store = cpu.open(LAYOUT, paths[0])
    assert (store.pins(), load(store, A).tokens, load(store, B).tokens) == ([pin], 24, 24)
    assert store.stats().drives[0].cap_bytes == 8 * MIB


@pytest.fixture
def spread(cpu, paths):
    """A sequence that lies on the drives in turn, and the drive that has its second block."""
    with cpu.open(MEDIUM, paths, disk=6 * MIB) as store:
        tokens, size = sequence("long", 12), MEDIUM.block_tokens
        for end in range(size, len(tokens) + 1, size):
            before = [drive.used_bytes for drive in store.stats().drives]
            put(store, tokens[:end])
            store.flush()
            if end == 2 * size:
                [holder] = [p for p, d, b in zip(paths, store.stats().drives, before, strict=True) if d.used_bytes > b]
    assert 0 < survey(holder, read_records=False).blocks < 9
    return tokens, holder


@contextlib.contextmanager
def away(path):
    aside = path.rename(path.with_name("aside"))
    path.touch()
    yield
    path.unlink()
    aside.rename(path)


def test_a_drive_that_is_away_for_one_opening_costs_nothing_once_it_is_back(cpu, paths, spread):
    tokens, holder = spread
    with away(holder), cpu.open(MEDIUM, paths, disk=6 * MIB) as store:
        assert store.lookup(tokens).tokens <= MEDIUM.block_tokens
        audit_idle(store)
    assert load(cpu.open(MEDIUM, paths, disk=6 * MIB), tokens).tokens == len(tokens)


@pytest.mark.parametrize("is_deleted", [False, True])
def test_blocks_past_a_gap_hit_again_when_it_is_filled_unless_their_prefix_was_deleted(cpu, paths, spread, is_deleted):
    tokens, holder = spread
    lost = survey(holder, read_records=False).blocks
    shutil.rmtree(holder)
    with cpu.open(MEDIUM, paths, disk=6 * MIB) as store:
        assert store.stats().tiers["disk"].blocks == 12 - lost
        if is_deleted:
            assert store.delete(tokens[: MEDIUM.block_tokens]) == 12 - lost
    with cpu.open(MEDIUM, paths, disk=6 * MIB) as store:
        put(store, tokens)
        assert (store.stats().stored_blocks, load(store, tokens).tokens) == (12 if is_deleted else lost, len(tokens))
        audit_idle(store)
        assert store.delete(tokens[: MEDIUM.block_tokens]) == 12
