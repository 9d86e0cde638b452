import os
from functools import partial

import lmdb
import pytest
import torch

from tests.support.clocks import HandClock
from tests.support.rigs import CpuRig, CudaRig, LateRig

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["DO_NOT_TRACK"] = "1"
# Only a power cut can tell, and tests/torture makes those in processes of its own. It saves minutes of waiting.
lmdb.open = partial(lmdb.open, sync=False)

_RIGS = {"cpu": CpuRig, "late": LateRig, "cuda": CudaRig}
_CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


def _rig(name):
    rig = _RIGS[name]()
    yield rig
    rig.finish()


@pytest.fixture(params=["cpu", "late", _CUDA])
def rig(request):
    yield from _rig(request.param)


@pytest.fixture(params=["late", _CUDA])
def gpu_rig(request):
    yield from _rig(request.param)


@pytest.fixture
def late():
    yield from _rig("late")


@pytest.fixture
def cpu():
    yield from _rig("cpu")


@pytest.fixture
def clock():
    return HandClock()
