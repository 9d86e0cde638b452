"""Reads a trace: block hashes, a store's recording, token lists or logged chat requests."""

import json
import math
import re
from collections.abc import Callable, Hashable, Sequence
from datetime import UTC, datetime
from functools import cache
from itertools import pairwise
from typing import Any

from tierkv.errors import InputError
from tierkv.keys import MAX_TOKENS
from tierkv.planner.progress import shown
from tierkv.planner.trace import LOADS, LOW, ONLY_IF_MISSED, REQUEST, STORES, UNKNOWN, PinCall, Trace
from tierkv.results import TIER_NAMES
from tierkv.sizes import GIB
from tierkv.traces.blocks import to_blocks
from tierkv.traces.files import name_of, open_lines
from tierkv.traces.prompt import ENVELOPES, is_message, parse_prompt, show
from tierkv.traces.records import HASHES, TEXTS, TIMES, TOKENS, field_name, is_length, records
from tierkv.traces.tokens import Tokenize

MAX_TRACE_BYTES = 1024 * GIB
_HASHED_BLOCK_TOKENS, _BLOCK_TOKENS = 512, 64
_OUTPUTS = ("output_length", "output_tokens", "completion_tokens")
_OPS = {"request": REQUEST, "load": LOADS, "put": STORES, "pin": 0, "extend_pin": 0, "unpin": 0}
_GROUPED = re.compile(r"[1-9]\d{0,2}([,' \xa0\u202f]\d{3})+")
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}

Fields = dict[str, Any]


def read_trace(
    path: str, tokenizer: Callable[[], Tokenize], block_tokens: int | None = None, rate: float = 1.0
) -> Trace:
    """`tokenizer` is called if there is text. Lines with no times come at `rate` a second."""
    reader = _Reader(name_of(path), cache(tokenizer), block_tokens, rate)
    with open_lines(path, MAX_TRACE_BYTES) as lines:
        for origin, record in shown(records(lines, (*HASHES, *TOKENS, *TEXTS)), "Reading"):
            try:
                reader.add(record, origin)
            except InputError as error:
                raise InputError(f"{origin}: {str(error).removeprefix(origin + ': ')}") from None
    trace = reader.trace
    if not any(flags & LOADS for flags in trace.flags) and any(trace.flags):
        trace.notes.append("The trace has no loads, so each put counts as a request.")
        for row, flags in enumerate(trace.flags):
            trace.flags[row] |= flags and LOADS
    if not trace.tips or not trace.of_requests(trace.tokens).any():
        raise InputError(f"{trace.name} holds no requests with tokens. Give JSON Lines or CSV, one request a line.")
    trace.close()
    return trace


