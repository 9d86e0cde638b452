"""A long prompt's keys, compiled for x86-64 with the SHA extensions: from a list or an array of ids to the chain.

Each hash waits for the one before, which leaves the processor mostly idle. So one loop also reads the list, in that
shadow. `keys.py` has the same in Python, for short prompts, for naming faults, and for where this cannot run.
"""

import ctypes
import functools
import hashlib
import math
import platform
import sys
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core.cgutils import alloca_once_value, get_or_insert_function
from numpy.typing import NDArray

from tierkv.native.jit import WORD, has_features, instruction, try_compiling

Chainer = Callable[[bytes, list[int] | NDArray[np.uint32], int], list[bytes] | None]

_KEY_WORDS, _CHUNK_WORDS = 4, 16  # SHA-256 takes its message in chunks of sixteen 32-bit words.
_TYPE_AT, _SIZE_AT, _FIRST_AT = 8, 16, 24  # In CPython's lists and ints. `_objects_are_as_expected` checks them.
_INT = ir.IntType(32)
_QUAD = ir.VectorType(_INT, 4)


def _root_bits(count: int, degree: int) -> list[int]:
    """FIPS 180-4's constants: the first 32 bits of the fractions of the roots of the first primes."""
    primes = [n for n in range(2, 312) if all(n % d for d in range(2, math.isqrt(n) + 1))]
    return [int(prime ** (1 / degree) % 1 * 2**32) for prime in primes[:count]]


_A, _B, _C, _D, _E, _F, _G, _H = _root_bits(8, 2)
_START = (_F, _E, _B, _A, _H, _G, _D, _C)  # In the order in which the instructions keep the state.


def _pointer(builder: Any, address: Any, offset: int, kind: Any) -> Any:
    return builder.inttoptr(builder.add(address, WORD(offset)), kind.as_pointer())


def _load(builder: Any, address: Any, offset: int = 0, kind: Any = WORD) -> Any:
    return builder.load(_pointer(builder, address, offset, kind), align=1)


def _vector_call(builder: Any, name: str, *operands: Any) -> Any:
    kind = ir.FunctionType(_QUAD, [_QUAD] * len(operands))
    return builder.call(get_or_insert_function(builder.module, kind, f"llvm.{name}"), operands)


@instruction(numba.void)
def _compress(builder: Any, state: Any, chunk: Any) -> None:
    """One chunk's 64 rounds."""

    def sha(name: str, *operands: Any) -> Any:
        return _vector_call(builder, f"x86.sha256{name}", *operands)

    words = [_vector_call(builder, "bswap.v4i32", _load(builder, chunk, 16 * n, _QUAD)) for n in range(4)]
    abef, cdgh = before = [_load(builder, state, 16 * n, _QUAD) for n in range(2)]
    constants = _root_bits(64, 3)
    for n in range(16):
        if n >= 4:
            seventh_back = builder.shuffle_vector(words[-2], words[-1], _QUAD([1, 2, 3, 4]))
            words.append(sha("msg2", builder.add(sha("msg1", words[-4], words[-3]), seventh_back), words[-1]))
        sums = builder.add(words[n], _QUAD(constants[4 * n : 4 * n + 4]))
        cdgh = sha("rnds2", cdgh, abef, sums)
        abef = sha("rnds2", abef, cdgh, builder.shuffle_vector(sums, sums, _QUAD([2, 3, 2, 3])))
    for n, half in enumerate((abef, cdgh)):
        builder.store(builder.add(half, before[n]), _pointer(builder, state, 16 * n, _QUAD), align=1)


@instruction(numba.void)
def _finish(builder: Any, state: Any, key: Any) -> None:
    """Stores the first half of the digest."""
    abef, cdgh = (_load(builder, state, 16 * n, _QUAD) for n in range(2))
    abcd = builder.shuffle_vector(abef, cdgh, _QUAD([3, 2, 7, 6]))
    builder.store(_vector_call(builder, "bswap.v4i32", abcd), _pointer(builder, key, 0, _QUAD), align=1)


@instruction(numba.int64)
def _word(builder: Any, address: Any) -> Any:
    return _load(builder, address)


@instruction(numba.uint32)
def _half_word(builder: Any, address: Any) -> Any:
    return _load(builder, address, 0, _INT)


@instruction(numba.int64)
def _small_int(builder: Any, item: Any, kind: Any, zero: Any, cached: Any, other: Any) -> Any:
    """An int of one 30-bit digit, else -1. Its size is like that of a `cached` int, such as 1, or of any `other`."""
    value = alloca_once_value(builder, WORD(-1))
    with builder.if_then(builder.icmp_unsigned("==", _load(builder, item, _TYPE_AT), kind), likely=True):
        size = _load(builder, item, _SIZE_AT)
        one_digit = builder.or_(*(builder.icmp_unsigned("==", size, known) for known in (cached, other)))
        with builder.if_else(one_digit, likely=True) as (then, otherwise):
            with then:
                builder.store(builder.zext(_load(builder, item, _FIRST_AT, _INT), WORD), value)
            with otherwise, builder.if_then(builder.icmp_unsigned("==", item, zero)):
                builder.store(WORD(0), value)
    return builder.load(value)


