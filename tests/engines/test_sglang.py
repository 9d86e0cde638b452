"""SGLang's own radix cache, controller, factory and host pools drive the back end. Only what needs CUDA is replaced."""

import argparse
import contextlib
import json
import re
import shlex
import time
import zlib
from array import array
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import Queue
from types import SimpleNamespace

import pytest
import torch

import tests.engines.sglang_stubs  # noqa: F401

# isort: split
from prometheus_client import REGISTRY
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers import cache_controller
from sglang.srt.managers.io_struct import UpdateWeightsFromIPCReqInput
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle, InsertParams, MatchPrefixParams
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer, l3_page_span
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.memory_pool_host import DeepSeekV4PagedHostPool, LogicalHostPool
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.static_kv_storage import StaticPoolShape, kv_storage_of
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.observability.metrics_collector import StorageMetricsCollector
from sglang.srt.runtime_context import get_context, get_parallel
from sglang.srt.server_args import ServerArgs

from tests.planner.traces import replayed_hits
from tests.support.daemons import InThreads
from tests.support.damage import damage_block
from tests.support.servers import Tierkv
from tests.support.waiting import wait_for
from tierkv import ConfigError, FolderError
from tierkv.daemon import pool as connections
from tierkv.disk.shelf import Shelf

PAGE = 64
SLOTS = 160 * PAGE
WINDOW = 2 * PAGE
LAYOUTS = ("layer_first", "page_first", "page_first_direct", "page_head")


def documented_arguments():
    text = (Path(__file__).parents[2] / "docs/sglang.md").read_text()
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    command = shlex.split(re.search(r"```sh\n(.*?)```", text, re.DOTALL)[1].replace("\\\n", ""))
    parsed = vars(parser.parse_args(command[3:]))
    names = [word[2:].replace("-", "_") for word in command if word.startswith("--")]
    return {name: parsed[name] for name in names}


DOCUMENTED = documented_arguments()


def prompt(name, pages):
    return array("q", [name, *range(1, pages * PAGE)])


def noise(pool, name, key):
    """The bytes that a page must hold, in the pool's flat form."""
    like = pool.get_data_page(0)
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name}/{key}".encode()))
    return torch.randint(256, (like.nbytes,), dtype=torch.uint8, generator=generator).view(like.dtype)


def fill(pool, name, keys, indices):
    for key, start in zip(keys, indices[:: l3_page_span(pool)].tolist(), strict=True):
        pool.set_from_flat_data_page(start, noise(pool, name, key))


def check(pool, name, keys, indices):
    for key, start in zip(keys, indices[:: l3_page_span(pool)].tolist(), strict=False):
        assert torch.equal(pool.get_data_page(start).view(torch.uint8), noise(pool, name, key).view(torch.uint8))


def device_pools(kind, dtype):
    common = {"size": SLOTS, "page_size": PAGE, "dtype": dtype, "device": "cpu"}
    plain = {**common, "layer_num": 2, "enable_memory_saver": False}
    heads, latent = {"head_num": 2, "head_dim": 32}, {"kv_lora_rank": 64, "qk_rope_head_dim": 32}
    requests = memory_pool.ReqToTokenPool(4, SLOTS, "cpu", False)
    if kind == "window":
        pool = SWAKVPool(
            **common, **heads, size_swa=SLOTS, swa_attention_layer_ids=[0, 2], full_attention_layer_ids=[1, 3]
        )
        return requests, SWATokenToKVPoolAllocator(**common, size_swa=SLOTS, kvcache=pool, need_sort=False)
    if kind == "mamba":
        shape = Mamba2StateShape.create(
            tp_world_size=1, intermediate_size=64, n_groups=1, num_heads=2, head_dim=32, state_size=16, conv_kernel=4
        )
        requests = memory_pool.HybridReqToTokenPool(
            size=4,
            mamba_size=16,
            mamba_spec_state_size=4,
            row_width=SLOTS,
            device="cpu",
            enable_memory_saver=False,
            cache_params=Mamba2CacheParams(shape=shape, layers=[0, 2]),
            mamba_layer_ids=[0, 2],
            enable_mamba_extra_buffer=True,
        )
        pool = memory_pool.HybridLinearKVPool(
            **common, **heads, full_attention_layer_ids=[1, 3], mamba_pool=requests.mamba_pool
        )
    elif kind == "dsa":
        pool = memory_pool.DSATokenToKVPool(**plain, **latent, index_head_dim=128, kv_cache_dim=96)
    elif kind == "mla":
        pool = memory_pool.MLATokenToKVPool(**plain, **latent)
    else:
        pool = memory_pool.MHATokenToKVPool(**plain, **heads, v_head_dim=16 if kind == "asymmetric" else None)
    slots = PagedTokenToKVPoolAllocator(**common, kvcache=pool, need_sort=False)
    if kind == "mamba":
        slots.state = requests.state
    return requests, slots


