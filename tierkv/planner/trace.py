"""Traffic as a tree of its distinct blocks, and a row for each call that names only its last block."""

from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tierkv.errors import InputError

LOADS, STORES, LOW = 1, 2, 4
# Of a recorded load that found all, so that no put followed. One would have, had the cache been smaller.
ONLY_IF_MISSED = 8
REQUEST = LOADS | STORES
UNKNOWN = -1
MAX_BLOCKS = MAX_ROWS = 100_000_000


@dataclass(frozen=True, slots=True)
class PinCall:
    op: str  # "pin", "extend_pin" or "unpin"
    id: str
    ttl: float | None = None
    sliding: bool = True
    tier: str | None = None


class Trace:
    """Block 0 is the root. A row has `tokens // block_tokens` blocks, and `notes` say what was assumed of it.

    `warnings` are the notes that could make a plan wrong. `endings` numbers the ways in which answers ended, from 1.
    """

    def __init__(self, name: str, block_tokens: int) -> None:
        self.name, self.block_tokens = name, block_tokens
        self.notes: list[str] = []
        self.warnings: list[str] = []
        self.parents = array("I", [0])
        self.times, self.flags, self.tips, self.tokens = array("d"), array("B"), array("I"), array("I")
        self.prompt_tokens, self.output_tokens, self.endings = array("i"), array("i"), array("I")
        self._endings: dict[str, int] = {}
        self.pins: dict[int, PinCall] = {}  # By row. A pin follows the row's load and put.
        self._numbers: dict[tuple[Hashable, Hashable], int] = {}

    def add(
        self,
        seconds: float,
        ids: Sequence[Hashable],
        tokens: int,
        *,
        scope: str = "",
        flags: int = REQUEST,
        prompt_tokens: int = UNKNOWN,
        output_tokens: int = UNKNOWN,
        ending: str | None = None,
        pin: PinCall | None = None,
    ) -> None:
        """An id need only tell a block from its siblings. Sequences of different scopes share nothing."""
        numbers, parents, tip = self._numbers, self.parents, 0
        for depth, block_id in enumerate(ids):
            if not (number := numbers.get((tip or scope, block_id))):
                new = range(len(parents), len(parents) + len(ids) - depth)  # All that follows a new block is new.
                numbers.update(zip(zip([tip or scope, *new[:-1]], ids[depth:], strict=True), new, strict=True))
                parents.fromlist([tip, *new[:-1]])
                tip = new[-1]
                break
            tip = number
        if len(parents) > MAX_BLOCKS or len(self.tips) == MAX_ROWS:
            raise InputError(f"a trace may have {MAX_ROWS:,} lines and {MAX_BLOCKS:,} distinct blocks. Give a part.")
        if pin:
            self.pins[len(self.tips)] = pin
        self.times.append(seconds)
        self.flags.append(flags)
        self.tips.append(tip)
        self.tokens.append(tokens)
        self.prompt_tokens.append(prompt_tokens)
        self.output_tokens.append(output_tokens)
        self.endings.append(self._endings.setdefault(ending, len(self._endings) + 1) if ending else 0)

    def close(self, sort: bool = False) -> None:
        """Makes the times start at zero and never go back. Nothing can be added afterwards."""
        self._numbers.clear()
        times = np.asarray(self.times)
        if sort:
            self._reorder(np.argsort(times, kind="stable"))
        elif times[0] > times[-1] and (times[:-1] >= times[1:]).all():
            self.notes.append("The newest line comes first, so the lines are replayed from the last.")
            self._reorder(np.arange(len(times))[::-1])
        latest = np.maximum.accumulate(times)
        if late := int((times < latest).sum()):
            self.notes.append(f"Lines are replayed in the file's order, though {late:,} are earlier than one above.")
        times[:] = latest - times.min()

    def _reorder(self, rows: NDArray[np.int64]) -> None:
        places = np.argsort(rows)
        self.pins = {int(places[row]): call for row, call in self.pins.items()}
        for name in ("times", "flags", "tips", "tokens", "prompt_tokens", "output_tokens", "endings"):
            column = np.asarray(getattr(self, name))
            column[:] = column[rows]

    def chain(self, row: int) -> list[int]:
        blocks, block, parents = [], self.tips[row], self.parents
        while block:
            blocks.append(block)
            block = parents[block]
        return blocks[::-1]

    def of_requests(self, column: "array[int]") -> NDArray[np.int64]:
        """A column without the rows that only store or pin."""
        return np.array(np.asarray(column)[np.asarray(self.flags) & LOADS > 0], np.int64)

    @cached_property
    def ends_per_block(self) -> float:
        """The share of the distinct blocks at which a prompt ends, or sequences part."""
        is_end = np.bincount(np.asarray(self.parents)[1:], minlength=len(self.parents)) > 1
        is_end[np.asarray(self.tips)] = True
        return float(is_end[1:].sum() / max(1, len(is_end) - 1))

    @property
    def offered_blocks(self) -> int:
        """Those of every row that stores, new or not."""
        blocks = np.asarray(self.tokens)[np.asarray(self.flags) & STORES > 0] // self.block_tokens
        return int(blocks.sum(dtype=np.int64))

    @property
    def seconds(self) -> float:
        return self.times[-1]
