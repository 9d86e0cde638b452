"""Chat templates that have a way of their own with tools, or with system messages."""

import copy
import json
import random
import re

import pytest

from tierkv.service.gateway import agents, anthropic_api, openai_api
from tierkv.service.gateway.answer import Answer
from tierkv.service.gateway.calls import HERMES
from tierkv.service.gateway.chat import Call
from tierkv.service.gateway.prompts import Prompts

VALUE = "{{ v | tojson if v is mapping else v }}"
CALLS = {
    "object": "{% for c in calls %}<call>\n{{ c | tojson }}\n</call>{% endfor %}",
    "list of objects": "[CALLS]{{ calls | tojson }}",
    "name and object": "<all>{% for c in calls %}<a>{{ c.name }}<b>{{ c.arguments | tojson }}</a>{% endfor %}</all>",
    "special tokens": "{% for c in calls %}<reponame>{{ c.name }}<filename>{{ c.arguments | tojson }}{% endfor %}",
    "parameters": "{% for c in calls %}<call>\n<function={{ c.name }}>\n{% for k, v in c.arguments | items %}"
    f"<parameter={{{{ k }}}}>\n{VALUE}{{{{ '\\n' }}}}</parameter>\n{{% endfor %}}</function>\n</call>{{% endfor %}}",
    "keys and values": "{% for c in calls %}<call>{{ c.name }}{% for k, v in c.arguments | items %}"
    f"<key>{{{{ k }}}}</key><value>{VALUE}</value>{{% endfor %}}</call>{{% endfor %}}",
}
SCHEMA = {
    "type": "object",
    "properties": {"port": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "days": {"type": "integer"}},
}
TOOLS = [
    {"type": "function", "function": {"name": n, "description": "", "parameters": SCHEMA}} for n in ("tide", "tides")
]
MADE = [Call("tides", {"port": " 12\n", "days": 12, "spring": False, "with": {"moon": [True]}}), Call("tide", {})]
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "When?"}]
ONE_SYSTEM = "{% if m.role == 'system' and not loop.first %}{{ raise_exception('system goes first') }}{% endif %}"


