"""A full tier that declines what is worth less than what it has."""

import random
from collections import Counter

import pytest

from tests.directory.test_adaptive import stored, take
from tests.support import kv, traffic
from tests.support.audit import audit_directory, audit_idle, let_moves_end
from tests.support.kv import BLOCK, LAYOUT
from tests.support.traffic import Traffic, hits, open_directory, put
from tierkv import ConfigError, InputError, PinError, Reason
from tierkv.directory.endings import Endings
from tierkv.directory.storing import Offer
from tierkv.planner.model import Model
from tierkv.planner.replay import Setup, Sizes, replay
from tierkv.planner.trace import PinCall, Trace

# Each of twelve sequences comes round again, and a tier of 20 blocks has room for two and a half.
LOOP = take("loop", 480, 12)


@pytest.mark.parametrize("serve", [traffic.put, traffic.load_then_put, traffic.in_steps])
def test_a_tier_that_holds_few_sequences_hits_more_and_is_written_less(serve):
    every, learned = (open_directory("adaptive", admission, host=20) for admission in ("all", "learned"))
    assert hits(learned, LOOP, serve) > 1.2 * hits(every, LOOP, serve)
    assert learned.tiers.host.evicted < 0.7 * every.tiers.host.evicted
    assert learned.placement.history.reuse.now == len(LOOP)
    audit_directory(learned)


@pytest.mark.parametrize("sizes", [{"host": 20}, {"gpu": 8, "host": 20}], ids=str)
def test_what_stays_is_always_the_head_of_a_sequence(sizes):
    directory = open_directory("adaptive", "learned", **sizes)
    for request in (*LOOP[:120], *take("documents", 150, 10)):
        put(directory, request)
        assert all(directory.index.where[block] for block in directory.index.blocks.values())
    audit_directory(directory)


def test_nothing_is_declined_while_there_is_room_or_no_evidence():
    for requests, room in (LOOP, 96), (take("scan", 200), 20):
        directory = open_directory("adaptive", "learned", host=room)
        for request in requests:
            put(directory, request)
            assert stored(directory, request) == len(request.keys)


def test_it_learns_which_ending_foretells_a_return_whatever_its_name():
    def played(named):
        directory, source, draw, due, found = (
            open_directory("adaptive", "learned", host=60),
            Traffic(),
            random.Random(0),
            {},
            0,
        )
        for now in range(700):
            request = due.pop(now, None) or source.request(source.new(8))
            returns = draw.random() < 0.3
            due |= {now + 20: request} if returns else {}
            found += stored(directory, request)
            ending = ("a" if returns else draw.random()) if named else None
            traffic.store(directory, Offer(request.prefix(), [range(8)], output_tokens=9, ending=ending))
        return found

    assert played(named=True) > 1.8 * played(named=False)


def test_a_common_ending_gets_a_number_however_late_it_comes():
    endings, draw = Endings(3), random.Random(0)
    early = [endings.number(draw.choice("ab")) for _ in range(100)]
    late = Counter(endings.number(draw.choice(["new", draw.random()])) for _ in range(20_000))
    assert (set(early[50:]), len(late), endings.number("new") > 0) == ({1, 2}, 2, True)
    assert len(endings._counts) < 2048


def trace_with(pinned):
    trace = Trace("loop", 512)
    for second, request in enumerate([*LOOP, *[Traffic(1).request([b"new"] * 8)] * 2]):
        pin = PinCall("pin", "a") if pinned and second == len(LOOP) else None
        trace.add(second, request.keys, request.tokens, pin=pin)
    return trace


@pytest.mark.parametrize("sizes", [Sizes(host=20 * 512), Sizes(host=16 * 512, disk=20 * 512)], ids=["memory", "disk"])
def test_the_last_tier_declines_but_never_a_pin(sizes):
    every, learned, pinned = (
        replay(trace_with(pin), Setup(Model("test", 1), "adaptive", admission=admission), sizes)
        for admission, pin in (("all", False), ("learned", False), ("learned", True))
    )
    if sizes.disk:
        assert learned.written_bytes < every.written_bytes / 2
    else:
        assert learned.hits[-1].sum() < every.hits[-1].sum()
    assert (pinned.hits[-1].sum(), pinned.refused_pins) == (8 * 512, 0)


def test_a_store_says_what_it_declined_and_a_put_can_insist(cpu):
    def go_round(store):
        loop, taken = [kv.sequence(f"{n}", 4) for n in range(12)], []
        for tokens in loop * 15:
            taken.append((store.put(tokens, kv.kv_for(tokens, LAYOUT), ending="stop"), tokens))
            let_moves_end(store)
        return taken

    assert {count for count, _ in go_round(cpu.open(LAYOUT, host=10 * BLOCK))} == {16}
    store = cpu.open(LAYOUT, host=10 * BLOCK, admission="learned")
    count, tokens = min(go_round(store)[-12:])
    assert (count, store.explain(tokens).reason, store.stats().dropped_blocks) == (0, Reason.DECLINED, 0)
    with pytest.raises(PinError, match="was declined"):
        store.pin(tokens)
    assert store.put(tokens, kv.kv_for(tokens, LAYOUT), admission="all") == store.pin(tokens).tokens == 16
    audit_idle(store)
    with pytest.raises(InputError, match="admission must be"):
        store.put(tokens, kv.kv_for(tokens, LAYOUT), admission="some")
    with pytest.raises(ConfigError, match="admission must be"):
        cpu.open(LAYOUT, admission="some")