class _Reader:
    """The first line settles the size of a block and the unit of time."""

    def __init__(self, name: str, tokenizer: Callable[[], Tokenize], block_tokens: int | None, rate: float) -> None:
        self.trace = Trace(name, block_tokens or 0)
        self._tokenizer, self._rate = tokenizer, rate
        self._is_timed: bool | None = None
        self._per_second = 0.0
        self._before: dict[Hashable, Hashable] = {}  # The id that each stored id of a batch follows.

    def add(self, record: object, origin: str) -> None:
        fields = _fields(record)
        op = _choice(fields, "op", tuple(_OPS)) or "request"
        ids, tokens, scope = ((), 0, "") if op in ("extend_pin", "unpin") else self._blocks(fields, origin)
        flags = _OPS[op]
        if flags & STORES and _choice(fields, "priority", ("normal", "low")) == "low":
            flags |= LOW
        if op == "load" and 0 < len(ids) * self.trace.block_tokens <= _count(fields, "hit_tokens"):
            flags |= STORES | ONLY_IF_MISSED
        if ids and fields.get("batch") is True:
            ids = self._with_head(ids, is_stored=bool(flags & STORES))
            tokens = len(ids) * self.trace.block_tokens
        self.trace.add(
            self._seconds(fields),
            ids,
            tokens,
            scope=scope,
            flags=flags,
            prompt_tokens=_count(fields, "prompt_tokens") if op == "put" else UNKNOWN,
            output_tokens=_count(fields, *_OUTPUTS),
            pin=_pin(fields, op, scope, ids),
        )

    def _with_head(self, ids: Sequence[Hashable], is_stored: bool) -> list[Hashable]:
        """A batch of pages starts anywhere in its sequence. What lies before it is known from earlier lines."""
        head = [ids[0]]
        while (earlier := self._before.get(head[-1])) is not None:
            head.append(earlier)
        whole = [*reversed(head), *ids[1:]]
        if len(whole) * self.trace.block_tokens > MAX_TOKENS:
            raise InputError(f"it ends a sequence of more than {MAX_TOKENS:,} tokens.")
        for earlier, block_id in pairwise([None, *whole]) if is_stored else ():
            self._before.setdefault(block_id, earlier)
        return whole

    def _block_tokens(self, fields: Fields, default: int) -> int:
        given = _count(fields, "block_tokens")
        size = self.trace.block_tokens = self.trace.block_tokens or (given if given > 0 else default)
        if given not in (UNKNOWN, size):
            raise InputError(f"its blocks have {given:,} tokens, not {size:,}. Plan one size of block at a time.")
        return size

    def _blocks(self, fields: Fields, origin: str) -> tuple[Sequence[Hashable], int, str]:
        scope = f"{fields.get('tenant', '')!r} {fields.get('model', '')!r}"
        if key := next((key for key in HASHES if key in fields), None):
            size, ids = self._block_tokens(fields, _HASHED_BLOCK_TOKENS), _list(fields, key, {int, str})
            if (length := _count(fields, "input_length", "input_tokens")) == UNKNOWN:
                length = min(len(ids) * size, MAX_TOKENS)
            if not 0 <= len(ids) - length // size <= 1:
                raise InputError(
                    f"it has {len(ids):,} {key} for {length:,} tokens, and needs one for each {size:,}. "
                    "If the blocks have another size, give --block-tokens."
                )
            return ids[: length // size], length, scope
        size, prompt = self._block_tokens(fields, _BLOCK_TOKENS), fields.get("prompt")
        tokens: Sequence[Hashable]
        if key := next((key for key in TOKENS if key in fields and not is_length(fields[key])), None):
            tokens = _list(fields, key, {int})
        elif isinstance(prompt, list) and prompt and type(prompt[0]) is int:
            tokens = _list(fields, "prompt", {int})
        elif any(key in fields for key in TEXTS):
            tokens = self._tokenizer()(parse_prompt(fields, origin))
        else:
            raise InputError(f'there is no "hash_ids", "messages", "prompt" or list of "tokens" in {show(fields)}.')
        if len(tokens) > MAX_TOKENS:
            raise InputError(f"a request may have {MAX_TOKENS:,} tokens, and this one has {len(tokens):,}.")
        return memoryview(to_blocks(tokens, "", size).keys).cast("q"), len(tokens), scope

    def _seconds(self, fields: Fields) -> float:
        key = next((key for key in TIMES if key in fields), None)
        if self._is_timed is None:
            self._is_timed = key is not None
            if key is None:
                self.trace.notes.append(f"The trace has no times, so {self._rate:g} requests come a second (--rate).")
        if self._is_timed != (key is not None):
            raise InputError("some lines have a timestamp and others have none. Give it on all, or on none.")
        if key is None:
            return len(self.trace.tips) / self._rate
        if (number := _number(value := fields[key])) is None:
            return _date(key, value)
        if not self._per_second:
            since_1970 = (unit for unit in (1e9, 1e6, 1e3, 1) if 1e9 <= number / unit < 1e10)
            self._per_second = next(since_1970, 0)
            if not self._per_second:
                self._per_second = 1e3 if key == "timestamp" else 1
                unit = 'milliseconds. For seconds, name the field "time"' if key == "timestamp" else "seconds"
                self.trace.notes.append(f'Each "{key}" is taken for {unit}.')
        if not 0 <= number / self._per_second < 1e10:
            raise InputError(f'"{key}" is {show(value)}, which is no time in the unit of the first line.')
        return number / self._per_second


def _fields(record: object) -> Fields:
    """One flat object, out of the envelopes that batch files and proxies put round a request."""
    if isinstance(record, list):
        return {"prompt" if any(map(is_message, record[:1])) else "tokens": record}
    if isinstance(record, str):
        return {"prompt": record}
    if not isinstance(record, dict):
        raise InputError(f"{show(record)} is not a request. Give an object or a list of tokens.")
    fields = {field_name(key): value for key, value in record.items() if value is not None}
    for envelope in ENVELOPES:
        if isinstance(fields.get(envelope), dict):
            fields |= _fields(fields.pop(envelope))
    for holder in (fields, fields.get("response")):
        if isinstance(holder, dict) and isinstance(usage := holder.get("usage"), dict):
            fields |= {key: usage[key] for key in _OUTPUTS if usage.get(key) is not None}
    return fields


def _number(value: object) -> float | None:
    if isinstance(value, str):
        value = re.sub(r"\D", "", value) if _GROUPED.fullmatch(value.strip()) else value.replace(",", ".")
    elif type(value) not in (int, float):
        return None
    try:
        number = float(value)  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _count(fields: Fields, *keys: str) -> int:
    for key in keys:
        if key in fields:
            number = value if type(value := fields[key]) is int else _number(value)
            if number is None or number % 1 or not 0 <= number <= MAX_TOKENS:
                raise InputError(f'"{key}" must be a whole number from 0 to {MAX_TOKENS:,}, not {show(value)}.')
            return int(number)
    return UNKNOWN


def _choice(fields: Fields, key: str, choices: Sequence[str]) -> str | None:
    if key not in fields:
        return None
    if (value := str(fields[key]).strip().lower()) not in choices:
        raise InputError(f'"{key}" must be one of {", ".join(choices)}, not {show(fields[key])}.')
    return value


def _list(fields: Fields, key: str, types: set[type]) -> list[Hashable]:
    value = fields[key]
    if isinstance(value, str) and (words := re.fullmatch(r"\s*(?:\[([^\[\]]*)\]|([^\[\]]*))\s*", value)):
        if re.search(r"[,;|]\s*+[,;|]", words[1] or words[2] or ""):
            raise InputError(f'"{key}" has an empty item: {show(value)}.')
        value = re.findall(r"[^\s,;|'\"]+", words[1] or words[2] or "")
        value = [int(word) if re.fullmatch(r"-?\d{1,40}", word) else word for word in value]
    if not isinstance(value, list) or not set(map(type, value)) <= types:
        raise InputError(f'"{key}" must be a list of whole numbers, not {show(fields[key])}.')
    return value


def _date(key: str, value: object) -> float:
    try:
        when = datetime.fromisoformat(str(value).strip().upper().removesuffix(" UTC"))
        return when.replace(tzinfo=when.tzinfo or UTC).timestamp()
    except ValueError:
        raise InputError(
            f'"{key}" must be a number or a time such as 2026-01-31T09:30:00Z, not {show(value)}.'
        ) from None


def _pin(fields: Fields, op: str, scope: str, ids: Sequence[Hashable]) -> PinCall | None:
    """A request with `pin` or `ttl` pins its prompt. The same prompt renews one pin."""
    named, ttl = fields.get("pin", "ttl" in fields), _number(fields.get("ttl"))
    named = _TRUTHS.get(named.strip().lower(), named) if isinstance(named, str) else named
    if _OPS[op] and named in (False, "0"):
        return None
    if "ttl" in fields and (ttl is None or abs(ttl) > 1e11):
        raise InputError(f'"ttl" must be a number of seconds, not {show(fields["ttl"])}.')
    pin_id = json.dumps([scope, hash(tuple(ids))]) if named in (True, False, "1") else str(named)
    sliding = _TRUTHS[_choice(fields, "sliding", tuple(_TRUTHS)) or "true"]
    return PinCall("pin" if _OPS[op] else op, pin_id, ttl, sliding, _choice(fields, "tier", TIER_NAMES))
