"""Models of real architectures with random weights, and servers of them."""

import json
import random
import time

import torch
import transformers

from tests.engines.vllm_server import Server, cache_of, stats, tierkv_config
from tests.support.waiting import wait_for

LAYERS, HEAD_WIDTH, PAGE_TOKENS, ITEM_BYTES = 4, 64, 32, 2
_COMMON = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": HEAD_WIDTH,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,  # Wide enough that a wrong page changes the log-probabilities.
}
_WINDOWS = {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"] * 2}
_EXPERTS = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
_OWN = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": _WINDOWS,
    "gpt_oss": _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "qwen3_next": _EXPERTS
    | {"num_experts": 4, "shared_expert_intermediate_size": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    | {"linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "deepseek_v3": _EXPERTS
    | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 2, "q_lora_rank": 64}
    | {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    | {"kv_lora_rank": 512, "qk_rope_head_dim": 64},  # The real widths, which the CPU's kernel is compiled for.
}


def make_model(architecture, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **_COMMON | _OWN[architecture] | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def random_prompt(seed, tokens=300):
    return random.Random(seed).choices(range(5, 500), k=tokens)


PROMPT = random_prompt(0)
HIT = len(PROMPT) // PAGE_TOKENS * PAGE_TOKENS


class Deployment:
    """A model, its flags and its cache's folder."""

    def __init__(self, scratch, model, *flags):
        self.folder, self._scratch = scratch / "cache", scratch
        self.connector = tierkv_config(self.folder, host="32MiB", block_tokens=PAGE_TOKENS)
        self._flags = [*flags, "--dtype", "bfloat16", "--skip-tokenizer-init", "--return-tokens-as-token-ids"]
        self._flags += ["--worker-extension-cls", "tests.engines.vllm_probe.Probe"]
        model.save_pretrained(scratch / "model")
        # KV outlasts a run only if the weights are older than the process, whose age is known to within a second.
        time.sleep(1.1)

    def serve(self, launcher, connector=None, *more):
        flags = [*self._flags, *more, "--kv-transfer-config", json.dumps(connector or self.connector)]
        return Server(self._scratch, *flags, model=self._scratch / "model", context=512, launcher=launcher)

    def flush(self, replica=0):
        wait_for(lambda: not stats(self.folder, replica)["leases"])
        cache_of(self.folder, replica).flush()

    def tier(self, name, replica=0):
        return stats(self.folder, replica)["tiers"][name]

    def compare_across_a_restart(self, launchers):
        """The disk must give what vLLM's own cache gave. Returns the tokens that hit, and the bytes of KV stored."""
        with self.serve(launchers[0]) as server:
            cold, own_hit = server.answer(PROMPT), server.answer(PROMPT)
            assert (cold.cached_tokens, stats(self.folder)["hit_tokens"]) == (0, 0)
            self.flush()
            stored_bytes = self.tier("host")["used_bytes"]
        with self.serve(launchers[1]) as server:
            server.answer(random_prompt(1))  # So that the load goes to other pages than were saved.
            assert server.answer(PROMPT) == own_hit
            assert self.tier("disk")["hit_tokens"] == own_hit.cached_tokens > 0
        return own_hit.cached_tokens, stored_bytes
