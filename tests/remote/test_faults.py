"""A server that is damaged, full, stalled or gone gives misses, and is used again when it is back."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.paged.test_paged import TOKENS, Ranks
from tests.remote.test_sharing import A, share
from tests.support.kv import BLOCK, HYBRID, LAYOUT, load, put, sequence
from tests.support.servers import Valkey
from tests.support.waiting import Gate, wait_for
from tierkv import RemoteError
from tierkv.core import remote_link, remote_writes
from tierkv.remote.records import Records

B = sequence("b", 3)

pytestmark = pytest.mark.usefixtures("quick_retries")


@pytest.mark.parametrize("damage", ["flip", "cut", "swap"])
def test_a_damaged_record_ends_the_hit_and_the_next_put_mends_it(cpu, settings, server, space, damage):
    share(cpu, settings, A[:12])
    head = server.objects(space)
    share(cpu, settings, A[:16])
    [(name, value)] = server.objects(space).items() - head.items()
    share(cpu, settings, A)
    server.write(name, {"flip": value[:-1] + bytes([value[-1] ^ 1]), "cut": b"", "swap": head.popitem()[1]}[damage])
    store = cpu.open(LAYOUT, **settings)
    assert (load(store, A).tokens, store.stats().damaged_blocks) == (12, 1)
    share(cpu, settings, A)
    assert load(store, A).tokens == 24


@pytest.mark.parametrize(
    "server", ["valkey", *(pytest.param(name, marks=pytest.mark.slow) for name in ("cluster", "s3"))], indirect=True
)
def test_a_server_killed_in_mid_load_gives_a_shorter_hit_and_is_used_again(cpu, settings, server, monkeypatch, caplog):
    share(cpu, settings, A)
    store, read = cpu.open(LAYOUT, **settings), Records.read

    def killing(self, prefix, wanted):
        if wanted[0].number == 2:
            wait_for(lambda: store.stats().tiers["host"].blocks == 2)
            server.kill()
        elif wanted[0].number:
            wait_for(lambda: store.stats().remote_errors)
        return read(self, prefix, wanted)

    try:
        with monkeypatch.context() as patch:
            patch.setattr(remote_link, "_WAVE_BLOCKS", 2)
            patch.setattr(Records, "read", killing)
            assert load(store, A).tokens == 8
        assert (store.lookup(A).tokens, put(store, B), load(store, B).tokens) == (8, 12, 12)
        with pytest.raises(RemoteError, match="has not taken all the blocks"):
            store.flush()
        with pytest.raises(RemoteError, match="may still have them"):
            store.delete(tenant="anyone")
        late = cpu.open(LAYOUT, **settings)
        assert late.lookup(A).tokens == 0
    finally:
        server.start()
    wait_for(lambda: load(store, A).tokens == 24)
    wait_for(lambda: load(late, B).tokens == 12)
    assert "gives misses until it is back" in caplog.text
    assert "pa55" not in caplog.text


def test_a_stalled_server_costs_one_deadline_and_then_none(cpu, settings, server):
    share(cpu, settings, A)
    store = cpu.open(LAYOUT, **settings | {"timeout": 3})
    with server.frozen():
        wait_for(lambda: not load(store, A).tokens and store.stats().remote_errors)
        waits = store.stats().timeouts
        assert [store.lookup(A).tokens, put(store, B), load(store, A).tokens] == [0, 12, 0]
        assert store.stats().timeouts == waits > 0
        with pytest.raises(RemoteError, match="in time"):
            store.flush(0.1)
    wait_for(lambda: load(store, A).tokens == 24)


def test_a_paged_engine_steps_on_while_it_waits_and_may_abort(cpu, settings, monkeypatch):
    first, second = Ranks(cpu, 1, **settings), Ranks(cpu, 1, **settings)
    first.save()
    first.close()
    gates, cache = [Gate(monkeypatch, Records, name) for name in ("find", "read")], second.cache
    request = cache.open(TOKENS)
    assert (cache.ready(request), cache.lookup(request).tokens) == (False, 0)
    gates[0].open()
    wait_for(lambda: cache.ready(request))
    cache.load(request, [list(range(13))], cache.lookup(request).tokens)
    gates[1].wait_for_arrival()
    second.step()
    assert (cache.loaded(), cache.busy) == ([], True)
    cache.finish(request)
    assert (cache.loaded(), cache.busy) == ([(request, 0)], False)
    gates[1].open()
    wait_for(lambda: cache.lookup(cache.open(TOKENS)).by_tier["host"] == 48)
    second.close()


def test_writes_that_wait_are_bounded_and_the_oldest_are_dropped(cpu, settings, server, space, monkeypatch):
    monkeypatch.setattr(remote_writes, "_MAX_KEYS", 60)
    gate, store = Gate(monkeypatch, Records, "missing"), cpu.open(LAYOUT, **settings)
    for number in range(10):
        put(store, sequence(number, 4))
    gate.open()
    store.flush()
    assert (len(server.objects(space)), store.stats().remote_dropped_blocks) == (12, 28)
    assert cpu.open(LAYOUT, **settings).lookup(sequence(9, 4)).tokens == 16


def test_a_full_server_still_serves_or_evicts(cpu, tmp_path):
    with Valkey(tmp_path) as server:
        settings = {"remote": server.url("full"), "timeout": 200}
        share(cpu, settings, A)
        server.client.config_set("maxmemory", 1)
        with cpu.open(LAYOUT, **settings) as store:
            put(store, B)
            with pytest.raises(RemoteError, match="maxmemory"):
                store.flush()
            assert load(store, A).tokens == 24
            server.client.config_set("maxmemory-policy", "volatile-lru")
            wait_for(lambda: not server.objects("full"))
            server.client.config_set("maxmemory", 0)
            store.flush()
            assert len(server.objects("full")) == 3


def test_blocks_expire_when_idle_and_a_use_renews_them(cpu, settings, server, space):
    share(cpu, settings | {"max_idle": 1000}, A)
    names = list(server.objects(space))
    assert {0 < server.client.ttl(name) <= 1000 for name in names} == {True}
    load(cpu.open(LAYOUT, **settings), A[:8])
    assert sum(server.client.ttl(name) > 6 * 86_400 for name in names) == 2
    share(cpu, settings, A)
    assert {server.client.ttl(name) > 6 * 86_400 for name in names} == {True}


def test_stores_that_put_load_and_delete_at_once_never_get_wrong_kv(cpu, settings, tmp_path):
    stores = [cpu.open(HYBRID, tmp_path / n if n else None, **settings | {"host": 40 * BLOCK}) for n in ("", "b")]
    prompts = [sequence(n, 3, after=A[: 4 * (n % 3)]) for n in range(6)]
    share(cpu, settings, B, *prompts, layout=HYBRID)

    def work(seed):
        dice, remote = random.Random(seed), 0
        for _ in range(40):
            store, tokens, roll = dice.choice(stores), dice.choice(prompts), dice.random()
            if roll < 0.6:
                # No one puts or deletes B, so the shared tier gives a hit however late the writers are.
                remote += load(store, B if roll < 0.05 else tokens).by_tier["remote"]
            elif roll < 0.93:
                put(store, tokens)
                if roll < 0.7:
                    store.flush()
            else:
                store.delete(tokens)
        return remote

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(work, range(4))) > 0
    assert [(stats.damaged_blocks, stats.remote_errors) for stats in (s.stats() for s in stores)] == [(0, 0)] * 2
