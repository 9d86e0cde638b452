"""Machine operations on raw addresses, for compiled loops. They run on any processor, and check nothing."""

from typing import Any

import numba
from llvmlite import ir
from numba.core.cgutils import get_or_insert_function

from tierkv.native.jit import WORD, Bytes, has_features, inner, instruction, signed

LINE = 64


def llvm(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Calls one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, kind, f"llvm.{name}"), arguments)


def read(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)


def write(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.inttoptr(address, value.type.as_pointer()), align=1)


def stream(builder: Any, address: Any, line: Any) -> None:
    """Stores 64 bytes at an aligned address, past the caches. A later `add` makes them visible to other threads."""
    store = builder.store(line, builder.inttoptr(address, line.type.as_pointer()), align=LINE)
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


word_at = instruction(numba.int64)(lambda builder, address: read(builder, address, WORD))


@instruction(numba.void)
def stream_line(builder: Any, target: Any, source: Any) -> None:
    stream(builder, target, read(builder, source, ir.VectorType(WORD, LINE // 8)))


@instruction(numba.void)
def prefetch(builder: Any, address: Any) -> None:
    pointer, option = ir.IntType(8).as_pointer(), ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [pointer, option, option, option])
    intrinsic = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
    builder.call(intrinsic, [builder.inttoptr(address, pointer), option(0), option(2), option(1)])  # Data, to read.


@instruction(numba.void)
def _evict_line(builder: Any, address: Any) -> None:
    if has_features("clflushopt"):
        pointer = builder.inttoptr(address, ir.IntType(8).as_pointer())
        llvm(builder, "x86.clflushopt", ir.VoidType(), pointer)


@inner
def evict(data: Bytes) -> None:
    """Takes bytes that will not be read again out of the processor's caches, where it has a way to."""
    for address in range(signed(data.ctypes.data), signed(data.ctypes.data) + data.size, LINE):
        _evict_line((address,))


@instruction(numba.int64)
def add(builder: Any, address: Any, count: Any) -> Any:
    """Atomic, and a full fence. Returns the word as it was."""
    return builder.atomic_rmw("add", builder.inttoptr(address, WORD.as_pointer()), count, "seq_cst")


@instruction(numba.int64)
def call(builder: Any, function: Any, *words: Any) -> Any:
    return builder.call(builder.inttoptr(function, ir.FunctionType(WORD, [WORD] * len(words)).as_pointer()), words)
