"""Loads of four blocks that are only on disk, worked out by hand."""

import pytest

from tests.support.audit import audit_directory
from tests.support.clocks import HandClock
from tests.support.kv import BLOCK, LAYOUT, sequence
from tierkv.directory.directory import Directory, Policy
from tierkv.directory.storing import Offer
from tierkv.directory.tier import HOST, TRANSIT, Capacities
from tierkv.keys import KeyMaker

PREFIX, ALL = KeyMaker(LAYOUT).prefix(sequence("a", 4)), 2**40


@pytest.fixture
def directory():
    """The host tier and the transit area have room for two blocks each."""
    sizes = Capacities(BLOCK, host=2 * BLOCK, transit=2 * BLOCK, disk=100 * BLOCK)
    directory = Directory(sizes, Policy(), HandClock())
    storing = directory.begin_store(Offer(PREFIX, [range(4)]))
    directory.placement.end_all([move for _, move in storing.begin(ALL)], ok=True)
    for address, move in enumerate(directory.spilling.begin_writes(ALL), 1):
        assert directory.spilling.admit_write(move, BLOCK)
        directory.spilling.finish_write(move, address)
    storing.close()
    directory.demote(PREFIX, directory.tiers.disk)
    assert directory.lookup(PREFIX).by_tier["disk"] == 16
    yield directory
    assert (directory.placement.leases, any(directory.index.holds)) == (0, False)
    audit_directory(directory)


def taken(loading):
    loading.begin_lifts(ALL)
    loading.give_back(batch := loading.take(ALL))
    return [leased.piece.end for leased in batch]


def test_the_head_stays_in_memory_and_the_rest_passes_through_in_order(directory):
    loading = directory.begin_load(PREFIX, 16)
    reads = loading.begin_reads(ALL)
    assert [move.target.bit for move in reads] == [HOST, HOST, TRANSIT, TRANSIT]
    directory.placement.end_all(reads[1:], ok=True)
    assert taken(loading) == []
    directory.placement.finish(reads[0])
    assert (taken(loading), loading.done) == ([4, 8, 12, 16], True)
    loading.close()
    assert directory.lookup(PREFIX).by_tier == {"gpu": 0, "host": 8, "disk": 8}


def test_the_window_bounds_the_reads_and_a_failed_one_ends_the_hit(directory):
    loading = directory.begin_load(PREFIX, 16)
    first, second = loading.begin_reads(2 * BLOCK)
    assert loading.begin_reads(2 * BLOCK) == []
    directory.placement.finish(first)
    directory.placement.fail(second)
    assert (taken(loading), loading.done, loading.first_missing) == ([4], True, 8)
    loading.close()
    assert directory.lookup(PREFIX).tokens == 4


def test_a_prefetch_ends_where_memory_does_and_its_reads_outlive_it(directory):
    loading = directory.begin_load(PREFIX, 16, deliver=False)
    reads = loading.begin_reads(ALL)
    loading.close()
    assert (len(reads), directory.placement.leases) == (2, 4)
    directory.placement.end_all(reads, ok=True)
    assert directory.lookup(PREFIX).by_tier["host"] == 8
