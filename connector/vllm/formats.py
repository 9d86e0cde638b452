"""A layer's pages as tensors, and the part of a key that says what lies where inside them."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import get_kv_quant_mode

from tierkv.errors import ConfigError

# Fields of a cache spec that need no place in a key. Any other has one, unless it has its usual value.
_IN_THE_TENSORS = {"block_size", "num_kv_heads", "head_size", "dtype", "page_size_padded", "alignment"}
_IN_THE_GROUP = {"dcp_sharded", "max_tp_shards", "tp_replicated", "sliding_window", "attention_chunk_size"}
_NOT_OF_THE_BYTES = {
    "block_stride_alignment",
    "cache_role",
    "extra_retained_tokens",
    "is_index_group_leader",
    "mamba_cache_mode",
    "non_causal_multi_token_decode",
    "num_prefill_checkpoint_blocks",
    "num_speculative_blocks",
    "prefill_checkpoint_alignment",
    "topk_buffer_width",
}


def page_tensors(name: str, cache: Any, spec: Any) -> Iterator[torch.Tensor]:
    """A layer's tensors with vLLM's pages as their first dimension. A kernel may see each page as several."""
    tensors = list(cache) if isinstance(cache, list | tuple) else [cache]
    row_bytes, page_bytes = sum(tensor[0].nbytes for tensor in tensors), spec.real_page_size_bytes
    split = page_bytes // row_bytes
    if page_bytes % row_bytes or any(len(tensor) % split for tensor in tensors):
        raise ConfigError(
            f"tierkv does not know the page layout of {name}: its tensors are {[list(t.shape) for t in tensors]}, "
            f"and a page should take {page_bytes:,} bytes."
        )
    if len(tensors) == split == 1 and _may_use_its_padding(spec):
        cells = tensors[0].view(torch.uint8)  # In rows of one byte, since a block is padded to a row for each token.
        yield cells.as_strided((len(cells), spec.page_size_bytes, 1), (cells.stride(0), 1, 1))
        return
    for tensor in tensors:
        split_pages = tensor.unflatten(0, (-1, split))
        yield split_pages.transpose(1, 2) if tensor.ndim == 4 else split_pages


def _may_use_its_padding(spec: Any) -> bool:
    """vLLM may spread a compressed page's kernel blocks over its padding, past the view that a connector gets."""
    addresses_itself = spec.tokens_per_state > 1 or not getattr(spec, "uses_slot_mapping", True)
    is_padded = spec.page_size_bytes > spec.real_page_size_bytes
    return bool(is_padded and addresses_itself and spec.num_heads == 1 and not hasattr(spec, "shapes"))


def page_formats(config: Any, caches: dict[str, Any], specs: dict[str, Any]) -> str:
    """What the tensors do not show: which layers they are, what wrote them, and how it packs them."""
    modules = config.compilation_config.static_forward_context
    backends = {modules[name].get_attn_backend() for name in caches if hasattr(modules.get(name), "get_attn_backend")}
    words = [*sorted(f"{backend.__module__}.{backend.__qualname__}" for backend in backends), *specs]
    if all((cache[0] if isinstance(cache, list | tuple) else cache).is_cpu for cache in caches.values()):
        words.append(_processor_features())
    # Plain pages get nothing more, so they are shared between generations of GPU. One back end may pack by that.
    if any(packing := [_packing(config, spec) for spec in specs.values()]):
        words += [repr(packing), repr(tuple(current_platform.get_device_capability() or ()))]
    if any(hasattr(spec, "shapes") for spec in specs.values()):
        words.append(get_conv_state_layout())
    if envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT:
        words.append("shuffled")
    return " ".join(words)


def _packing(config: Any, spec: Any) -> list[tuple[str, Any]]:
    """Leaving out the usual values keeps a key the same when a later vLLM adds a field."""
    cache_dtype, model = config.cache_config.cache_dtype, config.model_config.hf_text_config
    widths = [getattr(model, name, None) for name in ("v_head_dim", "swa_v_head_dim")]
    from_the_configuration = {
        "head_size_v": [getattr(spec, "head_size", None), *widths],
        "kv_quant_mode": [get_kv_quant_mode(cache_dtype)],
        "cache_dtype_str": [cache_dtype],
    }
    return sorted(
        (field.name, getattr(spec, field.name))
        for field in dataclasses.fields(spec)
        if field.name not in _IN_THE_TENSORS | _IN_THE_GROUP | _NOT_OF_THE_BYTES
        and getattr(spec, field.name) not in (field.default, *from_the_configuration.get(field.name, ()))
    )


def _processor_features() -> str:
    """The CPU back end packs a page to suit the widest instructions that it finds."""
    with open("/proc/cpuinfo") as info:
        flags = next((line for line in info if line.startswith(("flags", "Features"))), "").split()
    return " ".join(sorted(flag for flag in flags if flag.startswith(("avx", "amx", "sve", "asimd", "bf16"))))
