"""The back end's settings, from SGLang's extra config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tierkv.client.options import read_settings, take_daemon
from tierkv.errors import ConfigError
from tierkv.settings import Settings, is_socket, is_url

# SGLang reads these itself, from the same table.
_SGLANG_KEYS = (
    "allocator",
    "backend_name",
    "class_name",
    "file_storage_path",
    "hicache_storage_pass_prefix_keys",
    "interface_v1",
    "module_path",
    "prefetch_threshold",
    "prefetch_timeout_base",
    "prefetch_timeout_per_ki_token",
    "tp_lcm_size",
)


@dataclass(frozen=True)
class Options:
    """`given` is what the user said of the store, and `settings` is that, checked and with its defaults."""

    given: Mapping[str, Any] = field(repr=False)
    settings: Settings
    fingerprint: str | None
    in_daemon: bool = True

    @property
    def is_shared(self) -> bool:
        return self.settings.remote is not None or is_url(self.settings.path)

    @classmethod
    def parse(cls, extra_config: Mapping[str, Any]) -> "Options":
        given = {name: value for name, value in extra_config.items() if name not in _SGLANG_KEYS and value is not None}
        fingerprint = given.pop("fingerprint", None)
        if fingerprint is not None and not (isinstance(fingerprint, str) and fingerprint):
            raise ConfigError(f"fingerprint must be text that changes with the weights, not {fingerprint!r}.")
        in_daemon = take_daemon(given)
        over_http = is_url(given.get("path")) and not is_socket(given.get("path"))
        own = {} if over_http else {"admission": "learned"}
        settings = read_settings(given := own | given, own, also=(*_SGLANG_KEYS, "fingerprint", "daemon"))
        if not (settings.has_disk or settings.remote):
            raise ConfigError(
                'The SGLang back end is a disk tier. Give it a "path" and a "disk" size that is not 0, or a "remote".'
            )
        if settings.gpu or settings.device:
            raise ConfigError('SGLang keeps the GPU to itself and offers only host pages. Remove "gpu" and "device".')
        return cls(given, settings, fingerprint, in_daemon)
