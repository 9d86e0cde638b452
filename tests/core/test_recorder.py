"""What a store records is what `tierkv plan` reads."""

import json
import os

import pytest
import torch

from tests.support.kv import LAYOUT, kv_for
from tests.support.service import serving
from tierkv import ConfigError, KVStore, Sliding, connect
from tierkv.cli.main import main
from tierkv.core import recorder
from tierkv.store.named import NamedStore

A, B = [11111] * 9, [22222] * 9


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace.jsonl"


def lines(trace):
    return [json.loads(line) for line in trace.read_text().splitlines()]


def planned(trace, blocks, capsys):
    flags = "--bytes-per-token", "1KiB", "--host", f"{4 * blocks}KiB", "--policy", "lru", "--json"
    assert main(["plan", str(trace), *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    return found["input_tokens"], found["hit_tokens"]


def ask(store, tokens, **scope):
    if store.load(tokens, **scope).tokens < 8:
        store.put(tokens, kv_for(tokens), **scope)


def test_a_recording_has_hashes_lengths_and_times_and_no_text(trace):
    with KVStore(LAYOUT, host="1MiB", trace=trace) as store:
        ask(store, A, tenant="acme")
        store.pin(A, Sliding(60), tenant="acme", pin_id="acme-contract")
        store.unpin("acme-contract")
    load, put, pin, unpin = lines(trace)
    assert [line["op"] for line in (load, put, pin, unpin)] == ["load", "put", "pin", "unpin"]
    assert (load["input_length"], len(load["hash_ids"]), load["hash_ids"]) == (9, 2, put["hash_ids"])
    assert (pin["ttl"], pin["sliding"], pin["pin"]) == (pytest.approx(60), True, unpin["pin"])
    assert ("acme" in trace.read_text(), trace.stat().st_mode & 0o077) == (False, 0)


def test_a_restart_appends_and_tenants_stay_apart(trace, capsys):
    for tenant in ("a", "b", "a"):
        with KVStore(LAYOUT, host="1MiB", trace=trace) as store:
            ask(store, A, tenant=tenant)
    assert planned(trace, 100, capsys) == (27, 8)


def test_a_plan_for_a_smaller_cache_stores_again_what_the_recording_one_still_had(trace, capsys):
    with KVStore(LAYOUT, host="1MiB", trace=trace) as store:
        for tokens in (A, B, A, A):
            ask(store, tokens)
    assert (planned(trace, 4, capsys), planned(trace, 2, capsys)) == ((36, 16), (36, 8))


def test_the_service_records_its_clients_alike(trace, capsys):
    with serving(host="1MiB", trace=trace) as service, connect(service.url, LAYOUT) as store:
        for tokens in (A, B, A, A):
            ask(store, tokens)
    assert (planned(trace, 4, capsys), planned(trace, 2, capsys)) == ((36, 16), (36, 8))


def test_a_batch_of_named_pages_is_joined_to_its_head_though_the_store_has_dropped_that(trace, capsys):
    page = torch.zeros(LAYOUT.block_bytes // 2).bfloat16()
    with NamedStore.open(LAYOUT, host=2 * LAYOUT.block_bytes, trace=trace) as store:
        for names, after in (("a", None), ("xy", None), ("bc", "a"), ("vw", None)):
            store.put_pages(0, list(names), [page] * len(names), after=after)
        assert not any(store.has_pages(0, list("cd")))
    assert planned(trace, 100, capsys) == (16, 12)


def test_a_trace_that_cannot_be_opened_is_an_error_at_the_start(tmp_path):
    os.mkfifo(tmp_path / "unread")
    for path in (tmp_path, tmp_path / "absent" / "trace.jsonl", tmp_path / "unread"):
        with pytest.raises(ConfigError, match="Cannot write the trace"):
            KVStore(LAYOUT, host="1MiB", trace=path)


@pytest.mark.parametrize("fault", ["full", "slow"])
def test_a_disk_that_fails_costs_lines_and_one_warning_but_no_call(trace, fault, monkeypatch, caplog):
    if fault == "slow":
        monkeypatch.setattr(recorder, "_QUEUED_LINES", 0)
    with KVStore(LAYOUT, host="1MiB", trace="/dev/full" if fault == "full" else trace) as store:
        ask(store, A)
        assert store.load(A).tokens == 8
    assert caplog.text.count("The trace will lack some requests") == 1
