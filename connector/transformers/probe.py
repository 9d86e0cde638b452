"""Finds out, by running it on a few tokens, whether a model can go on from a cache that we have rebuilt."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import DynamicCache, GenerationMixin
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled

from tierkv.connector.transformers.cache_map import CacheMap
from tierkv.connector.transformers.refusal import UncacheableError
from tierkv.connector.transformers.rotary import short_lengths
from tierkv.connector.transformers.workspace import Workspace
from tierkv.errors import ConfigError

_OLDEST = (5, 25)
_HEAD, _TAIL = list(range(10, 15)), list(range(15, 18))
_WINDOW_MASKS = ("create_sliding_window_causal_mask", "create_chunked_causal_mask")


def check_release(caller: str) -> None:
    """An engine's environment may have an older one, whose caches have other names and fields."""
    if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
        raise ConfigError(
            f"{caller} needs transformers {_OLDEST[0]}.{_OLDEST[1]} or later, and this is {transformers.__version__}. "
            "In a clone of tierkv, run: pip install '.[transformers]'"
        )


def bare_model(model: Any, caller: str) -> Any:
    """The model inside PEFT's or `torch.compile`'s wrapper."""
    check_release(caller)
    base = model.get_base_model() if hasattr(model, "get_base_model") else getattr(model, "_orig_mod", model)
    if not isinstance(base, GenerationMixin):
        raise ConfigError(f"{caller} needs a transformers model that can generate, not a {type(model).__name__}.")
    return base


