"""Reads a model's text as it comes, for stop sequences and tool calls."""

from collections.abc import Callable, Iterable
from typing import Any

from tierkv.results import Explanation
from tierkv.service.gateway.calls import CallForm
from tierkv.service.gateway.chat import Call, Chat, Finish, Usage


class Answer:
    """What a model fills in, from one thread. It sends its usage once at the start, and then text and calls."""

    def __init__(self, chat: Chat, form: CallForm, send: Callable[[Usage | str | Call], object]) -> None:
        self._chat, self._form, self._send = chat, form, send
        self._unchecked = ""  # It may be the start of a stop sequence.
        self._unsent = form.opening(chat.tool_use)  # It is, or may be, the start of a call.
        self._after_call = False
        self.content: list[str | Call] = []
        self.usage: Usage | None = None
        self.finish: Finish | None = None
        self.stop_sequence: str | None = None
        self.why: Explanation | None = None
        self.notes: dict[str, Any] = {}

    def begin(self, usage: Usage) -> None:
        self.usage = usage
        self._send(usage)

    def feed(self, text: str) -> None:
        if self.finish:
            return
        text = self._unchecked + text
        # The first to be complete wins, so that the result is the same however the text is divided.
        if found := [(at + len(stop), at, stop) for stop in self._chat.stop if (at := text.find(stop)) >= 0]:
            _, at, stop = min(found)
            self._unchecked = text[:at]
            self.end("stop")
            self.stop_sequence = stop if self.finish == "stop" else None
        else:
            safe = _before_start(text, self._chat.stop)
            self._unchecked = text[safe:]
            self._read(text[:safe])

    def end(self, finish: Finish) -> None:
        if not self.finish:
            self._read(self._unchecked)
        if not self.finish:
            if not (self._after_call and self._form.close.strip().startswith(self._unsent.strip())):
                self._add(self._unsent)
            called = any(isinstance(item, Call) for item in self.content)
            self.finish = "calls" if called and finish == "end" else finish

    def _read(self, text: str) -> None:
        use, form = self._chat.tool_use, self._form
        self._unsent += text
        while use.names:
            if self._after_call:
                close, joint, rest = form.close.strip(), form.joint.strip(), self._unsent.lstrip()
                if not rest.removeprefix(close).strip() or close.startswith(rest) or joint.startswith(rest):
                    return
                is_joined = joint and rest.startswith(joint)
                self._unsent = form.open + rest[len(joint) :] if is_joined else rest.removeprefix(close).lstrip()
                self._after_call = False
            before, opened, _ = self._unsent.partition(form.marker)
            # Space before a call is no part of the text.
            safe = len((before if opened else before[: _before_start(before, [form.marker])]).rstrip())
            self._add(self._unsent[:safe])
            self._unsent = self._unsent[safe:]
            if not (opened and (found := form.read(self._unsent.lstrip(), use))):
                return
            self._add(found[0])
            self._unsent, self._after_call = found[1], True
            if not use.parallel:
                self.finish = "calls"
                return
        self._add(self._unsent)
        self._unsent = ""

    def _add(self, item: str | Call) -> None:
        if item:
            self._send(item)
            if isinstance(item, str) and self.content and isinstance(self.content[-1], str):
                self.content[-1] += item
            else:
                self.content.append(item)


def _before_start(text: str, words: Iterable[str]) -> int:
    """The length of `text` without the longest end that is the start of one of the words."""
    safe = len(text)
    for word in words:
        at = text.find(word[0], max(0, len(text) - len(word)), safe)
        while at >= 0 and not word.startswith(text[at:]):
            at = text.find(word[0], at + 1, safe)
        safe = safe if at < 0 else at
    return safe
