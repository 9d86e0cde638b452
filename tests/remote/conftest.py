import secrets

import pytest

from tests.support.servers import Cluster, Seaweed, Valkey
from tierkv.core import remote_link, remote_writes


@pytest.fixture(scope="package")
def valkey(tmp_path_factory):
    with Valkey(tmp_path_factory.mktemp("valkey")) as server:
        yield server


@pytest.fixture(scope="package")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster")) as server:
        yield server


@pytest.fixture(scope="package")
def s3(tmp_path_factory):
    with Seaweed(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def server(request):
    """Valkey, unless the test names others."""
    return request.getfixturevalue(getattr(request, "param", "valkey"))


@pytest.fixture
def quick_retries(monkeypatch):
    for module in (remote_link, remote_writes):
        monkeypatch.setattr(module, "RETRY_SECONDS", 0.2)


@pytest.fixture
def space():
    """A prefix of the test's own."""
    return f"test-{secrets.token_hex(4)}"


@pytest.fixture
def settings(server, space):
    """A long timeout, since a lookup gets a tenth of it and the machine may be busy."""
    return {"remote": server.url(space), "host": "1MiB", "timeout": 200}
