"""Where a block's bytes lie in an arena."""

from typing import NamedTuple


class Span(NamedTuple):
    offset: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


Spans = list[Span]
