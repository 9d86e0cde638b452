"""The settings of an engine whose `path` may be the URL of a service."""

from collections.abc import Collection, Mapping
from dataclasses import fields
from typing import Any

from tierkv.client.store import RemoteStore
from tierkv.client.transport import KeyRefusedError, Transport
from tierkv.errors import ConfigError
from tierkv.settings import Settings, is_socket, is_url

_OF_ANY_CLIENT = ("path", "timeout")
_OF_EACH_ENGINE = ("retention", "keep_unretained", "admission")  # In a daemon. They go with each offer.


def read_settings(given: Mapping[str, Any], local: Collection[str] = (), also: Collection[str] = ()) -> Settings:
    """As `Settings.parse`. With a URL only the `local` settings still act in the engine, and the rest are refused."""
    settings = Settings.parse(given, also=(*also, "api_key"))
    if is_socket(settings.path):
        local = [name for name in local if name in _OF_EACH_ENGINE]
    over_http = is_url(settings.path) and not is_socket(settings.path)
    if not over_http and given.get("api_key") is not None:
        raise ConfigError("api_key is for a service over HTTP. Give its URL as path, or leave api_key out.")
    if not is_url(settings.path):
        return settings
    for name in (setting.name for setting in fields(Settings)):
        if given.get(name) is not None and name not in (*_OF_ANY_CLIENT, *local):
            raise ConfigError(f"path is the URL of a service, so {name} would do nothing. Give it to `tierkv serve`.")
    if over_http:
        open_transport(given)  # It checks the URL and the key, and does not connect.
    return settings


def take_daemon(given: dict[str, Any]) -> bool:
    """Whether an engine with a folder keeps its cache in that folder's daemon."""
    if not isinstance(wanted := given.pop("daemon", None), bool | None):
        raise ConfigError(f"daemon must be true or false, not {wanted!r}.")
    return wanted is not False


def open_transport(given: Mapping[str, Any]) -> Transport:
    timeout = Settings.parse({"timeout": given.get("timeout")}).timeout
    return Transport(given["path"], given.get("api_key"), timeout)


def require_welcome(store: RemoteStore) -> None:
    """A ConfigError says that the service refuses the key or the layout, and a ServiceError that it is not there."""
    try:
        store._transport.call("POST", "/lookup", *store._question([], probe=True))
    except KeyRefusedError as error:
        raise ConfigError(
            f"The service at {store._transport.url} refuses the engine: {error} Set api_key or TIERKV_API_KEY."
        ) from None
