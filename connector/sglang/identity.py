"""What changes the KV and is not in SGLang's page hashes.

Those cover the tokens, media, `cache_salt`, `extra_key` and an adapter's id, and nothing about the model.
"""

import json
import os
from typing import Any

import sglang
from sglang.srt.runtime_context import get_context, get_parallel

from tierkv.connector.checkpoint import checkpoint_fingerprint
from tierkv.errors import ConfigError
from tierkv.keys import digest

# Server arguments that change the values in a page, or the order of its bytes.
_ARGUMENTS = (
    "attention_backend",
    "context_length",
    "cp_kv_layout",
    "decode_attention_backend",
    "dllm_algorithm",
    "dtype",
    "enable_deepseek_v4_fp4_indexer",
    "enable_dsa_cache_layer_split",
    "enable_dsa_fp4_indexer",
    "enable_fp4_indexer",
    "enable_int8_mamba_checkpoint",
    "enable_multi_layer_eagle",
    "enable_page_major_kv_layout",
    "image_processor_backend",
    "indexer_kv_cache_dtype",
    "inkling2_loop_num_passes",
    "inkling2_loop_share_cache",
    "is_embedding",
    "json_model_override_args",
    "kv_cache_dtype",
    "linear_attn_backend",
    "load_format",
    "lora_target_modules",
    "mamba_ssm_dtype",
    "mm_process_config",
    "model_impl",
    "model_loader_extra_config",
    "modelopt_quant",
    "prefill_attention_backend",
    "qsa_indexer_dtype",
    "quantization",
    "speculative_algorithm",
    "speculative_draft_attention_backend",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_model_quantization",
    "training_free_loop",
)
_SMALL_FILES = ("quantization_param_path", "decrypted_config_file", "decrypted_draft_config_file")
# With these, and with other formats, the files under --model-path do not say what the weights are.
_OTHER_SOURCES = ("modelopt_checkpoint_restore_path", "kt_weight_path", "custom_weight_loader", "uno_lora_path")
_FILE_FORMATS = (
    "auto",
    "bitsandbytes",
    "fastsafetensors",
    "gguf",
    "instanttensor",
    "layered",
    "mistral",
    "npcache",
    "presharded",
    "pt",
    "runai_streamer",
    "safetensors",
    "sharded_state",
)
_ADVICE = 'Set "fingerprint" in the extra config to text that changes whenever the weights do.'


def argument(name: str) -> Any:
    """A server argument as SGLang has resolved it."""
    try:
        return get_context().config_leaf(name)
    except ValueError as error:
        raise ConfigError(f"tierkv cannot read the server argument {name} of this SGLang: {error}") from None


def rank_folder(config: Any) -> str:
    # SGLang's `dp_rank` counts only groups of data-parallel attention: it is 0 in every whole replica.
    replica = get_parallel().dp_rank or 0
    return f"replica{replica}-dp{config.dp_rank}-pp{config.pp_rank}-cp{config.attn_cp_rank}-tp{config.tp_rank}"


def engine_identity(config: Any, fingerprint: str | None) -> bytes:
    """Covers the weights, the arguments and this rank's share. The pools add their own shapes."""
    for name in _OTHER_SOURCES:
        if argument(name) and not fingerprint:
            raise ConfigError(f"With --{name.replace('_', '-')}, tierkv cannot tell which weights are used. {_ADVICE}")
    if argument("load_format") not in _FILE_FORMATS and not fingerprint:
        raise ConfigError(f"With --load-format {argument('load_format')}, tierkv cannot read the weights. {_ADVICE}")
    facts = {
        "sglang": sglang.__version__,  # Its page formats and kernels change with no mark in the hashes.
        "weights": fingerprint or _weights(argument("model_path"), argument("revision"), None),
        "draft": _weights(
            argument("speculative_draft_model_path"), argument("speculative_draft_model_revision"), fingerprint
        ),
        # An adapter given at launch gets its id from its name and path, whatever its files hold.
        "adapters": {ref.lora_id: _weights(ref.lora_path, None, fingerprint) for ref in argument("lora_paths") or ()},
        # Pools hold every fp8 format as bytes. The true dtype is found only at the end of this name.
        "dtype": (config.model_name or "").rpartition("dtype_")[2],
        "tp": (config.tp_rank, config.tp_size),
        "pp": (config.pp_rank, config.pp_size, os.environ.get("SGLANG_PP_LAYER_PARTITION")),
        "cp": (config.attn_cp_rank, config.attn_cp_size),
        "arguments": {name: argument(name) for name in _ARGUMENTS},
        "files": {name: _weights(argument(name), None, fingerprint) for name in _SMALL_FILES},
    }
    return digest(json.dumps(facts, sort_keys=True, default=repr))


def _weights(name_or_path: str | None, revision: str | None, fallback: str | None) -> str | None:
    if not name_or_path:
        return None
    try:
        if argument("download_dir") and not os.path.exists(name_or_path):
            raise ConfigError(f"With --download-dir, tierkv cannot tell which {name_or_path} was loaded. {_ADVICE}")
        return checkpoint_fingerprint(name_or_path, revision)
    except ConfigError:
        if fallback:
            return digest(fallback, name_or_path, revision or "").hex()
        raise
