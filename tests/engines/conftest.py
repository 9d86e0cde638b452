import contextlib

import pytest


@pytest.fixture(scope="session")
def launchers(tmp_path_factory):
    """One for a first start and one for a restart. They hash strings differently, as any two real starts do."""
    from tests.engines.vllm_server import Launcher

    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(contextlib.closing(Launcher(tmp_path_factory.mktemp("launcher"), hash_seed)))
            for hash_seed in (1, 2)
        ]
