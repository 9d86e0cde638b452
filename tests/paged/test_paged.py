"""The paged interface, with no device, on the late fake one, and on real CUDA."""

import dataclasses
import runpy
import sys
import time
from pathlib import Path

import pytest
import torch

from tests.planner.traces import replayed_hits
from tests.support.audit import audit_idle
from tests.support.kv import assert_same
from tests.support.waiting import wait_for
from tierkv import ConfigError, InputError
from tierkv.disk.survey import survey
from tierkv.paged import PagedCache, PagedWorker, PageGroup, Report, Shard

PAGES, TOKENS = 40, list(range(49))


class Ranks:
    """Each rank has two layers of different shapes. A page holds four tokens."""

    def __init__(self, rig, count, path=None, copies=(1, 1), **settings):
        self.rig, generator = rig, torch.Generator().manual_seed(0)
        shapes = [(PAGES, 2, 4, 8), (PAGES, 4, 6)]
        self.values = [[torch.randn(s, generator=generator).bfloat16() for s in shapes] for _ in range(count)]
        self.values = [[self.values[r - r % c][n] for n, c in enumerate(copies)] for r in range(count)]
        self.layers = [[rig.to_device(torch.zeros_like(layer)) for layer in rank] for rank in self.values]
        device = {"_device": rig.device} if hasattr(rig, "device") else {}
        self.workers = [PagedWorker([layers], **device, _copies=[copies]) for layers in self.layers]
        self.cache = PagedCache(
            "m", [PageGroup(4)], self.shards(), path, **{"block_tokens": 8, "host": "1MiB"} | settings
        )

    def shards(self):
        return [worker.shard for worker in self.workers]

    def fill(self, real):
        for layers, values in zip(self.layers, self.values, strict=True):
            for layer, value in zip(layers, values, strict=True):
                source = self.rig.to_device(value if real else torch.ones_like(value))
                self.rig.compute(lambda layer=layer, source=source: layer.copy_(source))

    def step(self):
        plan = self.cache.plan()
        self.cache.report(sum((worker.run(plan) for worker in self.workers), Report()))

    def save(self, tokens=TOKENS):
        """The pages are overwritten as soon as the step is over, as after a preemption."""
        request = self.cache.open(tokens)
        self.cache.save(request, [list(range(13))], len(tokens))
        self.fill(real=True)
        self.step()
        self.fill(real=False)
        self.cache.finish(request)
        while self.cache.busy:
            self.step()

    def load(self, have=0):
        """Loads into other pages, checks them and all the rest, and returns the tokens that they hold."""
        request, pages = self.cache.open(TOKENS), list(range(39, 26, -1))
        self.fill(real=False)
        wait_for(lambda: self.cache.ready(request, have))
        self.cache.load(request, [pages], self.cache.lookup(request, have).tokens, have)
        while not (ended := self.cache.loaded()):
            self.step()
            time.sleep(0)
        first, last = have // 4, ended[0][1] // 4
        for layers, values in zip(self.layers, self.values, strict=True):
            for layer, value in zip(map(self.rig.to_host, layers), values, strict=True):
                assert_same(layer[pages[first:last]], value[first:last])
                assert bool((layer[:27] == 1).all() and (layer[pages[:first]] == 1).all())
        return ended[0][1]

    def close(self):
        audit_idle(self.cache.store)
        self.cache.close()
        for worker in self.workers:
            worker.close()


@pytest.fixture
def ranks(rig):
    opened = []

    def open_ranks(*args, **settings):
        while opened:
            opened.pop().close()
        opened.append(Ranks(rig, *args, **settings))
        return opened[0]

    yield open_ranks
    while opened:
        opened.pop().close()


@pytest.mark.parametrize("have", [0, 8, 12])
def test_pages_come_back_from_memory_and_from_disk(ranks, tmp_path, have):
    engine = ranks(1, tmp_path)
    engine.save()
    assert engine.load(have) == 48
    engine = ranks(1, tmp_path, host=0, step_bytes=1)
    assert engine.load(have) == 48
    assert engine.cache.store.stats().tiers["disk"].hit_tokens == 48 - have


def test_each_rank_gets_its_own_part(cpu):
    engine = Ranks(cpu, 3)
    engine.save()
    assert engine.load() == 48
    engine.close()


