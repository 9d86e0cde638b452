"""Routing and failures, in front of stand-ins. tests/engines/test_vllm_gateway.py has a real vLLM."""

import asyncio
import contextlib
import json
import math
import socket
from functools import partial

import anthropic
import httpx2
import openai
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, StreamingResponse

from tests.gateway.serving import gateway
from tests.support.listening import listening
from tests.support.waiting import wait_for
from tierkv import ConfigError
from tierkv.service.gateway import router
from tierkv.service.gateway.router import Router
from tierkv.service.gateway.settings import GatewaySettings
from tierkv.service.gateway.upstream import background

SAID, END = {"role": "assistant", "content": "Yes\u2028"}, {"index": 0, "finish_reason": "stop"}
USAGE = {"prompt_tokens": 100, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}}


class StandIn:
    def __init__(self, name, root):
        self.app, self.fault, self.requests, self.streams = FastAPI(), None, [], 0
        self.kept = {"status": "queued"}
        self.app.get("/v1/responses/{_}")(lambda: JSONResponse(self.kept, self.fault or 200))
        self.app.get("/v1/models")(lambda: {"data": [{"id": name, "root": root, "max_model_len": 1024}]})
        for route in ("chat/completions", "completions", "messages", "responses"):
            self.app.post(f"/v1/{route}")(self._complete)

    async def _complete(self, request: Request):
        self.requests.append(body := await request.json())
        self.headers = request.headers
        if isinstance(self.fault, int):
            return JSONResponse({"error": {"message": "No."}}, self.fault)
        if body.get("stream"):
            return StreamingResponse(self._stream(), media_type="text/event-stream")
        usage = USAGE if "input" not in body else None
        return {"id": str(id(body)), "choices": [END | {"message": SAID}], "usage": usage}

    async def _stream(self):
        def event(*choices, **more):
            return f"data: {json.dumps({'id': 'a', 'choices': choices, **more}, ensure_ascii=False)}\n\n"

        self.streams += 1
        try:
            yield event({"index": 0, "delta": SAID})
            if self.fault == "hang":
                await asyncio.Event().wait()
            if not self.fault:
                yield event(END | {"delta": {}}) + event(usage=USAGE) + "data: [DONE]\n\n"
        finally:
            self.streams -= 1


@pytest.fixture(scope="module")
def fleet(model):
    """Two servers that answer, and a third that refuses connections."""
    servers = [StandIn("tiny", model) for _ in range(2)]
    with contextlib.ExitStack() as stack, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        urls = [f"http://127.0.0.1:{deaf.getsockname()[1]}", *(stack.enter_context(listening(s.app)) for s in servers)]
        yield stack.enter_context(gateway(upstream=tuple(urls))), servers, urls


@pytest.fixture
def servers(fleet, monkeypatch):
    monkeypatch.setattr(router, "_SECONDS_DOWN", 0)
    for server in fleet[1]:
        server.fault, server.requests = None, []
    return fleet[1]


@pytest.fixture
def ask(fleet, tenant):
    def ask(words, **options):
        create = fleet[0].openai(tenant).chat.completions.create
        return create(model="tiny", messages=[{"role": "user", "content": words}], **options)

    return ask


def asked(servers):
    return sorted(len(server.requests) for server in servers)


def test_a_prefix_returns_to_its_replica_and_so_does_a_cache_key(ask, servers):
    for turn in range(1, 5):
        assert ask("tide " * 70 * turn).choices[0].message.content == "Yes\u2028"
    assert asked(servers) == [0, 4]
    ask("Hi")
    assert asked(servers) == [1, 4]
    for number in range(4):
        ask(f"Hi {number}", prompt_cache_key="faq")
    assert asked(servers) == [1, 8]


def test_a_failing_replica_is_passed_over_and_the_miss_says_so(ask, servers):
    ask("tide " * 70)
    holder = max(servers, key=lambda server: len(server.requests))
    holder.fault = 500
    assert ask("tide " * 70, extra_body={"tierkv": {"explain": True}}).tierkv["cache"]["reason"] == "other_replica"
    for fault, error, message in (
        (401, openai.InternalServerError, "None of"),
        (503, openai.InternalServerError, "No."),
        (400, openai.BadRequestError, "No"),
    ):
        for server in servers:
            server.fault = fault
        with pytest.raises(error, match=message):
            ask("Hi", stream=True)


