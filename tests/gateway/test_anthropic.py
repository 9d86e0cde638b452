"""Through the unmodified `anthropic` client."""

from functools import partial

import anthropic
import pytest

from tests.gateway.serving import gateway
from tierkv.demo.document import handbook

FIVE_MINUTES, HOUR = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
TOOL = {"name": "tide", "description": handbook()[1300:2000], "input_schema": {"type": "object"}}
GREEDY = {"temperature": 0}


def text(words, mark=None):
    return {"type": "text", "text": words} | ({"cache_control": mark} if mark else {})


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def counts(message):
    return message.usage.cache_read_input_tokens, message.usage.cache_creation_input_tokens, message.usage.input_tokens


PROMPT = {"system": [text(handbook()[:700], HOUR)], "messages": [user(text("tide " * 130, FIVE_MINUTES), text("Why?"))]}


@pytest.fixture
def client(served, tenant):
    return served.anthropic(tenant)


@pytest.fixture
def ask(client, model):
    return partial(client.messages.create, model=model, max_tokens=4, extra_body=GREEDY, **PROMPT)


@pytest.fixture
def pins(served, tenant):
    return lambda: sorted((pin.tokens, pin.expiry.seconds) for pin in served.store.pins(tenant=tenant))


def test_breakpoints_are_sliding_pins_and_the_counts_add_up(ask, client, model, pins):
    total = client.messages.count_tokens(model=model, **PROMPT).input_tokens
    cold, warm = ask(), ask()
    assert (counts(cold), counts(warm)) == ((0, 256, total - 256), (256, 0, total - 256))
    by_ttl = cold.usage.cache_creation
    assert (by_ttl.ephemeral_1h_input_tokens, by_ttl.ephemeral_5m_input_tokens) == (128, 128)
    assert pins() == [(128, 3600), (256, 300)]
    assert (warm.content, warm.stop_reason, warm.usage.output_tokens) == (cold.content, "max_tokens", 4)
    assert counts(ask(messages=[user(text("sea " * 70, FIVE_MINUTES))]))[:2] == (128, 64)


def test_a_pinned_prefix_outlasts_a_flood_and_one_that_does_not_fit_still_gets_its_answer(model):
    with gateway(host="128KiB", pin_fraction=0.5, model=model) as served:
        ask = partial(served.anthropic("a").messages.create, model=model, max_tokens=1)
        room = 1024  # The tokens that it holds.
        pinned, plain = ([user(text(word * 130, mark))] for word, mark in (("tide ", HOUR), ("sea ", None)))
        ask(messages=pinned), ask(messages=plain)
        for word in ("rock ", "wind ", "rain "):
            big = ask(messages=[user(text(word * (room - 130), FIVE_MINUTES))])
            assert (counts(big)[:2], len(big.tierkv["refused_pins"]), big.stop_reason) == ((0, 0), 1, "max_tokens")
        why = ask(messages=plain, extra_body={"tierkv": {"explain": True}})
        assert (counts(ask(messages=pinned))[0], counts(why)[0], why.tierkv["cache"]["reason"]) == (128, 0, "evicted")


def test_a_breakpoint_can_stand_on_a_tool_a_document_a_call_or_a_result(ask, pins):
    filler = "tide " * 70
    document = {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": filler}}
    call = {"type": "tool_use", "id": "a", "name": "tide", "input": {"where": filler}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text(filler, FIVE_MINUTES)]}
    mark = {"cache_control": FIVE_MINUTES}
    messages = [user(document | mark), {"role": "assistant", "content": [call | mark]}, user(result)]
    first = ask(tools=[TOOL | mark], system="Be brief.", messages=messages)
    assert len({tokens for tokens, _ in pins()}) == 4
    assert counts(first)[1] == pins()[-1][0] > sum(counts(first)) - 72
    assert counts(ask(tools=[TOOL], system=filler, messages=messages))[0] >= pins()[0][0] >= 128
    with pytest.raises(anthropic.BadRequestError, match=r"messages\.2\.content\.0\.content\.0\.cache_control.*Found 5"):
        ask(tools=[TOOL | mark], messages=messages)


def test_top_level_cache_control_follows_a_chat_and_no_tokens_warms_the_cache(ask, pins):
    ask = partial(ask, system="Be brief.", cache_control=FIVE_MINUTES)
    assert (counts(ask(messages=[user(text("Hi"))]))[1], pins()) == (0, [])
    chat = [user(text("tide " * 130))]
    warmed = ask(messages=chat, max_tokens=0)
    assert (counts(warmed)[:2], warmed.content, warmed.usage.output_tokens) == ((0, 128), [], 0)
    chat += [{"role": "assistant", "content": "Yes."}, user(text("sea " * 64))]
    assert counts(ask(messages=chat))[:2] == (128, 64)


