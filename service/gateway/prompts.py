"""Turns a chat into tokens, and finds its breakpoints among them."""

import contextlib
import dataclasses
import logging
import re
from bisect import bisect_right
from typing import Any

from pydantic_core import from_json

from tierkv.errors import ConfigError
from tierkv.service.gateway import tools
from tierkv.service.gateway.agents import Json
from tierkv.service.gateway.calls import HERMES, CallForm, learn
from tierkv.service.gateway.chat import Call, Chat, Keep, Part, RefusedError, Turn
from tierkv.traces.prompt import common_length

# Unicode sets these aside for a program's own use. The first parts the text, and the others stand for breakpoints.
_CUT, _FIRST_MARK = "\ufdd0", 0xFDD1
_RESERVED, _MARK = re.compile("[\ufdd0-\ufdef]"), re.compile("([\ufdd1-\ufdef])")
_CHARACTERS_PER_TOKEN = 32  # More than any text averages. Spares tokenizing what cannot fit.
_SPARE_TOOL = tools.tool("zqspare", "a", {"type": "object", "properties": {}}).fields

_log = logging.getLogger("tierkv")


class Prompts:
    def __init__(self, tokenizer: Any, context: int) -> None:
        if not (tokenizer.chat_template and tokenizer.is_fast):
            raise ConfigError(
                f"{tokenizer.name_or_path!r} has no chat template, or no fast tokenizer. Give a chat model."
            )
        self._tokenizer, self._encoder = tokenizer, tokenizer.backend_tokenizer
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self.vocabulary = len(tokenizer)
        self._max_characters = max(2**20, context * _CHARACTERS_PER_TOKEN)
        special = {number: token.content for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.one_system = self._try(_late_system("a")) == self._try(_late_system("b"))  # Refused, or left out.
        self._lists_tools, own = self._learn_tools()
        self._writes_calls, self.calls = own is not None, own or HERMES
        cut = set(special.values()) - (set() if own else {tools.OPEN, tools.CLOSE})
        self._special = re.compile("|".join(map(re.escape, cut)) or "(?!)")
        written = "".join(dataclasses.astuple(self.calls))
        self._unspoken = {number for number, text in special.items() if text not in written}

    def _try(self, messages: list[Json], listed: list[Json] | None = None) -> str | None:
        try:
            return self._apply(messages, listed, add_generation_prompt=False)
        except RefusedError:
            return None

    def _apply(self, messages: list[Json], listed: list[Json] | None, add_generation_prompt: bool = True) -> str:
        options = {"tools": listed or None, "add_generation_prompt": add_generation_prompt, "tokenize": False}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # A template is a program, and may raise anything.
            raise RefusedError(f"The model's chat template refuses them: {error!s:.200}", ("messages",)) from None

    def _learn_tools(self) -> tuple[bool, CallForm | None]:
        """Whether the template is to list the tools, and the form in which it writes calls."""
        question, listed = {"role": "user", "content": "a"}, [_SPARE_TOOL]
        plain = self._try([question, {"role": "assistant", "content": _CUT}], listed) or ""
        head, _, tail = plain.partition(_CUT)
        if _SPARE_TOOL["function"]["name"] not in head:
            return False, None

        def write(calls: list[Call]) -> str | None:
            made = [_call(number, call.name, call.arguments) for number, call in enumerate(calls)]
            text = self._try([question, {"role": "assistant", "content": "", "tool_calls": made}], listed) or ""
            return text[len(head.rstrip()) :].removesuffix(tail).strip() if text.startswith(head.rstrip()) else None

        called = {"role": "assistant", "content": "", "tool_calls": [made := _call(0, "a", {})]}
        chat: list[Json] = [{"role": "system", "content": _CUT}, question, called, _result(made, "a")]
        keeps_all = all(_CUT in (self._try(messages, listed) or "") for messages in (chat, [*chat, question]))
        if ((form := learn(write)) and keeps_all) or write([Call("a", {})]) == "":
            return True, form
        _log.warning("The gateway cannot use the chat template's tool calls, so the model is given tools as Hermes is.")
        return False, None

    def decode(self, tokens: list[int], special: bool = False) -> str:
        """Special tokens that are part of a call are always kept."""
        kept = tokens if special else [token for token in tokens if token not in self._unspoken]
        return str(self._encoder.decode(kept, skip_special_tokens=False))

    def encode(self, chat: Chat) -> tuple[list[int], list[tuple[int, Keep]]]:
        """The prompt, and for each breakpoint the number of tokens that lie wholly before it."""
        keeps: list[Keep] = []
        marks, text = [], ""
        for number, piece in enumerate(_MARK.split(self._render(chat, keeps))):
            if number % 2:
                marks.append((len(text), keeps[ord(piece) - _FIRST_MARK]))
            else:
                text += piece
        tokens, ends, start = list[int](), list[int](), 0
        pieces = text.split(_CUT)
        for piece, encoded in zip(pieces, self._encoder.encode_batch(pieces, add_special_tokens=False), strict=True):
            tokens += encoded.ids
            ends += [start + end for _, end in encoded.offsets] if marks else []
            start += len(piece) + 1
        return tokens, [(bisect_right(ends, at), keep) for at, keep in marks]

    def _render(self, chat: Chat, keeps: list[Keep]) -> str:
        parts = [*chat.tools, *(part for turn in chat.turns for part in turn.parts)]
        if (size := sum(len(part.text) + 1 for part in parts)) > self._max_characters:
            message = f"prompt is too long: {size} characters > {self._max_characters} maximum"
            raise RefusedError(message, ("messages",), code="context_length_exceeded")
        *turns, last = chat.turns if self._lists_tools else _with_tools(chat)
        *before, end = last.parts or [Part("")]
        turns.append(Turn(last.role, [*before, dataclasses.replace(end, keeps=end.keeps + chat.keep_all)]))
        begun = self._joined(turns.pop(), keeps) if chat.continues else ""
        if self._writes_calls:
            messages = self._messages(turns, keeps)
        else:
            messages = [{"role": turn.role, "content": self._joined(turn, keeps)} for turn in turns]
        text = self._with_own_tools(messages, chat.tools if self._lists_tools else [], keeps)
        return f"{text}{begun}{self.calls.opening(chat.tool_use)}"

    def _joined(self, turn: Turn, keeps: list[Keep]) -> str:
        return "\n".join(self._mark(part, keeps) for part in turn.parts)

    def _with_own_tools(self, messages: list[Json], given: list[Part], keeps: list[Keep]) -> str:
        """A breakpoint covers the tools, as at the providers, wherever the template puts those."""
        listed = [self._as_text(tool.fields) for tool in given]
        text = self._apply(messages, listed)
        of_tools = tuple(keep for tool in given for keep in tool.keeps)
        if not (given and (keeps or of_tools)):
            return text
        end = common_length(text, self._apply(messages, [*listed, _SPARE_TOOL]))
        marks = "".join(_MARK.findall(text[:end])) + self._mark(Part("", of_tools), keeps)
        return _MARK.sub("", text[:end]) + marks + text[end:]

    def _messages(self, turns: list[Turn], keeps: list[Keep]) -> list[Json]:
        """In the form of transformers. A call has no text to mark, so its breakpoint goes with the next text."""
        messages, made, carried = list[Json](), dict[str, Json](), tuple[Keep, ...]()
        for turn in turns:
            texts, calls, count = list[str](), list[Json](), len(messages)
            for part in turn.parts:
                fields, carried = part.fields, carried + part.keeps
                if "call" in fields:
                    made[fields["call"]] = _call(len(made), fields["name"], self._as_text(_parsed(fields["arguments"])))
                    calls.append(made[fields["call"]])
                    continue
                text, carried = self._mark(Part(fields.get("text", part.text), carried), keeps), ()
                if "result" in fields:
                    messages.append(_result(made[fields["result"]], text))
                else:
                    texts.append(text)
            if texts or calls or count == len(messages):
                called = {"tool_calls": calls} if calls else {}
                messages.append({"role": turn.role, "content": "\n".join(texts), **called})
        return messages if self.calls.joint else _one_call_at_a_time(messages)

    def _as_text(self, value: Any) -> Any:
        """JSON in which no string spells a control token."""
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self._as_text, value))
        return self._mark(Part(value), []) if isinstance(value, str) else value

    def _mark(self, part: Part, keeps: list[Keep]) -> str:
        """Text that spells a control token is cut in two, so that it stays text and cannot end a turn."""
        text = self._special.sub(lambda found: found[0][0] + _CUT + found[0][1:], _RESERVED.sub("\ufffd", part.text))
        marks = "".join(chr(_FIRST_MARK + len(keeps) + number) for number in range(len(part.keeps)))
        keeps += part.keeps
        end = len(text.rstrip())  # A template that trims must give the same prompt with marks as without.
        return text[:end] + marks + text[end:]


