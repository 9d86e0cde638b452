"""Gives the system back the memory that a large index leaves behind as it is read or grows."""

import ctypes

_MANY_ROWS = 50_000


def trim() -> None:
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))


class Trimmer:
    """glibc keeps the holes where the columns were, since other things were allocated between them.

    A trim walks the heap of the whole process, so it is done once for each size of the index, never for a small one.
    """

    def __init__(self) -> None:
        self._rows = _MANY_ROWS

    def note(self, rows: int) -> None:
        if rows > self._rows:
            self._rows = rows
            trim()
