"""Lossless compression of a block of floats."""

import math
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import zstandard

from tierkv.disk import planes, rice, rice_decoder
from tierkv.disk.targets import whole
from tierkv.native.jit import Bytes, inner

# Below this many tokens, a channel's typical exponent costs more to store than it saves.
_TOKENS_FOR_TYPICAL = 16
_LEAST_BYTES = 128  # A smaller block cannot pay for a zstd frame.
SLACK = rice.SLACK


class Method(IntEnum):
    RAW = 0
    PLANES = 1
    RICE = 2


def _suits_rice(tokens: int, width: int, item_bytes: int) -> bool:
    return item_bytes == 2 and tokens >= _TOKENS_FOR_TYPICAL and width % 8 == 0


suits_rice = inner(_suits_rice)


class Geometry(NamedTuple):
    """A block as `[rows, tokens, width]` items."""

    rows: int
    tokens: int
    width: int
    item_bytes: int

    @property
    def nbytes(self) -> int:
        return math.prod(self)

    @property
    def items(self) -> int:
        return self.rows * self.tokens * self.width

    @property
    def pairs(self) -> int:
        return (self.items + 1) // 2

    @property
    def typical_rows(self) -> int:
        return self.rows if self.tokens >= _TOKENS_FOR_TYPICAL else 0

    @property
    def suits_rice(self) -> bool:
        return _suits_rice(self.tokens, self.width, self.item_bytes)


class _Planes:
    """Scratch memory for one block of 16- or 32-bit floats. `coded` is what goes through zstd."""

    def __init__(self, shape: Geometry) -> None:
        self.shape = shape
        self.coded: Bytes = np.empty(2 * shape.pairs + shape.typical_rows * shape.width, np.uint8)
        self.nibbles = self.coded[: shape.pairs], self.coded[shape.pairs : 2 * shape.pairs]
        self.typical = self.coded[2 * shape.pairs :].reshape(shape.typical_rows, shape.width)
        self.pairs = np.zeros(shape.pairs, np.uint16)
        self.high = self.pairs.view(np.uint8)[: shape.items].reshape(shape[:3])
        self.low: Bytes = np.empty(shape[:3], np.uint8)


def _frozen(data: Bytes) -> Bytes:
    """numba compiles a loop anew for a read-only array, as a decrypted record is. So all payloads are made so."""
    view = data.view()
    view.flags.writeable = False
    return view


class Codec:
    """For one thread at a time. It keeps about one and a half blocks of scratch memory."""

    def __init__(self) -> None:
        # The smallest match finder there is: nearly all that is earned comes from the Huffman stage.
        parameters = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, window_log=17, hash_log=6, chain_log=6, search_log=1, min_match=7
        )
        self._compressor = zstandard.ZstdCompressor(compression_params=parameters)
        self._decompressor = zstandard.ZstdDecompressor()
        self._scratch: _Planes | None = None
        self.choice = "auto"  # As the setting `codec`.
        self.vector = True  # False keeps to the portable loops, which give the same bytes.

    def _planes(self, shape: Geometry) -> _Planes:
        if self._scratch is None or self._scratch.shape != shape:
            self._scratch = _Planes(shape)
        return self._scratch

    def encode(self, block: Bytes, shape: Geometry, out: Bytes) -> tuple[Method, int]:
        """Puts the payload at the start of `out`, which has `SLACK` more bytes than the block. Returns its length."""
        method, parts = Method.RAW, [block]
        choice = self.choice if block.size >= _LEAST_BYTES else "none"
        if choice != "none" and shape.suits_rice:
            length = rice.encode(block.view(np.uint16), shape.rows, shape.width, out, self.vector)
            if length:
                return Method.RICE, length
        # One-byte items shrink by a sixth, and zstd takes longer over them than a fast disk does.
        if choice == "small" or (choice == "auto" and shape.item_bytes > 1):
            smaller = self._encode_planes(block, shape)
            if sum(part.size for part in smaller) < block.size:
                method, parts = Method.PLANES, smaller
        return method, np.concatenate(parts, out=out[: sum(part.size for part in parts)]).size

    def _encode_planes(self, block: Bytes, shape: Geometry) -> list[Bytes]:
        coded, plain = block, []
        if shape.item_bytes > 1:
            scratch, words = self._planes(shape), block.view(np.uint16)
            coded, plain = scratch.coded, [scratch.low.reshape(-1)]
            if shape.item_bytes == 4:
                plain.append(words[0::2].copy().view(np.uint8))
                words = words[1::2].copy()
            planes.split(words.reshape(shape[:3]), scratch.high, scratch.low, scratch.typical)
            planes.fold(scratch.pairs, *scratch.nibbles)
        return [*plain, np.frombuffer(self._compressor.compress(coded.data), np.uint8)]

    def decode(self, method: Method, payload: Bytes, shape: Geometry, out: Bytes) -> None:
        """Raises ValueError if the payload is not a block of this shape."""
        if method is Method.RAW:
            if payload.size != out.size:
                raise ValueError(f"the payload has {payload.size} bytes, not {out.size}")
            out[:] = payload
        elif method is Method.RICE:
            fits, rows, width = shape.suits_rice and shape.nbytes == out.size, shape.rows, shape.width
            if not (
                fits and rice_decoder.decode(_frozen(payload), (rows, width, shape.items), whole(out), self.vector)
            ):
                raise ValueError("its runs do not add up to the block")
        elif shape.item_bytes == 1:
            self._decompress(payload, out)
        else:
            if payload.size <= shape.nbytes - shape.items:
                raise ValueError("the payload is cut short")
            scratch, words = self._planes(shape), out.view(np.uint16)
            self._decompress(payload[shape.nbytes - shape.items :], scratch.coded)
            planes.unfold(scratch.pairs, *scratch.nibbles)
            upper = words if shape.item_bytes == 2 else np.empty(shape.items, np.uint16)
            low = _frozen(payload)[: shape.items].reshape(shape[:3])
            planes.join(upper.reshape(shape[:3]), scratch.high, low, scratch.typical)
            if shape.item_bytes == 4:
                words[1::2] = upper
                words[0::2] = payload[shape.items : 3 * shape.items].view(np.uint16)

    def _decompress(self, frame: Bytes, out: Bytes) -> None:
        try:
            whole = zstandard.frame_content_size(frame.data) == out.size
            if not whole or self._decompressor.stream_reader(frame.data).readinto(out.data) != out.size:
                raise ValueError("the compressed plane has the wrong length")
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None


def warm_up(decodes_rice: bool = True) -> None:
    """Loads or compiles the loops now, so that no request waits for them. A compiled batch has its own Rice decoder."""
    codec = Codec()
    for shape in (Geometry(1, 64, 64, 2), Geometry(1, 64, 63, 2)):
        block, out = np.full(shape.nbytes, 0x3F, np.uint8), np.empty(shape.nbytes + SLACK, np.uint8)
        method, length = codec.encode(block, shape, out)
        if decodes_rice or method is not Method.RICE:
            codec.decode(method, out[:length], shape, block)
