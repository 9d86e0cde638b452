"""Paged engines on the daemon of their folder."""

import fcntl
import threading

import pytest

from tests.paged.test_paged import TOKENS, Ranks
from tests.support.daemons import daemon_pid, frozen, is_running, kill_daemon
from tests.support.waiting import Gate, wait_for
from tierkv import ConfigError, FolderError, KVStore
from tierkv.cli.reaching import running_cache
from tierkv.daemon import member
from tierkv.daemon.session import Session
from tierkv.disk.survey import survey
from tierkv.sizes import MIB

OTHER = [7, *TOKENS[1:]]


class Replica(Ranks):
    def __init__(self, rig, path, number=0, ranks=1, **settings):
        super().__init__(
            rig, ranks, path, **{"_share": f"replica-{number}", "_daemon": True, "timeout": 200} | settings
        )
        self.store = self.cache.store

    def save(self, tokens=TOKENS):
        super().save(tokens)
        for site in self.cache._sites:
            site.line.wait(site.line.ask("stats"), 60)  # It has heard all that was said.

    def close(self):
        self.cache.close()
        for worker in self.workers:
            worker.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


def test_replicas_share_one_copy_in_the_sum_of_their_shares_and_the_last_ends_the_daemon(rig, daemons, tmp_path):
    with Replica(rig, tmp_path, 0, disk="32MiB") as first:
        first.save()
        with Replica(rig, tmp_path, 1, host="2MiB", disk="16MiB") as second:
            assert second.load(have=8) == 48
            second.save()
            stats = second.store.stats()
            assert (stats.stored_blocks, stats.tiers["host"].capacity_bytes, len(daemons.started)) == (6, 3 * MIB, 1)
            assert sorted(daemons.core_of(first.store).disk.caps.values()) == [16 * MIB, 32 * MIB]
        assert first.load() == 48
        daemons.audit(first.store)
    assert daemon_pid(tmp_path) is None
    assert sum(survey(folder, read_records=True).blocks for folder in tmp_path.glob("replica-*")) == 6
    with Replica(rig, tmp_path, 1, host=0) as again:
        assert again.load() == 48


def test_a_worker_reaches_the_memory_that_a_later_replica_added(rig, daemons, tmp_path):
    with Replica(rig, tmp_path, 0, host=4 * 384, disk=0) as first:
        first.save(OTHER)
        with Replica(rig, tmp_path, 1, disk=0) as second:
            second.save()
            assert first.load() == 48


def test_folders_that_replicas_filled_alone_open_whole_with_their_pins(cpu, daemons, tmp_path):
    for number, tokens in enumerate((OTHER, TOKENS)):
        with Replica(cpu, tmp_path, number, _daemon=False) as alone:
            alone.save(tokens)
            alone.store.pin(tokens, pin_id=f"pin-{number}")
    with Replica(cpu, tmp_path, 0) as engine:
        assert (engine.store.lookup(OTHER).tokens, engine.load()) == (48, 48)
        assert sorted((pin.id, pin.tier) for pin in engine.store.pins()) == [("pin-0", "host"), ("pin-1", "host")]
        assert engine.store.delete(everything=True) == 12
    with Replica(cpu, tmp_path, 1, _daemon=False) as alone:
        assert alone.load() == 0


def test_the_pins_of_another_model_stay_on_disk_until_its_engine_joins(cpu, daemons, tmp_path):
    with Replica(cpu, tmp_path, ranks=2) as wide:
        wide.save()
        wide.store.pin(TOKENS)
    with Replica(cpu, tmp_path) as narrow:
        assert [pin.tier for pin in narrow.store.pins()] == ["disk"]
        with Replica(cpu, tmp_path, ranks=2) as wide:
            assert ([pin.tier for pin in wide.store.pins()], wide.store.lookup(TOKENS).by_tier["host"]) == (
                ["host"],
                48,
            )
            daemons.audit(wide.store)


def test_a_setting_that_is_a_promise_must_agree_and_another_is_warned_of(cpu, daemons, tmp_path, caplog):
    with Replica(cpu, tmp_path) as first:
        for settings in ({"encryption_keys": "11" * 32}, {"max_idle": 5}):
            with pytest.raises(ConfigError, match=f"started with another {next(iter(settings))}"):
                Replica(cpu, tmp_path, 1, **settings)
        Replica(cpu, tmp_path, 1, codec="none", admission="learned").close()
        assert ("keeps the codec='auto'" in caplog.text, "admission" in caplog.text) == (True, False)
        first.save()
        assert first.load() == 48


def test_a_fault_at_the_start_is_the_engines_error_and_leaves_no_daemon(cpu, daemons, tmp_path):
    with pytest.raises(ConfigError, match="too small for one block"):
        Replica(cpu, tmp_path, disk=1000)
    with Replica(cpu, tmp_path, _daemon=False) as alone, pytest.raises(FolderError, match="in use"):
        Replica(cpu, tmp_path)
    assert daemon_pid(tmp_path) is None
    KVStore(alone.store.layout, tmp_path / "replica-0").close()


