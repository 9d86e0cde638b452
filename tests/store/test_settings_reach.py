"""`trace`, `codec` and `encryption_keys` act the same under every driver of a store."""

import pytest
import torch

from tests.paged.test_paged import Ranks
from tierkv import FolderError, KVStore, Layout
from tierkv.disk.codec import Codec, Method
from tierkv.planner.reading import read_trace
from tierkv.planner.trace import LOADS, STORES
from tierkv.store.named import NamedStore

WIDE = Layout("wide", layers=2, kv_heads=2, head_dim=64)
KEY = "44" * 32


def by_tokens(rig, path, **settings):
    with KVStore(WIDE, path, **settings) as store:
        store.get(range(128))
        store.put(range(128), torch.zeros(2, 2, 128, 2, 64).bfloat16())


def by_names(rig, path, **settings):
    pages = [torch.zeros(WIDE.block_bytes // 2).bfloat16()]
    with NamedStore.open(WIDE, path, **settings) as store:
        store.has_pages(0, ["a", "b"])
        store.put_pages(0, ["a"], pages)
        store.put_pages(0, ["b"], pages, after="a")


def by_pages(rig, path, **settings):
    engine = Ranks(rig, 4, path, block_tokens=24, **settings)
    engine.save()
    engine.close()


EVERY_DRIVER = pytest.mark.parametrize("run", [by_tokens, by_names, by_pages])


@EVERY_DRIVER
def test_the_trace_has_the_request_and_then_its_whole_sequence(cpu, tmp_path, run):
    run(cpu, None, trace=tmp_path / "trace")
    trace = read_trace(str(tmp_path / "trace"), tokenizer=pytest.fail)
    assert (trace.flags[0], trace.chain(0), trace.flags[-1], trace.chain(-1)) == (LOADS, [1, 2], STORES, [1, 2])


@EVERY_DRIVER
@pytest.mark.parametrize("codec", ["auto", "none"])
def test_the_codec_is_the_one_asked_for(cpu, tmp_path, monkeypatch, run, codec):
    methods, encode = [], Codec.encode
    monkeypatch.setattr(Codec, "encode", lambda *given: methods.append(result := encode(*given)) or result)
    run(cpu, tmp_path, codec=codec)
    assert {method is Method.RAW for method, _ in methods[-2:]} == {codec == "none"}


@EVERY_DRIVER
def test_the_folder_needs_its_key(cpu, tmp_path, run):
    run(cpu, tmp_path, encryption_keys=KEY)
    with pytest.raises(FolderError, match="encrypted"):
        run(cpu, tmp_path)