class Engine:
    """A model that has passed the probe.

    `stepwise` is true of models, such as the first Mamba, that start each pass over several tokens from an empty
    state without a word. From a cache they go on one token at a time.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.config = model.config.get_text_config(decoder=True)
        self.placement = (model.device, model.dtype)
        self.arguments = inspect.signature(model.forward).parameters
        self.stepwise = False
        self._check_declarations()
        try:
            with _evaluating(model):
                self._probe()
        except UncacheableError:
            raise
        except Exception as error:
            raise UncacheableError(f"a trial run with a cache failed: {error!r}") from error
        self._cache_layers = _cache_layers(self.config)
        self.max_tokens, self.past_max_tokens = min(self._length_limits())
        lends = self.map.is_plain and model.device.type == "cpu"
        token_bytes = self.map.groups(1, 1)[0].block_bytes if lends else 0
        self.workspace = Workspace(token_bytes * (getattr(self.config, "max_position_embeddings", None) or 0))

    def _check_declarations(self) -> None:
        model = self.model
        if model.config.is_encoder_decoder:
            raise UncacheableError("it is an encoder-decoder model, whose KV depends on the whole input")
        _check_causal(self.config)
        if type(model).generate is not GenerationMixin.generate or "generate" in vars(model):
            raise UncacheableError("it has a generate method of its own")
        if (model.tp_size or 1) > 1 or hasattr(model, "_is_fsdp_managed_module") or is_deepspeed_zero3_enabled():
            raise UncacheableError("it is sharded over several processes, which would have to agree on every hit")
        if not {"cache", "attention_mask"} <= self.arguments.keys():
            raise UncacheableError("its forward method takes no cache or no attention mask")
        if any(hasattr(module, "rope_deltas") for module in model.modules()):
            raise UncacheableError("its positions depend on state that it keeps outside the cache")

    def check_unchanged(self) -> None:
        """Refuses a model of which the probe's findings no longer hold."""
        if (self.model.device, self.model.dtype) != self.placement:
            raise UncacheableError("the model has changed device or dtype since it was wrapped. Wrap it again")
        if _cache_layers(self.config) != self._cache_layers:
            raise UncacheableError("the model's layers have changed since it was wrapped. Wrap it again")
        _check_causal(self.config)

    def _length_limits(self) -> Iterator[tuple[float, str]]:
        """Lengths past which a token's KV depends on more than the tokens up to it, each with its cause."""
        yield float("inf"), ""
        rescales = "this model's rotary embedding changes with the length"
        yield from ((length, rescales) for length in short_lengths(self.model, self.config))
        # Any `sliding_window` in a configuration makes the cache forget, whether or not the model's code masks it. A
        # trial run would have to be as long as the window.
        sources = {sys.modules.get(kind.__module__) for module in self.model.modules() for kind in type(module).__mro__}
        if not any(hasattr(source, name) for source in sources for name in _WINDOW_MASKS):
            forgets = "this model's cache drops tokens that its attention mask does not hide"
            yield from ((bundle.window, forgets) for bundle in self.map.bundles if bundle.window)

    @torch.no_grad()
    def feed(self, cache: Any, tokens: Sequence[int]) -> torch.Tensor:
        """Adds at least one token to the cache of one row, and returns the last logits."""
        options: dict[str, Any] = {"logits_to_keep": 1} if "logits_to_keep" in self.arguments else {}
        size = 1 if self.stepwise and cache.get_seq_length() else len(tokens)
        for start in range(0, len(tokens), size):
            ids = torch.tensor([tokens[start : start + size]], device=self.model.device)
            if "position_ids" in self.arguments:
                options["position_ids"] = torch.arange(ids.shape[1], device=ids.device)[None] + cache.get_seq_length()
            output = self.model(input_ids=ids, cache=cache, use_cache=True, return_dict=True, **options)
        if output.cache is not cache:
            raise UncacheableError("it replaces the cache that it is given")
        logits: torch.Tensor = output.logits[0, -1]
        return logits.float()

    def _probe(self) -> None:
        cache = DynamicCache(config=self.config)
        self.feed(cache, _HEAD)
        self.map = CacheMap(self.config, cache, len(_HEAD))
        saved = self.map.read(cache)
        if self._ignores_state(saved):
            self.stepwise = True
            if self._ignores_state(saved):
                raise UncacheableError("it does not go on from the recurrent state in its cache")
        tail = _TAIL[:1] if self.stepwise else _TAIL
        whole = self.feed(DynamicCache(config=self.config), _HEAD + tail)
        if not self._resumes(saved, tail, whole, pad=0):
            raise UncacheableError("it gives other logits from a reloaded cache than from the whole prompt")
        # With no attention the padding is all behind the state, and the mask has nothing left to hide.
        self.needs_mask = len(self.map.states) < len(self.map.bundles)
        counts_columns = "position_ids" not in self.arguments or getattr(self.config, "attention_chunk_size", None)
        self.takes_padding = not self.needs_mask or (not counts_columns and self._resumes(saved, tail, whole, pad=2))

    @torch.no_grad()
    def _resumes(self, saved: list[torch.Tensor], tail: list[int], whole: torch.Tensor, pad: int) -> bool:
        """Takes the first step as `generate` would. Rounding differs with the split, so only gross faults show."""
        model = self.model
        ids = torch.tensor([[0] * pad + _HEAD + tail], device=model.device)
        positions = torch.arange(-pad, ids.shape[1] - pad, device=model.device)[None]
        inputs = type(model).prepare_inputs_for_generation(
            model,
            ids,
            next_sequence_length=len(tail),
            cache=self.map.build([saved], pad + len(_HEAD)),
            attention_mask=(positions >= 0).long() if pad else None,
            is_first_iteration=True,
            use_cache=True,
            **({"position_ids": positions.clamp(min=0)} if "position_ids" in self.arguments else {}),
        )
        logits = model(**inputs, return_dict=True).logits[0, -1].float()
        return bool((logits - whole).norm() <= (0.01 if model.dtype == torch.float32 else 0.25) * whole.norm())

    def _ignores_state(self, saved: list[torch.Tensor]) -> bool:
        """A NaN in a state that is read must reach the logits, whatever the weights and the precision."""
        for spoilt in self.map.states:
            row = [t * torch.nan if b is spoilt else t for b, t in zip(self.map.bundles, saved, strict=True)]
            if not self.feed(self.map.build([row], len(_HEAD)), _TAIL[:2]).isnan().any():
                return True
        return False


def _check_causal(config: Any) -> None:
    bidirectional = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    if bidirectional or getattr(config, "is_causal", True) is False:
        raise UncacheableError("its attention is not causal")


def _cache_layers(config: Any) -> list[tuple[type, int | None]]:
    return [(type(layer), getattr(layer, "sliding_window", None)) for layer in DynamicCache(config=config).layers]


@contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True
