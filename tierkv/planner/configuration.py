"""A model's config.json: its numbers by all their names, the kind of each layer, and what was not understood."""

import json
import os
import re
from pathlib import Path
from typing import Any

from tierkv.errors import ConfigError
from tierkv.extras import needs
from tierkv.sizes import MIB

SHORTCUT = "Give --bytes-per-token instead."
FULL, WINDOW, STATE = "full", "window", "state"

_MAX_CONFIG_BYTES, _MAX_LAYERS = 16 * MIB, 10_000
# The tests hold the rules for these against vLLM or transformers. Any other goes through transformers' own class
# first, which takes seconds as it imports torch.
CHECKED = {
    *("deepseek_v3", "deepseek_v32", "deepseek_v4", "gemma4_text", "glm4_moe", "glm_moe_dsa", "gpt_oss"),
    *("kimi_k2", "kimi_linear", "llama", "longcat_flash", "mimo_v2_flash", "minimax_m3", "minimax_m3_vl_text"),
    *("mistral", "mixtral", "nemotron_h", "qwen2", "qwen3", "qwen3_5_moe_text", "qwen3_5_text", "qwen3_moe"),
    "qwen3_next",
}
_LAYER_TYPES = {
    **dict.fromkeys(("full_attention", "attention", "*"), (FULL,)),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention", "minimax_m3_sparse"), (FULL,)),
    **dict.fromkeys(("sliding_attention", "chunked_attention"), (WINDOW,)),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), (STATE,)),
    **dict.fromkeys(("compressed_sparse_attention", "heavily_compressed_attention"), (FULL, WINDOW)),
    **dict.fromkeys(("mlp", "moe", "-", "E"), ()),
    "hybrid": (FULL, STATE),
}
_OF_THE_CACHE = re.compile(
    r"window|sliding|swa|kv|key_value|cache|att(n|ention)|layer|sparse|index|compress|mamba|ssm|linear|conv|state|"
    r"latent|lora|recurr|chunk|head|pattern|block|expert|moe|loop|local|global|shar"
)
_HARMLESS = re.compile(
    r"drop|bias|_eps|norm|rope|theta|scal(e|ar|ing)|softcap|logit|init|loss|mtp|nextn|router|(^|_)act|multiplier|"
    r"vocab|token_i|impl|output_|per_layer_input|_fp32|overlap|kernels|lm_head|^_|^(mamba_)?chunk_size|image|video|"
    r"^(use_cache|expert_dtype|zero_expert_type|attention_method|num_expert_group|num_hash_layers|attn_res_block_size|pruned_heads|qk_head_dim|max_window_layers)$|"
    r"^(sliding_window_(size|pattern)|attention_chunk_size|full_attention_interval|use_bidirectional_attention)$"
)


def read_config(name: str) -> dict[str, Any]:
    """`name` is a config.json, a folder that has one, or a model on the Hugging Face Hub.

    NVIDIA's checkpoints give their quantization, and that of their KV, in a file beside it.
    """
    path = Path(os.path.expanduser(name))
    if os.path.isdir(path):
        path /= "config.json"
    elif not os.path.exists(path) and path.suffix != ".json" and not name.startswith(("/", ".", "~")):
        path = _download(name)
    config = _read(path)
    if path.name == "config.json" and (beside := path.with_name("hf_quant_config.json")).exists():
        config["quantization_config"] = config.get("quantization_config") or _read(beside).get("quantization")
    return config


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            config = json.loads(file.read(_MAX_CONFIG_BYTES))
    except OSError as error:
        raise ConfigError(f"Cannot read {str(path)!r}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{str(path)!r} is not a config.json: {error}.") from None
    if not isinstance(config, dict):
        raise ConfigError(f"{str(path)!r} is not a config.json: it holds no object.")
    return config


def _download(name: str) -> Path:
    with needs("transformers", "A model's name"):
        from huggingface_hub import hf_hub_download
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # The hub and its HTTP client each raise their own kinds.
        raise ConfigError(
            f"{name!r} is no file, and the Hugging Face Hub gave no config.json for it ({type(error).__name__}). "
            "Check the name, run `hf auth login` if the model is gated, or give the path of its config.json."
        ) from None


def _completed(given: dict[str, Any]) -> dict[str, Any]:
    """With the defaults and the kinds of layer that transformers works out. Empty if it cannot."""
    try:
        from transformers import AutoConfig

        config = AutoConfig.for_model(**json.loads(json.dumps(given)))
        names = (*config.attribute_map, "layer_types", "layers_block_type")
        return config.to_dict() | {name: getattr(config, name, None) for name in names}
    except Exception:  # It is not installed, it does not know the type, or the type's class refuses the values.
        return {}


