"""OpenAI's Chat Completions, with DeepSeek's fields of usage."""

import dataclasses
import secrets
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tierkv.service.gateway import agents, bodies, tools
from tierkv.service.gateway.bodies import Closed, Object
from tierkv.service.gateway.chat import (
    Call,
    Change,
    Chat,
    Event,
    Keep,
    Part,
    RefusedError,
    Reply,
    Sampling,
    ToolUse,
    Turn,
    Usage,
)

ID_PREFIX = "chatcmpl-"
KEEPS = {"in_memory": Keep(300), "30m": Keep(1800), "12h": Keep(43_200, True), "24h": Keep(86_400, True)}
KEEPS["in-memory"] = KEEPS["in_memory"]
_FINISHES = {"end": "stop", "stop": "stop", "calls": "tool_calls", "length": "length", "context": "length"}
Retention = Literal["in_memory", "in-memory", "24h"]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class Breakpoint(Object):
    mode: Literal["explicit"]
    ttl: Literal["30m", "12h"] | None = None


class Text(Object):
    type: Literal["text"]
    text: str
    prompt_cache_breakpoint: Breakpoint | None = None


class Named(Object):
    name: bodies.ToolName


class Invocation(Named):
    arguments: str


class ToolCall(Object):
    id: str
    function: Invocation


class Message(Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Text], bodies.text_or_blocks(list[Text])] | None = None
    tool_calls: list[ToolCall] = Field(default_factory=list)
    tool_call_id: str | None = None


class Function(Named):
    description: str = ""
    parameters: dict[str, Any] = Field(default_factory=dict)


class Tool(Object):
    type: Literal["function"]
    function: Function


class CacheOptions(Closed):
    mode: Literal["implicit", "explicit"] = "implicit"
    ttl: Literal["30m", "12h"] = "30m"
    prewarm: bool = False
    comparison_response_id: str | None = None

    @property
    def written(self) -> int:
        """How many of the latest breakpoints count. OpenAI does not refuse more."""
        return 3 if self.mode == "implicit" else 4

    def keeps_of_all(self, retention: Retention | None, is_marked: bool) -> tuple[Keep, ...]:
        """The breakpoints at the end of the prompt."""
        is_asked = self.mode == "implicit" and (is_marked or self.model_fields_set - {"comparison_response_id"})
        return tuple(KEEPS[ttl] for ttl in (retention, self.ttl if is_asked else None) if ttl)


class StreamOptions(Object):
    include_usage: bool = False


class Format(Object):
    type: Literal["text"]


class Body(Closed):
    model: str
    messages: Annotated[list[Message], Field(min_length=1)]
    tools: list[Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Annotated[
        bodies.Stops,
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop, json_schema_input_type=str | list[str]),
    ] = Field(default_factory=list)
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: bodies.Fraction = 1.0
    top_k: bodies.TopK = 0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        default_factory=dict, max_length=1024
    )
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prompt_cache_key: str | None = None
    prompt_cache_retention: Retention | None = None
    prompt_cache_options: CacheOptions | None = None
    tierkv: bodies.Extension = bodies.Extension()
    # Clients send these by default. Any other value asks for what the gateway cannot do.
    n: Literal[1] = 1
    logprobs: Literal[False] = False
    top_logprobs: Literal[0] = 0
    response_format: Format | None = None
    modalities: list[Literal["text"]] | None = None
    # These change nothing here.
    metadata: Any = None
    prediction: Any = None
    reasoning_effort: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None
    user: Any = None
    verbosity: Any = None


def read(data: dict[str, Any]) -> Chat:
    body = bodies.validate(Body, data)
    options, functions = body.prompt_cache_options or CacheOptions(), [tool.function for tool in body.tools]
    marked = [text for message in body.messages for text in message.content or () if text.prompt_cache_breakpoint]
    for text in marked[: -options.written]:
        text.prompt_cache_breakpoint = None
    sampling = {field.name: getattr(body, field.name) for field in dataclasses.fields(Sampling)}
    sampling["logit_bias"] = {int(token): bias for token, bias in body.logit_bias.items()}
    return Chat(
        body.model,
        [tools.tool(f.name, f.description, f.parameters) for f in functions],
        _turns(body.messages, options.ttl),
        _tool_use(body),
        keep_all=options.keeps_of_all(body.prompt_cache_retention, bool(marked)),
        sampling=Sampling(**sampling),
        max_tokens=0 if options.prewarm else body.max_completion_tokens or body.max_tokens,
        stop=tuple(body.stop),
        stream=body.stream,
        stream_usage=body.stream_options.include_usage,
        cached=options.mode == "implicit" or bool(marked),
        compare_with=options.comparison_response_id,
        explain=body.tierkv.explain,
    )


