"""The host arena: one anonymous mapping of exactly the size asked for.

Torch's page-locked allocator rounds up to a power of two, so the mapping is made here and registered as it is.
"""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from tierkv.errors import ConfigError
from tierkv.sizes import format_size
from tierkv.spans import Spans


class HostArena:
    """Unless shared, pages become resident as they are first used. The mapping goes when the last view of it does."""

    def __init__(self, nbytes: int, shared: bool = False, address: str | None = None) -> None:
        """A `shared` arena has an `address`, at which other processes of this user and machine can map it.

        It is a memory file with no name, so it needs no room in /dev/shm and cannot outlive its processes.
        """
        self.address = address
        try:
            if shared or address:
                descriptor = os.open(address, os.O_RDWR) if address else os.memfd_create("tierkv")
                weakref.finalize(self, os.close, descriptor)
                if not address:
                    os.ftruncate(descriptor, nbytes)
                    self.address = f"/proc/{os.getpid()}/fd/{descriptor}"
                # Faulted in now, or an engine's steps would pay for it until the arena had been filled once.
                mapping = mmap.mmap(descriptor, nbytes, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
            else:
                mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise ConfigError(f"Cannot map {format_size(nbytes)} of host memory: {error.strerror}.") from None
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self._array = np.frombuffer(mapping, np.uint8)
        with torch.inference_mode(False):
            self.tensor = torch.from_numpy(self._array)

    def touch(self, nbytes: int) -> None:
        """Makes the start of the arena resident now. It must hold no block yet."""
        self._array[: nbytes : mmap.PAGESIZE] = 0

    def read(self, spans: Spans) -> NDArray[np.uint8]:
        """A block's bytes: a view if its pages are side by side, else a copy."""
        views = [self._array[span.offset : span.end] for span in spans]
        return views[0] if len(views) == 1 else np.concatenate(views)

    @contextlib.contextmanager
    def writing(self, spans: Spans) -> Iterator[NDArray[np.uint8]]:
        """One run of bytes to fill, which ends up in the spans."""
        if len(spans) == 1:
            yield self.read(spans)
            return
        block = np.empty(sum(span.nbytes for span in spans), np.uint8)
        yield block
        start = 0
        for span in spans:
            self._array[span.offset : span.end] = block[start : start + span.nbytes]
            start += span.nbytes
