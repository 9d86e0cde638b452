"""What a model's KV depends on: its code, its weights, its configuration and its active adapters."""

import json
import threading
import weakref
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers
from xxhash import xxh3_128

from tierkv.connector.transformers.refusal import UncacheableError
from tierkv.connector.transformers.rotary import short_tables
from tierkv.keys import digest

_SAMPLES = 32
_CHUNK_BYTES = 2**26
_IRRELEVANT = {
    "_name_or_path",
    "_commit_hash",
    "architectures",
    "base_model_name_or_path",
    "inference_mode",
    "peft_version",
    "revision",
    "transformers_version",
    "use_cache",
}
# The names under which PEFT keeps the module that it has wrapped.
_WRAPPED = ("base_layer", "original_module")


class Fingerprint(NamedTuple):
    base: str
    adapter: str  # Empty if none is active.


class _Hashed(NamedTuple):
    storage: "weakref.ref[torch.UntypedStorage]"  # An address alone could be reused by new weights.
    state: tuple[object, ...]
    value: bytes


@dataclass
class _Inventory:
    base: dict[str, torch.Tensor] = field(default_factory=dict)
    adapter: dict[str, torch.Tensor] = field(default_factory=dict)
    modules: list[str] = field(default_factory=list)
    adapter_state: list[object] = field(default_factory=list)
    active: set[str] = field(default_factory=set)


def _own_tensors(module: torch.nn.Module, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    for table in (module._parameters, module._buffers | short_tables(module)):
        yield from ((prefix + name, tensor) for name, tensor in table.items() if tensor is not None)


def _take_stock(module: torch.nn.Module, prefix: str, found: _Inventory, known: set[str]) -> None:
    """Sorts the tensors into the base model's, under their names without PEFT, and the active adapters'."""
    wrapped = next((name for name in _WRAPPED if name in module._modules), None)
    if not wrapped or not hasattr(module, "active_adapters"):
        found.modules.append(prefix + type(module).__name__)
        found.base.update(_own_tensors(module, prefix))
        for name, child in module._modules.items():
            if child is not None:
                _take_stock(child, f"{prefix}{name}.", found, known)
        return
    layer: Any = module
    _take_stock(getattr(module, wrapped), prefix, found, known)
    merged = list(getattr(layer, "merged_adapters", ()))
    active = merged + ([] if layer.disable_adapters else list(layer.active_adapters))
    owners = {
        name: (tensor, known.intersection(name.split(".")[1:]))
        for path, child in module.named_modules()
        if path.partition(".")[0] != wrapped
        for name, tensor in _own_tensors(child, f"{path}.")
    }
    own = {prefix + name: tensor for name, (tensor, of) in owners.items() if not of or of.intersection(active)}
    if active and (own or not owners):
        scaling = getattr(layer, "scaling", None)
        scaling = [scaling.get(name) for name in active] if isinstance(scaling, dict) else scaling
        found.adapter_state.append((prefix, active, merged, bool(layer.disable_adapters), scaling))
        found.adapter |= own
        found.active.update(active)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if key not in _IRRELEVANT}
    return sorted(map(str, value)) if isinstance(value, set) else value


def _to_json(value: Any) -> str:
    return json.dumps(_plain(value), sort_keys=True, default=str)


class Fingerprinter:
    """Hashes every byte of every weight once, and again only when it may have changed.

    Torch counts in-place writes to a tensor, but not those through `.data`, which is how adapters are merged. A
    sample of each tensor is compared too, and catches any such write that is not confined to a part of it.

    A `given` fingerprint stands for the base weights as they first were. One that changes later is hashed.
    """

    def __init__(self, model: Any, given: str | None) -> None:
        self._model = model
        self._given = given
        self._hashed: dict[str, _Hashed] = {}
        self._opaque: dict[str, weakref.ref[torch.Tensor]] = {}
        self._first = True
        self._lock = threading.Lock()

    def take(self) -> Fingerprint:
        model, found = self._model, _Inventory()
        configs = getattr(model, "peft_config", {})
        _take_stock(model, "", found, set(configs))
        with self._lock:
            vouched = found.base.keys() if self._given and self._first else ()
            hashes = self._hash(found.base | found.adapter, vouched)
            self._first = False
        config = _to_json(model.config.to_dict())
        weights = b"".join(hashes[name] for name in sorted(found.base))
        # A release may change what a model's cache holds, and keep its shape.
        code = " ".join([transformers.__version__, str(model.config._attn_implementation), *sorted(found.modules)])
        base = digest(code, config, self._given or "", weights).hex()
        if not found.active:
            return Fingerprint(base, "")
        settings = _to_json({name: configs[name].to_dict() for name in found.active if name in configs})
        weights = b"".join(hashes[name] for name in sorted(found.adapter))
        return Fingerprint(base, digest(settings, repr(found.adapter_state), weights).hex())

    def _hash(self, tensors: dict[str, torch.Tensor], vouched: Container[str]) -> dict[str, bytes]:
        """A weight that the given fingerprint vouches for is not read, and its name stands for its hash."""
        readable = {}
        for name, tensor in tensors.items():
            if type(tensor) in (torch.Tensor, torch.nn.Parameter) and not (tensor.is_meta or tensor.is_sparse):
                readable[name] = tensor
            elif name in vouched:
                self._opaque[name] = weakref.ref(tensor)
            else:
                self._check_opaque(name, tensor)
        samples, hashed = _samples(readable), {}
        for name, tensor in readable.items():
            storage = tensor.untyped_storage()
            state = (tensor.data_ptr(), tensor.shape, tensor.is_inference() or tensor._version, samples[name])
            entry = self._hashed.get(name)
            if entry is None or entry.state != state or entry.storage() is not storage:
                value = name.encode() if name in vouched else _hash_tensor(name, tensor)
                entry = _Hashed(weakref.ref(storage), state, value)
            hashed[name] = entry
        self._hashed = hashed
        return {name: hashed[name].value if name in hashed else name.encode() for name in tensors}

    def _check_opaque(self, name: str, tensor: torch.Tensor) -> None:
        if not self._given:
            raise UncacheableError(
                f"its weight {name} is quantised or offloaded, and cannot be hashed. "
                "Give wrap() a fingerprint that changes whenever the weights do"
            )
        # An offloaded weight gets a new placeholder on every pass.
        if name not in self._opaque or not (tensor.is_meta or self._opaque[name]() is tensor):
            raise UncacheableError(f"its weight {name} has changed since it was wrapped, and cannot be hashed")


@torch.no_grad()
def _samples(tensors: dict[str, torch.Tensor]) -> dict[str, bytes]:
    """Elements spread evenly over each tensor, fetched with one copy for each device and dtype."""
    views: dict[tuple[torch.device, torch.dtype], dict[str, torch.Tensor]] = {}
    for name, tensor in tensors.items():
        run = tensor if tensor.is_contiguous() else tensor.contiguous()
        stride = run.numel() // _SAMPLES | 1
        views.setdefault((run.device, run.dtype), {})[name] = run.as_strided([run.numel() // stride], [stride])
    samples = {}
    for group in views.values():
        data, start = torch.cat(list(group.values())).cpu().view(torch.uint8).numpy().tobytes(), 0
        for name, view in group.items():
            samples[name] = data[start : (start := start + view.nbytes)]
    return samples


def _hash_tensor(name: str, tensor: torch.Tensor) -> bytes:
    hasher = xxh3_128(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
    for chunk in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_CHUNK_BYTES):
        hasher.update(chunk.cpu().numpy().data)
    return hasher.digest()
