"""`tierkv serve` before a real vLLM, through the providers' own clients. Each answer is held to vLLM's direct one."""

import itertools
import json
import re
from types import SimpleNamespace

import anthropic
import httpx2
import openai
import pytest

from tests.engines import vllm_server
from tests.engines.vllm_server import MODEL, Server, cache_of, tierkv_flags
from tests.support.servers import Tierkv
from tests.support.waiting import wait_for
from tierkv.demo.document import handbook

pytestmark = pytest.mark.timeout(900)

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% if loop.first and tools %}\nTools: {{ tools | map(attribute='function.name') | join(', ') }}{% endif %}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}<|im_start|>assistant\n{{ lead }}"
)
TENANTS = [f"t{number}" for number in range(32)]
SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
SCHEMA["additionalProperties"] = False
WEATHER = {"name": "weather", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", "function": WEATHER | {"name": name}} for name in ("weather", "tide")]
NAMED = {"type": "function", "function": {"name": "weather"}}
ASKED = [{"role": "user", "content": "What is the weather in Paris?"}]
CHAT = {"messages": ASKED, "max_tokens": 4, "temperature": 0}
HOUR = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
VARYING = {"id", "item_id", "call_id", "created", "created_at", "completed_at", "signature", "usage"}
_NUMBERS = itertools.count()


def key(tenant):
    return f"the-api-key-of-{tenant}"


def clients(url, tenant):
    options = {"api_key": key(tenant), "max_retries": 0, "timeout": 300}
    gpt, claude = openai.OpenAI(base_url=f"{url}/v1", **options), anthropic.Anthropic(base_url=url, **options)
    routes = {"chat": gpt.chat.completions, "completions": gpt.completions, "responses": gpt.responses}
    return SimpleNamespace(gpt=gpt, messages=claude.messages, **routes)


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("gateway")
    (scratch / "template.jinja").write_text(TEMPLATE)
    tables = "".join(f'[tenants.{name}]\nkeys = ["{key(name)}"]\n' for name in TENANTS)
    (scratch / "tierkv.toml").write_text(f'admin_key = "{key("admin")}"\n{tables}')
    flags = [*tierkv_flags(scratch / "cache", host="256MiB"), "--chat-template", scratch / "template.jinja"]
    flags += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
        launcher = vllm_server.Launcher(scratch, 1)
    try:
        with (
            Server(scratch, *flags, launcher=launcher) as server,
            Tierkv(scratch, "--upstream", server.url, "--config", scratch / "tierkv.toml") as gateway,
        ):
            yield SimpleNamespace(server=server, url=gateway.url, cache=cache_of(scratch / "cache"))
    finally:
        launcher.close()


@pytest.fixture
def tenant():
    return TENANTS[next(_NUMBERS)]


@pytest.fixture
def ours(fleet, tenant):
    return clients(fleet.url, tenant)


def call(fleet, method, route, who="admin", **body):
    headers = {"Authorization": f"Bearer {key(who)}"}
    return httpx2.request(method, fleet.url + route, json=body or None, headers=headers, timeout=300, trust_env=False)


def steady(value):
    """Without what differs between two runs."""
    if isinstance(value, dict):
        return {name: steady(item) for name, item in value.items() if name not in VARYING and item is not None}
    return list(map(steady, value)) if isinstance(value, list) else value


def said(client, route, stream, options):
    """Sent as it is, since the clients know only the providers' fields."""
    needed = {name: options[name] for name in ("messages", "prompt", "max_tokens") if name in options}
    answer = getattr(client, route).create(model=MODEL, stream=stream, **needed, extra_body=options)
    return [event.to_dict(warnings=False) for event in (answer if stream else [answer])]


CASES = {
    "two samples": ("chat", CHAT | {"n": 2, "temperature": 0.01, "seed": 1}),
    "logprobs": ("chat", CHAT | {"logprobs": True, "top_logprobs": 0}),
    "vLLM's own fields": (
        "chat",
        CHAT | {"chat_template_kwargs": {"lead": "Yes"}, "ignore_eos": True, "unheard_of": 1},
    ),
    "a strict tool": ("chat", CHAT | {"tools": TOOLS, "tool_choice": NAMED, "max_tokens": 40}),
    "JSON": ("chat", CHAT | {"response_format": {"type": "json_object"}, "reasoning_effort": "low"}),
    "a completion": ("completions", {"prompt": [504, 3575], "max_tokens": 3, "temperature": 0, "logprobs": 1}),
    "a response": (
        "responses",
        {"input": ASKED, "max_output_tokens": 40, "temperature": 0}
        | {"tools": [{"type": "function"} | WEATHER], "tool_choice": {"type": "function", "name": "weather"}},
    ),
    "a message": (
        "messages",
        CHAT
        | {"tools": [{"name": "weather", "input_schema": SCHEMA, "strict": True}], "max_tokens": 40}
        | {"tool_choice": {"type": "tool", "name": "weather"}, "thinking": {"type": "disabled"}},
    ),
}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(("route", "options"), CASES.values(), ids=CASES)
def test_an_answer_is_the_one_that_vllm_gives_directly(fleet, ours, tenant, route, options, stream):
    direct = said(clients(fleet.server.url, tenant), route, stream, options | {"cache_salt": tenant})
    passed = said(ours, route, stream, options)
    if stream:  # Tokens that a slow reader finds waiting come as one event.
        assert {tuple(steady(event)) for event in passed} == {tuple(steady(event)) for event in direct}
        direct, passed = map(pieces, (direct, passed))
    assert steady(passed) == steady(direct)
    assert "tools" not in options or "Paris" in json.dumps(passed)
    [row] = call(fleet, "GET", "/v1/usage", tenant).json()["data"]
    assert (row["requests"], row["prompt_tokens"] > 1, row["output_tokens"] > 2) == (1, True, True)


def pieces(events):
    """What each field of each choice adds up to."""
    joined = {}

    def add(value, place):
        if isinstance(value, dict):
            for name, item in value.items():
                add(item, (*place, value.get("index"), name))
        elif isinstance(value, list):
            for item in value:
                add(item, place)
        elif place[-1] in ("content", "text", "arguments", "delta", "partial_json", "logprob", "token_logprobs"):
            joined[str(place)] = joined.get(str(place), "") + str(value)
        elif place[-1] not in ("sequence_number", "text_offset"):
            joined[str(place)] = value

    add(steady(events), ())
    return joined


def test_an_error_is_vllms_own(fleet, ours):
    errors = []
    for client in (ours, clients(fleet.server.url, "")):
        with pytest.raises(openai.BadRequestError) as refusal:
            client.chat.create(model=MODEL, **CHAT | {"temperature": -1})
        errors.append(refusal.value.body)
    assert errors[0] == errors[1]
    with pytest.raises(anthropic.NotFoundError):
        ours.messages.create(model="another", messages=ASKED, max_tokens=1)
    assert [card.id for card in ours.gpt.models.list()] == [MODEL]


def hit(client, **fields):
    messages = [{"role": "system", "content": handbook()[:600]}, *ASKED]
    answer = client.chat.create(model=MODEL, messages=messages, max_tokens=1, temperature=0, extra_body=fields)
    return answer.usage.prompt_tokens_details.cached_tokens


def test_hits_are_counted_and_are_one_tenants_until_it_is_deleted(fleet, ours, tenant):
    from tierkv.service.gateway.upstream.servers import salt_of

    def series(name):
        return float(re.search(rf"^tierkv_{name} (\S+)$", call(fleet, "GET", "/metrics").text, re.MULTILINE)[1])

    other, before = clients(fleet.url, TENANTS[-1]), series("lookup_hit_tokens_total")
    assert [hit(ours), hit(ours), hit(other, cache_salt=salt_of(tenant)), hit(other)] == [0, 128, 0, 0]
    assert [hit(ours, cache_salt="own"), hit(ours, cache_salt="own")] == [0, 128]
    assert (
        series("lookup_hit_tokens_total") - before == series(f'gateway_cached_tokens_total{{tenant="{tenant}"}}') == 256
    )

    assert call(fleet, "POST", "/v1/cache/delete", tenant, cache_salt="own").status_code == 400
    assert call(fleet, "POST", "/v1/cache/delete", tenant, everything=True).json() == {"blocks": 4}
    assert [hit(ours), hit(ours, cache_salt="own"), hit(other)] == [0, 0, 128]
    fleet.server.forget_own_cache()
    assert [hit(ours, cache_salt="own"), hit(ours, cache_salt="another")] == [128, 0]
    assert call(fleet, "POST", "/v1/cache/delete", everything=True).json()["blocks"] >= 8
    assert hit(other) == 0


def test_a_coding_agents_turns_hit_and_its_breakpoints_are_pins(fleet, ours):
    def text(words, **mark):
        return {"type": "text", "text": words, **mark}

    def turn(code, messages, **options):
        system = [text(f"x-anthropic-billing-header: cch={code};"), text(handbook()[:600], **HOUR)]
        with ours.messages.stream(
            model=MODEL,
            system=system,
            messages=messages,
            **{"max_tokens": 1, "extra_body": {"temperature": 0}} | options,
        ) as stream:
            usage = stream.get_final_message().usage
        return usage.cache_read_input_tokens, usage.cache_creation_input_tokens

    found = {"type": "search_result", "source": "a", "title": "b", "content": [text(handbook()[600:900])]}
    chat = [{"role": "user", "content": [found | {"cache_control": {"type": "ephemeral", "scope": "global"}}]}]
    assert turn("3a91f", chat, max_tokens=0) == (0, 192)
    wait_for(lambda: len(fleet.cache.pins()) == 2)
    assert sorted((pin["tokens"], "3600" in pin["expiry"]) for pin in fleet.cache.pins()) == [(128, True), (192, False)]
    used = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "tool_reference", "tool_name": "tide"}]}
    chat += [{"role": "assistant", "content": [used]}, {"role": "user", "content": [result]}]
    fleet.server.forget_own_cache()
    assert turn("c07d2", [*chat, {"role": "system", "content": "A new month has begun."}]) == (192, 0)

    def length(**tools):
        late = [*ASKED, {"role": "system", "content": "Call a tool."}]
        return ours.chat.create(model=MODEL, messages=late, max_tokens=1, temperature=0, **tools).usage.prompt_tokens

    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    assert length(tools=TOOLS, tool_choice=allowed) == length(tools=TOOLS[1:]) < length(tools=TOOLS)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_in_the_background_is_metered_once_though_its_client_leaves(fleet, ours, tenant, stream):
    def metered():
        [row] = call(fleet, "GET", "/v1/usage", tenant).json()["data"]
        return row["requests"], row["prompt_tokens"], row["output_tokens"]

    options = {"model": MODEL, "input": "Count to ten.", "max_output_tokens": 16, "temperature": 0}
    begun = ours.responses.create(**options, background=True, stream=stream)
    if stream:
        with begun as events:
            begun = next(events).response
    wait_for(lambda: metered()[0], 300)
    usage = ours.responses.retrieve(begun.id).usage
    assert usage.output_tokens > 0
    assert metered() == (1, usage.input_tokens, usage.output_tokens)


def test_a_kept_response_is_its_tenants_alone(fleet, ours):
    options = {"model": MODEL, "input": "Hi", "max_output_tokens": 2, "temperature": 0}
    first, other = ours.responses.create(**options), clients(fleet.url, TENANTS[-1])
    assert ours.responses.retrieve(first.id).output_text == first.output_text
    assert ours.responses.create(**options, previous_response_id=first.id).usage.input_tokens > first.usage.total_tokens
    with pytest.raises(openai.NotFoundError):
        other.responses.retrieve(first.id)
    with pytest.raises(openai.NotFoundError):
        other.responses.create(**options, previous_response_id=first.id)
