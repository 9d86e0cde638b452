"""Tiny models of each family in vLLM 0.35, killed and started again. vllm_launcher.py says what is stood in for."""

import contextlib

import pytest
import torch

from tests.engines.tiny_models import (
    HEAD_WIDTH,
    HIT,
    ITEM_BYTES,
    LAYERS,
    PAGE_TOKENS,
    PROMPT,
    Deployment,
    make_model,
    random_prompt,
)
from tests.engines.vllm_server import stats
from tierkv.service.gateway.settings import GatewaySettings
from tierkv.service.gateway.upstream.servers import Servers, salt_of

pytestmark = pytest.mark.timeout(900)

HEAD_BYTES = 2 * HEAD_WIDTH * ITEM_BYTES  # A token's key and value in one layer.
TWO_RANKS = ("--tensor-parallel-size", 2)


@pytest.mark.parametrize(
    ("architecture", "kv_heads", "flags"),
    [
        ("qwen3", 2, TWO_RANKS),
        ("qwen3", 1, TWO_RANKS),
        ("llama", 1, TWO_RANKS),
        ("qwen3", 2, ("--pipeline-parallel-size", 2)),
    ],
    ids=["a head on each rank", "a copied head", "a copied head in the Transformers back end", "pipeline stages"],
)
def test_two_ranks_store_each_head_once(tmp_path, launchers, architecture, kv_heads, flags):
    deployment = Deployment(tmp_path, make_model(architecture, num_key_value_heads=kv_heads), *flags)
    assert deployment.compare_across_a_restart(launchers) == (HIT, HIT * LAYERS * kv_heads * HEAD_BYTES)


def test_gpt_oss_keeps_only_the_windows_that_end_its_prompt(tmp_path, launchers):
    deployment = Deployment(tmp_path, make_model("gpt_oss"))
    assert deployment.compare_across_a_restart(launchers) == (HIT, (HIT + 64) * LAYERS // 2 * 2 * HEAD_BYTES)


@pytest.mark.parametrize("flags", [(), TWO_RANKS], ids=["one rank", "a copied head beside sharded states"])
def test_qwen3_next_resumes_from_one_stored_state(tmp_path, launchers, flags):
    model = make_model("qwen3_next", num_key_value_heads=1)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-5)  # A state would otherwise fade in a few tokens, and a wrong one go unseen.
    deployment = Deployment(tmp_path, model, "--enable-prefix-caching", "--mamba-ssm-cache-dtype", "float32", *flags)
    hit, stored_bytes = deployment.compare_across_a_restart(launchers)
    state_bytes = 2 * HEAD_WIDTH**2 * 4 + 3 * 6 * HEAD_WIDTH * ITEM_BYTES  # Two heads' matrices, and three inputs.
    assert stored_bytes == pytest.approx(hit * HEAD_BYTES + 3 * state_bytes, rel=0.05)


def test_deepseek_v3_is_stored_by_one_rank_and_loaded_by_both(tmp_path, launchers):
    """vLLM has a prefix cache for MLA only on a processor with AMX, so the pages are compared too."""
    deployment = Deployment(tmp_path, make_model("deepseek_v3"), *TWO_RANKS)
    with deployment.serve(launchers[0]) as server:
        server.answer(PROMPT)
        computed = server.ask_workers("hash_first_pages", HIT)
        deployment.flush()
        assert deployment.tier("host")["used_bytes"] == HIT * LAYERS * (512 + 64) * ITEM_BYTES
        first_hit = server.answer(PROMPT)
        assert (stats(deployment.folder)["hit_tokens"] == 0) == torch.cpu._is_amx_tile_supported()
    with deployment.serve(launchers[1]) as server:
        assert server.answer(PROMPT) == first_hit
        assert deployment.tier("disk")["hit_tokens"] == first_hit.cached_tokens == HIT
        assert server.ask_workers("hash_first_pages", HIT) == computed
    assert [len(rank) for rank in computed] == [LAYERS, LAYERS]
    assert all(page for rank in computed for layer in rank.values() for page in layer)


def test_replicas_hit_each_others_prefixes(tmp_path, launchers):
    deployment = Deployment(tmp_path, make_model("qwen3"), "--data-parallel-size", 2, "--api-server-count", 1)
    prompts, own_hits = [PROMPT, random_prompt(1)], []
    with deployment.serve(launchers[0]) as server:
        for replica, prompt in enumerate(prompts):
            server.answer(prompt, replica=replica)
            own_hits.append(server.answer(prompt, replica=replica))
            deployment.flush(replica)
    with deployment.serve(launchers[1]) as server:
        assert deployment.tier("host")["capacity_bytes"] == 2 * 32 * 2**20
        for replica in (0, 1):
            assert server.answer(prompts[1 - replica], replica=replica) == own_hits[1 - replica]
            server.wait_for_metric("tierkv_disk_hit_tokens_total", HIT, f'engine="{replica}"')
        assert deployment.tier("disk")["hit_tokens"] == 2 * HIT

        def hits():
            return [server.answer(PROMPT, replica=n, cache_salt=salt_of("acme")).cached_tokens for n in (1, 0)]

        assert hits()[0] == 0
        assert hits() == [HIT, HIT]
        with contextlib.closing(Servers(GatewaySettings(upstream=(server.url,)))) as gateway:
            assert gateway.delete(["acme"]) == HIT // PAGE_TOKENS
        assert hits()[0] == 0