@pytest.mark.parametrize(("copies", "block_bytes"), [((4, 4), 352), ((4, 1), 256 + 4 * 96), ((2, 4), 2 * 256 + 96)])
def test_layers_that_are_equal_on_several_ranks_are_stored_once(ranks, copies, block_bytes):
    engine = ranks(4, copies=copies)
    engine.save()
    assert (engine.load(), engine.cache._blocks.filled_bytes) == (48, [block_bytes])


def test_a_shard_that_was_made_again_from_its_public_fields_serves(cpu):
    engine = Ranks(cpu, 2)
    engine.cache.close()
    shards = [Shard(s.worker, s.machine, s.signature, s.pages) for s in (worker.shard for worker in engine.workers)]
    engine.cache = PagedCache("m", [PageGroup(4)], shards, block_tokens=8, host="1MiB")
    engine.save()
    assert engine.load() == 48
    engine.close()


@pytest.mark.parametrize("media", [None, {3: "cat", 2100: "dog", 4500: "owl"}])
def test_a_request_that_grows_has_the_keys_of_one_that_came_whole(media):
    groups, shards = [PageGroup(4), PageGroup(8, window=20)], [PagedWorker([[torch.zeros(2, 4)]] * 2).shard]
    cache, tokens = PagedCache("m", groups, shards, block_tokens=4, host="1MiB"), list(range(5000))
    request = cache.open(tokens[:2], media=media)
    for end in (2, 3, 9, 10, 64, 2090, 2101, 5000):
        request.extend(tokens[len(request.tokens) : end])
        whole = cache.open(tokens[:end], media=media)._prefix
        grown = request._current_prefix()
        assert request.tokens.tolist() == tokens[:end]
        assert [(c.keys[: grown.whole_tokens // c.group.block_tokens]) for c in grown.chains] == [
            c.keys[: whole.whole_tokens // c.group.block_tokens] for c in whole.chains
        ]
    cache.close()


def test_what_finds_no_room_is_dropped_and_counted(ranks):
    engine = ranks(1, host=4 * 384)
    engine.save()
    assert (engine.load(), engine.cache.store.stats().dropped_blocks) == (32, 2)


def test_a_failed_copy_to_the_device_leaves_the_tokens_to_compute(late):
    engine = Ranks(late, 1)
    engine.save()
    late.device.failing = {"copy_pages": 0}
    assert [engine.load(have=8), engine.load()] == [8, 48]
    engine.close()


def test_a_load_whose_blocks_have_gone_or_whose_pages_are_missing_ends_short(cpu):
    engine = Ranks(cpu, 1)
    engine.save()
    request = engine.cache.open(TOKENS)
    engine.cache.load(request, [[20, 21, None, 23]], 16)
    assert engine.cache.loaded() == [(request, 0)]
    engine.cache.store.delete(everything=True)
    engine.cache.load(request, [[20, 21, 22, 23]], 16)
    assert engine.cache.loaded() == [(request, 0)]
    with pytest.raises(InputError, match="a page table for each"):
        engine.cache.load(request, [20, 21], 16)
    engine.close()


def test_closing_with_copies_in_flight_stores_none_of_them(cpu, tmp_path, caplog):
    engine = Ranks(cpu, 1, tmp_path)
    engine.cache.save(engine.cache.open(TOKENS), [list(range(13))], 48)
    engine.cache.close()
    assert (caplog.messages, survey(tmp_path, read_records=True).blocks) == ([], 0)


def test_a_worker_on_another_machine_is_refused():
    shard = dataclasses.replace(PagedWorker([[torch.zeros(2, 4)]]).shard, machine="elsewhere")
    with pytest.raises(ConfigError, match="must run on its machine"):
        PagedCache("m", [PageGroup(4)], [shard])


def test_the_example_gives_the_same_answer_from_disk(tmp_path, monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples" / "paged_engine.py"
    monkeypatch.setattr(sys, "argv", [str(example), str(tmp_path)])
    for _ in range(2):
        runpy.run_path(str(example), run_name="__main__")
    first, second = capsys.readouterr().out.splitlines()
    assert first.replace("with 0 tokens", "with 960 tokens") == second != first
    assert len(example.read_text().splitlines()) < 100


def test_a_recording_of_requests_is_planned_as_they_hit(cpu, tmp_path):
    engine = Ranks(cpu, 2, trace=tmp_path / "trace.jsonl")
    engine.save()
    engine.save(TOKENS[:20] + TOKENS[:29])
    assert engine.load() == 48
    engine.close()
    assert replayed_hits(tmp_path / "trace.jsonl") == [0, 16, 48]