def test_a_folder_that_another_machine_has_locked_is_refused(cpu, daemons, tmp_path, monkeypatch):
    monkeypatch.setattr(member, "_DOUBT_SECONDS", 0.05)
    with (tmp_path / member.LOCK_NAME).open("w") as lock:
        print("another", file=lock, flush=True)
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(FolderError, match="on another machine"):
            Replica(cpu, tmp_path)
    Replica(cpu, tmp_path).close()


def test_an_engine_may_know_the_folder_by_another_name_but_not_be_alone_in_seeing_it(
    cpu, daemons, tmp_path, monkeypatch
):
    (link := tmp_path / "link").symlink_to(real := tmp_path / "real")
    with Replica(cpu, real) as first:
        first.save()
        Replica(cpu, real, 1).close()
        with Replica(cpu, link, 1) as second:
            assert (second.load(), len(daemons.core_of(second.store).disk.caps)) == (48, 2)
        monkeypatch.setattr(member, "identity", lambda _: [1, 2])
        with pytest.raises(ConfigError, match="does not see the folder"):
            Replica(cpu, real, 2)


def test_a_daemon_whose_folder_is_deleted_can_be_reached_again(cpu, daemons, tmp_path):
    with Replica(cpu, folder := tmp_path / "cache") as engine:
        engine.save()
        folder.rename(tmp_path / "gone")
        wait_for(lambda: daemon_pid(folder))
        assert engine.store.lookup(TOKENS).tokens == 48


def test_a_resize_outlasts_the_daemon_and_several_drives_take_a_share_each(cpu, daemons, tmp_path):
    drives = [tmp_path / "one", tmp_path / "two"]
    with Replica(cpu, drives, disk="32MiB") as engine:
        assert daemons.core_of(engine.store).disk.caps == {drive / "replica-0": 16 * MIB for drive in drives}
        running_cache(str(drives[0])).resize(64 * MIB)
        engine.save()
        daemons.started[0].stop()
        wait_for(lambda: engine.load() == 48)
        assert list(daemons.core_of(engine.store).disk.caps.values()) == [32 * MIB] * 2


@pytest.mark.parametrize("has_bad_drive", [False, True])
def test_a_share_that_joins_late_keeps_a_sequence_that_lies_across_its_drives(cpu, daemons, tmp_path, has_bad_drive):
    drives = [tmp_path / "one", tmp_path / "two"]
    with Replica(cpu, drives, 1, _daemon=False) as alone:
        for end in range(9, 50, 8):
            alone.save(TOKENS[:end])
            alone.store.flush()
        first = Replica(cpu, drives, 0)
    assert all(survey(drive / "replica-1", read_records=False).blocks for drive in drives)
    if has_bad_drive:
        drives.append(tmp_path / "three")
        drives[2].mkdir()
        (drives[2] / "replica-1").symlink_to(drives[2] / "replica-1")
    with first, Replica(cpu, drives, 1) as second:
        assert second.load() == 48


def test_a_bad_drive_shows_as_missing_and_keeps_its_part_of_a_resize(cpu, daemons, tmp_path):
    drives = [tmp_path / "one", tmp_path / "two"]
    drives[1].mkdir()
    (drives[1] / "replica-0").symlink_to(drives[1] / "replica-0")
    with Replica(cpu, drives, disk="32MiB") as engine:
        running_cache(str(drives[0])).resize(64 * MIB)
        found = [(drive.health, drive.cap_bytes) for drive in engine.store.stats().drives]
    assert found == [("ok", 32 * MIB), ("missing", 32 * MIB)]


def test_a_late_engine_is_refused_a_folder_of_other_files_as_the_first_would_be(cpu, daemons, tmp_path):
    drives = [tmp_path / "one", tmp_path / "two"]
    (drives[1] / "replica-1").mkdir(parents=True)
    (drives[1] / "replica-1" / "notes.txt").touch()
    with Replica(cpu, drives) as first:
        with pytest.raises(FolderError, match="replica-1"):
            Replica(cpu, drives, 1)
        first.save()
        assert first.load() == 48


def test_a_folder_that_can_hold_no_socket_serves_from_the_engines_process(cpu, daemons, tmp_path, caplog):
    (tmp_path / "tierkv.sock").mkdir()
    with Replica(cpu, tmp_path) as engine:
        engine.save()
        assert (engine.load(), daemons.started, "is not shared" in caplog.text) == (48, [], True)


