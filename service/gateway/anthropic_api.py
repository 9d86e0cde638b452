"""Anthropic's Messages."""

import dataclasses
import secrets
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import Field

from tierkv.service.gateway import bodies, tools
from tierkv.service.gateway.bodies import Closed, Object
from tierkv.service.gateway.chat import (
    Call,
    Change,
    Chat,
    Event,
    Keep,
    Part,
    Place,
    RefusedError,
    Reply,
    Sampling,
    Turn,
    Usage,
)

ID_PREFIX = "msg_"
_MAX_BREAKPOINTS = 4
KEEPS = {"5m": Keep(300), "1h": Keep(3600)}
_FINISHES = {"end": "end_turn", "stop": "stop_sequence", "calls": "tool_use", "length": "max_tokens"}
_FINISHES |= {"context": "model_context_window_exceeded"}
_ERRORS = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ERRORS |= {429: "rate_limit_error", 503: "overloaded_error"}


class CacheControl(Object):
    """Agents add fields of their own, such as `scope`."""

    type: Literal["ephemeral"] = "ephemeral"
    ttl: Literal["5m", "1h"] = "5m"


class Markable(Object):
    cache_control: CacheControl | None = None


class Text(Markable):
    type: Literal["text"]
    text: str


class ToolReference(Markable):
    """What a search for tools has found. Every tool is in the prompt already, so only its name is needed."""

    type: Literal["tool_reference"]
    tool_name: bodies.ToolName

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can be called."


_Texts = Annotated[list[Text], bodies.text_or_blocks(list[Text])]
_Found = list[Annotated[Text | ToolReference, Field(discriminator="type")]]


class ToolUse(Markable):
    type: Literal["tool_use"]
    id: str
    name: bodies.ToolName
    input: dict[str, Any]


