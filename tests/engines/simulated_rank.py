"""One worker of the simulated engine: vLLM's real cache specs, the real connector, and pages that can be checked."""

import pickle

import numpy as np
import torch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.outputs import KVConnectorOutput

OLD = hasattr(specs, "FullAttentionSpec")  # Before 0.35, a spec's class said how its pages are managed.
PAGE, WINDOW, STATE_PAGE = 16, 40, 16 if OLD else 32
_ATTENTION = {"block_size": PAGE, "num_kv_heads": 2, "head_size": 4, "dtype": torch.bfloat16}
_LATENT = _ATTENTION | {"num_kv_heads": 1, "head_size": 12, "max_tp_shards": 1}
_STATE = {"block_size": STATE_PAGE, "shapes": ((3, 4), (2, 5)), "dtypes": (torch.bfloat16, torch.float32)}
# Each kind's spec before 0.35, its manager from then on, its fields and its policy.
_KINDS = {
    "full": ("FullAttentionSpec", "FullAttentionManager", _ATTENTION, {}),
    "fp8": ("FullAttentionSpec", "FullAttentionManager", _ATTENTION | {"dtype": torch.uint8}, {}),
    "packed": (
        "FullAttentionSpec",
        "FullAttentionManager",
        _ATTENTION | {"dtype": torch.uint8, "state_content_bytes": 6},
        {},
    ),
    "mla": ("MLAAttentionSpec", "FullAttentionManager", _LATENT, {}),
    "window": ("SlidingWindowSpec", "SlidingWindowManager", _ATTENTION, {"sliding_window": WINDOW}),
    "mla window": ("SlidingWindowMLASpec", "SlidingWindowManager", _LATENT, {"sliding_window": WINDOW}),
    "chunked": (
        "ChunkedLocalAttentionSpec",
        "ChunkedLocalAttentionManager",
        _ATTENTION,
        {"attention_chunk_size": 3 * PAGE},
    ),
    "ring": ("CircularBufferSpec", "CircularBufferManager", _ATTENTION, {}),
    "cross": ("CrossAttentionSpec", "CrossAttentionManager", _ATTENTION, {}),
    "state": (
        "MambaSpec",
        "MambaManager",
        _STATE,
        {"mamba_cache_mode": "align"} if OLD else {"enable_prefix_caching": True},
    ),
}


def make_group(kind, names, policy=None, **changes):
    """A kind may be followed by a colon and a name, to have several groups of it."""
    old_spec, manager, fields, usual = _KINDS[kind.partition(":")[0]]
    fields, policy = fields | changes, usual | (policy or {})
    if OLD:
        spec = getattr(specs, old_spec)(**policy | fields)
        return specs.KVCacheGroupSpec(names, spec), spec
    spec_class = (
        specs.MambaSpec if kind == "state" else specs.MLAAttentionSpec if "mla" in kind else specs.AttentionSpec
    )
    layer = getattr(managers, manager).layer_config(spec := spec_class(**fields), **policy)
    return specs.KVCacheGroup.from_layers(dict.fromkeys(names, layer)), spec


def make_cache_config(config, kinds, pages, stage, layers=2, changes=None, **_):
    """Returns it with each group's spec. `changes` has other values for the specs, by kind."""
    names = [[f"stage{stage}.group{group}.layer{n}" for n in range(layers)] for group in range(len(kinds))]
    made = [make_group(kind, own, **(changes or {}).get(kind, {})) for kind, own in zip(kinds, names, strict=True)]
    retention = {"prefix_cache_retention_interval": config.cache_config.prefix_cache_retention_interval}
    groups, group_specs = map(list, zip(*made, strict=True))
    return specs.KVCacheConfig(num_blocks=pages, kv_cache_tensors=[], kv_cache_groups=groups, **retention), group_specs


