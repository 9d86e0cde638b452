"""Targets for the files that people write."""

import gzip
import json

import zstandard

from tierkv.lint.log import read_log
from tierkv.lint.report import lint
from tierkv.modules.prompt import make_plan
from tierkv.modules.schema import read_schema
from tierkv.modules.vocabulary import Vocabulary
from tierkv.planner.reading import read_trace
from tierkv.service.settings import load
from tierkv.traces.tokens import approximate_tokens


def _lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def _chat(day, question):
    system = {"role": "system", "content": f"Today is 2026-01-{day}. You answer questions on the ferry, in few words."}
    user = {"role": "user", "content": [{"type": "text", "text": question}]}
    return {"model": "m", "tools": [{"name": "clock"}], "messages": [system, user]}


_CHATS = _lines(_chat(11, "When?"), _chat(12, "Where?"), _chat(13, "When?"))
_LOGS = [
    _CHATS,
    _lines(
        "one two three", {"prompt": "one two four"}, {"system": "s", "messages": [{"role": "user", "content": "u"}]}
    ),
    json.dumps([_chat(11, "a"), _chat(12, "b")], indent=1).encode("utf-16"),
    gzip.compress(_CHATS, mtime=0),
    zstandard.compress(_CHATS),
]
_TRACES = [
    _lines({"block_size": 2, "requests": [{"t": 1, "requests": [{"t": 0, "in": 3, "hash_ids": [1], "stop": "a"}]}]}),
    _lines({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}),
    _lines({"turns": [{"text": "a", "output_length": 2}, {"texts": ["b"], "delay": 5}]}),
    _lines({"type": "GENERATION", "startTime": 1.8e9, "input": json.dumps(_chat(1, "a")), "usage": {"input": 9}}),
    _lines(*({"timestamp": n, "input_length": 1100, "output_length": 5, "hash_ids": [1, n, 9]} for n in (2, 3))),
    _lines(
        {"time": 1.5, "op": "put", "hashes": ["a"], "block_tokens": 4, "priority": "low", "prompt_tokens": 4},
        {"time": 2, "op": "load", "hashes": ["a", "b"], "hit_tokens": 4, "tenant": "t", "batch": True},
        {"time": 3, "op": "pin", "hashes": ["a"], "pin": "p", "ttl": 5, "sliding": False, "tier": "host"},
        {"time": 4, "op": "unpin", "pin": "p"},
    ),
    _lines({"created": "2026-01-31T09:30:00Z", "body": {"input": "hi", "usage": {"output_tokens": 3}}}),
    b'My trace\r\nTime;Tokens;TTL\r\n"1,5";"[1, 2, 3]";60\r\n2;1 2 4;\r\n',
    b'timestamp,messages\n1,"[{""role"": ""user"", ""content"": ""hi""}]"\n',
    b'{"requests": [[1, 2, 3], [1, 2]]}',
]


def _through_a_file(folder, read):
    def attempt(data):
        (folder / "input").write_bytes(data)
        read(str(folder / "input"))

    return attempt


def traces(folder):
    return [*_TRACES, *_LOGS], _through_a_file(folder, lambda path: read_trace(path, lambda: approximate_tokens))


def logs(folder):
    return _LOGS, _through_a_file(folder, lambda path: lint(read_log(path), approximate_tokens, 4))


class _Characters:
    """A tokenizer with a token for each character."""

    chat_template, bos_token_id = "below", 1

    def __call__(self, text, **_):
        return {"input_ids": list(map(ord, text))}

    def apply_chat_template(self, messages, tokenize, add_generation_prompt):
        turns = "".join(f"<{message['role']}>{message['content']}<end>" for message in messages)
        return turns + "<assistant>" * add_generation_prompt


def schemas(_):
    """A schema, a form feed, and a prompt."""
    vocabulary = Vocabulary(_Characters(), 4096)
    seeds = [
        b'<schema name="s"><system>Be brief.</system><user>\n  <module name="trip">For <parameter name="days" '
        b'length="8" scaffold="two"/> days.</module>\n  <union><module name="rome">Rome <module name="food" '
        b'cache="false">&amp; pasta</module></module><module name="oslo">Oslo</module></union></user></schema>\f'
        b'<prompt schema="s"><trip days="3"/><rome><food/></rome>Plan it.<assistant>Yes.</assistant><user>Go</user>'
        b"</prompt>",
        b'<?xml version="1.0" encoding="UTF-8"?><schema name="t">a<module name="m"><![CDATA[b]]><param name="p" '
        b'len="2"/></module></schema>\f<prompt schema="t"><m p="x"/>c</prompt>',
    ]

    def attempt(data):
        source, _, prompt = data.partition(b"\f")
        schema = read_schema(source, vocabulary)
        make_plan(prompt, {schema.name: schema}, vocabulary).tokens()

    return seeds, attempt


def settings(folder):
    """A TOML file, a form feed, and variables. They are only parsed: nothing is opened or started."""
    key = "0123456789abcdef"
    seeds = [
        f'bind = "127.0.0.1"\nport = 80\nhost = "1GiB"\ndisk = 2e9\npath = "cache"\nmax_block = "1 MB"\ntimeout = 1.5\n'
        f'admin_key = "{key}"\nencryption_keys = ["{key * 4}"]\n[tenants.acme]\nkeys = ["x{key}"]\nquota = "5GiB"\n'
        "pins = 3\n\f",
        'write = "behind"\nthreads = 2\npin_fraction = 0.5\nretention = 64\nkeep_unretained = true\nmax_idle = 9\n'
        'eviction = "lru"\ncodec = "auto"\ntrace = "t"\ndevice = "cuda"\ngpu = 0\nremote = "redis://localhost"\n'
        'tls_cert = "c"\ntls_key = "k"\nmax_requests = 4\nstall_seconds = 3\n\f',
        'model = "m"\nupstream = ["http://localhost:1"]\ncache_rule = "openai"\ncache_min_tokens = 1\nprices = "p"\n'
        'response_cache = "semantic"\nresponse_threshold = 0.9\nresponse_ttl = 5\n\f',
        "\fTIERKV_HOST=2GB\nTIERKV_PORT=1\nTIERKV_TIMEOUT=2.5\nTIERKV_KEEP_UNRETAINED=no",
        f"\fTIERKV_ENCRYPTION_KEYS={key * 4}",
    ]

    def attempt(data):
        toml, _, variables = data.partition(b"\f")
        (folder / "input").write_bytes(toml)
        lines = variables.decode(errors="surrogateescape").split("\n")
        load(str(folder / "input"), dict(line.partition("=")[::2] for line in lines), {})

    return [seed.encode() for seed in seeds], attempt
