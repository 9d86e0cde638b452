"""Loops that numba compiles, and the machine operations that it lacks.

No index is checked in them, so each must itself distrust what it reads from a file.
"""

import contextlib
import functools
import logging
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core.cgutils import unpack_tuple
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.typing import NDArray

from tierkv.errors import ConfigError

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint16]
Numbers = NDArray[np.int64]
WORD = ir.IntType(64)

_log = logging.getLogger("tierkv")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_OPTIONS: dict[str, Any] = {"nogil": True, "boundscheck": False, "error_model": "numpy", "no_cfunc_wrapper": True}


def _is_disabled() -> bool:
    return bool(getattr(numba.config, "DISABLE_JIT", False))


def has_features(*names: str) -> bool:
    """Of the processor that numba compiles for. Its cache keeps apart the code for each."""
    return {f"+{name}" for name in names} <= set(cpu_target.target_context.codegen().magic_tuple()[2].split(","))


@functools.cache
def _stamp(folder: Path) -> str:
    files = sorted({*folder.glob("*.py"), *Path(__file__).parent.glob("*.py")})
    return f"{zlib.crc32(b''.join(file.read_bytes() for file in files)):08x}"


def _stamped(function: _Function) -> _Function:
    """numba's cache notices a change only in a loop's own file. So the name tells of the loops that it may call."""
    name = function.__qualname__.partition("__")[0]
    function.__qualname__ = f"{name}__{_stamp(Path(function.__code__.co_filename).parent)}"
    return function


def compiled(function: _Function) -> _Function:
    """For Python to call. It is compiled at its first call, and runs without the GIL.

    It is kept for the next process, unless numba's cache is unwritable, full or damaged.
    """
    ways = [numba.njit(**_OPTIONS)(function)]
    with contextlib.suppress(RuntimeError):
        ways.append(numba.njit(cache=True, **_OPTIONS)(_stamped(function)))

    def call(*arguments: Any) -> Any:
        if _is_disabled():
            raise ConfigError("NUMBA_DISABLE_JIT is set, and tierkv needs numba's compiler for this. Unset it.")
        way = ways[-1]
        known = len(way.overloads)
        try:
            return way(*arguments)
        except Exception:
            if len(way.overloads) == known and tuple(map(numba.typeof, arguments)) in way.overloads:
                raise  # It was compiled already, and the loops raise nothing. So this is a signal handler's.
            del ways[1:]
            return ways[0](*arguments)

    return cast(_Function, call)


def inner(function: _Function) -> _Function:
    """Only for other loops to call. It allocates nothing, so it need not count references to its arrays.

    Each count would be an atomic operation, which waits for all the stores before it.
    """
    options: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True, "_nrt": False}
    return cast(_Function, numba.njit(**options)(function))


def try_compiling(decorator: Callable[..., Any], signature: str, function: Callable[..., Any]) -> Any:
    """For a loop that has a slower twin: `function` through `numba.njit` or `numba.cfunc` now, or else None."""
    for cache in () if _is_disabled() else (True, False):
        try:
            return decorator(signature, cache=cache)(_stamped(function))
        except Exception as error:
            if not cache:
                _log.warning("numba cannot compile %s, so slower code is used: %s", function.__name__, error)
    return None


def instruction(result: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *words)` callable from a compiled loop. It takes the 64-bit words there as one tuple."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit(builder, *unpack_tuple(builder, arguments[0]))

        def typed(context: Any, words: Any) -> Any:
            return result(types.UniTuple(types.int64, len(words))), generate

        return intrinsic(typed)

    return define


def _word_at(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), WORD.as_pointer())


def _load(_: Any, data: Any, offset: Any) -> Any:
    return types.uint64(data, types.int64), lambda *call: call[1].load(_word_at(*call), align=1)


def _store(_: Any, data: Any, offset: Any, value: Any) -> Any:
    def emit(*call: Any) -> None:
        call[1].store(call[3][2], _word_at(*call), align=1)

    return types.void(data, types.int64, types.uint64), emit


# Eight bytes at any offset of an array of bytes.
load = cast(Callable[[Bytes, Any], Any], intrinsic(_load))
store = cast(Callable[[Bytes, Any, Any], None], intrinsic(_store))
signed = cast(Callable[[Any], int], np.int64)  # numba makes a float of an unsigned number plus a signed one.


def _c_function(name: str, signature: Any) -> Callable[..., int]:
    return cast(Callable[..., int], types.ExternalFunction(name, signature))


# The C library's, on a 64-bit machine. An array's address is `array.ctypes.data`.
pread = _c_function("pread", types.int64(types.int32, types.uintp, types.int64, types.int64))
fadvise = _c_function("posix_fadvise", types.int32(types.int32, types.int64, types.int64, types.int32))
usleep = _c_function("usleep", types.int32(types.uint32))
memmove = _c_function("memmove", types.uintp(types.uintp, types.uintp, types.int64))
