"""Builds vLLM 0.35's own model for a GPU that is not there, with no weights, and asks it for its cache groups.

The compiled kernels, the CUDA libraries and the ranks' process groups are stood in for. The models, the choice of an
attention back end, the pages' specs and their grouping are vLLM's. Importing this changes the process for good.
"""

import functools
import gc
import importlib
import json
import os
import re
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

_KERNELS = re.compile(r"vllm\.(.*\.)?_\w*C(_\w+)?$|(torchvision|flashinfer|cutlass|cuda|quack|deep_gemm)(\.|$)")
_CACHED = type(functools.cache(len))
_gpu = SimpleNamespace(major=9, minor=0, multi_processor_count=132, name="absent", total_memory=2**37)


class _Kernels:
    def find_spec(self, name, *_):
        return ModuleSpec(name, self, is_package=True) if _KERNELS.match(name) else None

    def create_module(self, spec):
        return MagicMock(__path__=[], __spec__=spec, __version__="99.0")

    def exec_module(self, module):
        pass


class _NothingAllocated(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        on_gpu = kwargs and str(kwargs.get("device")).startswith("cuda")
        return function(*args, **kwargs | {"device": "meta"} if on_gpu else kwargs or {})


def _refuse_the_network(event, _):
    if event in ("socket.getaddrinfo", "socket.connect"):
        raise OSError("Building a model needs no network.")


def _stand_in_for_a_gpu():
    os.environ["VLLM_HAS_FLASHINFER_CUBIN"] = "1"  # Else vLLM asks NVIDIA's server whether it has the kernels.
    sys.addaudithook(_refuse_the_network)
    importlib.import_module("xgrammar")  # Both must see what is really installed.
    importlib.import_module("transformers.utils").is_torchvision_available()
    sys.meta_path.insert(0, _Kernels())
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = MagicMock
    torch.cuda.get_device_properties = lambda device=None: _gpu
    torch.cuda.get_device_capability = lambda device=None: (_gpu.major, _gpu.minor)
    import vllm.platforms
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class Absent(NonNvmlCudaPlatform):
        device_type = "meta"
        current_device = classmethod(lambda cls: "meta")
        get_device_name = classmethod(lambda cls, device_id=0: _gpu.name)
        device_count = classmethod(lambda cls: 16)
        import_kernels = classmethod(lambda cls: None)

    vllm.platforms.current_platform = Absent()
    for name in ("vllm._custom_ops", "vllm._cpu_ops"):
        importlib.import_module(name)
    torch.ops._C = torch.ops._moe_C = MagicMock()
    torch.ops._flashkda_C = SimpleNamespace(get_workspace_size=lambda *_: 0)
    torch.accelerator.current_device_index = torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda: 0
    importlib.import_module("vllm.model_executor.layers.attention.mla_attention").allocate_shardq_buffers = MagicMock()
    importlib.import_module("vllm.v1.attention.backends.flashinfer")._get_multi_ctas_kv_counter_buffer = MagicMock()
    importlib.import_module("vllm.v1.worker.workspace").init_workspace_manager(torch.device("meta"))
    importlib.import_module("vllm.triton_utils").triton.Config = lambda *_, **given: MagicMock(**given)
    importlib.import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()


_stand_in_for_a_gpu()


def build(folder, described, ranks=1, kv_dtype="auto", generation=9):
    """Returns vLLM's configuration, the first rank's model, and its cache groups."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.platforms import current_platform
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.attention.backends.utils import resolve_kv_cache_layout
    from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
    from vllm.v1.worker.worker_base import WorkerBase

    if _gpu.major != generation:
        _gpu.major = generation
        for cached in gc.get_objects():
            if (
                type(cached) is _CACHED
                and str(cached.__module__).startswith("vllm.")
                and "envs" not in cached.__module__
            ):
                cached.cache_clear()
    (folder / "config.json").write_text(json.dumps(described))
    options = {"tensor_parallel_size": ranks, "kv_cache_dtype": kv_dtype, "max_model_len": 4096, "enforce_eager": True}
    options |= {"skip_tokenizer_init": True, "enable_prefix_caching": True, "language_model_only": True}
    config = EngineArgs(model=str(folder), **options).create_engine_config()
    for name in ("_PP", "_DP", "_DCP", "_PCP", "_WORLD", "_TP", "_EP"):
        size = ranks if name in ("_TP", "_EP") else 1
        setattr(parallel_state, name, MagicMock(world_size=size, rank=0, rank_in_group=0))
    with _NothingAllocated(), set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        with torch.device("meta"):
            model = initialize_model(config)
        current_platform.update_block_size_for_backend(config)
        layers = get_kv_cache_layer_configs(config)
        layouts = WorkerBase.get_supported_kv_cache_layouts(SimpleNamespace(vllm_config=config))
        resolve_kv_cache_layout(config, [layouts], layers.values())
        return config, model, get_global_kv_cache_groups(config, [layers])
