"""Windows and states: what a hit needs, and which are retained."""

import pytest
import torch

from tests.support.audit import audit_idle
from tests.support.damage import damage_block
from tests.support.kv import HYBRID, RECURRENT, WINDOWED, check_kv, kv_for, load, put, sequence, tiers
from tierkv import Attention, Layout, Reason, Recurrent

TOKENS = sequence("a", 10)
UNEVEN = Layout(
    "uneven",
    groups=[
        Attention(layers=1, kv_heads=1, head_dim=5, block_tokens=4, dtype="float8_e4m3fn"),
        Attention(layers=1, kv_heads=1, head_dim=3, block_tokens=3, window=5),
        Recurrent(layers=1, width=7, block_tokens=6, dtype="float32"),
    ],
)


def hits(store, tokens=TOKENS, **scope):
    """The lengths at which the prefix can be resumed."""
    return [n for n in range(1, len(tokens) + 1) if store.lookup(tokens[:n], **scope).tokens == n]


@pytest.mark.parametrize("layout", [HYBRID, WINDOWED, RECURRENT, UNEVEN], ids=lambda layout: layout.model)
def test_every_kind_of_group_comes_back_from_memory_and_from_disk(rig, tmp_path, layout):
    def on_device(entry):
        return (
            {at: rig.to_device(state) for at, state in entry.items()}
            if isinstance(entry, dict)
            else rig.to_device(entry)
        )

    for source in ("memory", "disk"):
        store = rig.open(layout, tmp_path, gpu=12 * layout.block_bytes + 900 if rig.has_device else 0)
        if source == "memory":
            store.put(TOKENS, [on_device(entry) for entry in kv_for(TOKENS, layout)])
        assert ("disk" in tiers(store.lookup(TOKENS))) == (source == "disk")
        for length in range(41, 0, -3):
            assert load(store, TOKENS[:length]).tokens == min(40, length) // layout.block_tokens * layout.block_tokens
        store.close()


def test_a_hit_needs_a_state_at_exactly_its_length(cpu):
    store, kv = cpu.open(HYBRID), kv_for(TOKENS, HYBRID)
    assert store.put(TOKENS, [*kv[:3], {12: kv[3][12], 28: kv[3][28]}]) == 28
    assert hits(store) == [12, 28]
    why = store.explain(TOKENS)
    assert (why.reason, why.token) == (Reason.MISSING_STATE, 28)


def test_a_hit_needs_its_last_window_and_no_more(cpu):
    store = cpu.open(WINDOWED)
    store.put(TOKENS, [kv_for(TOKENS, WINDOWED)[0][:, :, 26:]])
    assert hits(store) == [36, 40]
    assert load(store, TOKENS).kv[0].shape[2] == 8
    assert store.explain(TOKENS[:32]).reason == Reason.MISSING_WINDOW


def test_full_groups_can_be_filled_in_place(cpu):
    store = cpu.open(HYBRID)
    put(store, TOKENS)
    out = torch.empty(1, 2, 21, 2, 8, dtype=torch.bfloat16)
    loaded = store.load(TOKENS, out=[out, None, None, None])
    assert (loaded.tokens, loaded.kv[0].data_ptr()) == (20, out.data_ptr())
    check_kv(loaded.kv, TOKENS[:20], HYBRID)


def test_a_damaged_state_falls_back_to_an_earlier_one(cpu, tmp_path):
    with cpu.open(HYBRID, tmp_path) as store:
        put(store, TOKENS)
    damage_block(tmp_path, end=40, nbytes=HYBRID.groups[3].block_bytes)
    store = cpu.open(HYBRID, tmp_path)
    assert load(store, TOKENS).tokens == 36
    assert (store.stats().damaged_blocks, store.explain(TOKENS).reason) == (1, Reason.DAMAGED)


def wash(store):
    """Pushes every LOW block out with newer ones."""
    for i in range(12):
        put(store, sequence(f"wash {i}", 6), priority="low")
    audit_idle(store)


@pytest.mark.parametrize("layout", [HYBRID, RECURRENT], ids=lambda layout: layout.model)
@pytest.mark.parametrize(
    ("retention", "normal"), [(None, list(range(4, 41, 4))), (16, [16, 32, 40]), (18, [16, 36, 40]), (0, [40])]
)
def test_retention_picks_the_normal_points_and_the_rest_match_until_they_leave(cpu, layout, retention, normal):
    store = cpu.open(layout, host=20 * layout.block_bytes, retention=retention)
    put(store, TOKENS)
    assert hits(store) == list(range(4, 41, 4))
    wash(store)
    assert hits(store) == normal


def test_the_end_of_the_prompt_is_retained_and_not_the_end_of_the_answer(cpu):
    store = cpu.open(HYBRID, host=20 * HYBRID.block_bytes, retention=0)
    put(store, TOKENS, prompt_tokens=27)
    wash(store)
    assert hits(store) == [24]


def test_a_branch_point_and_a_hit_become_normal(cpu):
    store = cpu.open(HYBRID, host=24 * HYBRID.block_bytes, retention=0)
    put(store, TOKENS)
    put(store, sequence("branch", 3, after=TOKENS[:12]))
    load(store, TOKENS[:28])
    wash(store)
    assert hits(store) == [12, 28, 40]


def test_low_states_leave_in_the_order_they_came(cpu):
    store = cpu.open(RECURRENT, host=5 * RECURRENT.block_bytes + 10 * 64, retention=0)
    put(store, TOKENS)
    assert hits(store) == [24, 28, 32, 36, 40]


def test_low_windows_that_spilled_to_disk_still_match_and_are_still_low_after_a_restart(cpu, tmp_path):
    settings = {"host": 3 * WINDOWED.block_bytes, "disk": "400KiB", "retention": 0}
    with cpu.open(WINDOWED, tmp_path, **settings) as store:
        put(store, TOKENS)
    store = cpu.open(WINDOWED, tmp_path, **settings)
    assert hits(store) == list(range(4, 41, 4))
    for i in range(20):
        put(store, sequence(i, 8), priority="low")
    assert hits(store) == [40]
