"""The settings of a store."""

import difflib
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any

from tierkv.errors import ConfigError
from tierkv.sizes import GIB, parse_size

DEFAULT_DISK_BYTES = 20 * GIB


@dataclass(frozen=True)
class Settings:
    """docs/api.md says what each one does."""

    path: str | os.PathLike[str] | None = None
    gpu: int = 0
    host: int = 2 * GIB
    disk: int | None = None
    device: str | None = None
    write: str = "behind"
    threads: int = 0
    timeout: float = 10.0
    pin_fraction: float = 0.5
    retention: int | None = None
    keep_unretained: bool = True
    max_idle: float | None = None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Settings":
        known = [field.name for field in fields(cls)]
        for name in given.keys() - known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(known)}."
            raise ConfigError(f"There is no setting {name!r}. {hint}")
        values = {name: value for name, value in given.items() if value is not None}
        for name in values.keys() & {"gpu", "host", "disk"}:
            values[name] = parse_size(values[name], name)
        for name in values.keys() & {"timeout", "max_idle"}:
            if isinstance(values[name], timedelta):
                values[name] = values[name].total_seconds()
        if "device" in values:
            values["device"] = str(values["device"])
        return cls(**values)

    def __post_init__(self) -> None:
        self._require("path", self.path is None or (isinstance(self.path, str | os.PathLike) and self.path), "a folder")
        self._require("write", self.write in ("behind", "on_eviction"), "'behind' or 'on_eviction'")
        self._require("threads", type(self.threads) is int and 0 <= self.threads <= 64, "from 1 to 64, or 0 to choose")
        self._require("timeout", is_seconds(self.timeout), "a number of seconds")
        self._require("pin_fraction", is_seconds(self.pin_fraction) and self.pin_fraction <= 1, "from 0 to 1")
        retention, max_idle = self.retention, self.max_idle
        self._require("retention", retention is None or (type(retention) is int and retention >= 0), "a token count")
        self._require("keep_unretained", isinstance(self.keep_unretained, bool), "True or False")
        self._require("max_idle", max_idle is None or (is_seconds(max_idle) and max_idle), "a positive time in seconds")
        if self.disk and self.path is None:
            raise ConfigError("A disk tier needs a folder. Give path=, or leave disk out.")
        if not (self.gpu or self.host or self.has_disk):
            raise ConfigError("Every tier is off. Give gpu or host a size, or give a path.")

    def _require(self, name: str, holds: object, what: str) -> None:
        if not holds:
            raise ConfigError(f"{name} must be {what}, not {getattr(self, name)!r}.")

    @property
    def has_disk(self) -> bool:
        return self.path is not None and self.disk != 0

    @property
    def codec_threads(self) -> int:
        return self.threads or min(8, len(os.sched_getaffinity(0)))


def is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
