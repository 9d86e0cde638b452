"""No call holds the others up: long work goes in slices, and slow clients hold a bounded number of bytes."""

import contextlib
import json
import socket

import pytest
import torch

from tests.service.test_limits import LARGE, ONE_TOKEN, head, line
from tests.support.audit import audit_idle
from tests.support.service import question, serving
from tests.support.waiting import wait_for
from tierkv.service import bodies, buffers
from tierkv.sizes import MIB
from tierkv.store.raw import RawStore


def test_a_long_list_of_ids_is_parsed_in_slices_to_the_same_tokens(service, monkeypatch):
    monkeypatch.setattr(bodies, "_SLICE_BYTES", 200)
    tokens, http = [n * 7919 % 100_003 for n in range(300)], service.http()
    service.connect(ONE_TOKEN).put(tokens[:250], torch.zeros(1, 2, 250, 1, 1).bfloat16())
    for indent in (None, 1):
        body = json.dumps(question(ONE_TOKEN, tokens), indent=indent)
        assert http.post("/v1/cache/lookup", content=body).json()["tokens"] == 250
    whole = json.dumps(question(ONE_TOKEN, tokens))
    for wrong in (", -1]", ", 1.5]", ',"7"]', ", 4294967296]", ",]", ",,1]", ", [1]]", '], "tokens": [1]'):
        response = http.post("/v1/cache/lookup", content=whole[:-2] + wrong + "}")
        assert (response.status_code, "tokens" in response.text) == (400, True), wrong


@pytest.mark.parametrize("item", ["[]", "{}", "0"])
def test_a_body_of_very_many_other_values_is_refused_unparsed(service, item):
    body = json.dumps(question(ONE_TOKEN, [1]))[:-1] + f', "x": [{",".join([item] * 300_000)}]}}'
    response = service.http().post("/v1/cache/lookup", content=body)
    assert (response.status_code, "262,144 values" in response.text) == (413, True)


def test_slow_readers_hold_no_more_than_the_allowance_and_those_who_wait_are_served(monkeypatch):
    monkeypatch.setattr(buffers, "ALLOWED_BYTES", 24 * MIB)
    reads, read, tokens = [], RawStore.read, list(range(32 * 64))
    monkeypatch.setattr(RawStore, "read", lambda *args: reads.append(len(args[-1])) or read(*args))
    with serving(host="64MiB") as service, contextlib.ExitStack() as slow:
        store, body = service.connect(LARGE), line(LARGE, tokens)
        store.put(tokens, torch.zeros(LARGE.groups[0].shape(len(tokens)), dtype=torch.bfloat16))
        for _ in range(8):
            reader = slow.enter_context(socket.socket())
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            reader.connect(service.address)
            reader.sendall(head("load", len(body)) + body)
        wait_for(lambda: store.stats().hit_tokens == 8 * len(tokens) and sum(reads) >= 24 * MIB)
        assert (store.lookup(tokens).tokens, sum(reads)) == (len(tokens), 24 * MIB)
        slow.close()
        assert store.load(tokens).tokens == len(tokens)
        wait_for(lambda: not any(allowance._held for allowance in service.hub.sending.values()))
        audit_idle(service.hub.store)
