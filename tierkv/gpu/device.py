"""What the store needs of a CUDA device. `cuda.py` has the real one; the tests have one that runs late."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

# Values from CUDA's driver_types.h.
SUCCESS, NOT_READY = 0, 600
HOST_TO_DEVICE, DEVICE_TO_HOST = 1, 2
STREAM_NON_BLOCKING = 1
EVENT_DISABLE_TIMING = 2
HOST_REGISTER_PORTABLE = 1
CAPTURE_MODE_RELAXED = 2
CAN_USE_HOST_POINTER = 91  # cudaDevAttrCanUseHostPointerForRegisteredMem


class Runtime(Protocol):
    """The calls of `cupy.cuda.runtime` that are used. The two queries return a status; the others raise."""

    def streamCreateWithFlags(self, flags: int, /) -> int: ...
    def streamDestroy(self, stream: int, /) -> None: ...
    def streamQuery(self, stream: int, /) -> int: ...
    def streamWaitEvent(self, stream: int, event: int, /) -> None: ...
    def eventCreateWithFlags(self, flags: int, /) -> int: ...
    def eventDestroy(self, event: int, /) -> None: ...
    def eventRecord(self, event: int, stream: int, /) -> None: ...
    def eventQuery(self, event: int, /) -> int: ...
    def memcpyAsync(self, target: int, source: int, nbytes: int, kind: int, stream: int, /) -> None: ...
    def hostRegister(self, address: int, nbytes: int, flags: int, /) -> None: ...
    def hostUnregister(self, address: int, /) -> None: ...


class Device(Protocol):
    """The runtime, and the engine's side of the device: torch's allocator and its current stream."""

    @property
    def runtime(self) -> Runtime: ...

    @property
    def reaches_host(self) -> bool:
        """Whether a kernel can use page-locked host memory, at the host's own addresses."""

    def current(self) -> AbstractContextManager[object]:
        """Makes this the calling thread's device for a while."""

    def capturing(self) -> bool:
        """Whether the calling thread is capturing a CUDA graph."""

    def ignore_captures(self) -> None:
        """From now on, the calling thread's calls on streams of its own do not break another thread's capture."""

    def compute_stream(self) -> int: ...

    def empty(self, nbytes: int) -> torch.Tensor:
        """Device bytes. Work already queued on the compute stream may still write to them."""

    def holds(self, tensor: torch.Tensor) -> bool: ...

    def compute(self, operation: Callable[[], object], blocking: bool) -> None:
        """Queues torch operations on the compute stream. They are `blocking` if they touch pageable host memory."""

    def upload(self, table: NDArray[np.int64]) -> torch.Tensor:
        """Queues a copy to new device memory on the compute stream, and does not wait for that stream."""

    def copy_pages(self, table: torch.Tensor, grid: tuple[int, int], stream: int) -> None:
        """Queues the kernel in `pages.cu`."""