def _tool_use(body: Body) -> ToolUse:
    """With `allowed_tools` every tool stays in the prompt, so that it still hits."""
    schemas, parallel = {tool.function.name: tool.function.parameters for tool in body.tools}, body.parallel_tool_calls
    match body.tool_choice, agents.allowed_tools(body.tool_choice):
        case str(mode), _:
            return bodies.tool_use(schemas, mode, None, parallel)
        case {"type": "function", "function": {"name": str(name)}}, _:
            return bodies.tool_use(schemas, "required", name, parallel)
        case _, ("auto" | "required" as mode, list(names)):
            return bodies.tool_use({name: schemas[name] for name in schemas if name in names}, mode, None, parallel)
    raise RefusedError('Name a tool as {"type": "function", "function": {"name": ...}}.', ("tool_choice",))


def _turns(messages: list[Message], ttl: str) -> list[Turn]:
    turns, calls = list[Turn](), set[str]()
    for number, message in enumerate(messages):
        if message.content is None and message.role != "assistant":
            raise RefusedError("Field required.", ("messages", number, "content"))
        parts = [
            Part(text.text, (KEEPS[mark.ttl or ttl],) if (mark := text.prompt_cache_breakpoint) else ())
            for text in message.content or ()
            if text.text or not message.tool_calls
        ]
        if message.role == "tool":
            bodies.check_answered(message.tool_call_id, calls, ("messages", number, "tool_call_id"))
            keeps = tuple(keep for part in parts for keep in part.keeps)
            parts = [tools.result(str(message.tool_call_id), "\n".join(part.text for part in parts), keeps)]
        for call in message.tool_calls:
            calls.add(call.id)
            parts.append(tools.call(call.id, call.function.name, call.function.arguments))
        role = {"developer": "system", "tool": "user"}.get(message.role, message.role)
        if role == "user" and number and messages[number - 1].role == "tool":
            turns[-1].parts.extend(parts)
        else:
            turns.append(Turn(role, parts))
    return turns


def write(reply: Reply) -> dict[str, Any]:
    text = "".join(item for item in reply.content if isinstance(item, str))
    calls = [_call(item) for item in reply.content if isinstance(item, Call)]
    message: dict[str, Any] = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
    choice = _choice(reply) | {"message": message | ({"tool_calls": calls} if calls else {})}
    return _head(reply, "chat.completion") | {"choices": [choice], "usage": write_usage(reply.usage)} | extras(reply)


async def stream(chat: Chat, first: Reply, rest: AsyncIterator[Event]) -> AsyncIterator[str]:
    head, calls = _head(first, "chat.completion.chunk") | ({"usage": None} if chat.stream_usage else {}), 0

    def chunk(reply: Reply, delta: dict[str, Any]) -> str:
        ours = extras(reply) if reply.finish else {}
        return bodies.event(head | {"choices": [_choice(reply) | {"delta": delta}]} | ours)

    yield chunk(first, {"role": "assistant", "content": ""})
    try:
        async for item in rest:
            if isinstance(item, str):
                yield chunk(first, {"content": item})
            elif isinstance(item, Call):
                yield chunk(first, {"tool_calls": [{"index": calls} | _call(item)]})
                calls += 1
            else:
                yield chunk(item, {})
                if chat.stream_usage:
                    yield bodies.event(head | {"choices": [], "usage": write_usage(item.usage)})
    except RefusedError as refusal:
        yield bodies.event(error(refusal))
    yield "data: [DONE]\n\n"


def error(refusal: RefusedError) -> dict[str, Any]:
    place = "".join(f"[{step}]" if isinstance(step, int) else f".{step:.80}" for step in refusal.place)[1:]
    kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
    code = refusal.code or {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(refusal.status)
    message = f"{place}: {refusal}" if place else str(refusal)
    return {"error": {"message": message, "type": kind, "param": place or None, "code": code}}


def _head(reply: Reply, kind: str) -> dict[str, Any]:
    return {"id": reply.id, "object": kind, "created": reply.created, "model": reply.model} | bodies.mark(reply)


def _choice(reply: Reply) -> dict[str, Any]:
    return {"index": 0, "logprobs": None, "finish_reason": reply.finish and _FINISHES[reply.finish]}


def _call(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": tools.dump(call.arguments)}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def write_usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "total_tokens": usage.prompt + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.all_written},
        "prompt_cache_hit_tokens": usage.cached,
        "prompt_cache_miss_tokens": usage.prompt - usage.cached,
    }


def extras(reply: Reply) -> dict[str, Any]:
    notes = {"tierkv": reply.notes} if reply.notes else {}
    return notes | ({"prompt_cache_diagnostics": _diagnostics(reply.change)} if reply.change else {})


def _diagnostics(change: Change) -> dict[str, Any]:
    if change.what == "not_found":
        return {"type": "comparison_response_not_found"}
    if change.what == "nothing":
        return {"type": "unavailable" if change.missed_tokens else "cache_hit"}
    reason = "tools_changed" if change.what == "tools" else "input_changed"
    return {"type": "cache_miss", "reason": reason, "cache_missed_tokens": change.missed_tokens}
