"""A key covers all that changes the bytes of a page, and no more."""

import dataclasses
import math

import pytest
import torch
import vllm
from vllm import envs
from vllm.model_executor.layers.mamba.mamba_utils import get_conv_state_layout
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.kv_cache_layout import KVCacheLayout

from tests.engines.asking import PROMPT, loaded, setting
from tests.engines.simulated_rank import make_group
from tests.support.waiting import wait_for
from tierkv import ConfigError
from tierkv.connector.vllm.formats import page_tensors
from tierkv.paged.pages import describe

pytest_plugins = ["tests.engines.starting"]

# Another value for each field of a cache spec. These change what a page holds, or where.
OF_THE_BYTES = {
    "block_size": 64,
    "bounded_replay": True,
    "cache_dtype_str": "fp8_ds_mla",
    "dtype": torch.float16,
    "dtypes": (torch.float16, torch.float32),
    "head_size": 8,
    "head_size_v": 2,
    "kv_head_major_slots": True,
    "kv_quant_mode": specs.KVQuantMode.NVFP4,
    "mamba_type": specs.MambaAttentionBackendEnum.GDN_ATTN,
    "model_version": "deepseek_v4",
    "non_causal": True,
    "num_head_slots": 4,
    "num_heads": 2,
    "num_kv_heads": 4,
    "shapes": ((4, 3), (2, 5)),
    "state_alignment": 2,
    "state_content_bytes": 16,
    "tokens_per_state": 2,
}
# These say how pages are allocated, shared or read. Windows are in a key as part of their group.
OF_THE_USE = {
    "alignment": 512,
    "attention_chunk_size": 48,
    "block_stride_alignment": 256,
    "cache_role": specs.SparseCacheRole.INDEXER,
    "dcp_sharded": False,
    "extra_retained_tokens": 0,
    "is_index_group_leader": True,
    "mamba_cache_mode": "align",
    "max_tp_shards": 2,
    "non_causal_multi_token_decode": True,
    "num_prefill_checkpoint_blocks": 1,
    "num_speculative_blocks": 1,
    "page_size_padded": 1024,
    "prefill_checkpoint_alignment": 16,
    "sliding_window": 40,
    "topk_buffer_width": 2048,
    "tp_replicated": True,
}
FIELDS = [
    (kind, field.name)
    for kind in ("full", "mla", "window", "chunked", "state")
    for field in dataclasses.fields(make_group(kind, ["layer"])[1])
]


def key_of(start, **options):
    try:
        return start(**options).store.layout.model
    except ConfigError:
        return "refused"


def vllms_pages(spec, layout, layers=2, pages=3):
    """A layer as vLLM's own allocator lays it out."""
    strides = specs.compute_layout_strides(spec, pages, layers, layout)
    place = specs.KVCacheTensor(layers * pages * spec.page_size_bytes, ["a", "b"], strides[0], strides[1])
    return specs.create_kv_cache_views(torch.zeros(place.size, dtype=torch.int8), spec, pages, layout, place)[0]


def order_of_bytes(page):
    """For each of a page's items, its place among them in memory."""
    return torch.arange(page.untyped_storage().nbytes()).as_strided(page.shape, page.stride()).flatten().argsort()


@pytest.mark.parametrize(("kind", "field"), FIELDS)
def test_another_value_in_a_cache_spec_gives_a_miss_or_equal_pages(start, kind, field):
    """A field that a new vLLM adds fails here until it is in one of the two tables."""
    changes = {field: (OF_THE_BYTES | OF_THE_USE)[field]}
    kinds = ("full:first", kind)
    is_shared = key_of(start, kinds=kinds) == key_of(start, kinds=kinds, changes={kind: changes})
    assert is_shared == (field in OF_THE_USE)
    if is_shared:
        both = make_group(kind, ["layer"])[1], make_group(kind, ["layer"], **changes)[1]
        usual, changed = (vllms_pages(spec, KVCacheLayout.LBNHC)[0] for spec in both)
        assert (usual.dtype, usual.shape, usual.stride()[1:]) == (changed.dtype, changed.shape, changed.stride()[1:])