class Rank:
    """`order` is that of (heads, tokens, channels) in memory. `split` is the kernel's blocks in a page."""

    def __init__(
        self, number, config, kinds, pages, lookahead, order=(0, 1, 2), split=1, in_the_workers=None, **options
    ):
        parallel, self.kinds, self.lookahead = config.parallel_config, kinds, lookahead
        self.number, self.stage = number, number // parallel.tensor_parallel_size
        self.dcp, self.is_checked = parallel.decode_context_parallel_size, "changes" not in options
        cache_config, group_specs = make_cache_config(config, kinds, pages, self.stage, **options)
        self.layers, caches = [], {}
        for group, spec in zip(cache_config.kv_cache_groups, group_specs, strict=True):
            self.layers.append([self._allocate(spec, pages, order, split) for _ in group.layer_names])
            caches |= dict(zip(group.layer_names, self.layers[-1], strict=True))
            if in_the_workers and OLD:
                group.kv_cache_spec = in_the_workers(spec)
            elif in_the_workers:
                group.kv_cache_specs = dict.fromkeys(group.layer_names, in_the_workers(spec))
        self.model = torch.nn.Linear(300, 300)
        self.model.weight.data.fill_(number)
        self.model.bias.data.zero_()
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
        self.connector.register_kv_caches(caches)

    def get_model(self):
        return self.model

    @staticmethod
    def _allocate(spec, pages, order, split):
        if isinstance(spec, specs.MambaSpec):
            return torch.zeros(pages, 1, 1, spec.real_page_size_bytes, dtype=torch.int8)
        shape = (spec.num_heads, spec.num_states // split, spec.state_content_size_bytes // spec.dtype.itemsize)
        padded = torch.zeros(pages * split, spec.page_size_bytes // split // spec.dtype.itemsize, dtype=spec.dtype)
        memory = padded[:, : np.prod(shape)].unflatten(1, [shape[dim] for dim in order])
        return memory.permute(0, *(1 + order.index(dim) for dim in range(3)))

    def visit(self, group, table, positions, hashes, drafter, write):
        """Writes or checks the slots of some tokens. A state's slot is that of the last token that it has seen."""
        kind = self.kinds[group]
        if kind == "ring" or not self.is_checked:
            return
        ranks = 1 if kind == "state" else self.dcp  # That take turns with the tokens.
        positions = positions[positions % ranks == self.number % ranks]
        salt = 1 + (self.stage if "mla" in kind and ranks == 1 else self.number)
        for number, layer in enumerate(self.layers[group] if len(positions) else ()):
            if drafter != (number == 1 and self.lookahead is not None and kind != "state"):
                continue
            cells, local = layer.view(torch.uint8).numpy(), positions // ranks
            size, slots = (STATE_PAGE, 1) if kind == "state" else (PAGE, cells.shape[2])
            pages = np.array(table)[local // size]
            assert pages.all(), "the engine would use its null page"
            rows = pages if kind == "state" else pages * (size // slots) + local % size // slots
            mixer = np.arange(cells.shape[1] * cells.shape[3], dtype=np.uint64) * 7919 + salt * 104729 + number * 31
            seen = hashes[positions + (self.lookahead if drafter else 0), None]
            wanted = (seen * (2 * mixer + 1) >> 16).astype(np.uint8).reshape(len(rows), cells.shape[1], -1)
            if write:
                cells[rows, :, local % slots] = wanted
            else:
                found = cells[rows, :, local % slots]
                assert np.array_equal(found, wanted), f"wrong KV in group {group} before {positions[-1] + 1}"

    def begin(self, output):
        """The calls that vLLM's model runner makes, with the metadata pickled as it is between processes."""
        orders = pickle.loads(pickle.dumps(output.kv_connector_metadata))
        self.connector.handle_preemptions(orders)
        self.connector.bind_connector_metadata(orders)

    def collect(self, output, drafter_follows):
        connector = self.connector
        connector.start_load_kv(None)
        if not drafter_follows:
            connector.wait_for_save()
        results = connector.get_transfer_results(output.finished_req_ids)
        return KVConnectorOutput(
            finished_sending=results.finished_sending or None,
            finished_recving=results.finished_recving or None,
            failed_recving=results.failed_recving,
            invalid_block_ids=connector.get_block_ids_with_load_errors(),
            kv_connector_worker_meta=pickle.loads(pickle.dumps(connector.build_connector_worker_meta())),
        )
