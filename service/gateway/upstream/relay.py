"""Takes a request to the server that holds most of its prompt, and that server's answer back."""

import asyncio
import contextlib
import json
import logging
import re
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar
from urllib.parse import quote

import httpx2
from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from tierkv.errors import InputError
from tierkv.keys import digest
from tierkv.service.gateway import connection
from tierkv.service.gateway.agents import Json
from tierkv.service.gateway.chat import RefusedError, Rule, Usage
from tierkv.service.gateway.history import History
from tierkv.service.gateway.meter import Meter
from tierkv.service.gateway.router import Router
from tierkv.service.gateway.upstream.answered import Answered
from tierkv.service.gateway.upstream.asked import Asked, replica_of
from tierkv.service.gateway.upstream.background import Background
from tierkv.service.gateway.upstream.breakpoints import Breakpoint
from tierkv.service.gateway.upstream.recalled import Recalled, respond
from tierkv.service.gateway.upstream.servers import CONNECT_SECONDS, NONSENSE, Servers

if TYPE_CHECKING:
    from tierkv.service.gateway.recall import Recall

_log = logging.getLogger("tierkv")
_SILENT_SECONDS, _WHOLE_SECONDS, _COUNT_SECONDS = 300, 3600, 30
_KEPT_COUNTS = 16_384
_MOST_CHARACTERS_A_TOKEN = 8  # In any ordinary text.
_OWN_HEADERS = re.compile(
    "accept-encoding|authorization|connection|content-(length|encoding)|cookie|date|expect|host|keep-alive|proxy-.*"
    "|server|te|trailer|transfer-encoding|upgrade|x-api-key"
)

Send: TypeAlias = Callable[[Any], object]  # A stream's headers, and then its bytes.
_T = TypeVar("_T")


class _DownError(Exception):
    """The server is at fault, and not the request. `response` is its own account of that, if it is fit for a client."""

    def __init__(self, why: str, response: Response | None = None) -> None:
        super().__init__(why)
        self.response = response


