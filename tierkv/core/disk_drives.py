"""The drives of a disk tier: which folders each has, whose turn it is to write, and how much they hold together."""

import itertools
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tierkv.directory.queues import view
from tierkv.disk.database import KeptOpen
from tierkv.disk.roster import Roster
from tierkv.disk.shelf import SERIAL_BITS, Files, Shelf, file_of
from tierkv.disk.workers import Workers
from tierkv.results import DriveStats

if TYPE_CHECKING:
    from tierkv.core.core import Core
    from tierkv.core.disk_reads import Readers
    from tierkv.core.disk_writes import WriteBehind

_OVERFILL = 1.03  # Evictions go by age and not by drive, so one may lean a little on its files' slack.
_HELPERS = 3
_SLICE = 1024  # Blocks evicted in one hold of the lock.


class Drive:
    """Folders that fail together. The core's lock guards it, and its writer alone changes its files."""

    writer: "WriteBehind"
    readers: "Readers"

    def __init__(self, path: Path, device: int) -> None:
        self.path, self.device = path, device
        self.shelves: tuple[Shelf, ...] = ()
        self.trash: list[tuple[int, int]] = []
        self.uses: dict[int, tuple[bool, float]] = {}  # The priority and time of use to save for each address.
        self.changed_pins: set[str] = set()
        self.error: BaseException | None = None  # Why its last round of writes failed, if it did.
        self.is_stalled = False
        self.kept, self.helpers = KeptOpen(), Workers("overwrite", _HELPERS)
        self.marks = 0  # How often a promise was kept without it, since it last caught up.
        self.trash_bytes = self.written_bytes = self.errors = self.last_turn = 0

    @property
    def is_healthy(self) -> bool:
        return not (self.error or self.is_stalled)

    @property
    def can_be_read(self) -> bool:
        return not (self.is_stalled or self.readers.are_stuck())

    @property
    def room(self) -> int:
        return sum(shelf.space.room for shelf in self.shelves)

    @property
    def held(self) -> int:
        return max(0, sum(shelf.used for shelf in self.shelves) - self.trash_bytes)

    def silent_for(self, since: float) -> float:
        return time.monotonic() - max(since, *(shelf.answered_at for shelf in self.shelves))

    def close(self) -> None:
        self.helpers.close(1)
        self.kept.close()
        for shelf in self.shelves:
            shelf.folder.close()

    def stats(self) -> DriveStats:
        is_full = any(shelf.space.is_cramped for shelf in self.shelves)
        health = "stalled" if not self.can_be_read else "failing" if self.error else "full" if is_full else "ok"
        cap = sum(shelf.space.cap for shelf in self.shelves)
        return DriveStats(str(self.path), health, self.held, cap, self.written_bytes, self.errors)


class Drives:
    """Its methods are called with the core's lock held."""

    def __init__(self, core: "Core") -> None:
        self._core = core
        self.all: list[Drive] = []
        self.files, self.roster = Files(), Roster()
        self._drive_of: dict[Shelf, Drive] = {}
        self._turns = itertools.count(1)
        self.is_joining = False  # While a new folder's blocks are taken in, and before its pins are.

    def attach(self, shelf: Shelf, drive: Drive) -> None:
        drive.shelves += (shelf,)
        shelf.kept = drive.kept
        self._drive_of[shelf] = drive
        self.all = self.all if drive in self.all else [*self.all, drive]
        directory = self._core.directory
        if self.all[1:] and not directory.backlog.keeps_copies:
            directory.backlog.keeps_copies = True
            for block in np.flatnonzero(view(directory.tiers.last.pins)).tolist():
                directory.backlog.want_copy(block)

    def detach(self) -> None:
        """Their threads refer back to the core, whose memory must not wait for the collector."""
        for drive in self.all:
            del drive.writer, drive.readers
        self.all = []

    @property
    def shelves(self) -> list[Shelf]:
        return list(self._drive_of)

    def shelf_of(self, address: int) -> Shelf:
        return self.files.shelves[file_of(address)]

    def drive_of(self, address: int) -> Drive:
        return self._drive_of[self.shelf_of(address)]

    def blocks_in(self, files: list[int]) -> list[int]:
        disk = self._core.directory.tiers.disk
        assert disk is not None
        if not disk.blocks:
            return []
        there = np.isin(view(disk.place) >> np.uint64(SERIAL_BITS), files) & (view(disk.size) > 0)
        return np.flatnonzero(there).tolist()

    def hand_out(self) -> None:
        """Gives each drive its part of the directory's removals and changes of pins."""
        backlog, pins = self._core.directory.backlog, self._core.directory.pins
        trash, backlog.trash = backlog.trash, []
        for record in trash:
            drive = self.drive_of(record[0])
            drive.trash.append(record)
            drive.uses.pop(record[0], None)
            drive.trash_bytes += record[1]
        for drive in self.all:
            drive.changed_pins |= pins.changed
        pins.changed = set()

    def hand_out_uses(self) -> None:
        directory = self._core.directory
        index, disk, skew = directory.index, directory.tiers.disk, directory.clock.skew()
        assert disk is not None
        blocks, directory.backlog.used = directory.backlog.used, set()
        for block in blocks:
            if address := disk.place[block]:
                self.drive_of(address).uses[address] = bool(index.low[block]), index.used_at[block] + skew

    def _with_room(self) -> list[Drive]:
        healthy = [drive for drive in self.all if drive.is_healthy]
        roomy = [drive for drive in healthy if drive.held < _OVERFILL * drive.room]
        return roomy or sorted(healthy, key=lambda drive: drive.held - drive.room)[:1]

    def has_turn(self, drive: Drive) -> bool:
        """Batches go round the drives that are idle, and else to whichever asks. A failing one may always try."""
        if len(self.all) == 1 or drive.error:
            return True
        roomy = self._with_room()
        return drive in roomy and not any(d.writer.is_idle and d.last_turn < drive.last_turn for d in roomy)

    def took_turn(self, drive: Drive) -> None:
        drive.last_turn = next(self._turns)

    def wake_if_needed(self) -> None:
        directory = self._core.directory
        backlog = directory.backlog
        if directory.tiers.disk_open and (backlog.trash or directory.pins.changed):
            self.hand_out()
        has_blocks = directory.tiers.disk_open and backlog.to_disk.first()
        has_copies, backlog.has_new_copies = backlog.has_new_copies, False
        for drive in self.all:
            has_own = drive.trash or drive.changed_pins or has_copies
            if drive.is_healthy and (has_own or (has_blocks and self.has_turn(drive))):
                drive.writer.wake()

    def note_health(self) -> None:
        self._core.directory.spilling.set_disk_open(any(drive.is_healthy for drive in self.all))

    @property
    def room(self) -> int:
        """A drive that takes no writes counts for what it holds, so that the others are not asked to hold its share."""
        some_work = any(drive.is_healthy for drive in self.all)
        rooms = (min(d.room, d.held) if some_work and not d.is_healthy else d.room for d in self.all)
        return max(0, sum(rooms) - self._core.directory.backlog.copy_bytes)

    def refit(self) -> bool:
        """Brings the tier's capacity to the drives' room, a slice at a time. Says whether there is more to evict."""
        placement, room, left = self._core.directory.placement, self.room, _SLICE
        disk = placement.tiers.disk
        assert disk is not None
        room = max(room, disk.used) if self.is_joining else room
        while left and disk.used - disk.leaving_bytes > room and (block := disk.order.pop(early_only=False)):
            placement.evict(disk, block)
            left -= 1
        disk.capacity = max(room, disk.used)
        return not left
