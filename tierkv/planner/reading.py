"""Reads a trace: block hashes, a store's recording, token lists or logged chat requests."""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache
from itertools import pairwise
from pathlib import Path

from tierkv.errors import InputError
from tierkv.keys import MAX_TOKENS
from tierkv.planner.arrivals import Arrivals
from tierkv.planner.progress import shown
from tierkv.planner.trace import LOADS, LOW, ONLY_IF_MISSED, REQUEST, STORES, UNKNOWN, PinCall, Trace
from tierkv.results import TIER_NAMES
from tierkv.sizes import GIB
from tierkv.traces.blocks import to_blocks
from tierkv.traces.dialects import ANSWER, DOUBT, ENDING, OWN_IDS, SKIPPED, Fields, requests_of
from tierkv.traces.files import name_of, open_lines
from tierkv.traces.prompt import SCOPE, parse_prompt, show
from tierkv.traces.records import BLOCK_SIZES, HASHES, TEXTS, TOKENS, is_length, number_in, records
from tierkv.traces.tokens import Tokenize
from tierkv.traces.turns import Turns

MAX_TRACE_BYTES = 1024 * GIB
_HASHED_BLOCK_TOKENS, _BLOCK_TOKENS = 512, 64
_INPUTS = ("input_length", "input_tokens", "in")
_OUTPUTS = ("output_length", "output_tokens", "completion_tokens")
_COLUMNS = (*HASHES, *TOKENS, *TEXTS, "text_input", "proxy_server_request")
_OPS = {"request": REQUEST, "load": LOADS, "put": STORES, "pin": 0, "extend_pin": 0, "unpin": 0}
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_TRACE_FILE = re.compile(r"[^.].*\.(jsonl?|ndjson|csv|tsv)(\.(gz|zst|xz|bz2))?", re.IGNORECASE)
_CUT_SHORT = ("litellm_truncated", "redacted-by-litellm", "<truncated due to size exceeding limit>")
_TOLERANCE = 1.25


def read_trace(
    path: str,
    tokenizer: Callable[[], Tokenize],
    block_tokens: int | None = None,
    rate: float | None = None,
    time_unit: str | None = None,
) -> Trace:
    """`path` may be a folder. `tokenizer` is called if there is text. Lines with no times come at `rate` a second."""
    trace = Trace(name_of(path), block_tokens or 0)
    arrivals = Arrivals(trace, rate, time_unit)
    reader, files = _Reader(trace, cache(tokenizer), arrivals), _files(path, trace)
    for file in shown(files, "Reading", " files") if len(files) > 1 else files:
        with open_lines(file, MAX_TRACE_BYTES) as lines:
            for origin, record in shown(records(lines, _COLUMNS), "Reading"):
                for place, fields in _located(record, origin):
                    try:
                        reader.add(fields, place, file)
                    except InputError as error:
                        raise InputError(f"{place}: {str(error).removeprefix(place + ': ')}") from None
    if not any(flags & LOADS for flags in trace.flags) and any(trace.flags):
        trace.notes.append("The trace has no loads, so each put counts as a request.")
        for row, flags in enumerate(trace.flags):
            trace.flags[row] |= flags and LOADS
    if not trace.tips or not trace.of_requests(trace.tokens).any():
        advice = " ".join(reader.left_out()) or "Give JSON Lines or CSV, one request a line."
        raise InputError(f"{trace.name} holds no requests with tokens. {advice}")
    reader.close()
    arrivals.close()
    trace.close(sort=arrivals.interleaved or len(files) > 1)
    return trace


def _located(record: object, origin: str) -> Iterator[tuple[str, Fields]]:
    try:
        yield from requests_of(record, origin)
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _files(path: str, trace: Trace) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    found = sorted(file for file in Path(path).rglob("*") if file.is_file())
    found = [file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts)]
    if not (files := [str(file) for file in found if _TRACE_FILE.fullmatch(file.name)]):
        raise InputError(f"The folder {trace.name} has no file whose name ends in .json, .jsonl, .csv or .tsv.")
    if others := [file.name for file in found if not _TRACE_FILE.fullmatch(file.name)]:
        trace.warnings.append(
            f"Files not read, as they are not named as JSON or CSV: {len(others):,}, as {others[0]!r}."
        )
    return files


