"""The work that is owed to the lower tiers."""

from tierkv.directory.index import Index
from tierkv.directory.queues import Queues, widen
from tierkv.directory.tier import DISK, GPU, HOST, TRANSIT, Tier, Tiers

_NOTHING, _ON_FLUSH, _SOON = 0, 1, 2


class Backlog:
    """Blocks wait here by number alone, with no lease and no buffer, so a slow disk ties up no memory.

    In both outboxes `EARLY` holds the blocks whose room someone is waiting for.
    """

    def __init__(self, index: Index, tiers: Tiers, write_through: bool) -> None:
        self._index = index
        self._tiers = tiers
        self._write_through = write_through
        self._owed = bytearray()
        self.to_host = Queues()
        self.to_disk = Queues()
        self.writing: set[int] = set()
        self.used: set[int] = set()  # On disk with an outdated time of use.
        self.trash: list[tuple[int, int]] = []  # The address and size of each record to remove.
        self.copies: dict[int, int] = {}  # The address of a pinned block's second record, which is on another drive.
        self.to_copy: dict[int, bool] = {}  # Pinned blocks that may lack one, and whether it is being made.
        self.copy_bytes = 0
        self.keeps_copies = self.has_new_copies = False
        index.on_grow(self._grow)

    def _grow(self, size: int) -> None:
        widen(size, self._owed)
        self.to_host.grow(size)
        self.to_disk.grow(size)

    def note_put(self, block: int) -> None:
        if self._write_through:
            self.want(block)
        elif self._tiers.disk and not self._index.where[block] & DISK and not self._owed[block]:
            self._owed[block] = _ON_FLUSH

    def note_use(self, block: int) -> None:
        """A block that the disk has let go of, or never had room for, is owed to it again."""
        if self._tiers.disk and self._tiers.disk.size[block]:
            self.used.add(block)
        elif self._tiers.disk and not self._owed[block]:
            self.note_put(block)

    def bound_for_disk(self, block: int) -> bool:
        """Whether the disk has a block or is owed it."""
        return bool(self._owed[block] or self._index.where[block] & DISK)

    def want(self, block: int, urgent: bool = False) -> None:
        if self._tiers.disk and self._index.key[block]:
            self._owed[block] = _SOON
            self.route(block)
            for outbox in (self.to_host, self.to_disk) if urgent else ():
                if block in outbox:
                    outbox.push(block, Queues.EARLY)

    def wants(self, block: int) -> bool:
        return self._owed[block] == _SOON

    def want_all(self) -> list[int]:
        """Queues every block that the disk lacks, oldest first, and returns them."""
        index = self._index
        blocks = sorted(self._find(_ON_FLUSH) + self._find(_SOON), key=lambda b: (index.used_at[b], index.end[b]))
        for block in blocks:
            self.want(block)
        return blocks

    def resume(self) -> None:
        for block in sorted(self._find(_SOON), key=self._index.end.__getitem__):
            self.route(block)

    def _find(self, state: int) -> list[int]:
        blocks, block = [], 0
        while (block := self._owed.find(state, block + 1)) > 0:
            blocks.append(block)
        return blocks

    def route(self, block: int) -> None:
        """Queues the next step to the disk of a block that is owed to it."""
        if not self._owed[block]:
            return
        where = self._index.where[block]
        if where & DISK or not (where or self._index.holds[block] or self._filling(block)):
            self._owed[block] = _NOTHING
        elif self.wants(block) and self._tiers.disk_open and block not in self.writing:
            outbox = self.to_disk if where & (HOST | TRANSIT) else self.to_host if where & GPU else None
            if outbox and block not in outbox:
                outbox.push(block, Queues.LATE)

    def _filling(self, block: int) -> bool:
        return any(block in tier.filling for tier in self._tiers.memory)

    def hurry(self, block: int, tier: Tier) -> None:
        """A block is leaving `tier`, and waits only for its copy below."""
        if tier is self._tiers.gpu:
            self.to_host.push(block, Queues.EARLY)
            return
        self._owed[block] = _SOON
        if block not in self.writing:
            self.to_disk.push(block, Queues.EARLY)
        # After a crash a record is of use only if its ancestors are on disk too.
        parent = self._index.parent[block]
        while parent and self._owed[parent] == _ON_FLUSH:
            self.want(parent)
            parent = self._index.parent[parent]

    def forget(self, block: int) -> None:
        self._owed[block] = _NOTHING
        self.to_host.discard(block)
        self.to_disk.discard(block)

    def discard_record(self, block: int) -> None:
        disk = self._tiers.disk
        assert disk is not None
        self.used.discard(block)
        self.drop_copy(block)
        if disk.place[block]:
            self.trash.append((disk.place[block], disk.size[block]))

    def want_copy(self, block: int) -> None:
        if self.keeps_copies and self._tiers.last.pins[block] and block not in self.copies:
            self.to_copy.setdefault(block, False)
            self.has_new_copies = True

    def keep_copy(self, block: int, address: int) -> None:
        """Takes a second record of the same size as a block's first. One that is not needed goes to the trash."""
        disk = self._tiers.disk
        assert disk is not None
        if disk.pins[block] and block not in self.copies:
            self.copies[block] = address
            self.copy_bytes += disk.size[block]
            self.to_copy.pop(block, None)
        else:
            self.trash.append((address, disk.size[block]))

    def drop_copy(self, block: int) -> None:
        assert self._tiers.disk is not None
        self.to_copy.pop(block, None)
        if address := self.copies.pop(block, 0):
            self.trash.append((address, self._tiers.disk.size[block]))
            self.copy_bytes -= self._tiers.disk.size[block]
            self.want_copy(block)

    def swap_copy(self, block: int) -> bool:
        """Makes a block's second record its first, if it has one."""
        assert self._tiers.disk is not None
        if block in self.copies:
            place = self._tiers.disk.place
            place[block], self.copies[block] = self.copies[block], place[block]
        return block in self.copies
