"""The store's counters and accounts."""

from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from tierkv.results import TIER_NAMES, Stats, TierStats

if TYPE_CHECKING:
    from tierkv.core.core import Core


@dataclass
class Counters:
    """`hit_tokens` has the tiers that results name, fastest first. A shared tier adds itself."""

    hit_tokens: dict[str, int] = field(default_factory=lambda: dict.fromkeys(TIER_NAMES, 0))
    requested_tokens: int = 0
    stored_blocks: int = 0
    dropped_blocks: int = 0
    damaged_blocks: int = 0
    damaged_files: int = 0
    disk_errors: int = 0
    device_errors: int = 0
    timeouts: int = 0
    remote_errors: int = 0
    remote_dropped_blocks: int = 0


def gather_stats(core: "Core", ends_pins: bool = True) -> Stats:
    """It does no I/O. `ends_pins` first ends every pin that is due, which may take longer than an engine's step."""
    if ends_pins:
        core.in_slices(core.directory.pins.expiring)
    with core.lock:
        file_bytes, drives = (core.disk.file_bytes(), core.disk.drive_stats()) if core.disk else (0, ())
        directory, counters = core.directory, asdict(core.counters)
        hits = counters.pop("hit_tokens")
        tiers = {name: TierStats(hit_tokens=tokens) for name, tokens in hits.items()} | {
            name: TierStats(tier.capacity, tier.used, tier.pinned_bytes, tier.blocks, hits[name], tier.evicted)
            for name, tier in directory.tiers.named.items()
        }
        leases, pins = directory.placement.leases, len(directory.pins.entries)
        counters |= {"file_bytes": file_bytes, "drives": drives}
        return Stats(tiers, hit_tokens=sum(hits.values()), leases=leases, pins=pins, **counters)


def figures(core: "Core", stats: Stats) -> dict[str, Any]:
    """The statistics and the activity, as plain values. `core.series` reads them."""
    return asdict(stats) | core.activity.figures()
