"""What vLLM does not tell a connector, read from the calls that led here. Each has a safe answer if not found."""

import traceback
from collections.abc import Iterator
from typing import Any


def _owners() -> Iterator[Any]:
    for frame, _ in traceback.walk_stack(None):
        yield from (frame.f_locals[name] for name in ("self", "runner") if name in frame.f_locals)


def model_runner() -> Any:
    """The runner that is registering its pages, or None."""
    return next((owner for owner in _owners() if hasattr(type(owner), "get_model")), None)


def outer_transfer_config() -> Any:
    """That of the MultiConnector that is making this connector, or None. A child is given only its own."""
    outer = [owner for owner in _owners() if type(owner).__name__ == "MultiConnector"]
    return outer[-1]._kv_transfer_config if outer else None


def is_pausing() -> bool:
    """Whether a reset is a part of a sleep or a pause, and was not asked for by itself."""
    return any(frame.f_code.co_name == "_reset_caches" for frame, _ in traceback.walk_stack(None))