class _Reader:
    """The first line settles the size of a block."""

    def __init__(self, trace: Trace, tokenizer: Callable[[], Tokenize], arrivals: Arrivals) -> None:
        self.trace, self._tokenizer, self._arrivals = trace, tokenizer, arrivals
        self._before: dict[Hashable, Hashable] = {}  # The id that each stored id of a batch follows.
        self._is_sized = bool(trace.block_tokens)
        self._skipped, self._sessions = Counter[str](), set[object]()
        self._doubts, self._models = Counter[str](), set[str]()
        self._counted = self._logged = 0
        self._turns, self._numbering = Turns(), set[str]()  # The latter are the files whose ids count up from zero.

    def add(self, fields: Fields, origin: str, file: str) -> None:
        if SKIPPED in fields:
            self._skipped[fields[SKIPPED]] += 1
            return
        op, fields = _choice(fields, "op", tuple(_OPS)) or "request", self._turns.whole_text(fields)
        ids, tokens, scope = ((), 0, "") if op in ("extend_pin", "unpin") else self._blocks(fields, origin)
        if tokens > MAX_TOKENS:
            raise InputError(f"a request may have {MAX_TOKENS:,} tokens, and this one has {tokens:,}.")
        if ids and ids[0] in (0, 1) and OWN_IDS not in fields and "hash_id_scope" not in fields:
            self._numbering.add(file)
        flags = _OPS[op]
        if flags & STORES and _choice(fields, "priority", ("normal", "low")) == "low":
            flags |= LOW
        if op == "load" and 0 < len(ids) * self.trace.block_tokens <= _count(fields, "hit_tokens"):
            flags |= STORES | ONLY_IF_MISSED
        if ids and fields.get("batch") is True:
            ids = self._with_head(ids, is_stored=bool(flags & STORES))
            tokens = len(ids) * self.trace.block_tokens
        output = _count(fields, *_OUTPUTS, *["out"] * ("in" in fields))
        if isinstance(fields.get(ANSWER), str):
            output = len(self._tokenizer()(parse_prompt(fields[ANSWER], origin)))
        self.trace.add(
            self._arrivals.seconds(fields),
            ids,
            tokens,
            scope=scope,
            flags=flags,
            prompt_tokens=_count(fields, "prompt_tokens") if op == "put" else UNKNOWN,
            output_tokens=output,
            ending=fields.get(ENDING),
            pin=_pin(fields, op, scope, ids),
        )

    def left_out(self) -> list[str]:
        return [f"{count:,} records are left out, as they {why}." for why, count in self._skipped.items()]

    def close(self) -> None:
        """Says what was left out, and where the file is at odds with itself."""
        trace = self.trace
        trace.notes += self.left_out()
        trace.warnings += (f"{count:,} requests {why}." for why, count in self._doubts.items())
        trace.warnings += self._turns.warnings()
        if len(self._numbering) > 1:
            trace.warnings.append(
                f"{len(self._numbering):,} files number their blocks alike, and are read as parts of one trace. If "
                "they are different traces, they seem to share what they do not, so plan them one at a time."
            )
        if len(self._models) > 1:
            trace.notes.append(f"The trace names {len(self._models):,} models, and all count as the one planned.")
        if len(self._sessions) > 1:
            trace.notes.append("Block ids hold only within a session, so no two sessions share even a system prompt.")
        if not self._is_sized:
            trace.warnings.append(
                f"The trace gives neither the size of a block nor any prompt's length, so each id is taken for "
                f"{trace.block_tokens:,} tokens. All figures scale with that (--block-tokens)."
            )
        if self._logged and not 1 / _TOLERANCE < self._counted / self._logged < _TOLERANCE:
            trace.warnings.append(
                f"The log says that its prompts had {self._logged:,} tokens, but their text makes {self._counted:,}, "
                "which the plan uses. Give --tokenizer, and check that the log has whole prompts."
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
        given = _count(fields, *BLOCK_SIZES)
        size = self.trace.block_tokens = self.trace.block_tokens or (given if given > 0 else default)
        if given not in (UNKNOWN, size):
            raise InputError(f"its blocks have {given:,} tokens, not {size:,}. Plan one size of block at a time.")
        self._is_sized |= given > 0
        return size

    def _blocks(self, fields: Fields, origin: str) -> tuple[Sequence[Hashable], int, str]:
        scope = repr([fields.get(key, "") for key in SCOPE])
        if "model" in fields:
            self._models.add(str(fields["model"]))
        if OWN_IDS in fields:
            self._sessions.add(fields[OWN_IDS])
            scope += str(len(self._sessions))
        key = next((key for key in HASHES if key in fields), None)
        return *(self._hashed(fields, key) if key else self._tokenized(fields, origin)), scope

    def _hashed(self, fields: Fields, key: str) -> tuple[Sequence[Hashable], int]:
        size, ids = self._block_tokens(fields, _HASHED_BLOCK_TOKENS), _list(fields, key, {int, str})
        if (length := _count(fields, *_INPUTS)) == UNKNOWN:
            return ids[: MAX_TOKENS // size], min(len(ids) * size, MAX_TOKENS)
        if not 0 <= len(ids) - length // size <= 1:
            implied = f", which makes about {length / len(ids):,.0f} a block" if ids else ""
            raise InputError(
                f"it has {len(ids):,} {key} for {length:,} tokens{implied}, and needs one for each {size:,}. "
                "If the blocks have another size, give --block-tokens."
            )
        self._is_sized = True
        return self._turns.whole_blocks(fields, ids[: length // size], length, size)

    def _tokenized(self, fields: Fields, origin: str) -> tuple[Sequence[Hashable], int]:
        size, prompt, self._is_sized = self._block_tokens(fields, _BLOCK_TOKENS), fields.get("prompt"), True
        tokens: Sequence[Hashable]
        if key := next((key for key in TOKENS if key in fields and not is_length(fields[key])), None):
            tokens = _list(fields, key, {int})
        elif isinstance(prompt, list) and prompt and type(prompt[0]) is int:
            tokens = _list(fields, "prompt", {int})
        elif any(key in fields for key in TEXTS):
            tokens = self._tokenizer()(parsed := parse_prompt(fields, origin))
            if any(mark in part.text for part in parsed.parts for mark in _CUT_SHORT):
                self._doubts["were cut short or redacted by the logger, and so seem shorter than they were"] += 1
            elif DOUBT in fields:
                self._doubts[fields[DOUBT]] += 1
        else:
            raise InputError(f'there is no "hash_ids", "messages", "prompt" or list of "tokens" in {show(fields)}.')
        logged = next((number_in(fields[key]) for key in ("prompt_tokens", *_INPUTS) if key in fields), None)
        if logged and logged > 0 and "op" not in fields:
            self._counted, self._logged = self._counted + len(tokens), self._logged + int(logged)
        return memoryview(to_blocks(tokens, "", size).keys).cast("q"), len(tokens)


def _count(fields: Fields, *keys: str) -> int:
    for key in keys:
        if key in fields:
            number = value if type(value := fields[key]) is int else number_in(value)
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


def _pin(fields: Fields, op: str, scope: str, ids: Sequence[Hashable]) -> PinCall | None:
    """A request with `pin` or `ttl` pins its prompt. The same prompt renews one pin."""
    named, ttl = fields.get("pin", "ttl" in fields), number_in(fields.get("ttl"))
    named = _TRUTHS.get(named.strip().lower(), named) if isinstance(named, str) else named
    if _OPS[op] and named in (False, "0"):
        return None
    if "ttl" in fields and (ttl is None or abs(ttl) > 1e11):
        raise InputError(f'"ttl" must be a number of seconds, not {show(fields["ttl"])}.')
    pin_id = json.dumps([scope, hash(tuple(ids))]) if named in (True, False, "1") else str(named)
    sliding = _TRUTHS[_choice(fields, "sliding", tuple(_TRUTHS)) or "true"]
    return PinCall("pin" if _OPS[op] else op, pin_id, ttl, sliding, _choice(fields, "tier", TIER_NAMES))
