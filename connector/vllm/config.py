"""Reads vLLM's configuration: the settings, what changes the KV, and all that must be refused."""

import json
from dataclasses import dataclass, field
from typing import Any

import vllm

from tierkv.client.front import FRONT_SETTINGS
from tierkv.client.options import read_settings, take_daemon
from tierkv.errors import ConfigError
from tierkv.keys import digest
from tierkv.paged.machines import has_daemons
from tierkv.settings import Settings

_OWN_SETTINGS = ("fingerprint", "vllm_version", "equal_ranks", "event_medium", "block_tokens", "step_bytes", "daemon")
_STORED_ONCE = {None: None, "once": True, "each": False}
_DRAFTS_WITHOUT_KV = {"ngram", "ngram_gpu", "suffix", "medusa"}
_MEDIA_PLUMBING = ("mm_processor_cache", "mm_shm", "mm_ipc", "mm_tensor_ipc", "limit_per_prompt", "skip_mm", "_")
_OF_THE_DRAFTS_KV = (
    "method",
    "custom_method",
    "subfolder",
    "kv_cache_dtype",
    "parallel_drafting",
    "prefill_context_kv_only",
    "speculator_options",
)


@dataclass(frozen=True)
class Options:
    """`settings` is for `PagedCache`. Each data-parallel replica has a subfolder of its own under a `path`."""

    fingerprint: str | None
    vllm_version: str | None
    event_medium: str | None
    settings: dict[str, Any] = field(repr=False)


def read_options(config: Any) -> Options:
    settings = dict(config.kv_transfer_config.kv_connector_extra_config or {})
    read_settings(settings, FRONT_SETTINGS, also=_OWN_SETTINGS)
    fingerprint, version, form = (_take_text(settings, name) for name in ("fingerprint", "vllm_version", "equal_ranks"))
    if form not in _STORED_ONCE:
        raise ConfigError(f"equal_ranks must be 'once' or 'each', not {form!r}.")
    if (medium := _take_text(settings, "event_medium")) not in (None, "CPU", "STORAGE"):
        raise ConfigError(f"event_medium must be 'CPU' or 'STORAGE', not {medium!r}.")
    if fingerprint is None and str(config.load_config.load_format) == "dummy":
        raise refusal("--load-format dummy", "the weights are not those in the files. Set `fingerprint`")
    settings |= {"_once": _STORED_ONCE[form], "_daemon": take_daemon(settings)}
    return Options(
        fingerprint, version, medium, settings | {"_share": f"replica-{config.parallel_config.data_parallel_index}"}
    )


def _take_text(settings: dict[str, Any], name: str) -> str | None:
    if (value := settings.pop(name, None)) is not None and not (isinstance(value, str) and value):
        raise ConfigError(f"{name} must be text, not {value!r}.")
    return value


def refusal(what: str, why: str) -> ConfigError:
    return ConfigError(f"tierkv cannot be used with {what}: {why}.")


def check_engine(config: Any) -> None:
    parallel, drafts = config.parallel_config, config.speculative_config
    if parallel.prefill_context_parallel_size > 1:
        raise refusal("prefill context parallelism", "vLLM does not tell a connector of each of its ranks")
    if parallel.distributed_executor_backend == "external_launcher" and parallel.world_size > 1:
        raise refusal("the external launcher", "each rank has a scheduler, and they could disagree about a hit")
    if drafts and drafts.method == "extract_hidden_states":
        raise refusal("extract_hidden_states", "a hit would leave out the states that it is to extract")
    if config.model_config.runner_type != "generate" or config.model_config.is_encoder_decoder:
        raise refusal("a pooling or encoder-decoder model", "its KV may depend on the whole input")
    if getattr(config, "diffusion_config", None):
        raise refusal("a diffusion model", "its KV may depend on later tokens")
    if getattr(config.cache_config, "calculate_kv_scales", False):
        raise refusal("--calculate-kv-scales", "the scales differ from one start to the next")
    if getattr(config.cache_config, "use_replayssm", False):
        raise refusal("ReplaySSM", "part of its state lives outside the pages")
    for layer in config.compilation_config.static_forward_context.values():
        if any(kind.__name__ == "PrefillPrefixLMAttention" for kind in type(layer).__mro__):
            raise refusal("a prefix language model", "its prompt's KV depends on the whole prompt")
    if getattr(config, "weight_transfer_config", None):
        raise refusal("weight transfer", "the weights would no longer be those that were fingerprinted")


def may_be_elsewhere(config: Any) -> bool:
    """Whether this worker may be on another machine than its scheduler. Under Ray only the scheduler can tell."""
    parallel, settings = config.parallel_config, read_options(config).settings
    if parallel.distributed_executor_backend == "ray":
        return has_daemons(Settings.parse({"path": settings.get("path")}), settings["_daemon"])
    return bool(parallel.nnodes > 1 and parallel.node_rank_within_dp)


def draft_model(config: Any) -> Any:
    """The configuration of a drafter that may keep KV beside the model's, or None."""
    drafts = config.speculative_config
    return drafts.draft_model_config if drafts and drafts.method not in _DRAFTS_WITHOUT_KV else None


def hashes_look_ahead(config: Any) -> bool:
    """Before 0.35, a page from vLLM's own cache may end with what the drafter made of another next token."""
    return hasattr(config, "num_hash_lookahead_tokens")


def lookahead(config: Any) -> int:
    """How many of the tokens after a position a drafter's KV there depends on."""
    if draft_model(config) is None:
        return 0
    return int(config.num_hash_lookahead_tokens if hashes_look_ahead(config) else config.num_prefill_lookahead_tokens)


def describe_model(config: Any, vllm_version: str | None = None) -> str:
    """All in the configuration that changes the KV. The weights and the pages' layout are added to it later."""
    parallel = config.parallel_config
    ranks = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    parts: list[Any] = [*_describe(config.model_config, config.cache_config), *ranks]
    if parallel.decode_context_parallel_size > 1:
        parts += ["context", parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size]
    if draft := draft_model(config):
        options = {name: value for name in _OF_THE_DRAFTS_KV if (value := getattr(config.speculative_config, name, 0))}
        parts += ["draft", *_describe(draft, config.cache_config), repr(options), lookahead(config)]
    return digest(vllm_version or vllm.__version__, *parts).hex()


def _describe(model: Any, cache: Any) -> tuple[str, int, str]:
    described = {
        k: v for k, v in model.hf_config.to_dict().items() if k not in ("_name_or_path", "transformers_version")
    }
    text = json.dumps(described, sort_keys=True, default=str)
    # These two choose their frequencies by the longest sequence that the engine allows.
    length = model.max_model_len if "longrope" in text or "dynamic" in text else 0
    media = vars(model.multimodal_config) if model.multimodal_config else {}
    media = {name: value for name, value in media.items() if not name.startswith(_MEDIA_PLUMBING)}
    quantization = model.quantization, getattr(model, "quantization_config", None)
    numerics = model.dtype, quantization, cache.cache_dtype, model.disable_sliding_window, sorted(media.items())
    return text, length, repr(numerics)
