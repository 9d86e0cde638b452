"""Only an answer that ended well, and that can be replayed as it came, is given again."""

import contextlib
import json

import anthropic
import httpx2
import openai
import pytest

from tests.responses.test_clients import CALL, COMPLETION, EVENTS, HEAD, MESSAGE, USAGE, endpoint, request
from tierkv.responses import ResponseCache, wrap
from tierkv.responses.exchange import Exchange

OTHER_CALL = CALL | {"id": "t2", "function": {"name": "drop", "arguments": ""}}
TEXT = {"role": "assistant", "content": "Hello"}
FAILURE = {"code": 502, "message": "lost the provider"}


class Server:
    """Gives one answer to every request: a body, or a list of events."""

    def __init__(self, answer):
        self.answer, self.requests, self.cache = answer, [], ResponseCache(embedder=None)
        first = answer[0] if isinstance(answer, list) else answer
        kind = openai.OpenAI if "choices" in first else anthropic.Anthropic
        transport = httpx2.Client(transport=httpx2.MockTransport(self.respond))
        self.client = wrap(kind(base_url="http://127.0.0.1", api_key="k", http_client=transport), self.cache)

    def respond(self, sent):
        self.requests.append(sent)
        if isinstance(self.answer, dict):
            return httpx2.Response(200, json=self.answer)
        body = "".join(f"event: {event.get('type', '')}\ndata: {json.dumps(event)}\n\n" for event in self.answer)
        body += "data: [DONE]\n\n" * ("choices" in self.answer[0])
        return httpx2.Response(200, headers={"content-type": "text/event-stream"}, content=body.encode())

    def ask(self, **fields):
        fields = {"stream": isinstance(self.answer, list)} | fields
        answer = endpoint(self.client).create(**request(**fields))
        return list(answer) if fields["stream"] else answer

    def hits(self, **fields):
        before = len(self.requests)
        with contextlib.suppress(openai.APIError, anthropic.APIError):
            self.ask(**fields)
        return len(self.requests) == before


def completion(message=TEXT, finish="stop", **more):
    return COMPLETION | {"choices": [{"index": 0, "message": message, "finish_reason": finish, **more}]}


def chunks(*deltas, finish="stop", each=None, **last):
    parts = [{"delta": delta, **(each or {})} for delta in deltas] + [{"delta": {}, "finish_reason": finish, **last}]
    return [HEAD | {"choices": [{"index": 0} | part], "usage": USAGE} for part in parts]


def calls(*pieces):
    return chunks(*({"tool_calls": [{"index": 0} | piece]} for piece in pieces), finish="tool_calls")


def ending(reason):
    return [*EVENTS[:-2], EVENTS[-2] | {"delta": {"stop_reason": reason}}, EVENTS[-1]]


SEARCH = {"type": "web_search_tool_result", "content": {"type": "web_search_tool_result_error"}}
UNFIT = {
    **{f"{end}": completion(finish=end) for end in ("error", "abort", "content_filter", "next_year", None)},
    **{f"streamed {end}": chunks(TEXT, finish=end) for end in ("error", "abort", "content_filter", None)},
    **{f"message {end}": MESSAGE | {"stop_reason": end} for end in ("refusal", "pause_turn", "error", None)},
    **{f"streamed message {end}": ending(end) for end in ("refusal", "pause_turn", "error", None)},
    "error in a choice": completion(error=FAILURE),
    "streamed error in a choice": chunks(TEXT, error=FAILURE),
    "error and then stop": chunks(TEXT, each={"finish_reason": "error"}),
    "error event": [*EVENTS[:-2], {"type": "error", "error": FAILURE}, *EVENTS[-2:]],
    "one choice of two": COMPLETION | {"choices": COMPLETION["choices"] + completion(finish="error")["choices"]},
    "no choices": COMPLETION | {"choices": []},
    "half a call": completion({"tool_calls": [CALL | {"function": {"arguments": '{"a"'}}]}, "length"),
    "failed server tool": MESSAGE | {"content": [SEARCH]},
    "two calls under one index": calls(CALL, OTHER_CALL),
    "two calls under one id": calls(CALL, CALL),
    "calls with no id": calls(OTHER_CALL | {"id": ""}, OTHER_CALL | {"id": ""}),
    "a name in pieces": calls(CALL, {"function": {"name": "_all"}}),
    "an unknown field in pieces": chunks({"audio": {"data": "QQ=="}}, {"audio": {"data": "QQ=="}}),
    "an unknown field of the choice": chunks(TEXT, each={"score": 1}, score=2),
    "a block that never stops": EVENTS[:-3] + EVENTS[-2:],
    "a block out of place": EVENTS[:2] + EVENTS[6:],
    "a second message": EVENTS[:-2] + EVENTS,
}


