"""Turns what each tool logs, be it a call or a whole session, into flat requests with the same field names."""

import json
from collections.abc import Iterator
from typing import Any

from tierkv.errors import InputError
from tierkv.traces.prompt import ENVELOPES, SCOPE, is_message, show
from tierkv.traces.records import BLOCK_SIZES, HASHES, STARTS, TOKENS, WRAPPERS, field_name, number_in

Fields = dict[str, Any]
Requests = Iterator[tuple[str, Fields]]

# Fields that are worked out here. No field of a file can clash with them, since its name loses its spaces.
SESSION = " session"  # What the requests of one session have in common, where the record held them all.
OWN_IDS = " own ids"  # The same, if its block ids mean nothing outside it.
IN_SECONDS = " in seconds"
NEW_MESSAGES = " new messages"  # A turn, where the file leaves out what came before it in its session.
ANSWER = " answer"  # Its text, where the file does not count its tokens.
ENDING = " ending"
DOUBT = " doubt"  # Why its text is not what the model read.
SKIPPED = " skipped"  # Why no model saw this record.

_BAILIAN_BLOCK_TOKENS = 16
_INHERITED = (*BLOCK_SIZES, *SCOPE, "hash_id_scope")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant"}
_ROLES |= {"model": "assistant", "function_call": "assistant", "observation": "tool"}
_LANGFUSE_OTHERS = {"span", "event", "agent", "tool", "chain", "retriever", "evaluator", "embedding", "guardrail"}
_LITELLM_GENERATIONS = ("completion", "responses", "messages", "generate_content", "pass_through")
_USAGE = {
    "prompt_tokens": ("prompt_tokens", "input"),
    "output_tokens": ("completion_tokens", "output_tokens", "output"),
}
_OPTIONS = ("model_parameters", "modelparameters", "extra_body", "extra")
_UNUSUAL = {*ENVELOPES, *STARTS, *_OPTIONS, "proxy_server_request", "response", "usage", "text_input", "texts"}


def requests_of(record: object, origin: str) -> Requests:
    """Each with its place in the file."""
    fields = _flat(record)
    if isinstance(fields.get("turns"), list):
        return _aiperf_turns(fields, origin)
    if key := next((key for key in ("conversations", "conversation") if isinstance(fields.get(key), list)), None):
        return _sharegpt_turns(fields, fields[key], origin)
    if not fields.keys() & {*HASHES, *TOKENS, "messages", "prompt"}:
        for key in (*WRAPPERS, "payloads"):
            if isinstance(fields.get(key), list):
                return _session(fields, key, origin)
    if "session_id" in fields and "text_input" in fields:
        fields[NEW_MESSAGES] = [{"role": "user", "content": fields["text"]}]
    elif "session_id" in fields and fields.get("message_mode") == "delta" and isinstance(fields.get("messages"), list):
        fields[NEW_MESSAGES] = fields["messages"]
    return iter([(origin, fields)])


def _flat(record: object) -> Fields:
    if isinstance(record, list):
        return {"prompt" if any(map(is_message, record[:1])) else "tokens": record}
    if isinstance(record, str):
        return {"prompt": record}
    if not isinstance(record, dict):
        raise InputError(f"{show(record)} is not a request. Give an object or a list of tokens.")
    fields = _named(record)
    if "parent_chat_id" in fields:
        fields = {"block_size": _BAILIAN_BLOCK_TOKENS, IN_SECONDS: True} | fields
    if not _UNUSUAL.isdisjoint(fields):
        _unwrap(fields)
    # Beside text, `stop` is the request's own list of the strings at which to stop.
    endings = ("finish_reason", "stop_reason", *(() if fields.keys() & {"messages", "prompt"} else ("stop",)))
    if ending := next((fields[key] for key in endings if isinstance(fields.get(key), str)), None):
        fields[ENDING] = ending.strip().lower()
    return fields


def _named(record: object) -> Fields:
    return {field_name(k): v for k, v in record.items() if v is not None} if isinstance(record, dict) else {}


