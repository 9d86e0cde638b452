"""vLLM's page tables, as the paged interface takes them."""

from collections.abc import Sequence
from typing import Any

from tierkv.paged import PageGroup
from tierkv.paged.blocks import PageTable

_NULL_PAGE = 0  # What vLLM puts in a page table where a window has moved on.


class _Pages(Sequence[int | None]):
    """A view of a list of page numbers or of vLLM's blocks. A save reads only its end, however long it is."""

    def __init__(self, entries: Sequence[Any], first: int) -> None:
        self._entries, self._first = entries, first

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, number: Any) -> Any:
        entry = self._entries[number]
        page = getattr(entry, "block_id", entry)
        return None if page == _NULL_PAGE or number < self._first else page


def page_tables(
    groups: dict[int, PageGroup], pages: Sequence[Sequence[Any]], states: list[tuple[int, int, int]], start: int = 0
) -> list[PageTable]:
    """`states` has (group, page, its number in the sequence). Those of groups that keep no state are ignored.

    The pages of the tokens before `start` are left out.
    """
    return [
        {at: page for of, page, at in states if of == number and page != _NULL_PAGE}
        if group.recurrent
        else _Pages(pages[number], -(-start // group.page_tokens))
        for number, group in groups.items()
    ]
