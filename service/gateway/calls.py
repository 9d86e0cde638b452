"""How a model writes a tool call. It is learned from its chat template, which writes past calls the same way."""

import ast
import contextlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from tierkv.service.gateway.chat import Call, ToolUse
from tierkv.traces.prompt import common_length

_OBJECT = re.compile(r'\{\s*"name":\s*"$')
_NAME, _KEYS, _VALUES = "zqname", ("zqfirst", "zqsecond"), ("zqone", "zqtwo")
_TRIAL = Call(_NAME, {"text": "a b\nc", "count": 3, "flag": False, "nested": {"on": [True]}})
_TRIAL_USE = ToolUse(frozenset({_NAME}), texts=frozenset({(_NAME, "text")}))


@dataclass(frozen=True)
class CallForm:
    """Calls are `open`, a call, any more calls with `joint` before each, and `close`.

    A call is its name, `middle` and its arguments. Those are a JSON object or, if there is an `equals`, each is a key,
    `equals`, a value and `value_end`, with `next_key` between them. If `open` starts an object that has the
    name in it, the call is all of that object.
    """

    open: str
    middle: str
    close: str
    joint: str = ""
    equals: str = ""
    value_end: str = ""
    next_key: str = ""

    @property
    def marker(self) -> str:
        """What a call is noticed by."""
        return self.open.split()[0].partition('{"name')[0] or '{"name"'

    def opening(self, use: ToolUse) -> str:
        """The start of an answer that must be a call."""
        if not use.required:
            return ""
        name = use.name or (next(iter(use.names)) if len(use.names) == 1 else None)
        return self.open + (name + ("" if self.equals else self.middle + "{") if name else "")

    def read(self, text: str, use: ToolUse) -> tuple[Call, str] | None:
        """The call that `text` starts with, and the rest. None if it is not whole yet, or is no call of these tools."""
        if brace := _OBJECT.search(self.open):  # The name is in the object too, and its keys may come in any order.
            start = re.match(_loosely(self.open[: brace.start()]), text)
            match start and _read_json(text[start.end() :]):
                case {"name": str(name)} as whole, str(rest) if name in use.names:
                    arguments = whole.get("arguments", whole.get("parameters", {}))
                    return (Call(name, arguments), rest) if isinstance(arguments, dict) else None
            return None
        names = "|".join(map(re.escape, sorted(use.names, key=len, reverse=True)))
        if not (start := re.match(f"{_loosely(self.open)}({names})", text)):
            return None
        name, rest = start[1], text[start.end() :]
        if self.equals:
            return self._read_pairs(name, rest, use)
        middle = re.match(_loosely(self.middle), rest)
        match middle and _read_json(rest[middle.end() :]):
            case dict(arguments), str(rest):
                return Call(name, arguments), rest
        return None

    def _read_pairs(self, name: str, text: str, use: ToolUse) -> tuple[Call, str] | None:
        ends = "|".join(_loosely(end) for end in (self.close, self.joint) if end)
        arguments, before = dict[str, Any](), self.middle
        while not re.match(ends, text):
            pair = f"{_loosely(before)}(?>(.+?){re.escape(self.equals)})(.*?){re.escape(self.value_end)}"
            if not (found := re.match(f"{pair}(?={_loosely(self.next_key)}|{ends})", text, re.DOTALL)):
                return None
            key, value = found.groups()
            arguments[key] = value if (name, key) in use.texts else _read_value(value)
            text, before = text[found.end() :], self.next_key
        return Call(name, arguments), text


# For a template that knows no tools. Hermes and Qwen are trained on it, and any template can carry it as text.
HERMES = CallForm('<tool_call>\n{"name": "', '", "arguments": ', "\n</tool_call>")


def learn(write: Callable[[list[Call]], str | None]) -> CallForm | None:
    """`write` gives an answer with these calls as the template has it, or None if the template refuses."""
    one = Call(_NAME, dict(zip(_KEYS, _VALUES, strict=True)))
    pieces = re.split("|".join([_NAME, *_KEYS, *_VALUES]), write([one]) or "")
    if len(pieces) != 6 or not pieces[0].strip():
        return None
    start, middle, equals, between, _, end = pieces
    joint = (write([one, one]) or "").partition(_VALUES[1])[2].partition(_NAME)[0]
    if as_json := re.fullmatch(r'(.*)\{\s*"', middle, re.DOTALL):
        braces = 2 if _OBJECT.search(start) else 1
        form = CallForm(start.lstrip(), as_json[1], *(text.split("}", braces)[-1] for text in (end, joint)))
    else:
        bare = (write([Call(_NAME, {})]) or "").partition(_NAME)[2]
        at = len(end) - common_length(bare[::-1], end[::-1])
        value_end, close = end[:at], end[at:]
        after = (text.removeprefix(value_end) for text in (joint, between))
        form = CallForm(start.lstrip(), middle, close, next(after), equals, value_end, next(after))
    read = form.read((write([_TRIAL]) or "").lstrip(), _TRIAL_USE)
    return form if read and read[0] == _TRIAL and read[1].strip() == form.close.strip() else None


def _loosely(text: str) -> str:
    """A pattern for the text with any space where it has some, and after it."""
    return r"\s*" + "".join(rf"{re.escape(word)}\s*" for word in text.split())


def _read_value(text: str) -> Any:
    """Templates write some values as JSON and others as Python does."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return from_json(json.dumps(parse(text.strip())), allow_inf_nan=False)
    return text


def _read_json(text: str) -> tuple[Any, str] | None:
    """The value that the text starts with, and the rest."""
    try:
        end = json.JSONDecoder().raw_decode(text)[1]
        return from_json(text[:end], allow_inf_nan=False), text[end:]  # It refuses what could not be sent on as JSON.
    except (ValueError, RecursionError):
        return None
