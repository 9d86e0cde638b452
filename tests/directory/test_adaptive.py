"""The adaptive order of leaving, against LRU in the same directory."""

from itertools import islice

import pytest

from tests.support import kv, traffic
from tests.support.audit import audit_directory, audit_idle
from tests.support.clocks import HandClock
from tests.support.kv import BLOCK, LAYOUT
from tests.support.traffic import Traffic, hits, open_directory, put
from tierkv.directory import history, matching
from tierkv.directory.directory import Policy
from tierkv.directory.pins import PinEntry
from tierkv.directory.quotas import Quota, SharedDirectory
from tierkv.directory.storing import Offer
from tierkv.directory.tier import Capacities

DRIVERS = [traffic.put, traffic.load_then_put, traffic.in_pieces, traffic.in_steps]


def take(kind, count, *args):
    return list(islice(getattr(Traffic(), kind)(*args), count))


def lead(requests, capacity, serve=put):
    """Points of hit ratio above LRU."""
    directory = open_directory("adaptive", host=capacity)
    gained = hits(directory, requests, serve) - hits(open_directory("lru", host=capacity), requests, serve)
    audit_directory(directory)
    return 100 * gained / sum(len(request.keys) for request in requests)


def taught(**blocks):
    """A directory that has learned that a long answer ends a conversation."""
    directory = open_directory("adaptive", **blocks)
    hits(directory, take("chat", 400))
    return directory


def stored(directory, request):
    return matching.leading(request.prefix().anchor, directory.index.stored)


def places(directory):
    return {key: directory.index.where[block] for key, block in directory.index.blocks.items()}


@pytest.mark.parametrize(("kind", "capacity", "points"), [("chat", 200, 10), ("documents", 150, 3), ("loop", 200, 20)])
def test_it_beats_lru_where_there_is_something_to_learn(kind, capacity, points):
    assert lead(take(kind, 800), capacity) > points


@pytest.mark.parametrize("kind", ["agents", "coding", "recency"])
def test_it_stays_close_to_lru_where_lru_is_good(kind):
    assert lead(take(kind, 800), 300) > -0.5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["drift", "phases"])
def test_it_keeps_up_when_the_traffic_changes(kind):
    assert lead(take(kind, 2400), 300) > 0


@pytest.mark.slow
@pytest.mark.parametrize("serve", DRIVERS[1:])
def test_it_learns_from_each_live_driver(serve):
    assert lead(take("chat", 700), 200, serve) > 3


@pytest.mark.parametrize("serve", DRIVERS)
def test_a_request_counts_once_however_many_calls_it_makes(serve):
    directory, source, keys = open_directory("adaptive", host=100), Traffic(), []
    for _ in range(5):
        serve(directory, source.request(keys := keys + source.new(10)))
    past = directory.placement.history
    assert past.reuse.now == 5
    assert [(stretch.uses, stretch.blocks, stretch.shared) for stretch in past._stretches] == [(4, 50, False)]


def test_a_head_that_sequences_share_is_told_from_their_own_blocks():
    directory, source = open_directory("adaptive", host=1000), Traffic()
    system = source.new(27)
    for _ in range(12):
        put(directory, last := source.request(system + source.new(20, 40)))
    marks = directory.placement.history._marks
    assert marks[system[-1]].shared
    assert (marks[last.keys[-1]].shared, marks[last.keys[-1]].blocks) == (False, len(last.keys) - 27)


@pytest.mark.parametrize(("kind", "count"), [("documents", 32), ("scan", 200)])
def test_with_no_evidence_it_is_lru(kind, count):
    lru, adaptive = (open_directory(eviction, gpu=20, host=50) for eviction in ("lru", "adaptive"))
    for request in take(kind, count):
        put(lru, request)
        put(adaptive, request)
        assert places(adaptive) == places(lru)


