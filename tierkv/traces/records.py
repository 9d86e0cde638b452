"""The records of a log or a trace, from JSON Lines, JSON or CSV."""

import csv
import json
import math
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice

from tierkv.errors import InputError
from tierkv.traces.files import MAX_VALUE_CHARS, Lines, json_values
from tierkv.traces.prompt import is_message

HASHES = ("hash_ids", "hashes")
TOKENS = ("tokens", "token_ids", "input_ids", "prompt_token_ids")
STARTS = ("starttime", "start_time")
TIMES = (*STARTS, "timestamp", "time", "t", "created", "created_at")
BLOCK_SIZES = ("block_tokens", "block_size")
TEXTS = ("messages", "prompt", "text", "input")
WRAPPERS = ("requests", "trace", "records", "data")
_TITLE_LINES = _SAMPLE_ROWS = 20
_SEPARATORS = ",;\t|"
_TABLE = re.compile(rf'(?:"(?:[^"\\]|\\.)*+"|[^"{_SEPARATORS}]*+)[{_SEPARATORS}]')
_LENGTH = re.compile(r"\d{1,3}[,.'\xa0\u202f]\d{3}|\d+")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,' \xa0\u202f]\d{3})+")
_NOT_LENGTHS = "Lengths alone do not show what is shared."

Records = Iterator[tuple[str, object]]
_Rows = Iterator[tuple[str, dict[str, object]]]


@lru_cache(maxsize=1024)
def field_name(key: str) -> str:
    return "_".join(key.lower().replace("-", " ").split())


def number_in(value: object) -> float | None:
    if isinstance(value, str):
        value = re.sub(r"\D", "", value) if _GROUPED.fullmatch(value.strip()) else value.replace(",", ".")
    elif type(value) not in (int, float):
        return None
    try:
        number = float(value)  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def is_length(value: object) -> bool:
    """Logs often give the number of a prompt's tokens under a name that others use for the prompt."""
    return type(value) is int or (isinstance(value, str) and bool(_LENGTH.fullmatch(value.strip())))


def records(lines: Lines, columns: Sequence[str]) -> Records:
    """Each with its place in the file. A CSV header is the first line that names one of `columns`."""
    csv.field_size_limit(MAX_VALUE_CHARS)
    head = []
    for number, line in islice(lines, _TITLE_LINES):
        head.append((number, line))
        if line.lstrip().startswith(("{", "[")):
            break
        for separator in () if '\\"' in line else _SEPARATORS:  # Only JSON escapes a quote so.
            names = [field_name(cell) for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            if {*columns} & {*names}:
                rows, named = _rows(lines, number, names, separator), {*columns} & {*names}
                return rows if named & {*HASHES} else _unless_lengths(rows, named)
    else:
        if table := next((number for number, line in head if _TABLE.match(line.strip())), None):
            raise InputError(
                f"line {table} is neither JSON nor a CSV header with one of the columns {', '.join(columns)}. "
                + _NOT_LENGTHS
            )
    return _json_records(chain(head, lines), columns)


def _json_records(lines: Lines, columns: Sequence[str]) -> Records:
    """A lone list holds the records, unless its items are the tokens or the messages of one."""
    values = json_values(lines)
    head = list(islice(values, 2))
    whole = head[0][1] if len(head) == 1 else None
    if isinstance(whole, dict) and not {*columns, *BLOCK_SIZES, "hash_id_scope"} & {*map(field_name, whole)}:
        whole = next((v for key, v in whole.items() if field_name(key) in WRAPPERS and isinstance(v, list)), None)
    if isinstance(whole, list) and not any(type(item) is int or is_message(item) for item in whole[:1]):
        return ((f"item {number}", value) for number, value in enumerate(whole, 1))
    return ((f"line {line}", value) for line, value in chain(head, values))


def _unless_lengths(rows: _Rows, columns: set[str]) -> Records:
    head = list(islice(rows, _SAMPLE_ROWS))
    lengths = sum(all(is_length(row[name]) for name in columns & row.keys()) for _, row in head if columns & row.keys())
    if lengths > 0.8 * len(head):  # A few may be "N/A".
        raise InputError(f'{head[0][0]}: the column "{min(columns)}" has numbers, not prompts. {_NOT_LENGTHS}')
    return chain(head, rows)


def _rows(lines: Lines, header_line: int, names: list[str], separator: str) -> _Rows:
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise InputError(f"line {header_line} has two columns {twice!r}.")
    reader = csv.reader((line for _, line in lines), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        origin = f"line {header_line + reader.line_num + 1}"
        try:
            if (cells := next(reader, None)) is None:
                return
        except csv.Error as error:
            raise InputError(f"{origin} is not CSV: {error}.") from None
        if not any(map(str.strip, cells)) or [field_name(cell[:99]) for cell in cells] == names:
            continue
        if any(cells[len(names) :]) or any(names[len(cells) :]):
            raise InputError(f"{origin} has {len(cells)} cells, and the header has {len(names)}. Put lists in quotes.")
        pairs = zip(names, cells, strict=False)
        yield (
            origin,
            {name: _cell(name, cell, separator, origin) for name, cell in pairs if cell.strip() or name in HASHES},
        )


def _cell(name: str, text: str, separator: str, origin: str) -> object:
    if name in TIMES and separator == ";":  # Spreadsheets use it where the comma is the decimal mark: 1,250 is 1.25.
        text = text.replace(",", ".")
    if name not in ("messages", "tools"):
        return text if name in TEXTS else text.strip()
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f'{origin}: "{name}" is not JSON: {error}.') from None
