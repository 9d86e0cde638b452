"""vLLM's real scheduler and output aggregator, around workers whose "model" writes KV that derives from the prefix.

Before each step it checks every page that attention would read, on every rank and layer.
"""

import copy
import inspect
import pickle
import time
import zlib
from collections import deque

import numpy as np
import torch
from vllm.config import CacheConfig, DeviceConfig, KVTransferConfig, ModelConfig, SchedulerConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash, resolve_kv_cache_block_sizes
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OLD = hasattr(specs, "FullAttentionSpec")  # Before 0.35, a spec's class said how its pages are managed.
PAGE, WINDOW, STATE_PAGE = 16, 40, 16 if _OLD else 32
_ATTENTION = {"block_size": PAGE, "num_kv_heads": 2, "head_size": 4, "dtype": torch.bfloat16}
PACKED = {"dtype": torch.uint8, "state_content_bytes": 6}
STATE = {"block_size": STATE_PAGE, "shapes": ((3, 4), (2, 5)), "dtypes": (torch.bfloat16, torch.float32)}
_base = []


def make_group(kind, names):
    shape = _ATTENTION | {"fp8": {"dtype": torch.uint8}, "packed": PACKED}.get(kind, {})
    if kind == "mla":
        spec = specs.MLAAttentionSpec(**shape | {"num_kv_heads": 1, "head_size": 12})
    elif kind == "state":
        spec = specs.MambaSpec(**STATE, **{"mamba_cache_mode": "align"} if _OLD else {})
    elif not _OLD:
        spec = specs.AttentionSpec(**shape)
    elif kind == "window":
        spec = specs.SlidingWindowSpec(**shape, sliding_window=WINDOW)
    elif kind == "chunked":
        spec = specs.ChunkedLocalAttentionSpec(**shape, attention_chunk_size=3 * PAGE)
    else:
        spec = (specs.CrossAttentionSpec if kind == "cross" else specs.FullAttentionSpec)(**shape)
    if _OLD:
        return specs.KVCacheGroupSpec(names, spec), spec
    manager, params = {
        "window": (managers.SlidingWindowManager, {"sliding_window": WINDOW}),
        "chunked": (managers.ChunkedLocalAttentionManager, {"attention_chunk_size": 3 * PAGE}),
        "state": (managers.MambaManager, {"enable_prefix_caching": True}),
        "cross": (managers.CrossAttentionManager, {}),
    }.get(kind, (managers.FullAttentionManager, {}))
    return specs.KVCacheGroup.from_layers(dict.fromkeys(names, manager.layer_config(spec, **params))), spec


def make_config(extra, overlap=False):
    if not _base:
        init_none_hash(sha256)
        limits = {"max_num_seqs": 6, "max_num_batched_tokens": 160, "max_model_len": 512, "is_encoder_decoder": False}
        config = VllmConfig(
            model_config=ModelConfig(model=MODEL, max_model_len=512, skip_tokenizer_init=True, enforce_eager=True),
            cache_config=CacheConfig(block_size=PAGE, enable_prefix_caching=True),
            scheduler_config=SchedulerConfig(**limits, async_scheduling=False, enable_chunked_prefill=True),
            device_config=DeviceConfig("cpu"),
            kv_transfer_config=KVTransferConfig(
                kv_connector="TierKVConnector", kv_connector_module_path="tierkv.connector.vllm", kv_role="kv_both"
            ),
        )
        _base.append(config)
    config = copy.deepcopy(_base[0])
    config.kv_transfer_config.kv_connector_extra_config = extra
    config.scheduler_config.async_scheduling = overlap
    return config


