import gzip
import json

import pytest

from tierkv.errors import InputError
from tierkv.planner.reading import read_trace
from tierkv.planner.trace import LOADS, LOW, REQUEST, PinCall
from tierkv.traces.tokens import approximate_tokens

ROWS = [
    {"timestamp": 500, "input_length": 1100, "output_length": 7, "hash_ids": [5, 6, 7]},
    {"timestamp": 2000, "input_length": 1024, "output_length": 0, "hash_ids": [5, 8]},
]
CSV = 'timestamp,input_length,output_length,hash_ids\n500,1100,7,"[5, 6, 7]"\n2000,1024,0,"[5, 8]"\n'


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


SAVED = {
    "lines": lines(*ROWS),
    "array": json.dumps(ROWS, indent=1),
    "wrapped array": json.dumps({"requests": ROWS}),
    "ids as text": lines(*(row | {"hash_ids": [f"x{n}" for n in row["hash_ids"]]} for row in ROWS)),
    "seconds since 1970": lines(*(row | {"timestamp": 1.8e9 + row["timestamp"] / 1000} for row in ROWS)),
    "milliseconds since 1970": lines(*(row | {"timestamp": 1.8e12 + row["timestamp"]} for row in ROWS)),
    "newest first": lines(*ROWS[::-1]),
    "csv": CSV,
    "csv with decimal commas": "time;input_length;output_length;hash_ids\n0,500;1100;7;5 6 7\n2,000;1024;0;5 8\n",
    "csv with dates": CSV.replace("500,", "2026-01-31 09:00:00.5,").replace("2000,", "2026-01-31T10:00:02+01:00,"),
    "csv with quoted names": CSV.replace("timestamp", '"timestamp"'),
    "csv, gzip": gzip.compress(CSV.encode()),
    "spreadsheet": "\ufeffMy trace;;;\r\n\r\nTimestamp;Input Length;Output Length;Hash IDs;\r\n"
    "500,0 ;1,100;7.0;5 6 7;\r\n;;;;\r\n2000;1024;0;5,8;\r\n",
    "tabs, UTF-16": CSV.replace(", ", " ").replace(",", "\t").encode("utf-16"),
}


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "trace").write_bytes(data.encode() if isinstance(data, str) else data)
        return read_trace(str(tmp_path / "trace"), lambda: approximate_tokens, **options)

    return read


def chains(trace):
    return [trace.chain(row) for row in range(len(trace.tips))]


@pytest.mark.parametrize("form", SAVED)
def test_every_way_to_save_a_trace_reads_the_same(read, form):
    trace = read(SAVED[form])
    assert (sorted(chains(trace)), trace.block_tokens) == ([[1, 2], [1, 3]], 512)
    assert [*trace.times, *trace.tokens, *trace.output_tokens] == [0, 1.5, 1100, 1024, 7, 0]


@pytest.mark.parametrize("key", [None, "tokens", "input_ids", "prompt"])
def test_token_lists_share_only_a_common_start(read, key):
    lists = [1, 2, 3, 4, 5], [1, 2, 9, 9], [9, 9, 3, 4]
    trace = read(lines(*({key: tokens} if key else tokens for tokens in lists)), block_tokens=2, rate=4)
    assert (chains(trace), list(trace.times)) == ([[1, 2], [1, 3], [4, 5]], [0, 0.25, 0.5])


@pytest.mark.parametrize("data", ["prompt,tokens\nHi there,9\n", lines({"prompt": "Hi there", "tokens": 9})])
def test_a_count_of_tokens_is_not_taken_for_a_token(read, data):
    assert list(read(data).tokens) == [2]


def test_a_lone_list_of_tokens_is_one_request(read):
    assert list(read("[1, 2, 3]").tokens) == [3]