class Config:
    """The decoder's part of a configuration. It remembers what has been asked for, to say what has not."""

    def __init__(self, name: str, config: dict[str, Any]) -> None:
        inner = [config[key] for key in ("text_config", "llm_config") if isinstance(config.get(key), dict)]
        given = {key: value for part in (config, *inner) for key, value in part.items() if value is not None}
        self.name, self.type, self.warnings = name, str(given.get("model_type", "")), list[str]()
        self._own = {key for key, value in (inner[-1] if inner else config).items() if value}
        self._values, self._read = given, set[str]()
        self.layers = self.count("num_hidden_layers", "n_layer", "num_layers", "n_layers", default=0)
        if self.layers > _MAX_LAYERS:
            raise ConfigError(f"{name} has {self.layers:,} layers, and the limit is {_MAX_LAYERS:,}.")
        if self.type and self.type not in CHECKED:
            completed = _completed((inner[-1] if inner else config) | {"model_type": self.type})
            self._values = {key: value for key, value in completed.items() if value is not None} | given
            known = "so it is read by the names of its fields" if completed else "and transformers cannot complete it"
            self.warnings.append(
                f"The planner has not been checked on models of type {self.type!r}, {known}. Compare its bytes with "
                "`tierkv stats` of a running engine before you buy."
            )
        self.layers = self.count("num_hidden_layers", "n_layer", "num_layers", "n_layers")
        if self.type == "longcat_flash":  # Each of its layers attends twice.
            self.layers = 2 * self.count("num_layers", default=self.layers // 2)
        self.hidden = self.count("hidden_size", "n_embd", "d_model", default=0)

    def get(self, *keys: str, default: Any = None) -> Any:
        """The first of `keys` that is set."""
        self._read.update(keys)
        return next((self._values[key] for key in keys if self._values.get(key) not in (None, 0, "auto")), default)

    def has(self, key: str) -> bool:
        self._read.add(key)
        return key in self._values

    def count(self, *keys: str, default: int | None = None) -> int:
        if (value := self.get(*keys, default=default)) is None:
            raise ConfigError(f"{self.name} has no {keys[0]!r}, so the size of its KV is not known. {SHORTCUT}")
        if type(value) is not int or not 0 <= value < 2**32:
            key = next(key for key in keys if self._values.get(key) is value)
            raise ConfigError(f"{key!r} of {self.name} must be a whole number, not {value!r}. {SHORTCUT}")
        return value

    def unread(self) -> list[str]:
        """The file's own fields that may bear on the cache or the work, and that nothing has asked for."""
        return sorted(key for key in self._own - self._read if _OF_THE_CACHE.search(key) and not _HARMLESS.search(key))

    @property
    def heads(self) -> int:
        return self.count("num_attention_heads", "n_head", "n_heads")

    @property
    def head_dim(self) -> int:
        names = "head_dim", "attention_head_dim", "kv_channels"
        return self.count(*names, default=0) or self.count("hidden_size", "n_embd", "d_model") // self.heads

    @property
    def window(self) -> int:
        """Zero if no prompt is longer."""
        window = self.count("sliding_window", "attention_chunk_size", default=0)
        if self.has("use_sliding_window") and not self.get("use_sliding_window"):
            return 0
        return window if 1 < window < self.count("max_position_embeddings", default=2**31) else 0

    def layer_types(self) -> list[Any]:
        """By transformers' names, or Nemotron's letters."""
        numbers, get = range(self.layers), self.get
        if ratios := get("compress_ratios"):
            return ["compressed_sparse_attention" if ratios[n] > 1 else "sliding_attention" for n in numbers]
        if named := get("layer_types", "layers_block_type", "hybrid_override_pattern"):
            return list(named)
        other, full = "linear_attention", list[int]()
        if pattern := get("hybrid_layer_pattern"):
            other, full = "sliding_attention", [number for number in numbers if not pattern[number]]
        elif linear := get("linear_attn_config"):
            full = [number - 1 for number in linear["full_attn_layers"]]
        elif period := self.count("attn_layer_period", "full_attention_interval", default=4 * self._has_delta_nets):
            offset = self.count("attn_layer_offset", default=0) if self.has("attn_layer_offset") else period - 1
            full = list(numbers[offset::period])
        elif self.has("attn_layer_indices") or self.has("full_attn_idxs"):
            full = get("attn_layer_indices", "full_attn_idxs", default=[])
        elif kinds := get("attn_type_list"):
            full = [number for number, kind in enumerate(kinds) if kind]
        elif self.has("mamba_d_ssm"):
            other = "hybrid"
        elif not self.has("state_size"):
            other = "sliding_attention" if self.window else "full_attention"
            if self.has("attention_chunk_size"):
                full = [number for number, rope in enumerate(get("no_rope_layers", default=())) if not rope]
                full = full or list(numbers[3::4])
            elif period := self.count("sliding_window_pattern", default=0):
                full = list(numbers[period - 1 :: period])
            elif get("use_sliding_window"):
                full = list(numbers[: self.count("max_window_layers", default=0)])
        return ["full_attention" if number in full else other for number in numbers]

    @property
    def _has_delta_nets(self) -> bool:
        return self.has("linear_num_value_heads")

    def kinds(self, layer_type: Any) -> tuple[str, ...]:
        """What a layer keeps."""
        if layer_type not in _LAYER_TYPES:
            raise ConfigError(f"{self.name} has {layer_type!r} layers, which the planner does not know. {SHORTCUT}")
        return tuple(FULL if kind == WINDOW and not self.window else kind for kind in _LAYER_TYPES[layer_type])
