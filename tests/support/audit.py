"""Recomputes the directory's accounts from first principles."""

from collections import Counter

from tierkv.clock import Deadline
from tierkv.directory.queues import FIRST_BLOCK, Queues


def audit(store):
    """What must hold whenever the lock is free."""
    with store._core.lock:
        audit_directory(store._core.directory)


def let_moves_end(store):
    core, directory = store._core, store._core.directory

    def quiet():
        waiting = directory.backlog.to_host.first() or (directory.tiers.disk_open and directory.backlog.to_disk.first())
        return not (directory.placement.leases or core.prefetches or waiting)

    assert core.wait_until(quiet, Deadline(60)), "moves are still in flight"


def audit_idle(store):
    """Lets all moves end. Then nothing may be left leased, held or half way."""
    directory = store._core.directory
    with store._core.lock:
        let_moves_end(store)
        assert not any(directory.index.holds)
        assert not directory.placement.lingering
        for tier in directory.tiers.all:
            assert (tier.filling, tier.leaving) == (set(), {})
        assert not directory.tiers.transit or directory.tiers.transit.used == 0
        audit_directory(directory)


def audit_directory(directory):
    index, tiers = directory.index, directory.tiers
    rows = [block for block in range(FIRST_BLOCK, len(index.key)) if index.in_use(block)]
    assert index.blocks == {index.key[block]: block for block in rows if index.key[block]}
    children = Counter(index.parent[block] for block in rows)
    for block in rows:
        listed = list(index.children(block))
        assert len(listed) == children[block]
        assert all(index.parent[child] == block for child in listed)
        assert not index.parent[block] or index.kind[index.parent[block]].chained
        assert block not in index.orphans or (index.key[block] and not index.parent[block])
        tied = listed or index.holds[block] or any(t.size[block] or t.pins[block] for t in tiers.all)
        assert tied, "a row leaked"
        assert index.key[block] or not index.where[block], "a deleted block can be found"
    for tier in tiers.all:
        _audit_tier(directory, tier, rows)
    assert directory.placement.leases == sum(sum(tier.leases) for tier in tiers.all)
    spans = [s for t in tiers.host_side for b in rows if t.size[b] for s in directory.placement.spans(t, b)]
    _assert_apart(spans)


def _audit_tier(directory, tier, rows):
    index, pins = directory.index, directory.pins
    here = [block for block in rows if tier.size[block]]
    assert tier.used == sum(tier.size) == sum(tier.size[block] for block in here) <= tier.capacity
    assert tier.blocks == len(here)
    assert tier.leaving_bytes == sum(tier.size[block] for block in tier.leaving)
    pinned = Counter(b for pin in pins.entries.values() if tier in pins.tiers(pin) for b in pins.blocks(pin))
    assert pinned == {block: tier.pins[block] for block in rows if tier.pins[block]}
    assert tier.pinned_bytes == sum(tier.cost(index.kind[block].nbytes) for block in pinned)
    queued = {*tier.order.queues.walk(Queues.EARLY), *tier.order.queues.walk(Queues.LATE)}
    assert queued <= set(here)
    assert not (queued | tier.leaving.keys()) & pinned.keys(), "a pinned block could leave"
    for block in rows:
        complete = index.where[block] & tier.bit
        assert tier.size[block] or not (complete or tier.leases[block])
        assert not (complete and block in tier.filling)
        if tier.size[block] and not (block in queued or block in tier.leaving or block in pinned):
            needed = tier is directory.tiers.last and directory.placement.needed_by_children(block)
            tie = index.holds[block] or tier.leases[block] or needed
            assert tie or block in directory.backlog.writing, "a block can never be evicted"
    if tier.pages:
        spans = [span for block in here for span in directory.placement.spans(tier, block)]
        _assert_apart(spans)
        free = sum(length * len(firsts) for length, firsts in tier.pages._free.items())
        assert tier.pages._top - free == tier.used // tier.pages.page_bytes
        assert tier.pages._top * tier.pages.page_bytes <= tier.capacity


def _assert_apart(spans):
    spans = sorted(spans)
    assert all(a.end <= b.offset for a, b in zip(spans, spans[1:], strict=False)), "two blocks share memory"  # noqa: RUF007
