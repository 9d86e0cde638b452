"""The response cache before vLLM. It keeps vLLM's own answers, so each API has entries of its own."""

import asyncio
import json
import secrets
from typing import TYPE_CHECKING

from fastapi import Request, Response

from tierkv.responses import streams
from tierkv.responses.exchange import MARK, Exchange, Recording
from tierkv.service.gateway import connection
from tierkv.service.gateway.agents import Json
from tierkv.service.gateway.chat import Change, Reply, Usage
from tierkv.service.gateway.explaining import RECALLED
from tierkv.service.gateway.meter import Meter
from tierkv.service.gateway.upstream.asked import Asked
from tierkv.service.gateway.upstream.dialects import merge

if TYPE_CHECKING:
    from tierkv.service.gateway.recall import Recall

_DECIDE_NOTHING = ("diagnostics", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control")


def respond(asked: Asked, whole: Json, headers: dict[str, str]) -> Response:
    """A whole answer, as a stream if the client asked for one."""
    if asked.stream and (asked.warms or MARK in whole):
        body, kind = streams.replay(whole, asked.options.stream_options.include_usage), "text/event-stream"
    else:
        body, kind = json.dumps(whole, separators=(",", ":")).encode(), "application/json"
    return Response(body, headers=headers | {"content-type": kind})


class Recalled:
    """One request's dealings with the cache. With no `recall` it has none."""

    def __init__(self, recall: "Recall | None", request: Request, asked: Asked) -> None:
        may_recall, may_remember = connection.may_recall_and_remember(request)
        self._asked, self._exchange, self._recording = asked, None, Recording()
        if recall and may_remember:
            body = {name: value for name, value in asked.body.items() if name not in _DECIDE_NOTHING}
            body |= {
                MARK: [asked.path, recall.model],
                "stream": asked.stream,
                "stream_options": {"include_usage": True},
            }
            self._exchange = Exchange(recall.cache, asked.caller.tenant, body, refresh=not may_recall)

    async def find(self, meter: Meter, change: Change | None) -> Response | None:
        if not (self._exchange and (whole := await asyncio.to_thread(self._exchange.find))):
            return None
        asked, dialect = self._asked, self._asked.dialect
        prompt, _, output = dialect.read(whole["usage"])
        meter.add_spared(asked.caller.tenant, Usage(prompt, output=output))
        whole |= {"id": dialect.api.ID_PREFIX + secrets.token_hex(12), "usage": {}, "kv_transfer_params": None}
        merge(whole["usage"], dialect.write(Usage()))
        notes = {"cache": RECALLED} if asked.options.tierkv.explain else {}
        extras = dialect.api.extras(Reply("", "", 0, Usage(), change=change and Change(change.what), notes=notes))
        return respond(asked, whole | extras, {})

    async def keep(self, body: bytes) -> None:
        if self._exchange:
            await asyncio.to_thread(self._exchange.keep_body, body)

    async def record(self, received: bytes) -> None:
        if self._exchange and self._recording.completes(received):
            await self.keep(bytes(self._recording.body))