def _hash_blocks(ints: Any, source: int, is_list: bool, count: int, size: int, keys: Any) -> bool:
    """Fills each key after the first, for blocks of `size` ids. False if a list has anything but small, plain ints.

    This holds the GIL and runs no Python code, so the list at `source` cannot change under it.
    """
    if is_list and _word((source + _SIZE_AT,)) != count:
        return False
    items = _word((source + _FIRST_AT,)) if is_list else source
    # A message is the parent's key, the ids, a closing bit, zeros, and two words for its count of bits.
    length, bits = -(-(_KEY_WORDS + size + 3) // _CHUNK_WORDS) * _CHUNK_WORDS, 32 * (_KEY_WORDS + size)
    # Two messages take turns: one is filled, a little at each chunk, while the other is hashed. The state comes last.
    scratch = np.zeros(2 * length + len(_START), np.uint32)
    for start in (0, length):
        scratch[start + _KEY_WORDS + size] = 0x80
        for byte in range(4):
            scratch[start + length - 1] |= (bits >> 8 * byte & 0xFF) << 24 - 8 * byte
    for n in range(_KEY_WORDS):
        scratch[n] = keys[n]
    base = np.int64(scratch.ctypes.data)
    state = base + 8 * length
    for block in range(count // size + 1):
        filled, hashed = block % 2 * length, (block + 1) % 2 * length
        for n in range(len(_START)):
            scratch[2 * length + n] = _START[n]
        first, to = block * size, np.uint64(filled + _KEY_WORDS)
        for at in range(0, length, _CHUNK_WORDS):
            if block:
                _compress((state, base + 4 * (hashed + at)))
            numbers = range(at, min(at + _CHUNK_WORDS, size, count - first))
            if is_list:
                for i in numbers:
                    value = _small_int((_word((items + 8 * (first + i),)), *ints))
                    if value < 0:
                        return False
                    scratch[to + np.uint64(i)] = value
            else:
                for i in numbers:
                    scratch[to + np.uint64(i)] = _half_word((items + 4 * (first + i),))
        if block:
            _finish((state, base + 4 * filled))
            _finish((state, np.int64(keys.ctypes.data) + 4 * _KEY_WORDS * block))
    return bool(scratch[_KEY_WORDS + size])  # True. numba frees an array after its last use, and an address is none.


def _peek(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _objects_are_as_expected() -> bool:
    """A build with no GIL has larger headers, and so fails this too."""
    sizes = object.__basicsize__, list.__basicsize__, int.__basicsize__, int.__itemsize__
    if sys.implementation.name != "cpython" or sizes != (_SIZE_AT, 40, _FIRST_AT, 4):
        return False
    probe = [2**30 - 1, 7, 7]
    return (
        (_peek(id(probe) + _TYPE_AT), _peek(id(probe) + _SIZE_AT)) == (id(list), len(probe))
        and ctypes.c_uint32.from_address(id(probe[0]) + _FIRST_AT).value == probe[0]
        and _peek(_peek(id(probe) + _FIRST_AT)) == id(probe[0])
    )


def _can_run() -> bool:
    """LLVM ends the process if it is given an instruction that its target lacks."""
    if platform.machine() != "x86_64" or not _objects_are_as_expected():
        return False
    return has_features("sha")


@functools.cache
def prepare() -> Chainer | None:
    """Loads the loop, which takes a while once, and tries it against `hashlib`."""
    signature = "b1(UniTuple(i8, 4), i8, b1, i8, i8, u4[::1])"
    if not _can_run() or not (loop := try_compiling(numba.njit, signature, _hash_blocks)):
        return None
    ints = id(int), id(0), _peek(id(1) + _SIZE_AT), _peek(id(2**20) + _SIZE_AT)

    def chain(root: bytes, ids: list[int] | NDArray[np.uint32], block_tokens: int) -> list[bytes] | None:
        source = ids if isinstance(ids, list) else np.ascontiguousarray(ids, "<u4")
        address, count = id(source) if isinstance(source, list) else source.ctypes.data, len(source)
        if count < block_tokens:
            return None
        keys = np.empty(_KEY_WORDS * (count // block_tokens + 1), np.uint32)
        keys[:_KEY_WORDS] = np.frombuffer(root, np.uint32)
        if not loop(ints, address, isinstance(source, list), count, block_tokens, keys):
            return None
        found: list[bytes] = keys.view(f"V{len(root)}")[1:].tolist()
        return found

    root, ids = bytes(range(16)), [0, 1, 2**30 - 1, *range(1000, 1029)]
    key = hashlib.sha256(root + np.array(ids, "<u4").tobytes()).digest()[: len(root)]
    refuses = all(chain(root, [odd], 1) is None for odd in (-1, -1000, 2**30))
    return chain if refuses and chain(root, ids, len(ids)) == [key] else None
