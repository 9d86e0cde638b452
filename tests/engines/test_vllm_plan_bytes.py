"""The planner's bytes and weights, against the models that vLLM itself builds. It needs a process of its own."""

from collections import Counter
from types import SimpleNamespace

import pytest

from tests.engines.vllm_specs import build  # isort: skip (It must come before any import of vLLM.)
from tests.planner.flagships import FLAGSHIPS
from tierkv.connector.vllm.formats import _may_use_its_padding
from tierkv.connector.vllm.groups import page_groups
from tierkv.connector.vllm.model import equal_ranks
from tierkv.planner.model import describe

BLOCK_TOKENS = 64
CASES = [(name, 8, "auto") for name in FLAGSHIPS]
CASES += [(name, 2, "fp8") for name in ("DeepSeek V3", "GLM 5.2", "Kimi K3", "MiniMax M3", "Qwen3.5", "gpt-oss")]
CASES += [("Qwen3 32B", 16, "nvfp4"), ("Qwen3.5", 4, "nvfp4"), ("DeepSeek V3.2", 8, "nvfp4_ds_mla")]


def kept(config, model, groups):
    """The bytes of a token and of a prompt's end, as the connector stores them and as the GPUs have them."""
    ranks, stored, resident = config.parallel_config.tensor_parallel_size, Counter(), Counter()
    wanted = [number for number, group in enumerate(groups) if group.prefix_cacheable]
    found = page_groups(config, SimpleNamespace(kv_cache_groups=groups, prefix_cacheable_group_ids=wanted))
    for number, group in found.items():
        specs = groups[number].kv_cache_specs
        for name, copies in equal_ranks(config, SimpleNamespace(get_model=lambda: model), specs).items():
            spec = specs[name]
            page = spec.page_size_bytes if _may_use_its_padding(spec) else spec.real_page_size_bytes
            block = max(BLOCK_TOKENS, group.page_tokens)
            tokens = -(-(group.window - 1) // block) * block if group.window else 1
            nbytes = page if group.recurrent else page * tokens / group.page_tokens
            kind = "end" if group.recurrent or group.window else "token"
            stored[kind] += nbytes * ranks / copies
            resident[kind] += nbytes * ranks
    return stored, resident, [group.page_tokens for group in found.values() if group.recurrent]


@pytest.mark.parametrize(("name", "ranks", "dtype"), CASES)
def test_the_plan_has_the_bytes_that_the_connector_would_store(tmp_path, name, ranks, dtype):
    plan = describe(name, FLAGSHIPS[name], dtype, ranks)
    stored, resident, steps = kept(*build(tmp_path, FLAGSHIPS[name], ranks, dtype, 10 if "fp4" in dtype else 9))
    end = plan.window_bytes * plan.window_tokens + plan.state_bytes
    assert (plan.full_bytes, end) == pytest.approx((stored["token"], stored["end"]), rel=0.002)
    copied = plan.full_bytes * plan.copies, end * plan.snapshot_copies
    assert copied == pytest.approx((resident["token"], resident["end"]), rel=0.002)
    assert {*steps} <= {plan.page_tokens}


@pytest.mark.parametrize("name", FLAGSHIPS)
def test_the_plan_has_the_weights_of_vllms_model(tmp_path, name):
    described = FLAGSHIPS[name]
    config, model, _ = build(tmp_path, described)
    plan, text = describe(name, described), config.model_config.hf_text_config
    weights = {name: weight for name, weight in model.named_parameters() if weight.ndim > 1}
    chosen = [getattr(text, key, 0) for key in ("num_experts_per_tok", "num_experts_per_token", "top_k_experts")]
    met = described.get("moe_topk", 0) * 2 / 3 or next(filter(None, chosen), 0)  # A third of LongCat's are empty.
    active = sum(w[0].numel() * met if w.ndim == 3 and "experts" in n else w.numel() for n, w in weights.items())
    assert plan.token_flops / 2 == pytest.approx(active, rel=0.03)
    assert plan.weight_bytes / 2 == pytest.approx(sum(weight.numel() for weight in weights.values()), rel=0.01)
