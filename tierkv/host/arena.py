"""The host arena: one anonymous mapping of exactly the size asked for.

Torch's page-locked allocator rounds up to a power of two, so the mapping is made here and registered as it is.
"""

import contextlib
import ctypes
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray

from tierkv.errors import ConfigError
from tierkv.sizes import HUGE_PAGE, MIB, format_size
from tierkv.spans import Spans

_POPULATE_WRITE = 23  # Linux 5.14. Unlike a write, it leaves alone the bytes that others may have put there.
_CLOSE_ON_EXEC = 1
_MOST_AHEAD = 256 * MIB


def memory_file() -> int:
    """Through the C library, since a Python built for an old one, as conda's is, has no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"tierkv", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class HostArena:
    """Unless shared, pages become resident as they are first used. The mapping goes when the last view of it does."""

    def __init__(
        self, nbytes: int, shared: bool = False, address: str | int | None = None, may_grow: bool = False
    ) -> None:
        """Other processes can map a `shared` arena by its `address`, or by a copy of its `descriptor` given as that.

        It is a memory file with no name, so it needs no room in /dev/shm and cannot outlive its processes. If it
        `may_grow`, the file and `tensor` are as long as the machine's memory, and only the first `nbytes` are used.
        """
        shared = shared or address is not None
        self.address, self.descriptor, self.nbytes = address, -1, 0 if shared else nbytes
        self._resident = self._wanted = sys.maxsize if shared else 0
        self._warming = threading.Lock()
        try:
            if shared:
                given = os.open(address, os.O_RDWR) if isinstance(address, str) else address
                self.descriptor = memory_file() if given is None else given
                weakref.finalize(self, os.close, self.descriptor)
                if given is None:
                    os.ftruncate(self.descriptor, max(nbytes, may_grow * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE))
                    self.address = f"/proc/{os.getpid()}/fd/{self.descriptor}"
                mapping = mmap.mmap(self.descriptor, 0, flags=mmap.MAP_SHARED)
                mapping.madvise(mmap.MADV_DONTDUMP)
            else:
                mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise ConfigError(f"Cannot map {format_size(nbytes)} of host memory: {error.strerror}.") from None
        with contextlib.suppress(AttributeError, OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
        self._array = np.frombuffer(mapping, np.uint8)
        self.grow(nbytes)  # After the advice, so that it takes huge pages.
        with torch.inference_mode(False):
            self.tensor = torch.from_numpy(self._array)

    def grow(self, nbytes: int) -> None:
        """Makes a shared arena resident up to here. Else an engine's steps would pay for the first filling."""
        if nbytes > self._array.size:
            raise ConfigError(f"{format_size(nbytes)} of host memory is more than this machine has. Lower host.")
        start = self.nbytes - self.nbytes % mmap.PAGESIZE
        if nbytes > self.nbytes and not self._populate(start, nbytes - start):
            self._array[
                start : nbytes : mmap.PAGESIZE
            ].max()  # On older kernels. A read of shared memory makes its page.
        self.nbytes = max(self.nbytes, nbytes)

    def touch(self, nbytes: int) -> None:
        """Makes the start of the arena resident now. It must hold no block yet."""
        self._array[: min(nbytes, self.nbytes) : mmap.PAGESIZE] = 0

    def warm_beyond(self, used: int) -> None:
        """Faults in, behind the caller, as much again as the `used` bytes at the start, and at most 256 MiB.

        The lowest free pages go first, so those are the next to be filled. A copy to fresh pages takes several times
        as long as one to resident pages.
        """
        if used < 4 * HUGE_PAGE or self._resident >= self._array.size:
            return
        self._wanted = max(self._wanted, min(used + min(used, _MOST_AHEAD), self._array.size))
        if self._resident < self._wanted and self._warming.acquire(blocking=False):
            self._resident = max(self._resident, used - used % HUGE_PAGE)
            with contextlib.suppress(RuntimeError):  # No thread can be started. The lock then stays taken.
                # No daemon: it may be the last to let go of the tensor, which must not happen while Python exits.
                threading.Thread(target=_warm, args=(weakref.ref(self),), name="tierkv-warm", daemon=False).start()

    def _warm_one(self) -> bool:
        """Says whether to go on."""
        start = self._resident
        if start >= self._wanted:
            self._warming.release()
            return False
        nbytes = min(HUGE_PAGE, self._array.size - start)
        self._resident = start + nbytes if self._populate(start, nbytes) else self._array.size
        return True

    def _populate(self, start: int, nbytes: int) -> bool:
        """Through ctypes, since `mmap.madvise` keeps the GIL."""
        address = ctypes.c_void_p(self._array.ctypes.data + start)
        return not ctypes.CDLL(None).madvise(address, ctypes.c_size_t(nbytes), _POPULATE_WRITE)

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


def _warm(reference: "weakref.ref[HostArena]") -> None:
    """Holds the arena for only a step at a time, so that closing a store still frees it."""
    while (arena := reference()) and arena._warm_one():
        del arena
