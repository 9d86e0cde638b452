"""A line on standard error for work that takes a while."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

_QUIET_SECONDS = 2.0
_Item = TypeVar("_Item")


def shown(items: Iterable[_Item], what: str, unit: str = " rows") -> "tqdm[_Item]":
    every = 0.2 if sys.stderr.isatty() else 15  # A log keeps each line.
    return tqdm(items, what, unit=unit, leave=False, delay=_QUIET_SECONDS, mininterval=every)
