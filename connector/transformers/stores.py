"""Where a model's KV is kept: in a store of its own, or in the service."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any, TypeAlias

from tierkv.client.store import RemoteStore
from tierkv.daemon.store import DaemonStore, connect
from tierkv.errors import ConfigError
from tierkv.layout import Layout
from tierkv.settings import Settings, is_url
from tierkv.store.kvstore import KVStore

Store: TypeAlias = KVStore | RemoteStore | DaemonStore

_OF_A_CLIENT = ("api_key", "timeout")


def store_opener(
    model: Any, path: str | os.PathLike[str] | None, settings: dict[str, Any]
) -> Callable[[Layout], Store]:
    """Checks the settings now, since learning the layout takes a while."""
    if is_url(path):
        if others := [name for name in settings if name not in _OF_A_CLIENT]:
            raise ConfigError(
                f"With a URL, the settings are api_key and timeout, not {others[0]}. Give the rest to `tierkv serve`."
            )
        return partial(connect, str(path), **settings)
    Settings.parse({"path": path, **settings})
    if model.device.type == "cuda" and (settings.get("gpu") or find_spec("cupy")):
        settings = {"device": model.device} | settings
    return partial(KVStore, path=path, **settings)
