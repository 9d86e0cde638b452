"""The real device. This is the only file that imports cupy."""

import ctypes
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from importlib.resources import files
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from tierkv.errors import ConfigError, DeviceError
from tierkv.gpu.device import CAN_USE_HOST_POINTER, CAPTURE_MODE_RELAXED, Runtime

KERNEL_THREADS = 512


def kernel_source() -> str:
    return files("tierkv.gpu").joinpath("pages.cu").read_text("utf-8")


def load_runtime() -> Runtime:
    try:
        from cupy.cuda import runtime
    except ImportError as error:
        raise DeviceError(
            f"The GPU path needs cupy ({error}). Install the cuda extra, or cupy-cuda12x on CUDA 12."
        ) from None
    return cast(Runtime, runtime)


class CudaDevice:
    def __init__(self, name: str) -> None:
        try:
            device = torch.device(name)
        except RuntimeError:
            device = None
        if device is None or device.type != "cuda":
            raise ConfigError(f"device={name!r} is not a CUDA device. Give one such as 'cuda:0', or leave it out.")
        if not torch.cuda.is_available():
            raise DeviceError(
                f"A GPU was asked for, but torch {torch.__version__} finds no CUDA device. "
                "Set gpu=0 and no device to use host memory and disk alone."
            )
        self._index = torch.cuda.current_device() if device.index is None else device.index
        if self._index >= torch.cuda.device_count():
            raise DeviceError(f"There is no {name}: torch finds {torch.cuda.device_count()} CUDA devices.")
        self._device = torch.device("cuda", self._index)
        self.runtime = load_runtime()
        self.reaches_host = bool(cast(Any, self.runtime).deviceGetAttribute(CAN_USE_HOST_POINTER, self._index))

    def current(self) -> AbstractContextManager[object]:
        return cast(AbstractContextManager[object], torch.cuda.device(self._index))

    def capturing(self) -> bool:
        with self.current():
            return torch.cuda.is_current_stream_capturing()

    def ignore_captures(self) -> None:
        mode = ctypes.c_int(CAPTURE_MODE_RELAXED)  # cupy does not wrap this call.
        if status := ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)):
            raise DeviceError(f"cuThreadExchangeStreamCaptureMode gave error {status}.")

    def compute_stream(self) -> int:
        return int(torch.cuda.current_stream(self._index).cuda_stream)

    def empty(self, nbytes: int) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self._device

    def compute(self, operation: Callable[[], object], blocking: bool) -> None:
        # Torch queues its own operations, and itself waits for a copy to or from pageable memory.
        operation()

    def upload(self, table: NDArray[np.int64]) -> torch.Tensor:
        # From page-locked memory, or the copy could make the host wait for the forward pass.
        return torch.from_numpy(table).pin_memory().to(self._device, non_blocking=True)

    @cached_property
    def _kernel(self) -> Any:
        from cupy import RawKernel

        return RawKernel(kernel_source(), "copy_pages")

    def copy_pages(self, table: torch.Tensor, grid: tuple[int, int], stream: int) -> None:
        from cupy.cuda import Stream

        self._kernel(
            grid, (KERNEL_THREADS,), (np.uint64(table.data_ptr()),), stream=Stream.from_external(_Lent(stream))
        )


class _Lent(int):
    """A stream's handle, in the protocol by which CUDA libraries lend each other streams."""

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self)
