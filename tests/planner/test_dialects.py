"""Traces as other tools write them."""

import csv
import io
import json

import pytest

from tests.planner.test_reading import chains, lines, read  # noqa: F401
from tierkv.errors import InputError
from tierkv.planner.reading import read_trace

# ruff: noqa: F811

CHAT = [{"role": "system", "content": "Be brief now."}, {"role": "user", "content": "When is it?"}]  # 10 tokens.
DAY = "2026-01-24T09:20:"


def call(seconds, blocks, **more):
    return {"t": seconds, "in": 64 * blocks + 5, "out": 9, "hash_ids": list(range(1, blocks + 1))} | more


def session(*requests, **more):
    return {"id": "s", "block_size": 64, "hash_id_scope": "local", "requests": list(requests)} | more


def as_csv(*rows):
    writer = csv.DictWriter(text := io.StringIO(), list({key: 0 for row in rows for key in row}))
    writer.writeheader()
    writer.writerows({k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in row.items()} for row in rows)
    return text.getvalue()


@pytest.mark.parametrize("indent", [None, 1])
def test_a_session_has_its_own_block_size_seconds_and_endings(read, indent):
    calls = (
        call(0, 1, stop="tool_use"),
        call(16, 2, stop=""),
        call(20, 3, stop="end_turn"),
        call(30, 3, stop="tool_use"),
    )
    trace = read(json.dumps(session(*calls), indent=indent))
    assert (trace.block_tokens, list(trace.tokens), list(trace.times)) == (64, [69, 133, 197, 197], [0, 16, 20, 30])
    assert (list(trace.endings), list(trace.output_tokens), trace.warnings) == ([1, 0, 2, 1], [9] * 4, [])


@pytest.mark.parametrize(
    "inner", [(0, 15), (10, 25), ("0", "15.0")], ids=["from the sub-agent's start", "from the session's", "as text"]
)
def test_a_sub_agents_requests_come_among_its_parents(read, inner):
    agent = {"t": 10, "type": "subagent", "requests": [call(seconds, 1) for seconds in inner]}
    trace = read(json.dumps(session(call(0, 2), agent, call(20, 3))))
    assert (list(trace.times), chains(trace)) == ([0, 10, 20, 25], [[1, 2], [1], [1, 2, 3], [1]])


@pytest.mark.parametrize(("scope", "other"), [("local", 3), ("global", 1)])
@pytest.mark.parametrize(("rate", "times"), [(None, [0, 0, 40]), (0.1, [0, 20, 40])])
def test_a_folder_of_sessions_is_merged_by_time_and_shares_only_global_ids(tmp_path, scope, other, rate, times):
    (tmp_path / "a.json").write_text(json.dumps(session(call(0, 1), call(40, 2), hash_id_scope=scope)))
    (tmp_path / "b.json").write_text(json.dumps(session(call(0, 1), hash_id_scope=scope)))
    (tmp_path / "._a.json").write_bytes(b"\0\5\x16\7")
    trace = read_trace(str(tmp_path), pytest.fail, rate=rate)
    assert (list(trace.times), chains(trace)) == (times, [[1], [other], [1, 2]])
    assert ["all start at once" in warning for warning in trace.warnings] == [True] * (rate is None)


def test_a_folder_says_what_it_did_not_read_and_names_a_bad_file(tmp_path):
    (tmp_path / "more.parquet").touch()
    with pytest.raises(InputError, match="has no file whose name"):
        read_trace(str(tmp_path), pytest.fail)
    (tmp_path / "a.json").write_text(json.dumps(session(call(0, 1))))
    assert "more.parquet" in read_trace(str(tmp_path), pytest.fail).warnings[0]
    (tmp_path / "b.json").write_text(json.dumps(session(call(0, 1), call(1, 2, **{"in": 1024}))))
    with pytest.raises(InputError, match=r"b\.json.*request 2: it has 2 hash_ids for 1,024 tokens.*about 512 a block"):
        read_trace(str(tmp_path), pytest.fail)


@pytest.mark.parametrize(("unit", "seconds"), [(None, 61.5), ("ms", 0.0615)])
def test_bailian_has_seconds_and_blocks_of_16_that_are_not_chained(read, unit, seconds):
    first = {"chat_id": 1, "parent_chat_id": -1, "timestamp": 0, "input_length": 40, "hash_ids": [7, 8, 9]}
    trace = read(lines(first, first | {"timestamp": 61.5, "hash_ids": [6, 8, 9]}), time_unit=unit)
    assert (trace.block_tokens, trace.seconds, chains(trace)) == (16, seconds, [[1, 2], [3, 4]])


