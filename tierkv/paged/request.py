"""A request's tokens and keys, from its arrival to its end."""

from collections.abc import Set

import numpy as np

from tierkv.core.remote_link import Search
from tierkv.directory.matching import NOTHING
from tierkv.keys import KeyMaker, Media, Prefix, Tokens, token_array

_LEAST_ROOM = 1024  # Tokens.


class Request:
    """Made by `PagedCache.open`. `tag` is for the engine's own use."""

    def __init__(self, keys: KeyMaker, tokens: Tokens, scope: tuple[str, str, Media | None], low: bool) -> None:
        self.tokens = self._room = token_array(tokens)
        self.tag: object = None
        self._keys, self._scope, self._low = keys, scope, low
        self._prefix = keys.prefix(self.tokens, *scope)
        self._prompt_tokens = len(self.tokens)
        self._left_over = 1  # The tokens at the end that a hit leaves to the engine, which needs the last one's logits.
        self._points: set[int] = set()  # Where its windows and states are retained, besides the store's own choice.
        self._computed = self._settled = 0  # Whole blocks, in tokens: offered so far, and stored so far.
        self._pause = self._patience = 0  # Offers to let pass: it doubles with each that finds no room.
        self._search: Search | None = None
        self._pushed = 0  # The tokens that have been queued for the shared tier.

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

    def _found(self) -> Set[bytes]:
        """What the shared tier has said that it has, if it has answered."""
        return self._search.result() if self._search and self._search.done else NOTHING

    def _current_prefix(self) -> Prefix:
        if len(self.tokens) - self._prefix.whole_tokens >= self._prefix.step:
            self._prefix = self._keys.longer(self._prefix, self.tokens, *self._scope)
        return self._prefix
