"""A `get` that is cut short, or is given a tensor that cannot be written, leaves the store as it was."""

import pytest
import torch

from tests.support.kv import BLOCK, LAYOUT, kv_for, load, put, sequence
from tierkv import InputError
from tierkv.core.disk_reads import DiskReader
from tierkv.directory.placement import Placement
from tierkv.disk.batch import Batch
from tierkv.disk.workers import Workers

A = sequence("a", 8)


@pytest.mark.parametrize(
    ("owner", "name", "calls"),
    [
        (Placement, "reserve", 3),
        (Placement, "begin", 3),
        (DiskReader, "_row", 3),
        (Batch, "__init__", 0),
        (Workers, "submit", 0),
        (Workers, "submit", 1),
    ],
)
def test_ctrl_c_while_reads_are_begun_strands_no_block(cpu, tmp_path, monkeypatch, owner, name, calls):
    with cpu.open(LAYOUT, tmp_path) as store:
        put(store, A)
    store, real, turns = cpu.open(LAYOUT, tmp_path, host=16 * BLOCK), getattr(owner, name), iter(range(calls))

    def interrupted(*arguments, **options):
        if next(turns, None) is None:
            raise KeyboardInterrupt
        return real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, interrupted)
        with pytest.raises(KeyboardInterrupt):
            store.get(A)
    assert (load(store, A).tokens, store.stats().timeouts) == (len(A), 0)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("spoil", [torch._neg_view, freed])
def test_a_tensor_whose_values_are_not_in_its_memory_is_refused(cpu, spoil):
    store = cpu.open(LAYOUT)
    with pytest.raises(InputError, match="values in memory"):
        store.put(A, spoil(kv_for(A).clone()))
    with pytest.raises(InputError, match="values in memory"):
        store.get(A, out=spoil(kv_for(A).clone()))
