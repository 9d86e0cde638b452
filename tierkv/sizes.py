"""Byte sizes as people write and read them."""

import re
from decimal import Decimal
from numbers import Real

from tierkv.errors import ConfigError

KIB, MIB, GIB = 2**10, 2**20, 2**30
MAX_BYTES = 2**46
HUGE_PAGE = 2 * MIB

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(size: object, name: str) -> int:
    """Bytes from a number or from text. `GB` and `G` are powers of 1000, `GiB` and `Gi` powers of 1024."""
    if isinstance(size, str) and (match := _SIZE.fullmatch(size.strip())):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        nbytes = float(Decimal(number) * (1024 if binary else 1000) ** power)
    elif isinstance(size, Real) and not isinstance(size, bool):
        nbytes = -1 if isinstance(size, int) and abs(size) > MAX_BYTES else float(size)  # Floats have a limit.
    else:
        raise ConfigError(f"{name}={size!r} is not a size. Give bytes, or text such as '512MiB' or '1.5GB'.")
    if not 0 <= nbytes <= MAX_BYTES:
        raise ConfigError(f"{name}={size!r} is out of range. Give a size from 0 (off) to {format_size(MAX_BYTES)}.")
    return int(nbytes)


def format_size(nbytes: int) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if nbytes >= 1024**power:
            return f"{nbytes / 1024**power:.1f} {unit}"
    return f"{nbytes} B"
