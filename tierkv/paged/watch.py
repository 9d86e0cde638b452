"""What an engine shows of its cache: statistics, why a request missed, and the blocks that come and go."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tierkv.client import wire
from tierkv.daemon.line import Line, Reply
from tierkv.daemon.packing import Row, split_keys
from tierkv.paged.request import Request
from tierkv.paged.site import BRIEF_SECONDS, Site
from tierkv.results import Explanation


class Arrival(NamedTuple):
    """A block of full attention, or of the spine, that a request has stored or loaded."""

    request: Request
    key: bytes
    start: int
    end: int


class Watch:
    """Blocks and statistics are those of the first machine. It keeps no arrivals until it is asked to `follow`."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self._sites, self._site = sites, sites[0]
        self._arrivals: list[Arrival] | None = None
        self._line: Line | None = None  # On which keys are being watched.
        self._asked: tuple[Reply, list[Arrival]] | None = None
        self._stats: tuple[Line, Reply] | None = None

    @property
    def is_up(self) -> bool:
        return all(site.refresh() and site.is_answering for site in self._sites)

    def figures(self, fresh: bool, asks: bool = True) -> dict[str, Any] | None:
        """The latest answer, if any, which over a socket may be to the call before. Only `fresh` waits, briefly."""
        line = self._site.refresh()
        asked = self._stats[1] if self._stats and self._stats[0] is line else None
        answer: dict[str, Any] | None = line.wait(asked)
        if not asked or (asks and (answer or (fresh and self._site.is_answering))):
            self._stats = line, line.ask("stats")
            return line.wait(self._stats[1], BRIEF_SECONDS if fresh else 0) or answer
        return answer

    @property
    def awaits_figures(self) -> bool:
        return bool(self._stats and self._stats[1].value is None and self._stats[0].is_up)

    def explain(self, request: Request) -> Callable[[], Explanation | None]:
        """Asks now. What it returns gives the answer of the machine whose match is shortest, if all have answered."""
        asked = [(site.line, site.line.ask("explain", request._number)) for site in self._sites if site.share(request)]

        def answer() -> Explanation | None:
            answers = [line.wait(reply, BRIEF_SECONDS) for line, reply in asked]
            return wire.explanation_from_json(min(answers, key=lambda why: why["token"])) if all(answers) else None

        return answer

    def follow(self) -> None:
        self._arrivals, self._site.on_saved = [], self._note_saved

    def _note_saved(self, request: Request, rows: list[Row]) -> None:
        prefix = request._prefix
        self._note(request, [row[2] for row in rows if prefix.chains[row[1]] is prefix.anchor])

    def note_loaded(self, request: Request, tokens: int) -> None:
        self._note(request, range(tokens // request._prefix.anchor.group.block_tokens))

    def _note(self, request: Request, numbers: Sequence[int]) -> None:
        if self._arrivals is not None and self._site.is_answering:
            anchor = request._prefix.anchor
            size = anchor.group.block_tokens
            self._arrivals += [Arrival(request, anchor.keys[n], n * size, (n + 1) * size) for n in numbers]

    def news(self, known: Iterable[bytes]) -> tuple[list[bytes], list[Arrival]]:
        """The keys that have left, and the arrivals that are stored. A new daemon is asked about the `known`."""
        line = self._site.refresh()
        if not self._asked or self._line is not line:
            arrivals, self._arrivals = self._arrivals or [], []
            keys = [*(known if self._line is not line else ()), *(arrival.key for arrival in arrivals)]
            self._line, self._asked = line, (line.ask("watch", b"".join(keys).hex()), arrivals)
        reply, arrivals = self._asked
        if (answer := line.wait(reply, BRIEF_SECONDS if arrivals else 0)) is None:
            return [], []
        self._asked, gone = None, set(left := split_keys(answer))
        return left, [arrival for arrival in arrivals if arrival.key not in gone]

    @property
    def busy(self) -> bool:
        """Whether arrivals have yet to be told."""
        return self._site.is_answering and bool(self._arrivals or (self._asked and self._asked[1]))
