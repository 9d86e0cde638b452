"""A core's figures as Prometheus series. The service and the engines both show these, each under its own prefix."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

COUNTER, GAUGE, HISTOGRAM = "counter", "gauge", "histogram"
_HEALTHS = ("ok", "full", "failing", "stalled", "missing")


class Family(NamedTuple):
    kind: str
    labels: tuple[str, ...]
    text: str


_TIER, _PATH = ("tier",), ("path",)
FAMILIES = {
    "capacity_bytes": Family(GAUGE, _TIER, "The room of a tier."),
    "used_bytes": Family(GAUGE, _TIER, "Bytes in use in a tier."),
    "pinned_bytes": Family(GAUGE, _TIER, "Bytes that pins hold in a tier."),
    "blocks": Family(GAUGE, _TIER, "Blocks in a tier."),
    "hit_tokens": Family(COUNTER, _TIER, "Tokens loaded from a tier."),
    "evicted_blocks": Family(COUNTER, _TIER, "Blocks that a tier gave up to make room."),
    "requested_tokens": Family(COUNTER, (), "Tokens that loads, and the prompts of paged engines, asked for."),
    "lookup_tokens": Family(COUNTER, (), "Tokens that lookups asked for."),
    "lookup_hit_tokens": Family(COUNTER, (), "Tokens that lookups found."),
    "misses": Family(COUNTER, ("reason",), "Lookups and loads that fell short by a block or more."),
    "load_seconds": Family(HISTOGRAM, _TIER, "The time of a load, by the slowest tier that served it."),
    "store_seconds": Family(HISTOGRAM, _TIER, "The time of a write of some blocks to a tier."),
    "stored_blocks": Family(COUNTER, (), "Blocks copied into the cache."),
    "dropped_blocks": Family(COUNTER, (), "Blocks that found no room and were not stored."),
    "damaged_blocks": Family(COUNTER, (), "Blocks that were found damaged."),
    "damaged_files": Family(COUNTER, (), "Files that were found damaged."),
    "disk_errors": Family(COUNTER, (), "Rounds of writes that the disk refused."),
    "device_errors": Family(COUNTER, (), "Copies that failed on a device or a worker."),
    "timeouts": Family(COUNTER, (), "Waits that ran out."),
    "remote_errors": Family(COUNTER, (), "Calls to the shared tier or the service that failed."),
    "remote_dropped_blocks": Family(COUNTER, (), "Blocks that were not written to the shared tier or the service."),
    "pins": Family(GAUGE, (), "Pins in force."),
    "leases": Family(GAUGE, (), "Leases of copies in flight."),
    "file_bytes": Family(GAUGE, (), "The size of the disk tier's files."),
    "drive_cap_bytes": Family(GAUGE, _PATH, "The most that the files on a drive may take."),
    "drive_used_bytes": Family(GAUGE, _PATH, "Bytes of records on a drive."),
    "drive_written_bytes": Family(COUNTER, _PATH, "Bytes of records written to a drive."),
    "drive_errors": Family(COUNTER, _PATH, "Rounds of writes that a drive refused."),
    "drive_up": Family(GAUGE, _PATH, "1 while a drive is ok or full, else 0."),
    "drive_health": Family(GAUGE, (*_PATH, "health"), "1 for the state that a drive is in, and 0 for the others."),
}


def series(figures: Mapping[str, Any]) -> Iterator[tuple[str, tuple[str, ...], Any]]:
    """The family, the labels' values and the value of each. A histogram's value is as `Activity` keeps it."""
    tiers = figures["tiers"]
    drives = [row | {"path": row["path"].encode(errors="backslashreplace").decode()} for row in figures["drives"]]
    for name, (kind, labels, _) in FAMILIES.items():
        if kind == HISTOGRAM:
            yield from ((name, (tier,), figures[name][tier]) for tier in tiers)
        elif name == "misses":
            yield from ((name, (reason,), count) for reason, count in figures[name].items())
        elif name == "drive_up":
            yield from ((name, (row["path"],), int(row["health"] in ("ok", "full"))) for row in drives)
        elif name == "drive_health":
            yield from ((name, (row["path"], one), int(row["health"] == one)) for row in drives for one in _HEALTHS)
        elif labels == _PATH:
            yield from ((name, (row["path"],), row[name.removeprefix("drive_")]) for row in drives)
        elif labels == _TIER:
            yield from ((name, (tier,), row[name]) for tier, row in tiers.items())
        else:
            yield name, (), figures[name]