def test_a_stream_adds_up_to_the_same_message(ask, client, served):
    whole = served.anthropic("twin").messages.create(**ask.keywords)
    with client.messages.stream(**ask.keywords) as stream:
        kinds = [event.type for event in stream if event.type not in ("text", "content_block_delta")]
        final = stream.get_final_message()
    assert kinds == ["message_start", "content_block_start", "content_block_stop", "message_delta", "message_stop"]
    assert (final.content[0].text, final.usage, final.stop_reason) == (whole.content[0].text, whole.usage, "max_tokens")


def test_an_answer_ends_at_a_stop_sequence_or_the_context(ask):
    said = ask(max_tokens=8).content[0].text
    stopped = ask(max_tokens=8, stop_sequences=["never", said[10:16]])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        said[:10],
        "stop_sequence",
        said[10:16],
    )
    full = ask(system="", messages=[user(text("tide " * 2010))], max_tokens=100)
    assert (sum(counts(full)) + full.usage.output_tokens, full.stop_reason) == (2048, "model_context_window_exceeded")
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(messages=[user(text("tide " * 2040))])


def test_diagnostics_say_what_changed_since_an_earlier_message(ask):
    first = ask(diagnostics={"previous_message_id": None})

    def reason(earlier=first.id, **changes):
        found = ask(diagnostics={"previous_message_id": earlier}, **changes).diagnostics
        return found and found.cache_miss_reason.to_dict()

    assert reason(messages=[*PROMPT["messages"], {"role": "assistant", "content": "So."}, user(text("Oh?"))]) is None
    assert reason(messages=[user(text("How?"))]) == {"type": "messages_changed", "cache_missed_input_tokens": 128}
    assert reason(system="Be brief.") == {"type": "system_changed", "cache_missed_input_tokens": 256}
    assert reason(tools=[TOOL])["type"] == "tools_changed"
    assert reason("msg_unknown") == {"type": "previous_message_not_found"}


def test_a_wrong_key_is_refused_in_the_apis_format(served):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        served.anthropic("nobody").models.list()
    assert refusal.value.body["error"]["type"] == "authentication_error"


def test_models_are_listed_and_another_is_not_found(client, model):
    assert [(card.id, card.max_input_tokens) for card in client.models.list()] == [(model, 2047)]
    with pytest.raises(anthropic.NotFoundError) as refusal:
        client.models.retrieve("claude")
    assert refusal.value.body["error"]["type"] == "not_found_error"


@pytest.mark.parametrize(
    ("options", "place"),
    [
        ({"max_tokens": -1}, "max_tokens"),
        ({"messages": [user({"type": "image", "source": {}})]}, "messages.0.content.0"),
        ({"messages": [user({"type": "text"})]}, "messages.0.content.0.text.text"),
        ({"messages": [user({"type": "tool_result", "tool_use_id": "x"})]}, "messages.0.content.0.tool_use_id"),
        ({"system": [text("a", {"type": "ephemeral", "ttl": "2h"})]}, "system.0.cache_control.ttl"),
        ({"system": [text("a", HOUR)] * 3, "cache_control": HOUR}, "cache_control"),
        ({"tools": [{"name": "tide"}]}, "tools.0.input_schema"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "tool_choice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_place(ask, options, place):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        ask(**options)
    body = refusal.value.body
    assert (body["type"], body["error"]["type"]) == ("error", "invalid_request_error")
    assert body["error"]["message"].startswith(f"{place}: ")


def test_a_coding_agents_billing_line_is_not_read_and_its_blocks_are_taken(ask, pins):
    def system(code):
        line = text(f"x-anthropic-billing-header: cc_version=2.1.90; cch={code};")
        return [line, text(handbook()[:700], HOUR | {"scope": "global"})]

    plain, first, second = ask(), ask(system=system("3a91f")), ask(system=system("c07d2"))
    assert counts(first) == counts(second) == (256, 0, counts(plain)[2])
    assert pins() == [(128, 3600), (256, 300)]

    found = {"type": "search_result", "source": "tides.txt", "title": "Tides", "content": [text("High at nine.")]}
    call = {"type": "tool_use", "id": "a", "name": "tide", "input": {}}

    def length(*content):
        result = {"type": "tool_result", "tool_use_id": "a", "content": list(content)}
        chat = [user(found), {"role": "assistant", "content": [call]}, user(result)]
        return sum(counts(ask(tools=[TOOL], messages=chat)))

    assert length(found) == length(text("Tides\ntides.txt\nHigh at nine."))
    assert length({"type": "tool_reference", "tool_name": "tide"}) == length(text("The tool tide can be called."))
