"""Which blocks are stored, as a stream from which a router can keep an index of its own."""

import itertools
from typing import Any

from tierkv.core.catalog import Catalog
from tierkv.core.core import Core

_BATCH = 2048
_SLACK = 2**17


class Follower:
    """`pending` has the keys whose state it has yet to be told. A key is there once, however often it has changed."""

    def __init__(self, keys: dict[bytes, None], watched: set[bytes] | None = None) -> None:
        """With `watched`, it hears of those keys alone."""
        self.pending, self.unsynced, self.lost, self.watched = keys, len(keys), False, watched


class Feed:
    """An event tells a block's state when it is sent, so a follower that applies them in order ends up right.

    A core may have only one, since it empties the directory's list of news.
    """

    def __init__(self, core: Core) -> None:
        self._catalog, self._lock, self._directory = Catalog(core), core.lock, core.directory
        self._followers: set[Follower] = set()

    def follow(self, watching: bool = False) -> Follower:
        """One that is `watching` is for `watch`, and the others are for `take`."""
        with self._lock:
            self.hand_out()
            follower = Follower({}, set()) if watching else Follower(dict.fromkeys(self._directory.index.blocks))
            self._followers.add(follower)
            self._directory.placement.departures.news = []
        return follower

    def leave(self, follower: Follower) -> None:
        with self._lock:
            self._followers.discard(follower)
            if not self._followers:
                self._directory.placement.departures.news = None

    def hand_out(self) -> None:
        """Gives each follower the news, and gives up on one that is further behind than a new one would be."""
        with self._lock:
            if news := self._directory.placement.departures.news:
                for follower in self._followers:
                    watched = follower.watched
                    follower.pending |= dict.fromkeys(news if watched is None else watched.intersection(news))
                    if watched is None and len(follower.pending) > 2 * len(self._directory.index.blocks) + _SLACK:
                        follower.pending, follower.lost = {}, True
                news.clear()

    def watch(self, follower: Follower, keys: list[bytes]) -> list[bytes]:
        """Adds keys to those that it watches. Returns all of those that are not stored now, and forgets them."""
        assert follower.watched is not None
        with self._lock:
            self.hand_out()
            gone = [key for key in follower.pending | dict.fromkeys(keys) if not self._directory.index.stored(key)]
            follower.pending = {}
            follower.watched.update(keys)
            follower.watched.difference_update(gone)
        return gone

    def take(self, follower: Follower) -> list[dict[str, Any]]:
        index, events = self._directory.index, list[dict[str, Any]]()
        with self._lock:
            self.hand_out()
            keys = list(itertools.islice(follower.pending, _BATCH))
            for key in keys:
                del follower.pending[key]
                if block := index.stored(key):
                    (label,) = self._catalog.labels([block])
                    event = {"type": "stored", "key": key.hex(), "parent": label.parent.hex() or None, "end": label.end}
                    events.append(event | {"model": label.kind.model, "tenant": label.kind.tenant})
                elif (block := index.blocks.get(key, 0)) and self._on_its_way(block):
                    follower.pending[key] = None
                else:
                    events.append({"type": "removed", "key": key.hex()})
        if 0 <= follower.unsynced <= len(keys):
            events.append({"type": "synced"})
        follower.unsynced = follower.unsynced - len(keys) if follower.unsynced > len(keys) else -1
        return events

    def _on_its_way(self, block: int) -> bool:
        return bool(self._directory.index.holds[block]) or self._directory.placement.arriving(block)
