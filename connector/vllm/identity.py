"""The parts of a key that come from the weights and from a request."""

import logging
import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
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
        self._fingerprint = lru_cache(maxsize=4096)(lambda name, revision, _: checkpoint_fingerprint(name, revision))

    def weights(self, name: str, revision: str | None = None, fresh_id: object = "") -> str:
        files = [(file.stat(), is_hub_blob(file)) for file in checkpoint_files(name, revision)]
        state = repr([(s.st_ino, s.st_size, s.st_ctime_ns) for s, _ in files])
        if all(is_blob or status.st_ctime < self._started for status, is_blob in files):
            return self._fingerprint(name, revision, state)
        _log.debug("%s has changed since the engine started, so its KV will not outlast this run.", name)
        return digest(self._run, name, state, repr(fresh_id)).hex()

    def adapter(self, lora: Any) -> Future[str]:
        """Hashed on a thread, so that no step waits for the files."""
        return self._hasher.submit(self._lora, lora)

    def _lora(self, lora: Any) -> str:
        named = (lora.lora_int_id, lora.lora_name)
        try:
            return self.weights(lora.lora_path, fresh_id=named)
        except (ConfigError, OSError):
            return digest(self._run, lora.lora_path, repr(named)).hex()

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
