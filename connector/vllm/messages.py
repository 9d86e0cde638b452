"""The paged interface's messages, in the envelopes that vLLM carries."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from tierkv.paged import Plan, Report, Shard


@dataclass
class Hello(KVConnectorHandshakeMetadata):
    """`contents` says what the shard's signature cannot: which layers its pages are of, and what wrote them."""

    shard: Shard
    contents: str


@dataclass
class Orders(KVConnectorMetadata):
    """vLLM hears that a load has ended only from the workers, so the scheduler's side has them say it."""

    plan: Plan
    loaded: set[str] = field(default_factory=set)
    failed: set[str] = field(default_factory=set)
    invalid_pages: set[int] = field(default_factory=set)


@dataclass
class Receipt(KVConnectorWorkerMetadata):
    report: Report

    def aggregate(self, other: "Receipt") -> "Receipt":
        return Receipt(self.report + other.report)
