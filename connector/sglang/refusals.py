"""The configurations of SGLang that the back end cannot serve correctly."""

from typing import Any

from tierkv.connector.sglang.identity import argument
from tierkv.connector.sglang.weight_updates import weights_changed
from tierkv.errors import ConfigError

_FLAGS = {
    "enable_kv_cache_sharding": "each rank then holds only some pages of a sequence",
    "disaggregation_decode_enable_offload_kvcache": (
        "its pages are meant for the prefill server, and only one process can use a folder"
    ),
    "checkpoint_engine_wait_weights_before_ready": "the weights then arrive after the start, with no fingerprint",
}


def check_engine(config: Any) -> None:
    for name, reason in _FLAGS.items():
        if argument(name):
            raise ConfigError(f"tierkv does not support --{name.replace('_', '-')}: {reason}.")
    if config.dcp_size > 1:
        raise ConfigError("tierkv does not support decode context parallelism: a rank then holds part of each page.")
    if config.unified_suffixes is not None or config.unified_pool_plans is not None:
        raise ConfigError("tierkv does not support --hicache-storage-key-scheme unified: its keys belong to one rank.")
    if weights_changed():
        raise ConfigError(
            "This engine's weights were updated after its start, so they have no fingerprint. Restart it."
        )
