"""Puts a store behind a model's `generate`."""

import dataclasses
import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from transformers import LogitsProcessorList

from tierkv.connector.transformers.fingerprint import Fingerprinter
from tierkv.connector.transformers.options import Options
from tierkv.connector.transformers.probe import Engine, bare_model
from tierkv.connector.transformers.refusal import UncacheableError
from tierkv.connector.transformers.request import Request, check_model_state, read_request
from tierkv.connector.transformers.run import Run
from tierkv.connector.transformers.stores import Store, store_opener
from tierkv.errors import ConfigError, InputError, PinError, ServiceError
from tierkv.expiry import Expiry
from tierkv.keys import digest, token_array
from tierkv.layout import Layout
from tierkv.results import Explanation, Hit, Pin

_Model = TypeVar("_Model")
_SHOWN_TOKENS = 64


class UncachedWarning(UserWarning):
    """A model or a call runs without the cache, or without a pin that it asked for. Given once for each cause."""


@dataclass(frozen=True)
class Usage:
    """What a call of `generate` got from the cache: a hit for each prompt, or why it ran `uncached`."""

    hits: tuple[Hit, ...] = ()
    pins: tuple[Pin, ...] = ()
    uncached: str | None = None

    @property
    def cached_tokens(self) -> int:
        return sum(hit.tokens for hit in self.hits)


def wrap(
    model: _Model,
    path: str | os.PathLike[str] | None = None,
    *,
    tokenizer: Any = None,
    block_tokens: int = 64,
    state_tokens: int | None = None,
    fingerprint: str | None = None,
    allow_hooks: bool = False,
    _open_store: Callable[[Layout], Store] | None = None,
    _min_tokens: int = 0,
    **settings: Any,
) -> _Model:
    """Makes `model.generate` reload and store prefixes, and returns the same model. `model.tierkv` is its connector.

    `path` and `settings` are those of `KVStore`, or a URL and those of `connect`. docs/transformers.md has the rest.
    """
    base = bare_model(model, "wrap")
    for name, value in (("block_tokens", block_tokens), ("state_tokens", 1 if state_tokens is None else state_tokens)):
        if type(value) is not int or value < 1:
            raise ConfigError(f"{name} must be a whole number of at least 1, not {value!r}.")
    open_store = _open_store or store_opener(base, path, settings)
    if "tierkv" in vars(base):
        vars(base)["tierkv"].close()
    connector = Connector(base, tokenizer, allow_hooks, _min_tokens)
    connector._open(block_tokens, state_tokens, fingerprint, open_store)
    return model


