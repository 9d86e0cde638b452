"""A pytest plugin with the fixture that starts a simulated engine."""

import pytest

from tests.engines.simulated_vllm import Engine
from tests.support.daemons import InThreads


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts an engine on the test's folder, after stopping the last one. Its daemon is a thread."""
    engines, daemons = [], InThreads(monkeypatch)

    def stop():
        if engines:
            engine = engines.pop()
            try:
                engine.drain()
                daemons.audit(engine.store)
                pool = engine.scheduler.kv_cache_manager.block_pool
                assert pool.get_num_free_blocks() == len(pool.blocks) - 1, "pages leaked"
            finally:
                engine.close()

    def start_engine(extra=None, **options):
        stop()
        settings = {"path": str(tmp_path), "host": "8MiB", "fingerprint": "weights", "block_tokens": 32}
        engines.append(Engine(settings | (extra or {}), **options))
        return engines[-1]

    start_engine.stop = stop
    yield start_engine
    stop()
