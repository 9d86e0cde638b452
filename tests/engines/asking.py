"""How tests ask the simulated engine, change its settings and break its copies."""

import numpy as np

from tierkv.native import page_copy
from tierkv.paged import PagedWorker

PROMPT = list(range(100, 300))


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
