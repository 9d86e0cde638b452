"""A storage back end for SGLang's HiCache. docs/sglang.md has the command that loads it."""

from tierkv.connector.sglang.backend import TierKVStorage

__all__ = ["TierKVStorage"]
