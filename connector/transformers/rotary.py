"""Rotary embeddings that swap their table for a long sequence: LongRoPE and dynamic scaling.

Only sequences that use the short table are cached, so that table stands for the model whichever is in place.
"""

from collections.abc import Iterator
from typing import Any

import torch


def short_lengths(model: Any, text_config: Any) -> Iterator[int]:
    """For each embedding that changes with the length, the most tokens for which it does not."""
    for config in (text_config, *(module.config for module in model.modules() if short_tables(module))):
        rope = getattr(config, "rope_parameters", None) or {}
        for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):
            kind = str(parameters.get("rope_type"))
            # PhiMoE swaps its scale at LongRoPE's length under any kind of scaling.
            if kind == "longrope" or (kind != "default" and "long_mscale" in parameters):
                yield parameters["original_max_position_embeddings"]
            if "dynamic" in kind:
                yield config.max_position_embeddings - 1


def short_tables(module: Any) -> dict[str, torch.Tensor]:
    """By the name of each buffer that is swapped, the table that the next short pass will find in it."""
    kinds = vars(module).get("rope_type")
    if not kinds or not hasattr(module, "config"):
        return {}
    tables = {}
    for prefix, kind in [(f"{layer}_", kinds[layer]) for layer in kinds] if isinstance(kinds, dict) else [("", kinds)]:
        now, short = (module._buffers.get(prefix + name) for name in ("inv_freq", "original_inv_freq"))
        if now is None or short is None:
            continue
        if kind == "longrope" or ("dynamic" in kind and (_has_grown(module, prefix) or _is_same(now, short))):
            tables[f"{prefix}inv_freq"] = short
    return tables


def _has_grown(module: Any, prefix: str) -> bool:
    """Dynamic scaling puts the short table back only then. Until then, one that the user has edited stays in use."""
    length = getattr(module, f"{prefix}max_seq_len_cached", module.max_seq_len_cached)
    return bool(length > module.original_max_seq_len)


def _is_same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.device == other.device and not one.is_meta and torch.equal(one, other)
