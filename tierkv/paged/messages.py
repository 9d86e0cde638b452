"""What passes between the scheduler's side and the workers'. All of it can be pickled."""

import os
from dataclasses import dataclass, field
from typing import NamedTuple

from tierkv.daemon.door import Ticket
from tierkv.daemon.member import boot_id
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


class Layer(NamedTuple):
    """The bytes of one layer's page, and the number of consecutive ranks on which they are equal."""

    nbytes: int
    copies: int


@dataclass(frozen=True)
class Shard:
    """What one worker holds. `signature` covers the dtype and the order in memory of every layer's pages."""

    worker: str
    machine: str
    signature: str
    pages: tuple[PageShape, ...]
    _layers: tuple[tuple[Layer, ...], ...] = ()  # By group.
    _door: Ticket | None = None  # To its machine's daemon, if that may not be the scheduler's machine.


def this_machine() -> str:
    """Equal in two processes only if they see each other in /proc. The first word is equal if they share a kernel."""
    return f"{boot_id()} {os.readlink('/proc/self/ns/pid')}"


class Section(NamedTuple):
    """Some of a worker's layers in one group, and where in a block their bytes start.

    Ranks with equal pages share a section. All of them load it, and one `stores` it.
    """

    group: int
    layers: tuple[int, ...] | None  # None is all of them.
    offset: int
    stores: bool


class Arena(NamedTuple):
    """The shared host memory, each worker's sections of a block, and the most that a worker has in flight each way.

    With a `session`, the memory is a daemon's, and `address` is that of its socket. No `address` is no memory for now.
    """

    address: str
    nbytes: int
    sections: dict[str, list[Section]]
    step_bytes: int
    session: str = ""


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
    _others: "tuple[Plan, ...]" = ()  # For the workers of each further machine.

    def _for(self, worker: str) -> "Plan":
        return next((plan for plan in self._others if worker in plan.arena.sections), self)

    def _every_task(self) -> list[Task]:
        return [task for plan in (self, *self._others) for task in plan.tasks]


@dataclass(frozen=True)
class Report:
    """The tasks that have ended on a worker, each with whether it went well. Reports can be added together."""

    ended: list[tuple[int, bool]] = field(default_factory=list)

    def __add__(self, other: "Report") -> "Report":
        return Report(self.ended + other.ended)
