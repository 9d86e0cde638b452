import pytest

from tierkv.errors import InputError
from tierkv.traces.prompt import TEXT, TOOLS, Part, parse_prompt

USER = {"role": "user", "content": "Hi"}
MARK = {"cache_control": {"type": "ephemeral"}}


@pytest.mark.parametrize("record", ["Hi", {"text": "Hi"}, {"Prompt": "Hi", "text": None}, {"body": {"prompt": "Hi"}}])
def test_forms_of_text(record):
    assert parse_prompt(record, "").parts == (Part(TEXT, 0, "Hi"),)


@pytest.mark.parametrize(
    "record",
    [
        [USER],
        {"messages": [USER]},
        {"MESSAGES": [{"Role": "User", "Content": "Hi"}]},
        {"custom_id": "1", "body": {"messages": [USER]}},
        {"custom_id": "1", "params": {"messages": [USER]}},
        {"request": {"input": "Hi", "text": {"verbosity": "low"}}},
        [{"role": "user", "content": [{"type": "text", "text": "Hi", **MARK}]}],
        [{"role": "user", "content": [{"type": "tool_result", "content": "Hi"}]}],
    ],
)
def test_forms_of_chat(record):
    assert parse_prompt(record, "").parts == (Part("user", 1, "Hi"),)


def test_tools_come_first_then_the_system_prompt_then_the_messages():
    call = {"role": "assistant", "content": None, "tool_calls": [{"id": "7"}]}
    record = {"messages": [USER, call], "system": [{"type": "text", "text": "Be"}], "tools": [{"name": "f", **MARK}]}
    assert parse_prompt(record, "").parts == (
        Part(TOOLS, 0, '[{"name": "f"}]'),
        Part("system", 0, "Be"),
        Part("user", 1, "Hi"),
        Part("assistant", 2, '[{"id": "7"}]'),
    )


def test_an_image_is_a_short_mark_of_its_content():
    first, same, other = (
        parse_prompt([{"role": "user", "content": [{"type": "image_url", "image_url": url * 999}]}], "").parts[0].text
        for url in "aab"
    )
    assert first == same != other
    assert len(first) == len("[image_url ]") + 12


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (7, "7 is not a prompt"),
        ({"question": "Hi"}, 'no prompt in ."question": "Hi"'),
        ({"text": None}, 'no prompt in ."text": null'),
        ({"text": 7}, '"text" must be text or a list of messages, not 7'),
        ({"messages": "Hi"}, '"messages" must be a list of messages'),
        ({"messages": []}, '"messages" must be a list of messages'),
        ([USER, "Hi"], 'message 2 must be an object with a "role"'),
        ([{"role": "user"}], 'message 1 has no "content"'),
        ([{"role": "user", "content": 7}], "content must be text or a list of parts, not 7"),
    ],
)
def test_a_wrong_record_says_what_is_wrong(record, message):
    with pytest.raises(InputError, match=message):
        parse_prompt(record, "")
