"""Compares a prompt with that of an earlier response. It keeps hashes, and no text."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from tierkv.keys import digest
from tierkv.service.gateway.chat import Change, Chat

_REMEMBERED = 16_384


class Texts(NamedTuple):
    """A prompt. `messages` has a role before each text."""

    tools: list[str]
    system: list[str]
    messages: list[str]

    @classmethod
    def of(cls, chat: Chat) -> "Texts":
        system = chat.turns[0].parts if chat.turns[0].role == "system" else []
        rest = [field for turn in chat.turns[bool(system) :] for part in turn.parts for field in (turn.role, part.text)]
        return cls([part.text for part in chat.tools], [part.text for part in system], rest)

    def hashes(self, fields: int) -> tuple[bytes, bytes, bytes]:
        """Of only so much of the messages."""
        return digest(*self.tools), digest(*self.system), digest(*self.messages[:fields])


class History:
    def __init__(self) -> None:
        self._known: OrderedDict[tuple[str, str], tuple[tuple[bytes, ...], int, int]] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, tenant: str, reply_id: str, texts: Texts, reusable_tokens: int) -> None:
        entry = texts.hashes(len(texts.messages)), len(texts.messages), reusable_tokens
        with self._lock:
            self._known[tenant, reply_id] = entry
            if len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)

    def compare(self, tenant: str, reply_id: str | None, texts: Texts) -> Change | None:
        """`missed_tokens` is as if nothing was reused."""
        if reply_id is None:
            return None
        with self._lock:
            if not (entry := self._known.get((tenant, reply_id))):
                return Change("not_found")
        earlier, fields, tokens = entry
        now = texts.hashes(fields)
        for at, what in enumerate(("tools", "system", "messages")):
            if now[at] != earlier[at]:
                return Change(what, tokens)  # type: ignore[arg-type]
        return Change("nothing", tokens)
