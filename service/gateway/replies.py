"""Takes a request to the gateway's own model: the prompt, the reply, the diagnosis of a miss and the meter."""

import asyncio
import dataclasses
import logging
import secrets
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from tierkv.service.gateway import agents, anthropic_api, bodies, connection, openai_api
from tierkv.service.gateway.answer import Answer
from tierkv.service.gateway.chat import Call, Change, Chat, Event, Job, RefusedError, Reply, Usage
from tierkv.service.gateway.explaining import RECALLED, explanation
from tierkv.service.gateway.history import History, Texts
from tierkv.service.gateway.local import Local
from tierkv.service.gateway.meter import Meter

if TYPE_CHECKING:
    from tierkv.service.gateway.recall import Recall

_log = logging.getLogger("tierkv")
_SHOWN_TOKENS = 64
_APIS = {"/v1/chat/completions": openai_api, "/v1/messages": anthropic_api}


class Replies:
    def __init__(self, model: Local, meter: Meter, recall: "Recall | None") -> None:
        self._model, self._meter, self._recall, self._history = model, meter, recall, History()

    async def answer(self, request: Request) -> Response:
        data = await connection.read(request, self._load)
        if request.url.path == "/v1/messages/count_tokens":
            return JSONResponse({"input_tokens": await asyncio.to_thread(self._count, data)})
        if not (api := _APIS.get(request.url.path)):
            message = "This route is served only before vLLM. Use /v1/chat/completions or /v1/messages."
            raise RefusedError(message, status=404)
        recall, remember = connection.may_recall_and_remember(request)
        chat = dataclasses.replace(await asyncio.to_thread(api.read, data), recall=recall, remember=remember)
        make = partial(self._make, chat, request.state.caller.tenant, api.ID_PREFIX)
        events = connection.while_connected(request, make)
        if not chat.stream:
            *_, last = [event async for event in events]
            return JSONResponse(api.write(last))
        first = await anext(events)  # Up to here, a failure can still have a status of its own.
        stream = api.stream(chat, first, events)
        return StreamingResponse(stream, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")

    async def cards(self) -> list[dict[str, Any]]:
        return [{"id": self._model.name, "max_model_len": self._model.context}]

    def delete(self, tenants: Iterable[str] | None, count: int) -> int:
        """Its KV is in the service's own tiers."""
        return count

    def close(self) -> None:
        self._model.close()

    def _load(self, raw: bytes) -> dict[str, Any]:
        data = bodies.load(raw)
        agents.adapt(data, self._model.prompts.one_system)
        return data

    def _count(self, data: dict[str, Any]) -> int:
        chat = anthropic_api.read_prompt(bodies.validate(anthropic_api.CountBody, data))
        bodies.check_model(chat.model, [self._model.name])
        return len(self._model.prompts.encode(chat)[0])

    def _prepare(self, chat: Chat, tenant: str, reply_id: str) -> tuple[Job, Change | None]:
        model, round_down = self._model, self._model.rule.round
        tokens, marks = model.prompts.encode(chat)
        if not tokens:
            raise RefusedError("The prompt is empty.", ("messages",))
        if (room := model.context - len(tokens)) < 1:
            message = f"prompt is too long: {len(tokens)} tokens > {model.context - 1} maximum"
            raise RefusedError(message, ("messages",), code="context_length_exceeded")
        if (token := max(chat.sampling.logit_bias, default=0)) >= model.prompts.vocabulary:
            raise RefusedError(f"The model has no token {token}.", ("logit_bias",))
        # A prompt's last token is always computed, since the answer starts from its logits.
        pins = {(round_down(min(at, len(tokens) - 1)), keep) for at, keep in marks if chat.cached}
        max_tokens = room if chat.max_tokens is None else min(room, chat.max_tokens)
        change = self._history.compare(tenant, chat.compare_with, texts := Texts.of(chat))
        self._history.add(tenant, reply_id, texts, round_down(len(tokens) - 1) * chat.cached)
        return Job(chat, tenant, tokens, max_tokens, sorted(pin for pin in pins if pin[0])), change

    async def _make(self, chat: Chat, tenant: str, id_prefix: str, send: Callable[[Event], object]) -> Event:
        """Sends all of a stream but its end, which it returns. `send` is called from any thread."""
        bodies.check_model(chat.model, [self._model.name])
        blank = Reply(id_prefix + secrets.token_hex(12), self._model.name, int(time.time()), Usage())
        job, change = await asyncio.to_thread(self._prepare, chat, tenant, blank.id)
        recall = self._recall if job.max_tokens else None  # A request for no tokens is there to warm the KV cache.
        if recall and chat.recall and (found := await asyncio.to_thread(recall.find, chat, tenant, blank)):
            return self._replay(job, found, change, send)
        reply = await self._generate(job, blank, change, send)
        if recall and chat.remember:
            await asyncio.to_thread(recall.keep, chat, tenant, reply)
        return reply

    def _replay(self, job: Job, found: Reply, change: Change | None, send: Callable[[Event], object]) -> Reply:
        self._meter.add_spared(job.tenant, found.usage)
        notes = {"cache": RECALLED} if job.chat.explain else {}
        reply = dataclasses.replace(found, usage=Usage(), change=change and Change(change.what), notes=notes)
        for event in (dataclasses.replace(reply, content=(), finish=None, stop_sequence=None), *reply.content):
            send(event)
        return reply

    async def _generate(self, job: Job, blank: Reply, change: Change | None, send: Callable[[Event], object]) -> Reply:
        chat, tenant = job.chat, job.tenant

        def reply(usage: Usage) -> Reply:
            notes = answer.notes | ({"cache": self._explain(job, answer)} if chat.explain else {})
            return dataclasses.replace(blank, usage=usage, change=change and change.given(usage.cached), notes=notes)

        def pass_on(item: Usage | str | Call) -> None:
            send(reply(item) if isinstance(item, Usage) else item)

        answer = Answer(chat, self._model.prompts.calls, pass_on)
        try:
            await self._model.run(job, answer)
        except RefusedError:
            raise
        except Exception:
            _log.exception("The model failed on a request of tenant %r.", tenant)
            raise RefusedError("The model failed on this request. The server's log says why.", status=500) from None
        finally:
            if answer.usage:
                self._meter.add(tenant, answer.usage)
        answer.end("length" if job.max_tokens == chat.max_tokens else "context")
        assert answer.usage is not None
        ending: dict[str, Any] = {"finish": answer.finish, "stop_sequence": answer.stop_sequence}
        return dataclasses.replace(reply(answer.usage), content=tuple(answer.content), **ending)

    def _explain(self, job: Job, answer: Answer) -> dict[str, Any]:
        rule = self._model.rule
        shown = job.tokens[answer.why.token if answer.why else 0 :][: max(_SHOWN_TOKENS, rule.step)]
        return explanation(answer.why, rule, len(job.tokens), self._model.prompts.decode(shown, special=True))
