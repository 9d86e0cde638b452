"""How large each file of a folder may be, by its cap and by what its file system has left."""

import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path

from tierkv.disk.budget import Budget, fill_of, share_out
from tierkv.disk.database import PAGE_BYTES
from tierkv.disk.shard import Shard
from tierkv.sizes import MIB, format_size

_log = logging.getLogger("tierkv")
_RETRY_SECONDS = 60
_LEEWAY = 4096 * PAGE_BYTES  # For removals. They use the file's own free pages first.
_MOST_LEFT_FREE = 64 * MIB  # Of a file system, for pins, removals and other programs. A small one is left 1%.
_MOST_SET_ASIDE = 8  # An eighth of the room.


class Space:
    """Any thread may read its properties and `set_cap`. All else is for the folder's writer."""

    def __init__(self, path: Path, shards: Mapping[int, Shard], cap: int, budget: Budget) -> None:
        self._path, self._shards = path, shards
        self.limits: dict[int, int] = {}  # Of the files that take records.
        self.retired: frozenset[int] = frozenset()  # Files that are being emptied.
        self._unshared = 0  # Bytes of the cap that no file has been given.
        self._planned: Budget | None = None
        self._to_split = 0  # The length of the next file that is too large a loss.
        self._set_aside = 0  # The room that has been freed so far for splitting it.
        self._quota_until = 0.0
        self._cramped_room: int | None = None
        self.set_cap(cap, budget)

    def set_cap(self, cap: int, budget: Budget) -> None:
        self.cap, self.budget, self._keep_until = cap, budget, 0.0

    @property
    def room(self) -> int:
        """The bytes of records that the folder is meant to hold."""
        room = self.budget.record_bytes
        return min(self._cramped_room or room, room - min(self._set_aside, room // _MOST_SET_ASIDE))

    @property
    def is_cramped(self) -> bool:
        """Whether its file system has less room than its cap."""
        return self._cramped_room is not None

    @property
    def file_bytes(self) -> int:
        return sum(shard.database.length for shard in list(self._shards.values()))

    @property
    def is_above_cap(self) -> bool:
        return self.file_bytes > self.budget.file_bytes

    def plan(self, used: int) -> None:
        """Shares the cap out anew if that or the files have changed."""
        if self._keep_until and time.monotonic() > self._keep_until:
            self._keep_until, self._planned = 0, None
        budget, is_waiting = self.budget, self._to_split and not (self.retired or self._keep_until)
        if self._planned is not budget or (is_waiting and used <= budget.room_beside(self._to_split)):
            lengths = {number: shard.database.length for number, shard in self._shards.items()}
            self.limits, self._unshared = share_out(budget, lengths, used)
            if self._keep_until:
                self.limits = lengths | self.limits
            self._planned, self.retired = budget, frozenset(lengths.keys() - self.limits.keys())
            self._to_split = lengths.get(budget.next_to_split(lengths), 0)
            self._set_aside = self._set_aside if self._to_split else 0

    def note_added(self, nbytes: int) -> None:
        """A full folder has no room to split a file. Until it has, each new record evicts twice its size."""
        if not self.retired and 0 < self._to_split <= self.budget.record_bytes // _MOST_SET_ASIDE:
            self._set_aside += nbytes

    def keep_files(self, why: object) -> None:
        """The retired files cannot be emptied now. They stay in use for a while."""
        if self.is_above_cap:
            _log.warning("%s stays above its cap for now: %s", self._path, why)
        self._keep_until, self._planned = time.monotonic() + _RETRY_SECONDS, None

    @property
    def next_limit(self) -> int:
        """That of a new file."""
        return min(self._unshared, self.budget.shard_bytes)

    def add_file(self, number: int) -> None:
        self.limits[number] = self.next_limit
        self._unshared -= self.limits[number]

    def drop_file(self, number: int) -> None:
        self.limits.pop(number, None)
        self._planned, self.retired = None, self.retired - {number}

    def limit_to_add(self, number: int, free: int) -> int:
        return min(self.limits[number], self._shards[number].database.length + free)

    def limit_to_change(self, number: int, may_grow: bool) -> int:
        length = self._shards[number].database.length
        if may_grow or number in self.retired:
            return length + _LEEWAY
        return self.limits.get(number, max(length, self.budget.shard_bytes))

    def free_bytes(self) -> int:
        """What the files may still take of the file system."""
        status = os.statvfs(self._path)
        if time.monotonic() < self._quota_until:
            return 0
        if not status.f_blocks:  # It does not say.
            return self.cap
        left = min(_MOST_LEFT_FREE, status.f_blocks * status.f_frsize // 100)
        return max(0, status.f_bavail * status.f_frsize - left)

    def note_quota(self) -> None:
        """A write went over the user's quota, which does not show in the free space."""
        self._quota_until = time.monotonic() + _RETRY_SECONDS

    def measure(self, free: int) -> None:
        lengths, was_cramped = [shard.database.length for shard in self._shards.values()], self.is_cramped
        room = sum(map(fill_of, lengths[1:])) + fill_of(sum(lengths[:1]) + free)
        self._cramped_room = room if 0 < room < self.budget.record_bytes else None
        if self.is_cramped and not was_cramped:
            _log.warning(
                "There is no space left under %s. It holds %s of its cap of %s, and old blocks make way for new ones.",
                *(self._path, format_size(sum(lengths)), format_size(self.cap)),
            )
