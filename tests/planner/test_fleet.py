"""A trace spread over a fleet, against plain simulators of every machine."""

import random

import pytest

from tests.planner.traces import BLOCK, reference_hits, sessions, trace_of
from tierkv.planner.fleet import Fleet, Routed
from tierkv.planner.model import Model
from tierkv.planner.replay import Setup, Sizes
from tierkv.planner.trace import LOADS, STORES, Trace

BYTE = Setup(Model("test", 1))
CHAINS = sessions(4, requests=160)


def routed(chains, machines, replicas=1, own=0, setup=BYTE, **more):
    return Routed(trace_of(chains), setup, Fleet(machines, replicas, own * BLOCK, 0, 0, 0, **more))


def conversations(count, turns, seed=0):
    """They share a first block, and about twelve are under way at a time."""
    draw, calls = random.Random(seed), []
    for name in range(count):
        now, chain = name * turns / 12, [0]
        for turn in range(turns):
            chain = [*chain, *((name, turn, n) for n in range(3))]
            calls.append((now := now + draw.expovariate(1), chain))
    return [chain for _, chain in sorted(calls)]


@pytest.mark.parametrize(("machines", "replicas"), [(1, 1), (3, 1), (2, 4)])
def test_in_turn_each_engine_and_each_machine_hits_as_its_own_lru(machines, replicas):
    fleet, engines = routed(CHAINS, machines, replicas, own=6, routing="round-robin"), machines * replicas
    assert fleet.engine_hits.sum() == sum(reference_hits(CHAINS[n::engines], 6) for n in range(engines)) > 0
    wanted = sum(reference_hits(CHAINS[n::machines], 25) for n in range(machines))
    assert fleet.local_hits("host", [25 * BLOCK])[25 * BLOCK].sum() == wanted
    assert fleet.replay(Sizes(host=25 * BLOCK), feeds_remote=False).hits.sum() == wanted
    assert fleet.shared_hits([40 * BLOCK], traffic=1)[40 * BLOCK].sum() == reference_hits(CHAINS, 40)


def test_by_prefix_a_conversation_stays_on_its_machine_and_all_machines_get_some():
    chains, room = conversations(40, 6), 2**20
    fleet, alone = routed(chains, 4), reference_hits(chains, room)
    assert 0.95 * alone < fleet.local_hits("host", [room])[room].sum() < alone
    assert min(list(fleet._machine).count(machine) for machine in range(4)) > len(chains) / 8
    assert routed(chains, 4, routing="round-robin").local_hits("host", [room])[room].sum() < 0.6 * alone


@pytest.mark.parametrize("routing", ["prefix", "round-robin"])
@pytest.mark.parametrize(("machines", "traffic"), [(8, 8), (8, 2), (2, 6)])
def test_a_multiple_of_the_traffic_hits_as_that_many_traces_would(routing, machines, traffic):
    copies = [[[(n, block) for block in chain] for chain in conversations(150, 6, seed=n)] for n in range(traffic)]
    draw = random.Random(0)
    merged = [chain for turn in zip(*copies, strict=True) for chain in draw.sample(turn, traffic)]
    room = 130 * traffic // machines * BLOCK
    modelled, real = (
        routed(copies[0], machines, routing=routing, traffic=traffic),
        routed(merged, machines, routing=routing),
    )
    ratios = [fleet.local_hits("host", [room])[room].sum() / sum(fleet.trace.tokens) for fleet in (modelled, real)]
    assert 0.05 < ratios[0] == pytest.approx(ratios[1], abs=0.04)


def test_the_estimate_for_a_hybrid_ends_each_hit_where_the_replay_has_a_state():
    hybrid = Setup(Model("test", 1, state_bytes=64, page_tokens=2 * BLOCK), retention=0)
    fleet, room = routed(CHAINS, 2, setup=hybrid), 2**22
    estimate, replayed = fleet.local_hits("host", [room])[room], fleet.replay(Sizes(host=room), False).hits.sum(axis=1)
    assert 0 < estimate.sum() == pytest.approx(replayed.sum(), rel=0.02)


def test_a_recorded_put_goes_where_its_load_went():
    trace = Trace("test", BLOCK)
    for number, (name, flags) in enumerate([("a", LOADS), ("b", LOADS), ("b", STORES), ("a", STORES), ("a", LOADS)]):
        trace.add(number, [name], BLOCK + 1, flags=flags)
    fleet = Routed(trace, BYTE, Fleet(2, 1, 0, 0, 0, 0, routing="round-robin"))
    assert fleet.replay(Sizes(host=BLOCK), False).hits.sum(axis=1).tolist() == [0, 0, BLOCK]