class Upstream:
    def __init__(self, servers: Servers, rule: Rule, meter: Meter, recall: "Recall | None") -> None:
        self._servers, self._rule, self._meter, self._recall = servers, rule, meter, recall
        self._router, self._history, self._counts = Router(len(servers.urls)), History(), OrderedDict[bytes, int]()
        self._has_warned = False
        # No connection is kept: one that a server has just closed for being idle would make it seem to be down.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx2.AsyncClient(headers=servers.headers, limits=limits, trust_env=False)
        self._background = Background(self._client, rule, self._add_usage)

    async def answer(self, request: Request) -> Response:
        path, caller, replicas = request.url.path, request.state.caller, len(self._servers.urls)
        if (named := request.path_params.get("response_id")) is not None:
            await connection.read(request, bytes)
            work = partial(self._pass, request, None, only=replica_of(named, caller, replicas))
        else:
            asked = await connection.read(request, lambda raw: Asked(path, raw, caller, self._servers.template))
            is_count = path.endswith("/count_tokens")
            work = partial(self._pass, request, asked.body) if is_count else partial(self._ask, request, asked)
        events = connection.while_connected(request, work)
        first = await anext(events)  # Up to here, a failure can still have a status of its own.
        return first if isinstance(first, Response) else StreamingResponse(events, headers=first)

    async def cards(self) -> list[Json]:
        """Asked anew, since adapters come and go."""

        async def fetch(replica: int) -> None:
            response = await self._client.get(f"{self._servers.urls[replica]}/v1/models", timeout=CONNECT_SECONDS)
            self._servers.cards = [card | {"id": card["id"]} for card in response.json()["data"]] or self._servers.cards

        with contextlib.suppress(RefusedError):
            await self._on_some_server(fetch)
        return self._servers.cards

    def delete(self, tenants: Iterable[str] | None, count: int) -> int:
        if tenants is None and not count:
            raise InputError(
                "The KV is in the upstream servers, where the gateway can delete only whole tenants. Name just a "
                "tenant, or run `tierkv delete` on the servers' own caches."
            )
        return count + self._servers.delete(tenants or ())

    def close(self) -> None:
        self._servers.close()

    async def _on_some_server(
        self,
        attempt: Callable[[int], Awaitable[_T]],
        keys: Sequence[bytes] = (),
        group: bytes | None = None,
        only: int | None = None,
    ) -> _T | Response:
        """Tries each in turn until one answers."""
        replicas = range(len(self._servers.urls))
        last: Response | None = None
        tried = {replica for replica in replicas if only not in (None, replica)}
        while len(tried) < len(replicas):
            tried.add(replica := self._router.choose(keys, group, tried))
            try:
                return await attempt(replica)
            except (httpx2.HTTPError, _DownError, *NONSENSE) as error:
                self._note_failure(replica, error)
                last = (error.response if isinstance(error, _DownError) else None) or last
            finally:
                self._router.release(replica)
        if last:
            return last
        raise RefusedError("None of the model's servers is answering.", status=503)

    def _note_failure(self, replica: int, error: Exception) -> None:
        _log.warning("The upstream server %s failed: %r", self._servers.shown(replica), error)
        self._router.mark_down(replica)

    def _open(self, replica: int, request: Request, body: Json | None) -> Any:
        seconds = _SILENT_SECONDS if body and body.get("stream") else _WHOLE_SECONDS
        return self._client.stream(
            request.method,
            self._servers.urls[replica] + request.scope["raw_path"].decode("latin-1"),
            params=request.scope["query_string"].decode("latin-1"),
            content=None if body is None else json.dumps(body),
            headers={
                name.encode("latin-1"): value.encode("latin-1")
                for name, value in (_passed(request.headers) | {"content-type": "application/json"}).items()
            },
            timeout=httpx2.Timeout(seconds, connect=CONNECT_SECONDS),
        )

    async def _pass(self, request: Request, body: Json | None, send: Send, only: int | None = None) -> Any:
        """For a call that runs no prompt."""

        async def attempt(replica: int) -> Any:
            async with self._open(replica, request, body) as response:
                if not _is_stream(response):
                    return await _as_it_is(response)
                send(_passed(response.headers))
                with contextlib.suppress(httpx2.HTTPError):
                    async for received in response.aiter_bytes():
                        send(received)
                return b""

        return await self._on_some_server(attempt, only=only)

    async def _ask(self, request: Request, asked: Asked, send: Send) -> Any:
        tenant, key = asked.caller.tenant, asked.options.prompt_cache_key
        change = self._history.compare(tenant, asked.compare_with, asked.texts)
        recalled = Recalled(self._recall if asked.can_be_recalled else None, request, asked)
        if found := await recalled.find(self._meter, change):
            return found

        async def attempt(replica: int) -> Any:
            held = self._router.held(asked.keys) if asked.options.tierkv.explain else []
            answered = Answered(asked, self._rule, held, replica, change)
            outgoing = asked.outgoing(replica)
            try:
                async with self._open(replica, request, outgoing) as response:
                    if not response.is_success:
                        return await _as_it_is(response)
                    self._router.holds(replica, asked.keys if asked.cached else ())
                    if _is_stream(response):
                        return await self._stream(replica, response, asked, answered, recalled, send)
                    whole = answered.whole(body := await response.aread())
                    await recalled.keep(body)
                    return respond(asked, whole, _passed(response.headers))
            except asyncio.CancelledError:  # The client has left, and vLLM may have begun all the same.
                if asked.in_background:
                    answered.id = outgoing["request_id"]
                raise
            finally:
                self._count(replica, asked, answered)

        earlier = asked.body.get("previous_response_id")
        only = None if earlier is None else replica_of(earlier, asked.caller, len(self._servers.urls))
        with self._background.starting(tenant) if asked.in_background else contextlib.nullcontext():
            await self._place_pins(asked)
            return await self._on_some_server(attempt, asked.keys, digest(tenant, key) if key else None, only)

    async def _stream(
        self, replica: int, response: httpx2.Response, asked: Asked, answered: Answered, recalled: Recalled, send: Send
    ) -> bytes:
        has_begun = False
        try:
            async for received in response.aiter_bytes():
                events = answered.feed(received)
                await recalled.record(received)
                if events and not has_begun:
                    send(_passed(response.headers))
                    has_begun = True
                if events:
                    send(events)
            if not answered.has_ended:
                raise _DownError("its answer was cut short")
        except (httpx2.HTTPError, _DownError, *NONSENSE) as error:
            if not has_begun:
                raise
            self._note_failure(replica, error)
            refusal = RefusedError("The model's server failed while it was answering.", status=502)
            return answered.release() + asked.dialect.broken(refusal).encode()
        return answered.release()

    def _count(self, replica: int, asked: Asked, answered: Answered) -> None:
        if not answered.id:
            return
        tenant, usage = asked.caller.tenant, answered.usage
        if asked.in_background and not usage.prompt:
            url = f"{self._servers.urls[replica]}/v1/responses/{quote(answered.id, safe='')}"
            self._background.follow(url, tenant, asked.pins)
        else:
            self._add_usage(tenant, usage)
        self._history.add(tenant, answered.id, asked.texts, self._rule.round(usage.prompt - 1) * asked.cached)
        if answered.has_ended and answered.lacks_hits and not self._has_warned:
            self._has_warned = True
            _log.warning("vLLM reports no hits, so none are counted. Start it with --enable-prompt-tokens-details.")

    def _add_usage(self, tenant: str, usage: Usage) -> None:
        self._meter.add(tenant, usage)
        self._meter.note_lookup(usage.prompt, usage.cached)

    async def _place_pins(self, asked: Asked) -> None:
        """Each breakpoint costs a count by vLLM when it is first seen, unless it ends a long prompt."""
        is_short = asked.characters < self._rule.minimum * _MOST_CHARACTERS_A_TOKEN and "messages" in asked.body
        points = [
            Breakpoint(point.keep, asked.body, 1) if is_short and not point.head else point
            for point in asked.breakpoints
        ]
        places = await asyncio.gather(*(self._length(asked, point.head) for point in points if point.head))
        for point in points:
            if not point.head:
                asked.pins.append((None, point.keep))
            elif (length := places.pop(0)) is None:
                asked.refused_pins.append({"tokens": 0, "message": "vLLM could not count the tokens before it."})
            elif tokens := self._rule.round(length - point.tail):
                asked.pins.append((tokens, point.keep))

    async def _length(self, asked: Asked, head: Json) -> int | None:
        (route, field), content = asked.dialect.count, json.dumps(head)

        async def attempt(replica: int) -> int | None:
            url, headers = self._servers.urls[replica] + route, {"content-type": "application/json"}
            timeout = httpx2.Timeout(_COUNT_SECONDS, connect=CONNECT_SECONDS)
            response = await self._client.post(url, content=content, headers=headers, timeout=timeout)
            return int(response.json()[field]) if response.is_success else None

        key = digest(asked.caller.tenant, route, content)
        if (length := self._counts.pop(key, None)) is None:
            counted = await self._on_some_server(attempt)
            length = counted if isinstance(counted, int) else None
        if length is not None:
            self._counts[key] = length
            if len(self._counts) > _KEPT_COUNTS:
                self._counts.popitem(last=False)
        return length


def _passed(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if not _OWN_HEADERS.fullmatch(name)}


def _is_stream(response: httpx2.Response) -> bool:
    return response.is_success and response.headers.get("content-type", "").startswith("text/event-stream")


async def _as_it_is(response: httpx2.Response) -> Response:
    """Raises if another server might do better."""
    status, passed = response.status_code, Response(await response.aread(), response.status_code)
    passed.headers.update(_passed(response.headers))
    if status == 401:
        raise _DownError("it refuses upstream_key")
    if status == 429 or (status >= 500 and status != 501):
        raise _DownError(f"status {status}: {response.text[:300]}", passed)
    return passed
