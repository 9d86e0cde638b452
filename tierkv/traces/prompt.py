"""One logged request, whatever API it was written for, as the text that the model reads."""

import json
import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from itertools import takewhile
from typing import Any

from tierkv.errors import InputError

# Roles of the parts that are not chat messages. The space keeps them apart from any role in a log.
TEXT, TOOLS = " text", " tools"
# What batch files and proxies put round a request.
ENVELOPES = ("request", "body", "params", "payload")
# Requests share blocks only if all of these are equal.
SCOPE = ("tenant", "model", "cache_salt")
# Claude Code starts its system prompt with a line for the provider's accounts, which differs in each request.
BILLING_LINE = re.compile(r"\A\s*x-anthropic-billing-header:.*\n*")

_BODIES = ("messages", "prompt", "text")
_MEDIA = {"image", "image_url", "input_image", "input_audio", "audio_url", "video_url", "file", "input_file"}
_FORMS = 'Give a string, a list of messages, or an object with "text", "prompt" or "messages".'


@dataclass(frozen=True, slots=True)
class Part:
    """`number` counts the entries of `messages` from 1, and is 0 for a part from elsewhere."""

    role: str
    number: int
    text: str


@dataclass(frozen=True, slots=True)
class Prompt:
    """`origin` names its place in the log. Only prompts of the same `scope` can share blocks."""

    origin: str
    scope: str
    parts: tuple[Part, ...]


def is_message(value: object) -> bool:
    return isinstance(value, dict) and "role" in _fold_keys(value)


def parse_prompt(record: object, origin: str) -> Prompt:
    if isinstance(record, str | list):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise InputError(f"{show(record)} is not a prompt. {_FORMS}")
    request = _fold_keys(record)
    for envelope in ENVELOPES:
        if isinstance(request.get(envelope), dict):
            request |= _fold_keys(request[envelope])
    if "input" in request and not any(isinstance(request.get(key), str | list) for key in _BODIES):
        request |= _as_chat(request)
    scope = json.dumps([str(request.get(key, "")) for key in SCOPE])
    key = next((key for key in _BODIES if key in request), None)
    if key is None:
        raise InputError(f"there is no prompt in {show(record)}. {_FORMS}")

    parts = []
    if request.get("tools"):
        parts.append(Part(TOOLS, 0, _dump(request["tools"])))
    if request.get("system"):
        parts.append(Part("system", 0, _content(request["system"])))
    body = request[key]
    if isinstance(body, str) and key != "messages":
        parts.append(Part("user" if parts else TEXT, 0, body))
    elif isinstance(body, list) and body:
        parts += [_message(message, number) for number, message in enumerate(body, 1)]
    else:
        wanted = "a list of messages" if key == "messages" else "text or a list of messages"
        raise InputError(f'"{key}" must be {wanted}, not {show(body)}.')
    return Prompt(origin, scope, tuple(parts))


def _as_chat(request: dict[str, Any]) -> dict[str, Any]:
    """OpenAI's Responses have other names, and items with no role."""
    items = request["input"] if isinstance(request["input"], list) else [{"role": "user", "content": request["input"]}]
    messages = [item if is_message(item) else {"role": "assistant", "content": item} for item in items]
    return {"system": request.get("instructions") or request.get("system"), "messages": messages}


def _message(value: object, number: int) -> Part:
    message = _fold_keys(value) if isinstance(value, dict) else {}
    role = message.get("role")
    calls = [_dump(message[key]) for key in ("tool_calls", "function_call") if message.get(key)]
    if not isinstance(role, str) or not role.strip():
        raise InputError(f'message {number} must be an object with a "role", not {show(value)}.')
    role = role.strip().lower()
    if "content" not in message and not calls and role != "assistant":
        raise InputError(f'message {number} has no "content".')
    pieces = [_content(message.get("name")), _content(message.get("content")), *calls]
    return Part(role, number, "\n".join(filter(None, pieces)))


def _content(content: object) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(map(_content, content))
    if not isinstance(content, dict):
        raise InputError(f"content must be text or a list of parts, not {show(content)}.")
    part = _fold_keys(content)
    part.pop("cache_control", None)
    kind, text = str(part.get("type")), part.get("text")
    if isinstance(text, str):
        return text
    if kind == "tool_result":
        return _content(part.get("content"))
    if kind in _MEDIA or "source" in part:
        # Its size in tokens is unknown. What matters here is whether two prompts hold the same one.
        return f"[{kind} {sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()[:12]}]"
    return _dump(part)


def _fold_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Keys in lower case, without those whose value is null."""
    return {key.strip().lower(): value for key, value in record.items() if value is not None}


def _dump(value: object) -> str:
    """Keeps the order of keys, as chat templates do. A provider's cache marker never reaches the model."""
    if isinstance(value, list):
        value = [{k: v for k, v in x.items() if k != "cache_control"} if isinstance(x, dict) else x for x in value]
    return json.dumps(value, ensure_ascii=False)


def show(value: object) -> str:
    text = json.dumps(value, default=lambda _: None)
    return text if len(text) <= 80 else text[:77] + "..."


def common_length(one: Iterable[object], other: Iterable[object]) -> int:
    """Of the start that two prompts share, as text or as tokens."""
    return sum(takewhile(bool, map(operator.eq, one, other)))
