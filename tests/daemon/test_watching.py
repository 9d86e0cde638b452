"""What the service shows of the traffic on its socket."""

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.daemon.test_engines import OTHER, Replica
from tests.paged.test_paged import TOKENS
from tests.support.kv import HYBRID, LAYOUT, kv_for, load, put, sequence
from tests.support.waiting import wait_for
from tierkv import connect
from tierkv.core import activity
from tierkv.core.activity import BOUNDS, Activity


def scrape(service, name):
    """Its samples that are not zero, by their labels' values."""
    families = text_string_to_metric_families(service.http().get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return {",".join(s.labels.values()): s.value for s in samples if s.name == f"tierkv_{name}" and s.value}


@pytest.mark.parametrize("way", ["url", "unix"])
def test_the_same_calls_count_the_same_over_http_and_the_socket(served, way):
    tokens = sequence("a", 3)
    with connect(getattr(served, way), LAYOUT, timeout=60) as store:
        put(store, tokens)
        put(store, sequence("gone", 2))
        store.flush()
        store.delete(sequence("gone", 2))
        assert store.lookup([*tokens, 1]).tokens == 12
        store.lookup(sequence("gone", 2))
        store.lookup(sequence("c", 1, after=tokens[:4]))
        load(store, sequence("b", 1, after=tokens))
        store.demote(tokens[:4], to="disk")
        wait_for(lambda: store.stats().tiers["host"].blocks < 3)
        assert load(store, tokens).by_tier["disk"]
        load(store, sequence("new", 1))
        wait_for(lambda: scrape(served, "load_seconds_count") == {"host": 1, "disk": 1})
        assert scrape(served, "misses_total") == {"deleted": 1, "diverges": 1, "never_stored": 2}
        assert (scrape(served, "lookup_tokens_total"), scrape(served, "lookup_hit_tokens_total")) == (
            {"": 29},
            {"": 16},
        )
        assert scrape(served, "store_seconds_count").keys() == {"host", "disk"}
        assert scrape(served, "engines") == ({"": 1} if way == "unix" else {})
        (drive,) = store.stats().drives
        assert scrape(served, "drive_written_bytes_total") == {drive.path: drive.written_bytes}
        assert list(scrape(served, "drive_health")) in ([f"ok,{drive.path}"], [f"{drive.path},ok"])
    wait_for(lambda: not scrape(served, "engines"))


def test_a_hybrid_that_lacks_a_state_misses_for_that_reason(served):
    with connect(served.unix, HYBRID, timeout=60) as store:
        *attention, states = kv_for(tokens := sequence("a", 10), HYBRID)
        store.put(tokens, [*attention, {end: states[end] for end in (12, 28)}])
        assert [store.lookup(tokens[:end]).tokens for end in (28, 40)] == [28, 28]
        assert scrape(served, "misses_total") == {"missing_state": 1}


def test_a_paged_request_is_counted_once_however_often_it_looks(cpu, served):
    with Replica(cpu, served.unix, host=None) as engine:
        cache = engine.cache
        engine.save()
        assert engine.load(have=8) == 48
        for tokens in (OTHER, [*TOKENS[:16], *OTHER]):
            request = cache.open(tokens)
            for _ in range(3):
                cache.lookup(request)
            cache.save(request, [list(range(20))], len(tokens))
            engine.step()
            cache.lookup(request)  # As after a preemption.
            cache.finish(request)
        while cache.busy:
            engine.step()
        own = (line := cache._sites[0].line).wait(line.ask("stats"), 60)
        wait_for(lambda: scrape(served, "lookup_tokens_total") == {"": 41 + 49 + 65})
        assert scrape(served, "lookup_hit_tokens_total") == {"": 40 + 16}
        misses = {reason: count for reason, count in own["misses"].items() if count}
        assert scrape(served, "misses_total") == misses == {"never_stored": 1, "diverges": 1}
        assert scrape(served, "load_seconds_count") == {"host": 1}
        assert scrape(served, "load_seconds_sum") == {"host": own["load_seconds"]["host"][-1]}


def test_named_pages_are_counted_in_tokens(served):
    pages = [torch.zeros(LAYOUT.block_bytes // 2, dtype=torch.bfloat16) for _ in range(2)]
    with connect(served.unix, LAYOUT, timeout=60) as store:
        store.put_pages(0, ["a", "b"], pages)
        assert (store.has_pages(0, ["a", "b", "c"]), store.get_pages(0, ["a", "b"], pages)) == ([True, True, False], 2)
        store.delete(everything=True)
        store.has_pages(0, ["a"])
        assert scrape(served, "misses_total") == {"never_stored": 1, "deleted": 1}
        assert (scrape(served, "lookup_tokens_total"), scrape(served, "lookup_hit_tokens_total")) == ({"": 16}, {"": 8})
        (client,) = served.http().get("/v1/cache/overview").json()["engines"]
        assert (client["requested_tokens"], client["hit_tokens"]) == (16, 8)


def test_a_time_goes_in_the_first_bucket_that_holds_it_under_the_slowest_tier(monkeypatch):
    counts = Activity()
    with monkeypatch.context() as patch:
        patch.setattr(activity, "time", type("Stopped", (), {"monotonic": lambda: 100}))
        for start in (99, 98.5, 0):
            counts.note_load({"host": 64, "disk": 4, "remote": 0}, start)
        counts.note_load({"host": 0}, 99)
    loads = counts.figures()["load_seconds"]
    buckets = {bound: count for bound, count in zip([*BOUNDS, "over"], loads["disk"], strict=False) if count}
    assert (buckets, loads["disk"][-1], any(loads["host"])) == ({1: 1, 2.5: 1, "over": 1}, 102.5, False)
