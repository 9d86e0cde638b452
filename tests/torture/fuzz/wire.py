"""Targets for what travels between the service and its clients. Nothing here listens on a port, or connects to one."""

import asyncio
import contextlib
import json
import socket
import struct
from functools import partial

import numpy as np
import torch

from tests.support.audit import audit_idle
from tests.support.kv import BLOCK, HYBRID, LAYOUT, kv_for, sequence
from tests.support.service import question
from tierkv import InputError, Sliding
from tierkv.client.pages import RemotePages
from tierkv.client.transport import Transport
from tierkv.client.wire import BINARY, ROOT, layout_to_json
from tierkv.service.app import make_app
from tierkv.service.hub import Hub
from tierkv.service.settings import parse
from tierkv.store.archive import Frames

_TOKENS = sequence("wire", 2)
_HYBRID_BYTES = sum(4 // group.block_tokens * group.block_bytes for group in HYBRID.groups)


class _Service:
    def __init__(self):
        settings = parse({"host": "1MiB", "timeout": 1})
        self.hub = Hub(settings.service, settings.store, None)
        self._app, self._loop = make_app(self.hub, settings.service), asyncio.new_event_loop()

    def ask(self, method, route, body, kind=BINARY):
        """Returns the headers and the body of the answer. A refusal is an InputError."""
        sent, pieces = [], [body[:100], body[100:]]
        headers = [(b"content-type", kind.encode()), *[(b"content-length", b"%d" % len(body))] * (len(body) % 2)]
        scope = {"type": "http", "method": method, "path": ROOT + route, "headers": headers, "query_string": b""}

        async def receive():
            if not pieces:
                await asyncio.Future()
            return {"type": "http.request", "body": pieces.pop(0), "more_body": bool(pieces)}

        async def send(message):
            sent.append(message)

        self._loop.run_until_complete(self._app(scope | {"state": {}}, receive, send))
        answer = b"".join(message.get("body", b"") for message in sent)
        assert sent[0]["status"] < 500, answer
        if sent[0]["status"] != 200:
            raise InputError(json.loads(answer)["error"]["message"])
        return sent[0]["headers"], answer


def _requests():
    """In an order in which each succeeds."""
    asked, ids = partial(question, LAYOUT, _TOKENS), np.array(_TOKENS, "<u4").tobytes()
    pages = {"layout": layout_to_json(LAYOUT), "group": 0, "names": ["a", "b"]}
    for method, route, head, data in [
        ("POST", "/store", asked(blocks=[[[0, 2]]], priority="low", prompt_tokens=4, timeout=0.5), bytes(2 * BLOCK)),
        ("POST", "/store", question(HYBRID, _TOKENS[:4], tenant="t"), bytes(_HYBRID_BYTES)),
        ("POST", "/lookup", asked(tenant="t", adapter="a", media={"3": "00ff"}, probe=True), b""),
        ("POST", "/load", asked(limit=8, have=0) | {"tokens": 8}, ids),
        ("POST", "/load", question(HYBRID, _TOKENS[:4], tenant="t"), b""),
        ("POST", "/explain", asked(), b""),
        ("POST", "/prefetch", asked(wait=True), b""),
        ("POST", "/demote", asked(to="host"), b""),
        ("POST", "/pins", asked(id="p", tier="host", expiry={"sliding": 60}), b""),
        ("POST", "/pins", asked(id="q", expiry={"until": "2999-01-01T00:00:00Z"}), b""),
        ("PATCH", "/pins/p", {"expiry": {"until": "2999-01-01T00:00:00"}}, b""),
        ("GET", "/pins", {}, b""),
        ("GET", "/stats", {}, b""),
        ("POST", "/pages/store", pages | {"after": None, "linked": True}, bytes(2 * BLOCK)),
        ("POST", "/pages/lookup", pages, b""),
        ("POST", "/pages/load", pages, b""),
        ("POST", "/export", {"everything": True}, b""),
        ("POST", "/delete", {"model": "other", "tenant": "t"}, b""),
    ]:
        yield method, route, json.dumps(head).encode() + b"\n" + data


def requests(_):
    """The first byte chooses the route and the type of the body."""
    service, sound = _Service(), list(_requests())

    def attempt(data):
        number = sum(data[:1])
        service.ask(*sound[number % len(sound)][:2], data[1:], BINARY if number < 128 else "application/json")

    return [bytes([number]) + body for number, (*_, body) in enumerate(sound)], attempt


def archives(_):
    """An archive as it is or, if it does not start as one, its frames' contents, which are given sound checksums."""
    service = _Service()
    archive = {route: service.ask(method, route, body) for method, route, body in _requests()}["/export"][1]
    contents, rest = [], archive[len(Frames.new(None).head) :]
    while rest:
        (length,) = struct.unpack_from("<I", rest)
        contents.append(rest[4 : 4 + length - 8])
        rest = rest[4 + length :]

    def attempt(data):
        if not data.startswith(b"tierkv"):
            frames = Frames.new(None)
            data = frames.head + b"".join(map(frames._wrap, data.split(b"NEXT")))
        service.hub.core.delete(None)
        service.ask("POST", "/import", data)
        for request in list(_requests())[3:5]:
            service.ask(*request)
        audit_idle(service.hub.store)

    return [archive, b"NEXT".join(contents), b"NEXT".join([*contents[:2], b""])], attempt


def _is_count(value, most):
    return type(value) is int and 0 <= value <= most


def _is_hit(hit):
    return _is_count(hit.tokens, len(_TOKENS)) and all(_is_count(count, 2**63) for count in hit.by_tier.values())


def answers(_):
    """The first byte chooses the call, and the rest is its answer. A call that may miss must give a sane result."""
    service, kv, page = _Service(), kv_for(_TOKENS), torch.zeros(BLOCK, dtype=torch.uint8)
    given = {}
    for method, route, body in _requests():
        given.setdefault(route if method != "GET" else f"GET {route}", service.ask(method, route, body))
    may_miss = {
        "/lookup": lambda store: _is_hit(store.lookup(_TOKENS)),
        "/prefetch": lambda store: _is_hit(store.prefetch(_TOKENS)),
        "/load": lambda store: _is_hit(loaded := store.load(_TOKENS)) and loaded.kv.shape[2] == loaded.tokens,
        "/store": lambda store: _is_count(store.put(_TOKENS, kv), len(_TOKENS)),
        "/pages/lookup": lambda store: list(map(type, store.has_pages(0, "ab"))) == [bool, bool],
        "/pages/load": lambda store: _is_count(store.get_pages(0, "ab", [page, page]), 2),
        "/pages/store": lambda store: _is_count(store.put_pages(0, "ab", [page, page]), 2),
    }
    may_raise = {
        "/explain": lambda store: str(store.explain(_TOKENS)),
        "/pins": lambda store: store.pin(_TOKENS, Sliding(60)),
        "/pins/p": lambda store: store.extend_pin("p", None),
        "GET /pins": lambda store: store.pins() is not None,
        "GET /stats": lambda store: store.stats(),
        "/delete": lambda store: _is_count(store.delete(tenant="t"), 2**63),
    }
    calls, seeds = may_miss | may_raise, []
    for number, route in enumerate(calls):
        headers = b"".join(b"%s: %s\r\n" % pair for pair in given[route][0] if pair[0] != b"content-length")
        seeds.append(b"%cHTTP/1.1 200 OK\r\n%scontent-length: ?\r\n\r\n%s" % (number, headers, given[route][1]))
    seeds.append(b'\0HTTP/1.1 503 No\r\n\r\n{"error": {"type": "ServiceError", "message": "busy"}}')
    seeds.append(b"\2HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\n{}\r\n0\r\n\r\n")
    seeds.append(b"\5" + seeds[-1][1:])
    seeds.append(b"\0" + seeds[-1][1:])

    def attempt(data):
        answer = data[1:].replace(b": ?\r", b": %d\r" % len(data.partition(b"\r\n\r\n")[2]), 1)
        transport, (ours, theirs) = Transport("http://localhost", "", 1), socket.socketpair()
        transport._connect = lambda _: ours
        with ours, theirs, contextlib.closing(RemotePages(transport, LAYOUT)) as store:
            theirs.sendall(answer)
            theirs.shutdown(socket.SHUT_WR)
            assert list(calls.values())[sum(data[:1]) % len(calls)](store), "the result makes no sense"

    return seeds, attempt
