"""What a request asks of the cache, in `kv_transfer_params` and in vLLM's cache hints."""

import math
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from tierkv.client.wire import explanation_to_json
from tierkv.errors import InputError
from tierkv.expiry import Sliding
from tierkv.results import Explanation, Priority, parse_priority

_DEFAULT_LEASE_SECONDS, _LONGEST_LEASE_SECONDS, _LONGEST_LEASE_ID = 300, 3600, 256


@dataclass(frozen=True)
class PinWish:
    expiry: Sliding | None = None
    tokens: int | None = None
    tier: str | None = None


@dataclass(frozen=True)
class Wishes:
    asked: bool = False  # The request has a `tierkv` entry, so the response gets one.
    skip: bool = False
    priority: Priority = Priority.NORMAL
    pin: PinWish | None = None
    explain: bool = False
    error: str | None = None


def read_wishes(params: Any) -> Wishes:
    """A request whose wishes make no sense runs uncached, as it may have meant to opt out, and is told why."""
    if not isinstance(params, dict) or "tierkv" not in params:
        return Wishes()
    try:
        given = _object(params["tierkv"], "tierkv", ("skip", "priority", "pin", "explain"))
        priority, pin = parse_priority(given.get("priority", "normal")), _read_pin(given.get("pin", False))
        return Wishes(True, _flag(given, "skip"), priority, pin, _flag(given, "explain"))
    except InputError as error:
        return Wishes(asked=True, skip=True, error=str(error)[:500])


def answer(
    wishes: Wishes, loaded_tokens: int, pin: tuple[str, Future[object]] | None, why: Explanation | None
) -> dict[str, Any]:
    """What the response says. `pin` is only for one that stands, and a response may end before that is known."""
    said: dict[str, Any] = {"loaded_tokens": loaded_tokens, "pin": None, "error": wishes.error}
    if pin and not pin[1].done():
        said["pending_pin"] = pin[0]
    elif pin and not (error := pin[1].exception()):
        said["pin"] = pin[0]
    elif wishes.pin:
        said["error"] = f"No pin was made. {error if pin else 'The prompt was not stored whole.'}"[:500]
    if wishes.explain:
        said["explain"] = why and explanation_to_json(why) | {"reason": why.reason.value, "text": str(why)}
    return said


def _flag(given: dict[str, Any], name: str) -> bool:
    if not isinstance(value := given.get(name, False), bool):
        raise InputError(f"{name} must be true or false, not {value!r}.")
    return value


def _object(value: Any, name: str, known: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(value, dict) or value.keys() - known:
        raise InputError(f"{name} must be an object with any of {', '.join(known)}, not {value!r}.")
    return value


def _read_pin(value: Any) -> PinWish | None:
    if isinstance(value, bool):
        return PinWish() if value else None
    given = _object(value, "pin", ("ttl", "tokens", "tier"))
    ttl, tokens, tier = given.get("ttl"), given.get("tokens"), given.get("tier")
    if tokens is not None and (type(tokens) is not int or tokens < 1):
        raise InputError(f"A pin's tokens must be a positive whole number, not {tokens!r}.")
    if tier not in (None, "host", "disk"):
        raise InputError(f"A pin's tier must be 'host' or 'disk', not {tier!r}.")
    return PinWish(None if ttl is None else Sliding(ttl), tokens, tier)


@dataclass(frozen=True)
class Leases:
    """The `cpu.release` and `cpu.retain` hints of a request: lease ids, and for the second the seconds to hold."""

    release: list[str] = field(default_factory=list)
    retain: dict[str, float] = field(default_factory=dict)


def read_hints(envelope: Any) -> Leases:
    """Hints are advice, so one that is malformed or of another version is passed over."""
    leases = Leases()
    for action in envelope.actions if envelope and envelope.protocol_version == "0.1" else ():
        lease, seconds = action.payload.get("lease_id"), action.payload.get("ttl_s")
        seconds = _DEFAULT_LEASE_SECONDS if seconds is None else seconds
        if action.action_version.partition(".")[0] != "1" or not isinstance(lease, str):
            continue
        if not 0 < len(lease) <= _LONGEST_LEASE_ID:
            continue
        if action.action_type == "cpu.release":
            leases.release.append(lease)
            leases.retain.pop(lease, None)
        elif action.action_type == "cpu.retain" and type(seconds) in (int, float) and 0 < seconds < math.inf:
            leases.retain[lease] = max(min(seconds, _LONGEST_LEASE_SECONDS), leases.retain.get(lease, 0))
    return leases
