"""A request and its reply, in neither API's words."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from tierkv.errors import Error

Place: TypeAlias = tuple[str | int, ...]
Finish: TypeAlias = Literal["end", "stop", "calls", "length", "context"]


class RefusedError(Error):
    """A request that gets an error for an answer. `place` is the path to the field at fault."""

    def __init__(self, message: str, place: Place = (), status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.place, self.status, self.code = place, status, code


class Keep(NamedTuple):
    """A breakpoint: the prefix that ends at it gets a sliding pin."""

    seconds: int
    on_disk: bool = False


class Rule(NamedTuple):
    """The shortest hit, and the step in which hits grow."""

    minimum: int
    step: int

    def round(self, tokens: int) -> int:
        whole = tokens - tokens % self.step
        return whole if whole >= self.minimum else 0


@dataclass(frozen=True)
class Part:
    """A tool, a call or a result has its `fields` too, for a template that writes those in its own way."""

    text: str
    keeps: tuple[Keep, ...] = ()
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Turn:
    role: str
    parts: list[Part]


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class ToolUse:
    """With `required`, the answer is made to start as a call: of the tool `name`, if that is given."""

    names: frozenset[str] = frozenset()
    required: bool = False
    name: str | None = None
    parallel: bool = True
    texts: frozenset[tuple[str, str]] = frozenset()  # Each tool's parameters that are strings.


@dataclass(frozen=True)
class Chat:
    model: str
    tools: list[Part]
    turns: list[Turn]
    tool_use: ToolUse
    continues: bool = False  # The last turn is the start of the answer.
    keep_all: tuple[Keep, ...] = ()  # Breakpoints at the end of the last turn.
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    stream: bool = False
    stream_usage: bool = False
    cached: bool = True
    compare_with: str | None = None
    explain: bool = False
    recall: bool = True  # The answer may come from the response cache.
    remember: bool = True  # It may go there.


@dataclass(frozen=True)
class Job:
    """A chat that is ready to run. `pins` has each breakpoint's length in tokens, the shortest first."""

    chat: Chat
    tenant: str
    tokens: list[int]
    max_tokens: int
    pins: list[tuple[int, Keep]]


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Usage:
    """`written` has the tokens that were computed and then pinned, by the seconds that their pin lasts."""

    prompt: int = 0
    cached: int = 0
    written: dict[int, int] = field(default_factory=dict)
    output: int = 0

    @classmethod
    def of(cls, prompt: int, cached: int, pins: Iterable[tuple[int, Keep]], output: int = 0) -> "Usage":
        """A token under several pins counts once, for the one that lasts longest."""
        written, covered = dict[int, int](), cached
        for tokens, keep in sorted(pins, key=lambda pin: -pin[1].seconds):
            if tokens > covered:
                written[keep.seconds] = written.get(keep.seconds, 0) + tokens - covered
                covered = tokens
        return cls(prompt, cached, written, output)

    @property
    def all_written(self) -> int:
        return sum(self.written.values())

    @property
    def plain(self) -> int:
        return self.prompt - self.cached - self.all_written


class Change(NamedTuple):
    """How a prompt differs from an earlier one, and how many tokens that it could have reused it did not."""

    what: Literal["nothing", "tools", "system", "messages", "not_found"]
    missed_tokens: int = 0

    def given(self, cached: int) -> "Change":
        return Change(self.what, max(0, self.missed_tokens - cached))


@dataclass(frozen=True)
class Reply:
    """An answer as it stands. A stream is a Reply with no `finish`, then text and calls, then the whole Reply.

    `notes` is what the gateway adds to the API's own fields. One from the response cache has a `match`.
    """

    id: str
    model: str
    created: int
    usage: Usage
    content: tuple[str | Call, ...] = ()
    finish: Finish | None = None
    stop_sequence: str | None = None
    change: Change | None = None
    notes: dict[str, Any] = field(default_factory=dict)
    match: dict[str, Any] | None = None


Event: TypeAlias = Reply | str | Call
