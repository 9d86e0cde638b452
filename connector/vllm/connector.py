"""vLLM's connector interface. One instance lives in the scheduler, and one in each worker."""

import contextlib
import logging
from collections.abc import Iterable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorRole,
    KVConnectorTransferResults,
    SupportsHMA,
)
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from tierkv.connector.vllm import callers, metrics
from tierkv.connector.vllm.config import check_engine, read_options
from tierkv.connector.vllm.groups import page_groups
from tierkv.connector.vllm.log import log_through_vllm
from tierkv.connector.vllm.messages import Hello, Orders, Receipt
from tierkv.connector.vllm.scheduler import SchedulerSide
from tierkv.connector.vllm.worker import WorkerSide
from tierkv.errors import ConfigError

_log = logging.getLogger("tierkv")
_SOURCES = {"remote": "external_unspecified"}


class TierKVConnector(KVConnectorBase_V1, SupportsHMA):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        log_through_vllm()
        check_engine(vllm_config)
        self._options = read_options(vllm_config)
        page_groups(vllm_config, kv_cache_config)  # Refuses an unknown kind of layer before anything is built.
        # vLLM's default is to fail a request whose load fails. The scheduler reads this just after making us.
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        outer = callers.outer_transfer_config() if role == KVConnectorRole.SCHEDULER else None
        if outer and outer.kv_load_failure_policy != "recompute" and self._kv_transfer_config.is_kv_consumer:
            _log.warning(
                "A load that tierkv cannot complete will fail its request. To have it recomputed, set "
                '"kv_load_failure_policy": "recompute" beside "kv_connector": "MultiConnector" in --kv-transfer-config.'
            )
        self._side: SchedulerSide | None = None
        self._worker: WorkerSide | None = None

    @property
    def supports_transfer_polling(self) -> bool:
        return True

    @property
    def requires_kv_delivery(self) -> bool:
        return False

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self._worker = WorkerSide(self._vllm_config, self._kv_cache_config, kv_caches)

    def get_handshake_metadata(self) -> Hello | None:
        return self._worker.hello if self._worker else None

    def bind_connector_metadata(self, connector_metadata: Orders) -> None:
        super().bind_connector_metadata(connector_metadata)
        if self._worker:
            self._worker.begin(connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """This comes after the forward pass is queued, so a load would wait for it. They start with the step."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request does not run until its whole load has ended."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **kwargs: Any) -> None:
        """Whole pages are saved after the step, which leaves CUDA graphs whole too."""

    def wait_for_save(self) -> None:
        """It need not wait: pages are gathered on the model's own stream, so no later step can overtake a save."""
        if self._worker:
            self._worker.save()

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        return self._worker.results() if self._worker else KVConnectorTransferResults()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_lost_pages() if self._worker else set()

    def build_connector_worker_meta(self) -> Receipt | None:
        return self._worker.take_receipt() if self._worker else None

    # In the scheduler.

    def bind_gpu_block_pool(self, gpu_block_pool: Any) -> None:
        """The pool is reached through the manager, which the base class keeps."""

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], Hello]) -> None:
        """The store opens here, at the start, once the workers have said what their pages are."""
        if self._side:  # vLLM shakes hands again on waking, even from a sleep that it told us nothing of.
            self._side.reset(is_pause=True)
            return
        if not all(isinstance(hello, Hello) for hello in metadata.values()):
            raise ConfigError(
                "Beside another connector whose workers shake hands, as NIXL's do, tierkv needs vLLM 0.35."
            )
        parallel = self._vllm_config.parallel_config
        if len(metadata) != (ranks := parallel.tensor_parallel_size * parallel.pipeline_parallel_size):
            raise ConfigError(f"tierkv heard from {len(metadata)} of the engine's {ranks} workers, and needs all.")
        hellos = [metadata[rank] for rank in sorted(metadata)]
        manager = self._kv_cache_manager
        self._side = SchedulerSide(self._vllm_config, self._kv_cache_config, manager, self._options, hellos)

    @property
    def _scheduler(self) -> SchedulerSide:
        if self._side is None:
            raise ConfigError("tierkv has not heard from the engine's workers. This vLLM has no connector handshake.")
        return self._side

    def may_load_async(self, request: Any) -> bool:
        return self._side is not None and self._side.loads_blocks

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int | None, bool]:
        tokens = self._scheduler.lookup(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if num_external_tokens:
            self._scheduler.load(request, blocks.get_block_ids(), num_external_tokens)

    def get_external_cache_hit_sources(self, request: Any, num_external_tokens: int) -> dict[Any, int]:
        origins = self._scheduler.origins(request) if num_external_tokens else {}
        return {CacheHitSource(_SOURCES.get(tier, tier)): tokens for tier, tokens in origins.items()}

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        return self._scheduler.orders(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if receipt := connector_output.kv_connector_worker_meta:
            self._scheduler.report(receipt)

    def request_finished(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return self.request_finished_all_groups(request, [block_ids])

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, dict[str, Any] | None]:
        return False, self._scheduler.finish(request, block_ids)

    def has_pending_push_work(self) -> bool:
        return self._side is not None and self._side.busy

    def take_events(self) -> Iterable[Any]:
        return self._side.events.take() if self._side and self._side.events else ()

    def reset_cache(self) -> bool:
        return self._scheduler.reset(callers.is_pausing())

    def get_kv_connector_stats(self) -> metrics.Stats | None:
        return self._side.reporter.report(is_idle=not self._side.has_requests) if self._side else None

    @classmethod
    def build_kv_connector_stats(cls, data: dict[str, Any] | None = None) -> metrics.Stats:
        return metrics.Stats(data=data or {})

    @classmethod
    def build_prom_metrics(
        cls, vllm_config: Any, metric_types: Any, labelnames: Any, per_engine_labelvalues: Any
    ) -> Any:
        with contextlib.suppress(ValueError):  # MultiConnector finds a child's statistics by its registered name.
            KVConnectorFactory.register_connector(cls.__name__, cls.__module__, cls.__name__)
        return metrics.Prometheus(vllm_config, metric_types, labelnames, per_engine_labelvalues)

    def shutdown(self) -> None:
        side, self._side = self._side, None
        if side:
            side.close()
        if self._worker:
            self._worker.close()
