"""EAGLE in vLLM 0.32, since 0.35 cannot speculate on a CPU without Triton.

A wrong page of the drafter's only makes its drafts worse, and changes no answer. So the pages are compared.
"""

import json

import pytest
import torch
from safetensors.torch import save_file

from tests.engines.tiny_models import HIT, LAYERS, PAGE_TOKENS, PROMPT, Deployment, make_model
from tests.engines.vllm_server import stats

pytestmark = pytest.mark.timeout(900)


def save_drafter(folder):
    """One decoder layer, whose input is a projection of a position's hidden state and the next token's embedding."""
    model = make_model("llama", num_hidden_layers=1)
    weights = {name: weight for name, weight in model.model.state_dict().items() if name.startswith("layers.")}
    del weights["layers.0.input_layernorm.weight"]
    weights["fc.weight"] = torch.randn(model.config.hidden_size, 2 * model.config.hidden_size) * 0.1
    model.config.architectures = ["LlamaForCausalLM"]
    model.config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")


def test_the_drafters_pages_come_back_and_a_blocks_key_covers_the_next_token(tmp_path, launchers):
    save_drafter(tmp_path / "drafter")
    speculation = {"method": "eagle", "model": str(tmp_path / "drafter"), "num_speculative_tokens": 2}
    deployment = Deployment(tmp_path, make_model("llama"), "--speculative-config", json.dumps(speculation))
    with deployment.serve(launchers[0]) as server:
        cold = server.answer(PROMPT)
        [computed] = server.ask_workers("hash_first_pages", HIT)
        assert server.metric("spec_decode_num_draft_tokens_total") > 0
        deployment.flush()
    assert len(computed) == LAYERS + 1
    assert all(page for layer in computed.values() for page in layer)

    with deployment.serve(launchers[1]) as server:
        loaded = server.answer(PROMPT)
        assert deployment.tier("disk")["hit_tokens"] == loaded.cached_tokens == HIT
        assert server.ask_workers("hash_first_pages", HIT) == [computed]
        assert loaded.logprobs[0] == pytest.approx(cold.logprobs[0], abs=0.05)

        end = 5 * PAGE_TOKENS
        for changed, hit in ((end, end - PAGE_TOKENS), (end + 1, end)):
            server.forget_own_cache()
            before = stats(deployment.folder)["hit_tokens"]
            answer = server.answer([*PROMPT[:changed], PROMPT[changed] + 1, *PROMPT[changed + 1 :]])
            assert answer.cached_tokens == stats(deployment.folder)["hit_tokens"] - before == hit
