"""The store's contract suite, through `tierkv.connect` on a socket."""

import contextlib
import tempfile

import pytest

from tests.store import test_contract
from tests.support.rigs import CpuRig
from tierkv import connect
from tierkv.service.server import open_server
from tierkv.service.settings import parse

globals().update(test_contract.for_clients())


class DaemonRig(CpuRig):
    """Each store has a daemon of its own, which closes with it."""

    def open(self, layout, path=None, **settings):
        stack = contextlib.ExitStack()
        socket = f"{stack.enter_context(tempfile.TemporaryDirectory())}/s"
        given = {"port": 0, "host": "8MiB", "max_block": "64KiB", "socket": socket, "path": path}
        server = stack.enter_context(open_server(parse(given | settings)))
        store = connect(f"unix://{socket}", layout, timeout=60)
        store._core = server.hub.core
        store.on_close = lambda _: (setattr(store, "_core", None), stack.close())
        self.stores.append(store)
        self.poison_free_pages(store)
        return store


@pytest.fixture
def rig():
    rig = DaemonRig()
    yield rig
    rig.finish()


@pytest.fixture
def cpu(rig):
    return rig