class ToolResult(Markable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[_Found, bodies.text_or_blocks(_Found)] = Field(default_factory=list)
    is_error: bool = False


class Thinking(Object):
    """Another model's, in a chat that began there. It is left out."""

    type: Literal["thinking", "redacted_thinking"]


_Blocks = list[Annotated[Text | ToolReference | ToolUse | ToolResult | Thinking, Field(discriminator="type")]]


class Message(Object):
    role: Literal["user", "assistant", "system"]
    content: Annotated[_Blocks, bodies.text_or_blocks(_Blocks)]


class Tool(Markable):
    type: Literal["custom"] = "custom"
    name: bodies.ToolName
    description: str = ""
    input_schema: dict[str, Any]


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Diagnostics(Closed):
    previous_message_id: str | None = None


class OutputConfig(Closed):
    effort: Any = None


class CountBody(Markable, Closed):
    model: str
    messages: Annotated[list[Message], Field(min_length=1)]
    system: _Texts = Field(default_factory=list)
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    # These change nothing here.
    context_management: Any = None
    output_config: OutputConfig | None = None
    speed: Any = None
    thinking: Any = None


class Body(CountBody):
    max_tokens: Annotated[int, Field(ge=0)]
    stop_sequences: bodies.Stops = Field(default_factory=list)
    temperature: bodies.Fraction = 1.0
    top_p: bodies.Fraction = 1.0
    top_k: bodies.TopK = 0
    stream: bool = False
    diagnostics: Diagnostics = Diagnostics()
    tierkv: bodies.Extension = bodies.Extension()
    # Nor do these.
    inference_geo: Any = None
    metadata: Any = None
    service_tier: Any = None


def read(data: dict[str, Any]) -> Chat:
    body = bodies.validate(Body, data)
    return dataclasses.replace(
        read_prompt(body),
        sampling=Sampling(body.temperature, body.top_p, body.top_k),
        max_tokens=body.max_tokens,
        stop=tuple(body.stop_sequences),
        stream=body.stream,
        compare_with=body.diagnostics.previous_message_id,
        explain=body.tierkv.explain,
    )


def read_prompt(body: CountBody) -> Chat:
    places, calls = list[Place](), set[str]()

    def keeps(block: Markable, *place: str | int) -> tuple[Keep, ...]:
        if not block.cache_control:
            return ()
        places.append((*place, "cache_control"))
        return (KEEPS[block.cache_control.ttl],)

    def part(block: Text | ToolReference | ToolUse | ToolResult, *place: str | int) -> Part:
        if isinstance(block, ToolUse):
            calls.add(block.id)
            return tools.call(block.id, block.name, tools.dump(block.input), keeps(block, *place))
        if isinstance(block, ToolResult):
            bodies.check_answered(block.tool_use_id, calls, (*place, "tool_use_id"))
            inner = tuple(k for n, item in enumerate(block.content) for k in keeps(item, *place, "content", n))
            text = "Error: " * block.is_error + "\n".join(item.text for item in block.content)
            return tools.result(block.tool_use_id, text, inner + keeps(block, *place))
        return Part(block.text, keeps(block, *place))

    listed = [
        tools.tool(tool.name, tool.description, tool.input_schema, keeps(tool, "tools", n))
        for n, tool in enumerate(body.tools)
    ]
    system = [part(block, "system", n) for n, block in enumerate(body.system) if block.text]
    turns = [Turn("system", system)] if system else []
    for number, message in enumerate(body.messages):
        if not turns or turns[-1].role != message.role:
            turns.append(Turn(message.role, []))
        for n, block in enumerate(message.content):
            if not isinstance(block, Thinking):
                turns[-1].parts.append(part(block, "messages", number, "content", n))
    keep_all = () if turns[-1].parts and turns[-1].parts[-1].keeps else keeps(body)
    check_breakpoints(places)
    choice = body.tool_choice
    name = choice.name if choice.type == "tool" else None
    schemas = {tool.name: tool.input_schema for tool in body.tools}
    use = bodies.tool_use(schemas, choice.type, name, not choice.disable_parallel_tool_use)
    return Chat(body.model, listed, turns, use, continues=turns[-1].role == "assistant", keep_all=keep_all)


def check_breakpoints(places: list[Place]) -> None:
    if len(places) > _MAX_BREAKPOINTS:
        message = f"A maximum of {_MAX_BREAKPOINTS} blocks with cache_control may be provided. Found {len(places)}."
        raise RefusedError(message, places[_MAX_BREAKPOINTS])


def write(reply: Reply) -> dict[str, Any]:
    head = {"id": reply.id, "type": "message", "role": "assistant", "model": reply.model} | bodies.mark(reply)
    body = head | {"content": list(map(_block, reply.content)), "usage": write_usage(reply.usage)}
    return body | _stop(reply) | extras(reply)


async def stream(chat: Chat, first: Reply, rest: AsyncIterator[Event]) -> AsyncIterator[str]:
    def event(kind: str, **fields: Any) -> str:
        return bodies.event({"type": kind, **fields}, kind)

    index, in_text = 0, False
    start = write(first)
    if not first.usage.written:
        del start["usage"]["cache_creation"]  # It may not be known yet, and clients never update it.
    yield event("message_start", message=start)
    try:
        async for item in rest:
            if in_text and not isinstance(item, str):
                yield event("content_block_stop", index=index)
                index, in_text = index + 1, False
            if isinstance(item, str):
                if not in_text:
                    yield event("content_block_start", index=index, content_block=_block(""))
                yield event("content_block_delta", index=index, delta={"type": "text_delta", "text": item})
                in_text = True
            elif isinstance(item, Call):
                delta = {"type": "input_json_delta", "partial_json": tools.dump(item.arguments)}
                yield event("content_block_start", index=index, content_block=_block(Call(item.name, {})))
                yield event("content_block_delta", index=index, delta=delta)
                yield event("content_block_stop", index=index)
                index += 1
            else:
                yield event("message_delta", delta=_stop(item), usage=write_usage(item.usage), **extras(item))
                yield event("message_stop")
    except RefusedError as refusal:
        yield bodies.event(error(refusal), "error")


def error(refusal: RefusedError) -> dict[str, Any]:
    place = ".".join(str(step)[:80] for step in refusal.place)
    kind = _ERRORS.get(refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": f"{place}: {refusal}" if place else str(refusal)}}


def _block(item: str | Call) -> dict[str, Any]:
    if isinstance(item, str):
        return {"type": "text", "text": item}
    return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": item.name, "input": item.arguments}


def _stop(reply: Reply) -> dict[str, Any]:
    return {"stop_reason": reply.finish and _FINISHES[reply.finish], "stop_sequence": reply.stop_sequence}


def write_usage(usage: Usage) -> dict[str, Any]:
    by_ttl = {f"ephemeral_{ttl}_input_tokens": usage.written.get(keep.seconds, 0) for ttl, keep in KEEPS.items()}
    return {
        "input_tokens": usage.plain,
        "cache_creation_input_tokens": usage.all_written,
        "cache_read_input_tokens": usage.cached,
        "cache_creation": by_ttl,
        "output_tokens": usage.output,
    }


def extras(reply: Reply) -> dict[str, Any]:
    return {"diagnostics": reply.change and _diagnostics(reply.change)} | (
        {"tierkv": reply.notes} if reply.notes else {}
    )


def _diagnostics(change: Change) -> dict[str, Any] | None:
    if change.what == "not_found":
        return {"cache_miss_reason": {"type": "previous_message_not_found"}}
    if change.what == "nothing":
        return {"cache_miss_reason": {"type": "unavailable"}} if change.missed_tokens else None
    return {"cache_miss_reason": {"type": f"{change.what}_changed", "cache_missed_input_tokens": change.missed_tokens}}
