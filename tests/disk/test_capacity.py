"""The cap on the real files, and what a restart keeps."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.audit import audit_idle
from tests.support.kv import LAYOUT, load, put, sequence
from tests.support.waiting import wait_for
from tierkv import ConfigError, DiskError, Error, Layout
from tierkv.disk import budget
from tierkv.disk.shard import Shard
from tierkv.disk.shelf import NoSpaceError, Shelf
from tierkv.disk.survey import survey
from tierkv.sizes import MIB

LARGE = Layout("large", layers=8, kv_heads=8, head_dim=512, block_tokens=4)  # 512 KiB: two pieces a record.
MEDIUM = Layout("medium", layers=4, kv_heads=2, head_dim=256, block_tokens=4)


def file_bytes(folder):
    return sum(max(path.stat().st_size, path.stat().st_blocks * 512 - 8192) for path in folder.iterdir())


@pytest.fixture
def several_files(monkeypatch):
    monkeypatch.setattr(budget, "MIB", MIB // 256)


@pytest.mark.parametrize(
    ("layout", "cap", "rounds"), [(LAYOUT, MIB // 2, 60), (MEDIUM, 8 * MIB, 90), (LARGE, 12 * MIB, 14)]
)
def test_the_files_stay_under_the_cap_through_filling_and_reopening(cpu, tmp_path, several_files, layout, cap, rounds):
    for opening in range(2):
        with cpu.open(layout, tmp_path, host=0, disk=cap) as store:
            for i in range(rounds):
                assert put(store, tokens := sequence((opening, i), 5)) == 20
                assert file_bytes(tmp_path) <= cap
            stats = store.stats()
            assert stats.tiers["disk"].evicted_blocks > 0
            assert (stats.damaged_blocks, stats.disk_errors, load(store, tokens).tokens) == (0, 0, 20)
            audit_idle(store)
    found = survey(tmp_path, read_records=True)
    assert (found.problems, found.blocks) == ([], stats.tiers["disk"].blocks)


def fill(store, names):
    for name in names:
        put(store, sequence(name, 4))
        store.flush()


def kept(store, names):
    return [name for name in names if load(store, sequence(name, 4)).tokens == 16]


def test_recency_survives_a_restart_and_models_age_out_together(cpu, tmp_path):
    with cpu.open(MEDIUM, tmp_path, disk=2 * MIB) as store:
        fill(store, "abcdefgh")
        load(store, sequence("a", 4))
    with cpu.open(Layout("other", layers=4, kv_heads=2, head_dim=256, block_tokens=4), tmp_path) as store:
        while store.stats().tiers["disk"].evicted_blocks < 9:
            fill(store, [f"new {store.stats().stored_blocks}"])
    assert kept(cpu.open(MEDIUM, tmp_path), "abcdefgh") == list("aefgh")


def test_blocks_reach_the_disk_with_no_flush(cpu, tmp_path):
    store = cpu.open(LAYOUT, tmp_path)
    put(store, sequence("a", 5))
    shards = store._core.disk.drives.shelves[0].shards
    wait_for(lambda: sum(len(list(shard.scan())) for shard in list(shards.values())) == 5)


def test_a_smaller_cap_keeps_the_most_recent_and_the_pinned(cpu, tmp_path, several_files):
    names = list(range(60))
    with cpu.open(MEDIUM, tmp_path, disk=12 * MIB) as store:
        fill(store, names)
        store.pin(sequence(0, 4), tier="disk")
    with cpu.open(MEDIUM, tmp_path) as store:
        assert (store.stats().tiers["disk"].blocks, len(list(tmp_path.glob("blocks*.mdb"))) > 1) == (240, True)
    with pytest.raises(ConfigError, match=r"pins .* does not fit"):
        cpu.open(MEDIUM, tmp_path, disk="380KiB")
    assert survey(tmp_path, read_records=False).blocks == 240

    with cpu.open(MEDIUM, tmp_path, disk=2 * MIB) as store:
        assert file_bytes(tmp_path) <= 2 * MIB
        left = kept(store, names)
        assert (left[0], left[1:], len(left) > 10) == (0, names[1 - len(left) :], True)
    assert kept(cpu.open(MEDIUM, tmp_path, disk=64 * MIB), names) == left


def test_a_sequence_longer_than_the_disk_keeps_its_head_and_says_so(cpu, tmp_path):
    store = cpu.open(MEDIUM, tmp_path, host=0, disk=MIB)
    stored = put(store, tokens := sequence("long", 100))
    assert 80 < stored == load(store, tokens).tokens < 200
    assert store.stats().stored_blocks + store.stats().dropped_blocks == 100


@pytest.mark.parametrize("write", ["behind", "on_eviction"])
@pytest.mark.parametrize("host", [4 * MIB, 64 * MIB])
def test_a_disk_smaller_than_memory_keeps_the_most_recent(cpu, tmp_path, host, write):
    names = list(range(50))
    with cpu.open(MEDIUM, tmp_path, host=host, disk=2 * MIB, write=write) as store:
        fill(store, names)
        assert load(store, sequence(25, 4)).tokens == 16
        store.pin(sequence(26, 4))
        audit_idle(store)
    assert kept(cpu.open(MEDIUM, tmp_path), [25, 26, *names[-8:]]) == [25, 26, *names[-8:]]


def test_a_sequence_that_fits_memory_and_not_the_disk_keeps_its_head_there(cpu, tmp_path):
    with cpu.open(MEDIUM, tmp_path, disk=MIB) as store:
        assert put(store, tokens := sequence("long", 100)) == 400
        audit_idle(store)
    assert load(cpu.open(MEDIUM, tmp_path), tokens).tokens > 80


def test_a_prefix_that_has_aged_out_of_the_disk_can_be_demoted_to_it(cpu, tmp_path):
    store = cpu.open(MEDIUM, tmp_path, disk=2 * MIB)
    fill(store, range(30))
    store.demote(sequence(0, 4))
    audit_idle(store)
    assert store.lookup(sequence(0, 4)).by_tier["disk"] == 16


def test_a_visitor_reads_a_sound_list_while_the_owner_writes(cpu, tmp_path):
    store = cpu.open(MEDIUM, tmp_path, host=0, disk=2 * MIB)
    fill(store, range(20))
    with ThreadPoolExecutor(1) as pool:
        writing, seen = pool.submit(fill, store, range(20, 60)), []
        while not (seen and writing.done()):
            seen.append(survey(tmp_path, read_records=False))
    writing.result()
    assert all(found.in_use and not found.problems and found.blocks > 40 for found in seen)


def test_low_blocks_that_vie_for_the_last_room_are_each_written_once(cpu, tmp_path, monkeypatch):
    store = cpu.open(LAYOUT, tmp_path, disk=700_000)
    for i in range(500):
        put(store, sequence(i, 1))
    store.flush()
    store.delete(sequence(499, 1))
    written, add = [], Shard.add
    monkeypatch.setattr(Shard, "add", lambda *given: (add(*given), written.extend(e.key for e, _ in given[1]))[0])
    with store._core.lock:  # So that they are written in one batch.
        for name in "xyz":
            put(store, sequence(name, 1), priority="low")
    store.flush(timeout=60)
    audit_idle(store)
    assert len(written) == len(set(written)) == 3


def test_a_later_layout_is_refused_if_its_block_cannot_fit(cpu, tmp_path):
    disk = cpu.open(LAYOUT, tmp_path, disk=MIB // 2)._core.disk
    disk.add_groups(MEDIUM.groups)
    with pytest.raises(ConfigError, match="too small for one block"):
        disk.add_groups(LARGE.groups)


def test_blocks_of_a_geometry_that_the_writer_was_never_told_are_written(cpu, tmp_path):
    with cpu.open(MEDIUM, tmp_path) as store:
        store._core.disk._shapes.clear()
        fill(store, "a")
    assert kept(cpu.open(MEDIUM, tmp_path), "a") == ["a"]


def _one_head(width):
    return Layout(f"width {width}", layers=1, kv_heads=1, head_dim=width, block_tokens=4)


@pytest.mark.parametrize(("blocks", "moves"), [(50, True), (260, False)])
def test_a_smaller_cap_keeps_pinned_records_that_outgrow_their_footprint(cpu, tmp_path, caplog, blocks, moves):
    layout, settings = _one_head(85), {"codec": "none", "pin_fraction": 1.0}
    with cpu.open(layout, tmp_path, disk=8 * MIB, **settings) as store:
        fill(store, range(100))
        put(store, tokens := sequence("pinned", blocks))
        store.pin(tokens, tier="disk")
    for _ in range(2):
        with cpu.open(layout, tmp_path, disk=5 * MIB // 4, **settings) as store:
            assert (load(store, tokens).tokens, len(store.pins())) == (4 * blocks, 1)
    assert ("could not be moved" if moves else "stays above its cap") in caplog.text
    assert (file_bytes(tmp_path) <= 5 * MIB // 4) == moves


def test_pins_can_be_released_under_a_cap_whose_share_is_less_than_their_file(cpu, tmp_path):
    with cpu.open(LAYOUT, tmp_path, disk="1GiB") as store:
        put(store, tokens := sequence("a", 1))
        pins = [store.pin(tokens).id for _ in range(1200)]
    with cpu.open(LAYOUT, tmp_path, disk=8 * MIB) as store:
        for pin in pins[:600]:
            store.unpin(pin)
        assert (store.stats().damaged_files, len(store.pins())) == (0, 600)


def test_a_block_that_finds_no_run_of_pages_between_pinned_ones_is_reported(cpu, tmp_path, caplog):
    with cpu.open(_one_head(1000), tmp_path, disk=2 * MIB, codec="none") as store:
        for name in range(100):
            put(store, tokens := sequence(name, 1))
            store.flush()
            if name % 8 == 0:
                store.pin(tokens, tier="disk")
    store = cpu.open(_one_head(32000), tmp_path, codec="none")
    put(store, tokens := sequence("large", 1))
    with pytest.raises(DiskError, match="1 blocks could not be written"):
        store.flush()
    assert "too scattered" in caplog.text
    with pytest.raises(Error, match="room"):
        store.pin(tokens, tier="disk")


def test_a_low_block_that_finds_no_pages_is_tried_again_if_it_became_normal_meanwhile(cpu, tmp_path, monkeypatch):
    store, tokens, real, refused = cpu.open(LAYOUT, tmp_path), sequence("a", 1), Shelf.add, []

    def add(self, records, helpers):
        if all(entry.low for entry, _ in records):
            refused.append(put(store, tokens))
            raise NoSpaceError
        return real(self, records, helpers)

    monkeypatch.setattr(Shelf, "add", add)
    put(store, tokens, priority="low")
    store.flush()
    assert refused
    assert store.stats().tiers["disk"].blocks == 1
