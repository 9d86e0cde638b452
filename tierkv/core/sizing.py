"""How a store's memory is cut up, and the empty directory for it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from tierkv.clock import Clock
from tierkv.directory.directory import Policy
from tierkv.directory.pages import PagePool, page_size
from tierkv.directory.quotas import Quota, SharedDirectory
from tierkv.directory.storing import Retention
from tierkv.directory.tier import Capacities
from tierkv.errors import ConfigError
from tierkv.layout import Group, Layout
from tierkv.settings import Settings
from tierkv.sizes import MIB, format_size

_TRANSIT_BLOCKS, _TRANSIT_BYTES = 16, 64 * MIB


class Sizing(NamedTuple):
    """All that a core needs to know of its blocks. A memory tier must hold the `least_bytes` of a `unit`."""

    page_bytes: int
    largest_block: int
    least_bytes: int
    unit: str = "one page"

    @classmethod
    def of(cls, layout: Layout, keyed: Sequence[Group]) -> Self:
        """`keyed` has the layout's groups, and its spine if it needs one."""
        sizes = [group.block_bytes for group in layout.groups]
        pool = PagePool(0, page_size(sizes, has_spine=len(keyed) > len(sizes)))
        least = sum(layout.block_tokens // group.block_tokens * pool.cost(group.block_bytes) for group in keyed)
        return cls(pool.page_bytes, max(sizes), least, f"one block of {layout.block_tokens} tokens")

    def capacities(self, settings: Settings) -> Capacities:
        for name, nbytes in (("gpu", settings.gpu), ("host", settings.host)):
            if 0 < nbytes < self.least_bytes:
                raise ConfigError(
                    f"{name}={nbytes:,} bytes is smaller than {self.unit}, which takes {self.least_bytes:,} "
                    f"({format_size(self.least_bytes)}). Raise it, or give 0 to turn the tier off."
                )
        largest = PagePool(0, self.page_bytes).cost(self.largest_block)
        transit = largest * min(_TRANSIT_BLOCKS, max(2, _TRANSIT_BYTES // largest)) if settings.has_disk else 0
        return Capacities(self.page_bytes, settings.gpu, settings.host, transit)


def empty_directory(
    settings: Settings, memory: Capacities, disk_bytes: int, clock: Clock, quotas: Mapping[str, Quota]
) -> SharedDirectory:
    sizes, retention = replace(memory, disk=disk_bytes), Retention(settings.retention, settings.keep_unretained)
    policy = Policy(
        settings.write == "behind",
        settings.pin_fraction,
        retention,
        settings.max_idle,
        settings.eviction,
        settings.admission,
    )
    return SharedDirectory(sizes, policy, clock, quotas)
