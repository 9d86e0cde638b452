"""vLLM's cache groups: which are stored, and what a hit needs of each."""

import logging
import math
from typing import Any

from tierkv.connector.vllm.config import refusal
from tierkv.paged import PageGroup

_log = logging.getLogger("tierkv")
_KINDS = {
    "FullAttentionManager": "full",
    "FullAttentionSpec": "full",
    "MLAAttentionSpec": "full",
    "SlidingWindowManager": "sliding_window",
    "SlidingWindowSpec": "sliding_window",
    "SlidingWindowMLASpec": "sliding_window",
    "ChunkedLocalAttentionManager": "attention_chunk_size",
    "ChunkedLocalAttentionSpec": "attention_chunk_size",
    "MambaManager": "state",
    "MambaSpec": "state",
}


def layer_specs(group: Any) -> dict[str, Any]:
    """vLLM 0.35 gives a group a spec for each layer. Before that it had one spec, which might hold several."""
    if hasattr(group, "kv_cache_specs"):
        return dict(group.kv_cache_specs)
    several = getattr(group.kv_cache_spec, "kv_cache_specs", None)
    return {name: several[name] if several else group.kv_cache_spec for name in group.layer_names}


def page_groups(config: Any, cache_config: Any) -> dict[int, PageGroup]:
    """By vLLM's number for each. It rebuilds the groups that are not prefix-cacheable after a hit."""
    groups = cache_config.kv_cache_groups
    if any(getattr(group, "host_resident", False) for group in groups):
        raise refusal("HiSparse", "its pages move between the device and vLLM's own host memory")
    if not cache_config.prefix_cacheable_group_ids:
        raise refusal("this model", "it has no KV cache that a later request could reuse")
    return {number: _page_group(config, groups[number]) for number in cache_config.prefix_cacheable_group_ids}


def recomputes_partly(cache_config: Any, groups: dict[int, PageGroup]) -> bool:
    """vLLM can cut a request back to its first bad page only if it has one page table, of full attention."""
    return len(cache_config.kv_cache_groups) == 1 and not (groups[0].window or groups[0].recurrent)


def warn_of_partial_pages(config: Any, groups: dict[int, PageGroup]) -> None:
    """vLLM may keep a prompt's state within a page of attention, and tierkv stores only whole pages."""
    states = [group.page_tokens for group in groups.values() if group.recurrent]
    step = math.lcm(*(group.page_tokens for group in groups.values()))
    is_shared = config.parallel_config.decode_context_parallel_size > 1 and min(states, default=step) < step
    if states and (is_shared or (config.cache_config.prefix_match_unit or step) % step):
        _log.warning(
            "tierkv can use a recurrent state only at a multiple of %d tokens, and with decode context parallelism or "
            "--prefix-match-unit vLLM seldom keeps one there. Most prompts will miss.",
            step,
        )


def _page_group(config: Any, group: Any) -> PageGroup:
    if hasattr(group, "manager_config"):
        name, policy, shape = group.manager_cls.__name__, group.manager_config.params, group
    else:
        policy = shape = next(iter(layer_specs(group).values()), group.kv_cache_spec)
        name = type(policy).__name__
    # With decode context parallelism each rank has its share of a page's tokens, and a block has every rank's.
    size = shape.block_size * (config.parallel_config.decode_context_parallel_size if shape.dcp_sharded else 1)
    if (kind := _KINDS.get(name)) is None:
        raise refusal(f"a cache group of {name}", "it is a kind of layer that tierkv does not know")
    if getattr(policy, "non_causal", False):
        raise refusal(f"this {name}", "its pages are not a function of the prefix alone")
    if kind == "state":
        if not config.cache_config.enable_prefix_caching or getattr(policy, "mamba_cache_mode", "align") != "align":
            raise refusal("recurrent layers without --enable-prefix-caching", "vLLM then keeps no state to store")
        if not hasattr(group, "manager_config") and size != config.cache_config.block_size:
            raise refusal("states and attention of different block sizes", "before 0.35, vLLM mislabels such states")
        return PageGroup(size, recurrent=True)
    if kind == "full":
        return PageGroup(size)
    # A drafter of several modules computes the last few tokens again, and so needs their windows too.
    return PageGroup(size, window=getattr(policy, kind) + getattr(policy, "extra_retained_tokens", 0))
