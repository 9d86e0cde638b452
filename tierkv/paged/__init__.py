"""The store behind an engine that keeps its KV in pages. docs/paged-engines.md describes the interface."""

from tierkv.paged.cache import PagedCache
from tierkv.paged.messages import PageGroup, Plan, Report, Shard
from tierkv.paged.request import Request
from tierkv.paged.worker import PagedWorker

__all__ = ["PageGroup", "PagedCache", "PagedWorker", "Plan", "Report", "Request", "Shard"]
