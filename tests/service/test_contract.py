"""The store's contract suite, through `tierkv.connect`."""

import contextlib

import pytest

from tests.store import test_contract
from tests.support.rigs import CpuRig
from tests.support.service import serving

# The one test left out moves blocks between a GPU tier and its caller's device, which no client can.
globals().update(
    (name, test)
    for name, test in vars(test_contract).items()
    if name.startswith("test_") and "gpu_rig" not in test.__code__.co_varnames
)


class ServiceRig(CpuRig):
    """Each store has a service of its own, which closes with it."""

    def open(self, layout, path=None, **settings):
        stack = contextlib.ExitStack()
        service = stack.enter_context(serving(path=path, **settings))
        store = service.connect(layout)
        store._core, real_close = service.hub.core, store.close

        def close(timeout=None):
            store._core, store.close = None, real_close
            stack.close()

        store.close = close
        self.stores.append(store)
        self.poison_free_pages(store)
        return store


@pytest.fixture
def rig():
    rig = ServiceRig()
    yield rig
    rig.finish()


@pytest.fixture
def cpu(rig):
    return rig
