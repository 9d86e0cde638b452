"""What a worker reads from the model itself: which ranks hold equal KV, and whether the weights have changed."""

import logging
from typing import Any

import torch
from vllm.model_executor.layers.linear import QKVParallelLinear
from xxhash import xxh3_128

_log = logging.getLogger("tierkv")
_ROW_BYTES = 2**16


def _models(runner: Any) -> list[torch.nn.Module]:
    found = [getattr(runner, name)() for name in ("get_model", "get_draft_model") if hasattr(runner, name)]
    return [model for model in found if hasattr(model, "modules")]


def _modules(runner: Any) -> list[torch.nn.Module]:
    return [module for model in _models(runner) for module in model.modules()]


def equal_ranks(config: Any, runner: Any, specs: dict[str, Any]) -> dict[str, int]:
    """For each layer, how many consecutive tensor-parallel ranks hold equal pages. In doubt it is 1."""
    ranks, context = config.parallel_config.tensor_parallel_size, config.parallel_config.decode_context_parallel_size
    head_copies = _head_copies(runner, ranks)

    def copies(name: str, spec: Any) -> int:
        if spec.dcp_sharded and context > 1:
            return 1
        if getattr(spec, "tp_replicated", False):
            return int(ranks)
        if shards := getattr(spec, "max_tp_shards", None):
            return int(ranks // shards if ranks % shards == 0 else 1)
        return head_copies.get(name, 1) if getattr(spec, "num_kv_heads", 0) == 1 else 1

    return {name: copies(name, spec) for name, spec in specs.items()}


def _head_copies(runner: Any, ranks: int) -> dict[str, int]:
    """With fewer KV heads than ranks, the projection beside an attention layer gives each head to several ranks."""
    found = {}
    for module in _modules(runner):
        children = [getattr(child, "base_layer", child) for child in module.children()]  # LoRA wraps a projection.
        projections = [child for child in children if isinstance(child, QKVParallelLinear)]
        layers = [child for child in children if hasattr(child, "get_attn_backend")]
        if len(projections) == len(layers) == 1 and projections[0].tp_size == ranks:
            found[getattr(layers[0], "layer_name", "")] = projections[0].num_kv_head_replicas
    return found


def weights_checksum(runner: Any) -> str | None:
    """Of this rank's weights as they are in memory. None if they cannot all be read.

    The device adds up each 64 KiB, which takes it one pass over the weights, and the host hashes the sums.
    """
    tensors = [
        (name, tensor)
        for model in _models(runner)
        for name, tensor in (*model.named_parameters(), *(b for b in model.named_buffers() if b[0].endswith("scale")))
    ]
    # The CPU back end hands a weight over to its matrix library, and leaves an empty one.
    if not tensors or any(name.endswith("weight") and not tensor.numel() for name, tensor in tensors):
        return None
    # Some back ends for experts keep theirs in a form of their own.
    experts = [module.w13_weight for module in _modules(runner) if hasattr(module, "w13_weight")]
    if not all(isinstance(weight, torch.nn.Parameter) for weight in experts):
        return None
    hasher = xxh3_128()
    try:
        for storage in {(t.device, t.untyped_storage().data_ptr()): t.untyped_storage() for _, t in tensors}.values():
            data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            whole = len(data) - len(data) % _ROW_BYTES
            hasher.update(data[:whole].view(torch.int64).view(-1, _ROW_BYTES // 8).sum(1).cpu().numpy().tobytes())
            hasher.update(data[whole:].cpu().numpy().tobytes())
    except Exception as error:
        _log.warning("The weights cannot be read, so after a sleep this engine will share no blocks: %r", error)
        return None
    return hasher.hexdigest()
