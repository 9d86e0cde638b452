"""One rank's side: it hands its pages to a `PagedWorker`, and tells vLLM when a request's load has ended."""

from dataclasses import dataclass, field, replace
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.distributed.parallel_state import get_pp_group
from vllm.utils.network_utils import get_ip

from tierkv.connector.vllm import callers
from tierkv.connector.vllm.config import check_engine, may_be_elsewhere, read_options
from tierkv.connector.vllm.formats import page_formats, page_tensors
from tierkv.connector.vllm.groups import layer_specs, page_groups, recomputes_partly
from tierkv.connector.vllm.messages import Hello, Orders, Receipt, Weights
from tierkv.connector.vllm.model import equal_ranks, weights_checksum
from tierkv.paged import PagedWorker, Plan
from tierkv.paged.machines import Outpost
from tierkv.paged.messages import Task


@dataclass
class _Load:
    running: int = 0  # Tasks.
    complete: bool = False  # It will have no more.
    failed: bool = False
    lost_pages: set[int] = field(default_factory=set)


class WorkerSide:
    def __init__(self, config: Any, cache_config: Any, caches: dict[str, Any]) -> None:
        """Layers that read another's pages have no spec of their own, and so are copied once."""
        check_engine(config)  # Again, now that the model's layers are sure to exist.
        groups, self._runner = page_groups(config, cache_config), callers.model_runner()
        by_group = [layer_specs(cache_config.kv_cache_groups[number]) for number in groups]
        specs = {name: spec for group in by_group for name, spec in group.items()}
        tensors = {name: list(page_tensors(name, caches[name], spec)) for name, spec in specs.items()}
        copies = equal_ranks(config, self._runner, specs)
        self.paged = PagedWorker(
            [[tensor for name in group for tensor in tensors[name]] for group in by_group],
            _copies=[[copies[name] for name in group for _ in tensors[name]] for group in by_group],
        )
        self._outpost = Outpost(get_ip(), read_options(config).settings) if may_be_elsewhere(config) else None
        shard = replace(self.paged.shard, _door=self._outpost.door.ticket) if self._outpost else self.paged.shard
        self.hello = Hello(shard, page_formats(config, caches, specs))
        self._first_weights = weights_checksum(self._runner)
        self._partly = recomputes_partly(cache_config, groups)
        # With speculation, vLLM 0.32 asks only the last pipeline stage to save. The others have no drafter to wait for.
        is_staged = config.speculative_config and config.parallel_config.pipeline_parallel_size > 1
        self._saves_unasked = bool(is_staged and not get_pp_group().is_last_rank)
        self._unsaved: Plan | None = None
        self._loads: dict[str, _Load] = {}
        self._tasks: dict[int, tuple[_Load, Task]] = {}
        self._lost_pages: set[int] = set()
        self._receipt = Receipt()

    def begin(self, orders: Orders) -> None:
        """Before the forward pass, so that the loads run beside it."""
        if self._unsaved:  # No one said that the last step's pages were ready, and by now they may be another's.
            self.paged._give_up([task.number for task in self._unsaved.tasks if not task.is_load])
        self._unsaved = plan = orders.plan._for(self.paged.shard.worker)
        if orders.check_weights:
            now = weights_checksum(self._runner)
            self._receipt.weights.append(Weights(orders.check_weights, now, now == self._first_weights))
        for task in plan.tasks:
            if task.is_load:
                load = self._loads.setdefault(orders.owners[task.number], _Load())
                load.running += 1
                self._tasks[task.number] = load, task
        for request_id, lost_pages in orders.endings.items():
            load = self._loads.setdefault(request_id, _Load())
            load.complete, load.failed = True, load.failed or bool(lost_pages)
            load.lost_pages.update(lost_pages)
        self.paged._start(plan, is_load=True)

    def save(self) -> None:
        """After the forward passes of the model and of any drafter."""
        plan, self._unsaved = self._unsaved, None
        if plan:
            self.paged._start(plan, is_load=False)

    def results(self) -> Any:
        """vLLM may also ask between steps."""
        if self._saves_unasked:
            self.save()
        ended = self.paged._poll().ended
        self._receipt.report.ended.extend(ended)
        for number, ok in ended:
            if number in self._tasks:
                load, task = self._tasks.pop(number)
                load.running, load.failed = load.running - 1, load.failed or not ok
                if not ok:
                    load.lost_pages.update(page for copy in task.copies for page in copy.pages if page is not None)
        results = KVConnectorTransferResults()
        for request_id in [name for name, load in self._loads.items() if load.complete and not load.running]:
            load = self._loads.pop(request_id)
            results.finished_recving.add(request_id)
            if self._partly:
                self._lost_pages |= load.lost_pages
            elif load.failed:
                results.failed_recving.add(request_id)
        return results

    def take_lost_pages(self) -> set[int]:
        pages, self._lost_pages = self._lost_pages, set()
        return pages

    def take_receipt(self) -> Receipt | None:
        if not (self._receipt.report.ended or self._receipt.weights):
            return None
        receipt, self._receipt = self._receipt, Receipt()
        return receipt

    def close(self) -> None:
        self.paged.close()
        if self._outpost:
            self._outpost.close()
