"""Writes the pieces of new records over those of evicted ones, where they lie in an LMDB file.

LMDB would copy each piece twice, the second time into fresh pages of the kernel's cache, which costs more than the
encoding. A value that is replaced by one of the same size needs no change of the tree, so it can go straight to the
device. The caller sees to it that no entry names the piece meanwhile, and that a commit follows, which syncs the file.
"""

import errno
import os
import struct
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import partial

from tierkv.disk.database import Descriptors
from tierkv.disk.lmdb_pages import HEADER, OVERFLOW
from tierkv.disk.workers import Bench, Workers
from tierkv.native.jit import Bytes
from tierkv.sizes import MIB

_HEADER = struct.Struct("<Q2xHI")
_WRITE_BYTES = MIB  # So that a write is put together in the processor's cache.
Piece = tuple[int, Bytes]  # Its first page, and its new bytes.


def _pages(piece: Piece, page_bytes: int) -> int:
    return -(-(HEADER + piece[1].size) // page_bytes)


def _runs(pieces: Sequence[Piece], page_bytes: int) -> Iterator[list[Piece]]:
    run, end = list[Piece](), 0
    for piece in sorted(pieces, key=lambda piece: piece[0]):
        if run and (piece[0] != end or (end - run[0][0]) * page_bytes >= _WRITE_BYTES):
            yield run
            run = []
        run.append(piece)
        end = piece[0] + _pages(piece, page_bytes)
    yield from [run] if run else []


def _write(opened: Descriptors, page_bytes: int, runs: Iterator[list[Piece]], bench: Bench) -> None:
    for run in runs:
        memory, end = bench.scratch(2 * _WRITE_BYTES), 0
        for first, data in run:
            start, pages = end, _pages((first, data), page_bytes)
            end += pages * page_bytes
            _HEADER.pack_into(memory.data, start, first, OVERFLOW, pages)
            memory[start + HEADER :][: data.size] = data
            memory[start + HEADER + data.size : end] = 0
        try:
            written = os.pwrite(opened.direct, memory.data[:end], run[0][0] * page_bytes)
        except OSError as error:
            if error.errno != errno.EINVAL:  # The device has larger blocks than the file's pages.
                raise
            written = os.pwrite(opened.file, memory.data[:end], run[0][0] * page_bytes)
        if written != end:
            raise OSError(errno.EIO, "A write was cut short")


def overwrite(opened: Descriptors, page_bytes: int, pieces: Sequence[Piece], helpers: Workers) -> list[Future[None]]:
    """Several threads write, to keep the device busy. Their pages must not be freed until all have ended."""
    runs = list(_runs(pieces, page_bytes))
    job = partial(_write, opened, page_bytes, iter(runs))
    return [helpers.submit(job) for _ in range(min(helpers.count, len(runs)))]
