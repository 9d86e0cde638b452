"""How layouts, blocks and results travel between the service and its clients. docs/service.md describes it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from datetime import datetime
from typing import Any, TypeVar

from tierkv.errors import InputError
from tierkv.expiry import Expiry, Sliding, Until
from tierkv.keys import Chain, Kind, Media, Slot, check_media
from tierkv.layout import Attention, Group, Latent, Layout, Recurrent
from tierkv.results import TIER_NAMES, DriveStats, Explanation, Hit, Pin, Reason, Stats, TierStats

ROOT = "/v1/cache"
BINARY = "application/octet-stream"
GROUP_KINDS = {"attention": Attention, "latent": Latent, "recurrent": Recurrent}
MAX_PAGE_BATCH = 1024

_Result = TypeVar("_Result", DriveStats, Pin, Stats, TierStats)


def slots(groups: Sequence[Group], numbers: Iterable[Iterable[int]]) -> list[Slot]:
    return sorted(
        Slot((number + 1) * groups[group].block_tokens, group, number)
        for group, chosen in enumerate(numbers)
        for number in chosen
    )


def keyless_chains(groups: Sequence[Group]) -> list[Chain]:
    """They say which blocks a hit needs. The service alone works out keys, so no client can name another's."""
    return [Chain(group, Kind("", "", group.block_bytes, group.reach is None), []) for group in groups]


def hit_slots(groups: Sequence[Group], tokens: int, have: int = 0) -> list[Slot]:
    """The blocks of a hit of `tokens`, but for those that end by token `have`."""
    return [slot for slot in slots(groups, (c.needed(tokens) for c in keyless_chains(groups))) if slot.end > have]


def as_ranges(numbers: Iterable[int]) -> list[list[int]]:
    """Ascending numbers as runs of [first, stop]."""
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and ranges[-1][1] == number:
            ranges[-1][1] += 1
        else:
            ranges.append([number, number + 1])
    return ranges


def layout_to_json(layout: Layout) -> dict[str, Any]:
    groups = [
        {"kind": next(name for name, kind in GROUP_KINDS.items() if isinstance(group, kind))}
        | vars(group)
        | {"dtype": group.dtype_name}
        for group in layout.groups
    ]
    return {"model": layout.model, "groups": groups, "rank": layout.rank, "ranks": layout.ranks}


def layout_from_json(given: Mapping[str, Any]) -> Layout:
    groups = [GROUP_KINDS[g["kind"]](**{k: v for k, v in g.items() if k != "kind"}) for g in given["groups"]]
    return Layout(given["model"], groups=groups, rank=given.get("rank", 0), ranks=given.get("ranks", 1))


def expiry_to_json(expiry: Expiry | None) -> dict[str, Any] | None:
    if type(expiry) is Sliding:
        return {"sliding": expiry.seconds}
    if type(expiry) is Until:
        return {"until": (expiry.when if expiry.when.tzinfo else expiry.when.astimezone()).isoformat()}
    if expiry is not None:
        raise InputError(f"{expiry!r} cannot travel to the service. Use Sliding, Until, or no expiry.")
    return None


def pin_to_json(pin: Pin) -> dict[str, Any]:
    when = pin.expires_at and pin.expires_at.isoformat()
    return vars(pin) | {"expiry": expiry_to_json(pin.expiry), "expires_at": when}


def expiry_from_json(given: Mapping[str, Any] | None) -> Expiry | None:
    if not given:
        return None
    return Sliding(given["sliding"]) if "sliding" in given else Until(datetime.fromisoformat(given["until"]))


def pin_from_json(pin: Mapping[str, Any]) -> Pin:
    return _build(Pin, pin, expiry=expiry_from_json(pin["expiry"]), expires_at=_time(pin["expires_at"]))


def media_to_json(media: Media | None) -> dict[int, str]:
    return {
        int(at): (value if isinstance(value, bytes) else value.encode(errors="surrogatepass")).hex()
        for at, value in check_media(media).items()
    }


def count_from_json(name: str, answer: Mapping[str, Any], most: int = 2**63) -> int:
    """An engine acts on these, so one that cannot be true is a ValueError."""
    if type(count := answer[name]) is not int or not 0 <= count <= most:
        raise ValueError(name)
    return count


def hit_from_json(answer: Mapping[str, Any], most: int) -> Hit:
    tiers = dict.fromkeys(TIER_NAMES, 0) | answer["by_tier"]
    return Hit(count_from_json("tokens", answer, most), {name: count_from_json(name, tiers, most) for name in tiers})


def explanation_to_json(why: Explanation) -> dict[str, Any]:
    return vars(why) | {"when": why.when and why.when.isoformat()}


def explanation_from_json(answer: Mapping[str, Any]) -> Explanation:
    return Explanation(Reason(answer["reason"]), answer["token"], _time(answer["when"]))


def stats_from_json(answer: Mapping[str, Any]) -> Stats:
    tiers = {name: _build(TierStats, tier) for name, tier in answer["tiers"].items()}
    drives = tuple(_build(DriveStats, drive) for drive in answer.get("drives", ()))
    return _build(Stats, answer, tiers=tiers, drives=drives)


def _time(text: str | None) -> datetime | None:
    return datetime.fromisoformat(text) if text else None


def _build(kind: type[_Result], given: Mapping[str, Any], **parsed: Any) -> _Result:
    """A newer service may say more."""
    return kind(**{field.name: given[field.name] for field in fields(kind) if field.name in given} | parsed)
