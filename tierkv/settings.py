"""The settings of a store."""

import difflib
import itertools
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from datetime import timedelta
from pathlib import Path
from typing import Any

from tierkv.cipher import parse_keys
from tierkv.errors import ConfigError
from tierkv.sizes import GIB, parse_size

DEFAULT_DISK_BYTES = 20 * GIB
MOST_PATHS = 64
PathName = str | os.PathLike[str]
UNIX = "unix://"


def described(default: Any, text: str, secret: bool = False) -> Any:
    """A setting with its help for the command line."""
    return field(default=default, repr=not secret, metadata={"help": text})


class Checked:
    def _require(self, name: str, holds: object, what: str) -> None:
        if not holds:
            raise ConfigError(f"{name} must be {what}, not {getattr(self, name)!r}.")


@dataclass(frozen=True)
class Settings(Checked):
    """docs/api.md says what each one does."""

    path: PathName | tuple[PathName, ...] | None = None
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
    eviction: str = "adaptive"
    admission: str = "all"
    codec: str = "auto"
    trace: str | os.PathLike[str] | None = None
    remote: str | None = field(default=None, repr=False)
    encryption_keys: tuple[bytes, ...] = field(default=(), repr=False)

    @classmethod
    def parse(cls, given: Mapping[str, Any], also: Iterable[str] = ()) -> "Settings":
        """`also` names the caller's own settings, which are let through and left out."""
        known = [setting.name for setting in fields(cls)]
        check_names(given, [*known, *also])
        values = {name: value for name, value in given.items() if value is not None and name in known}
        if values.get("encryption_keys", ()) != ():
            values["encryption_keys"] = parse_keys(values["encryption_keys"])
        for name in values.keys() & {"gpu", "host", "disk"}:
            values[name] = parse_size(values[name], name)
        for name in values.keys() & {"timeout", "max_idle"}:
            if isinstance(values[name], timedelta):
                values[name] = values[name].total_seconds()
        if "device" in values:
            values["device"] = str(values["device"])
        return cls(**values)

    def __post_init__(self) -> None:
        self._check_paths()
        self._require("write", self.write in ("behind", "on_eviction"), "'behind' or 'on_eviction'")
        self._require("threads", type(self.threads) is int and 0 <= self.threads <= 64, "from 1 to 64, or 0 to choose")
        self._require("timeout", is_seconds(self.timeout), "a number of seconds")
        self._require("pin_fraction", is_seconds(self.pin_fraction) and self.pin_fraction <= 1, "from 0 to 1")
        retention, max_idle = self.retention, self.max_idle
        self._require("retention", retention is None or (type(retention) is int and retention >= 0), "a token count")
        self._require("keep_unretained", isinstance(self.keep_unretained, bool), "True or False")
        self._require("max_idle", max_idle is None or (is_seconds(max_idle) and max_idle), "a positive time in seconds")
        self._require("eviction", self.eviction in ("lru", "adaptive"), "'lru' or 'adaptive'")
        self._require("admission", self.admission in ("all", "learned"), "'all' or 'learned'")
        self._require("codec", self.codec in ("auto", "small", "fast", "none"), "auto, small, fast or none")
        self._require("trace", self.trace is None or isinstance(self.trace, str | os.PathLike), "a file")
        if self.remote is not None and not isinstance(self.remote, str):
            raise ConfigError(f"remote must be a URL, not a {type(self.remote).__name__}.")
        if self.disk and self.path is None:
            raise ConfigError("A disk tier needs a folder. Give path=, or leave disk out.")
        if not (self.gpu or self.host or self.has_disk):
            raise ConfigError("Every tier is off. Give gpu or host a size, or give a path.")

    def _check_paths(self) -> None:
        """A list of one is kept as that one."""
        if self.path is None:
            return
        given = tuple(self.path) if isinstance(self.path, list | tuple) else (self.path,)
        are_names = all(isinstance(path, str | os.PathLike) and path for path in given)
        self._require("path", 0 < len(given) <= MOST_PATHS and are_names, f"a folder, or a list of up to {MOST_PATHS}")
        self._require("path", not given[1:] or not any(map(is_url, given)), "one URL, or only folders")
        object.__setattr__(self, "path", given if given[1:] else given[0])
        real = [Path(os.path.realpath(path)) for path in self.paths] if given[1:] else []
        apart = not any(one.is_relative_to(other) for one, other in itertools.permutations(real, 2))
        self._require("path", apart, "a list of folders that differ, with none inside another")

    @property
    def paths(self) -> tuple[Path, ...]:
        """The folders of the disk tier, one for each drive."""
        given = self.path if isinstance(self.path, tuple) else () if self.path is None else (self.path,)
        return tuple(Path(path).expanduser().absolute() for path in given)

    @property
    def has_disk(self) -> bool:
        return self.path is not None and self.disk != 0

    @property
    def codec_threads(self) -> int:
        return self.threads or min(8, len(os.sched_getaffinity(0)))


def check_names(given: Iterable[str], known: list[str], what: str = "setting") -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(known)}."
            raise ConfigError(f"There is no {what} {name!r}. {hint}")


def is_url(path: object) -> bool:
    """Whether what was given in place of a folder names a service or a daemon."""
    return isinstance(path, str) and path.lower().startswith(("http://", "https://", UNIX))


def is_socket(path: object) -> bool:
    return isinstance(path, str) and path.lower().startswith(UNIX)


def is_seconds(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < math.inf
