import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.connector.models import ARCHITECTURES, prompt, tiny
from tests.planner.flagships import FLAGSHIPS
from tierkv.errors import ConfigError
from tierkv.planner.configuration import CHECKED, read_config
from tierkv.planner.model import EXAMPLE, describe

MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
MORE = {
    "gpt2": {"num_key_value_heads": 4},
    "falcon": {"num_key_value_heads": 1},
    "qwen2": {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1},
    "bamba": {**MAMBA, "attn_layer_indices": [2]},
}
DEEPSEEK = {**EXAMPLE, "num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
TOKENS = 30


@pytest.mark.parametrize("architecture", ARCHITECTURES | MORE)
def test_sizes_are_those_of_the_cache_that_transformers_fills(architecture, tmp_path):
    real = tiny(architecture, **MORE.get(architecture, {})).to(torch.bfloat16)
    real.config.dtype = torch.bfloat16
    real.config.save_pretrained(tmp_path)
    with torch.no_grad():
        layers = real(prompt(TOKENS), use_cache=True).cache.layers
    attention = [layer for layer in layers if getattr(layer, "keys", None) is not None]
    inputs, states = (
        [state for layer in layers for state in getattr(layer, name, {}).values() if state is not None]
        for name in ("conv_states", "recurrent_states")
    )

    model = describe(architecture, read_config(str(tmp_path)))
    kept = model.full_bytes * TOKENS + model.window_bytes * (model.window - 1)
    assert kept == sum(layer.keys.nbytes + layer.values.nbytes for layer in attention)
    # vLLM keeps a state in the model's dtype, and leaves out the newest input of a convolution.
    assert model.state_bytes == 2 * sum(state.numel() for state in (*states, *(state[..., 1:] for state in inputs)))


@pytest.mark.parametrize(
    ("config", "options", "nbytes"),
    [
        (EXAMPLE, {}, 131_072),
        (EXAMPLE, {"kv_dtype": "FP8"}, 65_536),
        (EXAMPLE | {"torch_dtype": "float32"}, {}, 262_144),
        (EXAMPLE, {"ranks": 8}, 131_072),
        (EXAMPLE, {"ranks": 16}, 131_072),
        (EXAMPLE | {"sliding_window": 4096, "use_sliding_window": False}, {}, 131_072),
        ({"text_config": EXAMPLE, "vision_config": {"num_hidden_layers": 2}}, {}, 131_072),
        (DEEPSEEK, {}, 70_272),
        (DEEPSEEK, {"ranks": 8}, 70_272),
        (FLAGSHIPS["DeepSeek V3.2"], {"kv_dtype": "fp8"}, 61 * (656 + 132)),
        (FLAGSHIPS["GLM 5.2"], {}, 78 * 1152 + 21 * 132),
        (FLAGSHIPS["LongCat Flash"], {}, 56 * 1152),
        (EXAMPLE, {"kv_dtype": "nvfp4"}, 36_864),
        (EXAMPLE | {"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, {}, 65_536),
    ],
)
def test_dtype_and_ranks(config, options, nbytes):
    assert describe("m", config, **options).full_bytes == nbytes


def test_a_quantization_in_a_file_beside_the_config_sizes_the_weights_and_the_kv(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(EXAMPLE))
    quantization = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": quantization}))
    model = describe("m", read_config(str(tmp_path)))
    assert (model.full_bytes, round(model.weight_bytes / 1e9)) == (65_536, 9)


@pytest.mark.parametrize(
    ("config", "full_layers"),
    [
        ({"model_type": "gemma2", "sliding_window": 4096, "head_dim": 128}, 16),
        ({"sliding_window": 1024, "sliding_window_pattern": 6}, 5),
        ({"attention_chunk_size": 8192, "no_rope_layers": []}, 8),
        ({"sliding_window": 4096, "use_sliding_window": True, "max_window_layers": 20}, 20),
    ],
)
def test_files_from_before_layer_types(config, full_layers):
    model = describe("m", EXAMPLE | config)
    assert (model.full_bytes, model.window_bytes) == (4096 * full_layers, 4096 * (32 - full_layers))


def test_the_work_of_a_token_is_twice_the_weights_that_it_meets():
    real = tiny()
    weights = sum(weight.numel() for weight in real.model.layers.parameters() if weight.ndim == 2)
    assert describe("m", real.config.to_dict()).token_flops == 2 * weights


@pytest.mark.parametrize(
    ("name", "billions", "embeddings"),
    [
        ("DeepSeek V3", 37, 1.9),
        ("DeepSeek V4 Flash", 13, 1.1),
        ("MiMo V2 Flash", 15, 1.2),
        ("Nemotron 3 Super", 12, 1.1),
        ("Qwen3.5", 17, 2.0),
        ("Gemma 4", 4, 0.7),
        ("gpt-oss", 5.1, 0.6),
    ],
)
def test_active_weights_are_the_makers_figures(name, billions, embeddings):
    assert describe(name, FLAGSHIPS[name]).token_flops / 2e9 + embeddings == pytest.approx(billions, rel=0.08)


def test_attention_costs_by_the_heads_of_a_latent_and_only_as_far_as_an_indexer_picks():
    dense, sparse = (describe(name, FLAGSHIPS[name]) for name in ("DeepSeek V3", "DeepSeek V3.2"))
    assert (dense.pair_flops, dense.near_flops) == (61 * 128 * 2 * (192 + 128), ())
    assert (sparse.pair_flops, sparse.near_flops) == (61 * 64 * 2 * 128, ((2048, 61 * 128 * 2 * (576 + 512)),))


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", sorted(CHECKED - {model["model_type"] for model in FLAGSHIPS.values()} - {"kimi_k2", "minimax_m3"})
)
def test_the_other_checked_types_have_the_weights_that_transformers_builds(kind):
    config = AutoConfig.for_model(kind, num_hidden_layers=4)
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in AutoModelForCausalLM.from_config(config).parameters())
    model = describe(kind, config.to_dict())
    assert (model.weight_bytes / 2, model.warnings) == (pytest.approx(weights, rel=0.01), ())


@pytest.mark.parametrize("name", FLAGSHIPS)
def test_a_flagship_is_understood_whole(name):
    assert describe(name, FLAGSHIPS[name], ranks=8).warnings == ()


@pytest.mark.parametrize(
    ("changes", "options", "warning"),
    [
        ({"model_type": "llama", "kv_compression": 4, "index_head_dim": 64}, {}, "index_head_dim, kv_compression."),
        ({"model_type": "novel"}, {}, "not been checked on models of type 'novel'"),
        ({"dtype": "float32"}, {}, "give --kv-dtype bf16"),
        ({}, {"ranks": 3}, "cannot divide 32 attention heads"),
    ],
)
def test_a_doubt_is_a_warning(changes, options, warning):
    assert [warning in said for said in describe("m", EXAMPLE | changes, **options).warnings] == [True]


def test_a_hub_name_needs_no_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    assert describe(name, read_config(name)).full_bytes == 30 * 2 * 3 * 64 * 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "is not a config.json"),
        ("[]", "holds no object"),
        ("{}", "no 'num_hidden_layers'"),
        (json.dumps(EXAMPLE | {"num_key_value_heads": "8"}), "'num_key_value_heads' of m must be a whole number"),
        (json.dumps(EXAMPLE | {"layer_types": ["novel"]}), "'novel' layers.*--bytes-per-token"),
        (json.dumps(EXAMPLE | {"quantization_config": {"bits": -4}}), "sizes that are negative"),
        (json.dumps(EXAMPLE | {"layer_types": 3}), "not described as expected"),
        (json.dumps(EXAMPLE | {"layer_types": ["full_attention"]}), "has 32 layers, but names the kinds of 1"),
        (json.dumps(EXAMPLE | {"model_type": "deepseek_v41", "compress_ratios": [2] * 32}), "a kind of cache"),
    ],
)
def test_a_config_that_is_not_understood_is_refused(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ConfigError, match=message):
        describe("m", read_config(str(tmp_path)))
