"""The lines and the JSON values of a file, as people save it."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from typing import Any, TextIO, TypeAlias

import zstandard

from tierkv.errors import InputError
from tierkv.sizes import KIB, MIB, format_size

Lines: TypeAlias = Iterator[tuple[int, str]]

MAX_VALUE_CHARS = 128 * MIB
MAX_NESTING = 200

_SPACE = re.compile(r"\s*")
_UNDECODED = re.compile("[\udc80-\udcff]")
_OPENS_DOCUMENT = re.compile(r"[\[{\s]+|\[.*,")
_DECODER = json.JSONDecoder()
_ARCHIVES = {b"PK\3\4": "zip", b"PAR1": "Parquet"}
_PACKINGS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zX": "xz", b"BZh": "bzip2"}
_UNPACKERS: dict[str, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "zstd": lambda file: io.BufferedReader(_Chunks(_unzstd(file))),
    "xz": lzma.open,
    "bzip2": bz2.open,
}


def name_of(path: str) -> str:
    return "standard input" if path == "-" else repr(path)


@contextmanager
def open_lines(path: str, max_bytes: int) -> Iterator[Lines]:
    """Numbered lines of text. The path `-` is standard input. An `InputError` from within gains the file's name."""
    name, packing = name_of(path), None
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            if path != "-":
                _check_size(os.fstat(file.fileno()).st_size, max_bytes)
            head, stream = _peek(file)
            packing = next((kind for magic, kind in _PACKINGS.items() if head.startswith(magic)), None)
            if packing:
                head, stream = _peek(_UNPACKERS[packing](stream))
            if head in _ARCHIVES:
                raise InputError(
                    f"this is a {_ARCHIVES[head]} file. Give JSON Lines, plain or with gzip, zstd, xz or bzip2."
                )
            yield _lines(io.TextIOWrapper(stream, json.detect_encoding(head), errors="surrogateescape"), max_bytes)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"Cannot read {name}: {error.strerror}.") from None
        raise InputError(f"{name} is a damaged {packing} file: {error}.") from None
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk = filter(None, chunks), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._chunk.readinto(buffer):
            return count
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.readinto(buffer)


def _peek(file: Any) -> tuple[bytes, Any]:
    """The first bytes, which tell the format, and a stream that still has them. A pipe cannot seek back."""
    head = file.read(4)
    return head, io.BufferedReader(_Chunks(chain([head], iter(lambda: file.read(64 * KIB), b""))))


def _unzstd(file: Any) -> Iterator[bytes]:
    """The library's own reader takes a file that was cut short for a whole one."""
    decompressor = zstandard.ZstdDecompressor()
    frame, data = decompressor.decompressobj(), b""
    while data := data or file.read(KIB):
        if frame.eof:
            frame = decompressor.decompressobj()
        yield frame.decompress(data)
        data = frame.unused_data
    if not frame.eof:
        raise EOFError("it ends too soon")


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise InputError(f"the log is larger than {format_size(max_bytes)}. Give a part of it.")


def _lines(text: TextIO, max_bytes: int) -> Lines:
    number = size = 0
    try:
        while line := text.readline(MAX_VALUE_CHARS + 1):
            number += 1
            _check_size(size := size + len(line), max_bytes)
            if len(line) > MAX_VALUE_CHARS:
                raise InputError(f"line {number} is longer than {MAX_VALUE_CHARS:,} characters. Put one prompt a line.")
            if not line.isascii() and _UNDECODED.search(line):
                raise InputError(f"line {number} is not UTF-8 text. Save the log as UTF-8.")
            # Files that were joined keep a byte order mark each.
            yield number, line.lstrip("\ufeff")
    except UnicodeError:
        raise InputError(f"the {text.encoding} text is damaged after line {number}. Save the log as UTF-8.") from None


def json_values(lines: Lines) -> Iterator[tuple[int, object]]:
    """Each top-level JSON value, with the line on which it starts."""
    first = True
    for number, line in lines:
        if not line.strip():
            continue
        if first and _OPENS_DOCUMENT.fullmatch(line.strip()):
            line = _join(line, lines)
        first = False
        yield from _parse(line.rstrip(), number)


def _join(first: str, lines: Lines) -> str:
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
            if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING:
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
