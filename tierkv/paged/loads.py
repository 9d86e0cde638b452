"""Loads into an engine's pages, which advance a little at each of its steps."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from tierkv.client.wire import as_ranges
from tierkv.daemon.line import Line, Reply
from tierkv.daemon.packing import Row, spans_of
from tierkv.daemon.session import Lent
from tierkv.paged.blocks import PageTable
from tierkv.paged.messages import Copy
from tierkv.paged.request import Request
from tierkv.paged.site import Site, Work


@dataclass
class _Leg:
    """One machine's part of a load. It has `tokens` once its `tasks` have ended well."""

    line: Line
    most: int
    tokens: int = 0
    tasks: int = 0
    is_over: bool = False  # It will have no more tasks.


@dataclass
class _Load:
    number: int
    request: Request
    have: int
    wanted: int
    tables: Sequence[PageTable]
    legs: list[_Leg]

    @property
    def is_planned(self) -> bool:
        return all(leg.is_over or not leg.line.is_up for leg in self.legs)

    @property
    def tokens(self) -> int:
        """Those that the pages hold on every machine, once the tasks so far have ended well."""
        tokens = min(min(leg.tokens, leg.most) for leg in self.legs)
        if tokens < self.wanted and not all(chain.kind.chained for chain in self.request._prefix.chains):
            return self.have  # What was loaded has no window or state to go on from.
        return max(tokens, self.have)


class Loads:
    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites, self._numbers = sites, itertools.count()
        self._by_request: dict[Request, _Load] = {}
        self._by_number: dict[int, _Load] = {}
        self._advancing: dict[Site, tuple[Line, Reply]] = {}

    def __contains__(self, request: Request) -> bool:
        return request in self._by_request

    def __bool__(self) -> bool:
        return bool(self._by_request)

    def begin(self, request: Request, tables: Sequence[PageTable], have: int, wanted: int) -> None:
        load = _Load(next(self._numbers), request, have, wanted, tables, [])
        self._by_request[request] = self._by_number[load.number] = load
        blocks = self._sites[0].blocks
        counts = (wanted // group.block_tokens for group in blocks.layout.groups)
        paged = [as_ranges(blocks.whole(tables[group], group, range(count))) for group, count in enumerate(counts)]
        for site in self._sites:
            site.share(request)
            load.legs.append(leg := _Leg(site.line, wanted))
            site.ask(partial(self._note, leg), "load", load.number, request._number, have, wanted, paged)
            site.line.wait()

    def _note(self, leg: _Leg, state: tuple[bool, int]) -> None:
        leg.is_over, leg.tokens = state if leg.line.is_up and not leg.is_over else (True, leg.tokens)

    def advance(self) -> None:
        """Asks for the batches that have reached host memory."""
        for site in self._sites if self._by_request else ():
            line, last = self._advancing.get(site, (None, None))
            if line is not site.line or (last and last.value is not None):
                self._advancing[site] = site.line, site.ask(partial(self._take, site), "advance")
                site.line.wait()

    def _take(self, site: Site, states: list[tuple[int, list[Lent], bool, int]]) -> None:
        for number, batches, is_over, tokens in states:
            load = self._by_number.get(number)
            if not load or (leg := load.legs[site.number]).is_over or not leg.line.is_up:
                if batches:
                    site.line.tell("end", [(batch, False) for batch, _ in batches])
                continue
            leg.is_over, leg.tokens, leg.tasks = is_over, tokens, leg.tasks + len(batches)
            for batch, rows in batches:
                copies = [self._copy(site, load, row) for row in rows if row[1] < len(load.tables)]
                site.work.append(Work(load.request, True, copies, batch, partial(self._delivered, load, leg, rows)))

    def _copy(self, site: Site, load: _Load, row: Row) -> Copy:
        _, group, number = row[:3]
        pages, size = (
            site.blocks.pages_of(load.tables[group], group, number),
            site.blocks.layout.groups[group].block_tokens,
        )
        # The engine's own cache has the pages before `have`, and other requests may be reading them.
        own = max(0, (load.have - number * size) * len(pages) // size)
        return Copy(group, (None,) * own + pages[own:], spans_of(row))

    def _delivered(self, load: _Load, leg: _Leg, rows: list[Row], ok: bool) -> None:
        leg.tasks -= 1
        if not ok:
            step = load.request._prefix.step
            leg.most, leg.is_over = min(leg.most, (min(row[0] for row in rows) - 1) // step * step), True

    def stop(self, request: Request) -> None:
        for leg in self._by_request[request].legs if request in self else ():
            leg.is_over = True

    def planned(self, request: Request) -> int | None:
        """The tokens that its load will give if the copies go well, or None if it may yet have more copies."""
        load = self._by_request[request]
        is_queued = any(work.request is request for site in self._sites for work in site.work)
        return load.tokens if load.is_planned and not is_queued else None

    def take_ended(self) -> Iterator[tuple[Request, int]]:
        """Those that will write nothing more to the engine's pages."""
        for load in list(self._by_request.values()):
            if load.is_planned and not any(leg.tasks for leg in load.legs):
                del self._by_request[load.request], self._by_number[load.number]
                for leg in load.legs:
                    leg.line.tell("end_load", load.number, load.tokens if load.tokens > load.have else 0)
                    leg.line.wait()
                yield load.request, load.tokens
