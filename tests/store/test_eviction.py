"""The order of leaving, on traces small enough to work out on paper."""

import pytest

from tests.support.audit import audit_idle
from tests.support.kv import BLOCK, LAYOUT, load, put, sequence, tiers

A, B, C, D = (sequence(name, 3) for name in "abcd")


@pytest.fixture
def top(rig):
    """Opens a store with only its fastest tier."""

    def open_store(blocks, **settings):
        sizes = {"gpu": blocks * BLOCK, "host": 0} if rig.has_device else {"host": blocks * BLOCK}
        return rig.open(LAYOUT, **sizes, **settings)

    return open_store


def blocks(store, *sequences):
    audit_idle(store)
    return [store.lookup(tokens).tokens // 4 for tokens in sequences]


def put_in_turn(store, *sequences, **options):
    for tokens in sequences:
        put(store, tokens, **options)
        audit_idle(store)


def test_the_least_recently_used_sequence_leaves_tail_first(top):
    store = top(7)
    put_in_turn(store, A, B)
    load(store, A)
    put_in_turn(store, C)
    assert blocks(store, A, B, C) == [3, 1, 3]
    put_in_turn(store, D)
    assert blocks(store, A, B, C, D) == [1, 0, 3, 3]


def test_a_shared_head_is_as_recent_as_its_latest_sequence(top):
    store = top(6)
    branch = sequence("branch", 1, after=A[:8])
    put_in_turn(store, A, B[:8], branch, C)
    assert blocks(store, A, B, branch, C) == [2, 0, 3, 3]


def test_a_sequence_longer_than_the_tier_keeps_its_head(top):
    store = top(2)
    assert put(store, A) == 8
    assert blocks(store, A) == [2]


def test_low_blocks_leave_first_and_in_the_order_they_came(top):
    store = top(5)
    put_in_turn(store, A[:8])
    put_in_turn(store, B[:4], C[:4], D[:4], B[:4], priority="low")
    put_in_turn(store, sequence("e", 2))
    assert blocks(store, A, B, C, D) == [2, 0, 0, 1]


def test_a_hit_makes_a_low_block_normal(top):
    store = top(4)
    put_in_turn(store, A[:8])
    put_in_turn(store, B[:4], C[:4], priority="low")
    assert load(store, B).tokens == 4
    put_in_turn(store, D[:8])
    assert blocks(store, A, B, C, D) == [1, 1, 0, 2]


def test_a_flood_of_low_blocks_displaces_no_normal_one(top):
    store = top(8)
    put_in_turn(store, A, B)
    put_in_turn(store, *(sequence(i, 3) for i in range(20)), priority="low")
    assert blocks(store, A, B, sequence(19, 3)) == [3, 3, 2]


def test_the_last_tier_keeps_a_block_while_it_keeps_a_descendant(top):
    store = top(4)
    put_in_turn(store, A[:4], B[:4], A, priority="low")
    put_in_turn(store, C[:8])
    assert blocks(store, A, B) == [2, 0]


def test_low_blocks_pass_a_full_memory_on_their_way_to_disk(cpu, tmp_path):
    store = cpu.open(LAYOUT, tmp_path, host=3 * BLOCK)
    put_in_turn(store, A)
    put_in_turn(store, B, priority="low")
    assert [tiers(store.lookup(tokens)) for tokens in (A, B)] == [{"host": 12}, {"disk": 12}]


def test_a_flood_of_low_blocks_displaces_no_normal_one_from_the_disk(cpu, tmp_path):
    store = cpu.open(LAYOUT, tmp_path, host=0, disk="400KiB")
    put_in_turn(store, A)
    for i in range(30):
        put(store, sequence(i, 10), priority="low")
    assert store.stats().tiers["disk"].evicted_blocks > 100
    assert blocks(store, A, sequence(0, 10), sequence(29, 10)) == [3, 0, 10]


def test_writing_on_eviction_spares_the_disk_until_a_block_leaves(cpu, tmp_path):
    store = cpu.open(LAYOUT, tmp_path, host=6 * BLOCK, write="on_eviction")
    put_in_turn(store, A, B)
    assert store.stats().tiers["disk"].blocks == 0
    put_in_turn(store, C)
    assert (store.stats().tiers["disk"].blocks, tiers(store.lookup(A))) == (3, {"disk": 12})
    store.flush()
    assert store.stats().tiers["disk"].blocks == 9


def test_demote_and_prefetch_move_a_prefix_and_leave_what_it_shares(rig, tmp_path):
    fast = "gpu" if rig.has_device else "host"
    store = rig.open(LAYOUT, tmp_path, **{"host": 20 * BLOCK, fast: 20 * BLOCK})
    agent = sequence("agent", 4, after=A[:8])
    put_in_turn(store, A, agent)
    store.demote(agent, to="disk")
    audit_idle(store)
    assert [tiers(store.lookup(tokens)) for tokens in (A, agent)] == [{fast: 12}, {fast: 8, "disk": 16}]

    assert tiers(store.prefetch(agent, wait=True)) == {fast: 24}
    store.demote(agent)
    audit_idle(store)
    assert tiers(store.lookup(agent)) == {fast: 8, "host" if rig.has_device else "disk": 16}
    store.prefetch(agent)
    audit_idle(store)
    assert tiers(load(store, agent)) == {fast: 24}


def test_with_no_lower_tier_a_demoted_prefix_is_the_first_to_leave(top):
    store = top(6)
    put_in_turn(store, A, B)
    store.demote(B)
    assert blocks(store, A, B) == [3, 3]
    put_in_turn(store, C)
    assert blocks(store, A, B) == [3, 0]
