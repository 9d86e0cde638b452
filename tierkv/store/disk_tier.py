"""Opens a cache folder for a store, and closes it."""

import logging
import math
from collections.abc import Callable, Sequence

import lmdb
import numpy as np

from tierkv.directory.restoring import Found, restore
from tierkv.directory.tier import Tier
from tierkv.disk import codec, shard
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
from tierkv.sizes import format_size
from tierkv.store.disk_reader import DiskReader
from tierkv.store.encoding import Encoder
from tierkv.store.saved_pins import SavedPins
from tierkv.store.shared import Deadline, Shared
from tierkv.store.traffic import Traffic
from tierkv.store.write_behind import WriteBehind

_log = logging.getLogger("tierkv")
_COLUMNS = ("key", "parent", "chained", "end", "low", "used_at")


def geometry(group: Group) -> Geometry:
    shape, axis = group.shape(group.block_tokens), group.token_axis
    if axis is None:
        return Geometry(shape[0], 1, shape[1], group.item_bytes)
    return Geometry(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]), group.item_bytes)


def _largest_record(groups: Sequence[Group], seals: Seals) -> int:
    name = "x" * MAX_NAME_BYTES
    nbytes = max(group.block_bytes for group in groups)
    return footprint(nbytes + HEADER_BYTES + seals.record_extra, Kind(name, name, nbytes, True), seals)


def _check_cap(cap: int, groups: Sequence[Group], seals: Seals) -> None:
    largest = _largest_record(groups, seals)
    if Budget.of(cap, largest).record_bytes < largest:
        raise ConfigError(
            f"disk={cap:,} bytes is too small for one block of {max(g.block_bytes for g in groups):,} bytes and the "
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
    def __init__(self, settings: Settings, groups: Sequence[Group]) -> None:
        assert settings.path is not None
        self._seals = seals = Seals(settings.encryption_keys)
        if settings.disk:
            _check_cap(settings.disk, groups, seals)
        self._settings, self._groups = settings, groups
        self.folder = Folder(settings.path, owner=True, encrypted=bool(seals.keyring))
        self.cap = settings.disk or max(self.folder.recorded_cap or 0, 0) or DEFAULT_DISK_BYTES
        pins = self.folder.pins_path
        self.budget = Budget.of(self.cap, _largest_record(groups, seals), needed_bytes(pins))
        self._shelf = Shelf(self.folder, self.budget, seals)
        self._pin_file = PinFile(pins, self.budget.pin_bytes, seals)
        self._shapes: dict[int, Geometry] = {}
        self._traffic: Traffic | None = None

    def most_bytes(self, kind: Kind) -> int:
        """What a block takes of the files if it does not compress."""
        return footprint(kind.nbytes + HEADER_BYTES + self._seals.record_extra, kind, self._seals)

    def add_groups(self, groups: Sequence[Group]) -> None:
        """Teaches the writer the blocks of one more layout. Raises ConfigError if one cannot fit."""
        _check_cap(self.cap, groups, self._seals)
        if _largest_record(groups, self._seals) > self.budget.shard_fill:
            raise ConfigError(
                f"A block of {max(g.block_bytes for g in groups):,} bytes does not fit the files of this disk tier, "
                f"which hold {format_size(self.budget.shard_fill)} each. Lower block_tokens, or raise disk."
            )
        # Two groups with blocks of one size share a geometry. That is as lossless, and costs a little ratio at most.
        for group in groups:
            self._shapes.setdefault(group.block_bytes, geometry(group))

    def open(self, traffic: Traffic, layout: bytes) -> None:
        """Brings the directory up to date with the files, fits them to the cap, and starts the threads."""
        shared = traffic.shared
        self.pins = SavedPins(shared, self._pin_file)
        self.add_groups(self._groups)
        self.writer = WriteBehind(shared, self._shelf, self.pins)
        try:
            self._recover(traffic, layout)
        except (OSError, lmdb.Error) as error:
            raise FolderError(f"Cannot open the cache in {self.folder.path}: {error}") from error
        try:
            self.folder.record_cap(self.cap)
        except OSError as error:
            _log.warning("Cannot write to %s: %s", self.folder.path, error)
        codec.warm_up()
        shard.warm_up()

        def step() -> None:
            traffic.step_prefetches(on_device=False)
            self.writer.wake_if_needed()

        traffic.reader = DiskReader(shared, self._shelf, self._settings.codec_threads, step)
        traffic.writer = self.writer
        settings = self._settings
        self.writer.start(Encoder(shared, self._seals, self._shapes, settings.codec, settings.codec_threads), step)
        self._traffic = traffic

    def _recover(self, traffic: Traffic, layout: bytes) -> None:
        directory, counters = traffic.shared.directory, traffic.shared.counters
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
                self._repack(traffic.shared, disk)
            except (OSError, lmdb.Error) as error:
                _log.warning("%s stays above its cap until it is next opened: %s", self.folder.path, error)
        self.writer.note_losses()

    def _repack(self, shared: Shared, disk: Tier) -> None:
        self.writer.empty_trash()
        directory = shared.directory
        blocks = {disk.place[block]: block for block in directory.index.blocks.values() if disk.size[block]}
        try:
            for old, new in self._shelf.repack(lambda address: disk.pins[blocks[address]] > 0):
                # If the old file has to stay, its copy must not outlive a deletion of the block.
                directory.backlog.discard_record(blocks[old])
                disk.place[blocks[old]] = new
        finally:
            if lost := directory.spilling.lose_all(disk, lambda address: not address):
                _log.warning("%d blocks in %s could not be moved to the new files.", lost, self.folder.path)
                shared.counters.damaged_blocks += lost

    def persist(self, blocks: list[int], deadline: Deadline, sync: bool = False) -> None:
        """Waits until the disk has had `blocks` and every change so far. Called with the lock held."""
        assert self._traffic is not None
        traffic, writer = self._traffic, self.writer
        backlog = traffic.shared.directory.backlog

        def written() -> bool:
            while blocks and not backlog.wants(blocks[-1]):
                blocks.pop()
            return not blocks

        def wait(ticket: int, done: Callable[[], object]) -> None:
            if not traffic.wait_until(lambda: writer.served >= ticket and done(), deadline):
                raise DiskError(f"The disk under {self.folder.path} did not finish its writes in time.")

        if not written():
            wait(writer.ticket(), lambda: writer.error or written())
        error = None if written() else writer.error
        wait(writer.ticket(sync), lambda: True)
        if error := error or writer.promise_error:
            raise DiskError(f"The disk under {self.folder.path} takes no writes: {error}")

    def close(self, timeout: float) -> None:
        """If a thread is stuck in the files, they and the lock on the folder stay open until the process ends."""
        reader = self._traffic.reader if self._traffic else None
        stopped = not reader or (self.writer.stop(timeout) and reader.workers.close(timeout))
        if not (stopped and self._shelf.stop(timeout)):
            _log.warning("A thread is stuck on the disk, so %s stays locked.", self.folder.path)
            return
        if self._traffic:
            # These refer back to the arenas, which must go now and not when the collector next looks for cycles.
            self._traffic.reader = self._traffic.writer = None
            del self.writer
        self._shelf.close()
        self._pin_file.close()
        self.folder.close()