def _late_system(text: str) -> list[Json]:
    turns = ("system", "a"), ("user", "a"), ("assistant", "a"), ("system", text), ("user", "a")
    return [{"role": role, "content": content} for role, content in turns]


def _call(number: int, name: str, arguments: Any) -> Json:
    """Its id is made anew, since some templates print ids and insist on nine characters."""
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def _result(call: Json, text: str) -> Json:
    return {"role": "tool", "content": text, "tool_call_id": call["id"], "name": call["function"]["name"]}


def _parsed(arguments: str) -> Any:
    """A call that was cut off stays in the chat, with no arguments."""
    with contextlib.suppress(ValueError):
        if isinstance(parsed := from_json(arguments), dict):
            return parsed
    return {}


def _one_call_at_a_time(messages: list[Json]) -> list[Json]:
    """For a template that takes one call in a turn. Each further call goes just before its result."""
    apart, later = list[Json](), dict[str, Json]()
    for message in messages:
        if call := later.pop(message.get("tool_call_id", ""), None):
            apart.append({"role": "assistant", "content": "", "tool_calls": [call]})
        later |= {call["id"]: call for call in message.get("tool_calls", ())[1:]}
        apart.append(message | {"tool_calls": message["tool_calls"][:1]} if "tool_calls" in message else message)
    return apart


def _with_tools(chat: Chat) -> list[Turn]:
    """Tools come before all else, as at the providers, so that a new system prompt leaves them cached."""
    if not chat.tools:
        return chat.turns
    parts = [Part(tools.BEFORE_TOOLS), *chat.tools, Part(tools.AFTER_TOOLS)]
    if chat.turns[0].role == "system":
        return [Turn("system", parts + chat.turns[0].parts), *chat.turns[1:]]
    return [Turn("system", parts), *chat.turns]
