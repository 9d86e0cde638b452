"""Bad requests, web pages, and clients that stall or vanish."""

import contextlib
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
from pydantic import ValidationError

from tests.support.audit import audit_idle
from tests.support.kv import BLOCK, LAYOUT, put, sequence
from tests.support.service import question, serving, with_keys
from tests.support.waiting import wait_for
from tierkv import Layout, Recurrent
from tierkv.client.pages import RemotePages
from tierkv.client.transport import Transport
from tierkv.service.questions import Pages, Store
from tierkv.service.routes import asking
from tierkv.store import raw

BINARY = {"Content-Type": "application/octet-stream"}
TOKENS = sequence("a", 2)
ONE_TOKEN = Layout("m", layers=1, kv_heads=1, head_dim=1, block_tokens=1)
LARGE = Layout("large", layers=8, kv_heads=8, head_dim=64, block_tokens=64)  # A MiB a block.


def line(*args, **more):
    return json.dumps(question(*args) | more).encode() + b"\n"


def wide(sizes):
    return Layout("m", groups=[Recurrent(layers=1, width=1, block_tokens=size) for size in sizes])


def head(route, length):
    fields = f"Host: localhost\r\nContent-Type: application/octet-stream\r\nContent-Length: {length}"
    return f"POST /v1/cache/{route} HTTP/1.1\r\n{fields}\r\n\r\n".encode()


def test_a_bad_request_is_a_400_that_names_the_cause(service):
    http = service.http()
    for route, body, cause in [
        ("lookup", b"", "Invalid JSON"),
        ("lookup", b"[" * 100_000, "recursion"),
        ("lookup", line(LAYOUT, [1, -1]), "tokens.1"),
        ("lookup", line(LAYOUT, TOKENS, tenat="x"), "tenat"),
        ("lookup", line(LAYOUT, TOKENS, tenant="é" * 200), "255 bytes"),
        ("lookup", line(LAYOUT, TOKENS, media={"0": "cat"}), "media.0"),
        ("lookup", line(LAYOUT, [], tokens=3) + bytes(8), "ends within the 3 tokens"),
        ("lookup", line(LAYOUT, TOKENS) + b"x", "goes on"),
        ("lookup", line(ONE_TOKEN, [], tokens=2**20), "524,288 blocks"),
        ("lookup", line(LAYOUT, TOKENS).replace(b"bfloat16", b"int4"), "int4"),
        ("store", line(LAYOUT, TOKENS) + bytes(2 * BLOCK - 1), "take 1,024 bytes"),
        ("store", line(LAYOUT, TOKENS, blocks=[[[1, 3]]]) + bytes(2 * BLOCK), "blocks.0"),
        ("store", iter([line(LAYOUT, TOKENS), bytes(2 * BLOCK + 1)]), "goes on"),
        ("demote", line(LAYOUT, TOKENS, to="gpu"), "no 'gpu' tier"),
        ("pins", line(LAYOUT, TOKENS, expiry={"until": "tomorrow"}), "expiry must be"),
        ("delete", b'{"tokens": [1]}', "needs both"),
        ("delete", line(LAYOUT, [], tokens=None, tenant="x"), "needs both"),
        ("export", b'{"adapter": "x"}', "needs both"),
        ("export", line(LAYOUT, TOKENS, model="other"), "not both"),
        ("lookup", json.dumps(question(LAYOUT, TOKENS), indent=1), "on one line"),
        ("lookup", line(wide(range(2**20, 2**20 + 1024)), []), "at most 128"),
        ("lookup", line(wide([2**16] * 128), [], tokens=2**24), "too much"),
        ("lookup", line(wide([1] * 128), [], media=dict.fromkeys(range(4096), "")), "too much"),
    ]:
        response = http.post(f"/v1/cache/{route}", content=body, headers=BINARY)
        assert (response.status_code, cause in response.json()["error"]["message"]) == (400, True), response.text
    upgrade = {"Connection": "Upgrade", "Upgrade": "h2c"}
    assert "HTTP/1.1 only" in service.http().post("/v1/cache/delete", json={}, headers=upgrade).text
    assert service.hub.store.stats().stored_blocks == 0


def test_a_list_of_faults_is_read_no_further_than_the_first():
    for kind, field, value in [
        (Store, "tokens", [-1] * 99),
        (Store, "blocks", [[0] * 99] * 9),
        (Pages, "names", [0] * 99),
    ]:
        with pytest.raises(ValidationError) as caught:
            kind.model_validate_json(line(LAYOUT, TOKENS, **{field: value}))
        assert caught.value.error_count() <= 2


