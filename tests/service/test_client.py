"""`tierkv.connect` beyond the contract suite: the other methods, long transfers, and a service that fails."""

import inspect
import socket
import threading
from datetime import UTC, datetime, timedelta

import pytest
import torch

import tierkv
from tests.support.kv import HYBRID, LAYOUT, RECURRENT, WINDOWED, kv_for, load, put, sequence, tiers
from tests.support.service import serving
from tests.support.waiting import Gate, wait_for
from tierkv import ClosedError, ConfigError, InputError, KVStore, Layout, PinError, Reason, ServiceError, Sliding, Until
from tierkv.client.front import FrontStore
from tierkv.client.pages import RemotePages
from tierkv.client.store import RemoteStore
from tierkv.client.transport import Transport
from tierkv.keys import KeyMaker
from tierkv.service.buffers import Buffers
from tierkv.service.routes import asking
from tierkv.store.raw import RawStore


def test_it_has_every_method_of_a_store():
    public = [name for name, _ in inspect.getmembers(KVStore, inspect.isfunction) if not name.startswith("_")]
    assert [name for name in public if not hasattr(RemoteStore, name)] == []


def test_pins_are_made_extended_listed_and_released(service):
    store, tokens, end = service.connect(LAYOUT), sequence("a", 3), datetime.now(UTC) + timedelta(hours=1)
    with pytest.raises(PinError, match="Only 0 of the 12"):
        store.pin(tokens)
    put(store, tokens)
    pin = store.pin(tokens, Sliding(300), pin_id="mine")
    assert (pin.id, pin.tokens, pin.tier, pin.expiry) == ("mine", 12, "host", Sliding(300))
    assert store.extend_pin("mine", Until(end)).expires_at == end
    assert store.pins() == [store.get_pin("mine")]
    store.unpin("mine")
    for unknown in ("mine", "a/b", "..", "é?#"):
        with pytest.raises(PinError, match="no pin"):
            store.get_pin(unknown)


def test_blocks_move_are_explained_and_deleted(service):
    store, tokens = service.connect(LAYOUT), sequence("a", 3)
    put(store, tokens, media={0: "cat"})
    assert [store.lookup(tokens, media=media).tokens for media in ({0: b"cat"}, {0: "dog"}, None)] == [12, 0, 0]
    put(store, tokens)
    store.demote(tokens)
    store.flush()
    assert tiers(store.lookup(tokens)) == {"disk": 12}
    assert tiers(store.prefetch(tokens, wait=True)) == {"host": 12}
    assert store.explain(sequence("b", 1, after=tokens[:4])).reason is Reason.DIVERGES
    assert store.delete(tokens) == 3
    assert (store.explain(tokens).reason, bool(store.explain(tokens).when)) == (Reason.DELETED, True)
    assert store.delete(model=LAYOUT.model) == 3
    with pytest.raises(InputError, match="Say what to delete"):
        store.delete()
    with pytest.raises(InputError, match="cannot be sent"):
        store.demote(tokens, to=torch.device("cpu"))
    store.close()
    with pytest.raises(ClosedError):
        store.lookup(tokens)


@pytest.mark.parametrize("retention", [None, 0])
def test_several_models_travel_in_many_chunks_and_hit_as_in_a_store(tmp_path, monkeypatch, retention):
    monkeypatch.setattr(asking, "CHUNK_BYTES", 1500)
    tokens = [*sequence("a", 9), 1]
    settings = {"retention": retention, "keep_unretained": False}
    with serving(path=tmp_path, disk="8MiB", **settings) as service:
        for layout in (LAYOUT, HYBRID, WINDOWED, RECURRENT):
            with KVStore(layout, host="1MiB", **settings) as own:
                results = [
                    (put(store, tokens, prompt_tokens=20), [load(store, tokens[:n]).tokens for n in (37, 30, 20, 3)])
                    for store in (own, service.connect(layout))
                ]
            assert results[0] == results[1]
            assert max(results[1][1]) >= 20


@pytest.mark.parametrize(("layout", "kept"), [(LAYOUT, 8), (HYBRID, 0)])
def test_a_block_lost_in_mid_transfer_shortens_the_hit(service, monkeypatch, layout, kept):
    store, tokens, read = service.connect(layout), sequence("a", 6), RawStore.read
    put(store, tokens)
    monkeypatch.setattr(asking, "CHUNK_BYTES", 1)

    def deleting(self, prefix, places, out):
        if places[0].end > 8:
            self.delete(tokens[:12])
        return read(self, prefix, places, out)

    monkeypatch.setattr(RawStore, "read", deleting)
    loaded = load(store, tokens)
    assert (loaded.tokens, sum(loaded.by_tier.values())) == (kept, kept)


def test_pages_named_by_an_engine_come_back(service):
    pages = RemotePages(Transport(service.url, None, 60), LAYOUT)
    data = [kv_for(sequence(name, 1)) for name in "ab"]
    assert pages.put_pages(0, ["a", "b"], data) == 2
    assert pages.has_pages(0, ["a", "x", "b"]) == [True, False, True]
    out = [torch.zeros_like(data[0]) for _ in range(3)]
    assert pages.get_pages(0, ["b", "x", "a"], out) == 1
    assert torch.equal(out[0], data[1])
    pages.close()


def test_a_service_that_is_gone_gives_misses_until_it_is_back(tmp_path):
    tokens = sequence("a", 3)
    with serving(path=tmp_path) as first:
        store = tierkv.connect(first.url, LAYOUT, timeout=30)
        put(store, tokens)
    assert (store.lookup(tokens).tokens, load(store, tokens).tokens, put(store, tokens)) == (0, 0, 0)
    for promise in (store.flush, store.pins, lambda: store.pin(tokens), lambda: store.delete(tokens)):
        with pytest.raises(ServiceError, match=first.url):
            promise()
    with store, serving(path=tmp_path, port=first.address[1]):
        wait_for(lambda: store.lookup(tokens).tokens)
        assert tiers(load(store, tokens)) == {"disk": 12}


