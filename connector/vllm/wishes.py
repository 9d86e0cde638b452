"""What a request asks of the cache, in `kv_transfer_params` and in vLLM's cache hints."""

import math
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tierkv.client.wire import explanation_to_json
from tierkv.errors import InputError
from tierkv.expiry import Sliding
from tierkv.keys import split_salt
from tierkv.results import Explanation, Priority, parse_priority

_DEFAULT_LEASE_SECONDS, _LONGEST_LEASE_SECONDS, _LONGEST_LEASE_ID = 300, 3600, 256
_MOST_PINS = 8

Making: TypeAlias = tuple[str, Future[object]]  # A pin's id, and the making of it.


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
    pins: tuple[PinWish, ...] = ()
    explain: bool = False
    delete: bool = False
    error: str | None = None


def read_wishes(params: Any, salt: str | None) -> Wishes:
    """A request whose wishes make no sense runs uncached, as it may have meant to opt out, and is told why."""
    if not isinstance(params, dict) or "tierkv" not in params:
        return Wishes()
    try:
        given = _object(params["tierkv"], "tierkv", ("skip", "priority", "pin", "explain", "delete"))
        priority, pins = parse_priority(given.get("priority", "normal")), _read_pins(given.get("pin", False))
        if (delete := _flag(given, "delete")) and not split_salt(salt or "")[1]:
            raise InputError("delete is for tierkv's gateway. Run `tierkv delete` on the cache.")
        return Wishes(True, _flag(given, "skip") or delete, priority, pins, _flag(given, "explain"), delete)
    except InputError as error:
        return Wishes(asked=True, skip=True, error=str(error)[:500])


def answer(wishes: Wishes, loaded_tokens: int, pins: Mapping[int, Making], why: Explanation | None) -> dict[str, Any]:
    """What the response says. `pins` has those that were begun, by their places among the wishes."""
    said: dict[str, Any] = {"loaded_tokens": loaded_tokens, "pin": None, "error": wishes.error}
    told = [_tell_of_pin(pins.get(number)) for number in range(len(wishes.pins))]
    if told:
        said |= {"pins": told} if told[1:] else told[0]
    if wishes.explain:
        said["explain"] = why and explanation_to_json(why) | {"reason": why.reason.value, "text": str(why)}
    return said


def _tell_of_pin(pin: Making | None) -> dict[str, Any]:
    """`pin` is only for one that stands, and a response may end before that is known."""
    if pin and not pin[1].done():
        return {"pending_pin": pin[0]}
    if pin and not (error := pin[1].exception()):
        return {"pin": pin[0]}
    return {"error": f"No pin was made. {error if pin else 'The prompt was not stored whole.'}"[:500]}


def _flag(given: dict[str, Any], name: str) -> bool:
    if not isinstance(value := given.get(name, False), bool):
        raise InputError(f"{name} must be true or false, not {value!r}.")
    return value


def _object(value: Any, name: str, known: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(value, dict) or value.keys() - known:
        raise InputError(f"{name} must be an object with any of {', '.join(known)}, not {value!r}.")
    return value


def _read_pins(value: Any) -> tuple[PinWish, ...]:
    if isinstance(value, bool):
        return (PinWish(),) if value else ()
    if isinstance(value, list) and len(value) > _MOST_PINS:
        raise InputError(f"A request may ask for {_MOST_PINS} pins, not {len(value)}.")
    return tuple(map(_read_pin, value if isinstance(value, list) else [value]))


def _read_pin(value: Any) -> PinWish:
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
