"""Opens a cache folder for a store, and closes it."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import lmdb
import numpy as np

from tierkv.clock import Deadline
from tierkv.core import heap
from tierkv.core.disk_reads import DiskReader
from tierkv.core.disk_writes import Encoder, WriteBehind
from tierkv.core.pins import SavedPins
from tierkv.directory.restoring import Found, restore
from tierkv.directory.tier import Tier
from tierkv.disk import batch, shard
from tierkv.disk.budget import Budget, least_cap
from tierkv.disk.codec import Geometry
from tierkv.disk.folder import Folder
from tierkv.disk.pinfile import PinFile, needed_bytes
from tierkv.disk.record import ENTRY_FIELDS, HEADER_BYTES
from tierkv.disk.sealing import Seals
from tierkv.disk.shard import footprint
from tierkv.disk.shelf import Shelf
from tierkv.errors import ConfigError, DiskError, FolderError
from tierkv.keys import Kind
from tierkv.layout import MAX_NAME_BYTES, Group
from tierkv.settings import DEFAULT_DISK_BYTES, Settings
from tierkv.sizes import MIB, format_size

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
_WARM_BYTES = 256 * MIB
_COLUMNS = ("key", "parent", "chained", "end", "low", "used_at")


def geometry(group: Group) -> Geometry:
    shape, axis = group.shape(group.block_tokens), group.token_axis
    if axis is None:
        return Geometry(shape[0], 1, shape[1], group.item_bytes)
    return Geometry(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]), group.item_bytes)


def _most_bytes(seals: Seals, kind: Kind) -> int:
    """What a block takes of the files if it does not compress."""
    return footprint(kind.nbytes + HEADER_BYTES + seals.record_extra, kind, seals)


def _largest_record(nbytes: int, seals: Seals) -> int:
    return _most_bytes(seals, Kind("x" * MAX_NAME_BYTES, "x" * MAX_NAME_BYTES, nbytes, True))


def _check_cap(cap: int, largest_block: int, seals: Seals) -> None:
    largest = _largest_record(largest_block, seals)
    if Budget.of(cap, largest).record_bytes < largest:
        raise ConfigError(
            f"disk={cap:,} bytes is too small for one block of {largest_block:,} bytes and the "
            f"files around it. Give it at least {format_size(least_cap(largest) * 21 // 20)}, or 0 to turn it off."
        )


def _found(shelf: Shelf) -> Found:
    parts = list(shelf.scan())
    none = np.empty(0, np.int64)
    fields = [np.empty(0, ENTRY_FIELDS), *(listing.fields for *_, listing in parts)]
    kinds = (np.fromiter(listing.kinds, object)[listing.kind] for *_, listing in parts)
    return Found(
        **{name: np.concatenate([part[name] for part in fields]) for name in _COLUMNS},
        kind=np.concatenate([np.empty(0, object), *kinds]),
        address=np.concatenate([none, *(addresses for addresses, _, _ in parts)]),
        size=np.concatenate([none, *(sizes for _, sizes, _ in parts)]),
    )


class DiskTier:
    def __init__(self, core: "Core", settings: Settings, largest_block: int) -> None:
        assert settings.path is not None
        self._seals = seals = Seals(settings.encryption_keys)
        if settings.disk:
            _check_cap(settings.disk, largest_block, seals)
        self._core, self._settings, self._largest_block = core, settings, largest_block
        self.folder = Folder(settings.path, owner=True, encrypted=bool(seals.keyring))
        self.cap = settings.disk or max(self.folder.recorded_cap or 0, 0) or DEFAULT_DISK_BYTES
        pins = self.folder.pins_path
        self.budget = Budget.of(self.cap, _largest_record(largest_block, seals), needed_bytes(pins))
        self._shelf = Shelf(self.folder, self.budget, seals)
        self._pin_file = PinFile(pins, self.budget.pin_bytes, seals)
        self._shapes: dict[int, Geometry] = {}
        self._is_running = False

    def _check_fit(self, nbytes: int) -> None:
        _check_cap(self.cap, nbytes, self._seals)
        if _largest_record(nbytes, self._seals) > self.budget.shard_fill:
            raise ConfigError(
                f"A block of {nbytes:,} bytes does not fit the files of this disk tier, "
                f"which hold {format_size(self.budget.shard_fill)} each. Lower block_tokens, or raise disk."
            )

    def add_groups(self, groups: Sequence[Group]) -> None:
        self._check_fit(max(group.block_bytes for group in groups))
        # Two groups with blocks of one size share a geometry. That is as lossless, and costs a little ratio at most.
        for group in groups:
            self._shapes.setdefault(group.block_bytes, geometry(group))

    def open(self, layout: bytes) -> None:
        """Brings the directory up to date with the files, fits them to the cap, and starts the threads."""
        core, settings, seals = self._core, self._settings, self._seals
        self._check_fit(self._largest_block)
        core.directory.record_bytes = partial(_most_bytes, seals)
        self.pins = SavedPins(core, self._pin_file)
        self.writer = WriteBehind(core, self._shelf, self.pins)
        try:
            self._recover(layout)
        except (OSError, lmdb.Error) as error:
            raise FolderError(f"Cannot open the cache in {self.folder.path}: {error}") from error
        try:
            self.folder.record_cap(self.cap)
        except OSError as error:
            _log.warning("Cannot write to %s: %s", self.folder.path, error)
        shard.warm_up()
        batch.warm_up(sealed=bool(seals.keyring))
        heap.trim()
        tiers = core.directory.tiers
        if tiers.transit and (stored := tiers.last.used):
            # So that the first reload after a restart does not wait for page faults too.
            core.arena.touch(tiers.transit.capacity + min(2 * stored, _WARM_BYTES))
        self.reader = DiskReader(core, self._shelf, settings.codec_threads)
        self.writer.start(Encoder(core, seals, self._shapes, settings.codec, settings.codec_threads))
        self._is_running = True

    def check_stalls(self) -> None:
        self.writer.check_stall()
        self.reader.check_stall()

    def _recover(self, layout: bytes) -> None:
        directory, counters = self._core.directory, self._core.counters
        disk = directory.tiers.disk
        assert disk is not None
        counters.damaged_files += self.folder.marker_is_damaged
        for name in self.folder.missing_files():
            _log.warning("%s is missing or empty. What it held is lost.", self.folder.path / name)
            counters.damaged_files += 1
        restore(directory.placement, _found(self._shelf))
        counters.damaged_blocks += self._shelf.damaged_entries
        self.pins.restore(layout)
        directory.delete_idle()
        directory.placement.make_room(disk, 0, low=False)
        if disk.free < 0:
            raise ConfigError(
                f"The pins in {self.folder.path} hold {format_size(disk.used)}, which does not fit "
                f"disk={format_size(self.cap)}. Nothing was changed. Open it with a larger size and release some."
            )
        if self._shelf.needs_repacking:
            try:
                self._repack(disk)
            except (OSError, lmdb.Error) as error:
                _log.warning("%s stays above its cap until it is next opened: %s", self.folder.path, error)
        self.writer.note_losses()

    def _repack(self, disk: Tier) -> None:
        self.writer.empty_trash()
        directory = self._core.directory
        blocks = {disk.place[block]: block for block in directory.index.blocks.values() if disk.size[block]}
        try:
            for old, new in self._shelf.repack(lambda address: disk.pins[blocks[address]] > 0):
                # If the old file has to stay, its copy must not outlive a deletion of the block.
                directory.backlog.discard_record(blocks[old])
                disk.place[blocks[old]] = new
        finally:
            if lost := directory.spilling.lose_all(disk, lambda address: not address):
                _log.warning("%d blocks in %s could not be moved to the new files.", lost, self.folder.path)
                self._core.counters.damaged_blocks += lost

    def persist(self, blocks: list[int], deadline: Deadline, sync: bool = False) -> None:
        """Waits until the disk has had `blocks` and every change so far. Called with the lock held."""
        writer, backlog = self.writer, self._core.directory.backlog

        def written() -> bool:
            while blocks and not backlog.wants(blocks[-1]):
                blocks.pop()
            return not blocks

        def wait(ticket: int, done: Callable[[], object]) -> None:
            if not self._core.wait_until(lambda: writer.served >= ticket and done(), deadline):
                raise DiskError(f"The disk under {self.folder.path} did not finish its writes in time.")

        if not written():
            wait(writer.ticket(), lambda: writer.error or written())
        error = None if written() else writer.error
        wait(writer.ticket(sync), lambda: True)
        if error := error or writer.promise_error:
            raise DiskError(f"The disk under {self.folder.path} takes no writes: {error}")

    def close(self, timeout: float) -> None:
        """If a thread is stuck in the files, they and the lock on the folder stay open until the process ends."""
        stopped = not self._is_running or (self.writer.stop(timeout) and self.reader.workers.close(timeout))
        if not (stopped and self._shelf.stop(timeout)):
            _log.warning("A thread is stuck on the disk, so %s stays locked.", self.folder.path)
            return
        self._shelf.close()
        self._pin_file.close()
        self.folder.close()
