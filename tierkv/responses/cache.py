"""The response cache: matching, eviction and expiry."""

import contextlib
import itertools
import json
import logging
import math
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from tierkv.cipher import Keyring, SealError, parse_keys
from tierkv.clock import Clock
from tierkv.errors import ClosedError, ConfigError, InputError
from tierkv.keys import check_name, digest
from tierkv.responses.embedding import DEFAULT_EMBEDDER, Encoder
from tierkv.responses.entry import Entry, Vector
from tierkv.responses.guards import differ
from tierkv.responses.journal import Journal, Row
from tierkv.responses.question import Question
from tierkv.responses.wording import Wording
from tierkv.settings import is_seconds
from tierkv.sizes import MIB, parse_size

DEFAULT_THRESHOLD = 0.92  # benchmarks/responses.py derives it.
MAX_RESPONSE_BYTES = 16 * MIB
MAX_TEXT_CHARACTERS = 2_000

_log = logging.getLogger("tierkv")
_CANDIDATES = 8


@dataclass(frozen=True)
class Match:
    """`response` is the caller's own copy. `similarity` is a cosine, and 1 for an exact match."""

    response: Any
    exact: bool
    similarity: float


class _Held(NamedTuple):
    owner: bytes
    created: float
    nbytes: int
    entry: Entry | None  # None if it is sealed with another key. It stays on disk until it is deleted or ages out.


