"""The fixture and the words that the tests of vLLM's real scheduler share."""

import numpy as np
import pytest

from tests.engines.simulated_vllm import Engine
from tests.support.audit import audit_idle
from tierkv.native import page_copy
from tierkv.paged import PagedWorker

PROMPT = list(range(100, 300))


@pytest.fixture
def start(tmp_path):
    """Starts an engine on the test's folder, after stopping the last one."""
    engines = []

    def stop():
        if engines:
            engine = engines.pop()
            try:
                engine.drain()
                audit_idle(engine.store)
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


def loaded(engine, tokens=PROMPT, **options):
    return engine.ask(tokens, **options)["loaded_tokens"]


def setting(path, value):
    def tweak(config):
        *owners, name = path.split(".")
        for owner in owners:
            config = getattr(config, owner)
        setattr(config, name, value)

    return {"tweak": tweak}


def break_copies(monkeypatch, fails):
    """Fails each copy of which `fails(worker, is_load)` holds. A failed load leaves garbage in its pages."""
    real, garbage = PagedWorker._copy, bytearray(b"\xee" * 2**20)

    def unreliable(self, is_load, pieces):
        if not (pieces and fails(self, is_load)):
            return real(self, is_load, pieces)
        if is_load:
            address = np.frombuffer(garbage, np.uint8).ctypes.data
            page_copy.copy_pages(self._tables.table(True, [piece._replace(address=address) for piece in pieces]))
        raise RuntimeError("injected")

    monkeypatch.setattr(PagedWorker, "_copy", unreliable)
