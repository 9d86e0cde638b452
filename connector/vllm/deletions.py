"""A gateway's deletion of a tenant: from the store, and from vLLM's own prefix cache."""

from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from tierkv.connector.vllm.identity import tenant_of
from tierkv.connector.vllm.pinner import Pinner


class Deletions:
    """A deletion comes as a request, which is held back until it has ended, so that the response can confirm it."""

    def __init__(self, pinner: Pinner, manager: Any, replica: int) -> None:
        self._pinner, self._manager, self._replica = pinner, manager, replica
        self._running: dict[str, Future[object]] = {}
        self._tenants: dict[str, str] = {}  # Of the requests that have a salt.
        # vLLM knows a page only by its hash. An entry that is out of date costs the page's new owner a reload at most.
        self._last_owners: dict[int, str] = {}

    def note_request(self, request: Any) -> None:
        if request.cache_salt:
            self._tenants[request.request_id] = tenant_of(request)

    def note_step(self, output: Any) -> None:
        """Pages are noted as they are given out, since a request loses some to its window and all to a preemption."""
        if self._tenants:
            for new in output.scheduled_new_reqs:
                self._own(new.req_id, new.block_ids)
            running = output.scheduled_cached_reqs
            for request_id, pages in zip(running.req_ids, running.new_block_ids, strict=True):
                self._own(request_id, pages)

    def _own(self, request_id: str, pages: Iterable[list[int]] | None) -> None:
        if pages and (tenant := self._tenants.get(request_id)):
            for of_a_group in pages:
                self._last_owners.update(dict.fromkeys(of_a_group, tenant))

    def is_running(self, request: Any) -> bool:
        """The first call starts it."""
        if request.request_id not in self._running:
            self._running[request.request_id] = self._pinner.delete(tenant_of(request))
        return not self._running[request.request_id].done()

    def finish(self, request: Any, pages: Iterable[list[int]]) -> dict[str, Any]:
        """Hears of every request that ends, and returns what the response is to say of its deletion."""
        self._own(request.request_id, pages)
        tenant = self._tenants.pop(request.request_id, None)
        if not (deletion := self._running.pop(request.request_id, None)) or not deletion.done():
            return {}
        if error := deletion.exception():
            return {"error": f"The deletion failed. {error}"[:500]}
        pool = self._manager.block_pool
        theirs = (page for page, owner in self._last_owners.items() if owner == tenant)
        pool.evict_blocks({page for page in theirs if not pool.blocks[page].ref_cnt})
        return {"deleted_blocks": deletion.result(), "replica": self._replica}