@pytest.mark.parametrize("name", UNFIT)
def test_an_unfit_answer_is_not_stored(name):
    server = Server(UNFIT[name])
    assert [server.hits(), server.hits(), server.cache.delete(everything=True)] == [False, False, 0]


@pytest.mark.parametrize(
    "answer", [completion(finish="length"), chunks(TEXT, finish="length"), ending("max_tokens"), ending("end_turn")]
)
def test_an_answer_that_stopped_or_reached_its_limit_is_stored(answer):
    server = Server(answer)
    assert [server.hits(), server.hits(stream=True), server.hits(stream=False)] == [False, True, True]


def test_interleaved_calls_and_lists_in_pieces_come_back_whole():
    head = CALL | {"index": 0, "function": {"name": "find", "arguments": '{"a"'}}
    pieces = [head, OTHER_CALL | {"index": 1}, head | {"function": {"name": "find", "arguments": ": 1}"}}]
    server = Server(chunks(*({"tool_calls": [piece]} for piece in pieces), each={"token_ids": [7]}))
    server.ask()
    (choice,) = server.ask(stream=False).to_dict()["choices"]
    assert (choice["message"]["tool_calls"], choice["token_ids"]) == ([CALL, OTHER_CALL], [7, 7, 7])


def test_a_stream_with_no_usage_does_not_answer_a_request_for_it():
    server = Server([chunk | {"usage": None} for chunk in chunks(TEXT)])
    assert [server.hits(), server.hits()] == [False, True]
    server.answer = completion()
    assert [server.hits(), server.hits(stream=True, stream_options={"include_usage": True})] == [False, True]
    assert not server.hits(stream=True, stream_options={"continuous_usage_stats": True})


def joined(message, **more):
    """As the first release made a response from a stream."""
    return COMPLETION | {"choices": [{"message": TEXT | message, "index": 0, "finish_reason": "stop", **more}]}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("stored", "hit"),
    [
        (COMPLETION, True),
        (MESSAGE, True),
        (joined({}), True),
        (completion(finish="error", error=FAILURE), False),
        (MESSAGE | {"stop_reason": "refusal"}, False),
        (MESSAGE | {"content": [MESSAGE["content"][2] | {"input": {}, "partial_json": '{"a"'}]}, False),
        (joined({"tool_calls": [CALL]}), False),  # It may have swallowed a call with no arguments.
        (joined({"channel": "finalfinal"}), False),
        (joined({}, token_ids=[7]), False),
    ],
)
def test_what_the_first_release_stored_is_replayed_only_if_it_is_right(stored, hit, stream):
    server = Server(COMPLETION if "choices" in stored else MESSAGE)
    server.ask()
    server.cache.store(Exchange.over_http(server.cache, "", server.requests[0]).request, stored)
    assert [server.hits(stream=stream), server.hits(), server.hits()] == [hit, hit or not stream, True]


@pytest.mark.parametrize(
    ("answer", "runs"),
    [
        (completion(), 1),
        ({"choices": [{"text": "Hello"}]}, 1),
        ({"object": "response", "status": "completed", "error": None}, 1),
        ({"object": "response", "status": "incomplete"}, 2),
        ({"choices": [{"text": "Hel", "finish_reason": "abort"}]}, 2),
        (completion(finish="error"), 2),
        (MESSAGE | {"stop_reason": "refusal"}, 2),
        ({"object": "error", "message": "busy"}, 2),
    ],
)
def test_a_function_that_returns_a_failure_runs_again(answer, runs):
    asked = []
    cached = wrap(lambda text: asked.append(text) or answer, ResponseCache(embedder=None), name="m")
    cached("Hi"), cached("Hi")
    assert len(asked) == runs
