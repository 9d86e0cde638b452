"""The accounts of one tier."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tierkv.directory.eviction import LeavingOrder
from tierkv.directory.pages import PagePool
from tierkv.directory.queues import widen
from tierkv.errors import InputError

GPU, HOST, TRANSIT, DISK = 1, 2, 4, 8


class Tier:
    """`pages` is None for the disk, where the driver says how large a record is and where it put it."""

    def __init__(self, name: str, bit: int, capacity: int, pages: PagePool | None = None) -> None:
        self.name = name
        self.bit = bit
        self.capacity = capacity
        self.pages = pages
        self.open = True  # False while the tier is failing: it takes no new blocks.
        self.order = LeavingOrder()
        self.size = array("I")  # Bytes charged. Zero if the block has no room here.
        self.place = array("I" if pages else "Q")  # The first page, or the record's address.
        self.leases = array("I")
        self.pins = array("I")
        self.filling: set[int] = set()
        self.leaving: dict[int, bool] = {}  # Evicted but not yet gone. True while a copy below is still hoped for.
        self.used = self.leaving_bytes = self.pinned_bytes = 0
        self.blocks = self.evicted = 0

    def has_any(self, blocks: Iterable[int]) -> bool:
        """Whether one of these is here to stay."""
        return any(self.size[block] and block not in self.leaving for block in blocks)

    def grow(self, size: int) -> None:
        widen(size, self.size, self.place, self.leases, self.pins)
        if self.bit != TRANSIT:  # Blocks only pass through there, and never queue.
            self.order.grow(size)

    def cost(self, nbytes: int) -> int:
        return self.pages.cost(nbytes) if self.pages else nbytes

    @property
    def free(self) -> int:
        return self.capacity - self.used

    def occupy(self, block: int, size: int) -> None:
        self.size[block] = size
        self.place[block] = self.pages.allocate(size) if self.pages else 0
        self.used += size
        self.blocks += 1

    def vacate(self, block: int) -> None:
        self.stay(block)
        if self.bit != TRANSIT:
            self.order.discard(block)
        if self.pages:
            self.pages.free(self.place[block], self.size[block])
        self.used -= self.size[block]
        self.blocks -= 1
        self.size[block] = 0

    def start_leaving(self, block: int) -> None:
        if block not in self.leaving:
            if self.bit != TRANSIT:
                self.order.discard(block)
            self.leaving[block] = True
            self.leaving_bytes += self.size[block]

    def stay(self, block: int) -> None:
        if self.leaving.pop(block, None) is not None:
            self.leaving_bytes -= self.size[block]


@dataclass(frozen=True)
class Capacities:
    """Bytes per tier. Transit is a few pages of host memory for blocks on their way to or from the disk."""

    page_bytes: int
    gpu: int = 0
    host: int = 0
    transit: int = 0
    disk: int = 0


class Tiers:
    """The tiers that are on, fastest first. Host and transit share an arena, with transit at its start."""

    def __init__(self, sizes: Capacities) -> None:
        def memory(name: str, bit: int, nbytes: int, offset: int = 0) -> Tier | None:
            nbytes -= nbytes % sizes.page_bytes
            return Tier(name, bit, nbytes, PagePool(offset, sizes.page_bytes, nbytes)) if nbytes else None

        self.page_bytes = sizes.page_bytes
        self.gpu = memory("gpu", GPU, sizes.gpu)
        self.host = memory("host", HOST, sizes.host, offset=sizes.transit)
        self.transit = memory("host" if self.host else "disk", TRANSIT, sizes.transit)
        self.disk = Tier("disk", DISK, sizes.disk) if sizes.disk else None
        self.host_side = tuple(tier for tier in (self.host, self.transit) if tier)
        self.memory = tuple(tier for tier in (self.gpu, self.host, self.transit) if tier)
        self.all = (*self.memory, self.disk) if self.disk else self.memory
        self.named = {tier.name: tier for tier in self.all if tier is not self.transit}
        # The fastest memory tier with a copy, for each value of a block's `where`.
        self.fastest = [next((tier for tier in self.memory if where & tier.bit), None) for where in range(2 * DISK)]
        self.top, self.last = next(iter(self.named.values())), self.all[-1]

    @property
    def disk_open(self) -> bool:
        return self.disk is not None and self.disk.open

    def choose(self, name: str | None) -> Tier | None:
        if name is not None and name not in tuple(self.named):
            raise InputError(f"This store has no {name!r} tier. It has: {', '.join(self.named)}.")
        return None if name is None else self.named[name]

    def taking(self, tiers: tuple[Tier, ...]) -> list[Tier]:
        """Those of `tiers` that a block may go to on its way down. Transit leads nowhere while the disk fails."""
        return [tier for tier in tiers if tier.open and (tier is not self.transit or self.disk_open)]


class Move(NamedTuple):
    """A copy to carry out. Both ends are leased until it ends. None stands for the caller's own tensor."""

    block: int
    source: Tier | None
    target: Tier | None
