"""One pull: a put whose blocks come from the shared tier."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from tierkv.core.put import Put
from tierkv.directory.matching import Placed
from tierkv.directory.storing import Offer
from tierkv.native.jit import Bytes

if TYPE_CHECKING:
    from tierkv.core.core import Core


class Pull:
    """Takes room only for blocks that have come, so a slow server ties up none.

    That room is on the host's side. A load lifts the blocks from there, as it does the disk's.
    """

    def __init__(self, core: "Core", offer: Offer, wait: Callable[[], bool]) -> None:
        self._core, self._prefix, self._wait = core, offer.prefix, wait
        self.put = Put(core, offer, on_host=True)
        self.keys: set[bytes] = set()

    def run(self, waves: Iterator[dict[bytes, Bytes]]) -> None:
        core, blocks = self._core, dict[bytes, Bytes]()
        while blocks := blocks or next(filter(None, waves), {}):
            batch = self.put.await_batch(sum(block.size for block in blocks.values()), self._wait)
            if not batch or not self._fill(batch, blocks, waves):
                break
            with core.lock:
                blocks = {key: block for key, block in blocks.items() if not core.directory.index.stored(key)}
        with core.lock:
            # Another request may be pulling the same prefix, and have begun on blocks that this one then passed over.
            while core.directory.arriving(self._prefix) and self._wait():
                pass

    def _fill(self, batch: list[Placed], blocks: dict[bytes, Bytes], waves: Iterator[dict[bytes, Bytes]]) -> bool:
        """Copies blocks in up to the first that did not come, and ends them all."""
        filled = 0
        try:
            for piece, _, spans in batch:
                key = self._prefix.chains[piece.chain].keys[piece.number]
                # The batch runs past this wave if someone has stored a part of it meanwhile.
                while key not in blocks and (wave := next(waves, None)) is not None:
                    blocks |= wave
                if key not in blocks:
                    break
                with self._core.arena.writing(spans) as out:
                    out[:] = blocks.pop(key)
                self.keys.add(key)
                filled += 1
        finally:
            with self._core.lock:
                self.put.end(batch[:filled], True)
                self.put.end(batch[filled:], False)
                self._core.wake_writer()
        return filled == len(batch)
