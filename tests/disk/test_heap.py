"""The heap is trimmed when a large index has grown or been read, and at no other time."""

from unittest.mock import Mock

from tests.support.kv import LAYOUT, put, sequence
from tierkv.store import heap


def test_each_size_of_a_large_index_gets_one_trim(cpu, tmp_path, monkeypatch):
    monkeypatch.setattr(heap, "_MANY_ROWS", 400)
    monkeypatch.setattr(heap, "trim", trim := Mock(wraps=heap.trim))

    def trims_after(store, name, blocks):
        put(store, sequence(name, blocks))
        store.flush()
        return trim.call_count

    with cpu.open(LAYOUT, tmp_path, host="4MiB", disk="16MiB") as store:
        assert trims_after(store, "small", 200) == 0
        assert trims_after(store, "grows", 200) == 1
        assert trims_after(store, "fits", 10) == 1
        assert trims_after(store, "grows again", 200) == 2
    with cpu.open(LAYOUT, tmp_path, host="4MiB", disk="16MiB") as store:
        store.flush()
        assert trim.call_count == 3
