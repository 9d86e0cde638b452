"""Plays a trace against a live store and through the planner, to compare them."""

import contextlib
import time
from array import array
from pathlib import Path

import numpy as np
import torch

from tierkv.errors import PinError
from tierkv.layout import Latent, Layout
from tierkv.planner.costs import Costs
from tierkv.planner.measuring import like_kv
from tierkv.planner.model import Model
from tierkv.planner.progress import shown
from tierkv.planner.replay import Setup, Sizes, TraceClock, disk_ratio, replay
from tierkv.planner.sheets import Sheet, load_sheet
from tierkv.planner.trace import LOADS, LOW, ONLY_IF_MISSED, STORES, UNKNOWN, Trace
from tierkv.results import TIER_NAMES, Priority
from tierkv.settings import Settings
from tierkv.sizes import MIB
from tierkv.store.kvstore import KVStore

_BLOCK_BYTES, _SEQUENCE_BYTES = MIB // 2, 256 * MIB


def compare(
    trace: Trace, hardware: Sheet, compression: float, folder: Path, sizes: Sizes, seconds: float
) -> dict[str, dict[str, float]]:
    """Both play as many rows as the store gets through in `seconds`. The KV is made small, so that many do."""
    size = trace.block_tokens
    trace.output_tokens = array("i", [UNKNOWN]) * len(trace.tips)  # `put` cannot be told them, so neither side is.
    longest = max(1, max(trace.tokens) // size)
    group = Latent(
        layers=1, width=max(1, min(_BLOCK_BYTES, _SEQUENCE_BYTES // longest) // 2 // size), block_tokens=size
    )
    kv = like_kv(*group.shape(size)).repeat(1, longest + 1, 1)
    clock = TraceClock()
    with KVStore(Layout("bench", groups=[group]), folder, _clock=clock, **sizes._asdict()) as store:
        rows, reload_seconds = _play(trace, store, clock, kv, seconds)
        store.flush()
        stats = store.stats()

    setup = Setup(Model("bench", group.block_bytes // size), Settings().eviction, disk_ratio(compression))
    outcome, disk = replay(trace, setup, sizes, rows), stats.tiers["disk"]
    return {
        "predicted": {
            "requests": len(outcome.hits),
            **{f"{name}_hit_tokens": int(outcome.hits[:, rank].sum()) for rank, name in enumerate(TIER_NAMES)},
            "written_bytes": round(outcome.written_bytes * setup.disk_ratio / compression),  # The records alone.
            "reload_seconds": float(Costs(trace, setup, hardware, load_sheet("prices")).reload(outcome.hits).sum()),
        },
        "measured": {
            "requests": sum(flags & LOADS for flags in trace.flags[:rows]),
            **{f"{name}_hit_tokens": stats.tiers[name].hit_tokens for name in TIER_NAMES},
            "written_bytes": (disk.blocks + disk.evicted_blocks) * disk.used_bytes // max(1, disk.blocks),
            "reload_seconds": reload_seconds,
        },
    }


def _play(trace: Trace, store: KVStore, clock: TraceClock, kv: torch.Tensor, seconds: float) -> tuple[int, float]:
    """Returns the rows played, and the seconds that their hits took."""
    out, reloading, pin_ids = torch.zeros_like(kv), 0.0, dict[str, str]()
    tiers = [name for name, tier in store.stats().tiers.items() if tier.capacity_bytes]
    deadline = time.monotonic() + seconds
    with shown(trace.flags, "Playing against a live store") as rows:
        for row, flags in enumerate(rows):
            clock.seconds = trace.times[row]
            tokens = np.repeat([*trace.chain(row), 0], trace.block_tokens)[: trace.tokens[row]]
            start = time.perf_counter()
            hit = store.load(tokens, out=[out]).tokens if flags & LOADS else 0
            reloading += time.perf_counter() - start if hit else 0
            if flags & STORES and not (flags & ONLY_IF_MISSED and len(tokens) - hit < trace.block_tokens):
                priority, prompt = Priority.LOW if flags & LOW else Priority.NORMAL, trace.prompt_tokens[row]
                store.put(
                    tokens,
                    [kv[:, : len(tokens)]],
                    priority=priority,
                    ending=str(trace.endings[row]) if trace.endings[row] else None,
                    prompt_tokens=None if prompt == UNKNOWN else prompt,
                )
            if call := trace.pins.get(row):
                pin_id = pin_ids.setdefault(call.id, str(row))
                with contextlib.suppress(PinError):
                    if call.op == "pin":
                        store.pin(
                            tokens, clock.expiry(call), tier=call.tier if call.tier in tiers else None, pin_id=pin_id
                        )
                    elif call.op == "extend_pin":
                        store.extend_pin(pin_id, clock.expiry(call))
                    else:
                        store.unpin(pin_id)
            if time.monotonic() > deadline:
                return row + 1, reloading
    return len(trace.flags), reloading
