"""A paged engine with the URL of a service in place of a folder."""

import contextlib
import threading

import pytest

from tests.paged.test_paged import TOKENS, Ranks
from tests.support.audit import audit_idle
from tests.support.kv import BLOCK, HYBRID, LAYOUT, RECURRENT, WINDOWED, load, put, sequence, tiers
from tests.support.servers import HOST, Tierkv, free_ports
from tests.support.service import KEYS, serving, with_keys
from tests.support.waiting import wait_for
from tierkv import ConfigError, PinError, RemoteError, Sliding
from tierkv.client.below import Service
from tierkv.client.front import FrontStore
from tierkv.core import remote_link, remote_writes
from tierkv.service.routes import asking
from tierkv.store.raw import RawStore

A, PATIENT = sequence("a", 6), {"timeout": 200}


@pytest.fixture(autouse=True)
def short_waves_and_quick_retries(monkeypatch):
    monkeypatch.setattr(remote_link, "_WAVE_BLOCKS", 2)
    for module in (remote_link, remote_writes):
        monkeypatch.setattr(module, "RETRY_SECONDS", 0.1)


@pytest.fixture
def service():
    with serving() as reached:
        yield reached


@contextlib.contextmanager
def front(url, layout=LAYOUT, **settings):
    with FrontStore(layout, url, **{"host": "1MiB"} | PATIENT | settings) as store:
        yield store
        audit_idle(store)


@pytest.mark.parametrize("have", [0, 12])
def test_an_engine_loads_what_another_saved(cpu, service, have):
    first, second = (Ranks(cpu, 2, service.url, **PATIENT) for _ in range(2))
    first.save()
    first.close()
    assert second.load(have) == 48
    assert second.cache.store.stats().tiers["remote"].hit_tokens == 48 - have
    assert service.hub.store.stats().hit_tokens == 48
    second.close()


@pytest.mark.parametrize("layout", [LAYOUT, HYBRID, WINDOWED, RECURRENT], ids=lambda layout: layout.model)
def test_the_service_files_each_block_where_any_client_finds_it(service, layout):
    scope, client, b = {"tenant": "t", "adapter": "a", "media": {5: "image"}}, service.connect(layout), sequence("b", 7)
    with front(service.url, layout) as store:
        put(store, A, **scope)
    put(client, b)
    assert (load(client, A, **scope).tokens, client.lookup(A).tokens) == (24, 0)
    with front(service.url, layout) as store:
        put(store, b[:8])
        assert [load(store, A, **scope).tokens, load(store, b).tokens] == [24, 28]
        assert store.stats().remote_errors == 0


def test_only_what_the_service_lacks_is_sent_and_only_what_the_engine_lacks_is_fetched(service, monkeypatch):
    put(service.connect(LAYOUT), A[:16])
    sent, write = [], Service.write
    monkeypatch.setattr(Service, "write", lambda *given: sent.extend(s.end for s, *_ in given[2]) or write(*given))
    with front(service.url) as store:
        put(store, A)
    with front(service.url, host=5 * BLOCK) as store:
        put(store, A[:8])
        assert tiers(load(store, A)) == {"host": 8, "remote": 12}
    assert (sent, service.hub.store.stats().hit_tokens) == ([20, 24], 12)


@pytest.mark.parametrize(
    ("layout", "fault", "hits"), [(LAYOUT, "cut", {12}), (HYBRID, "cut", {0}), (LAYOUT, "hang", {8, 12})]
)
def test_an_answer_that_stops_in_mid_load_gives_a_shorter_hit(service, monkeypatch, layout, fault, hits):
    """The wave that hangs counts in part if its socket times out before the load does."""
    put(service.connect(layout), A)
    read, over = RawStore.read, threading.Event()

    def failing(self, prefix, places, out):
        if places[0].end > 12 and fault == "hang":
            over.wait(60)
        return read(self, prefix, places if places[0].end <= 12 else [], out)

    with front(service.url, layout, timeout=2 if fault == "hang" else 200) as store:
        with monkeypatch.context() as patch:
            patch.setattr(asking, "CHUNK_BYTES", 1)
            patch.setattr(RawStore, "read", failing)
            wait_for(lambda: load(store, A).tokens or 0 in hits)  # A busy machine may miss a short deadline.
            assert store.stats().tiers["remote"].hit_tokens in hits
        over.set()
        wait_for(lambda: load(store, A).tokens == 24)


