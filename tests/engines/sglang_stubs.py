"""Import this before SGLang, on a machine with no GPU."""

import importlib.machinery
import sys

import torch._dynamo  # noqa: F401 (Torch and transformers must see what is absent before the stubs hide that.)
from sglang._platform_stubs import _MockModule
from transformers import AutoProcessor  # noqa: F401


class _Stubs:
    """SGLang imports these and runs neither here. Triton is huge, and torchvision needs a CUDA build of torch."""

    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in ("triton", "torchvision"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def create_module(self, spec):
        return _MockModule(spec.name)

    def exec_module(self, module):
        module.__version__ = "3.0.0"


sys.meta_path.append(_Stubs())
