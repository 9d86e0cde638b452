"""The disk tier: opens its folders, changes their caps, and closes it."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import lmdb

from tierkv.clock import Deadline
from tierkv.core import heap
from tierkv.core.disk_drives import Drive, Drives
from tierkv.core.disk_encoding import Encoder
from tierkv.core.disk_opening import Opening, check_fit, most_bytes
from tierkv.core.disk_pins import SavedPins
from tierkv.core.disk_promises import Promises
from tierkv.core.disk_reads import DiskReader, Readers
from tierkv.core.disk_writes import WriteBehind
from tierkv.directory.queues import view
from tierkv.directory.restoring import Spare, in_slices, merge, restore
from tierkv.disk import batch, shard
from tierkv.disk.budget import Budget
from tierkv.disk.codec import Geometry
from tierkv.disk.sealing import Seals
from tierkv.disk.shelf import Shelf
from tierkv.disk.workers import Workers
from tierkv.errors import ConfigError, DiskError
from tierkv.layout import Group
from tierkv.results import DriveStats
from tierkv.settings import Settings
from tierkv.sizes import MIB, format_size

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
_WARM_BYTES = 256 * MIB
_SLICE = 256
_Item = TypeVar("_Item")
Caps = Mapping[Path, int | None]


def geometry(group: Group) -> Geometry:
    shape, axis = group.shape(group.block_tokens), group.token_axis
    if axis is None:
        return Geometry(shape[0], 1, shape[1], group.item_bytes)
    return Geometry(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]), group.item_bytes)


def _absolute(caps: Caps) -> dict[Path, int | None]:
    return {Path(path).expanduser().absolute(): cap for path, cap in caps.items()}


class DiskTier:
    """One tier over any number of folders, each of which is a whole cache folder with its own cap, lock and pins."""

    def __init__(self, core: "Core", settings: Settings, largest_block: int, folders: Caps | None = None) -> None:
        self._core, self._settings, self._largest_block = core, settings, largest_block
        self._seals, self.drives = Seals(settings.encryption_keys), Drives(core)
        self._shapes: dict[int, Geometry] = {}
        self._changing = threading.Lock()
        self._deletions = 0  # In progress.
        self._encoders: Workers | None = None
        for path in (path for path in settings.paths if "," in str(path)):
            _log.warning("%s has a comma, and is taken as one folder. For several, give a list or repeat --path.", path)
        share = settings.disk // len(settings.paths) if settings.disk and settings.paths else None
        caps = _absolute(folders or dict.fromkeys(settings.paths, share))
        self._opening = Opening(caps, self.drives, self._seals, largest_block, may_miss=len(caps) - 1)
        self._missing = self._opening.missing
        self.record_bytes = sum(shelf.space.room for shelf in self._opening.shelves)

    @property
    def caps(self) -> dict[Path, int]:
        """Of the folders that are open."""
        return {shelf.folder.path: shelf.space.cap for shelf in self.drives.shelves}

    def file_bytes(self) -> int:
        return sum(shelf.file_bytes for shelf in self.drives.shelves)

    def drive_stats(self) -> tuple[DriveStats, ...]:
        missing = (DriveStats(str(path), "missing", cap_bytes=cap or 0) for path, cap in self._missing.items())
        return (*(drive.stats() for drive in self.drives.all), *missing)

    def add_groups(self, groups: Sequence[Group]) -> None:
        largest = max(group.block_bytes for group in groups)
        for shelf in self.drives.shelves:
            check_fit(shelf.space.cap, shelf.space.budget, largest, self._seals)
        self._largest_block = max(largest, self._largest_block)
        # Two groups with blocks of one size share a geometry. That is as lossless, and costs a little ratio at most.
        for group in groups:
            self._shapes.setdefault(group.block_bytes, geometry(group))

    # Taking folders in.

    def open(self, layout: bytes) -> None:
        """Brings the directory up to date with the files, fits them to the caps, and starts the threads."""
        core, directory, self._layout = self._core, self._core.directory, layout
        directory.record_bytes = partial(most_bytes, self._seals)
        self.pins, self.promises = SavedPins(core, self.drives), Promises(core, self.drives)
        self.reader = DiskReader(core, self.drives, self._settings.codec_threads)
        self._encoders = Workers("encode", self._settings.codec_threads)
        found, pins = self._opening.scan()
        self._attach(self._opening)
        spares = restore(directory.placement, found)
        del found
        list(self.pins.restore(pins, layout))
        self._sort_spares(spares)
        directory.delete_idle()
        while self.drives.refit():
            pass
        disk = directory.tiers.last
        if disk.used > self.drives.room + directory.backlog.copy_bytes:
            raise self._pins_do_not_fit(disk.used, sum(self.caps.values()))
        for drive in self.drives.all:
            self._fit_files(drive)
        shard.warm_up()
        batch.warm_up(sealed=bool(self._seals.keyring))
        heap.trim()
        if directory.tiers.transit and disk.used:
            # So that the first reload after a restart does not wait for page faults too.
            core.arena.touch(directory.tiers.transit.capacity + min(2 * disk.used, _WARM_BYTES))
        for drive in self.drives.all:
            drive.writer.start()

    def _pins_do_not_fit(self, nbytes: int, cap: int) -> ConfigError:
        return ConfigError(
            f"The pins in {', '.join(map(str, self.caps))} hold {format_size(nbytes)}, which does not fit "
            f"disk={format_size(cap)}. Nothing was changed. Give it a larger size and release some."
        )

    def _attach(self, opening: Opening) -> list[Drive]:
        """A drive is a path of the settings with the folders under it, or else a device. Returns the new ones."""
        core, drives, new = self._core, self.drives, []
        assert self._encoders is not None
        for shelf in opening.hand_over():
            folder = shelf.folder
            path = next((path for path in self._settings.paths if folder.path.is_relative_to(path)), None)
            unlisted = (d for d in drives.all if d.path not in self._settings.paths and d.device == folder.device)
            drive = next((d for d in drives.all if d.path == path) if path else unlisted, None)
            if not drive:
                new.append(drive := Drive(path or folder.path, folder.device))
                encoder = Encoder(core, self._seals, self._shapes, self._settings.codec, self._encoders)
                drive.writer = WriteBehind(core, drives, drive, self.pins, encoder)
                drive.readers = Readers(core, self._settings.codec_threads)
                drive.changed_pins.update(core.directory.pins.entries)
            drives.attach(shelf, drive)
            core.counters.damaged_blocks += shelf.damaged_entries
        core.counters.damaged_files += opening.damaged_files
        drives.roster.join(opening.roster)
        return new

    def _sort_spares(self, spares: Iterable[Spare]) -> None:
        """A block's further record is kept if it can be a pin's second copy."""
        directory, drive_of = self._core.directory, self.drives.drive_of
        disk = directory.tiers.last
        for key, address, size in spares:
            block = directory.index.blocks.get(key)
            is_twin = block and directory.index.where[block] & disk.bit and disk.size[block] == size
            if block and is_twin and drive_of(address) is not drive_of(disk.place[block]):
                directory.backlog.keep_copy(block, address)
            else:
                directory.backlog.trash.append((address, size))

    def _fit_files(self, drive: Drive) -> None:
        """A folder whose cap was lowered is brought under it at once. All other moving is left to the writer.

        What is beyond a drive's share, as when another has been added, goes to the drive with most room.
        """
        try:
            for shelf in drive.shelves:
                while shelf.space.is_above_cap:
                    drive.writer.empty_trash()
                    to = max(self.drives.all, key=lambda d: d.room - d.held) if drive.held > drive.room else drive
                    if not drive.writer.copier.empty_retired(shelf, drive.writer.batch_bytes, to):
                        break
                shelf.record()
            drive.writer.save_roster()
        except (OSError, lmdb.Error) as error:
            _log.warning("Cannot write to %s: %s", drive.path, error)
        drive.writer.note_losses()

    def set_caps(self, caps: Caps, may_miss: int = 0) -> None:
        """Adds folders, with all that they hold, and changes the caps of others. Called without the lock.

        Blocks are evicted to fit before it returns, and the files shrink behind it. If it raises, nothing has changed.
        Up to `may_miss` new folders are left out if their drives fail.
        """
        core, caps = self._core, _absolute(caps)
        with self._changing:
            with core.lock:
                core.lock.wait_for(lambda: not self._deletions)
            shelves = {shelf.folder.path: shelf for shelf in self.drives.shelves}
            changed = {shelves[path]: cap for path, cap in caps.items() if path in shelves and cap is not None}
            budgets = {shelf: shelf.budget_for(cap) for shelf, cap in changed.items()}
            for shelf, budget in budgets.items():
                check_fit(changed[shelf], budget, self._largest_block, self._seals)
            new = {path: cap for path, cap in caps.items() if path not in shelves}
            opening = Opening(new, self.drives, self._seals, self._largest_block, may_miss)
            try:
                found, pins = opening.scan()
                with core.lock:
                    after = {shelf: shelf.space.budget for shelf in (*shelves.values(), *opening.shelves)} | budgets
                    self._check_pins(after, sum(changed.get(shelf, shelf.space.cap) for shelf in after))
                    for shelf, budget in budgets.items():
                        shelf.set_cap(changed[shelf], budget)
                    self.drives.is_joining = True
                    for drive in self._attach(opening):
                        drive.writer.start()
                    self._missing = {path: cap for path, cap in self._missing.items() if path not in self.caps}
                spares = self._in_slices((merge(core.directory.placement, part) for part in in_slices(found)), 1)
                restored = self._in_slices(self.pins.restore(pins, self._layout), _SLICE)
                self._in_slices(map(self._sort_spares, spares), 1)
            finally:
                self.drives.is_joining = False
                opening.close()
            self._in_slices(iter(self.drives.refit, False), 1)
            with core.lock:
                core.directory.fit_quotas()
                for drive in self.drives.all:
                    drive.writer.ticket()
        core.pins.load_restored([pin for pin in restored if pin])

    @contextlib.contextmanager
    def barring_joins(self, seconds: float) -> Iterator[None]:
        """Goes round a deletion, which would miss the blocks of a folder that is half way in."""
        if not self._changing.acquire(timeout=Deadline(seconds).left):
            raise DiskError("A folder is being added to the disk tier, so nothing was deleted. Try again.")
        with self._core.lock:
            self._deletions += 1
        self._changing.release()
        try:
            yield
        finally:
            with self._core.lock:
                self._deletions -= 1
                self._core.lock.notify_all()

    def _check_pins(self, budgets: Mapping[Shelf, Budget], cap: int) -> None:
        directory, room = self._core.directory, sum(budget.record_bytes for budget in budgets.values())
        disk = directory.tiers.last
        if disk.pinned_bytes and room < self.drives.room + directory.backlog.copy_bytes:
            pinned = int(view(disk.size)[view(disk.pins) > 0].sum()) + directory.backlog.copy_bytes
            if pinned > room:
                raise self._pins_do_not_fit(pinned, cap)

    def _in_slices(self, steps: Iterator[_Item], count: int) -> list[_Item]:
        """Takes `count` steps for each hold of the lock."""
        done = list[_Item]()
        while True:
            with self._core.lock:
                done += (taken := list(islice(steps, count)))
            if len(taken) < count:
                return done
            time.sleep(0)  # Python's locks are not fair.

    def resize(self, total: int) -> None:
        """Gives each drive an equal share, and each of its folders an equal part of that. A missing one counts too."""
        share = total // (len(self.drives.all) + len(self._missing))
        self.set_caps({shelf.folder.path: share // len(d.shelves) for d in self.drives.all for shelf in d.shelves})
        self._missing = dict.fromkeys(self._missing, share)

    # These are called with the lock held.

    def check_stalls(self) -> None:
        for drive in self.drives.all:
            drive.writer.check_stall()
            self.reader.check_stall(drive.readers)

    def wake_if_needed(self) -> None:
        self.drives.wake_if_needed()

    def close(self, timeout: float) -> None:
        """If a thread is stuck in a drive's files, the locks on its folders stay until the process ends."""
        deadline = Deadline(timeout)
        self._opening.close()
        for drive in self.drives.all:
            drive.writer.stop()
        stuck = []
        for drive in sorted(self.drives.all, key=lambda drive: drive.is_stalled):
            if drive.writer.join(deadline.left) and drive.readers.workers.close(max(deadline.left, 1)):
                drive.close()
            else:
                _log.warning("A thread is stuck on the disk, so %s stays locked.", drive.path)
                stuck.append(drive)
        if self._encoders:
            self._encoders.close(timeout)
        if not stuck:
            with self._core.lock:
                self.drives.detach()
