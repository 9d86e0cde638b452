"""Makes pins hold: brings their blocks to their tier, and has them saved. `directory.pins` has their rules."""

import contextlib
import heapq
import re
import secrets
from collections.abc import Iterator
from typing import TYPE_CHECKING

from tierkv.clock import Deadline
from tierkv.core.load import Load
from tierkv.directory.pins import PinEntry
from tierkv.errors import InputError, PinError
from tierkv.expiry import Expiry
from tierkv.keys import Prefix
from tierkv.results import Pin

if TYPE_CHECKING:
    from tierkv.core.core import Core

EVERY_LAYOUT = b""
_ID = re.compile(r"([0-9a-f]{16}~)?[\w.:-]{1,64}", re.ASCII)  # The service keeps tenants' ids apart with the mark.


class Pinning:
    def __init__(self, core: "Core") -> None:
        self._core, self._directory, self._pins = core, core.directory, core.directory.pins

    def add(self, layout: bytes, prefix: Prefix, expiry: Expiry | None, tier: str | None, pin_id: str | None) -> Pin:
        core, pins, home = self._core, self._pins, self._directory.tiers.choose(tier)
        if pin_id is not None and not (isinstance(pin_id, str) and _ID.fullmatch(pin_id)):
            raise InputError(f"pin_id must be 1 to 64 letters, digits or any of '_.:-', not {pin_id!r}.")
        core.in_slices(pins.expiring)
        with core.lock:
            is_new = pin_id not in pins.entries
            pin = pins.grant(pin_id or secrets.token_hex(8), layout, prefix, expiry, home, self._admit)
            granted = pins.describe(pin)
        try:
            self._bring(pin)
            with core.lock:
                if core.disk:
                    core.disk.promises.keep_pin(pin, Deadline(core.timeout))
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

    def load_restored(self, restored: list[PinEntry] | None = None) -> None:
        """A pin that cannot be made whole stays: the next `put` of its prefix mends it. None is for all of them."""
        for pin in list(self._pins.entries.values()) if restored is None else restored:
            with self._core.lock:
                if self._pins.stands(pin):
                    self._directory.charge_pin(pin, restoring=True)
            self._bring(pin)

    def adopt(self, layout: bytes) -> None:
        """Raises the saved pins of a layout that were left on disk, as far as there is room now."""
        tiers = self._directory.tiers
        for pin in list(self._pins.entries.values()):
            home = tiers.named.get(pin.asked_tier or "", tiers.top)
            if pin.layout == layout and pin.tier is not home:
                with contextlib.suppress(PinError):
                    with self._core.lock:
                        moved = self._pins.move(pin, home)
                    self._bring(moved)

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
        found = list[Pin]()

        def listing() -> Iterator[int]:
            yield from self._pins.expiring()
            for entry in list(self._pins.entries.values()):
                if self._pins.stands(entry) and tenant in (None, (pin := self._pins.describe(entry)).tenant):
                    found.append(pin)
                yield 0

        self._core.in_slices(listing)
        return found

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
            self._core.persist_changes(pins_only=True)
            return pin

    def remove(self, pin_id: str) -> None:
        with self._core.lock:
            self._pins.remove(self._pins[pin_id])
            if self._core.recorder:
                self._core.recorder.record("unpin", pin=pin_id)
            self._core.persist_changes(pins_only=True)
