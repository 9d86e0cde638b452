"""A request's tokens and keys, from its arrival to its end."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tierkv.daemon.line import Line, Reply
from tierkv.keys import KeyMaker, Media, Prefix, Tokens, token_array
from tierkv.results import Hit

_LEAST_ROOM = 1024  # Tokens.


@dataclass
class Standing:
    """How far a request has come with one machine's cache."""

    keys: KeyMaker
    prefix: Prefix
    line: Line | None = None  # On which its keys were sent, as far as those of `shared` tokens.
    shared: int = 0
    settled: int = 0  # The tokens that are stored, in whole blocks.
    pause: int = 0  # Offers to let pass.
    patience: int = 0  # The last pause. It doubles with each offer that finds no room.
    asked: tuple[object, Reply] | None = None  # A lookup under way.


class Request:
    """Made by `PagedCache.open`. `tag` is for the engine's own use."""

    def __init__(self, keys: KeyMaker, tokens: Tokens, scope: tuple[str, str, Media | None], low: bool) -> None:
        self.tokens = self._room = token_array(tokens)
        self.tag: object = None
        self._scope, self._low, self._number = scope, low, 0
        self._standings: list[Standing] = []
        self._stand_with(keys)
        self._prompt_tokens = len(self.tokens)
        self._left_over = 1  # The tokens at the end that a hit leaves to the engine, which needs the last one's logits.
        self._points: set[int] = set()  # Where its windows and states are retained, besides the store's own choice.
        self._admission = "all"
        self._computed = 0  # The tokens that have been offered, in whole blocks.
        self._limit: int | None = None  # Of a lookup on which the machines have not yet agreed.
        self._hit: tuple[tuple[int, int], Hit] | None = None  # From `ready`, with the tokens that it had and wanted.

    def _stand_with(self, keys: KeyMaker) -> None:
        self._standings.append(Standing(keys, keys.prefix(self.tokens, *self._scope)))

    def extend(self, tokens: Tokens) -> None:
        """Adds generated tokens. They must be final: no drafts."""
        more, count = token_array(tokens), len(self.tokens)
        if count + len(more) > len(self._room):
            self._room = np.empty(count + len(more) + count // 4 + _LEAST_ROOM, self.tokens.dtype)
            self._room[:count] = self.tokens
        if len(more):
            self._room[count : count + len(more)] = more
            self.tokens = self._room[: count + len(more)]

    @property
    def _longest_hit(self) -> int:
        return max(0, len(self.tokens) - self._left_over)

    @property
    def _prompt_hit(self) -> int:
        """The tokens that the same prompt could hit again."""
        return self._prompt_tokens - self._left_over

    @property
    def _hints(self) -> dict[str, Any]:
        """What each of its offers says of it."""
        points = sorted(self._points)
        return {"low": self._low, "prompt_tokens": self._prompt_hit, "points": points, "admission": self._admission}

    @property
    def _settled(self) -> int:
        first, *others = self._standings
        return min(first.settled, *(other.settled for other in others)) if others else first.settled

    @property
    def _prefix(self) -> Prefix:
        return self._standings[0].prefix

    def _current_prefix(self, machine: int = 0) -> Prefix:
        own = self._standings[machine]
        if len(self.tokens) - own.prefix.whole_tokens >= own.prefix.step:
            own.prefix = own.keys.longer(own.prefix, self.tokens, *self._scope)
        return own.prefix
