"""A replica with ranks on several machines, each of which is a folder and a door here."""

import contextlib
import dataclasses
import socket

import pytest
import torch

from tests.daemon.test_engines import OTHER, Replica
from tests.paged.test_paged import TOKENS
from tests.support.waiting import wait_for
from tierkv import ConfigError, PinError
from tierkv.paged import PagedCache, PagedWorker, PageGroup, Report
from tierkv.paged.machines import Outpost


def elsewhere(stack, shard, folder, **settings):
    given = {"path": folder, "host": "1MiB", "_share": "replica-0", "_daemon": True} | settings
    outpost = stack.enter_context(contextlib.closing(Outpost("127.0.0.1", given)))
    return dataclasses.replace(shard, machine=str(folder), _door=outpost.door.ticket)


class TwoMachines(Replica):
    """Four ranks, of which the last two are on the far machine."""

    def __init__(self, rig, root, far=(), **settings):
        self._stack, self._far = contextlib.ExitStack(), (root / "far", dict(far))
        super().__init__(rig, root / "near", ranks=4, **settings)
        self.near, self.far = self.cache._everywhere.stores

    def shards(self):
        near, far = super().shards()[:2], super().shards()[2:]
        return [*near, *(elsewhere(self._stack, shard, self._far[0], **self._far[1]) for shard in far)]

    def close(self):
        super().close()
        self._stack.close()


@pytest.mark.parametrize(("copies", "block_bytes"), [((1, 1), 2 * 352), ((4, 1), 256 + 2 * 96)])
def test_each_machine_keeps_its_own_ranks_part_under_keys_of_its_own(rig, daemons, tmp_path, copies, block_bytes):
    with TwoMachines(rig, tmp_path, copies=copies) as engine:
        engine.save()
        assert engine.load(have=8) == 48
        assert [site.blocks.filled_bytes for site in engine.cache._sites] == [[block_bytes]] * 2
        assert engine.near._keys.identity != engine.far._keys.identity
    with TwoMachines(rig, tmp_path, copies=copies) as engine:
        assert engine.load() == 48
        assert [store.stats().tiers["disk"].hit_tokens for store in (engine.near, engine.far)] == [48, 48]


@pytest.mark.parametrize("loser", ["near", "far"])
def test_a_machine_that_lost_a_part_shortens_the_hit_until_it_is_stored_again(cpu, daemons, tmp_path, loser):
    with TwoMachines(cpu, tmp_path) as engine:
        engine.save()
        getattr(engine, loser).delete(everything=True)
        assert engine.load() == 0
        engine.save(TOKENS[:17])
        assert engine.load() == 16
        engine.save()
        assert (engine.load(), engine.near.stats().stored_blocks + engine.far.stats().stored_blocks) == (48, 18)


def test_a_load_that_one_machine_cannot_finish_ends_where_that_one_did(cpu, daemons, tmp_path):
    with TwoMachines(cpu, tmp_path) as engine:
        engine.save()
        request = engine.cache.open(TOKENS)
        assert engine.cache.lookup(request).tokens == 48
        engine.far.delete(everything=True)
        engine.save(TOKENS[:25])
        engine.cache.load(request, [list(range(13))], 48)
        wait_for(lambda: engine.step() or (not engine.cache._pending and engine.cache._loads.planned(request)))
        assert engine.cache.loaded() == [(request, 24)]


def test_machines_are_asked_again_until_they_agree_on_a_point_that_has_its_state(daemons, tmp_path):
    workers, groups = (
        [PagedWorker([[torch.zeros(8, 4)]] * 2) for _ in range(2)],
        [PageGroup(4), PageGroup(4, recurrent=True)],
    )
    with contextlib.ExitStack() as stack:
        shards = [workers[0].shard, elsewhere(stack, workers[1].shard, tmp_path / "far")]
        cache = PagedCache(
            "m", groups, shards, tmp_path / "near", host="1MiB", _share="replica-0", _daemon=True, timeout=200
        )
        for closing in (*workers, cache):
            stack.callback(closing.close)
        for site, states in zip(cache._sites, ([0, 1, 4], [0, 2, 3]), strict=True):
            tables = [list(range(5)), {number: number for number in states}]
            site.save(cache.open(TOKENS[:21]), tables, 20, [4 * number + 4 for number in states])
        plan = cache.plan()
        cache.report(sum((worker.run(plan) for worker in workers), Report()))
        assert cache.lookup(cache.open(TOKENS[:21])).tokens == 4


def test_a_pin_stands_on_every_machine_or_on_none(cpu, daemons, tmp_path):
    with TwoMachines(cpu, tmp_path) as engine:
        everywhere = engine.cache._everywhere
        for tokens in (TOKENS, OTHER):
            engine.save(tokens)
        everywhere.pin(TOKENS, pin_id="kept")
        engine.far.delete(OTHER)
        with pytest.raises(PinError):
            everywhere.pin(OTHER, pin_id="refused")
        assert [[pin.id for pin in store.pins()] for store in everywhere.stores] == [["kept"]] * 2
        engine.near.unpin("kept")
        everywhere.unpin("kept")
        assert everywhere.pins() == []


def test_a_door_opens_only_to_its_secret_and_passes_on_its_machines_faults(cpu, daemons, tmp_path):
    with contextlib.ExitStack() as stack:
        shard = elsewhere(stack, PagedWorker([[torch.zeros(2, 4)]]).shard, tmp_path / "far", disk=1000)
        with socket.create_connection(shard._door[:2]) as stranger:
            stranger.sendall(bytes(32))
            assert (stranger.recv(1), daemons.started, shard._door.secret.hex() in repr(shard)) == (b"", [], False)
        for settings, cause in (({"_daemon": True}, "On 127.0.0.1: disk=1,000"), ({}, "need a daemon on each")):
            with pytest.raises(ConfigError, match=cause):
                PagedCache("m", [PageGroup(4)], [shard], tmp_path / "near", _share="replica-0", **settings)
