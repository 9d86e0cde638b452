"""A whole put and a whole load of a prefix, whether this process makes the copies or another."""

import logging
import time
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from tierkv.clock import Deadline
from tierkv.core.copy import Relay
from tierkv.core.core import Core
from tierkv.core.load import Load
from tierkv.core.parts import Part
from tierkv.core.put import Put
from tierkv.directory.storing import Offer
from tierkv.errors import InputError
from tierkv.keys import Prefix
from tierkv.layout import Layout
from tierkv.results import Hit, Priority, parse_priority
from tierkv.store import tensors
from tierkv.store.arguments import check_start, seconds_of

_log = logging.getLogger("tierkv")
_TRIES = 3

Parts = Sequence[Part | None]


def put_hints(
    priority: Priority | str, prompt_tokens: int | None, ending: str | None, admission: str | None
) -> dict[str, Any]:
    """A put's options, checked, as the fields of an `Offer`."""
    if prompt_tokens is not None and (not isinstance(prompt_tokens, int) or prompt_tokens < 0):
        raise InputError(f"prompt_tokens must be a count of tokens, not {prompt_tokens!r}.")
    if admission not in (None, "all", "learned") or not isinstance(ending, str | None):
        raise InputError(f"admission must be 'all' or 'learned' and ending text, not {admission!r}, {ending!r}.")
    low = parse_priority(priority) is Priority.LOW
    return {"low": low, "prompt_tokens": prompt_tokens, "ending": ending, "admission": admission}


def offered(layout: Layout, prefix: Prefix, kv: Any, start: int) -> tuple[Parts, list[Container[int]]]:
    """Each chain's tensors, checked, and the blocks that they have."""
    check_start(start, prefix.tokens)
    sources = tensors.with_spine(tensors.source_parts(layout, kv, prefix.tokens, start), prefix)
    return sources, [part.numbers(prefix.tokens) if part else range(prefix.tokens) for part in sources]


def put_offer(core: Core, offer: Offer, sources: Parts | Relay, timeout: float | None) -> int:
    deadline = Deadline(seconds_of(timeout, core.timeout))
    if core.recorder:
        core.recorder.record_put(
            offer.prefix, offer.low, offer.prompt_tokens, None if offer.ending is None else str(offer.ending)
        )
    stored = Put(core, offer).run(sources, deadline)
    core.push(offer.prefix, 0, stored)
    return stored


def counted_lookup(core: Core, prefix: Prefix) -> Hit:
    """For a client of the service or of a daemon."""
    hit = core.lookup(prefix, core.find(prefix))
    core.activity.note_lookup(prefix.tokens, hit.tokens)
    core.note_miss(prefix, hit.tokens)
    return hit


def load_prefix(core: Core, prefix: Prefix, limit: int | None, targets: Callable[[int], Parts | Relay]) -> Hit:
    """Settles for a shorter hit when a block fails. `targets` is given the tokens of each try."""
    start = time.monotonic()
    pulled = core.pull(prefix, limit)
    for tries_left in range(_TRIES, -1, -1):
        try:
            with Load(core).claim(prefix, limit if tries_left else 0, pulled) as load:
                if tries_left == _TRIES:
                    core.note_miss(prefix, load.claimed, limit)
                limit = tokens = load.run(targets(load.claimed))
        except torch.OutOfMemoryError as error:
            _log.warning("The device has no room for %d tokens of KV, so they miss: %s", load.claimed, error)
            core.count(device_errors=1)
            limit = 0
            continue
        # What was delivered before a failure is a hit in itself, unless that needs a window or a state of its own.
        if tokens == load.claimed or all(chain.kind.chained for chain in prefix.chains):
            break
    core.count(requested_tokens=prefix.tokens)
    core.offer(prefix, tokens, pulled)
    if core.recorder:
        core.recorder.record("load", prefix, hit_tokens=tokens)
    core.activity.note_load(by_tier := load.count(tokens), start)
    return Hit(tokens, by_tier)
