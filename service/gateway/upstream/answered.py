"""vLLM's answer on its way to the client. Only its usage changes, and the gateway's notes are added."""

import json
import re
from collections.abc import Sequence

from tierkv.client.wire import explanation_from_json
from tierkv.results import Explanation, Reason
from tierkv.service.gateway.agents import Json
from tierkv.service.gateway.chat import Change, Keep, Reply, Rule, Usage
from tierkv.service.gateway.explaining import explanation
from tierkv.service.gateway.upstream.asked import KEY_CHARACTERS, Asked
from tierkv.service.gateway.upstream.dialects import Completions, merge

_DATA = re.compile(rb"^data: ?(\{.*)", re.MULTILINE)
_SHOWN_CHARACTERS = 512
Pins = Sequence[tuple[int | None, Keep]]


def said_by_plugin(response: Json) -> Json:
    return (response.get("kv_transfer_params") or {}).get("tierkv") or {}


def sort_pins(pins: Pins, said: Json, whole: int) -> tuple[list[tuple[int, Keep]], list[Json]]:
    """Those that the plugin made, and why it refused the others. `whole` is the most tokens that one can have."""
    made, refused = [], []
    for (tokens, keep), told in zip(pins, said.get("pins") or [said] * len(pins), strict=False):
        if not told.get("error"):
            made.append((min(tokens or whole, whole), keep))
        elif whole:
            refused.append({"tokens": tokens or whole, "message": told["error"]})
    return made, refused


class Answered:
    """`held` has how many of the prompt's keys each replica had answered before, and `change` is from the history."""

    def __init__(self, asked: Asked, rule: Rule, held: list[int], replica: int, change: Change | None) -> None:
        self._asked, self._dialect, self._rule = asked, asked.dialect, rule
        self._held, self._replica, self._change = held, replica, change
        self._unread, self._waiting = b"", list[Json]()
        self._said: Json = {}  # By the plugin.
        self.id, self.usage = "", Usage()
        self.has_ended = self.lacks_hits = False

    def whole(self, body: bytes) -> Json:
        response: Json = json.loads(body)
        self._read(response)
        if self._asked.warms:
            self._dialect.blank(response)
        self._finish(response, response)
        return response

    def feed(self, received: bytes) -> bytes:
        """Splits bytes and not text, since JSON may hold characters that Python takes for the end of a line."""
        *events, self._unread = (self._unread + received).split(b"\n\n")
        return b"".join(map(self._event, events))

    def _event(self, event: bytes) -> bytes:
        if not (found := _DATA.search(event)):
            return self.release() + event + b"\n\n"
        data: Json = json.loads(found[1])
        holder, is_last = self._dialect.holder(data), self._dialect.has_last_usage(data)
        self._read(holder)
        self.has_ended |= self._dialect.ends(data)
        if type(self._dialect) is Completions:
            return self._chunk(data, is_last)
        if not is_last:
            return event + b"\n\n"
        self._finish(holder, holder)
        return event[: found.start()] + _written(data)

    def _chunk(self, chunk: Json, is_last: bool) -> bytes:
        """The notes go on the chunk that ends the answer, so that waits for the usage, which follows it at once."""
        options = self._asked.options.stream_options
        if is_last:
            self._finish(chunk, ending := self._waiting[0] if self._waiting else chunk)
            if options.include_usage:
                return self.release() + _written(chunk)
            if "system_fingerprint" in chunk:  # vLLM has it on whichever chunk is the last.
                ending["system_fingerprint"] = chunk["system_fingerprint"]
            return self.release()
        if not (options.include_usage and options.continuous_usage_stats):
            chunk.pop("usage", None)
        before = self.release()
        if any(choice.get("finish_reason") for choice in chunk.get("choices", ())):
            self._waiting.append(chunk)
            return before
        return before + _written(chunk)

    def release(self) -> bytes:
        return _written(self._waiting.pop()) if self._waiting else b""

    def _read(self, holder: Json) -> None:
        self.id = self.id or holder.get("id", "")
        if said := said_by_plugin(holder):
            self._said = said
            if not self._asked.options.kv_transfer_params:
                holder["kv_transfer_params"] = None
        if usage := holder.get("usage"):
            prompt, cached, output = self._dialect.read(usage)
            self.lacks_hits = cached is None
            self.usage = Usage(prompt, self._rule.round(cached or 0), output=0 if self._asked.warms else output)

    def _finish(self, with_usage: Json, with_notes: Json) -> None:
        asked, usage = self._asked, self.usage
        if not with_usage.get("usage"):  # A response in the background has none yet.
            return
        made, refused = sort_pins(asked.pins, self._said, self._rule.round(usage.prompt - 1))
        refused = asked.refused_pins + refused
        self.usage = usage = Usage.of(usage.prompt, usage.cached, made, usage.output)
        merge(with_usage["usage"], self._dialect.write(usage))
        notes: Json = {"refused_pins": refused} if refused else {}
        if asked.options.tierkv.explain:
            notes["cache"] = self._explain()
        change = self._change and self._change.given(usage.cached)
        extras = self._dialect.api.extras(Reply("", "", 0, usage, change=change, notes=notes))
        with_notes |= {name: value for name, value in extras.items() if value or change}

    def _explain(self) -> Json:
        """The plugin's word if it came, and else what the gateway knows from what it has sent where."""
        asked, usage, here = self._asked, self.usage, self._held[self._replica]
        why = None
        if said := self._said.get("explain"):
            why = explanation_from_json(said)
        elif usage.cached >= self._rule.round(usage.prompt - 1):
            why = Explanation(Reason.SHORTER_THAN_BLOCK, usage.cached)
        else:
            why = Explanation(Reason.EVICTED if 0 < here == len(asked.keys) else Reason.NEVER_STORED, usage.cached)
        text = "".join(map("".join, asked.texts))[here * KEY_CHARACTERS :][:_SHOWN_CHARACTERS]
        return explanation(why if asked.cached else None, self._rule, usage.prompt, text, max(self._held) > here)


def _written(data: Json) -> bytes:
    return b"data: " + json.dumps(data, separators=(",", ":")).encode() + b"\n\n"