class Connector:
    """Made by `wrap`. `store` is None if the model cannot be cached."""

    def __init__(self, model: Any, tokenizer: Any, allow_hooks: bool, _min_tokens: int = 0) -> None:
        self.store: Store | None = None
        self._min_tokens = _min_tokens
        self._model, self._tokenizer, self._allow_hooks = model, tokenizer, allow_hooks
        self._own_generate = vars(model).get("generate")
        self._refusal = "the model is a copy of a wrapped one. Wrap it too"
        self._warned: set[str] = set()
        self._local = threading.local()
        self._latest = Usage()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model must not generate with the original's weights, nor share its store.
        state = {"_model": self._model, "_own_generate": self._own_generate}
        return Connector, (torch.nn.Module(), None, False), state

    def _open(
        self, block_tokens: int, state_tokens: int | None, given: str | None, open_store: Callable[[Layout], Store]
    ) -> None:
        model = self._model
        try:
            self._engine = Engine(model)
            groups = self._engine.map.groups(
                block_tokens, state_tokens or block_tokens * (1 if self._engine.stepwise else 4)
            )
            self._fingerprinter = Fingerprinter(model, given)
            layout = Layout(self._fingerprinter.take().base, groups=groups)
        except UncacheableError as error:
            self._refusal = str(error)
            self._warn(f"generate runs uncached, because {error}")
        else:
            self.store = open_store(layout)
        model.generate, model.tierkv = self._generate, self

    def close(self) -> None:
        """Flushes and closes the store, and gives the model its own `generate` back."""
        attributes = vars(self._model)
        if attributes.get("tierkv") is self:
            del attributes["tierkv"], attributes["generate"]
            if self._own_generate:
                attributes["generate"] = self._own_generate
        if self.store:
            self.store.close()

    @property
    def last(self) -> Usage:
        """Of this thread's latest call of `generate`, or if it has made none, of any thread's."""
        usage: Usage = getattr(self._local, "usage", self._latest)
        return usage

    def _report(self, usage: Usage) -> None:
        self._local.usage = self._latest = usage

    def _warn(self, message: str, cause: str | None = None) -> None:
        if (cause or message) not in self._warned:
            self._warned.add(cause or message)
            warnings.warn(f"tierkv: {message.rstrip('.')}.", UncachedWarning, stacklevel=2)

    def _scope(self, tenant: str) -> tuple[Store, dict[str, Any]]:
        """Weights that changed since `wrap` enter the keys as an adapter does."""
        if self.store is None:
            raise UncacheableError(self._refusal)
        check_model_state(self._engine, self._allow_hooks)
        now = self._fingerprinter.take()
        unchanged = now == (self.store.layout.model, "")
        return self.store, {"tenant": tenant, "adapter": "" if unchanged else digest(*now).hex()}

    def _plain_generate(self, *args: Any, **kwargs: Any) -> Any:
        if self._own_generate:
            return self._own_generate(*args, **kwargs)
        return type(self._model).generate(self._model, *args, **kwargs)

    def _generate(self, *args: Any, **kwargs: Any) -> Any:
        options = Options.take_from(kwargs)
        try:
            store, scope = self._scope(options.tenant)
            request = read_request(self._engine, args, kwargs)
            run = self._start(store, request, scope, options)
        except Exception as error:  # Whatever went wrong, generating without a cache is still right.
            why = str(error) if isinstance(error, UncacheableError) else f"of {error!r}"
            self._warn(
                f"generate runs uncached, because {why}",
                None if isinstance(error, UncacheableError) else type(error).__name__,
            )
            self._report(Usage(uncached=why))
            run = None
        if run is None:
            return self._plain_generate(*args, **kwargs)
        hits = tuple(row.hit for row in run.rows)
        self._report(Usage(hits))
        processors = LogitsProcessorList([*(request.kwargs.get("logits_processor") or ()), run])
        try:
            output = self._plain_generate(**request.kwargs | {"cache": run.cache, "logits_processor": processors})
        finally:
            run.stop()
        self._report(Usage(hits, self._finish(store, run, scope, options)))
        return output

    def _start(self, store: Store, request: Request, scope: dict[str, Any], options: Options) -> Run:
        engine = self._engine
        if request.columns > engine.max_tokens:
            raise UncacheableError(f"past {engine.max_tokens:,} tokens {engine.past_max_tokens}")
        hints = {"priority": options.priority, "admission": "all" if options.pinned else None}
        run = Run(engine, store, request, scope, lambda: self._scope(options.tenant)[1], hints, self._min_tokens)
        with torch.no_grad():
            run.restore()
        return run

    def _finish(self, store: Store, run: Run, scope: dict[str, Any], options: Options) -> tuple[Pin, ...]:
        """The answer is already made, so nothing here may raise."""
        pins = []
        try:
            run.save()
            for row in run.rows if options.pinned else ():
                pins.append(options.pin(store, row.prompt[:-1], scope))
        except (PinError, ServiceError) as error:
            self._warn(f"a request's pin was refused: {error}", "pin")
        except Exception as error:
            self._warn(f"a request was not stored, because of {error!r}", f"store {type(error).__name__}")
        return tuple(pins)

    def _tokens(self, prompt: Any, tokenizer: Any = None) -> list[int]:
        is_chat = isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping)
        if isinstance(prompt, str) or is_chat:
            if (tokenizer := tokenizer or self._tokenizer) is None:
                raise InputError("A prompt given as text or messages needs a tokenizer. Pass one to wrap().")
            prompt = (tokenizer.apply_chat_template(prompt, return_dict=True) if is_chat else tokenizer(prompt))[
                "input_ids"
            ]
        return [int(token) for token in token_array(prompt).tolist()]

    @contextmanager
    def _cached(self, tenant: str) -> Iterator[tuple[Store, dict[str, Any]]]:
        try:
            yield self._scope(tenant)
        except UncacheableError as error:
            raise ConfigError(f"This model is not cached, because {error}.") from None

    def warm_up(
        self, prompts: Iterable[Any], expiry: Expiry | None = None, *, tenant: str = "", tier: str | None = None
    ) -> list[Pin]:
        """Prefills, stores and pins each prompt: text, chat messages or token ids. Safe to run at every start."""
        if isinstance(prompts, str):
            raise InputError("warm_up takes a list of prompts, not one text.")
        options, pins = Options(tenant, pinned=True, expiry=expiry, pin_tier=tier), []
        with self._cached(tenant) as (store, scope):
            for tokens in map(self._tokens, prompts):
                tokens = tokens[: len(tokens) - len(tokens) % store.layout.block_tokens] or tokens
                if tokens and store.lookup(tokens, **scope).tokens < len(tokens):
                    # A run leaves a prompt's last token alone, so it is given one more.
                    request = Request({}, [[*tokens, 0]], len(tokens) + 1, copies=1, beams=False, eos=set())
                    self._start(store, request, scope, options).prefill_and_save()
                pins.append(options.pin(store, tokens, scope))
        return pins

    def explain(self, prompt: Any, *, tenant: str = "", tokenizer: Any = None) -> Explanation:
        """Where a prompt's match stops and why. With a tokenizer, `text` shows the prompt from that point."""
        tokens = self._tokens(prompt, tokenizer)
        with self._cached(tenant) as (store, scope):
            explanation = store.explain(tokens, **scope)
        if (tokenizer := tokenizer or self._tokenizer) is None:
            return explanation
        shown = tokens[explanation.token :][: max(_SHOWN_TOKENS, store.layout.block_tokens)]
        return dataclasses.replace(explanation, text=tokenizer.decode(shown))

    def prefetch(self, prompt: Any, *, tenant: str = "", wait: bool = False) -> Hit:
        """`KVStore.prefetch`, under the adapters that are active now."""
        with self._cached(tenant) as (store, scope):
            return store.prefetch(self._tokens(prompt), wait=wait, **scope)

    def demote(self, prompt: Any, *, tenant: str = "", to: str | None = None) -> None:
        """`KVStore.demote`, under the adapters that are active now."""
        with self._cached(tenant) as (store, scope):
            store.demote(self._tokens(prompt), to=to, **scope)

    def delete(self, prompt: Any, *, tenant: str = "") -> int:
        """`KVStore.delete` of a prefix, under the adapters that are active now."""
        with self._cached(tenant) as (store, scope):
            return store.delete(self._tokens(prompt), **scope)
