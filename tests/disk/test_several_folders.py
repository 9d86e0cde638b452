"""One tier over several folders, as a daemon opens those of its replicas, and caps that change while it runs."""

import shutil

import pytest

from tests.disk.test_capacity import MEDIUM, file_bytes, fill, kept
from tests.support.audit import audit_idle
from tests.support.kv import LAYOUT, load, put, sequence
from tests.support.waiting import wait_for
from tierkv import ConfigError, FolderError, KVStore
from tierkv.disk import budget
from tierkv.disk.survey import survey
from tierkv.sizes import MIB
from tierkv.store.store import open_core

SHARED, ONE = sequence("shared", 4), sequence("one", 4)
LONGER = sequence("longer", 3, after=SHARED)


@pytest.fixture
def open_over():
    def opener(caps, layout=LAYOUT, **settings):
        core = open_core(layout, {"host": "8MiB", **settings}, folders=caps)
        stores.append(store := KVStore(layout, _core=core))
        store._is_owner = True
        return store

    stores = []
    yield opener
    for store in stores:
        store.close()


@pytest.fixture
def replicas(cpu, tmp_path):
    folders = [tmp_path / f"replica-{number}" for number in range(2)]
    for folder, own, name in zip(folders, (ONE, LONGER), "ab", strict=True):
        with cpu.open(LAYOUT, folder, disk="32MiB") as store:
            for tokens in (SHARED, own):
                put(store, tokens)
            store.pin(own, pin_id=name)
            store.pin(SHARED, pin_id="both")
            store.pin(own[:8], pin_id="clash")
    return folders


def hits(store):
    return [load(store, tokens).tokens for tokens in (SHARED, ONE, LONGER)]


@pytest.mark.parametrize("later", [False, True])
def test_the_folders_of_replicas_open_whole_and_what_is_undone_stays_so(open_over, cpu, replicas, later):
    with open_over(dict.fromkeys(replicas[: 2 - later])) as store:
        store._core.disk.set_caps(dict.fromkeys(replicas))
        assert store._core.disk.caps == dict.fromkeys(replicas, 32 * MIB)
        assert (hits(store), store.stats().tiers["disk"].blocks) == ([16, 16, 28], 11)
        assert sorted(pin.id[:6] for pin in store.pins()) == ["a", "b", "both", "clash", "clash-"]
        audit_idle(store)
    with open_over(dict.fromkeys(replicas)) as store:
        assert (hits(store), len(store.pins()), store.stats().damaged_files) == ([16, 16, 28], 5, 0)
        for pin in store.pins():
            if pin.id not in ("both", "b", "clash"):
                store.unpin(pin.id)
        store.delete(SHARED)
        assert sum(survey(folder, read_records=False).blocks for folder in replicas) == 4
    with open_over(dict.fromkeys(replicas)) as store:
        assert (hits(store), [pin.id for pin in store.pins()]) == ([0, 16, 0], ["clash"])


def test_a_folder_that_is_in_use_is_refused_and_nothing_changes(open_over, cpu, replicas, tmp_path):
    store, _ = open_over({replicas[0]: None}), cpu.open(LAYOUT, replicas[1])
    with pytest.raises(FolderError, match="in use"):
        store._core.disk.set_caps({replicas[0]: 16 * MIB, tmp_path / "new": None, replicas[1]: None})
    assert store._core.disk.caps == {replicas[0]: 32 * MIB}
    cpu.open(LAYOUT, tmp_path / "new")


def test_a_block_that_was_deleted_does_not_come_in_with_a_new_folder(open_over, replicas):
    store = open_over({replicas[0]: None})
    store.delete(SHARED)
    store._core.disk.set_caps({replicas[1]: None})
    assert hits(store) == [0, 16, 0]


def test_a_copy_of_a_folder_can_join_it(open_over, replicas, tmp_path):
    open_over(dict.fromkeys(replicas)).close()
    copy = shutil.copytree(replicas[0], tmp_path / "copy")
    assert hits(open_over(dict.fromkeys([*replicas, copy]))) == [16, 16, 28]


@pytest.mark.parametrize("small_files", [False, True])
@pytest.mark.slow
def test_a_running_tier_shrinks_and_grows(open_over, tmp_path, monkeypatch, small_files):
    monkeypatch.setattr(budget, "MIB", MIB // 256 if small_files else MIB)
    folders, names = [tmp_path / "a", tmp_path / "b"], list(range(120))
    with open_over(dict.fromkeys(folders, 8 * MIB), MEDIUM, host=4 * MEDIUM.block_bytes) as store:
        fill(store, names)
        store.pin(sequence(0, 4), tier="disk")
        store.pin(sequence(1, 4), tier="disk")
        with pytest.raises(ConfigError, match="too small"):
            store._core.disk.resize(200_000)
        store._core.disk.resize(4 * MIB)
        wait_for(lambda: store.stats().file_bytes <= 4 * MIB)
        left = kept(store, names)
        assert (left[:2], left[2:], len(left) > 20) == ([0, 1], names[2 - len(left) :], True)
        store._core.disk.resize(32 * MIB)
        fill(store, names)
        assert (kept(store, names), store.stats().damaged_blocks) == (names, 0)
        audit_idle(store)
    assert all(MIB < file_bytes(folder) <= 16 * MIB for folder in folders)
    assert open_over(dict.fromkeys(folders), MEDIUM)._core.disk.caps == dict.fromkeys(folders, 16 * MIB)
