"""One call of a wrapped client. No fault of the cache may fail it."""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tierkv.errors import Error
from tierkv.responses import streams
from tierkv.responses.cache import MAX_RESPONSE_BYTES, ResponseCache
from tierkv.responses.endings import ended_well

MARK = "tierkv_cache"

_log = logging.getLogger("tierkv")
_TRANSPORT_HEADERS = re.compile(
    r"accept.*|baggage|cache-control|connection|content-length|cookie|idempotency-key|trace(parent|state)|user-agent"
    r"|x-stainless-.*|x-(client-)?request-id"
)


class MarkedText(str):
    """A response that is plain text, with room to say that it came from the cache."""

    tierkv_cache: dict[str, Any]


@dataclass(frozen=True)
class Exchange:
    cache: ResponseCache
    tenant: str
    request: dict[str, Any]
    refresh: bool = False

    @classmethod
    def over_http(cls, cache: ResponseCache, tenant: str, request: Any) -> "Exchange | None":
        """None for all but a chat request that may be cached."""
        control = request.headers.get("cache-control", "").lower()
        is_chat = request.method == "POST" and request.url.path.endswith(("/chat/completions", "/messages"))
        if not is_chat or "no-store" in control or "json" not in request.headers.get("content-type", ""):
            return None
        if "messages" not in (body := json.loads(request.read())):
            return None
        options = body.get("stream_options") or {}
        if any(options[name] for name in options if name not in ("include_usage", "include_obfuscation")):
            return None
        headers = {name: value for name, value in request.headers.items() if not _TRANSPORT_HEADERS.fullmatch(name)}
        return cls(cache, tenant, body | {MARK: [str(request.url), headers]}, refresh="no-cache" in control)

    def find(self, fits: Callable[[dict[str, Any]], bool] = ended_well) -> Any:
        """The cached response with its mark, or None. It is checked again, since the first release kept failures."""
        try:
            match = None if self.refresh else self.cache.lookup(self.request, tenant=self.tenant)
        except Error as error:
            _log.warning("A request goes uncached: %s", error)
            return None
        if match is None:
            return None
        mark = {"exact": match.exact, "similarity": match.similarity}
        if isinstance(match.response, dict):
            return match.response | {MARK: mark} if fits(match.response) else None
        text = MarkedText(match.response)
        text.tierkv_cache = mark
        return text

    def keep(self, response: Any) -> None:
        if not isinstance(response, dict | str):
            _log.warning("A %s is not cached. Return a dict or text.", type(response).__name__)
        elif isinstance(response, str) or ended_well(response):
            try:
                self.cache.store(self.request, response, tenant=self.tenant)
            except Error as error:
                _log.warning("A response goes uncached: %s", error)

    def find_body(self) -> tuple[str, bytes] | None:
        """The content type and the body with which the server would have answered."""
        if (response := self.find(self._can_replay)) is None:
            return None
        if not self.request.get("stream"):
            return "application/json", json.dumps(response).encode()
        return "text/event-stream", streams.replay(response, self._wants_usage)

    def keep_body(self, body: bytes) -> None:
        try:
            response = streams.assemble(body) if self.request.get("stream") else json.loads(body)
        except (ValueError, RecursionError):
            return
        if isinstance(response, dict) and streams.is_whole(response):
            self.keep(response | {MARK: {"asked_for_usage": self._wants_usage}})

    @property
    def _wants_usage(self) -> bool:
        return not self.request.get("stream") or bool((self.request.get("stream_options") or {}).get("include_usage"))

    def _can_replay(self, stored: dict[str, Any]) -> bool:
        if not (streams.is_whole(stored) and ended_well(stored)):
            return False
        match stored.get(MARK):
            case {"asked_for_usage": asked}:
                pass
            case _:
                asked = not streams.joined_by_first_release(stored)
                if not (asked or streams.is_only_text(stored)):
                    return False
        return bool(asked or stored.get("usage") or not self._wants_usage)


class Recording:
    """Gathers a stream as it passes. Clients stop reading at the last event, so that is when it is kept."""

    def __init__(self) -> None:
        self.body = bytearray()

    def completes(self, chunk: bytes) -> bool:
        if len(self.body) > 4 * MAX_RESPONSE_BYTES:
            return False
        self.body += chunk
        return streams.has_ended(bytes(self.body[-len(chunk) - 512 :]))
