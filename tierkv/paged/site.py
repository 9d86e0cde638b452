"""One machine's cache as the scheduler sees it. Its answers become copies for that machine's workers."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tierkv.client.wire import as_ranges
from tierkv.daemon.line import Line, Reply
from tierkv.daemon.packing import Row, spans_of
from tierkv.daemon.session import Lent
from tierkv.paged.blocks import Blocks, PageTable
from tierkv.paged.messages import Arena, Copy
from tierkv.paged.request import Request, Standing

BRIEF_SECONDS = 0.01  # That a step waits for an answer which would do as well at the next.
_LONGEST_PAUSE = 63


class Work(NamedTuple):
    """A batch that the cache has lent. `ending` is told whether its copies went well."""

    request: Request
    is_load: bool
    copies: list[Copy]
    batch: int
    ending: Callable[[bool], None]


class Site:
    """`line` changes only in `refresh`, and `work` is always that of the present one."""

    def __init__(self, number: int, blocks: Blocks, lines: Callable[[], Line], rank_bytes: int, timeout: float) -> None:
        self.number, self.blocks, self.line, self.patience = number, blocks, lines(), timeout / 10
        self.work: list[Work] = []
        self.on_saved: Callable[[Request, list[Row]], object] | None = None
        self._lines, self._rank_bytes = lines, rank_bytes
        self._expected = deque[tuple[Reply, Callable[[Any], None]]]()
        self._last_save: Reply | None = None  # Of this step.
        self._steps = 0

    def refresh(self) -> Line:
        if (line := self._lines()) is not self.line:
            self.line, self._last_save, dropped, self.work = line, None, self.work, []
            self._expected.clear()
            for work in dropped:
                work.ending(False)
        return line

    @property
    def is_answering(self) -> bool:
        if self.line.silence > self.patience:
            self.line.wait()  # The answer may have come during a long step.
        return self.line.is_up and self.line.silence <= self.patience

    @property
    def busy(self) -> bool:
        return bool(self.work) or (self.is_answering and (bool(self._expected) or self.line.is_sending))

    def share(self, request: Request) -> Standing:
        """Brings the cache up to date with a request's keys."""
        line, own, prefix = self.refresh(), request._standings[self.number], request._current_prefix(self.number)
        if own.line is not line:
            own.line, own.shared, own.settled, own.pause, own.asked = line, 0, 0, 0, None
        elif own.shared == prefix.tokens:
            return own
        line.share(request._number, prefix, own.shared)
        own.shared = prefix.tokens
        return own

    def ask(self, then: Callable[[Any], None], name: str, *arguments: object) -> Reply:
        """`then` gets the answer from a later `hear`, unless the line has gone."""
        reply = self.line.ask(name, *arguments)
        if reply.value is not None:
            then(reply.value)
        elif self.line.is_up:
            self._expected.append((reply, then))
        return reply

    def hear(self, seconds: float = 0) -> None:
        """Takes in the answers that have come. It waits for the rest so long, and for this step's saves longer."""
        if self._last_save:
            self.line.wait(self._last_save, self.patience)
        self.line.wait(self._expected[-1][0] if self._expected else None, seconds)
        while self._expected and self._expected[0][0].value is not None:
            reply, then = self._expected.popleft()
            then(reply.value)

    def look(self, request: Request, question: tuple[int, int, bool]) -> Reply:
        own = self.share(request)
        if not own.asked or own.asked[0] != question:
            own.asked = question, self.line.ask("look", request._number, *question) if self.is_answering else Reply()
            self.line.wait()
        return own.asked[1]

    def save(self, request: Request, tables: Sequence[PageTable], computed: int, states: list[int]) -> None:
        """`states` has the tokens at which the engine offers one."""
        own = self.share(request)
        own.pause -= 1
        if not self.is_answering or (not states and (computed <= own.settled or own.pause >= 0)):
            return
        step, pages, runs = own.prefix.step, [], []
        settled = min([own.settled, *((end - 1) // step * step for end in states)])
        for number, chain in enumerate(own.prefix.chains):
            size, reach = chain.group.block_tokens, chain.group.reach or 0
            blocks = range(max(0, settled - reach) // size, computed // size)
            if number < len(tables):
                pages.append(self.blocks.whole(tables[number], number, blocks))
            runs.append(as_ranges(pages[number] if number < len(tables) else blocks))
        then = partial(self._start_saving, request, pages, computed, self._steps)
        self._last_save = self.ask(then, "save", request._number, runs, request._hints | {"settled": settled})

    def _start_saving(
        self, request: Request, pages: list[Any], computed: int, step: int, answer: tuple[int, list[Lent]]
    ) -> None:
        (settled, batches), own = answer, request._standings[self.number]
        if step != self._steps:  # By now the pages may be another request's.
            self.line.tell("end", [(batch, False) for batch, _ in batches])
            return
        own.pause = own.patience = 0 if settled > own.settled else min(2 * own.patience + 1, _LONGEST_PAUSE)
        own.settled = min(settled, max(computed, own.settled))
        for batch, rows in batches:
            copies = [Copy(row[1], pages[row[1]][row[2]], spans_of(row)) for row in rows if row[1] < len(pages)]
            self.work.append(Work(request, False, copies, batch, partial(self._saved, request, rows)))

    def _saved(self, request: Request, rows: list[Row], ok: bool) -> None:
        if not ok:
            request._standings[self.number].settled = 0
        elif self.on_saved:
            self.on_saved(request, rows)

    def finish(self, request: Request, ending: str | None) -> None:
        if self._last_save:
            self.hear()
        own = self.share(request)
        hints = request._hints | {"output_tokens": len(request.tokens) - request._prompt_tokens, "ending": ending}
        self.line.tell("finish", request._number, request._prompt_tokens, request._computed, own.settled, hints)
        self.line.wait()

    def close(self) -> None:
        self.line.wait()
        self.line = down = Line()
        self._lines, self.work = lambda: down, []

    def end_step(self) -> tuple[Arena, list[Work]]:
        self.hear(BRIEF_SECONDS)
        self.line.wait()
        work, self.work, self._last_save, self._steps = self.work, [], None, self._steps + 1
        address, nbytes, session = self.line.memory
        return Arena(address, nbytes, self.blocks.sections, self._rank_bytes, session), work