def _decoded(value: object) -> object:
    """An export of a database has its columns of JSON as text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def _unwrap(fields: Fields) -> None:
    """Takes a request out of what batch files, proxies and tracing tools put round it."""
    if not fields.keys().isdisjoint(STARTS):
        _read_observation(fields)
    for envelope in ("proxy_server_request", *ENVELOPES):
        if isinstance(inner := _decoded(fields.get(envelope)), dict):
            del fields[envelope]
            fields |= _flat(inner)
    for key in _OPTIONS:
        options = _named(_decoded(fields.get(key)))
        options |= _named(options.get("extra_body"))
        fields |= {name: options[name] for name in ("tools", "cache_salt") if name in options and name not in fields}
    if "text_input" in fields or "texts" in fields:
        fields["text"] = _aiperf_text(fields)
    response = _named(_decoded(fields.get("response")))
    for holder in (response, *map(_named, choices[:1] if isinstance(choices := response.get("choices"), list) else ())):
        fields |= {key: holder[key] for key in ("finish_reason", "stop_reason") if key in holder}
    for usage in (*map(fields.get, ("usage_details", "usagedetails", "usage")), response.get("usage")):
        counts = _named(_decoded(usage))
        if "input" in counts:  # Langfuse counts the cached tokens apart.
            parts = (key for key in counts if key == "input" or key.startswith(("input_cache", "cache_")))
            counts["input"] = sum(number_in(counts[key]) or 0 for key in parts)
        fields |= {name: counts[key] for name, keys in _USAGE.items() for key in keys if key in counts}


def _read_observation(fields: Fields) -> None:
    """LiteLLM and Langfuse log much that never reached a model."""
    kind, call = (str(fields.get(key, "")).strip().lower() for key in ("type", "call_type"))
    if kind in _LANGFUSE_OTHERS or (call and not any(word in call for word in _LITELLM_GENERATIONS)):
        fields[SKIPPED] = "are not generations"
    elif str(fields.get("cache_hit")).strip().lower() == "true":
        fields[SKIPPED] = "were answered from the proxy's own cache"
    elif str(fields.get("status")).strip().lower() == "failure":
        fields[SKIPPED] = "failed"
    if "messages" in fields:
        fields["messages"] = _decoded(fields["messages"])
        if not fields["messages"]:  # LiteLLM's table of spend has the request in another column.
            del fields["messages"]
        elif isinstance(fields["messages"], str):
            fields["prompt"] = fields.pop("messages")
    if kind == "generation":
        fields.setdefault("model", fields.get("provided_model_name", ""))
        if isinstance(given := _decoded(fields.get("input")), dict):
            del fields["input"]
            fields |= _flat(given)
        elif isinstance(given, list):
            fields["input"] = given
        elif isinstance(given, str) and given.lstrip().startswith(('[{"', '{"')):
            fields[DOUBT] = "have JSON that is damaged or cut short, and is read as plain text"


def _session(fields: Fields, key: str, origin: str) -> Requests:
    """A record that holds requests: kv-cache-tester's sessions, aiperf's payloads, or a list with a heading."""
    shared = {name: fields[name] for name in _INHERITED if name in fields}
    items = fields[key]
    if key == "payloads" or any("t" in _named(item) for item in items[:1]):
        shared[SESSION] = session = object()
        if str(fields.get("hash_id_scope", "local")).strip().lower() != "global" and key != "payloads":
            shared[OWN_IDS] = session
    requests = _items(items, shared, origin, start=0)
    return _aiperf_payloads(list(requests)) if key == "payloads" else requests


def _items(items: list[Any], shared: Fields, origin: str, start: float) -> Requests:
    """A sub-agent's times count from its own `start` in some corpora, and from the session's in others."""
    shift = None
    for number, item in enumerate(items, 1):
        place = f"{origin}, request {number}"
        try:
            fields = _flat(item)
        except InputError as error:
            raise InputError(f"request {number}: {error}") from None
        if (seconds := number_in(fields.get("t"))) is not None:
            shift = (start if seconds < start else 0) if shift is None else shift
            fields["t"] = seconds = seconds + shift
        if isinstance(fields.get("requests"), list):
            yield from _items(fields["requests"], shared, place, start if seconds is None else seconds)
        else:
            yield place, shared | fields


def _sharegpt_turns(fields: Fields, turns: list[Any], origin: str) -> Requests:
    """Each answer was one request, for all that came before it. So is a last question that has none."""
    shared = {key: _decoded(fields[key]) for key in ("tools",) if fields.get(key)} | {SESSION: object()}
    shared |= {key: fields[key] for key in (*_INHERITED, "system") if key in fields}
    messages: list[Fields] = []
    for number, turn in enumerate(map(_named, turns), 1):
        role, text = turn.get("from", turn.get("role")), turn.get("value", turn.get("content"))
        if not isinstance(role, str) or text is None:
            raise InputError(f'turn {number} must have "from" and "value", not {show(turns[number - 1])}.')
        role = _ROLES.get(role.strip().lower(), role.strip().lower())
        if role == "assistant" and messages and messages[-1]["role"] != role:
            yield f"{origin}, turn {number}", shared | {"messages": messages[:], ANSWER: text}
        messages.append({"role": role, "content": text})
    if messages and messages[-1]["role"] != "assistant":
        yield f"{origin}, turn {len(turns)}", shared | {"messages": messages}


def _aiperf_turns(fields: Fields, origin: str) -> Requests:
    shared = {key: fields[key] for key in _INHERITED if key in fields} | {SESSION: object()}
    for number, own in enumerate(map(_flat, fields["turns"]), 1):
        message = {"role": own.get("role", "user"), "content": _aiperf_text(own)}
        yield f"{origin}, turn {number}", shared | own | {NEW_MESSAGES: [message]}


def _aiperf_payloads(payloads: list[tuple[str, Fields]]) -> Requests:
    """Those that aiperf made have each only its own turn. Those that it replays as they were logged have answers."""
    chats = [fields for _, fields in payloads if isinstance(fields.get("messages"), list)]
    if not any(_named(message).get("role") == "assistant" for fields in chats for message in fields["messages"]):
        for fields in chats:
            fields[NEW_MESSAGES] = fields["messages"]
    return iter(payloads)


def _aiperf_text(fields: Fields) -> str:
    given = next((fields[key] for key in ("text", "text_input", "texts", "prompt") if key in fields), None)
    groups = given if isinstance(given, list) else [given]
    texts = [text for group in groups for text in _listed(_named(group).get("contents", group))]
    if not all(isinstance(text, str) for text in texts):
        raise InputError(f'a turn must have "text" or "texts", and this is {show(fields)}.')
    return "\n".join(texts)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
