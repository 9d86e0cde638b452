"""Through the unmodified `openai` client."""

import http.client
import json
from functools import partial

import httpx2
import openai
import pytest

from tests.gateway.serving import bearer, gateway
from tests.support.waiting import wait_for
from tierkv import Sliding
from tierkv.demo.document import handbook

SYSTEM = {"role": "system", "content": handbook()[:1300]}
TOOL = {"type": "function", "function": {"name": "tide", "description": handbook()[1300:2000], "parameters": {}}}


def user(text):
    return {"role": "user", "content": text}


def marked(text, **mark):
    return {"type": "text", "text": text, "prompt_cache_breakpoint": {"mode": "explicit", **mark}}


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens


@pytest.fixture
def ask(served, model, tenant):
    create = served.openai(tenant).chat.completions.create
    return partial(create, model=model, messages=[SYSTEM, user("Why?")], max_tokens=4, temperature=0)


@pytest.fixture
def pins(served, tenant):
    return lambda: sorted((pin.tokens, pin.expiry.seconds, pin.tier) for pin in served.store.pins(tenant=tenant))


def test_cached_tokens_are_those_that_the_store_gave_and_only_to_their_tenant(ask, served, model, tokenizer):
    cold, before = ask(), served.store.stats().hit_tokens
    warm = ask()
    length = len(tokenizer.apply_chat_template([SYSTEM, user("Why?")], add_generation_prompt=True)["input_ids"])
    assert (cold.usage.prompt_tokens, cached(cold), cold.usage.total_tokens) == (length, 0, length + 4)
    assert cached(warm) == served.store.stats().hit_tokens - before == (length - 1) // 64 * 64 > 0
    usage = warm.usage
    assert (usage.prompt_cache_hit_tokens, usage.prompt_cache_miss_tokens) == (cached(warm), length - cached(warm))
    assert (warm.choices[0].message, warm.choices[0].finish_reason) == (cold.choices[0].message, "length")
    assert cached(ask(extra_headers=bearer("stranger"))) == 0


def test_openais_rule_reuses_nothing_under_1024_tokens_and_then_steps_by_128(model):
    with gateway(model=model, cache_rule="openai") as served:
        create = partial(served.openai("a").chat.completions.create, model=model, max_tokens=1)

        def ask(words):
            return create(messages=[user("tide " * words + "?")], extra_body={"tierkv": {"explain": True}})

        assert (ask(900).tierkv["cache"]["reason"], served.store.stats().stored_blocks) == ("below_minimum", 0)
        ask(1300)
        assert [cached(ask(words)) for words in (950, 1030, 1110, 1200)] == [0, 1024, 1024, 1152]
        assert served.store.stats().hit_tokens == 1024 + 1024 + 1152


def test_a_stream_says_the_same_and_ends_with_usage_if_asked(ask):
    whole = ask(max_tokens=24)
    *chunks, last = ask(max_tokens=24, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks][-2:] == [None, "length"]
    assert (last.choices, last.usage.completion_tokens, cached(last) > 0) == ([], 24, True)
    assert not any(chunk.usage for chunk in ask(stream=True))


def test_tools_are_the_start_of_the_prefix(ask):
    plain, first = ask(), ask(tools=[TOOL])
    assert (cached(first), first.usage.prompt_tokens > plain.usage.prompt_tokens + 128) == (0, True)
    assert cached(ask(tools=[TOOL], messages=[{"role": "developer", "content": "Be brief."}, user("Hi")])) >= 128
    assert cached(ask(tools=[TOOL], tool_choice="none")) == (first.usage.prompt_tokens - 1) // 64 * 64


