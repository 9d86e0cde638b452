"""Workers turn a batch of blocks in host memory into records."""

from collections.abc import Mapping
from concurrent.futures import Future, wait
from functools import partial
from itertools import cycle
from typing import TYPE_CHECKING, NamedTuple

from tierkv.directory.tier import Move
from tierkv.disk.codec import Geometry
from tierkv.disk.record import HEADER_BYTES, PACKING_BYTES, pack_record
from tierkv.disk.sealing import Seals
from tierkv.disk.workers import Bench, Scratch, Workers
from tierkv.native.jit import Bytes
from tierkv.spans import Spans

if TYPE_CHECKING:
    from tierkv.core.core import Core

_Block = tuple[bytes, Spans, Geometry]


class Batch(NamedTuple):
    moves: list[Move]
    jobs: list[Future[list[Bytes]]]

    def records(self) -> list[Bytes]:
        return [record for job in self.jobs for record in job.result()]

    def wait(self) -> None:
        """The blocks' pages must stay leased until this has returned."""
        wait(self.jobs)


class Encoder:
    """For one drive. Two batches may be alive at once: the records of a third take the memory of the first."""

    def __init__(self, core: "Core", seals: Seals, shapes: Mapping[int, Geometry], codec: str, pool: Workers) -> None:
        self._core, self._seals, self._shapes, self._codec, self._threads = core, seals, shapes, codec, pool.count
        self._scratches = cycle([[Scratch() for _ in range(pool.count)] for _ in range(2)])
        self.workers = pool

    def start(self, moves: list[Move]) -> Batch:
        """Called with the lock held. A job for each thread, as handing small blocks over would be most of the work."""
        if not moves:
            return Batch([], [])
        index, spans = self._core.directory.index, self._core.directory.placement.spans
        blocks = [
            (index.key[b], spans(source, b), self._shape(index.kind[b].nbytes)) for b, source, _ in moves if source
        ]
        count = -(-len(blocks) // self._threads)
        shares = [blocks[i : i + count] for i in range(0, len(blocks), count)]
        pairs = zip(shares, next(self._scratches), strict=False)
        return Batch(moves, [self.workers.submit(partial(self._pack, share, scratch)) for share, scratch in pairs])

    def _shape(self, nbytes: int) -> Geometry:
        """Any geometry is lossless. A block of an unknown layout is taken for what most are, 16-bit floats."""
        item_bytes = 2 - nbytes % 2
        return self._shapes.get(nbytes) or Geometry(1, 1, nbytes // item_bytes, item_bytes)

    def _pack(self, blocks: list[_Block], scratch: Scratch, bench: Bench) -> list[Bytes]:
        memory = scratch(sum(shape.nbytes + HEADER_BYTES for *_, shape in blocks) + PACKING_BYTES)
        bench.codec.choice, records = self._codec, []
        for key, spans, shape in blocks:
            record = pack_record(bench.codec, key, self._core.arena.read(spans), shape, memory)
            records.append(self._seals.seal_record(key, record))
            memory = memory[record.size :]
        return records
