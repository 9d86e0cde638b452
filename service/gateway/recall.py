"""The response cache. For the gateway's own model both APIs share its entries. No fault of its own fails a request."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from typing import Any

from tierkv.errors import ConfigError, Error
from tierkv.responses import ResponseCache
from tierkv.service.gateway import tools
from tierkv.service.gateway.chat import Call, Chat, Part, Reply, Usage
from tierkv.service.gateway.settings import GatewaySettings

_log = logging.getLogger("tierkv")


class Recall:
    """Its methods block. `model` stands for all of the model that decides an answer."""

    def __init__(
        self, settings: GatewaySettings, model: str, path: str | os.PathLike[str] | None, keys: Sequence[str | bytes]
    ) -> None:
        given: dict[str, Any] = {
            "embedder": settings.response_embedder,
            "threshold": settings.response_threshold,
            "eviction": settings.response_eviction,
            "ttl": settings.response_ttl,
            "max_entries": settings.response_max_entries,
        }
        options = {name: value for name, value in given.items() if value is not None}
        if settings.response_cache == "exact":
            options["embedder"] = None
        try:
            self.model, self.cache = model, ResponseCache(path, encryption_keys=tuple(keys), **options)
        except ConfigError as error:
            raise ConfigError(f"In the response cache: {error}") from None

    def find(self, chat: Chat, tenant: str, blank: Reply) -> Reply | None:
        """`blank` with a stored answer, and with the usage that the answer first took."""
        try:
            match = self.cache.lookup(self._request(chat), tenant=tenant)
        except Error as error:
            _log.warning("A request goes past the response cache: %s", error)
            return None
        if match is None:
            return None
        stored = match.response
        return dataclasses.replace(
            blank,
            usage=Usage(stored["prompt"], output=stored["output"]),
            content=tuple(item if isinstance(item, str) else Call(*item) for item in stored["content"]),
            finish=stored["finish"],
            stop_sequence=stored["stop_sequence"],
            match={"exact": match.exact, "similarity": match.similarity},
        )

    def keep(self, chat: Chat, tenant: str, reply: Reply) -> None:
        stored = {
            "prompt": reply.usage.prompt,
            "output": reply.usage.output,
            "content": [item if isinstance(item, str) else [item.name, item.arguments] for item in reply.content],
            "finish": reply.finish,
            "stop_sequence": reply.stop_sequence,
        }
        try:
            self.cache.store(self._request(chat), stored, tenant=tenant)
        except Error as error:
            _log.warning("A response goes uncached: %s", error)

    def _request(self, chat: Chat) -> dict[str, Any]:
        """All that decides the answer. Breakpoints, streaming and diagnostics do not."""
        use = chat.tool_use
        return {
            "model": self.model,
            "tools": [part.text for part in chat.tools],
            "tool_use": {
                "names": sorted(use.names),
                "required": use.required,
                "name": use.name,
                "parallel": use.parallel,
            },
            "messages": [{"role": turn.role, "content": list(map(_block, turn.parts))} for turn in chat.turns],
            "continues": chat.continues,
            "sampling": dataclasses.asdict(chat.sampling),
            "max_tokens": chat.max_tokens,
            "stop": chat.stop,
        }


def _block(part: Part) -> dict[str, str]:
    """Only "text" can match by meaning, and a tool's result must not."""
    return {"type": "result" if part.text.startswith(tools.RESULT) else "text", "text": part.text}
