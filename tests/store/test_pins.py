from datetime import UTC, datetime, timedelta

import lmdb
import pytest

from tests.support.audit import audit_idle
from tests.support.damage import damage_block, flip
from tests.support.kv import BLOCK, HYBRID, LAYOUT, load, put, sequence, tiers
from tierkv import InputError, Layout, PinError, Sliding, Until

A, B = sequence("a", 3), sequence("b", 3)


def flood(store, count=12):
    for i in range(count):
        put(store, sequence(f"flood {i}", 5))
    audit_idle(store)


def ids(store):
    return [pin.id for pin in store.pins()]


def at(clock, seconds):
    return datetime.fromtimestamp(clock.wall(), UTC) + timedelta(seconds=seconds)


@pytest.fixture
def fast(rig):
    return "gpu" if rig.has_device else "host"


@pytest.fixture
def reopen(rig, fast, tmp_path, clock):
    def open_store(layout=LAYOUT, blocks=10, **settings):
        for store in rig.stores:
            store.close()
        sizes = {"host": 10 * layout.block_bytes, fast: blocks * layout.block_bytes}
        return rig.open(layout, tmp_path, _clock=clock, **sizes | settings)

    return open_store


@pytest.fixture
def store(reopen):
    store = reopen()
    put(store, A)
    return store


def test_a_pinned_prefix_stays_in_the_fastest_tier_under_any_flood(store, fast):
    pin = store.pin([*A, 5])
    flood(store)
    put(store, sequence("longer than every pool", 40))
    store.demote(A)
    assert tiers(load(store, A)) == {fast: 12}
    assert (pin.tokens, pin.nbytes, pin.tier, pin.expires_at) == (12, 3 * BLOCK, fast, None)
    assert store.pins() == [store.get_pin(pin.id)] == [pin]
    assert store.pins(tenant="other") == []


def test_a_pin_brings_its_blocks_up(store, fast):
    flood(store)
    assert tiers(store.lookup(A)) == {"disk": 12}
    store.pin(A)
    assert tiers(store.lookup(A)) == {fast: 12}


def test_a_shared_block_is_free_when_its_last_pin_ends_and_then_spills_first(store, fast):
    branch = sequence("branch", 1, after=A[:8])
    put(store, B)
    put(store, branch)
    first, second = store.pin(A), store.pin(branch)
    assert store.stats().tiers[fast].pinned_bytes == 4 * BLOCK

    store.unpin(first.id)
    put(store, sequence("c", 4))
    audit_idle(store)
    assert [store.lookup(tokens).by_tier[fast] for tokens in (A, branch, B)] == [8, 12, 12]
    store.unpin(second.id)
    put(store, sequence("d", 3))
    audit_idle(store)
    assert [store.lookup(tokens).by_tier[fast] for tokens in (A, branch, B)] == [0, 0, 12]
    assert load(store, A).tokens == 12


def test_each_hit_renews_a_sliding_pin(store, clock):
    pin = store.pin(A, Sliding(timedelta(seconds=100)))
    for _ in range(3):
        clock.advance(90)
        load(store, sequence("question", 1, after=A))
    assert store.get_pin(pin.id).expires_at == pytest.approx(at(clock, 100), abs=timedelta(seconds=1))
    clock.advance(90)
    store.lookup(A)
    load(store, A[:8])
    assert ids(store) == [pin.id]
    clock.advance(11)
    load(store, A)
    assert ids(store) == []


def test_a_jump_of_the_system_clock_ends_a_fixed_pin_and_not_a_sliding_one(store, clock):
    sliding, fixed = store.pin(A, Sliding(100)), store.pin(A, Until(at(clock, 100)))
    clock.advance(50)
    load(store, A)
    assert ids(store) == [sliding.id, fixed.id]
    clock.jump(86_400)
    assert ids(store) == [sliding.id]
    clock.jump(-10 * 86_400)
    clock.advance(101)
    assert ids(store) == []


def test_a_pin_can_be_extended_and_shortened(store, clock):
    pin = store.pin(A, Sliding(10))
    clock.advance(9)
    assert store.extend_pin(pin.id, None).expires_at is None
    clock.advance(1000)
    store.extend_pin(pin.id, Sliding(5))
    clock.advance(4)
    assert ids(store) == [pin.id]
    clock.advance(2)
    with pytest.raises(PinError, match="no pin"):
        store.extend_pin(pin.id, None)


def test_releasing_a_pin_twice_does_not_release_another(store, fast):
    first, second = store.pin(A), store.pin(A)
    store.unpin(first.id)
    with pytest.raises(PinError, match=first.id):
        store.unpin(first.id)
    flood(store)
    assert (ids(store), tiers(store.lookup(A))) == ([second.id], {fast: 12})


def test_an_id_of_ones_own_makes_pinning_repeatable(store, clock):
    store.pin(A, Sliding(10), pin_id="system")
    clock.advance(9)
    store.pin(A, Sliding(10), pin_id="system")
    clock.advance(9)
    assert ids(store) == ["system"]
    with pytest.raises(PinError, match="another prefix"):
        store.pin(A[:4], pin_id="system")


class SlidingWithCap:
    def deadline(self, pinned_at, used_at):
        return min(used_at + 10, pinned_at + 25)


def test_a_strategy_of_ones_own_decides_when_a_pin_ends(store, clock):
    store.pin(A, SlidingWithCap())
    alive = []
    for _ in range(4):
        clock.advance(8)
        load(store, A)
        alive.append(len(store.pins()))
    assert alive == [1, 1, 1, 0]


