"""Metrics and events."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.support.audit import audit_idle
from tests.support.kv import BLOCK, HYBRID, LAYOUT, load, put, sequence
from tests.support.service import serving
from tierkv.core import feed
from tierkv.keys import KeyMaker


def test_metrics_count_what_happened(shared):
    store, tokens = shared.connect(LAYOUT, "acme"), sequence("a", 3)
    put(store, tokens)
    store.pin(tokens)
    load(store, sequence("b", 1, after=tokens))
    store.lookup(sequence("c", 1, after=tokens[:4]))
    families = text_string_to_metric_families(shared.http("admin").get("/metrics").text)
    samples = {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}
    wanted = {
        ("tierkv_hit_tokens_total", "host"): 12,
        ("tierkv_requested_tokens_total",): 16,
        ("tierkv_lookup_hit_tokens_total",): 4,
        ("tierkv_used_bytes", "host"): 3 * BLOCK,
        ("tierkv_evicted_blocks_total", "host"): 0,
        ("tierkv_dropped_blocks_total",): 0,
        ("tierkv_damaged_blocks_total",): 0,
        ("tierkv_pins",): 1,
        ("tierkv_tenant_blocks", "acme"): 3,
        ("tierkv_misses_total", "never_stored"): 1,
        ("tierkv_misses_total", "diverges"): 1,
        ("tierkv_misses_total", "evicted"): 0,
        ("tierkv_load_seconds_count", "host"): 1,
        ("tierkv_store_seconds_count", "host"): 1,
        ("tierkv_request_seconds_count", "load", "200"): 1,
    }
    assert {name: samples.get(name) for name in wanted} == wanted


def test_a_router_that_follows_the_events_has_the_index(monkeypatch):
    monkeypatch.setattr(feed, "_BATCH", 3)
    with serving(host=24 * BLOCK) as service:
        plain, hybrid, known = service.connect(LAYOUT), service.connect(HYBRID), {}
        put(plain, sequence("early", 4), tenant="acme")
        with service.http().stream("GET", "/v1/cache/events") as response:
            lines = map(json.loads, response.iter_lines())

            def apply(event):
                known[event["key"]] = event
                if event["type"] == "removed":
                    del known[event["key"]]

            while (event := next(lines))["type"] != "synced":
                apply(event)
            keys = [key.hex() for key in KeyMaker(LAYOUT).prefix(sequence("early", 4), "acme").anchor.keys]
            assert [(known[key]["parent"], known[key]["end"]) for key in keys[:2]] == [(None, 4), (keys[0], 8)]
            for number in range(12):
                put(hybrid if number % 3 else plain, sequence(number, 3))
            plain.delete(sequence(9, 2))
            put(plain, sequence("last", 1), tenant="last")
            audit_idle(service.hub.store)
            index = service.hub.core.directory.index
            stored = {key.hex() for key in index.blocks if index.stored(key)}
            while known.keys() != stored:  # A wrong event would leave it waiting until the client's timeout.
                apply(next(lines))
        assert keys[0] not in known
        snapshot = service.http().get("/v1/cache/events?follow=false").text.splitlines()
        assert {event["key"] for event in map(json.loads, snapshot) if event["type"] == "stored"} == stored


def test_a_follower_that_falls_far_behind_is_dropped(service, monkeypatch):
    monkeypatch.setattr(feed, "_SLACK", 4)
    source, store = service.hub.cache.feed, service.connect(LAYOUT)
    follower = source.follow()
    put(store, sequence("a", 6))
    store.delete(everything=True)
    source.hand_out()
    assert (follower.lost, follower.pending) == (True, {})
