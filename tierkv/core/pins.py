"""Makes pins hold: brings their blocks to their tier, and saves them. `directory.pins` has their rules."""

import heapq
import logging
import math
import re
import secrets
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from tierkv.clock import Deadline
from tierkv.core.load import Load
from tierkv.directory.pins import PinEntry
from tierkv.disk.pinfile import PinFile, PinRecord, pin_footprint
from tierkv.errors import InputError, PinError
from tierkv.expiry import Expiry, Sliding, Until
from tierkv.keys import Prefix
from tierkv.results import Pin

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
EVERY_LAYOUT = b""
_ID = re.compile(r"([0-9a-f]{16}~)?[\w.:-]{1,64}", re.ASCII)  # The service keeps tenants' ids apart with the mark.


class Pinning:
    def __init__(self, core: "Core") -> None:
        self._core, self._directory, self._pins = core, core.directory, core.directory.pins

    def add(self, layout: bytes, prefix: Prefix, expiry: Expiry | None, tier: str | None, pin_id: str | None) -> Pin:
        core, pins, home = self._core, self._pins, self._directory.tiers.choose(tier)
        if pin_id is not None and not (isinstance(pin_id, str) and _ID.fullmatch(pin_id)):
            raise InputError(f"pin_id must be 1 to 64 letters, digits or any of '_.:-', not {pin_id!r}.")
        with core.lock:
            is_new = pin_id not in pins.entries
            pin = pins.grant(pin_id or secrets.token_hex(8), layout, prefix, expiry, home, self._admit)
            granted = pins.describe(pin)
        try:
            self._bring(pin)
            with core.lock:
                if core.disk:
                    core.disk.persist(pins.want_on_disk(pin), Deadline(core.timeout))
                pins.check_whole(pin)
        except BaseException:
            with core.lock:
                if is_new and pins.stands(pin):
                    pins.remove(pin, spill_first=False)
                core.pump()
            raise
        if core.recorder:
            core.recorder.record_pin("pin", pin.id, expiry, prefix, tier)
        return granted

    def _admit(self, pin: PinEntry) -> None:
        if self._core.disk:
            self._core.disk.pins.check_room(len(pin.tips))
        self._directory.charge_pin(pin)

    def load_restored(self) -> None:
        """A pin that cannot be made whole stays: the next `put` of its prefix mends it."""
        for pin in list(self._pins.entries.values()):
            self._directory.charge_pin(pin, restoring=True)
            self._bring(pin)

    def _bring(self, pin: PinEntry) -> None:
        """Tries until the timeout, since requests in progress may hold the room for a while."""
        core, deadline, left = self._core, Deadline(self._core.timeout), None
        while pin.tier is not self._directory.tiers.disk:
            with core.lock:
                absent = self._pins.absent(pin, pin.tier)
                if not absent or not pin.tier.open or not all(self._directory.index.where[b] for b in absent):
                    return
                if left is None or len(absent) < left:
                    deadline.renew()
                elif not core.wait(deadline):
                    return
                left = len(pieces := self._pins.begin_bringing(pin))
                load = Load(core, deliver=False).hold(pieces, pin.tier)
            with load:
                load.run()

    def of_tenant(self, tenant: str | None) -> list[Pin]:
        with self._core.lock:
            pins = map(self._pins.describe, self._pins.entries.values())
            return [pin for pin in pins if tenant in (None, pin.tenant)]

    def soonest(self, count: int) -> list[Pin]:
        """Those that will end first."""
        with self._core.lock:
            chosen = heapq.nsmallest(count, self._pins.entries.values(), key=lambda pin: pin.due)
            return [self._pins.describe(pin) for pin in sorted(chosen, key=self._pins.wall_deadline)]

    def get(self, pin_id: str) -> Pin:
        with self._core.lock:
            return self._pins.describe(self._pins[pin_id])

    def extend(self, pin_id: str, expiry: Expiry | None) -> Pin:
        with self._core.lock:
            self._pins.extend(self._pins[pin_id], expiry)
            pin = self.get(pin_id)
            if self._core.recorder:
                self._core.recorder.record_pin("extend_pin", pin_id, expiry)
            self._core.persist_changes()
            return pin

    def remove(self, pin_id: str) -> None:
        with self._core.lock:
            self._pins.remove(self._pins[pin_id])
            if self._core.recorder:
                self._core.recorder.record("unpin", pin=pin_id)
            self._core.persist_changes()


