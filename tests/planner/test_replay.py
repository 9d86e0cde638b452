import contextlib
import random
from datetime import UTC, datetime

import pytest

from tests.planner.traces import BLOCK, reference_hits, sessions, trace_of
from tests.support.audit import let_moves_end
from tests.support.kv import LAYOUT, WINDOWED, kv_for
from tierkv import Attention, Layout, PinError, Priority, Recurrent, Sliding, Until
from tierkv.core.disk_drives import Drives
from tierkv.planner.curve import Curve
from tierkv.planner.model import Model
from tierkv.planner.reading import read_trace
from tierkv.planner.replay import Setup, Sizes, replay
from tierkv.planner.trace import PinCall, Trace
from tierkv.results import TIER_NAMES

BYTE = Model("test", 1)
SMALL = {"kv_heads": 2, "head_dim": 8, "block_tokens": 4}
HYBRID = Layout(
    "hybrid",
    groups=[
        Attention(layers=2, **SMALL),
        Attention(layers=1, window=7, **SMALL),
        Recurrent(layers=1, width=384, block_tokens=4),
    ],
)
MODELS = {
    LAYOUT: Model("plain", 128),
    WINDOWED: Model("windowed", 0, window_bytes=128, window=9),
    HYBRID: Model("hybrid", 128, window_bytes=64, window=7, state_bytes=768),
}


@pytest.mark.parametrize("policy", ["lru", "optimal"])
@pytest.mark.parametrize("tier", TIER_NAMES)
def test_any_one_tier_hits_as_the_plainest_simulator_does(tier, policy):
    for seed, capacity in enumerate((1, 5, 20, 60)):
        chains = sessions(seed)
        hits = replay(trace_of(chains), Setup(BYTE, policy), Sizes(**{tier: capacity * BLOCK})).hits
        assert hits[:, TIER_NAMES.index(tier)].sum() == hits.sum() == reference_hits(chains, capacity, policy) > 0


def test_the_curve_is_lru_at_every_capacity():
    chains = sessions(9, requests=40)
    curve = Curve(trace_of(chains))
    capacities = range(curve.distinct_blocks + 2)
    assert [curve.hit_tokens(size) for size in capacities] == [reference_hits(chains, size) for size in capacities]


def test_the_knee_is_where_the_hot_blocks_fit():
    hot = [[n % 10] for n in range(500)]
    cold = [[100 + n % 200] for n in range(300)]
    assert Curve(trace_of(hot + cold)).knee == 10


def test_writing_on_eviction_spares_the_disk_what_never_leaves_memory():
    trace, sizes = trace_of([[n] for n in range(30)]), Sizes(host=10 * BLOCK, disk=100 * BLOCK)
    assert replay(trace, Setup(BYTE, disk_ratio=2), sizes).written_bytes == 30 * BLOCK // 2
    assert replay(trace, Setup(BYTE, write="on_eviction"), sizes).written_bytes == 20 * BLOCK


def test_as_in_vllm_a_window_and_a_state_are_stored_only_where_prompts_end_or_part():
    setup = Setup(Model("test", 1, window_bytes=100, window=128, state_bytes=7000), retention=0)
    outcome = replay(trace_of([[1, 2, 3], [1, 2, 3, 4], [1, 5], [1, 6]]), setup, Sizes(disk=2**30))
    assert outcome.hits.sum(axis=1).tolist() == [0, 3 * BLOCK, 0, BLOCK]
    assert outcome.written_bytes == 6 * BLOCK + 5 * (12_800 + 7000)


def test_idle_blocks_are_gone():
    trace, sizes = trace_of([[1], [2], [1], [3], [4], [5], [1]], seconds=10), Sizes(host=100 * BLOCK)
    assert replay(trace, Setup(BYTE, max_idle=25), sizes).hits.sum(axis=1).tolist() == [0, 0, BLOCK, 0, 0, 0, 0]


@pytest.mark.parametrize(("ttl", "blocks", "hit", "refused"), [(None, 2, BLOCK, 0), (2, 2, 0, 0), (None, 1, 0, 1)])
def test_a_pin_holds_until_it_ends_if_the_tier_has_room_for_it(ttl, blocks, hit, refused):
    trace = Trace("test", BLOCK)
    for second, block in enumerate([0, 1, 2, 3, 4, 0]):
        trace.add(second, [block], BLOCK, pin=None if second else PinCall("pin", "a", ttl))
    outcome = replay(trace, Setup(BYTE), Sizes(host=blocks * BLOCK))
    assert (outcome.hits.sum(), outcome.refused_pins) == (hit, refused)


