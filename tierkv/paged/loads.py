"""A reload into an engine's pages, which advances a little at each of its steps."""

from collections.abc import Sequence

from tierkv.directory import matching
from tierkv.directory.loading import Leased
from tierkv.paged.blocks import Blocks, PageTable, by_tier
from tierkv.paged.messages import Copy
from tierkv.paged.request import Request
from tierkv.store.shared import Deadline
from tierkv.store.traffic import BATCH_BYTES, Traffic
from tierkv.store.transfers import PATIENCE


class Load:
    """Every method is called with the lock held."""

    def __init__(
        self, traffic: Traffic, blocks: Blocks, request: Request, span: tuple[int, int], tables: Sequence[PageTable]
    ) -> None:
        self._traffic, self._blocks, self._tables = traffic, blocks, tables
        self._directory = directory = traffic.shared.directory
        self.request, self._prefix = request, request._current_prefix()
        self._have, self._wanted = span
        # Blocks may have left since the lookup.
        self._found = matching.match(self._prefix, directory.index.stored, self._wanted)
        if not self._has_pages():
            self._found = 0
        self._origins = matching.origins(directory.placement, self._prefix, self._found)
        self._loading = directory.begin_load(self._prefix, self._found, have=self._have)
        self._deadline = Deadline(traffic.shared.timeout)
        self._stopped = False
        self.tasks = 0

    def _has_pages(self) -> bool:
        """Whether the engine gave a page for all that it will read. Only a window may lack some."""
        return all(
            None not in self._blocks.pages_of(table, group, number)
            for group, (table, chain) in enumerate(zip(self._tables, self._prefix.chains, strict=False))
            if chain.kind.chained or chain.group.token_axis is None
            for number in chain.needed(self._found)
        )

    def advance(self, window_bytes: int) -> list[tuple[list[Leased], list[Copy]]]:
        """The batches that are now in host memory. Each stays leased until `delivered`."""
        if self._stopped:
            return []
        self._traffic.advance(self._loading, window_bytes)
        batches = []
        while batch := self._loading.take(BATCH_BYTES):
            batches.append((batch, [self._copy(item) for item in batch if item.piece.chain < len(self._tables)]))
        self.tasks += len(batches)
        if self.tasks:
            self._deadline.renew()
        elif not self._deadline.left and not self._loading.done:
            self._traffic.shared.counters.timeouts += 1
            self.stop()
        self._loading.impatient |= self._deadline.elapsed > PATIENCE
        return batches

    def _copy(self, leased: Leased) -> Copy:
        _, group, number, block = leased.piece
        pages = self._blocks.pages_of(self._tables[group], group, number)
        # The engine's own cache has the pages before `have`, and other requests may be reading them.
        size = self._prefix.chains[group].group.block_tokens
        own = max(0, (self._have - number * size) * len(pages) // size)
        return Copy(group, (None,) * own + pages[own:], self._directory.placement.spans(leased.tier, block))

    def delivered(self, batch: list[Leased], ok: bool) -> None:
        self.tasks -= 1
        self._loading.give_back(batch)
        self._deadline.renew()
        if not ok:
            self._found = min(self._found, batch[0].piece.end - 1)
            self.stop()

    def stop(self) -> None:
        self._stopped = True

    @property
    def over(self) -> bool:
        """Nothing more will be written to the engine's pages."""
        return not self.tasks and (self._stopped or self._loading.done)

    def close(self) -> int:
        """Returns the tokens that the engine's pages now hold."""
        step, missing = self._prefix.step, self._loading.first_missing
        self._loading.close()
        tokens = min(self._found, self._found if missing is None else missing - 1) // step * step
        if tokens < self._wanted and not all(chain.kind.chained for chain in self._prefix.chains):
            return self._have  # What was loaded has no window or state to go on from.
        counters = self._traffic.shared.counters
        for name, count in by_tier(self._origins, step, self._have, tokens).items():
            counters.hit_tokens[name] += count
        return max(tokens, self._have)
