"""Gives the system back the memory that a large index leaves behind as it is read or grows."""

import ctypes

MANY_ROWS = 50_000  # A trim walks the heap of the whole process, so a smaller index gets none.


def trim() -> None:
    """glibc keeps the holes where the columns were, since other things were allocated between them."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))