def test_an_id_that_is_used_again_on_another_prefix_is_refused_as_the_store_refuses_it():
    trace = Trace("test", BLOCK)
    for second, block in enumerate([0, 1, 2, 3, 4, 5, 6, 0]):
        trace.add(second, [block], BLOCK, pin=PinCall("pin", "a", 0.5 if second else None) if second < 2 else None)
    outcome = replay(trace, Setup(BYTE), Sizes(host=4 * BLOCK))
    assert (outcome.hits.sum(), outcome.refused_pins) == (BLOCK, 1)


def settle(store):
    """The planner's moves end at once, so the store is given time for its own."""
    let_moves_end(store)


def exercise(store, clock, chains):
    """Requests of both priorities, and pins of each kind. Returns each request's hit, and the pins made."""
    chance, hits, pins = random.Random(0), [], []
    tiers = [None, *(name for name, tier in store.stats().tiers.items() if tier.capacity_bytes)]
    for chain in chains:
        clock.advance(1)
        tokens = [block for block in chain for _ in range(4)] + [0]
        hits.append([*map(store.load(tokens).by_tier.get, TIER_NAMES)])
        settle(store)
        priority = chance.choice([Priority.NORMAL, Priority.NORMAL, Priority.LOW])
        store.put(tokens, kv_for(tokens, store.layout), priority=priority)
        settle(store)
        expiry = chance.choice([None, Sliding(6.5), Until(datetime.fromtimestamp(clock.now + 9.5, UTC))])
        with contextlib.suppress(PinError):
            if (draw := chance.random()) < 0.2:
                pins.append(store.pin(tokens, expiry, tier=chance.choice(tiers)).id)
            elif draw < 0.25 and pins:
                store.extend_pin(pins[-1], expiry)
            elif draw < 0.35 and store.pins():
                store.unpin(store.pins()[0].id)
        settle(store)
    return hits, pins


@pytest.mark.parametrize(
    ("layout", "policy", "gpu", "host", "disk", "slack"),
    [
        pytest.param(LAYOUT, "lru", 8, 20, 36, 0, id="three tiers"),
        pytest.param(LAYOUT, "adaptive", 0, 20, 0, 0, id="adaptive"),
        pytest.param(WINDOWED, "lru", 0, 20, 0, 0, id="windows"),
        pytest.param(HYBRID, "adaptive", 0, 20, 0, 0, id="hybrid"),
        pytest.param(LAYOUT, "lru", 10, 16, 0, 0, id="no disk", marks=pytest.mark.slow),
        # Moves that are still in flight can change what this policy chooses.
        pytest.param(LAYOUT, "adaptive", 8, 20, 36, 0.05, id="adaptive, three tiers", marks=pytest.mark.slow),
    ],
)
def test_the_replay_of_a_live_stores_recording_hits_as_it_did(
    late, clock, tmp_path, monkeypatch, layout, policy, gpu, host, disk, slack
):
    sizes = Sizes(gpu * layout.block_bytes, host * layout.block_bytes)
    folder, recording = tmp_path / "cache" if disk else None, tmp_path / "trace.jsonl"
    store = late.open(layout, folder, _clock=clock, gpu=sizes.gpu, host=sizes.host, eviction=policy, trace=recording)
    if disk:
        # No folder is as small as these blocks need, so the cap is lowered inside, to a count of equal records.
        tier, spilling = (directory := store._core.directory).tiers.disk, directory.spilling
        monkeypatch.setattr(Drives, "room", disk * layout.block_bytes)
        tier.capacity, admit = disk * layout.block_bytes, spilling.admit_write
        spilling.admit_write = lambda move, size: admit(move, layout.block_bytes)
        sizes = sizes._replace(disk=tier.capacity)
    hits, pins = exercise(store, clock, sessions(3, requests=150))
    store.close()

    trace = read_trace(str(recording), tokenizer=pytest.fail)
    outcome = replay(trace, Setup(MODELS[layout], policy, state_tokens=4), sizes)
    assert (outcome.hits != hits).any(axis=1).mean() <= slack
    assert [bool(tokens) for tokens in outcome.hits.sum(axis=0)] == [bool(gpu), bool(host), bool(disk)]
    assert (len(pins) > 5, outcome.refused_pins) == (True, 0)