def test_sampling_settings_take_effect(ask, tokenizer):
    def say(**settings):
        return ask(messages=[user("Hi")], **settings).choices[0].message.content

    tide, sea = (str(*tokenizer.encode(word)) for word in (" tide", " sea"))
    assert say(temperature=1, seed=1) == say(temperature=1, seed=1) != say(temperature=1, seed=2)
    assert say(temperature=2) != say(temperature=2)
    assert say(temperature=2, top_p=0) == say(temperature=2, extra_body={"top_k": 1}) == say(temperature=1e-30) == say()
    assert say(logit_bias={tide: 100}) == " tide" * 4
    even = {"logit_bias": {tide: 100, sea: 100}, "max_tokens": 12}
    assert 4 <= say(**even, frequency_penalty=2).count("sea") <= 8
    assert say(**even, frequency_penalty=-2, presence_penalty=-2).count("sea") in (0, 12)


def test_an_answer_ends_at_a_stop_sequence_the_models_end_or_the_context(ask, tokenizer):
    stopped = ask(logit_bias={str(*tokenizer.encode(" tide")): 100}, stop="de ti")
    assert (stopped.choices[0].message.content, stopped.choices[0].finish_reason) == (" ti", "stop")
    assert stopped.usage.completion_tokens == 2
    ended = ask(logit_bias={str(tokenizer.eos_token_id): 100}).choices[0]
    assert (ended.message.content, ended.finish_reason) == ("", "stop")
    full = ask(messages=[user("tide " * 2010)], max_tokens=None)
    assert (full.usage.total_tokens, full.choices[0].finish_reason) == (2048, "length")
    with pytest.raises(openai.BadRequestError, match=r"20\d\d tokens > 2047") as refusal:
        ask(messages=[user("tide " * 2040)], stream=True)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "messages")


@pytest.mark.parametrize(
    ("options", "seconds", "tier"),
    [
        ({"prompt_cache_retention": "24h"}, 86_400, "disk"),
        ({"prompt_cache_retention": "in_memory"}, 300, "host"),
        ({"prompt_cache_options": {"ttl": "30m"}}, 1800, "host"),
    ],
    ids=["24h", "in_memory", "30m"],
)
def test_retention_pins_the_prompt_once(ask, pins, options, seconds, tier):
    first, second = (ask(prompt_cache_key="faq", **options).usage.prompt_tokens_details for _ in range(2))
    assert pins() == [(first.cache_write_tokens, seconds, tier)]
    assert (second.cached_tokens, second.cache_write_tokens) == (first.cache_write_tokens, 0)


def test_explicit_mode_writes_the_latest_four_breakpoints_and_with_none_is_uncached(ask, served, tenant):
    explicit = {"prompt_cache_options": {"mode": "explicit"}}
    assert [cached(ask(**explicit)), cached(ask()), cached(ask(**explicit))] == [0, 0, 0]
    ask(messages=[user([*[marked("tide " * 62)] * 4, marked("tide " * 62, ttl="12h")])], **explicit)
    found = {pin.tokens: pin.expiry for pin in served.store.pins(tenant=tenant)}
    assert found == {128: Sliding(1800), 192: Sliding(1800), 256: Sliding(1800), 320: Sliding(43_200)}


def test_a_request_can_ask_why_it_missed(ask):
    def why(system):
        return ask(messages=[SYSTEM | {"content": system}, user("Why?")], extra_body={"tierkv": {"explain": True}})

    first = why(SYSTEM["content"])
    assert first.tierkv["cache"]["reason"] == "never_stored"
    note = why(SYSTEM["content"][:700] + " Pelicans!" + SYSTEM["content"][700:]).tierkv["cache"]
    assert (note["reason"], note["token"], "Pelicans" in note["text"]) == ("diverges", 128, True)

    def compare(earlier, **options):
        return ask(prompt_cache_options={"comparison_response_id": earlier}, **options).prompt_cache_diagnostics

    missed = first.usage.prompt_tokens // 64 * 64
    assert compare(first.id) == {"type": "cache_hit"}
    assert compare(first.id, tools=[TOOL]) == {
        "type": "cache_miss",
        "reason": "tools_changed",
        "cache_missed_tokens": missed,
    }
    assert compare(first.id, extra_headers=bearer("stranger")) == {"type": "comparison_response_not_found"}


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_the_model_and_is_metered(ask, served, tenant, tokenizer, stream):
    endless = {"max_tokens": 1700, "logit_bias": {str(tokenizer.eos_token_id): -100}}
    store = served.store
    before = store.stats().requested_tokens
    body = {"model": ask.keywords["model"], "messages": [SYSTEM], "stream": stream, **endless}
    connection = http.client.HTTPConnection(served.url.removeprefix("http://"))
    connection.request("POST", "/v1/chat/completions", json.dumps(body), bearer(tenant))
    if stream:
        assert connection.getresponse().readline().startswith(b"data: ")
    wait_for(lambda: store.stats().requested_tokens > before)
    connection.close()
    wait_for(lambda: served.usage(tenant)[0]["requests"])
    assert 0 < served.usage(tenant)[0]["output_tokens"] < 1700
    assert cached(ask()) > 0