class Engine:
    """One rank's radix cache, built from the documented command. The test plays the scheduler."""

    def __init__(self, stack, folder, kind="mha", kv_dtype=torch.bfloat16, extra=(), ranks=(), **arguments):
        config = json.loads(DOCUMENTED["hicache_storage_backend_extra_config"])
        config |= {"path": str(folder / "cache"), "prefetch_threshold": PAGE, **dict(extra)}
        arguments = {
            **DOCUMENTED,
            "model_path": str(folder / "model"),
            "device": "cpu",
            "hicache_ratio": 1.5,
            "hicache_storage_prefetch_policy": "wait_complete",
            "hicache_storage_backend_extra_config": json.dumps(config),
            "_mamba_cache_chunk_size": PAGE,
            **arguments,
        }
        server_args = stack.enter_context(get_context().override_server_args(**arguments))
        names = ("tp_rank", "pp_rank", "dp_rank", "attn_tp_rank", "attn_cp_rank", "attn_dcp_rank")
        stack.enter_context(get_parallel().override(**dict.fromkeys(names, 0) | dict(ranks)))
        self._kind, (self._requests, self._slots) = kind, device_pools(kind, kv_dtype)
        window = WINDOW if kind == "window" else None
        shape = StaticPoolShape(
            has_window=kind == "window",
            has_state=kind == "mamba",
            token_capacity=SLOTS,
            window=window,
            checkpoint_interval=PAGE if kind == "mamba" else None,
        )
        params = CacheInitParams(False, self._requests, self._slots, PAGE, sliding_window_size=window)
        params.tp_cache_group, params.enable_mamba_extra_buffer = torch.distributed.group.WORLD, kind == "mamba"
        params.tree_slots = kv_storage_of(self._requests, self._slots, shape=shape).tree_slots()
        self.tree = UnifiedRadixCache(params)
        self.tree.init_hicache(server_args, params)
        stack.callback(self.tree.shutdown)
        self.controller = self.tree.cache_controller
        self.backend, self.config = self.controller.storage_backend, self.controller.storage_config
        self.pools = {entry.name: entry.host_pool for entry in self.controller.mem_pool_host.entries}
        self._replace_device_copies()

    def _replace_device_copies(self):
        write_storage = self.controller.write_storage

        def fill_then_write(indices, tokens, keys, prefix_keys, extra_pools=None):
            for name, its_keys, its_indices in self._pages(keys, indices, extra_pools):
                fill(self.pools[name], name, its_keys, its_indices)
            return write_storage(indices, tokens, keys, prefix_keys, extra_pools)

        self.controller.write_storage = fill_then_write
        for pool in self.pools.values():
            pool.backup_from_device_all_layer = lambda *args, **keywords: None

    def _pages(self, keys, indices, transfers):
        yield "kv", keys, indices
        for t in transfers or ():
            yield (t.name, keys, indices) if t.indices_from_pool == "kv" else (t.name, t.keys, t.host_indices)

    def _step_until(self, done):
        deadline = time.monotonic() + 20
        while True:
            self.tree.flush_pending_backups()
            self.tree.check_hicache_events()  # It raises if one of SGLang's threads has died.
            if done():
                return
            assert time.monotonic() < deadline
            time.sleep(0.001)

    def compute(self, tokens, **namespace):
        """Puts a finished prompt in the tree, and lets SGLang write it through."""
        if self._kind == "window":
            slots = self._slots.full_attn_allocator.alloc(len(tokens))
            self._slots.full_to_swa_index_mapping[slots] = self._slots.swa_attn_allocator.alloc(len(tokens))
        else:
            slots = self._slots.alloc(len(tokens))
        state = self._requests.mamba_allocator.alloc(1) if self._kind == "mamba" else None
        self.tree.insert(InsertParams(key=RadixKey(tokens, **namespace), value=slots, mamba_value=state))
        self._step_until(lambda: not self.tree.ongoing_write_through and not self.tree.ongoing_backup)

    def forget(self):
        """As /flush_cache does. The host pages are wiped too, so that old bytes cannot pass for a load."""
        self.tree.reset()
        self._slots.clear()
        for pool in self.pools.values():
            blank = torch.zeros_like(pool.get_data_page(0))
            for start in range(0, pool.size, l3_page_span(pool)):
                pool.set_from_flat_data_page(start, blank)

    def fetch(self, *prompts, **namespace):
        """Prefetches the prompts together, checks every byte that arrives, and returns each hit in pages."""
        operations = {}
        for number, tokens in enumerate(prompts):
            request = CacheRequestHandle(f"request{number}", 0)
            self.tree.prefetch_from_storage(request, self.tree.root_node_handle(), tokens, None, [], **namespace)
            operations[request] = self.tree.ongoing_prefetch[request].operation
        self._step_until(lambda: all([self.tree.check_prefetch_progress(request) for request in operations]))  # noqa: C419
        hits = []
        for tokens, operation in zip(prompts, operations.values(), strict=True):
            match = self.tree.match_prefix(MatchPrefixParams(key=RadixKey(tokens, **namespace)))
            hits.append(pages := match.host_hit_length // PAGE)
            if pages:
                keys = operation.hash_value[:pages]
                for name, its_keys, indices in self._pages(keys, operation.host_indices, operation.pool_transfers):
                    check(self.pools[name], name, its_keys, indices)
        return hits if len(hits) > 1 else hits[0]


class _BriskQueue(Queue):
    """SGLang's threads look for a stop once a second, and these tests stop them a hundred times."""

    def get(self, block=True, timeout=None):
        return super().get(block, timeout and 0.01)


@pytest.fixture(scope="module", autouse=True)
def _one_cpu_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **keywords: torch.zeros(dims, dtype=dtype)  # Not page-locked.
    cache_controller.Queue = _BriskQueue
    yield
    torch.distributed.destroy_process_group()


def write_weights(folder, content):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(content)
    return str(folder)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Stops the engine that is running, and starts another on the same folder."""
    write_weights(tmp_path / "model", b"weights")
    daemons = InThreads(monkeypatch)
    with contextlib.ExitStack() as stack:

        def start(between=lambda: None, **keywords):
            stack.close()
            between()
            engine = Engine(stack, tmp_path, **keywords)
            if engine.backend.folder:
                stack.callback(lambda: engine.backend._pages and daemons.audit(engine.backend._pages.store))
            return engine

        start.daemons = daemons
        yield start


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        *(("mha", layout) for layout in LAYOUTS),
        *((kind, layout) for kind in ("mla", "dsa") for layout in LAYOUTS[:3]),
        ("window", "page_first"),
        ("mamba", "page_first"),
    ],
)
def test_a_conversation_comes_back_after_a_restart(start, kind, layout):
    engine = start(kind=kind, hicache_mem_layout=layout)
    engine.compute(prompt(0, 3))
    engine.compute(prompt(0, 7))
    engine = start(kind=kind, hicache_mem_layout=layout)
    assert engine.controller.page_get_func == engine.controller._page_get_zero_copy
    assert len(engine.pools) == (1 if kind in ("mha", "mla") else 2)
    assert engine.fetch(prompt(0, 9), prompt(1, 9)) == [7, 0]
    assert engine.backend.stats().tiers["disk"].hit_tokens == 7 * PAGE


def test_engines_share_a_service_miss_while_it_hangs_and_use_it_again(start, tmp_path):
    with Tierkv(tmp_path) as service:
        patient = {"path": service.url, "disk": None, "timeout": 200}
        start(kind="mamba", extra=patient).compute(prompt(0, 7))
        assert start(kind="mamba", extra=patient).fetch(prompt(0, 9), prompt(1, 9)) == [7, 0]
        engine = start(kind="mamba", extra=patient | {"timeout": 0.5})
        with service.frozen():
            assert engine.fetch(prompt(0, 9)) == 0
            engine.compute(prompt(1, 2))
        wait_for(lambda: engine.forget() or engine.fetch(prompt(0, 9)) == 7)
        engine = start(extra=patient)
        engine.compute(prompt(0, 3))
        assert engine.backend.clear()
        assert start(extra=patient).fetch(prompt(0, 9)) == 0
        assert start(kind="mamba", extra=patient).fetch(prompt(0, 9)) == 7


def test_a_prompt_of_several_batches_passes_through_no_host_tier(start):
    start(extra={"host": 0}).compute(prompt(0, 150))
    assert start(extra={"host": 0}).fetch(prompt(0, 150)) == 150


@pytest.mark.parametrize(("writer", "reader"), [(0, 1), (1, 0)])
def test_the_copying_calls_and_the_zero_copy_calls_read_each_other(start, monkeypatch, writer, reader):
    start(extra={"interface_v1": writer}).compute(prompt(0, 4))
    engine = start(extra={"interface_v1": reader})
    monkeypatch.setattr(engine.backend, "batch_get" if reader else "batch_get_v1", None)
    monkeypatch.setattr(engine.pools["kv"], "get_dummy_flat_data_page", lambda: noise(engine.pools["kv"], "", ""))
    assert engine.fetch(prompt(0, 5)) == 4


def test_single_page_calls(start):
    engine = start()
    backend, page = engine.backend, noise(engine.pools["kv"], "kv", "a")
    assert (backend.exists("a"), backend.get("a")) == (False, None)
    assert backend.set("a", page)
    assert backend.exists("a")
    assert torch.equal(backend.get("a").view(torch.uint8), page.view(torch.uint8))
    assert not backend.set("b", page[1:])


def test_a_hit_ends_at_the_last_state(start):
    engine = start(kind="mamba")
    engine.compute(prompt(0, 3))
    engine.compute(prompt(0, 7))
    assert start(kind="mamba").fetch(prompt(0, 6)) == 3


def test_a_lookup_lists_every_length_that_has_its_window(start):
    engine = start(kind="window")
    backend, keys = engine.backend, list("abcdefgh")
    backend.batch_set_v1(keys[:7], torch.arange(7 * PAGE))
    backend.batch_set_v2([PoolTransfer("swa", torch.arange(6 * PAGE), keys=list("abdegh"))])
    window = PoolTransfer("swa", keys=keys[-2:], hit_policy=PoolHitPolicy.TRAILING_PAGES)
    found = backend.batch_exists_v2(keys, [window])
    assert (found.kv_hit_pages, found.restorable_prefix_pages) == (5, [1, 2, 5])
    assert found.extra_pool_hit_pages == {"kv": 7, "swa": 5}
    assert backend.batch_exists_v2(keys, [PoolTransfer("swa")]).kv_hit_pages == 2


def test_an_anchor_with_no_bytes_and_a_pool_that_is_registered_late(start):
    config, keys, indices = replace(start().config, tp_rank=1), list("abc"), torch.arange(3 * PAGE)
    for is_restart in (False, True):
        anchor = LogicalHostPool(8 * PAGE, PAGE)
        side = DeepSeekV4PagedHostPool("c4", [torch.zeros(8, 1001, dtype=torch.uint8)] * 2, 1001, 8, PAGE, "page_first")
        transfers = [PoolTransfer("c4", indices, keys=keys)]
        with contextlib.closing(StorageBackendFactory.create_backend("dynamic", config, anchor)) as backend:
            backend.register_mem_pool_host(anchor)
            backend.on_host_pools_registered()
            backend.register_mem_host_pool_v2(side, "c4")
            if is_restart:
                assert backend.batch_get_v1([*keys, "d"], torch.arange(4 * PAGE)) == [True, True, True, False]
                assert backend.batch_get_v2(transfers) == {"c4": [True] * 3}
                check(side, "c4", keys, indices)
            else:
                fill(side, "c4", keys, indices)
                backend.batch_set_v2(transfers)
                backend.batch_set_v1(keys, indices)


def test_a_damaged_record_ends_the_hit_and_is_stored_again(start):
    engine = start()
    engine.compute(prompt(0, 6))
    engine = start(lambda: damage_block(engine.backend.folder, 4 * PAGE))
    assert engine.fetch(prompt(0, 6)) == 3
    assert engine.backend.stats().damaged_blocks == 1
    engine.compute(prompt(0, 6))
    assert start().fetch(prompt(0, 6)) == 6


def test_a_damaged_state_is_a_miss(start):
    engine = start(kind="mamba")
    engine.compute(prompt(0, 3))
    state_bytes = engine.pools["mamba"].get_data_page(0).nbytes
    engine = start(lambda: damage_block(engine.backend.folder, PAGE, state_bytes), kind="mamba")
    assert engine.fetch(prompt(0, 3)) == 0
    assert engine.backend.stats().damaged_blocks == 1


def test_the_folder_stays_under_its_cap_and_keeps_a_conversations_head(start):
    small = {"disk": "4MiB", "host": 0}
    engine = start(extra=small)
    for pages in (10, 20, 30, 40):
        engine.compute(prompt(0, pages))
    engine.forget()
    engine.compute(prompt(1, 85))
    engine = start(extra=small)
    assert sum(file.stat().st_size for file in engine.backend.folder.iterdir()) <= 4 * 2**20
    older, newer = engine.fetch(prompt(0, 40), prompt(1, 85))
    assert 0 < older < 30
    assert engine.backend.stats().tiers["disk"].blocks == older + newer == older + 85


@pytest.mark.parametrize(("extra", "may_decline"), [({}, True), ({"admission": "all"}, False)])
def test_its_admission_goes_with_its_pages_and_not_to_other_users_of_the_daemon(start, extra, may_decline):
    start(extra=extra).compute(prompt(0, 2))
    directory = start.daemons.started[-1].server.cache.core.directory
    assert (any(directory.placement.admission.optional), directory.policy.admission) == (may_decline, "all")


def test_it_says_once_what_it_will_do(start, caplog):
    with caplog.at_level("INFO", "tierkv"):
        start()
    (line,) = [line for line in caplog.messages if line.startswith("tierkv will")]
    assert line.startswith(f"tierkv will load and store KV in blocks of {PAGE} tokens, in its folder's daemon, which")


def test_without_prefix_keys_it_warns_and_still_survives_a_restart(start, caplog):
    engine = start(extra={"hicache_storage_pass_prefix_keys": False})
    engine.compute(prompt(0, 2))
    engine.compute(prompt(0, 5))
    assert caplog.text.count("hicache_storage_pass_prefix_keys") == 1
    assert start().fetch(prompt(0, 5)) == 5


def test_clear_leaves_nothing_even_after_a_restart(start):
    engine = start()
    engine.compute(prompt(0, 20))
    assert engine.tree.clear_storage_backend()
    engine.forget()
    assert engine.fetch(prompt(0, 20)) == 0
    assert start().backend.stats().tiers["disk"].blocks == 0


def test_a_disk_that_takes_no_writes_costs_only_hits(start, monkeypatch):
    def fail(*args):
        raise OSError("No space left on device")

    engine = start(extra={"host": 0})
    engine.compute(prompt(0, 3))
    with monkeypatch.context() as patch:
        patch.setattr(Shelf, "add", fail)
        patch.setattr(Shelf, "empty_trash", fail)
        engine.compute(prompt(1, 3))
        engine.forget()
        assert engine.fetch(prompt(0, 3), prompt(1, 3)) == [3, 0]
        assert engine.backend.clear() is False


def test_no_call_raises(start, monkeypatch, caplog):
    backend, indices = start().backend, torch.arange(PAGE)
    transfers = [PoolTransfer("kv", indices, keys=["a"])]

    def answers():
        return [
            backend.batch_set_v1(["a"], indices)[0],
            backend.batch_set_v2(transfers)["kv"][0],
            backend.batch_exists(["a"]),
            backend.batch_exists_v2(["a"]).kv_hit_pages,
            backend.batch_get_v1(["a"], indices)[0],
            backend.batch_get_v2(transfers)["kv"][0],
            backend.get("a") is not None,
        ]

    assert all(answers())
    assert backend.batch_get_v1(["a"], indices[1:]) == backend.batch_get_v1(["a"], indices + 10**6) == [False]
    with monkeypatch.context() as patch:
        patch.setattr(connections.Pool, "_take", lambda self: 1 / 0)
        assert not any(answers())
    assert caplog.text.count("ZeroDivisionError") == 1
    backend.close()
    assert not any(answers())


@pytest.mark.parametrize(
    "change",
    [
        {"kv_dtype": torch.float8_e5m2},
        {"hicache_mem_layout": "page_first_direct"},
        {"quantization": "fp8"},
        {"json_model_override_args": '{"rope_theta": 1}'},
        {"tp_size": 2},
        {"extra": {"fingerprint": "other"}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_one_change_of_configuration_is_a_miss(start, change):
    base = {"kv_dtype": torch.float8_e4m3fn, "hicache_mem_layout": "layer_first"}
    start(**base).compute(prompt(0, 2))
    assert start(**base | change).fetch(prompt(0, 2)) == 0
    assert start(**base, served_model_name="renamed").fetch(prompt(0, 2)) == 2


@pytest.mark.parametrize("changed", ["model", "adapter", "draft"])
def test_other_weights_under_the_same_name_are_a_miss(start, tmp_path, changed):
    adapter = LoRARef("id", "adapter", write_weights(tmp_path / "adapter", b"weights"))
    arguments = {"lora_paths": [adapter], "speculative_draft_model_path": write_weights(tmp_path / "draft", b"weights")}
    start(**arguments).compute(prompt(0, 2))
    assert start(**arguments).fetch(prompt(0, 2)) == 2
    write_weights(tmp_path / changed, b"Weights")
    assert start(**arguments).fetch(prompt(0, 2)) == 0


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_another_namespace_is_a_miss(start, field):
    start().compute(prompt(0, 2), **{field: "acme"})
    engine = start()
    assert [engine.fetch(prompt(0, 2), **{field: value}) for value in (None, "other", "acme")] == [0, 0, 2]


def test_a_weight_update_turns_the_back_end_off_until_a_restart(start):
    engine = start()
    engine.compute(prompt(0, 2))
    manager = object.__new__(SchedulerWeightUpdaterManager)
    manager.tp_worker = SimpleNamespace(weight_update_runners=list)
    manager.draft_worker = manager.metrics_collector = None
    manager.scheduler = SimpleNamespace(wait_for_launched_forward=lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):  # An update that fails half way counts too.
        manager.update_weights_from_ipc(UpdateWeightsFromIPCReqInput(zmq_handles={}))
    engine.forget()
    assert engine.fetch(prompt(0, 2)) == 0
    engine.compute(prompt(1, 2))
    with pytest.raises(ConfigError, match="weights were updated"):
        StorageBackendFactory.create_backend("dynamic", engine.config, None)
    assert start().fetch(prompt(0, 2), prompt(1, 2)) == [2, 0]


def test_every_mla_rank_stores_its_own_copy(start):
    second = {"kind": "mla", "tp_size": 2, "ranks": {"tp_rank": 1, "attn_tp_rank": 1}}
    engine = start(**second)
    assert not engine.config.is_storage_writer
    engine.compute(prompt(0, 2))
    assert start(**second).fetch(prompt(0, 2)) == 2


@pytest.mark.parametrize("rank", ["tp_rank", "pp_rank", "attn_cp_rank", "dp_rank", "replica"])
def test_ranks_run_side_by_side_and_a_moved_folder_gives_no_other_shards_pages(start, rank):
    engine = start()
    first, pool = engine.backend, engine.pools["kv"]
    assert first.set("a", noise(pool, "kv", "a"))

    def open_other():
        config = engine.config if rank == "replica" else replace(engine.config, **{rank: 1})
        with get_parallel().override(dp_rank=int(rank == "replica")):
            other = StorageBackendFactory.create_backend("dynamic", config, pool)
        other.register_mem_pool_host(pool)
        other.on_host_pools_registered()
        return contextlib.closing(other)

    with open_other() as other:
        assert other.exists("a") == (rank in ("dp_rank", "replica"))
    first.close()
    other.folder.rename(other.folder.with_name("spare"))
    first.folder.rename(other.folder)
    with open_other() as other:
        assert other.exists("a") == (rank in ("dp_rank", "replica"))


def test_with_no_daemon_a_second_server_on_one_path_is_refused(start):
    engine = start(extra={"daemon": False})
    second = StorageBackendFactory.create_backend("dynamic", engine.config, None)
    second.register_mem_pool_host(engine.pools["kv"])
    with pytest.raises(FolderError, match="in use"):
        second.on_host_pools_registered()


@pytest.mark.parametrize(
    ("keywords", "reason"),
    [
        ({"extra": {"dsik": "1GiB"}}, "Did you mean 'disk'"),
        ({"extra": {"fingerprnt": "x"}}, "Did you mean 'fingerprint'"),
        ({"extra": {"zzz": 1}}, "no setting 'zzz'"),
        ({"extra": {"fingerprint": 7}}, "must be text"),
        ({"extra": {"path": None, "disk": None}}, "is a disk tier"),
        ({"extra": {"path": "http://127.0.0.1:1"}}, "disk would do nothing"),
        ({"extra": {"gpu": "1GiB"}}, "only host pages"),
        ({"model_path": "/no/such/model"}, "fingerprint"),
        ({"model_path": "org/model", "download_dir": "elsewhere"}, "--download-dir"),
        ({"load_format": "dummy"}, "--load-format dummy"),
        ({"custom_weight_loader": ["a.b"]}, "--custom-weight-loader"),
        ({"disaggregation_decode_enable_offload_kvcache": True}, "prefill server"),
        ({"checkpoint_engine_wait_weights_before_ready": True}, "after the start"),
        ({"kind": "asymmetric"}, "no whole pages"),
    ],
)
def test_a_start_that_cannot_work_is_refused_with_the_reason(start, keywords, reason):
    with pytest.raises(ConfigError, match=reason):
        start(**keywords)


def test_split_pages_and_shared_keys_are_refused(start):
    config = start(kind="mla").config
    for change, reason in [
        ({"tp_size": 2, "dcp_size": 2, "logical_page_size": PAGE}, "decode context"),
        ({"unified_suffixes": ["L0-2"]}, "unified"),
    ]:
        with pytest.raises(ConfigError, match=reason):
            StorageBackendFactory.create_backend("dynamic", replace(config, **change), None)
    get_context().override("test", enable_kv_cache_sharding=True)
    with pytest.raises(ConfigError, match="only some pages"):
        StorageBackendFactory.create_backend("dynamic", config, None)


def test_a_fingerprint_stands_for_weights_that_cannot_be_read(start):
    remote = {"model_path": "/no/such/model", "load_format": "remote", "extra": {"fingerprint": "v1"}}
    start(**remote).compute(prompt(0, 2))
    assert start(**remote).fetch(prompt(0, 2)) == 2


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_codec_sees_channels_in_every_layout(start, layout):
    """Each channel has a scale of its own, from so wide a range that a wrong token axis leaves a ratio under 1.2."""
    engine = start(hicache_mem_layout=layout)
    pool = build_kv_host_pool(
        kv_pool=memory_pool.MHATokenToKVPool(8 * PAGE, PAGE, torch.bfloat16, 4, 128, 8, "cpu", False), page_size=PAGE
    )
    engine.backend.register_mem_pool_host(pool)
    generator = torch.Generator().manual_seed(0)
    shape = pool.get_data_page(0, flat=False).shape
    scales = 2.0 ** torch.randint(-40, 40, [1 if size == PAGE else size for size in shape], generator=generator)
    page = (torch.randn(shape, generator=generator) * scales).bfloat16()
    pool.set_from_flat_data_page(0, page.flatten())
    assert engine.backend.batch_set_v1(["a"], torch.arange(PAGE)) == [True]
    engine.backend._pages.store.flush()
    assert page.nbytes / engine.backend.stats().tiers["disk"].used_bytes > 1.4


def test_threads_on_a_full_disk_load_only_their_own_pages(start):
    engine = start(extra={"disk": "2MiB", "host": "512KiB"})
    backend, pool = engine.backend, engine.pools["kv"]

    def work(thread):
        source, target = torch.arange(16 * PAGE).add(thread * 16 * PAGE).chunk(2)
        hits = 0
        for turn in range(20):
            keys = [f"{(thread + turn) % 9}/{number}" for number in range(8)]
            fill(pool, "kv", keys, source)
            backend.batch_set_v1(keys, source)
            fill(pool, "overwritten", keys, source)
            hits += (count := sum(backend.batch_get_v1(keys, target)))
            check(pool, "kv", keys[:count], target)
            if (thread, turn) == (0, 10):
                assert backend.clear()
        return hits

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))


def test_batches_reach_sglangs_metrics_once(start):
    engine = start()
    engine.compute(prompt(0, 5))
    engine.forget()
    engine.fetch(prompt(0, 3))
    collector = StorageMetricsCollector({"storage_backend": "dynamic"})
    for _ in range(2):
        collector.log_storage_metrics(engine.backend.get_stats())
    sums = [REGISTRY.get_sample_value(f"sglang:{way}_pgs_sum", collector.labels) for way in ("backup", "prefetch")]
    assert sums == [5, 3]


@pytest.mark.parametrize("kind", ["mha", "window"])
def test_the_first_rank_records_a_trace_that_is_planned_as_it_hit(start, tmp_path, kind):
    extra = {"trace": str(tmp_path / "trace.jsonl")}
    engine = start(kind=kind, extra=extra)
    engine.compute(prompt(0, 3))
    engine.compute(prompt(0, 7))
    assert start(kind=kind, extra=extra).fetch(prompt(0, 9), prompt(1, 9)) == [7, 0]
    start(kind=kind, extra=extra, tp_size=2, ranks={"tp_rank": 1, "attn_tp_rank": 1}).fetch(prompt(0, 9))
    start()
    assert replayed_hits(tmp_path / "trace.jsonl") == [7 * PAGE, 0]