@pytest.mark.parametrize("serve", [traffic.put, traffic.in_steps])
def test_in_every_tier_a_tail_leaves_before_its_head(serve):
    directory = open_directory("adaptive", gpu=60, host=200)
    index, gpu = directory.index, directory.tiers.gpu
    for request in take("documents", 250):
        before = {key for key, block in index.blocks.items() if gpu.size[block]}
        serve(directory, request)
        after = {key for key, block in index.blocks.items() if gpu.size[block]}
        assert not {index.key[index.parent[index.blocks[key]]] for key in after} & (before - after)
        assert all(index.where[block] for block in index.blocks.values())
    assert directory.placement.history.reuse.informed
    audit_directory(directory)


def test_low_blocks_still_leave_first_and_pinned_ones_never():
    directory, source = taught(host=100), Traffic(1)
    pinned, low = source.request(source.new(8), 600), source.request(source.new(8), 60)
    put(directory, pinned)
    host = directory.tiers.host
    directory.pins.add(PinEntry("pin", b"", (directory.index.blocks[pinned.keys[-1]],), None, host, None, 0))
    directory.placement.make_room(host, 8, low=False)
    traffic.store(directory, Offer(low.prefix(), [range(8)], low=True))
    assert stored(directory, low) == 8
    put(directory, source.request(source.new(8), 600))
    assert stored(directory, low) == 0
    hits(directory, islice(source.chat(), 50))
    assert stored(directory, pinned) == 8
    audit_directory(directory)


def test_blocks_from_before_a_restart_leave_by_recency(cpu, tmp_path):
    old = [kv.sequence(name, 1) for name in "abc"]
    with cpu.open(LAYOUT, tmp_path) as store:
        for tokens in old:
            kv.put(store, tokens)
    store = cpu.open(LAYOUT, tmp_path)
    for _ in range(70):
        kv.put(store, kv.sequence("new", 1))
    audit_idle(store)
    directory = store._core.directory
    disk = directory.tiers.disk
    assert directory.placement.history.reuse.informed
    with store._core.lock:
        directory.placement.make_room(disk, disk.free + 1, low=False)
    assert [store.lookup(tokens).tokens for tokens in old] == [0, 4, 4]


def test_a_store_learns_by_default_however_close_together_its_requests_come(cpu):
    def hit_blocks(**settings):
        store, loop = cpu.open(LAYOUT, host=30 * BLOCK, **settings), [kv.sequence(f"{n}", 2) for n in range(20)]
        for tokens in loop * 8:
            kv.load(store, tokens)
            kv.put(store, tokens)
        audit_idle(store)
        found = 0
        for tokens in loop:
            found += kv.load(store, tokens).tokens // 4
            kv.put(store, tokens)
        return found

    assert hit_blocks(eviction="lru") == 0
    assert hit_blocks() == hit_blocks(_clock=HandClock()) >= 20


def test_it_learns_among_tenants_and_keeps_each_within_its_quota():
    quotas = {"a": Quota(40, pins=0), "b": Quota(1000, pins=0)}
    found = {}
    for eviction in ("lru", "adaptive"):
        directory = SharedDirectory(Capacities(1, host=200), Policy(eviction=eviction), HandClock(), quotas)
        found[eviction] = 0
        for small, large in zip(take("documents", 400), Traffic(1).loop(), strict=False):
            put(directory, small._replace(tenant="a"))
            found[eviction] += hits(directory, [large._replace(tenant="b")])
            assert directory.accounts["a"].nbytes <= 40
        assert sum(account.blocks for account in directory.accounts.values()) == directory.tiers.host.blocks
        audit_directory(directory)
    assert found["lru"] == 0
    assert found["adaptive"] > 1000


def test_what_it_remembers_is_bounded(monkeypatch):
    monkeypatch.setattr(history, "STRETCHES", 50)
    directory = open_directory("adaptive", host=200)
    hits(directory, take("chat", 700))
    past = directory.placement.history
    assert len(past._stretches) == 50
    assert set(past._marks) == {key for stretch in past._stretches for key in stretch.marks}
    assert set(past.reuse._waiting) == {stretch.label for stretch in past._stretches}
    assert len(directory.tiers.host.order.ranking._tails) < 5000
    audit_directory(directory)
