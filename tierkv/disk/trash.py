"""The records of a folder that are no longer wanted, and are still in their files."""

import heapq
from bisect import bisect_left
from collections import Counter
from collections.abc import Container, Iterable, Mapping
from itertools import islice

from tierkv.disk.pieces import DIRECT_BYTES, STRIDE

_MOST_COMPARED = 1024


class Trash:
    """By file, each address with its footprint."""

    def __init__(self) -> None:
        self._records: dict[int, dict[int, int]] = {}
        self._bytes: Counter[int] = Counter()
        self.nbytes = 0

    def add(self, file: int, address: int, size: int) -> None:
        records = self._records.setdefault(file, {})
        added, records[address] = size - records.get(address, 0), size
        self._bytes[file] += added
        self.nbytes += added

    def of(self, file: int) -> Mapping[int, int]:
        return self._records.get(file, {})

    def bytes_of(self, file: int) -> int:
        return self._bytes[file]

    def take(self, file: int, addresses: Iterable[int]) -> int:
        """Forgets some, and returns their bytes."""
        records = self._records.get(file, {})
        taken = sum(map(records.pop, addresses))
        self._bytes[file] -= taken
        self.nbytes -= taken
        if not records:
            self._records.pop(file, None)
            del self._bytes[file]
        return taken

    def files(self) -> list[int]:
        """Those first that have had some for longest."""
        return list(self._records)

    def fullest(self, among: Container[int], count: int) -> list[int]:
        return heapq.nlargest(count, (file for file in self._records if file in among), key=self._bytes.__getitem__)

    def match(self, file: int, wanted: Mapping[int, int]) -> dict[int, int]:
        """Gives each of some sizes the address of a record with about as many pieces, where there is one.

        Only whole pieces and equal records can be written over, so a small one must match to the byte.
        """
        there = sorted((size, address) for address, size in islice(self.of(file).items(), _MOST_COMPARED))
        pairs = {}
        for name, size in wanted.items():
            at = bisect_left(there, (size, 0))
            near = min(there[max(at - 1, 0) : at + 1], key=lambda other: abs(other[0] - size), default=None)
            if near and size >= DIRECT_BYTES and abs(near[0] - size) <= (size // 4 if size > STRIDE else 0):
                there.remove(near)
                pairs[name] = near[1]
        return pairs
