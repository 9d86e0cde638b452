"""Rewrites what coding agents send and a model's template, or vLLM, cannot take as it is.

These work on a request's JSON before anything has checked it, so each leaves alone what it does not recognize.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

from tierkv.traces.prompt import BILLING_LINE

Json: TypeAlias = dict[str, Any]

_SYSTEM = ("system", "developer")
_TOOL_CHANGES = ("tool_addition", "tool_removal")  # vLLM takes these only from a system message, wherever it stands.


def objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def messages_key(body: Json) -> str:
    return "input" if body.get("messages") is None else "messages"


def blocks(body: Json) -> Iterator[Json]:
    """Those of each message, and those inside a tool's result."""
    for message in [*objects(body.get("messages")), *objects(body.get("input"))]:
        for block in [*objects(message.get("content")), *objects(message.get("output"))]:
            yield block
            if block.get("type") == "tool_result":
                yield from objects(block.get("content"))


def adapt(body: Json, one_system: bool) -> None:
    """`one_system` says that the model's template takes a system message only at the start."""
    key = messages_key(body)
    for name in ("system", "instructions"):
        _drop_billing_line(body, name)
    for message in objects(body.get(key)):
        if message.get("role") in _SYSTEM:
            _drop_billing_line(message, "content")
    for block in blocks(body):
        if (text := _as_text(block)) is not None:
            kept = {"cache_control": block["cache_control"]} if "cache_control" in block else {}
            block.clear()
            block.update(type="text", text=text, **kept)
    if one_system and isinstance(body.get(key), list):
        body[key] = _fold_system(body[key], "text" if key == "messages" else "input_text")


def _drop_billing_line(holder: Json, name: str) -> None:
    """It is meant for the provider. It changes with each request, so a model that read it would never hit."""
    if isinstance(holder.get(name), str):
        holder[name] = BILLING_LINE.sub("", holder[name])
    for block in objects(holder.get(name)) if name != "text" else ():
        _drop_billing_line(block, "text")


def _as_text(block: Json) -> str | None:
    match block:
        case {"type": "document", "source": {"type": "text", "data": str(data)}}:
            lines = [block.get("title"), block.get("context"), data]
        case {"type": "search_result", "content": list(content)}:
            lines = [block.get("title"), block.get("source"), *(item.get("text") for item in objects(content))]
        case _:
            return None
    return "\n".join(line for line in lines if line and isinstance(line, str))


def _fold_system(messages: list[Any], kind: str) -> list[Any]:
    """A later system message becomes part of the user's turn where it stands. Moved to the front, it would change the
    start of the prompt, and all that follows would miss."""
    folded, joins, tool_changes = list[Any](), False, list[Json]()
    for message in messages:
        is_system = _role(message) in _SYSTEM
        if is_system and folded:
            parts = _parts(message["content"], kind)
            tool_changes += [part for part in objects(parts) if part.get("type") in _TOOL_CHANGES]
            is_leading = len(folded) == 1 and _role(folded[0]) in _SYSTEM
            texts = [part for part in parts if part not in tool_changes]
            message = message | {"role": folded[0]["role"] if is_leading else "user", "content": texts}
        if folded and (joins or is_system) and _role(message) == _role(folded[-1]) is not None:
            before, after = (_parts(one["content"], kind) for one in (folded[-1], message))
            folded[-1] = folded[-1] | {"content": before + after}
        else:
            folded.append(message)
        joins = is_system
    return [{"role": "system", "content": tool_changes}, *folded] if tool_changes else folded


def _role(message: Any) -> Any:
    """None unless the message has content that another's can join."""
    return message.get("role") if isinstance(message, dict) and isinstance(message.get("content"), str | list) else None


def _parts(content: str | list[Any], kind: str) -> list[Any]:
    return [{"type": kind, "text": content}] if isinstance(content, str) else content


def allowed_tools(choice: Any) -> tuple[Any, list[Any]] | None:
    """The mode and the names of such a `tool_choice`, in the form of Chat Completions or of Responses."""
    match choice:
        case {"type": "allowed_tools", "allowed_tools": dict(allowed)} | ({"type": "allowed_tools"} as allowed):
            return allowed.get("mode", "auto"), list(map(tool_name, objects(allowed.get("tools"))))
    return None


def tool_name(tool: Json) -> Any:
    return (tool["function"] if isinstance(tool.get("function"), dict) else tool).get("name", tool.get("type"))