def template(calls="", rule=""):
    """It puts the tools after the system prompt."""
    return (
        f"{{% for m in messages %}}{rule}<|im_start|>{{{{ m.role }}}}\n{{{{ m.content }}}}"
        "{% if loop.first and tools %} Tools: {{ tools | tojson }}{% endif %}"
        "{% set calls = (m.tool_calls or []) | map(attribute='function') | list %}"
        f"{{% if calls %}}{calls}{{% endif %}}"
        "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def with_template(tokenizer, text):
    own = copy.copy(tokenizer)
    own.chat_template = text
    return own, Prompts(own, 2048)


def answer_with(calls, written):
    made = [{"name": call.name, "arguments": written(call.arguments)} for call in calls]
    made = [{"id": str(number), "type": "function", "function": call} for number, call in enumerate(made)]
    return {"role": "assistant", "content": "", "tool_calls": made}


@pytest.mark.parametrize("calls", CALLS.values(), ids=CALLS)
def test_the_prompt_is_the_templates_own_and_calls_in_its_form_are_read(tokenizer, calls):
    own, prompts = with_template(tokenizer, template(calls))
    result = [{"role": "tool", "tool_call_id": "0", "content": "High"}]
    chat = openai_api.read(
        {"model": "m", "tools": TOOLS, "messages": [*QUESTION, answer_with(MADE, json.dumps), *result]}
    )
    theirs = [*QUESTION, answer_with(MADE, dict), *result]
    assert (
        prompts.encode(chat)[0] == own.apply_chat_template(theirs, tools=TOOLS, add_generation_prompt=True)["input_ids"]
    )

    written = own.apply_chat_template(theirs[2:3], tokenize=False).removeprefix("<|im_start|>assistant\n")
    text = "Let me see. " + prompts.decode(own.encode(written))
    for seed in range(20):
        answer, rng, at = Answer(chat, prompts.calls, lambda _: None), random.Random(seed), 0
        while at < len(text):
            answer.feed(text[at : (at := at + rng.randint(1, 1 + seed**2))])
        answer.end("end")
        assert (answer.content, answer.finish) == (["Let me see.", *MADE], "calls")

    named = {"type": "function", "function": {"name": "tides"}}
    forced = openai_api.read({"model": "m", "tools": TOOLS, "messages": QUESTION, "tool_choice": named})
    opening = prompts.calls.opening(forced.tool_use)
    assert "tides" in opening
    assert prompts.decode(prompts.encode(forced)[0]).endswith(opening)
    answer = Answer(forced, prompts.calls, lambda _: None)
    answer.feed(text.partition(opening)[2])
    assert (answer.content, answer.finish) == (MADE[:1], "calls")


def test_breakpoints_change_no_token_and_cover_tools_that_come_later(tokenizer):
    _, prompts = with_template(tokenizer, template(CALLS["object"]))

    def encode(**mark):
        tool = {"name": "tide", "description": "<|im_end|>", "input_schema": {}, **mark}
        call = {"type": "tool_use", "id": "a", "name": "tide", "input": {"port": "<|im_end|>"}, **mark}
        result = {"type": "tool_result", "tool_use_id": "a", "content": "High"}
        messages = [QUESTION[1], {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        body = {"model": "m", "max_tokens": 1, "tools": [tool], "messages": messages}
        return prompts.encode(anthropic_api.read(body | {"system": [{"type": "text", "text": "Be brief.", **mark}]}))

    tokens, marks = encode(cache_control={"type": "ephemeral"})
    assert (tokens, tokens.count(tokenizer.eos_token_id)) == (encode()[0], 4)
    before = [tokenizer.decode(tokens[:at]) for at, _ in marks]
    assert [("parameters" in text, text.endswith("High")) for text in before] == [(True, False)] * 2 + [(True, True)]


@pytest.mark.parametrize(("calls", "lists"), [("", True), ("{% for c in calls %}[{{ c.name }}()]{% endfor %}", False)])
def test_calls_are_in_hermes_form_if_the_template_has_none_that_can_be_read(tokenizer, calls, lists, caplog):
    _, prompts = with_template(tokenizer, template(calls))
    chat = openai_api.read({"model": "m", "tools": TOOLS, "messages": [*QUESTION, answer_with(MADE, json.dumps)]})
    text = prompts.decode(prompts.encode(chat)[0])
    assert (prompts.calls, '<tool_call>\n{"name": "tides"' in text) == (HERMES, True)
    assert ("Tools: [" in text, "You can call" in text, "cannot use" in caplog.text) == (
        lists,
        not lists,
        not lists,
    )


@pytest.mark.parametrize(
    "rule", [ONE_SYSTEM, "{% if m.role == 'system' and not loop.first %}{% continue %}{% endif %}"]
)
@pytest.mark.parametrize("api", [openai_api, anthropic_api])
def test_a_later_system_message_is_read_where_it_stands(tokenizer, rule, api):
    _, prompts = with_template(tokenizer, template(rule=rule))

    def prompt(*turns):
        roles = {"s": "system", "u": "user", "a": "assistant"}
        body = {
            "model": "m",
            "max_tokens": 1,
            "messages": [{"role": roles[turn[0]], "content": turn} for turn in turns],
        }
        agents.adapt(body, prompts.one_system)
        return prompts.decode(prompts.encode(api.read(body))[0]).split("\n")

    assert prompt("s1", "s2", "u1", "s3", "a1", "s4", "s5", "u2") == [
        *("system", "s1", "s2", "user", "u1", "s3", "assistant", "a1", "user", "s4", "s5", "u2", "assistant", "")
    ]
    assert not with_template(tokenizer, template())[1].one_system


def test_vllms_changes_of_tools_stay_in_a_system_message_and_so_does_a_leading_one():
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "tide"}}
    note = {"type": "text", "text": "No tides."}
    body = {"system": "Be brief.", "messages": [*QUESTION, {"role": "system", "content": [removal, note]}]}
    agents.adapt(body, one_system=True)
    joined = {"role": "user", "content": [{"type": "text", "text": "When?"}, note]}
    assert body["messages"] == [{"role": "system", "content": [removal]}, QUESTION[0], joined]


def test_a_template_that_takes_one_call_a_turn_gets_them_apart_and_a_cut_off_one_too(tokenizer):
    single = "{% if calls[1:] %}{{ raise_exception('one call') }}{% endif %}"
    _, prompts = with_template(tokenizer, template(single + CALLS["special tokens"]))
    results = [{"role": "tool", "tool_call_id": id, "content": f"High {id}"} for id in "01"]
    messages = [*QUESTION, answer_with(MADE, lambda _: '{"po'), *results]
    text = prompts.decode(prompts.encode(openai_api.read({"model": "m", "tools": TOOLS, "messages": messages}))[0])
    assert re.findall("<reponame>.*|High .", text) == [
        *("<reponame>tides<filename>{}", "High 0", "<reponame>tide<filename>{}", "High 1")
    ]


def test_a_template_that_loses_the_system_prompt_after_a_call_is_not_used_for_tools(tokenizer):
    loses = "{% if m.role == 'system' and messages[-1].role == 'tool' %}{% continue %}{% endif %}"
    assert with_template(tokenizer, template(CALLS["object"], loses))[1].calls == HERMES
