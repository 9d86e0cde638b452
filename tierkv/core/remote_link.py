"""Lookups and reads in the shared tier, each with a deadline, and the breaker that spares them a dead server."""

import contextlib
import itertools
import logging
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent import futures
from functools import partial
from typing import TYPE_CHECKING

from tierkv.clock import Deadline
from tierkv.disk.workers import Workers
from tierkv.errors import ConfigError
from tierkv.keys import Prefix
from tierkv.native.jit import Bytes
from tierkv.remote.below import Below, Reader, Spot, spots_between
from tierkv.sizes import MIB

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
RETRY_SECONDS = 1.0
_THREADS = 8
_WAVE_BYTES, _WAVE_BLOCKS = 16 * MIB, 1024


def waves(prefix: Prefix, spots: Sequence[Spot]) -> Iterator[Sequence[Spot]]:
    """Cuts blocks into round trips, between one step of the prefix and the next."""
    first = nbytes = 0
    for at, spot in enumerate(spots):
        is_full = nbytes >= _WAVE_BYTES or at - first >= _WAVE_BLOCKS
        if is_full and (spot.end - 1) // prefix.step > (spots[at - 1].end - 1) // prefix.step:
            yield spots[first:at]
            first, nbytes = at, 0
        nbytes += prefix.chains[spot.chain].kind.nbytes
    if spots:
        yield spots[first:]


class Link:
    """Only its own threads touch the network. So a caller's deadline holds through a slow name lookup or a trickle.

    After one failure it is down, and every lookup is an instant miss until a probe gets an answer.
    """

    def __init__(self, core: "Core", below: Below) -> None:
        self.core, self.below = core, below
        self.up = True
        self.finders, self._readers = Workers("find", _THREADS), Workers("fetch", _THREADS)
        self._closing = threading.Event()
        self._prober = threading.Thread(target=self._probe, name="tierkv-probe", daemon=True)
        self._prober.start()

    def check(self) -> None:
        """At the start a refusal is an error, and an outage is not."""
        checking = self.finders.submit(lambda _: self.below.check())
        if not futures.wait([checking], Deadline(self.core.timeout).left).done:
            self.fail(None)
        elif isinstance(error := checking.exception(), ConfigError):
            raise ConfigError(str(error))
        elif isinstance(error, Exception):
            self.fail(error)

    def fail(self, error: Exception | None) -> None:
        with self.core.lock:
            was_up, self.up = self.up, False
            self.core.counters.remote_errors += 1
        if was_up and not self._closing.is_set():
            why = self.below.describe(error) if error else "It did not answer in time."
            _log.warning("The %s gives misses until it is back. %s", self.below.name, why)

    def _probe(self) -> None:
        refused = False
        while not self._closing.wait(RETRY_SECONDS):
            if self.up:
                continue
            try:
                self.below.check()
            except Exception as error:
                if isinstance(error, ConfigError) and not refused:
                    _log.warning("%s", str(error))
                refused = isinstance(error, ConfigError)
            else:
                self.up = True
                _log.info("The %s is back.", self.below.name)

    def read(
        self, prefix: Prefix, tokens: int, wanted: Sequence[Spot], deadline: Deadline
    ) -> Generator[dict[bytes, Bytes]]:
        """The blocks of a hit that the store still lacks, by key, up to the first wave that is late or not whole."""
        reading = contextlib.ExitStack()
        reader = reading.enter_context(self.below.reading(prefix, tokens))
        todo = (self._readers.submit(partial(self._read, reader, wave, deadline)) for wave in waves(prefix, wanted))
        started, answered, is_whole = deque(itertools.islice(todo, self.below.reads_at_once)), False, True
        try:
            while started and is_whole:
                if not futures.wait([started[0]], deadline.left).done:
                    self.core.count(timeouts=1)
                    if not answered:
                        self.fail(None)
                    return
                (blocks, is_whole), answered = started.popleft().result(), True
                started += itertools.islice(todo, int(is_whole))
                yield blocks
        finally:
            if started:
                started[-1].add_done_callback(lambda _: reading.close())
            else:
                reading.close()

    def _read(
        self, reader: Reader, wave: Sequence[Spot], deadline: Deadline, _: object
    ) -> tuple[dict[bytes, Bytes], bool]:
        with self.core.lock:
            wave = [spot for spot in wave if not self.core.directory.index.stored(spot.key)]
        try:
            blocks, damaged = reader(wave) if wave and self.up and deadline.left else ({}, 0)
        except Exception as error:
            self.fail(error)
            return {}, False
        self.core.count(damaged_blocks=damaged)
        return blocks, len(blocks) == len(wave)

    def close(self) -> None:
        """Waits for no thread that is stuck on the network: none of them writes to the store's memory."""
        self._closing.set()
        # Else it might be the last to let go of the arena, and to free a tensor while Python exits aborts the process.
        self._prober.join(RETRY_SECONDS / 2)
        self.up = False
        self.finders.close(0)
        self._readers.close(0)
        self.below.close()


class Search:
    """A lookup, under way, of the blocks in a prefix's first `limit` tokens that the store lacks."""

    def __init__(self, link: Link, prefix: Prefix, limit: int) -> None:
        self._link, self._seconds = link, link.core.timeout / 10
        self._deadline = Deadline(self._seconds)
        self._found: list[bytes] = []
        self._silence: Deadline | None = None  # Since the question that is still unanswered was asked.
        self._result: frozenset[bytes] | None = None
        self._running = link.finders.submit(lambda _: self._run(prefix, limit))

    def _run(self, prefix: Prefix, limit: int) -> None:
        link, core = self._link, self._link.core
        if not (link.up and self._deadline.left):
            return
        every = spots_between(prefix, 0, limit)
        with core.lock:
            lacking = [spot for spot in every if not core.directory.index.stored(spot.key)]
        self._silence = Deadline(self._seconds / 2)
        try:
            for keys in link.below.find(prefix, lacking, limit):
                self._found += keys
                self._silence.renew()
                if not self._deadline.left:
                    break
        except Exception as error:
            link.fail(error)

    @property
    def done(self) -> bool:
        return self._running.done() or not self._deadline.left

    def result(self) -> frozenset[bytes]:
        """Waits until it is `done`, and gives the keys that were found by then."""
        if self._result is None:
            if not futures.wait([self._running], self._deadline.left).done:
                self._link.core.count(timeouts=1)
                if self._silence and not self._silence.left:
                    self._link.fail(None)
            self._result = frozenset(self._found)
        return self._result
