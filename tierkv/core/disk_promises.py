"""The waits behind `flush`, `pin` and `delete`. A promise is kept without a drive that fails, if another works."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from tierkv.clock import Deadline
from tierkv.core.disk_copies import partners
from tierkv.core.disk_drives import Drive, Drives
from tierkv.directory.pins import PinEntry
from tierkv.disk.roster import Missed
from tierkv.errors import DiskError

if TYPE_CHECKING:
    from tierkv.core.core import Core

_log = logging.getLogger("tierkv")
_PIN_TRIES = 3


class Promises:
    """Its methods are called with the lock held."""

    def __init__(self, core: "Core", drives: Drives) -> None:
        self._core, self._directory, self._backlog, self._drives = core, core.directory, core.directory.backlog, drives
        self._reported = 0

    def flush(self, deadline: Deadline) -> None:
        for _ in self._while_files_are_lost():
            error = self._write([block for block in self._backlog.want_all() if block not in self._core.lent], deadline)
            if not error:
                self._copy(self._backlog.to_copy, deadline)
            self._settle(deadline, thorough=True, error=error)
        if left_out := sum(drive.writer.left_out for drive in self._drives.all):
            _log.warning("%d blocks were not written, since the disk tier has no room for their sequences.", left_out)
            for drive in self._drives.all:
                drive.writer.left_out = 0
        count = sum(drive.writer.unwritten for drive in self._drives.all) - self._reported
        if count:
            self._reported += count
            raise DiskError(
                f"{count:,} blocks could not be written, since the free pages under {self._paths(self._drives.all)} "
                "are too few or too scattered. The rest were. Release pins, or give the disk tier more room."
            )

    def keep_pin(self, pin: PinEntry, deadline: Deadline) -> None:
        for _ in self._while_files_are_lost():
            self._settle(deadline, error=self._write_twice(pin, deadline))

    def _while_files_are_lost(self) -> Iterator[None]:
        """The last round of a promise may find that a file has gone. What memory has of it must be written again."""
        losses = -1
        while losses < self._core.counters.damaged_files:
            losses = self._core.counters.damaged_files
            yield

    def _write_twice(self, pin: PinEntry, deadline: Deadline) -> BaseException | None:
        """A record that its drive does not give up for copying is written again, if the block is in memory."""
        pins, placement, disk = self._directory.pins, self._directory.placement, self._directory.tiers.last
        for tries_left in reversed(range(_PIN_TRIES)):
            error = self._write(pins.want_on_disk(pin), deadline)
            if error or not (self._backlog.keeps_copies and pins.stands(pin)):
                break
            for block in pins.blocks(pin):
                self._backlog.want_copy(block)
            self._copy(pins.blocks(pin), deadline)
            alone = [b for b in pins.blocks(pin) if self._lacks_copy(b)] if pins.stands(pin) else []
            if alone and not tries_left:
                raise DiskError("The pin's blocks could not be copied to a second drive. One has stalled or is full.")
            for block in alone:
                if placement.index.where[block] != disk.bit and not self._can_copy(block):
                    placement.lose(disk, block)
                    placement.settle(block)
            if not (alone or pins.absent(pin, disk)):
                break
        return error

    def keep_changes(self, deadline: Deadline, pins_only: bool) -> None:
        """A deleted block's record reaches the trash only when the read or write that leases it has ended."""
        lingering, disk, drives = self._directory.placement.lingering, self._directory.tiers.last, self._drives
        self._core.wait_until(lambda: not lingering, Deadline(deadline.left / min(2, len(drives.all))))
        self._wait(lambda: all(disk.place[block] for block in lingering), deadline, drives.all)
        behind = {drives.drive_of(disk.place[block]) for block in lingering}
        if len(behind) == len(drives.all):
            self._wait(lambda: not lingering, deadline, behind)
            behind.clear()
        self._settle(deadline, Missed.PINS if pins_only else Missed.DELETIONS, behind)

    def _paths(self, drives: Iterable[Drive]) -> str:
        return ", ".join(str(drive.path) for drive in drives)

    def _wait(self, done: Callable[[], object], deadline: Deadline, drives: Iterable[Drive]) -> None:
        if not self._core.wait_until(done, deadline):
            raise DiskError(f"The disk under {self._paths(drives)} did not finish its writes in time.")

    def _write(self, blocks: list[int], deadline: Deadline) -> BaseException | None:
        """Waits until the disk has had `blocks`, or returns why no drive takes them."""

        def written() -> bool:
            while blocks and not self._backlog.wants(blocks[-1]):
                blocks.pop()
            return not blocks

        def all_fail() -> bool:
            return all(drive.writer.served >= ticket and drive.error for drive, ticket in tickets.items())

        if not written():
            tickets = {drive: drive.writer.ticket() for drive in self._drives.all}
            self._wait(lambda: written() or all_fail(), deadline, tickets)
        return None if written() else self._drives.all[0].error

    def _lacks_copy(self, block: int) -> bool:
        """Whether it has one record, and there is a working drive for a second."""
        disk = self._directory.tiers.last
        if not self._directory.index.where[block] & disk.bit or block in self._backlog.copies:
            return False
        return bool(partners(self._drives, self._drives.drive_of(disk.place[block])))

    def _can_copy(self, block: int) -> bool:
        return self._lacks_copy(block) and self._drives.drive_of(self._directory.tiers.last.place[block]).can_be_read

    def _copy(self, blocks: Iterable[int], deadline: Deadline) -> None:
        """Waits for their second copies, as far as there are two drives that work."""
        left = list(blocks)

        def copied() -> bool:
            while left and not (left[-1] in self._backlog.to_copy and self._can_copy(left[-1])):
                left.pop()
            return not left

        self._wait(copied, deadline, self._drives.all)

    def _settle(
        self,
        deadline: Deadline,
        missed: Missed = Missed.NOTHING,
        behind: Iterable[Drive] = (),
        thorough: bool = False,
        error: BaseException | None = None,
    ) -> None:
        """Waits until each drive has every change so far, or until the others have noted what it `missed`.

        A promise of blocks also waits until all know that a drive has caught up, or an opening would empty that one.
        """
        drives, behind = self._drives, set(behind)

        def have_answered() -> bool:
            kept[:] = (d for d in tickets if d.writer.served >= tickets[d] and not d.writer.promise_error)
            return all(d.writer.served >= ticket or (kept and d.is_stalled) for d, ticket in tickets.items())

        while True:
            if missed:
                drives.roster.mark(missed, (shelf.folder for drive in behind for shelf in drive.shelves))
                for drive in behind:
                    drive.marks += 1
            tickets = {drive: drive.writer.ticket(thorough) for drive in drives.all if drive not in behind}
            kept = list[Drive]()
            self._wait(have_answered, deadline, tickets)
            if error := error or (None if kept else next(iter(tickets)).writer.promise_error):
                raise DiskError(f"The disk under {self._paths(tickets)} takes no writes: {error}")
            folders = (shelf.folder for drive in kept for shelf in drive.shelves)
            if missed and len(kept) < len(tickets):
                behind |= tickets.keys() - kept
            elif missed or all(drives.roster.entry(folder) == folder.roster for folder in folders):
                return
