"""Reads a call of `generate`, and refuses what a cache could change the result of."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationMixin

from tierkv.connector.transformers.probe import Engine
from tierkv.connector.transformers.refusal import UncacheableError

_SIGNATURE = inspect.signature(GenerationMixin.generate)
_MODES = {"greedy_search", "sample", "beam_search", "beam_sample"}
_HARMLESS_INPUTS = {"input_ids", "attention_mask", "logits_to_keep", "tokenizer"}
_UNSAFE_SETTINGS = ("output_attentions", "output_hidden_states", "token_healing", "is_assistant")


@dataclass(frozen=True)
class Request:
    """`kwargs` is the call with every argument by name. `copies` counts the beams or samples of each prompt."""

    kwargs: dict[str, Any]
    prompts: list[list[int]]
    columns: int
    copies: int
    beams: bool
    eos: set[int]


def read_request(engine: Engine, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
    named = dict(_SIGNATURE.bind(engine.model, *args, **kwargs).arguments)
    del named["self"]
    extra = named.pop("kwargs", {})
    for name in ("assistant_model", "custom_generate", "synced_gpus"):
        if named.get(name) not in (None, False):
            raise UncacheableError(f"it uses {name}")
    config, inputs = engine.model._prepare_generation_config(named.get("generation_config"), **extra)
    _check_settings(config, inputs)
    ids = named["inputs"] if named.get("inputs") is not None else inputs.get("input_ids")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
        raise UncacheableError("its prompt is not a batch of token ids")
    eos = _ids(config.eos_token_id)
    pads = _padding(ids, inputs.get("attention_mask"), _ids(config.pad_token_id) - eos)
    if any(pads) and not engine.takes_padding:
        raise UncacheableError("its batch is padded, and this model's KV depends on the padding")
    if engine.map.states and 0 < min(pads) == ids.shape[1] - 1:
        raise UncacheableError("each prompt is a single token after padding, so no state stands for the padding")
    if engine.stepwise and config.prefill_chunk_size:
        raise UncacheableError("it sets prefill_chunk_size, and this model forgets its state between chunks")
    call = named | {name: value for name, value in extra.items() if value is not None or name not in inputs}
    if config.cache_implementation == "dynamic":
        call["cache_implementation"] = None
    if not engine.needs_mask:
        call["attention_mask"] = torch.ones_like(ids)
    prompts = [row[pad:] for row, pad in zip(ids.tolist(), pads, strict=True)]
    copies = max(config.num_beams, config.num_return_sequences)
    return Request(call, prompts, ids.shape[1], copies, config.num_beams > 1, eos)


def _check_settings(config: Any, inputs: dict[str, Any]) -> None:
    for name in _UNSAFE_SETTINGS:
        if getattr(config, name, None):
            raise UncacheableError(f"it sets {name}")
    if config.use_cache is False:
        raise UncacheableError("use_cache is False")
    if config.cache_implementation not in (None, "dynamic"):
        raise UncacheableError(f"it asks for a {config.cache_implementation} cache")
    if (mode := config.get_generation_mode().value) not in _MODES:
        raise UncacheableError(f"it uses {mode}")
    if unknown := sorted(name for name, value in inputs.items() if value is not None and name not in _HARMLESS_INPUTS):
        raise UncacheableError(f"it passes {', '.join(unknown)}, which the cache's keys do not cover")


def _ids(value: Any) -> set[int]:
    return set() if value is None else set(torch.as_tensor(value).flatten().tolist())


def _padding(ids: torch.Tensor, mask: Any, pad_ids: set[int]) -> list[int]:
    """How many columns of padding each row starts with. With no mask, transformers masks the pad token."""
    if mask is None:
        mask = ids != min(pad_ids) if pad_ids else torch.ones_like(ids)
    if not isinstance(mask, torch.Tensor) or mask.shape != ids.shape:
        raise UncacheableError("its attention mask does not have the shape of its prompt")
    pads = (mask == 0).sum(dim=1)
    left_padded = torch.arange(ids.shape[1], device=mask.device) >= pads[:, None]
    if not (mask == left_padded).all() or not left_padded[:, -1].all():
        raise UncacheableError("its attention mask is not padding on the left")
    return [int(pad) for pad in pads.tolist()]


def check_model_state(engine: Engine, allow_hooks: bool) -> None:
    """Refuses a model whose KV, just now, is not a function of its weights and the tokens."""
    model = engine.model
    engine.check_unchanged()
    if torch.is_autocast_enabled(model.device.type):
        raise UncacheableError("autocast is on")
    owner = getattr(model.prepare_inputs_for_generation, "__self__", None)
    if owner is not model and getattr(getattr(owner, "active_peft_config", None), "is_prompt_learning", True):
        raise UncacheableError("something else prepares its inputs, as prompt and prefix tuning do")
    outer = (model, model.get_output_embeddings())
    for module in model.modules():
        if module.training and (module is model or (isinstance(module, torch.nn.Dropout) and module.p)):
            raise UncacheableError("the model is in training mode. Call model.eval()")
        if (module._forward_hooks or module._forward_pre_hooks) and module not in outer:
            for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
                _check_hook(hook, allow_hooks)
        if "forward" in vars(module) and not (allow_hooks or module in outer or _runs_own_forward(module)):
            raise UncacheableError(
                f"a {type(module).__name__} in it has a replaced forward method. "
                "If that changes nothing, give wrap() allow_hooks=True"
            )
    everywhere = torch.nn.modules.module
    for hook in (*everywhere._global_forward_hooks.values(), *everywhere._global_forward_pre_hooks.values()):
        _check_hook(hook, allow_hooks)


def _runs_own_forward(module: Any) -> bool:
    """Looks through what accelerate puts round a method to move tensors, and through `torch.compile`."""
    forward = module.forward
    if getattr(getattr(forward, "func", None), "__globals__", {}).get("__name__") == "accelerate.hooks":
        forward = module._old_forward
    forward = getattr(forward, "_torchdynamo_orig_callable", forward)
    return "_orig_mod" in module._modules or getattr(forward, "__func__", None) is type(module).forward


def _check_hook(hook: Any, allow_hooks: bool) -> None:
    package = str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0]
    if package == "peft":
        raise UncacheableError("its adapters are chosen row by row or token by token")
    if package != "transformers" and not allow_hooks:
        raise UncacheableError("the model has forward hooks. If they change nothing, give wrap() allow_hooks=True")