def test_a_service_that_hangs_gives_a_miss(service, monkeypatch):
    store, tokens = service.connect(LAYOUT), sequence("a", 3)
    put(store, tokens)
    store._transport.timeout, gate = 0.05, Gate(monkeypatch, RawStore, "read")
    assert load(store, tokens).tokens == 0
    assert store._transport._pause, "the next call would wait as long"
    gate.wait_for_arrival()
    gate.open()
    # The service must end the read that its client gave up.
    wait_for(lambda: not service.server.server_state.tasks and not any(service.hub.store._core.directory.index.holds))


_NOT_ANSWERS = (b"<p", b'{"a":1}', b"12", b'{"tokens":8,"by_tier":{}}', b'{"tokens":"4","by_tier":1}', b"[" * 4096)


@pytest.mark.parametrize(
    "answer",
    [b"SSH-2.0\r\n", *(b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + body for body in _NOT_ANSWERS)],
    ids=range(1 + len(_NOT_ANSWERS)),
)
def test_another_program_on_the_port_gives_misses(answer):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def serve():
            for _ in range(5):
                with listener.accept()[0] as client:
                    client.recv(2**16)
                    client.sendall(answer)

        threading.Thread(target=serve, daemon=True).start()
        with tierkv.connect(f"http://127.0.0.1:{listener.getsockname()[1]}", LAYOUT) as store:
            for call in (store.lookup, store.load):
                store._transport._retry_at = 0
                assert call(sequence("a", 1)).tokens == 0
            with pytest.raises(ServiceError):
                store.stats()
            store._transport._retry_at = 0
            page = torch.zeros(LAYOUT.block_bytes, dtype=torch.uint8)
            assert RemotePages(store._transport, LAYOUT).get_pages(0, ["a"], [page]) == 0


def test_mistakes_are_errors_at_connect(shared):
    with pytest.raises(ServiceError, match="needs an API key"):
        shared.connect(LAYOUT)
    with pytest.raises(ConfigError, match="max_block"):
        shared.connect(Layout("m", layers=80, kv_heads=8, head_dim=128), "acme")
    for url in ("127.0.0.1:8000", "http://user:key@127.0.0.1", "http://127.0.0.1:x"):
        with pytest.raises(ConfigError, match="must be like"):
            tierkv.connect(url, LAYOUT)


@pytest.mark.parametrize("kept", [1280, 256])
def test_long_runs_go_straight_into_the_callers_tensor_and_nowhere_else(monkeypatch, kept):
    layout, tokens, read = Layout("wide", layers=9, kv_heads=4, head_dim=64), list(range(1280)), RawStore.read
    kv = torch.randn(layout.groups[0].shape(1280), dtype=torch.bfloat16)
    room = torch.ones(10, 2, 1300, 4, 64, dtype=torch.bfloat16)
    monkeypatch.setattr(
        RawStore, "read", lambda *args: read(*args)[: None if kept == 1280 else 4 * layout.block_bytes + 99_999]
    )
    with serving(host="32MiB") as service:
        store = service.connect(layout)
        store.put(tokens, kv)
        for _ in range(2):
            assert torch.equal(store.get(tokens, out=room[1:, :, 7:]), kv[:, :, :kept])
    room[1:, :, 7:1287] = 1
    assert bool((room == 1).all())


def test_a_buffer_is_not_lent_again_while_any_view_of_it_lives():
    buffers = Buffers()
    first = buffers.take(2**20)
    address, view = first.ctypes.data, first[8:].data[8:]
    del first
    assert (second := buffers.take(2**20)).ctypes.data != address
    del view
    assert buffers.take(2**21).ctypes.data == address != second.ctypes.data


@pytest.mark.parametrize("is_engine", [False, True])
def test_what_the_service_declines_is_stored_for_a_pin(monkeypatch, is_engine):
    monkeypatch.setattr(asking, "CHUNK_BYTES", 2 * LAYOUT.block_bytes)
    with (
        serving(host=10 * LAYOUT.block_bytes, admission="learned") as service,
        FrontStore(LAYOUT, service.url, host="1MiB", timeout=60) if is_engine else service.connect(LAYOUT) as store,
    ):
        own, loop = KVStore(LAYOUT, _core=service.hub.core), [sequence(f"{n}", 4) for n in range(12)]
        for tokens in loop * 14:
            put(own, tokens)
        for tokens in loop:
            put(store, tokens)
            store.flush()
            if not own.lookup(tokens).tokens:
                break
        assert own.explain(tokens).reason is Reason.DECLINED
        assert is_engine or put(store, tokens, admission="all") == 16
        assert store.pin(tokens).tokens == 16


def test_a_put_of_several_chunks_is_one_request_to_the_order_of_eviction(service, monkeypatch):
    monkeypatch.setattr(asking, "CHUNK_BYTES", 1)
    store, placement, head = service.connect(LAYOUT), service.hub.core.directory.placement, sequence("head", 1)
    for name in "ab":
        put(store, sequence(name, 3, after=head), ending="stop")
    keys = KeyMaker(LAYOUT).prefix(sequence("b", 3, after=head)).anchor.keys
    shared, *_, own = labels = [placement.history.labels[placement.index.blocks[key]] for key in keys]
    assert (placement.history.reuse.now, labels, shared != own) == (2, [shared, *[own] * 3], True)
    assert placement.history._endings._counts == {"stop": 2}