def test_an_answer_that_breaks_off_is_an_error_in_each_apis_stream(ask, servers, fleet):
    for server in servers:
        server.fault = "cut"
    with pytest.raises(openai.APIError, match="failed while it was answering"):
        list(ask("Hi", stream=True))
    create = partial(fleet[0].anthropic("a").messages.create, model="tiny", max_tokens=4, stream=True)
    with pytest.raises(anthropic.APIStatusError, match="api_error"):
        list(create(messages=[{"role": "user", "content": "Hi"}]))
    with pytest.raises(openai.APIError, match="failed while it was answering"):
        list(fleet[0].openai("a").responses.create(model="tiny", input="Hi", stream=True))
    assert sum(asked(servers)) == 3


def test_a_deletion_that_no_engine_confirms_fails_and_says_why(fleet, servers):
    for body, status, why in (
        ({"tenant": "acme"}, 503, "does not run tierkv's plugin"),
        ({"everything": True}, 503, fleet[2][0]),
        ({"model": "tiny"}, 400, "only whole tenants"),
    ):
        response = httpx2.post(f"{fleet[0].url}/v1/cache/delete", json=body, trust_env=False)
        assert (response.status_code, why in response.json()["error"]["message"]) == (status, True)


def test_a_tenants_key_and_its_ways_to_anothers_cache_stop_at_the_gateway(fleet, servers):
    with gateway(["acme"], upstream=(fleet[2][1],), upstream_key="ours") as served:
        create = partial(served.openai("acme").chat.completions.create, model="tiny")
        image = {"type": "image_url", "image_url": {"url": "data:,"}, "uuid": "cat"}
        create(messages=[{"role": "user", "content": [image]}], extra_headers={"X-Request-Id": "7"})
        assert (servers[0].headers["authorization"], servers[0].headers["x-request-id"]) == ("Bearer ours", "7")
        assert servers[0].requests[0]["messages"][0]["content"][0]["uuid"] != "cat"
        output = [{"type": "function_call_output", "output": [{"type": "input_image", "uuid": ""}]}]
        served.openai("acme").post("/responses", body={"messages": None, "input": output}, cast_to=object)
        assert servers[0].requests[1]["input"][0]["output"][0]["uuid"]
        for params, status in (
            ({"remote_block_ids": [1]}, 403),
            ({"tierkv": {"pin": True}}, 403),
            ({"tierkv": {"delete": True}}, 400),
        ):
            with pytest.raises(openai.APIStatusError) as refusal:
                create(messages=[], extra_body={"kv_transfer_params": params})
            assert refusal.value.status_code == status


def test_the_response_cache_replays_vllms_answer_streamed_or_not(fleet, servers):
    with gateway(upstream=(fleet[2][1],), response_cache="exact") as served:
        for first_streams in (False, True):
            messages = [{"role": "user", "content": f"Hi {first_streams}"}]
            ask = partial(served.openai("a").chat.completions.create, model="tiny", messages=messages)
            list(ask(stream=first_streams))
            whole, chunks = ask(), list(ask(stream=True))
            assert (whole.choices[0].message.content, whole.usage.total_tokens) == (SAID["content"], 0)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == SAID["content"]
            assert whole.tierkv_cache == chunks[0].tierkv_cache == {"exact": True, "similarity": 1.0}
        assert (len(servers[0].requests), served.usage("a")[0]["response_cache_hits"]) == (2, 4)
        assert not any(hasattr(ask(extra_body={"prompt_logprobs": 0}), "tierkv_cache") for _ in range(2))


def test_what_vllm_reads_loosely_goes_through(fleet, servers):
    part = {"type": "text", "text": "Hi", "prompt_cache_breakpoint": {"mode": "explicit", "unheard_of": 1}}
    body = {"messages": [{"role": "user", "content": [part]}], "prompt_cache_retention": "in-memory"}
    body |= {"stream": 1, "stream_options": {"include_usage": "true"}, "logit_bias": {"1": -math.inf}}
    response = httpx2.post(f"{fleet[0].url}/v1/chat/completions", content=json.dumps(body), trust_env=False)
    assert response.text.endswith('"prompt_cache_miss_tokens":100}}\n\ndata: [DONE]\n\n')
    assert [request["logit_bias"] for server in servers for request in server.requests] == [{"1": -math.inf}]


