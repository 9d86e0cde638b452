import pytest

from tests.support.daemons import InThreads
from tests.support.service import serving


@pytest.fixture
def daemons(monkeypatch):
    return InThreads(monkeypatch)


@pytest.fixture
def served(tmp_path):
    """`tierkv serve --socket`, at a path too long for a socket's address. It has the `socket` and its URL, `unix`."""
    socket = tmp_path / ("long" * 30) / "tierkv.sock"
    with serving(socket=str(socket), path=tmp_path / "served", disk="64MiB", max_block="64KiB") as reached:
        reached.socket, reached.unix = socket, f"unix://{socket}"
        yield reached