def test_a_strategy_that_fails_ends_its_pin_and_nothing_else(store, clock):
    class Fickle:
        answers = 100

        def deadline(self, pinned_at, used_at):
            return pinned_at + 1000 / self.answers

    store.pin(A, strategy := Fickle())
    strategy.answers = 0
    clock.advance(11)
    assert (load(store, A).tokens, ids(store)) == (12, [])
    with pytest.raises(InputError, match="ZeroDivisionError"):
        store.pin(A, strategy)


def test_a_pin_that_cannot_be_had_is_refused_whole_with_the_numbers(store, fast):
    put(store, B)
    store.pin(A)
    with pytest.raises(PinError, match=rf"needs 1,536 more bytes.*{fast} tier.*hold 1,536.*may hold 2,560.*50%"):
        store.pin(B)
    with pytest.raises(PinError, match=r"Only 12 of the 16 tokens.*never stored"):
        store.pin(sequence("more", 1, after=A))
    with pytest.raises(PinError, match="whole blocks of 4 tokens"):
        store.pin(A[:3])
    with pytest.raises(PinError, match="already passed"):
        store.pin(A, Until(datetime(2001, 1, 1)))
    assert (len(store.pins()), store.stats().tiers[fast].pinned_bytes) == (1, 3 * BLOCK)


def test_a_pin_on_a_damaged_prefix_is_refused_and_leaves_nothing(store, reopen, tmp_path):
    store.close()
    damage_block(tmp_path, end=8)
    store = reopen()
    with pytest.raises(PinError, match="nothing is pinned"):
        store.pin(A)
    assert (ids(store), ids(reopen())) == ([], [])


def test_a_pin_may_ask_for_the_disk(reopen, fast):
    store = reopen(disk="400KiB")
    put(store, A)
    put(store, B)
    store.pin(A, Sliding(86_400), tier="disk")
    flood(store, 40)
    assert [tiers(store.lookup(tokens)) for tokens in (A, B)] == [{"disk": 12}, {}]
    assert store.stats().tiers[fast].pinned_bytes == 0


def test_a_pin_may_ask_for_host_memory_below_a_gpu(gpu_rig):
    store = gpu_rig.open(LAYOUT, gpu=6 * BLOCK, host=10 * BLOCK)
    put(store, A)
    store.pin(A, tier="host")
    flood(store)
    assert tiers(store.lookup(A)) == {"host": 12}


def test_pins_survive_a_restart_with_their_blocks_and_their_time_left(store, reopen, clock, fast):
    put(store, B, tenant="acme")
    manual, sliding = store.pin(A[:4]), store.pin(A, Sliding(100))
    store.pin(A, Sliding(20))
    store.pin(A, Until(at(clock, 70)))
    own = store.pin(B[:8], SlidingWithCap(), tenant="acme")
    clock.advance(9)
    load(store, A)
    load(store, B, tenant="acme")
    store.close()

    clock.advance(9)
    store = reopen()
    assert len(store.pins()) == 5
    assert [tiers(store.lookup(A)), tiers(store.lookup(B, tenant="acme"))] == [{fast: 12}, {fast: 8, "disk": 4}]
    assert store.get_pin(own.id).expires_at == pytest.approx(at(clock, 1), abs=timedelta(seconds=0.1))
    store.close()

    clock.advance(85)
    assert set(ids(reopen())) == {manual.id, sliding.id}
    clock.advance(7)
    assert ids(reopen()) == [manual.id]


def test_a_pin_that_no_longer_fits_waits_on_disk_for_a_larger_tier(store, reopen, fast):
    store.pin(A)
    other = Layout("other", layers=2, kv_heads=2, head_dim=8, block_tokens=4)
    assert [pin.tier for pin in reopen(blocks=4).pins()] == ["disk"]
    assert [(pin.model, pin.tier) for pin in reopen(other).pins()] == [(LAYOUT.model, "disk")]
    assert [pin.tier for pin in reopen().pins()] == [fast]


def test_a_pin_on_a_hybrid_keeps_its_window_and_its_state(reopen, fast):
    store = reopen(HYBRID, retention=0)
    put(store, tokens := sequence("a", 6))
    store.pin(tokens[:16])
    for _ in range(2):
        flood(store)
        assert tiers(load(store, tokens[:16])) == {fast: 16}
        store = reopen(HYBRID, retention=0)


def test_a_damaged_pin_record_costs_that_pin_alone(store, reopen, tmp_path):
    first, second = store.pin(A), store.pin(A[:4])
    store.close()
    with lmdb.open(str(tmp_path / "pins.mdb"), subdir=False) as env, env.begin(write=True) as txn:
        txn.put(first.id.encode(), flip(txn.get(first.id.encode())))
    assert ids(reopen()) == [second.id]


def test_the_list_of_pins_is_bounded_by_its_file(cpu, tmp_path):
    store = cpu.open(LAYOUT, tmp_path, disk="1MiB")
    put(store, A)
    with pytest.raises(PinError, match="about 1% of the disk tier"):  # noqa: PT012
        for i in range(1000):
            store.pin(A, Sliding(1000.123456), pin_id=f"{i * 7919 % 1000:064}")
    count = len(store.pins())
    store.close()
    assert 30 < count == len(cpu.open(LAYOUT, tmp_path).pins())
