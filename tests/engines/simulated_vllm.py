"""vLLM's real scheduler and output aggregator, around workers whose "model" writes KV that derives from the prefix.

Before each step it checks every page that attention would read, on every rank and layer.
"""

import copy
import inspect
import time
import zlib
from collections import deque
from types import SimpleNamespace

import numpy as np
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    ModelConfig,
    SchedulerConfig,
    SpeculativeConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash, resolve_kv_cache_block_sizes
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from tests.engines.simulated_rank import OLD, PAGE, STATE_PAGE, WINDOW, Rank, make_cache_config

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_base = []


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


def add_drafter(config, lookahead):
    """A drafter that proposes nothing. Its weights are the model's, as with MTP."""
    drafts = SpeculativeConfig(method="ngram", num_speculative_tokens=max(lookahead, 1), prompt_lookup_max=2)
    drafts.method, drafts.draft_model_config = "eagle" if lookahead else "draft_model", copy.copy(config.model_config)
    config.speculative_config = drafts
    if not OLD:
        config.num_hash_lookahead_tokens = lookahead


class Engine:
    """With a `lookahead`, the second layer of each group is a drafter's. `ranks` has further options of a `Rank`."""

    def __init__(
        self, extra, kinds=("full",), tp=1, pp=1, dcp=1, pages=64, overlap=False, lookahead=None, tweak=None, **ranks
    ):
        config = make_config(extra, overlap)
        config.cache_config.num_gpu_blocks = pages
        config.parallel_config.tensor_parallel_size, config.parallel_config.pipeline_parallel_size = tp, pp
        config.parallel_config.decode_context_parallel_size = dcp
        if "state" in kinds:
            config.cache_config.mamba_cache_mode, config.cache_config.mamba_block_size = "align", STATE_PAGE
        if lookahead is not None:
            add_drafter(config, lookahead)
        if tweak:
            tweak(config)
        self.kinds, self.depth, self.lookahead = kinds, 2 if overlap else 1, lookahead
        self.ranks = [Rank(n, config, kinds, pages, lookahead, **ranks) for n in range(tp * pp)]
        cache_config = make_cache_config(config, kinds, pages, stage=0, **ranks)[0]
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

    def add(self, tokens, generate=2, params=None, kv_seed="", stop_at=None, **options):
        """`kv_seed` stands for all that changes the KV besides the tokens."""
        name = f"request-{len(self.requests)}"
        sampling = SamplingParams(
            max_tokens=generate, stop_token_ids=stop_at, extra_args=params and {"kv_transfer_params": params}
        )
        hasher = get_request_block_hasher(self.hash_tokens, sha256, *[] if OLD else [self.lookahead or 0])
        request = Request(name, list(tokens), sampling, None, block_hasher=hasher, **options)
        state, hashes = zlib.crc32(kv_seed.encode()), []
        for position in range(len(tokens) + generate + 8):
            token = tokens[position] if position < len(tokens) else next_token(state)
            hashes.append(state := zlib.crc32(token.to_bytes(4, "little"), state))
        self.hashes[name], self.requests[name] = np.array(hashes, np.uint64), request
        self.scheduler.add_request(request)
        return request

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def _forward(self, name, count, drafter=False):
        """Returns the sampled tokens."""
        request, hashes = self.requests[name], self.hashes[name]
        end = request.num_computed_tokens
        start = end - count
        for group, table in enumerate(self.scheduler.kv_cache_manager.get_block_ids(name)):
            kind = self.kinds[group]
            reach = {"window": start - WINDOW + 1, "chunked": start - start % (3 * PAGE), "state": start - 1}
            read, written = np.arange(max(reach.get(kind, 0), 0), start), np.arange(start, end)
            for rank in self.ranks:
                rank.visit(group, table, read, hashes, drafter, write=False)
                rank.visit(group, table, written[-1:] if kind == "state" else written, hashes, drafter, write=True)
        return [] if request.is_prefill_chunk else [next_token(int(hashes[end - 1]))]

    def step(self):
        output = self.scheduler.schedule()
        for copy_order in getattr(output, "kv_cache_block_copies", None) or ():
            for layer in (layer for rank in self.ranks for group in rank.layers for layer in group):
                layer[copy_order[1]] = layer[copy_order[0]]
        names = list(output.num_scheduled_tokens)
        for rank in self.ranks:
            rank.begin(output)
        sampled = [self._forward(name, output.num_scheduled_tokens[name]) for name in names]
        transfers = [rank.collect(output, drafter_follows=self.lookahead is not None) for rank in self.ranks]
        if self.lookahead is not None:
            for name in names:
                self._forward(name, output.num_scheduled_tokens[name], drafter=True)
            for rank in self.ranks:
                rank.connector.wait_for_save()
        index = {"req_id_to_index": {name: i for i, name in enumerate(names)}}
        index = index if "req_id_to_index" in inspect.signature(ModelRunnerOutput).parameters else {}
        results = [
            ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, kv_connector_output=transfer, **index)
            for transfer in transfers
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

    def sleep(self):
        """What vLLM does to its caches on a sleep or a pause."""
        others = dict.fromkeys(("reset_mm_cache", "reset_encoder_cache"), lambda: None)
        EngineCore._reset_caches(SimpleNamespace(reset_prefix_cache=self.scheduler.reset_prefix_cache, **others))

    def close(self):
        self.scheduler.shutdown()
        for rank in self.ranks:
            rank.connector.shutdown()


def next_token(state):
    return state % 1000 + 5
