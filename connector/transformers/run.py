"""One call of `generate`: the cache that it starts from, and what is stored of it afterwards."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from tierkv.connector.transformers.cache_map import Bundle, KeysAndValues
from tierkv.connector.transformers.probe import Engine
from tierkv.connector.transformers.request import Request
from tierkv.connector.transformers.stores import Store
from tierkv.connector.transformers.workspace import append_in_place
from tierkv.results import Hit, miss
from tierkv.sizes import MIB

_BUFFER_BYTES = 256 * MIB  # The most of new KV to gather for one `put`, and of snapshots to keep waiting for one.

MISS = miss()
Snapshots = dict[int, list[torch.Tensor]]


class Tape:
    """Keeps what a cache's sliding layers are given, since they themselves forget all but the last window."""

    def __init__(self, cache: Any, layers: set[int]) -> None:
        self._cache = cache
        self._taped: dict[int, list[KeysAndValues]] = {layer: [] for layer in layers}
        if layers:
            cache.update = functools.partial(self._update, cache.update)

    def _update(self, update: Callable[..., Any], keys: Any, values: Any, layer_idx: int, *args: Any, **kw: Any) -> Any:
        if layer_idx in self._taped:
            self._taped[layer_idx].append((keys, values))
        return update(keys, values, layer_idx, *args, **kw)

    def row(self, layer: int, row: int) -> list[KeysAndValues]:
        return [(keys[row], values[row]) for keys, values in self._taped[layer]]

    def stop(self) -> None:
        vars(self._cache).pop("update", None)
        self._cache = None


@dataclass
class Row:
    """One prompt. Positions count its own tokens, without the padding."""

    prompt: list[int]
    pad: int
    hit: Hit = MISS
    saved: int = 0
    tape: Tape | None = None  # Of the part that was prefilled apart from the batch.
    tape_start: int = 0
    snapshots: Snapshots = field(default_factory=dict)