class ResponseCache:
    """Chat responses by request, in memory and, given a folder, on disk too. Safe to use from many threads."""

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        embedder: str | Callable[[str], ArrayLike | None] | None = DEFAULT_EMBEDDER,
        threshold: float = DEFAULT_THRESHOLD,
        guards: bool = True,
        eviction: str = "lru",
        ttl: float | timedelta | None = 86_400,
        max_entries: int = 10_000,
        max_bytes: int | str = "256MiB",
        encryption_keys: str | bytes | Sequence[str | bytes] | None = None,
        _clock: Clock | None = None,
    ) -> None:
        ttl = ttl.total_seconds() if isinstance(ttl, timedelta) else ttl
        for name, value, holds, what in (
            ("path", path, path is None or (isinstance(path, str | os.PathLike) and path), "a folder"),
            ("embedder", embedder, isinstance(embedder, str | None) or callable(embedder), "a name or a function"),
            ("threshold", threshold, is_seconds(threshold) and 0 < threshold <= 1, "above 0 and at most 1"),
            ("guards", guards, isinstance(guards, bool), "True or False"),
            ("eviction", eviction, eviction in ("lru", "fifo"), "'lru' or 'fifo'"),
            ("ttl", ttl, ttl is None or (is_seconds(ttl) and ttl), "a positive time in seconds, or None"),
            ("max_entries", max_entries, type(max_entries) is int and max_entries > 0, "a positive count"),
        ):
            if not holds:
                raise ConfigError(f"{name} must be {what}, not {value!r}.")
        self._threshold, self._guards, self._lru, self._ttl = threshold, guards, eviction == "lru", ttl or math.inf
        self._max_entries, self._max_bytes = max_entries, parse_size(max_bytes, "max_bytes")
        self._keyring = None if encryption_keys in (None, ()) else Keyring(parse_keys(encryption_keys))
        self._embedder = Encoder(embedder) if isinstance(embedder, str) else embedder
        # A name would not show that the weights behind it have changed. What it makes of a fixed text does.
        self._space: list[float] = []
        if (sample := self._embed("What does this cache hold?")) is not None:
            self._space = [len(sample), *sample[:16].tolist()]

        self._clock, self._lock, self._closed, self._nbytes = _clock or Clock(), threading.Lock(), False, 0
        self._held: OrderedDict[int, _Held] = OrderedDict()  # Oldest first.
        self._queue: OrderedDict[int, None] = OrderedDict()  # Next to be evicted first.
        self._exact: dict[bytes, int] = {}
        self._embedded: dict[bytes, dict[int, Entry]] = {}  # By scope.
        self._journal = None if path is None else Journal(path)
        rows = self._journal.open() if self._journal else []
        self._ticks = itertools.count(max((max(row.number, row.used) for row in rows), default=0) + 1)
        self._restore(rows)

    def lookup(self, request: dict[str, Any], *, tenant: str = "") -> Match | None:
        """The response to the same request or, failing that, to one whose last user text means the same."""
        question = Question.of(request, tenant)
        with self._call():
            if (number := self._exact.get(question.key)) is not None:
                return self._hit(number, exact=True, similarity=1.0)
            peers = list(self._embedded.get(question.scope, {}).items())
        if not peers or (vector := self._embed(question.text)) is None:
            return None
        similarities = np.array([entry.vector for _, entry in peers]) @ vector
        wording = Wording(question.text)
        for index in np.argsort(-similarities, kind="stable")[:_CANDIDATES]:
            (number, entry), similarity = peers[index], min(1.0, float(similarities[index]))
            if similarity >= self._threshold and not (self._guards and differ(wording, Wording(entry.text))):
                with self._call():
                    if match := self._hit(number, exact=False, similarity=similarity):
                        return match
        return None

    def store(self, request: dict[str, Any], response: Any, *, tenant: str = "") -> bool:
        """Replaces any response to the same request. Returns False if this one is too large to keep."""
        question = Question.of(request, tenant)
        try:
            body = json.dumps(response).encode()
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(f"A response must be JSON, such as a client's `.to_dict()`: {error}.") from None
        entry = Entry.of(question, self._embed(question.text), self._space, body)
        owner, payload = _owner(tenant), entry.encode()
        payload = self._keyring.seal(payload, owner) if self._keyring else payload
        fits = len(body) <= MAX_RESPONSE_BYTES and len(payload) <= self._max_bytes
        with self._call():
            replaced = [self._drop(self._exact[entry.key])] if entry.key in self._exact else []
            number = next(self._ticks)
            rows = [Row(number, number, owner, float(self._clock.steady()), payload)] if fits else []
            if fits:
                self._hold(rows[0], entry)
            self._write(add=rows, drop=replaced + self._trim())
        return fits

    def delete(self, *, tenant: str | None = None, everything: bool = False) -> int:
        """Removes a tenant's responses, or all, from memory and from the file. Returns how many there were."""
        if (tenant is None) != (everything is True):
            raise InputError("Say what to delete: a tenant, or everything=True.")
        owner = None if tenant is None else _owner(tenant)
        with self._call():
            gone = [self._drop(number) for number, held in list(self._held.items()) if owner in (None, held.owner)]
            if self._journal:
                self._journal.erase(owner)
        return len(gone)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for table in (self._held, self._queue, self._exact, self._embedded):
                table.clear()
            if self._journal:
                self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _call(self) -> Iterator[None]:
        with self._lock:
            if self._closed:
                raise ClosedError("The response cache is closed.")
            if expired := self._trim():
                self._write(drop=expired)
            yield

    def _embed(self, text: str) -> Vector | None:
        if self._embedder is None or not text.strip() or len(text) > MAX_TEXT_CHARACTERS:
            return None
        try:
            made = self._embedder(text)
            vector = np.asarray([] if made is None else made, np.float32).ravel()
        except Exception as error:
            _log.warning("The embedder raised %s, so this text matches only exactly.", type(error).__name__)
            return None
        norm = float(np.linalg.norm(vector))
        fits = not self._space or len(vector) == self._space[0]
        return vector / norm if fits and 0 < norm < math.inf else None

    def _restore(self, rows: list[Row]) -> None:
        replaced = []
        for row in rows:
            try:
                entry = Entry.decode(self._keyring.open(row.payload, row.owner) if self._keyring else row.payload)
            except (SealError, ValueError):
                entry = None
            if entry and entry.key in self._exact:
                replaced.append(self._drop(self._exact[entry.key]))
            self._hold(row, entry)
        if unread := sum(held.entry is None for held in self._held.values()):
            _log.warning("%d responses were saved with other encryption_keys, and will not match.", unread)
        rows.sort(key=lambda row: row.used if self._lru else row.number)
        self._queue = OrderedDict.fromkeys(row.number for row in rows if row.number in self._held)
        self._write(drop=replaced + self._trim())

    def _hit(self, number: int, exact: bool, similarity: float) -> Match | None:
        held = self._held.get(number)
        if not (held and held.entry) or self._is_stale(held):
            return None
        if self._lru:
            self._queue.move_to_end(number)
            self._write(use=[(next(self._ticks), number)])
        return Match(json.loads(held.entry.response), exact, similarity)

    def _hold(self, row: Row, entry: Entry | None) -> None:
        self._held[row.number], self._queue[row.number] = _Held(row.owner, row.created, len(row.payload), entry), None
        self._nbytes += len(row.payload)
        if entry:
            self._exact[entry.key] = row.number
            if entry.lies_in(self._space):
                self._embedded.setdefault(entry.scope, {})[row.number] = entry

    def _drop(self, number: int) -> int:
        held = self._held.pop(number)
        del self._queue[number]
        self._nbytes -= held.nbytes
        if entry := held.entry:
            del self._exact[entry.key]
            if (peers := self._embedded.get(entry.scope, {})).pop(number, None) and not peers:
                del self._embedded[entry.scope]
        return number

    def _is_stale(self, held: _Held) -> bool:
        """One from the future was stored under a wrong clock, and must not live for ever."""
        return abs(self._clock.steady() - held.created) >= self._ttl

    def _trim(self) -> list[int]:
        gone = []
        while self._held and self._is_stale(next(iter(self._held.values()))):
            gone.append(self._drop(next(iter(self._held))))
        while len(self._held) > self._max_entries or self._nbytes > self._max_bytes:
            gone.append(self._drop(next(iter(self._queue))))
        return gone

    def _write(self, **changes: Any) -> None:
        if self._journal:
            self._journal.write(**changes)


def _owner(tenant: str) -> bytes:
    return digest("tenant", check_name("tenant", tenant))
