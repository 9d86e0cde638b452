"""The store's contract suite, through `tierkv.connect`."""

import contextlib

import pytest

from tests.store import test_contract
from tests.support.rigs import CpuRig
from tests.support.service import serving

globals().update(test_contract.for_clients())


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