def test_room_stays_lent_until_the_scheduler_and_each_of_its_workers_have_gone(cpu, daemons, tmp_path):
    with Replica(cpu, tmp_path, host=6 * 768, disk=0, ranks=2) as other:
        dying = Replica(cpu, tmp_path, host=6 * 768, disk=0, ranks=2)
        dying.step()
        dying.cache.save(dying.cache.open(OTHER), [list(range(13))], 48)
        plan = dying.cache.plan()
        dying.cache.close()
        dying.workers[0].close()
        other.save()
        assert (other.store.stats().leases, other.load()) == (6, 0)
        dying.workers[1].run(plan)
        dying.workers[1].close()
        wait_for(lambda: not other.store.stats().leases)
        other.save()
        assert (other.load(), other.store.lookup(OTHER).tokens) == (48, 0)


def test_a_worker_that_comes_after_its_scheduler_has_gone_copies_nothing(cpu, daemons, tmp_path):
    with Replica(cpu, tmp_path) as other:
        late = Replica(cpu, tmp_path)
        late.cache.save(late.cache.open(OTHER), [list(range(13))], 48)
        plan = late.cache.plan()
        late.cache.close()
        wait_for(lambda: not other.store.stats().leases)
        assert late.workers[0].run(plan).ended == [(plan.tasks[0].number, False)]
        late.close()


def test_room_that_is_granted_after_its_step_is_given_back_unfilled(cpu, daemons, tmp_path, monkeypatch):
    with Replica(cpu, tmp_path) as engine:
        engine.cache._sites[0].patience, gate = 0.01, Gate(monkeypatch, Session, "save")
        request = engine.cache.open(TOKENS)
        engine.cache.save(request, [list(range(13))], 48)
        assert engine.cache.plan().tasks == []
        assert (engine.cache.ready(request), engine.cache.lookup(request).tokens) == (True, 0)
        engine.cache._sites[0].patience = 20
        gate.open()
        while engine.cache.busy:
            assert engine.cache.plan().tasks == []
        daemons.audit(engine.store)
        assert engine.store.lookup(TOKENS).tokens == 0
        engine.save()
        assert engine.load() == 48


def test_no_one_waits_for_blocks_that_an_idle_engine_is_filling(cpu, served, monkeypatch):
    monkeypatch.setattr("tierkv.core.core._LENT_SECONDS", 0)
    with Replica(cpu, served.unix, host=None) as engine:
        engine.cache.save(engine.cache.open(TOKENS), [list(range(13))], 48)
        engine.cache.plan()
        client = served.connect(engine.store.layout)
        client.flush()
        assert (client.lookup(TOKENS).tokens, client.stats().timeouts, client.stats().leases) == (0, 0, 6)


def test_an_engine_on_a_socket_shares_blocks_with_http_and_may_start_before_its_daemon(cpu, served, tmp_path, caplog):
    link = tmp_path / "later.sock"
    with Replica(cpu, f"unix://{link}", host=None) as engine:
        engine.save()
        assert (engine.load(), "cannot be reached" in caplog.text) == (0, True)
        link.symlink_to(served.socket)
        wait_for(lambda: engine.cache._watch.is_up)
        engine.save()
        assert (engine.load(), served.connect(engine.store.layout).lookup(TOKENS).tokens) == (48, 48)
    with pytest.raises(ConfigError, match="host would do nothing"):
        Replica(cpu, served.unix)


def test_requests_that_the_engine_has_dropped_are_forgotten(cpu, daemons, tmp_path):
    with Replica(cpu, tmp_path) as engine:
        for _ in range(20):
            engine.cache.lookup(engine.cache.open(TOKENS))
        engine.save()
        (session,) = daemons.started[0].server.cache.sessions.values()
        assert len(session._requests) == 1


@pytest.mark.slow
def test_engines_outlive_a_frozen_and_a_killed_daemon_and_let_go_of_its_memory(late, tmp_path):
    with Replica(late, tmp_path, 0, timeout=2) as first, Replica(late, tmp_path, 1, timeout=2) as second:
        wait_for(lambda: first.save() or second.load() == 48)  # A busy machine may miss a short deadline.
        first.store.flush()
        with frozen(daemon_pid(tmp_path)):
            Ranks.save(first, OTHER)
            assert first.load() == 0
        killed, attachments = kill_daemon(tmp_path), [one.workers[0]._attachment for one in (first, second)]
        wait_for(lambda: all(attachment.host is None for attachment in attachments))
        wait_for(lambda: first.cache._watch.is_up and second.cache._watch.is_up)
        wait_for(lambda: second.load() == 48)
        wait_for(lambda: second.store.stats().tiers["host"].capacity_bytes == 2 * MIB)
        heir = daemon_pid(tmp_path)
    assert heir != killed
    wait_for(lambda: not is_running(heir))
    assert [thread.name for thread in threading.enumerate() if thread.name in ("tierkv-member", "tierkv-line")] == []
