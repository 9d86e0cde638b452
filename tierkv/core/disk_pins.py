"""Pins between the directory and their files. Each drive has every pin, in one of its folders."""

import logging
import math
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from xxhash import xxh3_64_hexdigest

from tierkv.core.disk_drives import Drive, Drives
from tierkv.core.pins import EVERY_LAYOUT
from tierkv.directory.pins import PinEntry
from tierkv.disk.pinfile import PinFile, PinRecord, pin_footprint
from tierkv.errors import PinError
from tierkv.expiry import Expiry, Sliding, Until

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
_Records = Mapping[str, PinRecord | None]


def _other_id(pin_id: str, record: PinRecord) -> str:
    """For the second of two pins that separate caches made under one id. It keeps a tenant's mark."""
    mark, tilde, name = pin_id.rpartition("~")
    return f"{mark}{tilde}{name[:55]}-{xxh3_64_hexdigest(''.join(record.tips).encode())[:8]}"


class SavedPins:
    def __init__(self, core: "Core", drives: Drives) -> None:
        self._core, self._directory, self._pins, self._drives = core, core.directory, core.directory.pins, drives

    def check_room(self, tips: int) -> None:
        needed = pin_footprint(len(self._pins.entries) + 1, self._pins.tip_count + tips)
        if needed > (room := min(sum(shelf.pins.room for shelf in drive.shelves) for drive in self._drives.all)):
            raise PinError(
                f"With this pin the list of {len(self._pins.entries):,} pins would take {needed:,} bytes on disk, "
                f"and it may take {room:,}, about 1% of the disk tier on a drive. Release pins, or raise disk."
            )

    def save(self, drive: Drive, check: bool) -> None:
        """Called from the drive's writer, without the lock. With `check` it looks at the files even with no change."""
        with self._core.lock:
            self._drives.hand_out()
            changed, drive.changed_pins = drive.changed_pins, set()
            records = {pin_id: self._record(pin_id) for pin_id in changed}
        files = [shelf.pins for shelf in drive.shelves]
        try:
            if (changed or check) and not self._save(files, records):
                with self._core.lock:
                    self._core.counters.damaged_files += 1
                    changed |= self._pins.entries.keys()
                    records = {pin_id: self._record(pin_id) for pin_id in changed}
                if not self._save(files, records):
                    raise OSError("the pins do not fit their file")
        except BaseException:
            with self._core.lock:
                drive.changed_pins |= changed
            raise

    def _save(self, files: list[PinFile], records: _Records) -> bool:
        shares: dict[PinFile, dict[str, PinRecord | None]] = {file: {} for file in files}
        left = {file: file.room - file.used for file in files}
        for pin_id, record in records.items():
            homes = [file for file in files if file.has(pin_id)]
            if record and not homes:
                home, size = max(files, key=left.__getitem__), pin_footprint(1, len(record.tips))
                # The pins of several caches together may be too many for one drive. Each then stays where it is.
                if left[home] >= size or not any(pin_id in shelf.pins.held for shelf in self._drives.shelves):
                    homes, left[home] = [home], left[home] - size
            for home in homes:
                shares[home][pin_id] = record
        return all([file.save(share) for file, share in shares.items()])  # noqa: C419

    def note_custom(self) -> None:
        """A user's strategy is code, so what is saved of it is its latest deadline. Marks those for saving."""
        for pin in self._pins.entries.values():
            if type(pin.expiry) not in (Sliding, Until, type(None)):
                self._pins.changed.add(pin.id)

    def _tips(self, pin: PinEntry) -> list[str]:
        return [self._directory.index.key[tip].hex() for tip in pin.tips]

    def _record(self, pin_id: str) -> PinRecord | None:
        if not (pin := self._pins.entries.get(pin_id)):
            return None
        sliding = pin.expiry.seconds if type(pin.expiry) is Sliding else None
        until = math.inf if sliding else self._pins.wall_deadline(pin)
        pinned_at = pin.pinned_at + self._directory.clock.skew()
        return PinRecord(
            pin.layout.hex(), self._tips(pin), pin.asked_tier, pinned_at, sliding, until if until < math.inf else None
        )

    def restore(self, found: list[dict[str, PinRecord]], layout: bytes) -> Iterator[PinEntry | None]:
        """Takes the pins of some folders one at a time, oldest first, and yields each that is new.

        The lock is held for each step. A pin that cannot have its tier now is kept on disk until it can.
        """
        latest: dict[tuple[str, tuple[str, ...]], PinRecord] = {}
        differing = set[str]()
        for pin_id, record in sorted((item for one in found for item in one.items()), key=lambda i: i[1].pinned_at):
            if latest.pop(same := (pin_id, tuple(record.tips)), record) != record:
                differing.add(pin_id)
            latest[same] = record
        for (pin_id, _), record in latest.items():
            name, standing = pin_id, self._pins.entries.get(pin_id)
            if standing and self._tips(standing) != record.tips:
                name = _other_id(pin_id, record)
                _log.warning("Two folders have a pin %s, on different prefixes. One is now %s.", pin_id, name)
            is_settled = name not in self._pins.changed and name == pin_id and pin_id not in differing
            pin = None if name in self._pins.entries else self._restore(name, record, layout)
            if pin and is_settled:
                self._pins.changed.discard(pin_id)
                for drive in self._drives.all:
                    if not any(shelf.pins.has(pin_id) for shelf in drive.shelves):
                        drive.changed_pins.add(pin_id)
            else:
                self._pins.changed |= {pin_id, name}
            yield pin

    def _restore(self, pin_id: str, record: PinRecord, layout: bytes) -> PinEntry | None:
        index, tiers, clock = self._directory.index, self._directory.tiers, self._directory.clock
        assert tiers.disk is not None
        tips = tuple(index.stored(bytes.fromhex(tip)) for tip in record.tips)
        expiry: Expiry | None = Sliding(record.sliding) if record.sliding else None
        if record.until is not None:
            expiry = Until(datetime.fromtimestamp(record.until, UTC))
        pinned_at = min(record.pinned_at, clock.steady())
        pin = PinEntry(pin_id, bytes.fromhex(record.layout), tips, record.tier, tiers.disk, expiry, pinned_at)
        if not all(tips) or (index.orphans and not index.orphans.keys().isdisjoint(self._pins.blocks(pin))):
            _log.warning("Pin %s is dropped: its blocks are no longer all on disk.", pin_id)
            return None
        if self._pins.wall_deadline(pin) <= clock.wall():
            return None
        if layout in (pin.layout, EVERY_LAYOUT):
            pin.tier = tiers.named.get(record.tier, tiers.top) if record.tier else tiers.top
        try:
            self._pins.add(pin, restoring=True)
        except PinError as error:
            _log.warning("Pin %s is kept on disk only. %s", pin_id, error)
            pin.tier = tiers.disk
            self._pins.add(pin, restoring=True)
        return pin
