"""How an engine's pages make up the store's blocks."""

from collections.abc import Mapping, Sequence

from tierkv.errors import ConfigError
from tierkv.keys import digest
from tierkv.layout import Group, Latent, Layout, Recurrent
from tierkv.paged.messages import Layer, PageGroup, Section, Shard

# A group's pages by their number in the sequence. None, or no entry, is a page that the engine does not have.
PageTable = Sequence[int | None] | Mapping[int, int]

_DTYPES = {1: "float8_e5m2", 2: "bfloat16", 4: "float32"}  # Only the size matters. The signature has the real one.


class Blocks:
    """A block is a few pages of one group, and has every rank's part of them, one after another.

    So it is one record on disk too, and no rank can have a block that another lacks. With `once`, the layers whose
    pages are equal on several ranks are there only for the first of those. With ranks on several `machines`, these
    are the blocks of one `machine`, and have only its ranks.
    """

    def __init__(
        self,
        model: str,
        groups: Sequence[PageGroup],
        shards: Sequence[Shard],
        block_tokens: int,
        once: bool = True,
        machines: Sequence[Sequence[int]] = (),
        machine: int = 0,
    ) -> None:
        self._ranks = machines[machine] if machines else range(len(shards))
        if not groups or not shards or any(len(shard.pages) != len(groups) for shard in shards):
            raise ConfigError(f"Each worker must have pages for each of the {len(groups)} groups.")
        # A state is kept only where the engine stops, so with states every end of a page must be an end of a block.
        has_states = any(group.recurrent for group in groups)
        self.pages = [1 if has_states else max(1, block_tokens // group.page_tokens) for group in groups]
        self.sections: dict[str, list[Section]] = {shards[rank].worker: [] for rank in self._ranks}
        once = once and any(layer.copies > 1 for shard in shards for group in shard._layers for layer in group)
        self.filled_bytes = [self._place(number, shards, once) for number in range(len(groups))]
        # A step's bytes are counted in whole blocks, of which each rank moves this fraction at most.
        heaviest = max(sum(n * page.nbytes for n, page in zip(self.pages, s.pages, strict=True)) for s in shards)
        self.ranks_per_block = max(1, round(sum(self.filled_bytes) / max(heaviest, 1)))
        copies = [repr(shard._layers) for shard in shards] if once else []
        split = [repr(list(map(list, machines)))] if machines[1:] else []
        identity = digest(model, repr(list(groups)), *(shard.signature for shard in shards), *copies, *split).hex()
        own = [self._group(*item, shards) for item in enumerate(groups)]
        self.layout = Layout(identity, groups=own, rank=machine, ranks=len(machines) or 1)

    def _place(self, group: int, shards: Sequence[Shard], once: bool) -> int:
        """Gives each worker its sections of the group's blocks, and returns their bytes."""
        end, offsets = 0, dict[tuple[int, int], int]()
        for rank in self._ranks:
            shard = shards[rank]
            layers = shard._layers[group] if shard._layers else [Layer(shard.pages[group].nbytes, 1)]
            by_copies: dict[int, list[int]] = {}
            for number, layer in enumerate(layers):
                if layer.nbytes:
                    by_copies.setdefault(layer.copies if once else 1, []).append(number)
            for copies, numbers in by_copies.items():
                first = next(other for other in self._ranks if other // copies == rank // copies)
                if (shards[first].signature, shards[first]._layers) != (shard.signature, shard._layers):
                    raise ConfigError(f"Ranks {first} and {rank} should hold equal pages, but their layers differ.")
                offset = offsets.setdefault((first, copies), end)
                chosen = tuple(numbers) if len(by_copies) > 1 else None
                self.sections[shard.worker].append(Section(group, chosen, offset, stores=rank == first))
                if rank == first:
                    end += self.pages[group] * sum(layers[number].nbytes for number in numbers)
        return end

    def _group(self, number: int, group: PageGroup, shards: Sequence[Shard]) -> Group:
        shape = max(shard.pages[number] for shard in shards)
        nbytes, tokens = self.filled_bytes[number] or 1, self.pages[number] * group.page_tokens
        if group.recurrent:
            return Recurrent(layers=1, width=-(-nbytes // 2), block_tokens=tokens)
        rows = -(-nbytes // (tokens * shape.width * shape.item_bytes))
        dtype = _DTYPES[shape.item_bytes]
        return Latent(layers=rows, width=shape.width, dtype=dtype, block_tokens=tokens, window=group.window)

    def pages_of(self, table: PageTable, group: int, block: int) -> tuple[int | None, ...]:
        numbers = range(block * self.pages[group], (block + 1) * self.pages[group])
        if isinstance(table, Mapping):
            return tuple(table.get(number) for number in numbers)
        return tuple(table[number] if number < len(table) else None for number in numbers)

    def whole(self, table: PageTable, group: int, blocks: range) -> dict[int, tuple[int | None, ...]]:
        """The pages of those of the blocks that have all of theirs."""
        chosen = sorted(number for number in table if number in blocks) if isinstance(table, Mapping) else blocks
        return {block: pages for block in chosen if None not in (pages := self.pages_of(table, group, block))}
