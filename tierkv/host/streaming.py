"""Large copies between a tensor and the arena, with stores that bypass the processor's caches.

An ordinary store first reads the line that it is about to overwrite, which is a third of a copy's traffic. `memcpy`
avoids that only for one long run, and a block is many short ones. The loop runs on torch's own OpenMP threads, so it
uses the cores that `copy_` would, and has no pool to start, stop or fork.

A large copy leaves the caches cold, and each call to torch or numpy then takes tens of microseconds. So none is made.
"""

import ctypes
import functools
import platform
import threading
from array import array
from collections.abc import Callable, Sequence
from operator import or_
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba.np.numpy_support import carray

from tierkv.native.jit import try_compiling
from tierkv.native.memory import LINE, add, call, prefetch, stream_line
from tierkv.sizes import KIB, MIB
from tierkv.spans import strided_runs

LEAST_BYTES = 4 * MIB  # A smaller copy is better left in the cache, for whoever reads it next.
_LEAST_ALONE = 64 * KIB  # Torch itself copies less on one thread.
_LEAST_RUN = KIB
_SHARE_BYTES = 256 * KIB
_PAGE, _AHEAD = 4 * KIB, 8 * KIB
_HEAD = 11


class Cut(NamedTuple):
    """Blocks of `size` places along a tensor's `axis`, from `start` on."""

    tensor: torch.Tensor
    axis: int
    start: int
    size: int


def _copy(job: Any) -> None:
    """Each thread takes shares until none is left. Its last, empty, take also orders its stores before its return.

    `job` is laid out by `stream`. Its first word counts the runs taken.
    """
    blocks, rows, run, into_arena, arena, base, step = job[1], job[2], job[3], job[4], job[5], job[6], job[7]
    errand, thread_self, caller = job[8], job[9], job[10]
    words = carray(job, _HEAD + blocks + rows)
    offsets, row_offsets = words[_HEAD:], words[_HEAD + blocks :]
    if errand and call((thread_self,)) == caller:
        call((errand,))
    share = max(1, _SHARE_BYTES // run)
    while True:
        first = add((np.int64(words.ctypes.data), share))
        if first >= blocks * rows:
            return
        to = of = 0
        for number in range(first, min(first + share, blocks * rows) + 1):  # Each turn finds a run and copies the last.
            block, row = divmod(min(number, blocks * rows - 1), rows)
            inside, outside = arena + offsets[block] + row * run, base + block * step + row_offsets[row]
            next_to, next_of = (inside, outside) if into_arena else (outside, inside)
            for page in range(0, run if number > first else 0, _PAGE):
                # The processor reads ahead only within a page. This has it look up the coming pages' addresses early.
                ahead = page + min(_AHEAD, run)
                prefetch((of + ahead if ahead < run else next_of + ahead - run,))
                prefetch((to + ahead if ahead < run else next_to + ahead - run,))
                for at in range(page, min(page + _PAGE, run), LINE):
                    stream_line((to + at, of + at))
            to, of = next_to, next_of


def _address(function: Any) -> int:
    return ctypes.c_size_t.from_buffer(function).value


@functools.cache
def prepare() -> "tuple[Callable[[int, int], object], int] | None":
    """Loads the loop, which takes a while once. Gives what runs a job on some threads, and `pthread_self`'s address.

    None if torch has no OpenMP runtime, or on another processor, whose stores have other rules of order.
    """
    if platform.machine() != "x86_64" or not hasattr(process := ctypes.CDLL(None), "GOMP_parallel"):
        return None
    if not (loop := try_compiling(numba.cfunc, "void(CPointer(int64))", _copy)):
        return None
    parallel = process.GOMP_parallel
    parallel.argtypes, parallel.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return lambda job, threads: parallel(loop.address, job, threads, 0), _address(process.pthread_self)


@functools.lru_cache(maxsize=64)
def _rows(shape: tuple[int, ...], strides: tuple[int, ...], item_bytes: int) -> "tuple[int, array[int], bool] | None":
    """The bytes of a block's runs, the offset of each, and whether those are whole lines. None for short runs."""
    run, offsets = strided_runs(shape, strides, item_bytes, _LEAST_RUN)
    if not offsets.size or run % LINE:
        return None
    return run, array("q", offsets.tobytes()), not (offsets % LINE).any()


def stream(
    arena: torch.Tensor,
    offsets: Sequence[int],
    cut: Cut,
    into_arena: bool,
    meanwhile: Callable[[], object] | None = None,
    alone: bool = False,
) -> bool:
    """Copies between each block of `cut` and its one run at `offsets[i]`. False if this is a copy to leave to torch.

    The calling thread does `meanwhile` first, as the others begin. `alone` wakes no others: after their work they
    spin for milliseconds, on cores that the disk's threads may need.
    """
    (tensor, axis, start, size), least = cut, min(_LEAST_ALONE, LEAST_BYTES) if alone else LEAST_BYTES
    if type(tensor) is not torch.Tensor or not (tensor.is_cpu and arena.is_cpu) or tensor.nbytes < least:
        return False
    shape, strides, item_bytes = tensor.shape, tensor.stride(), tensor.itemsize
    if not (found := _rows((*shape[:axis], size, *shape[axis + 1 :]), strides, item_bytes)):
        return False
    run, rows, in_lines = found
    if len(offsets) * len(rows) * run < least or not (prepared := prepare()):
        return False
    inside = min(offsets) >= 0 and max(offsets) + len(rows) * run <= arena.nbytes and arena.is_contiguous()
    if not (inside and 0 <= start <= shape[axis] - len(offsets) * size):
        raise IndexError("The blocks do not lie in the arena and the tensor.")
    base, step = tensor.data_ptr() + start * strides[axis] * item_bytes, size * strides[axis] * item_bytes
    target = functools.reduce(or_, offsets, arena.data_ptr()) if into_arena else base | step | (not in_lines)
    if target % LINE:
        return False
    errors: list[BaseException] = []
    errand = _errand(meanwhile, errors) if meanwhile else None
    job = array("q", (0, len(offsets), len(rows), run, into_arena, arena.data_ptr(), base, step))
    job.extend((_address(errand) if errand else 0, prepared[1], threading.get_ident(), *offsets))
    job += rows
    prepared[0](job.buffer_info()[0], 1 if alone else torch.get_num_threads())
    if not into_arena:
        torch.autograd.graph.increment_version(tensor)
    if errors:
        raise errors.pop()
    return True


def _errand(work: Callable[[], object], errors: list[BaseException]) -> Any:
    """`work` as a C function. What it raises cannot pass through C, and must wait until the copy has ended."""

    def guarded() -> int:
        try:
            work()
        except BaseException as error:
            errors.append(error)
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int64)(guarded)
