"""A KV connector for vLLM, which loads it by name. docs/vllm.md has the flag."""

from tierkv.connector.vllm.connector import TierKVConnector

__all__ = ["TierKVConnector"]
