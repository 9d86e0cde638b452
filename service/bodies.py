"""A request's body: JSON, or a line of JSON with bytes after it."""

import asyncio
import codecs
import re
from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, TypeAdapter, ValidationError

from tierkv.client.wire import BINARY
from tierkv.errors import InputError
from tierkv.native.jit import Bytes
from tierkv.service.callers import RefusalError
from tierkv.service.gateway.bodies import schema
from tierkv.service.questions import Question, Scoped, TokenIds
from tierkv.sizes import MIB

MAX_JSON_BYTES = 4 * MIB
# The parser holds the GIL, so a thread would not help. Token ids go in slices, and the rest must be little.
_MAX_FIELDS, _MAX_VALUES, _SLICE_BYTES = 2**14, 2**18, 2**16
_TOKENS = re.compile(rb'"tokens"\s{0,64}:\s{0,64}\[')
_IDS = TypeAdapter[list[int]](Annotated[TokenIds, Field(min_length=1)])
_FORM = f"A body with bytes needs the Content-Type {BINARY}, and with that its JSON must be on one line."
_EXPIRY = 'expiry must be {"sliding": SECONDS} with more than 0, {"until": "2099-01-01T00:00:00Z"}, or null.'

_Question = TypeVar("_Question", bound=Question)


def described(kind: type[Question], with_blocks: bool = False) -> dict[str, Any]:
    """For OpenAPI."""
    extra = schema(kind)
    text = "That JSON on one line, then any tokens" + (", then the blocks." if with_blocks else ".")
    extra["requestBody"]["content"][BINARY] = {"schema": {"type": "string", "format": "binary", "description": text}}
    return extra


def stated_length(headers: Mapping[str, str]) -> int | None:
    """The server has checked that it is a 64-bit number, but it may have more leading zeros than `int` takes."""
    return int(headers["content-length"].strip()[-20:]) if "content-length" in headers else None


class Body:
    """Reads no further than it is asked to."""

    def __init__(self, chunks: AsyncIterator[bytes], headers: Mapping[str, str]) -> None:
        self._chunks, self._rest = chunks, memoryview(b"")
        self._binary = headers.get("content-type", "").partition(";")[0].strip().lower() == BINARY
        self._left = stated_length(headers)
        self._ids: NDArray[np.uint32] | None = None
        if "upgrade" in headers:  # The server's parser drops the body of such a request.
            raise InputError("This service speaks HTTP/1.1 only. Send the request with no Upgrade header.")

    async def _more(self) -> bool:
        while not self._rest:
            if (chunk := await anext(self._chunks, None)) is None:
                return False
            self._rest = memoryview(chunk)
        return True

    def _take(self, most: int) -> memoryview:
        taken, self._rest = self._rest[:most], self._rest[most:]
        self._left = self._left and self._left - len(taken)
        return taken

    async def question(self, kind: type[_Question]) -> _Question:
        text = bytearray()
        while not (self._binary and text.endswith(b"\n")) and await self._more():
            window = bytes(self._rest[:4096])
            text += self._take(window.find(b"\n") + 1 or len(window))
            if len(text) > MAX_JSON_BYTES:
                message = f"The JSON of a request may take {MAX_JSON_BYTES // MIB} MiB. Send more tokens as bytes."
                raise RefusalError(413, "InputError", f"{message} {_FORM}")
        if text.count(b":") > _MAX_FIELDS:  # Each that is wrong takes long to describe.
            raise RefusalError(413, "InputError", f"The JSON of a request may have {_MAX_FIELDS:,} fields, or colons.")
        if len(text) > _SLICE_BYTES:
            await self._take_ids(text)
            if text.count(b",") + text.count(b"[") + text.count(b"{") > _MAX_VALUES:
                message = f"Besides its token ids, the JSON of a request may have {_MAX_VALUES:,} values."
                raise RefusalError(413, "InputError", message)
        try:
            return kind.model_validate_json(text.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            first = error.errors(include_url=False, include_context=False, include_input=False)[0]
            # A step such as "list[constrained-int]" names a member of a union, and not a field.
            place = ".".join(str(step)[:80] for step in first["loc"] if not set("[-") & set(str(step)))
            if place.startswith("expiry."):
                raise InputError(_EXPIRY) from None
            hint = f" {_FORM}" if first["type"] == "json_invalid" and (self._binary or b"}\n" in text) else ""
            raise InputError(f"{place or 'The body'}: {first['msg'][:300]}.{hint}") from None

    async def _take_ids(self, text: bytearray) -> None:
        """Parses a long list of tokens a slice at a time, and leaves their count in its place."""
        if not (found := _TOKENS.search(text)) or (end := text.find(b"]", found.end())) - found.end() < _SLICE_BYTES:
            return
        parts, start = [], found.end()
        while start <= end:
            stop = text.find(b",", start + _SLICE_BYTES, end) % (end + 1) if start + _SLICE_BYTES < end else end
            try:
                parts.append(np.array(_IDS.validate_json(b"[" + text[start:stop] + b"]", strict=True), "<u4"))
            except ValidationError as error:
                raise InputError(f"tokens: {error.errors(include_input=False)[0]['msg'][:300]}.") from None
            start = stop + 1
            await asyncio.sleep(0)
        self._ids = np.concatenate(parts)
        text[found.end() - 1 : end + 1] = b"%d" % len(self._ids)

    async def tokens(self, question: Scoped) -> list[int] | NDArray[np.uint32]:
        if self._ids is not None:
            if question.tokens != len(self._ids):
                raise InputError("The body gives tokens twice.")
            return self._ids
        if isinstance(question.tokens, int):
            return (await self.read(4 * question.tokens, f"the {question.tokens:,} tokens")).view("<u4")
        return question.tokens or []

    def expect(self, nbytes: int) -> None:
        """Refuses at once a body whose length is known, and wrong."""
        if self._left not in (None, nbytes):
            raise InputError(f"The blocks take {nbytes:,} bytes, but the body has {self._left:,} after the tokens.")

    async def read(self, nbytes: int, what: str) -> Bytes:
        return await self.fill(np.empty(nbytes, np.uint8), what)

    async def fill(self, data: Bytes, what: str) -> Bytes:
        nbytes, filled = len(data), 0
        while filled < nbytes:
            if not await self._more():
                raise InputError(f"The body ends within {what}." + ("" if self._binary else f" {_FORM}"))
            taken = self._take(nbytes - filled)
            data.data[filled : filled + len(taken)] = taken
            filled += len(taken)
        return data

    async def end(self) -> None:
        if await self._more():
            raise InputError("The body goes on past all that its JSON announces.")
