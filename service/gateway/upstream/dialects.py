"""Where each of vLLM's routes has its usage and its end, and where the gateway's own fields go."""

from types import ModuleType
from typing import Any

from tierkv.service.gateway import anthropic_api, bodies, openai_api
from tierkv.service.gateway.agents import Json
from tierkv.service.gateway.chat import RefusedError, Usage


class Completions:
    """Chat Completions too. `count` is the route that says how long a prompt is, and the field of its answer."""

    api: ModuleType = openai_api
    count = "/tokenize", "count"

    def holder(self, event: Json) -> Json:
        """The part of an event that stands for the response."""
        return event

    def has_last_usage(self, event: Json) -> bool:
        return not event.get("choices") and bool(event.get("usage"))

    def ends(self, event: Json) -> bool:
        """Whether a stream that stops after this event is whole."""
        return self.has_last_usage(event) or "error" in event

    def read(self, usage: Json) -> tuple[int, int | None, int]:
        """The tokens of the prompt, those of them that were cached, if vLLM says, and those of the answer."""
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        return usage["prompt_tokens"], cached, usage.get("completion_tokens") or 0

    def write(self, usage: Usage) -> Json:
        return openai_api.write_usage(usage)

    def blank(self, response: Json) -> None:
        """Takes the text out of an answer that was only to warm the cache."""
        for choice in response["choices"]:
            choice |= {"message": {"role": "assistant", "content": ""}, "finish_reason": "length", "logprobs": None}

    def broken(self, refusal: RefusedError) -> str:
        """The event that ends a stream in an error."""
        return bodies.event(openai_api.error(refusal))


class Responses(Completions):
    def holder(self, event: Json) -> Json:
        inner: Json = event.get("response", event)
        return inner

    def has_last_usage(self, event: Json) -> bool:
        return event.get("type") in ("response.completed", "response.incomplete", "response.failed")

    def ends(self, event: Json) -> bool:
        return super().ends(event) or event.get("type") == "error"

    def read(self, usage: Json) -> tuple[int, int | None, int]:
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]

    def write(self, usage: Usage) -> Json:
        return {"input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.all_written}}

    def broken(self, refusal: RefusedError) -> str:
        body = openai_api.error(refusal)
        return bodies.event(body["error"] | body | {"type": "error"}, "error")


class Messages(Completions):
    api = anthropic_api
    count = "/v1/messages/count_tokens", "input_tokens"

    def holder(self, event: Json) -> Json:
        inner: Json = event.get("message", event)
        return inner

    def has_last_usage(self, event: Json) -> bool:
        return event.get("type") == "message_delta"

    def read(self, usage: Json) -> tuple[int, int | None, int]:
        cached, written = usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")
        return usage["input_tokens"] + (cached or 0) + (written or 0), cached, usage["output_tokens"]

    def write(self, usage: Usage) -> Json:
        return anthropic_api.write_usage(usage)

    def blank(self, response: Json) -> None:
        response |= {"content": [], "stop_reason": "max_tokens"}

    def broken(self, refusal: RefusedError) -> str:
        return bodies.event(anthropic_api.error(refusal), "error")


def dialect_of(path: str) -> Completions:
    if path.startswith("/v1/messages"):
        return Messages()
    return Responses() if path.startswith("/v1/responses") else Completions()


def merge(whole: Json, ours: Json) -> None:
    """vLLM's other fields stay, at each depth."""
    for name, value in ours.items():
        theirs: Any = whole.get(name)
        whole[name] = theirs | value if isinstance(theirs, dict) and isinstance(value, dict) else value
