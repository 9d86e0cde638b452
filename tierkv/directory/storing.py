"""One `put`, from the choice of blocks to their last move."""

from collections import deque
from collections.abc import Collection, Container, Hashable, Sequence
from dataclasses import dataclass

from tierkv.directory.history import History, Stage, Visit
from tierkv.directory.matching import Piece, leading, match
from tierkv.directory.placement import NoRoom, Placement
from tierkv.directory.queues import NO_BLOCK
from tierkv.directory.tier import TRANSIT, Move, Tier
from tierkv.keys import Prefix
from tierkv.results import Reason


@dataclass(frozen=True)
class Offer:
    """What a caller has to store. `numbers` holds, for each chain, the blocks that it has the bytes of.

    `settled` tokens were dealt with by an earlier offer, and cost this one nothing. It is a multiple of the step.
    `output_tokens` and `stage` are hints for the adaptive order of eviction: the length of the answer, where that is
    known, and how far the request has come. Windows and states are retained at the `points`, as at a prompt's end.
    `ending` is any name for how the answer ended. `admission` and `retention` take the place of the store's settings.
    One that `continues` a put tells the order of eviction nothing new.
    """

    prefix: Prefix
    numbers: Sequence[Container[int]]
    low: bool = False
    prompt_tokens: int | None = None
    settled: int = 0
    output_tokens: int | None = None
    stage: Stage = Stage.PUT
    points: Collection[int] = ()
    ending: Hashable = None
    admission: str | None = None
    retention: "Retention | None" = None
    continues: bool = False


@dataclass(frozen=True)
class Retention:
    """Which windows and states are NORMAL: all (None), those every `interval` tokens, or only a prompt's end (0)."""

    interval: int | None = None
    keep_rest: bool = True


