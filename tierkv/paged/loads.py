"""A load into an engine's pages, which advances a little at each of its steps."""

from collections.abc import Sequence
from functools import partial

from tierkv.core.core import Core
from tierkv.core.load import Load
from tierkv.directory.matching import Placed
from tierkv.paged.blocks import Blocks, PageTable
from tierkv.paged.messages import Copy
from tierkv.paged.request import Request


class PagedLoad:
    """It has no claim until any pull from the shared tier has ended."""

    def __init__(
        self, core: Core, blocks: Blocks, request: Request, span: tuple[int, int], tables: Sequence[PageTable]
    ) -> None:
        self._blocks, self._tables, self._prefix = blocks, tables, request._current_prefix()
        self._have, self._wanted = span
        self._tasks, self.load = 0, Load(core, self._have)
        found, request._search = request._found(), None
        claim = partial(self.load.claim, self._prefix, self._wanted, usable=self._has_pages)
        if found and core.remote:
            core.remote.pull_behind(self._prefix, found, self._wanted, claim)
        else:
            claim()

    def _has_pages(self, tokens: int) -> bool:
        """Whether the engine gave a page for all that it will read. Only a window may lack some."""
        return all(
            None not in self._blocks.pages_of(table, group, number)
            for group, (table, chain) in enumerate(zip(self._tables, self._prefix.chains, strict=False))
            if chain.kind.chained or chain.group.token_axis is None
            for number in chain.needed(tokens)
        )

    def advance(self, window_bytes: int) -> list[tuple[list[Placed], list[Copy]]]:
        """The batches that are now in host memory. Each stays leased until `delivered`."""
        batches = []
        # The time that the workers take is no stall.
        while batch := self.load.take(window_bytes, patient=bool(self._tasks)):
            batches.append((batch, [self._copy(item) for item in batch if item.piece.chain < len(self._tables)]))
            self._tasks += 1
        return batches

    def _copy(self, item: Placed) -> Copy:
        _, group, number, _ = item.piece
        pages = self._blocks.pages_of(self._tables[group], group, number)
        # The engine's own cache has the pages before `have`, and other requests may be reading them.
        size = self._prefix.chains[group].group.block_tokens
        own = max(0, (self._have - number * size) * len(pages) // size)
        return Copy(group, (None,) * own + pages[own:], item.spans)

    def delivered(self, batch: list[Placed], ok: bool) -> None:
        self._tasks -= 1
        self.load.end(batch, ok)

    @property
    def over(self) -> bool:
        """Nothing more will be written to the engine's pages."""
        return not self._tasks and self.load.over

    @property
    def tokens(self) -> int:
        """Those that the engine's pages hold, once the batches that were taken have been delivered."""
        if (tokens := self.load.tokens) < self._wanted and not all(c.kind.chained for c in self._prefix.chains):
            return self._have  # What was loaded has no window or state to go on from.
        return max(tokens, self._have)

    def close(self) -> int:
        self.load.close()
        if (tokens := self.tokens) > self._have:
            self.load.count(tokens)
        return tokens