def test_the_same_chat_is_the_same_in_each_api_and_apart_for_each_tenant(read):
    user = {"role": "user", "content": "When does the ferry leave?"}
    openai = {"messages": [{"role": "system", "content": "Be brief."}, user]}
    anthropic = {"system": [{"type": "text", "text": "Be brief.", "cache_control": {}}], "messages": [user]}
    responses = {"instructions": "Be brief.", "input": user["content"]}
    proxied = {"request": openai, "response": {"usage": {"completion_tokens": 42}}}
    trace = read(lines(openai, anthropic, responses, proxied, openai | {"tenant": "b"}), block_tokens=4)
    assert (chains(trace), trace.output_tokens[3]) == ([[1, 2]] * 4 + [[3, 4]], 42)


def test_a_request_may_carry_a_priority_and_a_pin(read):
    trace = read(lines(ROWS[0] | {"priority": "LOW", "pin": False}, ROWS[1] | {"ttl": 60, "tier": "host"}))
    assert list(trace.flags) == [REQUEST | LOW, REQUEST]
    assert trace.pins == {1: PinCall("pin", trace.pins[1].id, 60, True, "host")}


def test_what_is_assumed_is_noted(read):
    trace = read(lines(*(row | {"op": "put"} for row in [*ROWS[::-1], ROWS[1]])))
    assert all(flags & LOADS for flags in trace.flags)
    assert all(said in note for said, note in zip(["milliseconds", "no loads", "1 are"], trace.notes, strict=True))
    assert trace.seconds == 1.5


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lines(ROWS[0]) + "\n{oops\n", "line 3, column 2 is not JSON"),
        (lines(ROWS[0], 7), "line 2: 7 is not a request"),
        (lines(ROWS[0], {"timestamp": 1, "input_length": 9}), 'line 2: there is no "hash_ids"'),
        (lines(ROWS[0] | {"input_length": -1}), 'line 1: "input_length" must be a whole number'),
        (lines(ROWS[0] | {"input_length": 48}), "line 1: it has 3 hash_ids for 48 tokens.*--block-tokens"),
        (lines(ROWS[0] | {"hash_ids": [1, [2], 3]}), 'line 1: "hash_ids" must be a list of whole numbers'),
        (lines(ROWS[0] | {"timestamp": "01/02/2026"}), 'line 1: "timestamp" must be a number or a time'),
        (lines(ROWS[0] | {"timestamp": float("nan")}), 'line 1: "timestamp" must be'),
        (lines(ROWS[0], ROWS[1] | {"timestamp": None}), "line 2: some lines have a timestamp"),
        (lines(ROWS[0], ROWS[1] | {"block_tokens": 64}), "line 2: its blocks have 64 tokens, not 512"),
        (lines(ROWS[0] | {"priority": "high"}), 'line 1: "priority" must be one of normal, low'),
        (lines(ROWS[0] | {"ttl": "soon"}), 'line 1: "ttl" must be a number'),
        (lines([1], [1, "a"]), 'line 2: "tokens" must be a list of whole numbers'),
        (lines("a", {"messages": [{"content": "a"}]}), 'line 2: message 1 must be an object with a "role"'),
        (CSV.replace('"[5, 8]"', "5, 8"), "line 3 has 5 cells, and the header has 4"),
        (CSV.replace("[5, 8]", "[5, , 8]"), 'line 3: "hash_ids" has an empty item'),
        ('time,Input,output\n0,512,7\n1,"1,024",9\n', 'line 2: the column "input" has numbers, not prompts'),
        ("input,tokens\n" + "5,9\n" * 9 + "N/A,N/A\n", 'line 2: the column "input" has numbers'),
        (CSV[:-4], "line 3 is not CSV"),
        (CSV.replace("1024", "many"), 'line 3: "input_length" must be a whole number'),
        ("time,input_length\n0,5\n", "line 1 is neither JSON nor a CSV header"),
        ("time,tokens\n0,500\n", 'line 2: the column "tokens" has numbers'),
        ('{"tokens": 500}', 'line 1: there is no .* list of "tokens"'),
        ("", "holds no requests"),
        (CSV.partition("\n")[0], "holds no requests"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(read, data, message):
    with pytest.raises(InputError, match=message):
        read(data)
