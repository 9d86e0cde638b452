"""Hands one rank's pages to a `PagedWorker`."""

from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.platforms import current_platform

from tierkv.connector.vllm.config import check_engine, layer_specs
from tierkv.connector.vllm.messages import Hello
from tierkv.errors import ConfigError
from tierkv.paged import PagedWorker


def _pages(name: str, cache: Any, spec: Any) -> Iterator[torch.Tensor]:
    """A layer's tensors with vLLM's pages as their first dimension. A kernel may see each page as several."""
    tensors = list(cache) if isinstance(cache, list | tuple) else [cache]
    row_bytes, page_bytes = sum(tensor[0].nbytes for tensor in tensors), spec.real_page_size_bytes
    split = page_bytes // row_bytes
    if page_bytes % row_bytes or any(len(tensor) % split for tensor in tensors):
        raise ConfigError(
            f"tierkv does not know the page layout of {name}: its tensors are {[list(t.shape) for t in tensors]}, "
            f"and a page should take {page_bytes:,} bytes."
        )
    for tensor in tensors:
        split_pages = tensor.unflatten(0, (-1, split))
        yield split_pages.transpose(1, 2) if tensor.ndim == 4 else split_pages


def register(config: Any, cache_config: Any, caches: dict[str, Any]) -> tuple[PagedWorker, Hello]:
    """Layers that read another's pages have no spec of their own, and so are copied once."""
    check_engine(config)  # Again, now that the model's layers are sure to exist.
    layers = [
        [tensor for name, spec in layer_specs(group).items() for tensor in _pages(name, caches[name], spec)]
        for group in cache_config.kv_cache_groups
    ]
    worker = PagedWorker(layers)
    # Back ends differ in what they keep where inside a page, even where its shape is the same.
    modules = config.compilation_config.static_forward_context
    backends = {modules[name].get_attn_backend() for name in caches if hasattr(modules.get(name), "get_attn_backend")}
    names = sorted(f"{backend.__module__}.{backend.__qualname__}" for backend in backends)
    names += [name for group in cache_config.kv_cache_groups for name in layer_specs(group)]
    if all(tensor.is_cpu for group in layers for tensor in group):
        names.append(_processor_features())
    specs = [spec for group in cache_config.kv_cache_groups for spec in layer_specs(group).values()]
    return worker, Hello(worker.shard, " ".join(names + _inner_formats(specs)))


def _inner_formats(specs: list[Any]) -> list[str]:
    """What lies where in pages whose tensors do not show it: recurrent states, and KV that a back end packs.

    One back end may pack by the generation of the GPU. Plain pages get nothing here, and so keep their keys.
    """
    states = [spec for spec in specs if hasattr(spec, "shapes")]
    packed = [spec for spec in specs if getattr(spec, "state_content_bytes", None)]
    formats = [repr(spec) for spec in (*states, *packed)]
    if formats:
        formats += [repr(current_platform.get_device_capability()), repr(envs.VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT)]
    return [*formats, get_conv_state_layout()] if states else formats


def _processor_features() -> str:
    """The CPU back end packs a page to suit the widest instructions that it finds."""
    with open("/proc/cpuinfo") as info:
        flags = next((line for line in info if line.startswith(("flags", "Features"))), "").split()
    return " ".join(sorted(flag for flag in flags if flag.startswith(("avx", "amx", "sve", "asimd", "bf16"))))
