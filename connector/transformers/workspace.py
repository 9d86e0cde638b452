"""Room for a reloaded prefix, laid out so that the model's first step need not copy it again."""

import math
import threading
import weakref
from typing import Any

import numpy as np
import torch

from tierkv.sizes import MIB

MAX_BYTES = 256 * MIB


class Workspace:
    """One buffer for a model on the CPU, used again from call to call.

    Faulting in fresh memory takes several times as long as copying a prefix into it. On a GPU, torch's allocator
    already keeps its memory.
    """

    def __init__(self, nbytes: int) -> None:
        self._memory = np.ones(min(nbytes, MAX_BYTES), np.uint8)
        self._loan: weakref.ref[Any] | None = None
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        """The buffer is lent until the last view of it is gone. Meanwhile, callers get new memory."""
        if device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=device)
        nbytes = math.prod(shape) * dtype.itemsize
        with self._lock:
            if nbytes > self._memory.size or (self._loan and self._loan() is not None):
                array = np.empty(nbytes, np.uint8)
            else:
                array = self._memory[:nbytes]
                self._loan = weakref.ref(array)
        return torch.from_numpy(array).view(dtype).view(shape)


def append_in_place(layer: Any, room: torch.Tensor) -> None:
    """Lets a layer whose KV is the front of `room`, `[2, heads, tokens, dim]`, fill the rest on its next update.

    The result is the very tensor that its own concatenation would have made.
    """
    stored = layer.keys

    def update(keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        del layer.update
        rest = room[:, None, :, stored.shape[2] :]
        if layer.keys is not stored or any((t.shape, t.dtype) != (rest.shape[1:], rest.dtype) for t in (keys, values)):
            return layer.update(keys, values, *args, **kwargs)
        rest[0], rest[1] = keys, values
        layer.keys, layer.values = room[:, None].unbind()
        return layer.keys, layer.values

    if stored.data_ptr() == room.data_ptr():
        layer.update = update