class SavedPins:
    """Pins between the directory and their file."""

    def __init__(self, core: "Core", file: PinFile) -> None:
        self._core, self._directory, self._pins = core, core.directory, core.directory.pins
        self.file = file

    def check_room(self, tips: int) -> None:
        needed = pin_footprint(len(self._pins.entries) + 1, self._pins.tip_count + tips)
        if needed > self.file.room:
            raise PinError(
                f"With this pin the list of {len(self._pins.entries):,} pins would take {needed:,} bytes on disk, "
                f"and it may take {self.file.room:,}, about 1% of the disk tier. Release pins, or raise disk."
            )

    def save(self) -> None:
        """Called from the writer's thread, without the lock."""
        with self._core.lock:
            changed, self._pins.changed = self._pins.changed, set()
            records = {pin_id: self._record(pin_id) for pin_id in changed}
        try:
            if not self.file.save(records):
                with self._core.lock:
                    self._core.counters.damaged_files += 1
                    changed |= self._pins.entries.keys()
                    records = {pin_id: self._record(pin_id) for pin_id in changed}
                if not self.file.save(records):
                    raise OSError("the pins do not fit their file")
        except BaseException:
            with self._core.lock:
                self._pins.changed |= changed
            raise

    def note_custom(self) -> None:
        """A user's strategy is code, so what is saved of it is its latest deadline. Marks those for saving."""
        for pin in self._pins.entries.values():
            if type(pin.expiry) not in (Sliding, Until, type(None)):
                self._pins.changed.add(pin.id)

    def _record(self, pin_id: str) -> PinRecord | None:
        if not (pin := self._pins.entries.get(pin_id)):
            return None
        sliding = pin.expiry.seconds if type(pin.expiry) is Sliding else None
        until = math.inf if sliding else self._pins.wall_deadline(pin)
        tips = [self._directory.index.key[tip].hex() for tip in pin.tips]
        pinned_at = pin.pinned_at + self._directory.clock.skew()
        return PinRecord(
            pin.layout.hex(), tips, pin.asked_tier, pinned_at, sliding, until if until < math.inf else None
        )

    def restore(self, layout: bytes) -> None:
        """Takes the saved pins, oldest first. One that cannot have its tier now is kept on disk until it can."""
        records = sorted(self.file.load().items(), key=lambda item: item[1].pinned_at)
        self._core.counters.damaged_files += self.file.losses
        restored = {pin_id for pin_id, record in records if self._restore(pin_id, record, layout)}
        self._pins.changed = {pin_id for pin_id, _ in records} - restored

    def _restore(self, pin_id: str, record: PinRecord, layout: bytes) -> bool:
        index, tiers, clock = self._directory.index, self._directory.tiers, self._directory.clock
        assert tiers.disk is not None
        tips = tuple(index.stored(bytes.fromhex(tip)) for tip in record.tips)
        expiry: Expiry | None = Sliding(record.sliding) if record.sliding else None
        if record.until is not None:
            expiry = Until(datetime.fromtimestamp(record.until, UTC))
        if not all(tips):
            _log.warning("Pin %s is dropped: its blocks are no longer all on disk.", pin_id)
            return False
        pinned_at = min(record.pinned_at, clock.steady())
        pin = PinEntry(pin_id, bytes.fromhex(record.layout), tips, record.tier, tiers.disk, expiry, pinned_at)
        if self._pins.wall_deadline(pin) <= clock.wall():
            return False
        if layout in (pin.layout, EVERY_LAYOUT):
            pin.tier = tiers.named.get(record.tier, tiers.top) if record.tier else tiers.top
        try:
            self._pins.add(pin, restoring=True)
        except PinError as error:
            _log.warning("Pin %s is kept on disk only. %s", pin_id, error)
            pin.tier = tiers.disk
            self._pins.add(pin, restoring=True)
        return True