class Storing:
    """Holds the whole sequence until `close`, so that its tail cannot evict its head: the overflow goes lower."""

    def __init__(self, placement: Placement, offer: Offer, retention: Retention, optional: bool = False) -> None:
        """An `optional` put may be `declined`, from some block on. Those blocks do not count as dropped."""
        self._placement, self._index = placement, placement.index
        self._prefix = offer.prefix
        self._held: set[int] = set()
        self._normal: dict[int, int] = {}  # Where each ends.
        self._passing: list[Piece] = []
        self._remaining = [0, 0]  # Bytes still to place, NORMAL and LOW.
        self._now = placement.stamp()
        self.stored = self.dropped = self.declined = 0
        self._optional = optional and placement.admission is not None
        chained = [chain for chain in offer.prefix.chains if chain.kind.chained]
        resumes = offer.settled and all(self._present(c.keys[c.needed(offer.settled)[-1]]) for c in chained)
        self._start = offer.settled if resumes else 0
        self._end = self._reachable(offer)
        todo = self._choose(offer, retention)
        self._todo = deque(sorted(todo, key=lambda piece: (self._index.low[piece.block], piece)))
        self._sizes = {p.block: (self._index.low[p.block], self._index.kind[p.block].nbytes) for p in todo}
        for low, nbytes in self._sizes.values():
            self._remaining[low] += nbytes
        if placement.admission:
            for block in self._normal:
                placement.admission.optional[block] = optional
        if placement.history and (self._normal or offer.stage is Stage.FINISH) and not offer.low:
            self._record(placement.history, offer)

    def _record(self, history: History, offer: Offer) -> None:
        if self._start:  # More of a request that is on record already. Its last offer brings that up to date.
            anchor = offer.prefix.anchor
            label = history.labels[self._index.blocks[anchor.keys[anchor.needed(self._start)[-1]]]]
            for block in self._normal:
                history.labels[block] = label
            return
        blocks = zip(self._normal.values(), self._normal, strict=True)
        if offer.continues:
            history.label(offer.prefix, blocks)
            return
        output = offer.output_tokens
        if output is None and offer.prompt_tokens is not None and offer.stage is Stage.PUT:
            # The connectors count a prompt without its last token, so one more than that is no answer yet.
            beyond = offer.prefix.tokens - offer.prompt_tokens
            output = beyond if beyond > 1 else None
        visit = Visit(offer.stage, offer.prefix, offer.prompt_tokens, output, offer.ending)
        history.record(visit, blocks)

    def _present(self, key: bytes) -> bool:
        return key in self._index.blocks and self._placement.present(self._index.blocks[key])

    def _reachable(self, offer: Offer) -> int:
        """The tokens up to the first block of full attention that is neither stored nor offered."""
        tokens = offer.prefix.whole_tokens
        for chain, numbers in zip(offer.prefix.chains, offer.numbers, strict=True):
            if chain.kind.chained:
                rest = range(self._start // chain.group.block_tokens, len(chain.keys))
                missing = (n for n in rest if n not in numbers and not self._present(chain.keys[n]))
                tokens = min(tokens, next(missing, len(chain.keys)) * chain.group.block_tokens)
        return tokens - tokens % offer.prefix.step

    def _retained_points(self, offer: Offer, retention: Retention) -> set[int]:
        prefix, anchor = offer.prefix, offer.prefix.anchor
        points = [prefix.tokens if offer.prompt_tokens is None else offer.prompt_tokens, *offer.points]
        if retention.interval:
            every = max(retention.interval, prefix.step)
            points += range(self._start - self._start % every, prefix.tokens + 1, every)
        shared = leading(anchor, self._present, start=self._start // anchor.group.block_tokens)
        if 0 < shared < len(anchor.keys):
            own = self._index.blocks.get(anchor.keys[shared], NO_BLOCK)
            if self._index.forks(self._index.blocks[anchor.keys[shared - 1]], own):
                points.append(shared * anchor.group.block_tokens)
        return {point - point % prefix.step for point in points if point >= self._start}

    def _choose(self, offer: Offer, retention: Retention) -> list[Piece]:
        prefix, anchor, blocks = offer.prefix, offer.prefix.anchor, self._index.blocks
        points = self._retained_points(offer, retention)
        todo = []
        for position, chain in sorted(enumerate(prefix.chains), key=lambda item: not item[1].kind.chained):
            size, chained = chain.group.block_tokens, chain.kind.chained
            retained = set() if chained else {number for point in points for number in chain.needed(point)}
            first, stop = self._start // size, self._end // size
            block = blocks[chain.keys[first - 1]] if chained and first else NO_BLOCK
            for number in (*sorted(n for n in retained if n < first), *range(first, stop)):
                key = chain.keys[number]
                end, offered = (number + 1) * size, number in offer.numbers[position]
                keep = chained or number in retained or (offered and retention.interval is None)
                if not ((offered and (keep or retention.keep_rest)) or (keep and self._present(key))):
                    continue
                parent = block if chained else blocks.get(anchor.keys[end // anchor.group.block_tokens - 1], NO_BLOCK)
                if not (chained or parent):  # The put resumes past a gap, and this block lies in it.
                    continue
                block = blocks.get(key) or self._index.add(key, chain.kind, end, parent)
                if self._take(block, end, low=offer.low or not keep):
                    todo.append(Piece(end, position, number, block))
        return todo

    def _take(self, block: int, end: int, low: bool) -> bool:
        """Joins a block to this put, and says whether it needs its bytes."""
        placement, index = self._placement, self._index
        absent = not placement.present(block)
        if absent or not low:
            index.low[block] = low and not placement.pinned(block)
            index.used_at[block] = self._now
        if absent or not low or index.kind[block].chained:
            placement.hold(block)
            self._held.add(block)
        if not low:
            self._normal[block] = end
        placement.backlog.note_put(block)
        return absent

    def begin(self, max_bytes: int, early: bool = False, on_host: bool = False) -> list[tuple[Piece, Move]]:
        """The next copies from the caller. None at all means that it is `done`, or must wait for a move to end.

        `early` is while the last ones are still being made. Their end may bring room, so it drops no block.
        """
        placement, index = self._placement, self._index
        self._check_passing()
        batch: list[tuple[Piece, Move]] = []
        while self._todo and max_bytes > 0:
            piece = self._todo[0]
            low, nbytes = self._sizes[piece.block]
            room: Tier | NoRoom | None = None
            if index.key[piece.block] and not placement.present(piece.block):
                targets = placement.tiers.taking(placement.tiers.host_side if on_host else placement.tiers.memory)
                ahead = min(self._remaining[low], max_bytes)
                if self._optional and targets and placement.declines(targets[0], piece.block, ahead=ahead):
                    self._decline()
                    break
                room = placement.admit(piece.block, targets, ahead=ahead)
            if room is NoRoom.YET or (room is NoRoom.AT_ALL and (batch or early)):
                break
            self._todo.popleft()
            self._remaining[low] -= nbytes
            if isinstance(room, Tier):
                batch.append((piece, placement.begin(piece.block, None, room)))
                max_bytes -= nbytes
                self._started(piece, room)
            elif room is NoRoom.AT_ALL:
                self.dropped += 1
                self._cut(piece)
        return batch

    def _decline(self) -> None:
        """Gives up the next block and all that come after it."""
        self._placement.departures.record(self._index.key[self._todo[0].block], Reason.DECLINED)
        self.declined, self._end = len(self._todo), min(self._end, self._todo[0].end - 1)
        self._todo.clear()

    def _started(self, piece: Piece, tier: Tier) -> None:
        self.stored += 1
        if tier.bit == TRANSIT:
            self._passing.append(piece)
        elif piece.block not in self._normal and self._index.low[piece.block] and not self._is_chained(piece):
            # First in, first out holds within one put too: its later windows may push out its earlier ones.
            self._held.remove(piece.block)
            self._placement.release(piece.block)

    def _is_chained(self, piece: Piece) -> bool:
        return self._index.kind[piece.block].chained

    def _check_passing(self) -> None:
        """Forgets the blocks that have left transit, and stops at one that the disk did not take."""
        transit, passing = self._placement.tiers.transit, self._passing
        self._passing = [piece for piece in passing if transit and transit.size[piece.block]]
        for piece in passing:
            if not self._placement.present(piece.block) and piece not in self._passing:
                self.stored -= 1
                self.dropped += 1
                self._cut(piece)

    def _cut(self, lost: Piece) -> None:
        """Drops what is useless without a block that could not be stored."""
        if self._is_chained(lost):
            kept = deque(piece for piece in self._todo if piece.end < lost.end)
            self.dropped += len(self._todo) - len(kept)
            self._todo = kept
            self._remaining = [0, 0]
            self._end = min(self._end, lost.end - 1)

    @property
    def settled(self) -> int:
        """The tokens up to the first block of full attention that has found no room so far."""
        waiting = (piece.end - 1 for piece in self._todo if self._is_chained(piece))
        end = min(self._end, min(waiting, default=self._end))
        return end - end % self._prefix.step

    @property
    def done(self) -> bool:
        return not self._todo and not self._passing

    def close(self) -> None:
        """Lets go of the sequence. Moves in flight keep their own leases."""
        self.dropped += len(self._todo)
        self._placement.touch(self._normal)
        where, holds = self._index.where, self._index.holds
        # The touch has queued these, so there is nothing to settle.
        queued = {block for block in self._normal if where[block] and not where[block] & TRANSIT}
        for block in queued:
            holds[block] -= 1
        for block in reversed(self._index.tail_first(self._held - queued)):
            self._placement.release(block)

    def outcome(self, limit: int | None) -> int:
        """How many tokens will hit once the moves in flight have landed, up to `limit`."""
        return match(self._prefix, self._present, limit)
