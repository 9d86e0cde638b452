"""A request's breakpoints, and for each a request whose length, as vLLM counts it, says where the breakpoint is."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from tierkv.service.gateway import anthropic_api, bodies, openai_api
from tierkv.service.gateway.agents import Json, messages_key, objects
from tierkv.service.gateway.chat import Keep, Place
from tierkv.service.gateway.upstream.servers import Template

_Flag = Annotated[bool, Field(strict=False)]  # As vLLM reads it.
_WORD = {"role": "user", "content": "a"}  # Some templates refuse a chat that has no user's turn.
_OF_THE_PROMPT = (
    *("model", "system", "messages", "tools", "tool_choice", "thinking", "output_config", "reasoning_effort"),
    *("documents", "chat_template", "chat_template_kwargs", "add_special_tokens", "mm_processor_kwargs"),
)


class Breakpoint(NamedTuple):
    """`head` is the request cut off at the breakpoint, and its prompt has `tail` tokens more than lie before that.
    With no `head`, the breakpoint is at the end of the prompt."""

    keep: Keep
    head: Json | None = None
    tail: int = 0


class _Marked(bodies.Object):
    cache_control: anthropic_api.CacheControl | None = None
    prompt_cache_breakpoint: openai_api.Breakpoint | None = None


class _StreamOptions(bodies.Object):
    include_usage: _Flag = False
    continuous_usage_stats: _Flag = False


class Options(_Marked):
    """The fields that are the gateway's. All others are vLLM's to check."""

    background: _Flag = False
    cache_salt: str | None = None
    diagnostics: anthropic_api.Diagnostics = anthropic_api.Diagnostics()
    kv_transfer_params: dict[str, Any] = Field(default_factory=dict)
    prompt_cache_key: str | None = None
    prompt_cache_options: openai_api.CacheOptions = openai_api.CacheOptions()
    prompt_cache_retention: openai_api.Retention | None = None
    stream: _Flag = False
    stream_options: _StreamOptions = _StreamOptions()
    tierkv: bodies.Extension = bodies.Extension()


def of_anthropic(body: Json, options: Options, template: Template) -> list[Breakpoint]:
    found = _find(body, "cache_control", template, lambda mark: anthropic_api.KEEPS[mark.ttl])
    if options.cache_control and all(point.head for _, point in found):
        found.append((("cache_control",), Breakpoint(anthropic_api.KEEPS[options.cache_control.ttl])))
    anthropic_api.check_breakpoints([place for place, _ in found])
    return [point for _, point in found]


def of_openai(body: Json, options: Options, template: Template) -> tuple[list[Breakpoint], bool]:
    """Also says whether the request is to be cached at all."""
    given = options.prompt_cache_options
    found = _find(body, "prompt_cache_breakpoint", template, lambda mark: openai_api.KEEPS[mark.ttl or given.ttl])
    points = [point for _, point in found[-given.written :]]
    points += map(Breakpoint, given.keeps_of_all(options.prompt_cache_retention, bool(found)))
    return points, given.mode == "implicit" or bool(found)


def _find(body: Json, name: str, template: Template, keep: Callable[[Any], Keep]) -> list[tuple[Place, Breakpoint]]:
    found = list[tuple[Place, Breakpoint]]()
    prompt = {field: body[field] for field in _OF_THE_PROMPT if field in body}

    def note(block: Json, place: Place, cut: Callable[[], Json | None], tail: int = template.other_tail) -> None:
        if block.get(name) is not None:
            mark = getattr(bodies.validate(_Marked, {name: block[name]}, place), name)
            found.append(((*place, name), Breakpoint(keep(mark), cut(), tail)))

    def up_to(number: int, count: int) -> Json | None:
        messages = objects(body.get("messages"))
        if not messages or (number + 1, count) == (len(messages), len(objects(messages[number]["content"]))):
            return None  # vLLM has no route that counts the input of Responses.
        last = messages[number] | {"content": messages[number]["content"][:count]}
        return prompt | {"messages": [*messages[:number], last, *([] if ends_a_prompt(last) else [_WORD])]}

    def ends_a_prompt(message: Json) -> bool:
        return message.get("role") in ("user", "tool")

    for at, tool in enumerate(tools := objects(body.get("tools"))):
        only_tools = {"tools": tools[: at + 1], "system": None, "messages": [_WORD], "tool_choice": None}
        note(tool, ("tools", at), (prompt | only_tools).copy)
    for at, block in enumerate(system := objects(body.get("system"))):
        note(block, ("system", at), (prompt | {"system": system[: at + 1], "messages": [_WORD]}).copy)
    key = messages_key(body)
    for number, message in enumerate(objects(body.get(key))):
        tail = template.user_tail if ends_a_prompt(message) else template.other_tail
        for at, block in enumerate(objects(message.get("content"))):
            place, cut = (key, number, "content", at), partial(up_to, number, at + 1)
            for within, inner in enumerate(objects(block.get("content"))):
                note(inner, (*place, "content", within), cut, tail)
            note(block, place, cut, tail)
    return found