class Rank:
    """One worker, with two layers of each group. `order` is that of (heads, tokens, channels) in memory."""

    def __init__(self, number, stage, config, kinds, pages, order, split):
        self.salt, self.layers, groups = number + 1, [], []
        caches = {}
        for position, kind in enumerate(kinds):
            names = [f"stage{stage}.group{position}.layer{i}" for i in range(2)]
            group, spec = make_group(kind, names)
            groups.append(group)
            self.layers.append([self._allocate(spec, kind, pages, order, split) for _ in names])
            caches |= dict(zip(names, self.layers[-1], strict=True))
        cache_config = specs.KVCacheConfig(num_blocks=pages, kv_cache_tensors=[], kv_cache_groups=groups)
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
        self.connector.register_kv_caches(caches)

    @staticmethod
    def _allocate(spec, kind, pages, order, split):
        if kind == "state":
            return torch.zeros(pages, 1, 1, spec.real_page_size_bytes, dtype=torch.int8)
        channels = spec.state_content_size_bytes // spec.dtype.itemsize
        shape = (spec.num_heads, PAGE // split, channels)
        memory = torch.zeros(pages * split, *(shape[dim] for dim in order), dtype=spec.dtype)
        return memory.permute(0, *(1 + order.index(dim) for dim in range(3)))

    def visit(self, group, table, positions, hashes, write):
        """Writes or checks the slots of some tokens. A state's slot is that of the last token that it has seen."""
        for number, layer in enumerate(self.layers[group] if len(positions) else ()):
            cells = layer.view(torch.uint8).numpy()
            is_state = layer.dtype == torch.int8
            size, slots = (STATE_PAGE, 1) if is_state else (PAGE, cells.shape[2])
            pages = np.array(table)[positions // size]
            assert pages.all(), "the engine would use its null page"
            rows = pages if is_state else pages * (size // slots) + positions % size // slots
            mixer = (
                np.arange(cells.shape[1] * cells.shape[3], dtype=np.uint64) * 7919 + self.salt * 104729 + number * 31
            )
            wanted = (
                (hashes[positions, None] * (2 * mixer + 1) >> 16)
                .astype(np.uint8)
                .reshape(len(rows), cells.shape[1], -1)
            )
            if write:
                cells[rows, :, positions % slots] = wanted
            else:
                assert np.array_equal(cells[rows, :, positions % slots], wanted), (
                    f"wrong KV in group {group} before {positions[-1] + 1}"
                )

    def step(self, output):
        """The calls that vLLM's model runner makes, with the metadata pickled as it is between processes."""
        connector, orders = self.connector, pickle.loads(pickle.dumps(output.kv_connector_metadata))
        connector.handle_preemptions(orders)
        connector.bind_connector_metadata(orders)
        connector.start_load_kv(None)
        connector.wait_for_save()
        results = connector.get_transfer_results(output.finished_req_ids)
        result = KVConnectorOutput(
            finished_sending=results.finished_sending or None,
            finished_recving=results.finished_recving or None,
            failed_recving=results.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=pickle.loads(pickle.dumps(connector.build_connector_worker_meta())),
        )
        connector.clear_connector_metadata()
        return result


class Engine:
    def __init__(
        self, extra, kinds=("full",), tp=1, pp=1, pages=64, overlap=False, order=(0, 1, 2), split=1, tweak=None
    ):
        config = make_config(extra, overlap)
        config.cache_config.num_gpu_blocks = pages
        config.parallel_config.tensor_parallel_size, config.parallel_config.pipeline_parallel_size = tp, pp
        if "state" in kinds:
            config.cache_config.mamba_cache_mode, config.cache_config.mamba_block_size = "align", STATE_PAGE
        if tweak:
            tweak(config)
        self.kinds, self.depth = kinds, 2 if overlap else 1
        self.ranks = [Rank(n, n // tp, config, kinds, pages, order, split) for n in range(tp * pp)]
        groups = [make_group(kind, [f"stage0.group{n}.layer0"])[0] for n, kind in enumerate(kinds)]
        cache_config = specs.KVCacheConfig(num_blocks=pages, kv_cache_tensors=[], kv_cache_groups=groups)
        step, self.hash_tokens = resolve_kv_cache_block_sizes(cache_config, config)
        self.scheduler = (AsyncScheduler if overlap else Scheduler)(
            vllm_config=config,
            kv_cache_config=cache_config,
            structured_output_manager=StructuredOutputManager(config),
            block_size=step,
            hash_block_size=self.hash_tokens,
        )
        self.connector = self.scheduler.get_kv_connector()
        hellos = {divmod(n, tp): rank.connector.get_handshake_metadata() for n, rank in enumerate(self.ranks)}
        self.connector.set_xfer_handshake_metadata_pp_aware(hellos)
        self.store = self.connector._side.cache.store
        self.aggregator = KVOutputAggregator.from_connector(self.connector, len(self.ranks))
        self.hashes, self.requests, self.answers, self.in_flight = {}, {}, {}, deque()

    def add(self, tokens, generate=2, params=None, kv_seed="", **options):
        """`kv_seed` stands for all that changes the KV besides the tokens."""
        name = f"request-{len(self.requests)}"
        sampling = SamplingParams(max_tokens=generate, extra_args=params and {"kv_transfer_params": params})
        hasher = get_request_block_hasher(self.hash_tokens, sha256)
        request = Request(name, list(tokens), sampling, None, block_hasher=hasher, **options)
        state, hashes = zlib.crc32(kv_seed.encode()), []
        for position in range(len(tokens) + generate + 4):
            token = tokens[position] if position < len(tokens) else next_token(state)
            hashes.append(state := zlib.crc32(token.to_bytes(4, "little"), state))
        self.hashes[name], self.requests[name] = np.array(hashes, np.uint64), request
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def _forward(self, name, count):
        """Returns the sampled tokens."""
        request, hashes = self.requests[name], self.hashes[name]
        end = request.num_computed_tokens
        start = end - count
        for group, table in enumerate(self.scheduler.kv_cache_manager.get_block_ids(name)):
            kind = self.kinds[group]
            first = {"window": start - WINDOW + 1, "chunked": start - start % (3 * PAGE), "state": start - 1}.get(
                kind, 0
            )
            for rank in self.ranks:
                rank.visit(group, table, np.arange(max(first, 0), start), hashes, write=False)
                rank.visit(group, table, np.arange(end - 1 if kind == "state" else start, end), hashes, write=True)
        return [] if request.is_prefill_chunk else [next_token(int(hashes[end - 1]))]

    def step(self):
        output = self.scheduler.schedule()
        for copy_order in getattr(output, "kv_cache_block_copies", None) or ():
            for layer in (layer for rank in self.ranks for group in rank.layers for layer in group):
                layer[copy_order[1]] = layer[copy_order[0]]
        names = list(output.num_scheduled_tokens)
        sampled = [self._forward(name, output.num_scheduled_tokens[name]) for name in names]
        index = {"req_id_to_index": {name: i for i, name in enumerate(names)}}
        index = index if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters else {}
        results = [
            ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, kv_connector_output=rank.step(output), **index)
            for rank in self.ranks
        ]
        self.in_flight.append((output, self.aggregator.aggregate(results)))
        while len(self.in_flight) >= self.depth:
            self._deliver()
        if not names:
            time.sleep(0.0005)

    def _deliver(self):
        for outputs in self.scheduler.update_from_output(*self.in_flight.popleft()).values():
            for answer in outputs.outputs:
                if answer.finish_reason is not None:
                    self.answers[answer.request_id] = answer

    def drain(self):
        for _ in range(8000):
            if self.scheduler.has_requests():
                self.step()
            elif self.in_flight:
                self._deliver()
            else:
                return
        left = [(r.status.name, r.num_computed_tokens, r.num_tokens) for r in self.scheduler.requests.values()]
        raise AssertionError(f"the engine never became idle: {left}, connector busy: {self.connector._side.busy}")

    def ask(self, tokens, wishes=None, **options):
        """Runs one request with vLLM's own cache empty, and returns what the response says of tierkv."""
        assert self.scheduler.reset_prefix_cache()
        request = self.add(tokens, params={"tierkv": wishes or {}}, **options)
        self.drain()
        return self.answers[request.request_id].kv_transfer_params["tierkv"]

    def close(self):
        self.scheduler.shutdown()
        for rank in self.ranks:
            rank.connector.shutdown()


def next_token(state):
    return state % 1000 + 5
