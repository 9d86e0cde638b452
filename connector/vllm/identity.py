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
from tierkv.connector.vllm.config import draft_model
from tierkv.connector.vllm.messages import Weights
from tierkv.errors import ConfigError
from tierkv.keys import digest, salt_adapter, salt_tenant

_log = logging.getLogger("tierkv")


class Identity:
    """The files are read after vLLM has loaded them. If they are newer than this process, nothing shows that it
    loaded what is there now, so their KV is keyed to this run of the engine and no later one finds it.
    """

    def __init__(self) -> None:
        self._started = float(psutil.Process().create_time())
        self._run = secrets.token_hex(16)
        self._epoch = ""
        self._questions = 0  # One after each sleep or pause, of whether the weights are still the same.
        self._answers: list[Weights] | None = None  # None once all have answered.
        self._asked = False
        self._hasher = ThreadPoolExecutor(2, "tierkv-lora")
        self._fingerprint = lru_cache(maxsize=4096)(checkpoint_fingerprint)

    def weights(self, config: Any, fingerprint: str | None) -> str:
        """Of the model and its drafter. A user's `fingerprint` stands for the files of both."""
        model, draft = config.model_config, draft_model(config)
        own = fingerprint or self._files(model.model, model.revision)
        if draft is None or (draft.model, draft.revision or model.revision) == (model.model, model.revision):
            return own
        return digest(own, draft.model if fingerprint else self._files(draft.model, draft.revision)).hex()

    def _files(self, name: str, revision: str | None) -> str:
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
        """From now on, its keys are those of no other engine or run."""
        self._epoch, self._answers = secrets.token_hex(16), None

    def doubt(self) -> None:
        """A sleep or a pause is when weights are changed. No key can be made until the workers have looked."""
        self._questions, self._answers, self._asked = self._questions + 1, [], False

    @property
    def in_doubt(self) -> bool:
        return self._answers is not None

    def question(self) -> int:
        """The number to put to the workers, or 0 if they have it."""
        asked, self._asked = self._asked, True
        return 0 if asked else self._questions

    def hear(self, answers: list[Weights], ranks: int) -> None:
        """Engines whose weights have changed alike share blocks too."""
        if self._answers is not None:
            self._answers += [answer for answer in answers if answer.question == self._questions]
            if len(heard := self._answers) == ranks:
                self.reset()
                if len(checksums := sorted(answer.checksum for answer in heard if answer.checksum)) == ranks:
                    self._epoch = "" if all(answer.as_at_the_start for answer in heard) else digest(*checksums).hex()
                else:
                    _log.warning("The weights may have changed in the pause, so this engine now shares no blocks.")

    def scope(self, request: Any, adapter: str, lookahead: int = 0) -> dict[str, Any]:
        """With a lookahead the keys are made from the tokens that many places on, so the first few go in here."""
        media: dict[int, bytes] = {}
        for feature in request.mm_features or ():
            place = feature.mm_position
            at, where = max(0, place.offset - lookahead), (place.offset,) if lookahead else ()
            media[at] = media.get(at, b"") + digest(feature.identifier, place.length, *where)
        first = digest(*request.prompt_token_ids[:lookahead]).hex() if lookahead else ""
        salt = salt_adapter(request.cache_salt or "")
        return {"tenant": tenant_of(request), "adapter": self._epoch + adapter + first + salt, "media": media}

    def close(self) -> None:
        self._hasher.shutdown(wait=False, cancel_futures=True)


def tenant_of(request: Any) -> str:
    return salt_tenant(request.cache_salt) if request.cache_salt else ""
