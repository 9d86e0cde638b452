"""Counts the tokens that an unbounded prefix cache would reuse."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, slots=True)
class Blocks:
    """A prompt as the cache sees it: a 64-bit key for each whole block, which stands for the prefix up to it."""

    tokens: int
    keys: bytes


@dataclass(frozen=True, slots=True)
class Reuse:
    tokens: int
    reused: int

    @property
    def share(self) -> float:
        return self.reused / self.tokens if self.tokens else 0.0


def to_blocks(tokens: Sequence[Hashable], scope: str, block_tokens: int) -> Blocks:
    key, keys = hash(scope), []
    for end in range(block_tokens, len(tokens) + 1, block_tokens):
        keys.append(key := hash((key, *tokens[end - block_tokens : end])))
    return Blocks(len(tokens), np.array(keys, np.int64).tobytes())


def replay(log: Sequence[Blocks], block_tokens: int) -> Reuse:
    """Keys are chained and nothing is evicted, so a block is a hit exactly if its key came before."""
    keys = np.frombuffer(b"".join([blocks.keys for blocks in log]), np.int64)
    hit = np.ones(len(keys), bool)
    hit[np.unique(keys, return_index=True)[1]] = False
    # One token is always computed, so a prompt that ends on a block boundary cannot reuse its last block.
    tokens = np.array([blocks.tokens for blocks in log], np.int64)
    last = np.cumsum(tokens // block_tokens) - 1
    hit[last[(tokens > 0) & (tokens % block_tokens == 0)]] = False
    return Reuse(int(tokens.sum()), int(hit.sum()) * block_tokens)