class Run:
    """`scope_now` is asked before anything is stored, since weights and adapters may change under a run.

    A prefix shorter than `min_tokens` is neither loaded nor stored.
    """

    def __init__(
        self,
        engine: Engine,
        store: Store,
        request: Request,
        scope: dict[str, Any],
        scope_now: Callable[[], dict[str, Any]],
        hints: dict[str, Any],
        min_tokens: int,
    ) -> None:
        self._engine, self._map, self._store, self._request = engine, engine.map, store, request
        self._scope, self._scope_now, self._hints = scope, scope_now, hints
        self._step, self._min_tokens = store.layout.block_tokens, min_tokens
        self.rows = [Row(prompt, request.columns - len(prompt)) for prompt in request.prompts]
        self._generated: list[Snapshots] = [{} for _ in range(len(self.rows) * request.copies)]
        self._ids: torch.Tensor | None = None
        self._tokens_seen = 0

    def restore(self) -> None:
        """Makes the cache to generate from. It leaves at least the last token of each prompt to be computed."""
        if self._map.is_plain and len(self._generated) == 1 and not self.rows[0].pad:
            self.cache = self._restore_in_place(self.rows[0])
        elif self._map.states or self._map.window_layers:
            self.cache = self._restore_apart()
        else:
            self.cache = self._restore_together()
        self._tape = Tape(self.cache, self._map.window_layers)

    def _load(self, row: Row, tokens: int, out: list[torch.Tensor] | None = None) -> list[torch.Tensor] | None:
        if (
            self._min_tokens > self._step
            and self._store.lookup(row.prompt[:tokens], **self._scope).tokens < self._min_tokens
        ):
            return None
        loaded = self._store.load(row.prompt[:tokens], out=out, device=self._map.bundles[0].device, **self._scope)
        row.hit, row.saved = Hit(loaded.tokens, loaded.by_tier), loaded.tokens
        row.tape_start = loaded.tokens
        return [kv[loaded.tokens] if isinstance(kv, dict) else kv for kv in loaded.kv] if loaded.tokens else None

    def _build(self, rows: list[list[torch.Tensor] | None], columns: int) -> Any:
        return self._map.build([row for row in rows for _ in range(self._request.copies)], columns)

    def _restore_in_place(self, row: Row) -> Any:
        """The common case, one prompt and plain attention, loads straight into the tensors that attention will read."""
        if not self._store.lookup(row.prompt[:-1], **self._scope).tokens:
            return self._build([self._load(row, len(row.prompt) - 1)], row.hit.tokens)
        (bundle,) = self._map.bundles
        heads, dim = bundle.shapes[0]
        shape = (len(bundle.layers), 2, heads, len(row.prompt), dim)
        room = self._engine.workspace.empty(shape, bundle.dtype, bundle.device)
        cache = self._build([self._load(row, len(row.prompt) - 1, out=[room.transpose(2, 3)])], row.hit.tokens)
        for position, layer in enumerate(bundle.layers if row.hit.tokens else ()):
            append_in_place(cache.layers[layer], room[position])
        return cache

    def _restore_together(self) -> Any:
        """A batch has one cache length, so it resumes from the first column that any row lacks."""
        columns = self._request.columns - 1
        if len(self.rows) > 1:
            columns = min(row.pad + self._store.lookup(row.prompt[:-1], **self._scope).tokens for row in self.rows)
        whole_blocks = [max(0, -((row.pad - columns) // self._step) * self._step) for row in self.rows]
        loaded = [self._load(row, min(n, len(row.prompt) - 1)) for row, n in zip(self.rows, whole_blocks, strict=True)]
        columns = min(columns, *(row.pad + row.hit.tokens for row in self.rows))
        for row, tensors in zip(self.rows, loaded, strict=True):
            row.hit = _shorten(row.hit, max(0, columns - row.pad))
            if tensors:
                for i, bundle in enumerate(self._map.bundles):
                    tensors[i] = tensors[i].narrow(bundle.token_axis, 0, row.hit.tokens)
        return self._build(loaded, columns)

    def _restore_apart(self) -> Any:
        """A window or a state cannot be cut back to a common column, so each row catches up alone."""
        loaded = [self._load(row, len(row.prompt) - 1) for row in self.rows]
        alone = len(self.rows) == 1 and not self.rows[0].pad
        if not self._map.states and (alone or not any(loaded)):
            for row in self.rows:
                row.tape_start -= row.pad
            return self._build(loaded, self.rows[0].hit.tokens)
        columns = self._request.columns - 1
        if alone and not self._engine.stepwise:
            columns -= columns % self._step
        for i, row in enumerate(self.rows):
            cache = self._catch_up(row, loaded[i], columns - row.pad)
            if alone and self._request.copies == 1:
                return cache
            loaded[i] = self._map.read(cache) if columns > row.pad else None
        return self._build(loaded, columns)

    def _catch_up(self, row: Row, loaded: list[torch.Tensor] | None, end: int) -> Any:
        """Prefills a row up to `end`, stopping for a snapshot wherever one can be stored."""
        at, stepwise = row.hit.tokens, self._engine.stepwise
        if stepwise and end - at > max(2 * self._step, at // 16):
            # Token by token, so long a rest would take longer than the whole prompt in one pass.
            row.hit, row.tape_start, loaded, at = MISS, 0, None, 0
        cache = self._map.build([loaded], at)
        row.tape = Tape(cache, self._map.window_layers)
        stops = range(at + self._step, end + 1, self._step) if self._map.states else range(0)
        for stop in (*(stops[-1:] if stepwise and not at else stops), end):
            if stop > at:
                self._engine.feed(cache, row.prompt[at:stop])
                at = stop
                if stop in stops:
                    row.snapshots[stop] = self._snapshot(cache, 0)
            if _nbytes(row.snapshots) > _BUFFER_BYTES:
                if self._scope_now() == self._scope:
                    self._save(row, row.prompt[:at], _Source(cache, 0, 0, None), row.snapshots)
                row.saved, row.snapshots = at - at % self._step, {}
        row.tape.stop()
        return cache

    def _snapshot(self, cache: Any, row: int) -> list[torch.Tensor]:
        return [bundle.snapshot(cache, row) for bundle in self._map.states]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        """A logits processor that changes nothing. It runs when the cache holds just `input_ids`."""
        if self._ids is None or not self._request.beams:
            self._ids = input_ids
            for i, snapshots in enumerate(self._generated if self._map.states else ()):
                position = input_ids.shape[1] - self.rows[i // self._request.copies].pad
                if position % self._step == 0:
                    snapshots[position] = self._snapshot(self.cache, i)
                    if len(snapshots) > 1 and _nbytes(snapshots) > _BUFFER_BYTES:
                        del snapshots[next(iter(snapshots))]
        self._tokens_seen = input_ids.shape[1]
        return scores

    def stop(self) -> None:
        self._tape.stop()

    def prefill_and_save(self) -> None:
        """In place of generating, for one prompt: computes and stores all of it but the last token."""
        tokens = self.rows[0].prompt[:-1]
        if rest := tokens[int(self.cache.get_seq_length()) :]:
            self._engine.feed(self.cache, rest)
        self._ids = torch.tensor([tokens])
        self.stop()
        self.save()

    def save(self) -> None:
        """Stores each row's prompt and the tokens that it went on with. Of beams, which swap rows, only the prompt."""
        if self._ids is None or self._tokens_seen > self._engine.max_tokens or self._scope_now() != self._scope:
            return
        request = self._request
        columns = min(self._ids.shape[1], int(self.cache.get_seq_length()))
        for i, ids in enumerate(self._ids[:, :columns].tolist()):
            if request.beams and i % request.copies:
                continue
            row = self.rows[i // request.copies]
            end = next((at + 1 for at in range(request.columns, columns) if ids[at] in request.eos), columns)
            source = _Source(self.cache, i, row.pad, self._tape)
            self._save(row, ids[row.pad : end], source, row.snapshots | self._generated[i])

    def _save(self, row: Row, tokens: list[int], source: "_Source", snapshots: Snapshots) -> None:
        store, step = self._store, self._step
        start, end = row.saved, len(tokens) - len(tokens) % step
        if end < self._min_tokens:
            return
        if not (self._map.states or self._map.window_layers):
            start = store.lookup(tokens, **self._scope).tokens
        windows = {layer: source.window(layer, row) for layer in self._map.window_layers if start < end}
        size = max(1, _BUFFER_BYTES // store.layout.block_bytes) * step
        for first in range(start, end, size):
            last = min(first + size, end)
            kv: list[Any] = []
            for bundle in self._map.bundles:
                if bundle.is_state:
                    number = self._map.states.index(bundle)
                    kv.append({at: states[number] for at, states in snapshots.items() if first < at <= last})
                elif bundle.window:
                    span = slice(first - row.tape_start, last - row.tape_start)
                    kv.append(bundle.stack([(windows[i][0][:, span], windows[i][1][:, span]) for i in bundle.layers]))
                else:
                    kv.append(source.full(bundle, first, last))
            prompt_end = len(row.prompt) - 1
            store.put(tokens[:last], kv, start=first, prompt_tokens=prompt_end, **self._hints, **self._scope)


@dataclass(frozen=True)
class _Source:
    """One row of a cache."""

    cache: Any
    row: int
    pad: int
    tape: Tape | None

    def full(self, bundle: Bundle, first: int, last: int) -> torch.Tensor:
        span, layers = slice(self.pad + first, self.pad + last), self.cache.layers
        return bundle.stack(
            [(layers[i].keys[self.row, :, span], layers[i].values[self.row, :, span]) for i in bundle.layers]
        )

    def window(self, layer: int, row: Row) -> KeysAndValues:
        """A sliding layer's keys and values from `row.tape_start` on."""
        parts = (row.tape.row(layer, 0) if row.tape else []) + (self.tape.row(layer, self.row) if self.tape else [])
        return torch.cat([keys for keys, _ in parts], dim=1), torch.cat([values for _, values in parts], dim=1)


def _nbytes(snapshots: Snapshots) -> int:
    return sum(state.nbytes for states in snapshots.values() for state in states)


def _shorten(hit: Hit, tokens: int) -> Hit:
    by_tier, left = {}, tokens
    for name, count in hit.by_tier.items():
        by_tier[name] = min(count, left)
        left -= by_tier[name]
    return Hit(tokens, by_tier)
