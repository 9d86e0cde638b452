"""What passes between the scheduler's side and the workers'. All of it can be pickled."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tierkv.spans import Spans


@dataclass(frozen=True)
class PageGroup:
    """Layers that share a page table. A `recurrent` group's page holds the state at the end of its tokens."""

    page_tokens: int
    window: int | None = None
    recurrent: bool = False


class PageShape(NamedTuple):
    """A page of one group on one rank, over all its layers. The last two help the codec to find the channels."""

    nbytes: int
    item_bytes: int
    width: int


@dataclass(frozen=True)
class Shard:
    """What one worker holds. `signature` covers the dtype and the order in memory of every layer's pages."""

    worker: str
    machine: str
    signature: str
    pages: tuple[PageShape, ...]


def this_machine() -> str:
    """Equal in two processes only if they see each other in /proc."""
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {os.readlink('/proc/self/ns/pid')}"


class Arena(NamedTuple):
    """The shared host memory. `offsets` says, by worker and group, where in a block that worker's part starts."""

    address: str
    nbytes: int
    offsets: dict[str, tuple[int, ...]]


class Copy(NamedTuple):
    """One block and its pages in the engine. A load skips the pages that are None."""

    group: int
    pages: tuple[int | None, ...]
    spans: Spans


class Task(NamedTuple):
    number: int
    is_load: bool
    copies: list[Copy]


@dataclass(frozen=True)
class Plan:
    """The copies of one step. Every worker gets the same plan."""

    arena: Arena
    tasks: list[Task]


@dataclass(frozen=True)
class Report:
    """The tasks that have ended on a worker, each with whether it went well. Reports can be added together."""

    ended: list[tuple[int, bool]] = field(default_factory=list)

    def __add__(self, other: "Report") -> "Report":
        return Report(self.ended + other.ended)
