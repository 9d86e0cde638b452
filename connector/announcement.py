"""The line in which a connector says, at an engine's start, what it will do."""

import contextlib
import logging
from collections.abc import Callable
from urllib.parse import urlsplit

from tierkv.errors import Error
from tierkv.layout import Layout
from tierkv.results import Stats
from tierkv.settings import Settings, is_socket, is_url
from tierkv.sizes import format_size

_log = logging.getLogger("tierkv")


def announce(verbs: str, layout: Layout, settings: Settings, in_daemon: bool, stats: Callable[[], Stats]) -> None:
    """`stats` is not called for a URL, since an engine must not wait for a cache that is not its own."""
    if is_socket(settings.path):
        where = f"in the daemon at {settings.path}"
    elif is_url(settings.path):
        where = f"in the service at {_without_secrets(str(settings.path))}"
    else:
        where = "in its folder's daemon" if in_daemon else "in the engine's process"
        with contextlib.suppress(Error):
            where += f", which now has {_tiers(stats())}"
        where += ", encrypted at rest" if settings.encryption_keys else ""
        where += f", and share them through {_without_secrets(settings.remote)}" if settings.remote else ""
    _log.info("tierkv will %s KV in blocks of %d tokens, %s.", verbs, layout.block_tokens, where)


def _tiers(stats: Stats) -> str:
    host = f"{format_size(stats.tiers['host'].capacity_bytes)} of host memory"
    drives = [
        f"{format_size(drive.cap_bytes)} on {drive.path}{'' if drive.health == 'ok' else f' ({drive.health})'}"
        for drive in stats.drives
    ]
    return " and ".join([host, *(drives or ["no disk"])])


def _without_secrets(url: str) -> str:
    """A password may have any character in it, so nothing before the last @ is kept."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{urlsplit('//' + rest.rpartition('@')[2]).netloc}"
