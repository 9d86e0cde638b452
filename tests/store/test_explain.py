import pytest

from tests.support.damage import damage_block
from tests.support.kv import BLOCK, LAYOUT, load, put, sequence
from tierkv import Reason
from tierkv.directory import departures

A = sequence("a", 3)


def why(store, tokens, **scope):
    explanation = store.explain(tokens, **scope)
    return explanation.reason, explanation.token


@pytest.mark.parametrize(
    ("tokens", "reason", "token"),
    [
        (A, Reason.COMPLETE, 12),
        (A[:3], Reason.SHORTER_THAN_BLOCK, 0),
        ([], Reason.SHORTER_THAN_BLOCK, 0),
        ([*A, 1, 2], Reason.SHORTER_THAN_BLOCK, 12),
        (sequence("b", 2), Reason.NEVER_STORED, 0),
        (sequence("more", 1, after=A), Reason.NEVER_STORED, 12),
        ([*A[:9], 1, 2, 3], Reason.DIVERGES, 8),
    ],
)
def test_a_match_stops_for_a_reason(cpu, tokens, reason, token):
    store = cpu.open(LAYOUT)
    put(store, A)
    assert why(store, tokens) == (reason, token)


def test_an_eviction_is_remembered_with_its_time(cpu, clock):
    store = cpu.open(LAYOUT, host=4 * BLOCK, _clock=clock)
    put(store, A)
    clock.advance(60)
    put(store, sequence("b", 2))
    clock.advance(60)
    explanation = store.explain(A)
    assert (explanation.reason, explanation.token, explanation.when.timestamp()) == (Reason.EVICTED, 8, clock.now - 60)
    assert str(explanation) == "The match stops at token 8: the next block was evicted (since 2027-01-15 08:01:00 UTC)."
    put(store, A)
    assert why(store, A) == (Reason.COMPLETE, 12)


def test_deletion_and_damage_are_told_apart(cpu, tmp_path):
    with cpu.open(LAYOUT, tmp_path) as store:
        put(store, A)
    damage_block(tmp_path, end=8)
    store = cpu.open(LAYOUT, tmp_path)
    load(store, A)
    assert why(store, A) == (Reason.DAMAGED, 4)
    store.delete(A)
    assert why(store, A) == (Reason.DELETED, 0)


def test_the_memory_of_what_left_is_bounded_and_keeps_the_heads(cpu, monkeypatch):
    monkeypatch.setattr(departures, "REMEMBERED", 2)
    store = cpu.open(LAYOUT)
    for tokens in (A, sequence("b", 50)):
        put(store, tokens)
        store.delete(tokens)
    assert [why(store, tokens)[0] for tokens in (A, sequence("b", 50))] == [Reason.NEVER_STORED, Reason.DELETED]


def test_a_tenant_learns_nothing_of_another(cpu):
    busy, empty = cpu.open(LAYOUT, host=6 * BLOCK), cpu.open(LAYOUT)
    prompts = [sequence("evicted", 3), sequence("deleted", 3), A]
    for tokens in prompts:
        put(busy, tokens, tenant="other")
    busy.delete(prompts[1], tenant="other")
    for store in (busy, empty):
        put(store, A[:4], tenant="me")
    for tokens in (*prompts, [*A[:4], 1, 2, 3, 4]):
        assert busy.explain(tokens, tenant="me") == empty.explain(tokens, tenant="me")
