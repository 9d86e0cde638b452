"""The size of a model's KV and the work of its prefill, from its config.json alone."""

from dataclasses import dataclass
from typing import Any

from tierkv.errors import ConfigError
from tierkv.layout import ITEM_BYTES
from tierkv.planner.configuration import FULL, SHORTCUT, STATE, WINDOW, Config
from tierkv.planner.layers import NVFP4, PAGE_TOKENS, Layers

_FP8 = "float8_e4m3fn"
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "fp8_e5m2": "float8_e5m2"}
_DTYPES |= dict.fromkeys(("fp8", "float8", "fp8_e4m3", "fp8_ds_mla"), _FP8) | {"nvfp4_ds_mla": NVFP4}
_UNKNOWN_CACHES = ("is_encoder_decoder", "block_configs", "block_types", "cross_attention_layers")
EXAMPLE = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}


@dataclass(frozen=True)
class Model:
    """Bytes are those that are stored, for all ranks together. Zero flops or weights mean that they are not known."""

    name: str
    full_bytes: int  # A token, in the layers that keep every token.
    window_bytes: int = 0  # A token, in the layers that keep a window.
    window: int = 0
    state_bytes: int = 0  # A snapshot of the recurrent layers.
    dtype: str | None = None
    ranks: int = 1
    token_flops: float = 0
    pair_flops: float = 0  # Of one token attending to one other, in the layers that look at all.
    near_flops: tuple[tuple[int, float], ...] = ()  # The same for the others, after how many tokens they look at.
    page_tokens: int = PAGE_TOKENS  # A hit is a multiple of this.
    copies: float = 1  # The bytes that the GPUs have of each stored byte of full attention.
    snapshot_copies: float = 1  # The same for windows and states.
    weight_bytes: int = 0
    warnings: tuple[str, ...] = ()

    @property
    def window_tokens(self) -> int:
        """The whole blocks that a hit needs of a window."""
        return self.window and -(-(self.window - 1) // PAGE_TOKENS) * PAGE_TOKENS


def parse_dtype(name: str) -> str:
    dtype = name.lower().removeprefix("torch.")
    if (dtype := _DTYPES.get(dtype, dtype)) not in (*ITEM_BYTES, NVFP4):
        raise ConfigError(f"The dtype {name!r} is not known. Give --kv-dtype bf16, fp16, fp32, fp8 or nvfp4.")
    return dtype


def describe(name: str, given: dict[str, Any], kv_dtype: str | None = None, ranks: int = 1) -> Model:
    try:
        return _describe(Config(name, given), kv_dtype, ranks)
    except (TypeError, LookupError, AttributeError, ValueError, ArithmeticError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(f"The layers of {name} are not described as expected: {error!r}. {SHORTCUT}") from None


def _describe(config: Config, kv_dtype: str | None, ranks: int) -> Model:
    if config.get(*_UNKNOWN_CACHES) or (config.has("compress_ratios") and config.type not in ("deepseek_v4", "")):
        raise ConfigError(f"{config.name} has a kind of cache that the planner does not know. {SHORTCUT}")
    own = str(config.get("dtype", "torch_dtype")).removeprefix("torch.")
    own = own if own in ("float16", "float32") else "bfloat16"
    dtype = _usual_dtype(config, own) if kv_dtype in (None, "auto") else parse_dtype(str(kv_dtype))
    layers, types, warnings = Layers(config, own, dtype, ranks), config.layer_types(), config.warnings
    for number, layer_type in enumerate(types):
        layers.add(number, layer_type, keeps=number < len(types) - config.count("num_kv_shared_layers", default=0))
    if len(types) != config.layers:
        raise ConfigError(f"{config.name} has {config.layers} layers, but names the kinds of {len(types)}. {SHORTCUT}")
    stored, resident = layers.stored, layers.resident
    if not stored.total():
        raise ConfigError(f"{config.name} has no layer that keeps KV. {SHORTCUT}")
    if unread := config.unread():
        warnings.append(
            f"The planner does not understand these fields of {config.name}, so its bytes and work may be wrong: "
            f"{', '.join(unread[:12])}{' and more' * (len(unread) > 12)}."
        )
    if dtype == "float32" and kv_dtype in (None, "auto"):
        warnings.append("The model is in float32, which vLLM halves unless told not to. If so, give --kv-dtype bf16.")
    if layers.pairs and config.heads % ranks:
        warnings.append(f"vLLM cannot divide {config.heads} attention heads among {ranks} ranks (--ranks).")
    window = config.window if stored[WINDOW] else 0
    embeddings = config.count("vocab_size", default=0) * config.hidden * (1 if config.get("tie_word_embeddings") else 2)
    dense, experts = _weight_bytes(config, own)
    counts = *stored.values(), *layers.pairs, layers.active_weights, layers.hit_step() - 1, dense, experts
    if not all(0 <= count < 2**50 for count in counts):
        raise ConfigError(f"{config.name} has sizes that are negative, or far too large. {SHORTCUT}")
    return Model(
        config.name,
        stored[FULL],
        stored[WINDOW],
        window,
        stored[STATE],
        dtype,
        ranks,
        token_flops=2 * layers.active_weights,
        pair_flops=layers.pairs.pop(0, 0),
        near_flops=tuple(sorted(layers.pairs.items())),
        page_tokens=layers.hit_step(),
        copies=resident[FULL] / stored[FULL] if stored[FULL] else 1,
        snapshot_copies=(resident[WINDOW] * window + resident[STATE]) / (stored[WINDOW] * window + stored[STATE] or 1)
        or 1,
        weight_bytes=round(2 * embeddings + dense * layers.active_weights + experts * layers.idle_weights),
        warnings=tuple(warnings),
    )


def _usual_dtype(config: Config, own: str) -> str:
    """What vLLM chooses. A quantized checkpoint may bring scales for its KV."""
    quantization = config.get("quantization_config", default={})
    scheme = quantization.get("kv_cache_scheme") or quantization.get("quantization", quantization).get(
        "kv_cache_quant_algo"
    )
    if isinstance(scheme, dict):
        return NVFP4 if scheme.get("num_bits") == 4 else _FP8
    if scheme:
        return parse_dtype(str(scheme))
    return _FP8 if config.type == "deepseek_v4" or config.has("compress_ratios") else own


def _weight_bytes(config: Config, own: str) -> tuple[float, float]:
    """Roughly, for one weight that every token meets and for one of an expert. Four bits come with their scales."""
    quantization = config.get("quantization_config", default={})
    groups = [group["weights"] for group in quantization.get("config_groups", {}).values()]
    method = " ".join(str(quantization.get(key, "")) for key in ("quant_method", "quant_algo", "format")).lower()
    bits = quantization.get("bits") or (groups and groups[0].get("num_bits"))
    bits = bits or (4 if "fp4" in method or quantization.get("load_in_4bit") else 8 if "8" in method else 0)
    each = {0: min(ITEM_BYTES[own], 2), 4: 0.54}.get(bits, bits / 8)
    return 2 if "mxfp4" in method else each, 0.54 if config.get("expert_dtype") == "fp4" else each