def test_a_field_of_a_later_vllm_is_keyed_only_when_it_is_set(start):
    def later(**values):
        def extend(spec):
            fields = [("rotation", int, dataclasses.field(default=0))]
            kind = dataclasses.make_dataclass(type(spec).__name__, fields, bases=(type(spec),), frozen=True)
            return kind(**vars(spec), **values)

        return key_of(start, in_the_workers=extend)

    assert key_of(start) == later() != later(rotation=1)


def test_layouts_share_a_key_only_if_their_pages_are_in_one_order():
    spec, orders = make_group("full", ["layer"])[1], {}
    for layout in KVCacheLayout:
        (pages,) = page_tensors("layer", vllms_pages(spec, layout), spec)
        orders.setdefault(describe([pages])[0], set()).add(tuple(order_of_bytes(pages[0]).tolist()))
    assert [len(found) for found in orders.values()] == [1, 1]


def test_every_variable_that_vllm_reads_for_layouts_is_tested_here():
    tested = {"VLLM_KV_CACHE_LAYOUT", "VLLM_SSM_CONV_STATE_LAYOUT", "VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT"}
    assert {name for name in envs.environment_variables if "LAYOUT" in name} == tested


def test_a_compressed_page_is_copied_with_its_padding():
    """vLLM puts the second kernel block of such a page half way through the padded bytes."""
    shape = {"block_size": 512, "head_size": 132, "dtype": torch.uint8, "tokens_per_state": 4, "alignment": 576}
    spec = make_group("mla", ["layer"], **shape)[1]
    view = vllms_pages(spec, KVCacheLayout.BLHNC)
    (pages,) = page_tensors("layer", view, spec)
    assert (math.prod(view.shape[1:]), pages[0].nbytes, spec.page_size_bytes) == (16_896, 17_280, 17_280)
    assert [page.data_ptr() for page in pages] == [page.data_ptr() for page in view]


@pytest.mark.parametrize(("order", "split"), [((1, 0, 2), 1), ((2, 0, 1), 1), ((0, 1, 2), 2), ((1, 0, 2), 4)])
def test_each_page_layout_comes_back_and_never_serves_another(start, order, split):
    loaded(start())
    engine = start(order=order, split=split, kinds=("fp8",) if order[-1] != 2 else ("full",))
    assert [loaded(engine), loaded(engine)] == [0, 192]


def other_conv_layout(patch):
    patch.setenv("VLLM_SSM_CONV_STATE_LAYOUT", {"SD": "DS", "DS": "SD"}[get_conv_state_layout()])


def other_gpu(patch):
    patch.setattr(type(current_platform), "get_device_capability", lambda *_: DeviceCapability(10, 0))


SAME_SIZE = {
    "a state's layout": ("state", other_conv_layout, 0),
    "a state's GPU": ("state", other_gpu, 0),
    "a shuffled page": ("full", lambda patch: patch.setenv("VLLM_ROCM_SHUFFLE_KV_CACHE_LAYOUT", "1"), 0),
    "a packed page's GPU": ("packed", other_gpu, 0),
    "a plain page's GPU": ("fp8", other_gpu, 192),
    "a layout that plain pages do not use": ("full", other_conv_layout, 192),
}


@pytest.mark.parametrize(("kind", "change", "hit"), SAME_SIZE.values(), ids=SAME_SIZE)
def test_pages_of_one_size_share_a_key_only_if_their_format_is_the_same(start, monkeypatch, kind, change, hit):
    kinds = ("full", kind) if kind == "state" else (kind,)
    loaded(start(kinds=kinds))
    with monkeypatch.context() as patch:
        change(patch)
        get_conv_state_layout.cache_clear()
        changed = loaded(start(kinds=kinds))
    get_conv_state_layout.cache_clear()
    assert (changed, loaded(start(kinds=kinds))) == (hit, 192)


def test_another_number_of_ranks_or_other_weights_miss_and_another_replica_hits(start):
    def second_replica(config):
        config.parallel_config.data_parallel_index = 1

    def other_rope(config):
        config.model_config.hf_config.rope_parameters["rope_theta"] = 5.0

    loaded(start(tp=2))
    others = [{}, {"pp": 2}, {"tp": 2, "kinds": ("fp8",)}, {"tp": 2, "extra": {"fingerprint": "new"}}]
    others += [{"tp": 2, "tweak": other_rope}, {"tp": 2, "tweak": second_replica}]
    assert [loaded(start(**options)) for options in (*others, {"tp": 2})] == [0] * 5 + [192] * 2


