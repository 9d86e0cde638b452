"""Reads a log of prompts from a file as people save it."""

import gzip
import io
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import chain, islice
from typing import Any, TextIO

from tierkv.errors import InputError
from tierkv.lint.prompt import Prompt, is_message, parse_prompt
from tierkv.sizes import GIB, MIB, format_size

MAX_LOG_BYTES = GIB
MAX_VALUE_CHARS = 128 * MIB
MAX_PROMPTS = 1_000_000
MAX_NESTING = 200

_SPACE = re.compile(r"\s*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_OPENS_DOCUMENT = re.compile(r"[\[{\s]+|\[.*,")
_DECODER = json.JSONDecoder()
_ARCHIVES = {b"PK\3\4": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zX": "xz", b"BZh9": "bzip2", b"PAR1": "Parquet"}
_SHORTEN = "Lint a part of it, such as its first lines."


def read_log(path: str) -> list[Prompt]:
    """Every prompt of the file, in order. The path `-` is standard input."""
    name = "standard input" if path == "-" else repr(path)
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            if path != "-":
                _check_size(os.fstat(file.fileno()).st_size)
            prompts = list(_prompts(_values(_lines(_decode(file)))))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{name} is a damaged gzip file: {error}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if not prompts:
        raise InputError(f"{name} holds no prompts. Give JSON Lines with one prompt a line.")
    return prompts


class _Rewound(io.RawIOBase):
    """A stream whose first bytes were read to learn its format. A pipe cannot seek back."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._head.readinto(buffer) or int(self._rest.readinto(buffer))


def _decode(file: Any) -> TextIO:
    head = file.read(4)
    if head.startswith(b"\x1f\x8b"):
        file = gzip.GzipFile(fileobj=io.BufferedReader(_Rewound(head, file)))
        head = file.read(4)
    if head in _ARCHIVES:
        raise InputError(f"this is a {_ARCHIVES[head]} file. Give JSON Lines, plain or with gzip.")
    encoding = json.detect_encoding(head)
    return io.TextIOWrapper(io.BufferedReader(_Rewound(head, file)), encoding, errors="surrogateescape")


def _check_size(size: int) -> None:
    if size > MAX_LOG_BYTES:
        raise InputError(f"the log is larger than {format_size(MAX_LOG_BYTES)}. {_SHORTEN}")


def _lines(text: TextIO) -> Iterator[tuple[int, str]]:
    number = size = 0
    try:
        while line := text.readline(MAX_VALUE_CHARS + 1):
            number += 1
            _check_size(size := size + len(line))
            if len(line) > MAX_VALUE_CHARS:
                raise InputError(f"line {number} is longer than {MAX_VALUE_CHARS:,} characters. Put one prompt a line.")
            if not line.isascii() and _UNDECODED.search(line):
                raise InputError(f"line {number} is not UTF-8 text. Save the log as UTF-8.")
            # Files that were joined keep a byte order mark each.
            yield number, line.lstrip("\ufeff")
    except UnicodeError:
        raise InputError(f"the {text.encoding} text is damaged after line {number}. Save the log as UTF-8.") from None


def _values(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, object]]:
    """Each top-level JSON value, with the line on which it starts."""
    first = True
    for number, line in lines:
        if not line.strip():
            continue
        if first and _OPENS_DOCUMENT.fullmatch(line.strip()):
            line = _join(line, lines)
        first = False
        yield from _parse(line.rstrip(), number)


def _join(first: str, lines: Iterator[tuple[int, str]]) -> str:
    document = io.StringIO()
    document.write(first)
    for _, line in lines:
        document.write(line)
        if document.tell() > MAX_VALUE_CHARS:
            raise InputError(f"JSON that spans lines may have {MAX_VALUE_CHARS:,} characters. Put one prompt a line.")
    return document.getvalue()


def _parse(text: str, first_line: int) -> Iterator[tuple[int, object]]:
    line, start, end = first_line, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
            _check_nesting(value)
        except json.JSONDecodeError as error:
            raise InputError(
                f"line {first_line + error.lineno - 1}, column {error.colno} is not JSON: {_cause(error)}. "
                "Give one JSON string, list or object a line."
            ) from None
        except RecursionError:
            raise InputError(f"line {line} nests more than {MAX_NESTING} levels deep.") from None
        except ValueError:
            raise InputError(f"line {line} has a number with too many digits.") from None
        yield line, value


def _cause(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    if not found or error.msg.startswith("Unterminated"):
        return "it ends in the middle of a value"
    if found.startswith(("#", "//", "/*")):
        return "JSON has no comments"
    if found.startswith("```"):
        return "it is a Markdown fence"
    if found == "," or (found[0] in "]}" and error.doc[: error.pos].rstrip().endswith(",")):
        return "it has a trailing comma"
    return f"{error.msg.removesuffix(' at').lower()} at {found!r}"


def _check_nesting(value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise RecursionError


def _prompts(values: Iterator[tuple[int, object]]) -> Iterator[Prompt]:
    head = list(islice(values, 2))
    records = ((f"line {line}", value) for line, value in chain(head, values))
    if len(head) == 1 and isinstance(array := head[0][1], list) and not any(map(is_message, array)):
        records = ((f"item {number}", value) for number, value in enumerate(array, 1))
    for count, (origin, record) in enumerate(records, 1):
        if count > MAX_PROMPTS:
            raise InputError(f"the log has more than {MAX_PROMPTS:,} prompts. {_SHORTEN}")
        try:
            yield parse_prompt(record, origin)
        except InputError as error:
            raise InputError(f"{origin}: {error}") from None
