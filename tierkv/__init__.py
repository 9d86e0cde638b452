"""A tiered KV cache store for LLM inference.

The public names are `__all__` here, in `paged`, `modules` and `responses`, and in each connector. All else is private.
"""

from typing import TYPE_CHECKING, Any

from tierkv.errors import (
    ClosedError,
    ConfigError,
    DeviceError,
    DiskError,
    Error,
    FolderError,
    InputError,
    PinError,
    RemoteError,
    ServiceError,
)
from tierkv.expiry import Expiry, Sliding, Until
from tierkv.layout import Attention, Latent, Layout, Recurrent
from tierkv.results import DriveStats, Explanation, Hit, Loaded, Pin, Priority, Reason, Stats, TierStats

if TYPE_CHECKING:
    from tierkv.daemon.store import connect
    from tierkv.store.kvstore import KVStore

__all__ = [
    "Attention",
    "ClosedError",
    "ConfigError",
    "DeviceError",
    "DiskError",
    "DriveStats",
    "Error",
    "Expiry",
    "Explanation",
    "FolderError",
    "Hit",
    "InputError",
    "KVStore",
    "Latent",
    "Layout",
    "Loaded",
    "Pin",
    "PinError",
    "Priority",
    "Reason",
    "Recurrent",
    "RemoteError",
    "ServiceError",
    "Sliding",
    "Stats",
    "TierStats",
    "Until",
    "connect",
]


def __getattr__(name: str) -> Any:
    # These import torch, which the command line must not pay for.
    if name == "KVStore":
        from tierkv.store.kvstore import KVStore

        return KVStore
    if name == "connect":
        from tierkv.daemon.store import connect

        return connect
    raise AttributeError(f"module 'tierkv' has no attribute {name!r}")
