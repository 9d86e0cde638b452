"""The dated files of hardware and prices: those that ship, with a user's laid over them."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tierkv.errors import ConfigError
from tierkv.sizes import MIB

_MAY_BE_ZERO = {
    "latency_ms",
    "per_hour",
    "per_gb",
    "per_gbit",
    "per_gb_month",
    "per_million_writes",
    "per_million_reads",
    "drives",
    "input",
    "output",
    "read",
    "write",
    "min_tokens",
    "lifetime_minutes",
}

Table = Mapping[str, float]


@dataclass(frozen=True)
class Sheet:
    """`about` says where the figures come from, and when."""

    about: str
    tables: Mapping[str, Table]
    providers: Mapping[str, Table]
    drives: Mapping[str, Table]

    def __getitem__(self, table: str) -> Table:
        return self.tables[table]


def profile_path() -> Path:
    """Where `tierkv bench` writes, and `tierkv plan` looks."""
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser() / "tierkv" / "hardware.toml"


def load_sheet(kind: str, path: str | Path | None = None) -> Sheet:
    """`kind` is "hardware" or "prices"."""
    tables = _read(Path(__file__).with_name(f"{kind}.toml"))
    about = f"{tables.pop('name')} ({tables.pop('date')})"
    lists = {name: tables.pop(name, {}) for name in ("providers", "drives")}
    if path is not None:
        given = _read(Path(path).expanduser())
        about = f"{given.pop('name', 'your own')} ({path}, {given.pop('date', 'undated')})"
        for key, usual in lists.items():
            if usual and isinstance(given.get(key), dict):
                known, lists[key] = next(iter(usual.values())), given.pop(key)
                for name, table in lists[key].items():
                    if missing := known.keys() - _checked(path, f"{key}.{name}", table, known).keys():
                        raise ConfigError(f"{path}: [{key}.{name}] lacks {', '.join(sorted(missing))}.")
        for name, table in given.items():
            if name not in tables:
                raise ConfigError(f"{path}: there is no [{name}] in {kind}. The tables are: {', '.join(tables)}.")
            tables[name] |= _checked(path, name, table, tables[name])
    return Sheet(about, tables, **lists)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return tomllib.loads(file.read(MIB))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not TOML in UTF-8: {error}.") from None


def _checked(path: str | Path, name: str, table: object, known: Table) -> Table:
    if not isinstance(table, dict):
        raise ConfigError(f"{path}: {name} must be a table, not {table!r}.")
    for key, value in table.items():
        if key not in known:
            raise ConfigError(f"{path}: [{name}] has no {key!r}. Its keys are: {', '.join(known)}.")
        least = 0 if key in _MAY_BE_ZERO else 1e-6
        if type(value) not in (int, float) or not least <= value <= 1e12:
            raise ConfigError(f"{path}: {name}.{key} must be a number from {least:g} to 1e12, not {value!r}.")
    return table