LOGS = {
    "LiteLLM": lambda n: {
        "startTime": 1.8e9 + n,
        "call_type": "acompletion",
        "messages": CHAT,
        "model_parameters": {"extra_body": {"cache_salt": str(n // 2)}},
        "response": {"choices": [{"finish_reason": "tool_calls"}], "usage": {"completion_tokens": 7}},
    },
    "LiteLLM's spend": lambda n: {
        "startTime": f"{DAY}0{n}",
        "cache_hit": "False",
        "messages": "{}",
        "proxy_server_request": {"messages": CHAT, "cache_salt": str(n // 2), "stop": "\n"},
        "completion_tokens": 7,
        "response": {"stop_reason": "tool_use"},
    },
    "Langfuse": lambda n: {
        "type": "GENERATION",
        "startTime": f"{DAY}0{n}Z",
        "createdAt": f"{DAY}59Z",
        "input": {"messages": CHAT},
        "modelParameters": {"cache_salt": str(n // 2)},
        "usage": {"input": 10, "output": 7},
    },
    "Langfuse's export": lambda n: {
        "type": "GENERATION",
        "start_time": f"{DAY}0{n}.000000".replace("T", " "),
        "provided_model_name": str(n // 2),
        "input": json.dumps(CHAT),
        "usage_details": {"input": 2, "input_cached_tokens": 8, "output": 7},
    },
}


@pytest.mark.parametrize("save", [lines, as_csv, lambda *rows: json.dumps({"data": rows})])
@pytest.mark.parametrize("name", LOGS)
def test_a_gateways_log_is_read_in_order_of_arrival_without_what_no_model_saw(read, name, save):
    unseen = [{"type": "SPAN"}, {"cache_hit": True}, {"status": "failure"}, {"call_type": "aembedding"}]
    trace = read(save(*map(LOGS[name], (1, 0, 2)), *(LOGS[name](5) | more for more in unseen)), block_tokens=5)
    assert (list(trace.times), chains(trace)) == ([0, 1, 2], [[1, 2], [1, 2], [3, 4]])
    assert (list(trace.output_tokens), trace.warnings) == ([7] * 3, [])
    assert list(trace.endings) == [name.startswith("LiteLLM")] * 3
    assert sum(int(note.split()[0]) for note in trace.notes if "left out" in note) == len(unseen)


def test_each_answer_of_sharegpt_is_a_request_and_conversations_overlap(read):
    texts = ("human", "One"), ("gpt", "Two three"), ("human", "Four"), ("gpt", "Five"), ("human", "Six")
    turns = [{"from": who, "value": text} for who, text in texts]
    trace = read(json.dumps([{"conversations": turns}, {"conversations": turns[:2]}]), block_tokens=2)
    assert (list(trace.times), list(trace.tokens)) == ([0, 3, 30, 60], [2, 2, 7, 11])
    assert (list(trace.output_tokens), chains(trace)[2]) == ([2, 2, 1, -1], [1, 2, 3])
    assert any("30 s later" in warning for warning in trace.warnings)


def test_a_turn_of_aiperf_follows_the_earlier_turns_and_their_answers(read):
    turns = [{"text": "One", "output_length": 5.0, "timestamp": 1000}, {"texts": ["Two", "Three"], "delay": 2500}]
    trace = read(lines({"session_id": "a", "turns": turns}, {"text_input": "One", "timestamp": 2000}))
    assert (list(trace.times), list(trace.tokens), trace.warnings) == ([0, 1, 2.5], [2, 1, 2 + 6 + 4], [])


@pytest.mark.parametrize(
    ("later", "tokens", "blocks", "warnings"),
    [
        ({"delay": 500}, 600 + 400 + 1100, [1, 3, 4, 5], 0),
        ({"timestamp": 500, "context_mode": "deltas_without_responses"}, 2100, [1, 3, 4, 5], 0),
        ({"delay": 500, "hash_ids": [1, 2, 3]}, 1100, [1, 3], 0),
        ({"delay": 500, "context_mode": "message_array_with_responses"}, 1100, [3, 4], 0),
        ({"timestamp": 500}, 1100, [3, 4], 1),
    ],
)
def test_a_line_of_aiperf_with_only_new_blocks_is_added_to_its_session(read, later, tokens, blocks, warnings):
    first = {"session_id": "a", "timestamp": 0, "input_length": 600, "output_length": 400, "hash_ids": [1, 2]}
    other = first | {"session_id": "b", "timestamp": 200, "hash_ids": [9, 10]}
    trace = read(lines(first, other, {"session_id": "a", "input_length": 1100, "hash_ids": [5, 6, 7]} | later))
    assert (list(trace.times), trace.tokens[2], chains(trace)[2]) == ([0, 0.2, 0.5], tokens, blocks)
    assert sum("context_mode" in warning for warning in trace.warnings) == warnings


AGAIN = {"role": "user", "content": "Again"}  # Two tokens with its role, after an answer of three and its role.
ANSWERED = [*CHAT, {"role": "assistant", "content": "In a while"}, AGAIN]


@pytest.mark.parametrize(
    "later", [[AGAIN], [CHAT[0], AGAIN], ANSWERED], ids=["its turn", "with the system prompt", "all of it"]
)
def test_a_payload_of_aiperf_is_read_with_what_came_before_it(read, later):
    payloads = [{"messages": CHAT, "max_completion_tokens": 3}, {"messages": later}]
    trace = read(json.dumps({"data": [{"session_id": name, "payloads": payloads} for name in "ab"]}))
    assert list(trace.tokens) == [10, 10, 16, 16]


@pytest.mark.parametrize("turn", [{"text_input": "Again"}, {"message_mode": "delta", "messages": [AGAIN]}])
def test_a_line_of_aiperf_with_only_new_text_is_added_to_its_session(read, turn):
    rows = (turn | {"session_id": name, "timestamp": n, "output_length": 3} for n, name in enumerate("aba"))
    assert list(read(lines(*rows)).tokens) == [2, 2, 8]


def test_files_that_may_be_different_traces_are_warned_of_and_each_field_has_its_unit(tmp_path):
    row = {"input_length": 512, "hash_ids": [0]}
    (tmp_path / "a.jsonl").write_text(lines(row | {"timestamp": 0}, row | {"timestamp": 2000}))
    (tmp_path / "b.jsonl").write_text(lines(row | {"time": 3}))
    trace = read_trace(str(tmp_path), pytest.fail)
    assert (list(trace.times), ["one at a time" in warning for warning in trace.warnings]) == ([0, 2, 3], [True])


@pytest.mark.parametrize(
    ("rows", "warning"),
    [
        ([{"time": 0, "hash_ids": [1, 2]}], "each id is taken for 512 tokens"),
        ([{"time": 0, "messages": CHAT, "usage": {"prompt_tokens": 900}}], "had 900 tokens, but their text makes 10"),
        ([{"time": 0, "prompt": "a... (litellm_truncated skipped 9 chars) ...z"}], "cut short or redacted"),
        ([{"timestamp": n / 2, "tokens": [1]} for n in range(300)], "give --time-unit s"),
        ([{"turns": [{"text": "a", "timestamp": 0}, {"text": "b", "delay": 1}]}], "count as empty"),
        ([LOGS["Langfuse"](0) | {"input": '[{"role": "us', "usage": None}], "damaged or cut short"),
        ([{"tokens": [1]}], "has no times"),
    ],
)
def test_what_could_make_a_plan_wrong_is_a_warning(read, rows, warning):
    assert [warning in said for said in read(lines(*rows)).warnings] == [True]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"conversations": [{"from": "human"}]}, 'line 1: turn 1 must have "from" and "value"'),
        ({"turns": [{"image": "a.png"}]}, 'line 1: a turn must have "text"'),
        ({"turns": [{"text": "a"}, {"text": "b", "delay": "soon"}]}, 'line 1, turn 2: "delay" must be'),
        ({"startTime": 46046.39, "prompt": "a"}, "as if a spreadsheet"),
        (LOGS["LiteLLM"](0) | {"call_type": "aembedding"}, "no requests with tokens. 1 records are left out"),
        (session(call(0, 1), 7), "line 1: request 2: 7 is not a request"),
        (session({"t": 0, "in": 5}), 'line 1, request 1: there is no "hash_ids"'),
        ({"startTime": 1.8e9, "messages": "{}", "proxy_server_request": "{}"}, 'line 1: there is no "hash_ids"'),
    ],
)
def test_a_bad_record_is_refused_with_its_place(read, record, message):
    with pytest.raises(InputError, match=message):
        read(lines(record))
