"""How many requests a bucket gets, and what becomes of those that fail."""

import itertools

import pytest

from tests.remote.proxies import S3Front
from tests.remote.test_secrets import NEW, OLD
from tests.remote.test_sharing import A, share
from tests.support.kv import HYBRID, LAYOUT, load, put, sequence
from tests.support.waiting import Gate, wait_for
from tierkv import RemoteError
from tierkv.remote.presence import Presence

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("quick_retries")]


@pytest.fixture
def front(s3):
    with S3Front(s3) as front:
        yield front


@pytest.fixture
def settings(front, space):
    return {"remote": front.url(space), "host": "1MiB", "timeout": 200}


@pytest.mark.parametrize(("loads", "heads"), [(False, 20), (True, 78)])
def test_a_chat_asks_at_most_once_for_each_block_that_it_writes(cpu, settings, front, loads, heads):
    store, chat = cpu.open(LAYOUT, **settings), sequence("chat", 80)
    front.requests.clear()
    for turn in range(1, 21):
        if loads:
            assert load(store, chat[: 16 * turn]).tokens == 16 * turn - 16
            store.flush()
        put(store, chat[: 16 * turn])
        store.flush()
    assert front.requests == {"HEAD": heads, "PUT": 80}
    reader = cpu.open(LAYOUT, **settings)
    front.requests.clear()
    assert load(reader, chat).tokens == 320
    put(reader, sequence("more", 2, after=chat))
    reader.flush()
    assert front.requests == {"HEAD": 81, "GET": 80, "PUT": 2}


def test_what_another_store_wrote_is_not_written_again(cpu, settings, front):
    share(cpu, settings, A, layout=HYBRID)
    written = front.requests["PUT"]
    share(cpu, settings, A, layout=HYBRID)
    assert front.requests["PUT"] == written > 6


@pytest.mark.parametrize("loss", ["own deletion", "another's deletion", "expiry of the head", "a gap, an hour ago"])
def test_a_put_writes_again_what_it_wrote_before_and_the_bucket_has_lost(cpu, settings, s3, space, loss):
    store, names = cpu.open(LAYOUT, **settings), []
    for blocks in range(1, 7):
        put(store, A[: 4 * blocks])
        store.flush()
        names += s3.objects(space).keys() - set(names)
    if "deletion" in loss:
        (store if loss == "own deletion" else cpu.open(LAYOUT, **settings)).delete(A[:12])
    elif "head" in loss:
        s3.remove(names[0])
    else:
        s3.remove(names[3])
        store._core.remote._link.below._presence._turn._start -= 3600
    put(store, sequence("more", 1, after=A) if loss == "own deletion" else A)
    store.flush()
    assert s3.objects(space).keys() >= set(names)


def test_an_answer_from_before_a_deletion_is_not_believed_after_it(cpu, settings, s3, space, monkeypatch):
    share(cpu, settings, A[:4])
    store, gate = cpu.open(LAYOUT, **settings), Gate(monkeypatch, Presence, "note")
    put(store, A[:4])
    gate.wait_for_arrival()
    store.delete(everything=True)
    gate.open()
    put(store, A)
    store.flush()
    assert len(s3.objects(space)) == 6


@pytest.mark.parametrize("fault", ["reset", "cut", 500, 503, 429])
def test_a_request_that_fails_is_tried_again_and_costs_no_hit(cpu, settings, front, fault):
    writer, reader = cpu.open(LAYOUT, **settings), cpu.open(LAYOUT, **settings)
    counts = {method: itertools.count() for method in (["GET"] if fault == "cut" else ["GET", "HEAD", "PUT", "POST"])}
    front.fault = lambda method: fault if method in counts and not next(counts[method]) else None
    put(writer, A)
    writer.flush()
    assert (load(reader, A).tokens, writer.delete(A)) == (24, 6)
    assert [next(count) > 1 for count in counts.values()] == [True] * len(counts)
    assert [(s.remote_errors, s.damaged_blocks) for s in (writer.stats(), reader.stats())] == [(0, 0)] * 2


def test_a_bucket_that_throttles_everything_gives_misses_and_then_gets_the_writes(cpu, settings, front, s3, space):
    share(cpu, settings, A)
    store = cpu.open(LAYOUT, **settings | {"timeout": 2})
    front.fault = lambda method: 503
    assert (load(store, A).tokens, put(store, sequence("b", 3))) == (0, 12)
    wait_for(lambda: store.stats().remote_errors)
    front.fault = lambda method: None
    wait_for(lambda: load(store, A).tokens == 24 and len(s3.objects(space)) == 9)


def test_a_bucket_that_may_only_be_read_serves_even_a_store_with_a_new_key(cpu, settings, front):
    share(cpu, settings | {"encryption_keys": OLD}, A)
    front.fault = lambda method: 403 if method in ("PUT", "POST") else None
    with cpu.open(LAYOUT, **settings, encryption_keys=[NEW, OLD]) as store:
        assert load(store, A).tokens == 24
        with pytest.raises(RemoteError, match="AccessDenied"):
            store.delete(A)
