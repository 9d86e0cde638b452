"""Checks of a store's arguments, other than tokens and tensors."""

from tierkv.errors import InputError
from tierkv.keys import check_name
from tierkv.settings import is_seconds

FLUSH_SECONDS = 120.0


def seconds_of(timeout: float | None, default: float) -> float:
    if timeout is not None and not is_seconds(timeout):
        raise InputError(f"timeout must be a number of seconds, not {timeout!r}.")
    return default if timeout is None else timeout


def check_start(start: int, tokens: int) -> None:
    if not isinstance(start, int) or not 0 <= start <= tokens:
        raise InputError(f"start must be from 0 to the {tokens} tokens given, not {start!r}.")


def check_deletion(by_tokens: bool, narrowed: bool, tenant: str | None, model: str | None, everything: bool) -> None:
    """`narrowed` says that an adapter or media were given, which mean something only with tokens."""
    chosen = [by_tokens, not by_tokens and (tenant, model) != (None, None), everything is True]
    if sum(chosen) != 1 or (model is not None if by_tokens else narrowed):
        raise InputError("Say what to delete: tokens, or a tenant and/or a model, or everything=True.")
    for what, name in (("tenant", tenant), ("model", model)):
        check_name(what, "" if name is None else name)