def test_models_are_listed_and_another_is_not_found(ask, served, model):
    models = served.openai("stranger").models
    assert [card.id for card in models.list()] == [model] == [models.retrieve(model).id]
    with pytest.raises(openai.NotFoundError, match="This server has") as refusal:
        ask(model="gpt-4o")
    assert refusal.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("options", "place"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [user("a"), {"role": "robot", "content": "b"}]}, "messages[1].role"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"messages": [user([{"type": "image_url", "image_url": {"url": "x"}}])]}, "messages[0].content[0].type"),
        ({"messages": [{"role": "tool", "content": "b", "tool_call_id": "x"}]}, "messages[0].tool_call_id"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"tools": [TOOL], "tool_choice": {"type": "function", "function": {"name": "moon"}}}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": "maybe"}, "tool_choice"),
        ({"temperature": 3}, "temperature"),
        ({"max_tokens": "4"}, "max_tokens"),
        ({"stop": ["a", ""]}, "stop[1]"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"n": 2}, "n"),
        ({"response_format": {"type": "json_object"}}, "response_format.type"),
        ({"prompt_cache_retention": "1y"}, "prompt_cache_retention"),
        ({"extra_body": {"kv_transfer_params": {}}}, "kv_transfer_params"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_place(ask, options, place):
    with pytest.raises(openai.BadRequestError) as refusal:
        ask(**options)
    assert (refusal.value.type, refusal.value.param) == ("invalid_request_error", place)


def test_a_wrong_key_is_refused_in_the_apis_format(served):
    with pytest.raises(openai.AuthenticationError) as refusal:
        served.openai("nobody").models.list()
    assert refusal.value.code == "invalid_api_key"


def test_a_body_that_is_not_json_or_is_too_large_is_refused(served, model):
    def post(body):
        response = httpx2.post(
            f"{served.url}/v1/chat/completions", content=body, headers=bearer("twin"), trust_env=False
        )
        return response.status_code, response.json().get("error", {}).get("message", "")[:20]

    for body in (b"", b"{", b"\xff", b'{"a": NaN}', b'{"a": "\\ud800"}', b"[" * 100_000):
        assert post(body) == (400, "The body is not JSON")
    assert post(b" " * (2**25 + 1))[0] == 413
    assert post(json.dumps({"model": model, "messages": [user("a" * 2**21)]})) == (400, "messages: prompt is ")
    assert post(json.dumps({"model": model, "messages": [user("a")], "max_tokens": 1}).encode("utf-8-sig"))[0] == 200


def test_allowed_tools_narrow_the_call_and_keep_the_prompt(ask, served, tenant, tokenizer):
    tools = [TOOL, {"type": "function", "function": {"name": "moon"}}]
    first = ask(tools=tools, top_logprobs=0)
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools[1:]}}
    narrowed = ask(tools=tools, tool_choice=allowed, logit_bias={str(*tokenizer.encode("}}")): 100})
    assert [call.function.name for call in narrowed.choices[0].message.tool_calls] == ["moon"]
    assert cached(narrowed) == (first.usage.prompt_tokens - 1) // 64 * 64
    with pytest.raises(openai.NotFoundError, match="only before vLLM"):
        served.openai(tenant).responses.create(model="m", input="Hi")