def test_a_stream_has_the_notes_and_only_the_usage_that_was_asked_for(ask, servers):
    first = ask("tide " * 70)
    compared = {"comparison_response_id": first.id}
    *_, last = chunks = list(ask("sea " * 70, stream=True, prompt_cache_options=compared))
    assert (last.choices[0].finish_reason, last.prompt_cache_diagnostics["reason"]) == ("stop", "input_changed")
    assert not any(chunk.usage for chunk in chunks)
    assert (
        list(ask("Hi", stream=True, stream_options={"include_usage": True}))[-1].usage.prompt_cache_miss_tokens == 100
    )


def test_a_client_that_leaves_ends_the_upstream_request(ask, servers):
    for server in servers:
        server.fault = "hang"
    with ask("Hi", stream=True) as stream:
        next(stream)
        assert sum(server.streams for server in servers) == 1
    wait_for(lambda: not any(server.streams for server in servers))


def test_servers_that_are_all_down_or_disagree_are_refused_at_the_start(fleet, model):
    deaf, up, _ = fleet[2]
    with pytest.raises(ConfigError, match="No upstream server"), gateway(upstream=(deaf,)):
        pass
    with pytest.raises(ConfigError, match="must be a URL"), gateway(upstream=("http://127.0.0.999",)):
        pass
    with listening(StandIn("other", model).app) as other, pytest.raises(ConfigError, match="same model"):
        gateway(upstream=(up, other)).__enter__()


def test_background_responses_are_limited_and_one_that_is_lost_frees_its_place(fleet, servers, monkeypatch, caplog):
    monkeypatch.setattr(background, "_MOST_OF_A_TENANT", 1)
    start = partial(fleet[0].openai("").responses.create, model="tiny", input="Hi", background=True)
    start()
    with pytest.raises(openai.RateLimitError, match="At most 1 responses"):
        start()
    for server in servers:
        server.fault = 404
    wait_for(lambda: "Its tokens are not metered" in caplog.text)
    with pytest.raises(openai.NotFoundError):  # From the server, so the gateway let it pass.
        start()


@pytest.mark.parametrize(("said", "written"), [({}, 64), ({"error": "No room."}, 0)])
def test_a_background_response_has_its_own_id_and_pays_only_for_pins_that_were_made(model, said, written):
    server = StandIn("tiny", model)
    usage = {"input_tokens": 100, "input_tokens_details": {"cached_tokens": 0}, "output_tokens": 5}
    server.kept = {"status": "completed", "usage": usage, "kv_transfer_params": {"tierkv": said}}
    with listening(server.app) as url, gateway(["one"], upstream=(url,)) as served:
        options = {"background": True, "prompt_cache_retention": "24h", "extra_body": {"request_id": "same"}}
        for _ in range(2):
            served.openai("one").responses.create(model="tiny", input="Hi", **options)
        wait_for(lambda: served.usage("one")[0]["requests"] == 2)
        [row] = served.usage("one")
    assert (row["output_tokens"], row["cache_write_tokens"]) == (10, 2 * written)
    assert len({body["request_id"] for body in server.requests}) == 2


def test_the_router_leaves_the_longest_prefix_only_while_it_is_overloaded_or_down():
    now = 0
    chooser = Router(3, lambda: now)
    chooser.holds(1, "ab"), chooser.holds(2, "abc")
    assert [chooser.choose("abcd") for _ in range(17)] == [2] * 8 + [1] * 8 + [0]
    chooser.load[:] = 0, 0, 0
    chooser.mark_down(2)
    assert (chooser.choose("abcd"), chooser.choose("abcd", tried={0, 1})) == (1, 2)
    now = 5
    assert chooser.choose("abcd") == 2


@pytest.mark.parametrize(
    "given",
    [
        {"upstream": ("localhost:8000",)},
        {"upstream": ("http://127.0.0.1:8001\r",)},
        {"upstream_key": "secret\r"},
        {"cache_rule": "gemini"},
        {"cache_step_tokens": -1},
        {"model": ""},
        {"response_cache": True},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(given):
    with pytest.raises(ConfigError, match=f"^{next(iter(given))} must be") as caught:
        GatewaySettings(**given)
    assert "secret" not in str(caught.value)