def test_values_at_the_ends_of_their_ranges_work(service):
    store, http, names = service.connect(LAYOUT), service.http(), list("abcdef")
    put(store, TOKENS)
    for until in ("9999-12-31T23:59:59-10:00", "9999-12-31T23:59:59Z"):
        assert http.post("/v1/cache/pins", json=question(LAYOUT, TOKENS, expiry={"until": until})).is_success
    assert [pin.expires_at for pin in store.pins()] == [None, None]
    ended = http.patch(f"/v1/cache/pins/{store.pins()[0].id}", json={"expiry": {"until": "0001-01-01T00:00:00+10:00"}})
    assert (ended.status_code, len(store.pins())) == (200, 1)
    with RemotePages(Transport(service.url, None, 60), wide([2**30])) as pages:
        assert pages.put_pages(0, names, [torch.zeros(1, dtype=torch.bfloat16)] * 6) == 6
    with socket.create_connection(service.address, 60) as client:
        client.sendall(head("delete", "0" * 5000 + "20") + b'{"everything": true}')
        assert client.recv(12).split()[1] == b"200"


def test_too_large_a_request_is_refused_before_it_is_sent(service):
    for sent, status in [
        (head("lookup", 2**27), b"413"),
        (head("store", 2**40), b"413"),
        (head("store", 2**30) + line(LAYOUT, TOKENS), b"400"),
        (b"GET / HTTP/1.1\r\nA: " + b"a" * 2**17, b"400"),
    ]:
        with socket.create_connection(service.address, 60) as client:
            client.sendall(sent)
            assert client.recv(12).split()[1] == status
    endless = (b" " * 2**20 for _ in range(5))
    assert service.http().post("/v1/cache/lookup", content=endless).status_code == 413
    assert service.http().post("/v1/cache/lookup", json=dict.fromkeys(range(20_000))).status_code == 413


def test_a_put_that_is_too_long_does_no_work_for_the_chunks_that_cannot_fit(monkeypatch):
    monkeypatch.setattr(asking, "CHUNK_BYTES", BLOCK)
    monkeypatch.setattr(raw, "Put", counted := Mock(wraps=raw.Put))
    with serving(host=8 * BLOCK) as service:
        assert put(service.connect(LAYOUT), sequence("a", 100)) == 32
        audit_idle(service.hub.store)
    assert counted.call_count < 20


def test_a_tenant_with_too_many_requests_holds_no_one_else_up(monkeypatch):
    arrived, leave = threading.Barrier(3), threading.Event()
    monkeypatch.setattr("tierkv.store.store.Store.flush", lambda _: (arrived.wait(60), leave.wait(120)))
    with serving(max_requests=1, **with_keys()) as service, ThreadPoolExecutor() as pool, contextlib.ExitStack() as end:
        end.callback(leave.set)
        slow = [pool.submit(service.http(who).post, "/v1/cache/flush") for who in ("acme", "admin")]
        arrived.wait(60)
        assert [service.http(who).get("/v1/cache/pins").status_code for who in ("acme", "globex")] == [429, 200]
        leave.set()
        assert [one.result().status_code for one in slow] == [200, 200]


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "https://example.com"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}, {"Host": "example.com"}],
)
def test_a_web_page_cannot_drive_a_service_with_no_keys(service, headers):
    put(service.connect(LAYOUT), TOKENS)
    assert service.http().post("/v1/cache/delete", json={"everything": True}, headers=headers).status_code == 403
    own = {"Origin": service.url, "Sec-Fetch-Site": "same-origin"}
    assert service.http().post("/v1/cache/delete", json={"everything": True}, headers=own).json() == {"blocks": 2}


def holds_nothing(hub):
    """False while a chunk is being read, which the load may still do before the socket is full."""
    with hub.core.lock:
        if idle := not any(hub.core.directory.index.holds):
            audit_idle(hub.store)
        return idle


@pytest.mark.parametrize("vanishes", [True, False], ids=["vanishes", "stalls"])
def test_a_client_that_stops_in_mid_transfer_leaves_nothing_behind(vanishes):
    tokens, other = list(range(24 * 64)), list(range(1, 24 * 64 + 1))
    with serving(host="64MiB", stall_seconds=60 if vanishes else 0.5) as service, contextlib.ExitStack() as stack:
        kv = torch.zeros(LARGE.groups[0].shape(len(tokens)), dtype=torch.bfloat16)
        assert service.hub.open_for_gateway(LARGE).put(tokens, kv) == len(tokens)
        load, store, state = line(LARGE, tokens), line(LARGE, other), service.server.server_state
        for sent in (
            b"",
            b"POST /v1/cache/lo",
            head("load", len(load)) + load,
            head("store", len(store) + kv.nbytes) + store + bytes(9 * 2**20),
        ):
            stack.enter_context(socket.create_connection(service.address, 60)).sendall(sent)
        wait_for(lambda: service.hub.store.stats().stored_blocks == 32 and service.hub.store.stats().hit_tokens)
        wait_for(lambda: holds_nothing(service.hub))
        if vanishes:
            stack.close()
        wait_for(lambda: not state.connections and not state.tasks)
        wait_for(lambda: holds_nothing(service.hub))
