"""The compiled loops of the codec: 16-bit floats to two byte planes and back.

Turning a word left by one bit brings the whole exponent into the high byte, and leaves the sign with the
mantissa, which is noise. A channel's exponents stay near one value, so each is kept as its distance from that.
Nearly all distances fit four bits. Folding two into a byte halves the entropy coder's work, and leaves zstd's match
finder none of the short chance matches that it would otherwise spend most of its time on.
"""

import numpy as np

from tierkv.native.jit import Bytes, Words, compiled

# Exponents reach much further below their mean than above it, so distances count from this far below.
_HEADROOM = 10


@compiled
def split(words: Words, high: Bytes, low: Bytes, typical: Bytes) -> None:
    """`words`, `high` and `low` are `[rows, tokens, width]`. `typical` is `[rows, width]`, or empty for none."""
    rows, tokens, width = words.shape
    sums = np.empty(width, np.uint32)
    base = np.zeros(width, np.uint8)
    scale = np.float32(1 / tokens)
    for row in range(rows):
        if typical.size:
            sums[:] = 0
            for token in range(tokens):
                source = words[row, token]
                for i in range(width):
                    sums[i] += np.uint8(source[i] >> 7)
            for i in range(width):
                mean = np.int32(np.float32(sums[i]) * scale + np.float32(0.5))
                base[i] = typical[row, i] = np.uint8(mean - _HEADROOM)
        for token in range(tokens):
            source, exponents, rest = words[row, token], high[row, token], low[row, token]
            for i in range(width):
                exponents[i] = np.uint8(source[i] >> 7) - base[i]
                rest[i] = np.uint8(source[i] << 1) | np.uint8(source[i] >> 15)


@compiled
def join(words: Words, high: Bytes, low: Bytes, typical: Bytes) -> None:
    rows, tokens, width = words.shape
    base = np.zeros(width, np.uint8)
    for row in range(rows):
        if typical.size:
            for i in range(width):
                base[i] = typical[row, i]
        for token in range(tokens):
            target, exponents, rest = words[row, token], high[row, token], low[row, token]
            for i in range(width):
                exponent = np.uint16(np.uint8(exponents[i] + base[i]))
                target[i] = np.uint16(exponent << 7) | np.uint16(rest[i] >> 1) | np.uint16(np.uint16(rest[i]) << 15)


@compiled
def fold(pairs: Words, lower: Bytes, upper: Bytes) -> None:
    """Gathers the low nibbles of each two bytes in `lower`, and their high nibbles in `upper`."""
    for i in range(pairs.size):
        pair = pairs[i]
        lower[i] = np.uint8((pair & 0x0F) | ((pair >> 4) & 0xF0))
        upper[i] = np.uint8(((pair >> 4) & 0x0F) | ((pair >> 8) & 0xF0))


@compiled
def unfold(pairs: Words, lower: Bytes, upper: Bytes) -> None:
    for i in range(pairs.size):
        low, high = np.uint16(lower[i]), np.uint16(upper[i])
        pairs[i] = np.uint16((low & 0x0F) | ((high & 0x0F) << 4) | ((low & 0xF0) << 4) | ((high & 0xF0) << 8))
