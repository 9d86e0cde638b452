"""Tiny models of real architectures, with random weights."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

_COMMON = {
    "vocab_size": 200,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "initializer_range": 0.2,  # Large enough that a token far back changes the logits.
}
_DELTA = {"head_dim": 8, "linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8}
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},
    "deepseek_v3": {**_LATENT, "num_key_value_heads": 4, "first_k_dense_replace": 4},
    "mistral": {"sliding_window": 14},
    "gemma3_text": {"sliding_window": 20, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "mamba": {"state_size": 4, "num_hidden_layers": 2},
    "mamba2": {"state_size": 4, "num_heads": 4, "head_dim": 16, "n_groups": 1, "chunk_size": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "mamba_d_state": 4},
    "qwen3_5_text": {**_DELTA, "linear_num_value_heads": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8},
}


def tiny(architecture="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = AutoConfig.for_model(architecture, **_COMMON | ARCHITECTURES.get(architecture, {}) | changes)
    return AutoModelForCausalLM.from_config(config).eval()


def prompt(length, seed=0, after=None):
    ids = torch.randint(3, 200, (1, length), generator=torch.Generator().manual_seed(seed))
    return ids if after is None else torch.cat([after, ids], dim=1)


def left_padded(rows):
    width = max(row.shape[1] for row in rows)
    ids = torch.cat([torch.nn.functional.pad(row, (width - row.shape[1], 0)) for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def generate(model, ids=None, tokens=4, **options):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True} | options
    return model.generate(ids, min_new_tokens=tokens, max_new_tokens=tokens, **options)


def assert_close(found, wanted):
    """For runs split at different tokens, which round differently. Wrong KV is off by a hundred times this."""
    assert torch.equal(found.sequences, wanted.sequences)
    torch.testing.assert_close(torch.stack(found.logits), torch.stack(wanted.logits), atol=3e-4, rtol=1e-4)


def own_cache(model, ids, split):
    """What plain transformers has in memory after it has prefilled `ids`, cut back to `split` tokens."""
    cache = DynamicCache(config=model.config)
    with torch.no_grad():
        model(ids, cache=cache, logits_to_keep=1)
    cache.crop(split - ids.shape[1])
    return cache
