"""Between a whole response and its server-sent events, in OpenAI's format and in Anthropic's."""

import json
import re
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

_DATA = re.compile(rb"^data: ?(.*?)\r?$", re.MULTILINE)
_END = re.compile(rb'^data: ?(\[DONE\]|\{\s*"type":\s*"message_stop".*\})\r?\n', re.MULTILINE)
_TEXTS = {"content", "refusal", "reasoning", "reasoning_content"}
_PIECES = _TEXTS | {"arguments", "input", "annotations", "token_ids"}
_PIECES |= {"text", "thinking", "signature", "partial_json", "citations"}
_NAMES = {"index", "role", "id", "type", "name", "format", "channel"}  # Some servers repeat these in each chunk.
_CHOICE = {"index", "message", "logprobs", "finish_reason", "native_finish_reason", "stop_reason"}
_STOP = ("stop_reason", "stop_sequence", "stop_details")


def has_ended(tail: bytes) -> bool:
    return bool(_END.search(tail))


def assemble(stream: bytes) -> Json | None:
    """None unless the events make a whole response in just one way, with no error and nothing unknown among them."""
    try:
        events = [json.loads(data) for data in _DATA.findall(stream) if data != b"[DONE]"]
        if any(event.get("error") for event in events):
            return None
        return _completion(events) if "choices" in events[0] else _message(events)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def is_whole(response: Json) -> bool:
    """True of a chat response that says how it ended, and that `replay` can stream."""
    try:
        replay(response, with_usage=False)
        ends = [c["finish_reason"] for c in response["choices"]] if "choices" in response else [response["stop_reason"]]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return False
    return all(ends)


def joined_by_first_release(response: Json) -> bool:
    """It began each choice that it made from a stream with `message`, and left no other sign."""
    return any(next(iter(choice)) == "message" for choice in response.get("choices", ()))


def is_only_text(response: Json) -> bool:
    """The first release joined text rightly. It could fuse tool calls, and double or drop other fields."""
    return all(
        {name for name, value in choice["message"].items() if value} <= _TEXTS | {"role"}
        and {name for name, value in choice.items() if value} <= _CHOICE
        for choice in response["choices"]
    )


def _extend(whole: Json, delta: Json, repeats: bool = False) -> None:
    """Raises ValueError for a second value of a field that is not known to come in pieces.

    That value may be a piece, a replacement or, in a tool call, the start of another call under the same index.
    """
    for name, value in delta.items():
        if name == "tool_calls":
            for call in value or ():
                _extend(whole.setdefault(name, {}).setdefault(call.pop("index"), {}), call)
        elif isinstance(value, dict):
            whole[name] = whole.get(name) or {}
            _extend(whole[name], value, repeats and name != "message")
        elif value in (None, "", []) or whole.get(name) in (None, "", []):
            if value is not None:
                whole[name] = whole.get(name) or value
        elif name in _PIECES and isinstance(value, str | list) and type(value) is type(whole[name]):
            whole[name] += value
        elif value != whole[name] or not (repeats or name in _NAMES):
            raise ValueError(name)


def _completion(chunks: list[Json]) -> Json | None:
    whole: Json = {}
    choices: dict[int, Json] = {}
    for chunk in chunks:
        whole |= {name: value for name, value in chunk.items() if value and name != "obfuscation"}
        for part in chunk["choices"]:
            empty = {"index": part["index"], "message": {"role": "assistant", "content": None}}
            part["message"] = part.pop("delta", None)
            _extend(choices.setdefault(part["index"], empty), part, repeats=True)
    for choice in choices.values():
        if calls := choice["message"].get("tool_calls"):
            choice["message"]["tool_calls"] = [calls[index] for index in sorted(calls)]
            if not all(call.get("id") for call in calls.values()):  # Nothing would show where a second one began.
                return None
    if not choices or not all("finish_reason" in choice for choice in choices.values()):
        return None
    return whole | {"object": "chat.completion", "choices": [choices[index] for index in sorted(choices)]}


def _message(events: list[Json]) -> Json | None:
    whole: Json = {}
    unfinished: dict[int, Json] = {}
    for event in events:
        match event["type"], event.get("delta", {}).get("type"):
            case "message_start", _ if not whole:
                whole = event["message"]
            case "content_block_start", _ if event["index"] == len(whole["content"]):
                unfinished[event["index"]] = event["content_block"]
                whole["content"].append(event["content_block"])
            case "content_block_delta", "citations_delta":
                _extend(unfinished[event["index"]], {"citations": [event["delta"]["citation"]]})
            case "content_block_delta", "text_delta" | "thinking_delta" | "signature_delta" | "input_json_delta":
                del event["delta"]["type"]
                _extend(unfinished[event["index"]], event["delta"])
            case "content_block_stop", _:
                block = unfinished.pop(event["index"])
                if arguments := block.pop("partial_json", None):
                    block["input"] = json.loads(arguments)
            case "message_delta", _:
                whole |= event.pop("delta")
                whole["usage"] |= {name: count for name, count in event.pop("usage").items() if count is not None}
                whole |= {name: value for name, value in event.items() if name != "type"}
            case "ping" | "message_stop", _:
                pass
            case _:
                return None
    return whole if whole.get("stop_reason") and not unfinished else None


def replay(response: Json, with_usage: bool) -> bytes:
    if "choices" in response:
        lines = [f"data: {json.dumps(chunk)}" for chunk in _chunks(response, with_usage)] + ["data: [DONE]"]
    else:
        lines = [f"event: {kind}\ndata: {json.dumps({'type': kind} | event)}" for kind, event in _events(response)]
    return "".join(f"{line}\n\n" for line in lines).encode()


def _chunks(response: Json, with_usage: bool) -> Iterator[Json]:
    head = response | {"object": "chat.completion.chunk", "usage": None}
    for choice in response["choices"]:
        rest, delta = {name: value for name, value in choice.items() if name != "message"}, dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        start = {"index": choice["index"], "finish_reason": None}
        yield head | {"choices": [start | {"delta": {"role": delta.pop("role", "assistant")}}]}
        yield head | {"choices": [start | {"delta": delta, "logprobs": rest.pop("logprobs", None)}]}
        yield head | {"choices": [rest | {"delta": {}}]}
    if with_usage and response.get("usage"):
        yield head | {"choices": [], "usage": response["usage"]}


def _events(response: Json) -> Iterator[tuple[str, Json]]:
    yield "message_start", {"message": response | {"content": []} | dict.fromkeys(_STOP)}
    for index, block in enumerate(response["content"]):
        texts = [name for name in ("text", "thinking", "signature") if name in block]
        start = block | dict.fromkeys(texts, "")
        deltas = [{"type": f"{name}_delta", name: block[name]} for name in texts]
        if "input" in block:
            start["input"] = {}
            deltas.append({"type": "input_json_delta", "partial_json": json.dumps(block["input"])})
        yield "content_block_start", {"index": index, "content_block": start}
        yield from (("content_block_delta", {"index": index, "delta": delta}) for delta in deltas)
        yield "content_block_stop", {"index": index}
    yield "message_delta", {"delta": {name: response.get(name) for name in _STOP}, "usage": response.get("usage")}
    yield "message_stop", {}
