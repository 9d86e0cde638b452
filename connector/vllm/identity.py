"""The parts of a key that come from the weights and from a request."""

import logging
import math
import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any

import psutil

from tierkv.connector.checkpoint import checkpoint_files, checkpoint_fingerprint, is_hub_blob
from tierkv.errors import ConfigError
from tierkv.keys import digest

_log = logging.getLogger("tierkv")


class Identity:
    """The files are read after vLLM has loaded them. If they are newer than this process, nothing shows that it
    loaded what is there now, so their KV is keyed to this run of the engine and no later one finds it.
    """

    def __init__(self) -> None:
        self._started = float(psutil.Process().create_time())
        self._run = secrets.token_hex(16)
        self._epoch = ""
        self._hasher = ThreadPoolExecutor(2, "tierkv-lora")
        self._fingerprint = lru_cache(maxsize=4096)(checkpoint_fingerprint)

    def weights(self, name: str, revision: str | None) -> str:
        """A first start downloads the model, so the hub's files may be new. Their names say what they hold."""
        files = checkpoint_files(name, revision)
        if all(map(is_hub_blob, files)) or self._last_change(name, files) < self._started:
            return checkpoint_fingerprint(name, revision)
        _log.warning("%s has changed since the engine started, so its KV will not outlast this run.", name)
        return self._run

    @staticmethod
    def _last_change(name: str, files: list[Path]) -> float:
        """Of the files, and of whatever could have pointed the name at other files: a link, a rename, a hub ref."""
        given, folder = Path(name).expanduser().absolute(), files[0].parent
        links = [path for path in (given, *given.parents) if path.is_symlink()]
        refs = folder.parent.parent.glob("refs/*") if folder.parent.name == "snapshots" else ()
        times = [path.stat().st_ctime for path in (*files, folder, *refs)]
        return max(times + [path.lstat().st_ctime for path in (*files, *links)])

    def adapter(self, lora: Any) -> Future[str]:
        """Hashed on a thread, so that no step waits for the files."""
        return self._hasher.submit(self._lora, lora)

    def _lora(self, lora: Any) -> str:
        try:
            changed = self._last_change(lora.lora_path, checkpoint_files(lora.lora_path))
        except (ConfigError, OSError):
            changed = math.inf
        if changed < self._started:
            return self._fingerprint(lora.lora_path)
        return digest(self._run, lora.lora_int_id, lora.lora_name, lora.lora_path, repr(changed)).hex()

    def reset(self) -> None:
        """A reset is how new weights are announced, and those cannot be fingerprinted."""
        self._epoch = secrets.token_hex(16)

    def scope(self, request: Any, adapter: str) -> dict[str, Any]:
        media: dict[int, bytes] = {}
        for feature in request.mm_features or ():
            place = feature.mm_position
            media[place.offset] = media.get(place.offset, b"") + digest(feature.identifier, place.length)
        return {"tenant": tenant_of(request), "adapter": self._epoch + adapter, "media": media}

    def close(self) -> None:
        self._hasher.shutdown(wait=False, cancel_futures=True)


def tenant_of(request: Any) -> str:
    """A salt is a secret, and a tenant's name is written to the disk and shown to operators."""
    return digest("cache_salt", request.cache_salt).hex() if request.cache_salt else ""