def test_the_shares_of_context_parallel_ranks_are_part_of_the_key(start):
    interleaved = setting("parallel_config.cp_kv_cache_interleave_size", 4)
    keys = [key_of(start, tp=2, **options) for options in ({}, {"dcp": 2}, {"dcp": 2} | interleaved)]
    assert (len(set(keys)), key_of(start, tp=2, **interleaved)) == (3, keys[0])


def test_the_drafters_method_and_weights_are_part_of_the_key(start):
    changes = [{}, setting("speculative_config.method", "eagle3")]
    changes.append(setting("speculative_config.draft_model_config.model", "another drafter"))
    assert len({key_of(start), *(key_of(start, lookahead=1, **change) for change in changes)}) == 4
    assert key_of(start, lookahead=0, **setting("speculative_config.method", "ngram")) == key_of(start)


@pytest.mark.parametrize("kinds", [("full",), ("packed",), ("full", "state")], ids=str)
def test_another_vllm_misses_unless_it_is_told_to_keep_the_cache(start, monkeypatch, kinds):
    loaded(start(kinds=kinds))
    first = {"vllm_version": vllm.__version__}
    monkeypatch.setattr(vllm, "__version__", "9.0.0")
    assert [loaded(start(extra, kinds=kinds)) for extra in (first, {})] == [192, 0]
    assert loaded(start(first, kinds=kinds, order=(1, 0, 2))) == 0


def test_a_request_can_make_several_pins_and_a_gateways_deletion_ends_them_and_vllms_own_pages(start):
    engine, salt = start({"timeout": 200}), {"cache_salt": "acme:tierkv:ann", "kv_seed": "ann"}
    told = engine.ask(PROMPT, {"pin": [{"tokens": 64, "ttl": 60}, {"tier": "disk"}]}, **salt)["pins"]
    wait_for(lambda: len(engine.store.pins()) == 2)
    made = {pin.id: pin.tokens for pin in engine.store.pins()}
    assert [made[one.get("pin") or one["pending_pin"]] for one in told] == [64, 192]
    assert [loaded(engine, cache_salt=name, kv_seed=name) for name in ("acme", "acme:tierkv:bo", "globex")] == [0, 0, 0]

    def own_hit(name):
        request = engine.add(PROMPT, cache_salt=name, kv_seed=name)
        tokens = engine.scheduler.kv_cache_manager.get_computed_blocks(request)[1]
        engine.drain()
        return tokens

    assert [own_hit("acme"), own_hit("acme"), own_hit("globex")] == [0, 192, 192]
    request = engine.add([1], params={"tierkv": {"delete": True}}, cache_salt="acme:tierkv:any")
    engine.drain()
    assert engine.answers[request.request_id].kv_transfer_params["tierkv"]["deleted_blocks"] == 3 * 6
    assert (own_hit("acme"), own_hit("globex"), engine.store.pins()) == (0, 192, [])
    assert loaded(engine, **salt) == 0


@pytest.mark.parametrize("kinds", [("window",), ("full", "window"), ("full", "state")], ids="+".join)
@pytest.mark.parametrize("is_preempted", [False, True])
def test_a_deletion_takes_the_pages_that_a_request_lost_before_its_end(start, kinds, is_preempted):
    engine = start({"timeout": 200}, kinds=kinds)
    request, pool = engine.add(PROMPT, generate=60, cache_salt="acme"), engine.scheduler.kv_cache_manager.block_pool
    while is_preempted and not request.output_token_ids:
        engine.step()
    if is_preempted:
        engine.scheduler.running.remove(request)
        engine.scheduler._preempt_request(request, 0.0)
        engine.abort(request)
    engine.drain()
    assert any(page.block_hash for page in pool.blocks)
    engine.add([1], params={"tierkv": {"delete": True}}, cache_salt="acme:tierkv:any")
    engine.drain()
    assert not any(page.block_hash for page in pool.blocks)
