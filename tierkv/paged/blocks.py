"""How an engine's pages make up the store's blocks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tierkv.errors import ConfigError
from tierkv.keys import digest
from tierkv.layout import Group, Latent, Layout, Recurrent
from tierkv.paged.messages import Layer, PageGroup, Section, Shard, this_machine
from tierkv.spans import Span, Spans

# A group's pages by their number in the sequence. None, or no entry, is a page that the engine does not have.
PageTable = Sequence[int | None] | Mapping[int, int]

_DTYPES = {1: "float8_e5m2", 2: "bfloat16", 4: "float32"}  # Only the size matters. The signature has the real one.


class Blocks:
    """A block is a few pages of one group, and has every rank's part of them, one after another.

    So it is one record on disk too, and no rank can have a block that another lacks. With `once`, the layers whose
    pages are equal on several ranks are there only for the first of those.
    """

    def __init__(
        self, model: str, groups: Sequence[PageGroup], shards: Sequence[Shard], block_tokens: int, once: bool = True
    ) -> None:
        if not groups or not shards or any(len(shard.pages) != len(groups) for shard in shards):
            raise ConfigError(f"Each worker must have pages for each of the {len(groups)} groups.")
        if any(shard.machine != this_machine() for shard in shards):
            raise ConfigError("The workers share host memory with the scheduler, so all must run on its machine.")
        # A state is kept only where the engine stops, so with states every end of a page must be an end of a block.
        has_states = any(group.recurrent for group in groups)
        self.pages = [1 if has_states else max(1, block_tokens // group.page_tokens) for group in groups]
        self.sections: dict[str, list[Section]] = {shard.worker: [] for shard in shards}
        once = once and any(layer.copies > 1 for shard in shards for group in shard._layers for layer in group)
        self.filled_bytes = [self._place(number, shards, once) for number in range(len(groups))]
        # A step's bytes are counted in whole blocks, of which each rank moves this fraction at most.
        heaviest = max(sum(n * page.nbytes for n, page in zip(self.pages, s.pages, strict=True)) for s in shards)
        self.ranks_per_block = max(1, round(sum(self.filled_bytes) / max(heaviest, 1)))
        copies = [repr(shard._layers) for shard in shards] if once else []
        identity = digest(model, repr(list(groups)), *(shard.signature for shard in shards), *copies).hex()
        self.layout = Layout(identity, groups=[self._group(*item, shards) for item in enumerate(groups)])

    def _place(self, group: int, shards: Sequence[Shard], once: bool) -> int:
        """Gives each worker its sections of the group's blocks, and returns their bytes."""
        end, offsets = 0, dict[tuple[int, int], int]()
        for rank, shard in enumerate(shards):
            layers = shard._layers[group] if shard._layers else [Layer(shard.pages[group].nbytes, 1)]
            by_copies: dict[int, list[int]] = {}
            for number, layer in enumerate(layers):
                if layer.nbytes:
                    by_copies.setdefault(layer.copies if once else 1, []).append(number)
            for copies, numbers in by_copies.items():
                first = rank - rank % copies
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
        nbytes, tokens = self.filled_bytes[number], self.pages[number] * group.page_tokens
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


@dataclass(frozen=True)
class Computed:
    """The blocks of one group whose pages are all there and all computed."""

    blocks: Blocks
    table: PageTable
    group: int
    count: int

    def __contains__(self, block: object) -> bool:
        if not isinstance(block, int) or block >= self.count:
            return False
        return None not in self.blocks.pages_of(self.table, self.group, block)


def cut(spans: Spans, start: int, nbytes: int) -> Spans:
    """Where some of a block's bytes lie."""
    found = []
    for span in spans:
        if nbytes > 0 and start < span.nbytes:
            found.append(Span(span.offset + start, min(nbytes, span.nbytes - start)))
            nbytes -= found[-1].nbytes
        start = max(0, start - span.nbytes)
    return found