def test_pins_and_deletion_are_the_services(service):
    client = service.connect(LAYOUT)
    with front(service.url) as store:
        put(store, A)
        pin = store.pin(A[:16], Sliding(300), pin_id="mine")
    with front(service.url) as store:
        assert [p.id for p in (*client.pins(), *store.pins(), store.get_pin(pin.id))] == ["mine"] * 3
        assert store.extend_pin(pin.id, None).expires_at is None
        store.unpin(pin.id)
        with pytest.raises(PinError):
            client.get_pin(pin.id)
        assert (store.delete(A[:4]), client.lookup(A).tokens) == (6, 0)
        put(client, A, tenant="t")
        assert (store.delete(tenant="t"), client.lookup(A, tenant="t").tokens) == (6, 0)


def test_an_engines_key_keeps_it_to_its_tenant(cpu, monkeypatch):
    with serving(**with_keys()) as service:
        with pytest.raises(ConfigError, match="TIERKV_API_KEY"):
            Ranks(cpu, 1, service.url, api_key="not-a-key", **PATIENT)
        monkeypatch.setenv("TIERKV_API_KEY", KEYS["acme"])
        engines = [Ranks(cpu, 1, service.url, api_key=key, **PATIENT) for key in (None, KEYS["globex"], KEYS["acme"])]
        engines[0].save()
        engines[0].cache.store.flush()
        assert [engine.load() for engine in engines[1:]] == [0, 48]
        for engine in engines:
            engine.close()


def test_a_layout_that_the_service_cannot_take_is_an_error_at_the_start(cpu):
    with serving(max_block=64) as service, pytest.raises(ConfigError, match="max_block"):
        Ranks(cpu, 1, service.url, **PATIENT)


@pytest.mark.parametrize(
    ("path", "settings", "words"),
    [
        ("http://127.0.0.1:1", {"encryption_keys": "11" * 32}, "encryption_keys would do nothing"),
        ("http://127.0.0.1:1", {"disk": "1GiB"}, "disk would do nothing"),
        ("http://127.0.0.1:1", {"api_kye": "x"}, "Did you mean 'api_key'"),
        ("http://key@127.0.0.1:1", {}, "Give a key as api_key"),
        (None, {"api_key": "x"}, "api_key is for a service"),
    ],
)
def test_settings_that_cannot_act_are_refused(cpu, path, settings, words):
    with pytest.raises(ConfigError, match=words):
        Ranks(cpu, 1, path, **settings)


def test_an_engine_starts_before_its_service_and_its_writes_wait(cpu):
    [port] = free_ports(1)
    first, second = (Ranks(cpu, 1, f"http://{HOST}:{port}", **PATIENT) for _ in range(2))
    first.save()
    assert second.load() == 0
    with pytest.raises(RemoteError, match="service at"):
        first.cache.store.flush()
    with serving(port=port):
        first.close()
        wait_for(lambda: second.load() == 48)
        second.close()


@pytest.mark.slow
def test_a_service_that_hangs_or_is_killed_after_a_lookup_gives_misses_and_is_used_again(cpu, tmp_path):
    with Tierkv(tmp_path) as service:
        first, second = Ranks(cpu, 1, service.url, **PATIENT), Ranks(cpu, 1, service.url, timeout=3)
        first.save()
        first.close()
        with contextlib.closing(Ranks(cpu, 1, service.url, **PATIENT)) as third:
            third.cache.store._service.flush()
            with service.frozen():
                assert second.load() == 0
                assert second.cache.ready(second.cache.open(TOKENS))
            request = third.cache.open(TOKENS)
            wait_for(lambda: third.cache.ready(request))
            service.kill()
            third.cache.load(request, [list(range(13))], third.cache.lookup(request).tokens)
            wait_for(lambda: third.step() or third.cache.loaded() == [(request, 0)])
            service.start()
            wait_for(lambda: third.load() == second.load() == 48)
        second.close()
