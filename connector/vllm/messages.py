"""The paged interface's messages, in the envelopes that vLLM carries."""

from dataclasses import dataclass, field
from typing import NamedTuple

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
    """vLLM hears that a load has ended only from the workers, so they are told which request each of its tasks is for.

    `endings` has the requests whose loads will have no more tasks, each with the pages that it asked for and will not
    get. `check_weights` is the number of a question to the workers, or 0.
    """

    plan: Plan
    owners: dict[int, str] = field(default_factory=dict)
    endings: dict[str, list[int]] = field(default_factory=dict)
    check_weights: int = 0


class Weights(NamedTuple):
    """One worker's answer. The checksum is None if it cannot tell."""

    question: int
    checksum: str | None
    as_at_the_start: bool


@dataclass
class Receipt(KVConnectorWorkerMetadata):
    report: Report = field(default_factory=Report)
    weights: list[Weights] = field(default_factory=list)

    def aggregate(self, other: "Receipt") -> "Receipt":
        return Receipt(self.report + other.report, self.weights + other.weights)
