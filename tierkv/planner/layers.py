"""What each kind of layer keeps in vLLM's pages, and the weights and the work that it takes.

The tests build vLLM's own models and compare. Its layouts are those of an H100, and for NVFP4 of a B200.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from tierkv.errors import ConfigError
from tierkv.layout import ITEM_BYTES
from tierkv.planner.configuration import FULL, SHORTCUT, STATE, WINDOW, Config

PAGE_TOKENS = 64  # vLLM's, and the connector's block.
NVFP4 = "nvfp4"
_SCALE_BYTES = 4
_CHOSEN_EXPERTS = ("num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts", "moe_topk")
_SHARED_WIDTHS = ("moe_shared_expert_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size")
_UNGATED = {"gelu", "gelu_new", "gelu_fast", "relu", "relu2"}


@dataclass
class Layers:
    """Sums over the layers that have been added. Bytes are for a token, or for a state, over all ranks.

    `stored` counts the pages that are equal on several ranks once, and `resident` counts them on each. `pairs` has the
    flops of one token attending to another, by how far back it looks, where zero is all the way.
    """

    config: Config
    own_dtype: str
    kv_dtype: str
    ranks: int
    stored: Counter[str] = field(default_factory=Counter)
    resident: Counter[str] = field(default_factory=Counter)
    pairs: Counter[int] = field(default_factory=Counter)
    active_weights: int = 0
    idle_weights: int = 0  # The experts that a token does not meet.
    page_tokens: int = PAGE_TOKENS
    _widest_token: int = 0  # Of one layer on one rank, as is the next.
    _largest_state: int = 0

    def add(self, number: int, layer_type: Any, keeps: bool) -> None:
        """A layer that reads another's KV `keeps` none."""
        config, kinds = self.config, self.config.kinds(layer_type)
        before = self.stored.copy(), self.resident.copy()
        if config.type == "deepseek_v4" or config.has("compress_ratios"):
            self._add_compressed(number, layer_type)
            kinds = ()
        for kind in kinds:
            if kind == STATE:
                self._add_state()
            elif config.count("kv_lora_rank", default=0):
                self._add_latent(number, kind)
            else:
                self._add_attention(number, kind, layer_type)
        if not keeps:
            self.stored, self.resident = before
        if config.type != "nemotron_h" or not kinds:  # Its feed-forward layers stand alone.
            self._add_feed_forward(number, layer_type)

    def hit_step(self) -> int:
        """vLLM lengthens its pages until one of attention is as large as a state."""
        if not (self._largest_state and self._widest_token):
            return self.page_tokens
        multiple = 128 if self.config.count("kv_lora_rank", default=0) else PAGE_TOKENS
        return multiple * -(-self._largest_state // (multiple * self._widest_token))

    def _keep(self, kind: str, rank_bytes: int, distinct: int) -> None:
        """So many of the ranks have pages that differ."""
        self.stored[kind] += rank_bytes * distinct
        self.resident[kind] += rank_bytes * self.ranks
        if kind != STATE:
            self._widest_token = max(self._widest_token, rank_bytes)

    def _row_bytes(self, items: int) -> int:
        return items // 2 + items // 16 if self.kv_dtype == NVFP4 else items * ITEM_BYTES[self.kv_dtype]

    def _add_attention(self, number: int, kind: str, layer_type: Any) -> None:
        config, count = self.config, self.config.count
        heads, dim, shares_values = config.heads, config.head_dim, False
        kv_heads = count("num_key_value_heads", "num_kv_heads", "multi_query_group_num", default=heads)
        if config.get("multi_query") and not config.get("new_decoder_architecture"):
            kv_heads = 1
        if is_local := layer_type in ("sliding_attention", "chunked_attention"):
            heads, dim = count("swa_num_attention_heads", default=heads), count("swa_head_dim", default=dim)
            kv_heads = count("swa_num_key_value_heads", default=kv_heads * (2 if config.type == "mimo_v2_flash" else 1))
        else:
            dim, shares_values = count("global_head_dim", default=dim), bool(config.get("attention_k_eq_v"))
            kv_heads = count("num_global_key_value_heads", default=kv_heads) if shares_values else kv_heads
        own = {int(layer): changes for layer, changes in config.get("per_layer_config", default={}).items()}.get(number)
        if own:
            kv_heads, dim = int(own.get("num_key_value_heads", kv_heads)), int(own.get("head_dim", dim))
        value_dim = count(*("swa_v_head_dim",) * is_local, "v_head_dim", default=dim)
        rank_bytes = -(-kv_heads // self.ranks) * (self._row_bytes(dim) + self._row_bytes(value_dim))
        gates = bool(config.get("attn_output_gate", "attention_output_gate") or config.type.startswith("qwen3_next"))
        self.active_weights += config.hidden * (
            (heads + kv_heads) * dim + (heads * (1 + gates) + kv_heads * (not shares_values)) * value_dim
        )
        if reach := self._add_block_indexer(number, layer_type):
            self._keep(kind, rank_bytes, self.ranks)  # vLLM does not show the connector that these heads are copies.
        else:
            self._keep(kind, rank_bytes, min(kv_heads, self.ranks))
        self.pairs[config.window if kind == WINDOW else reach] += 2 * heads * (dim + value_dim)

    def _add_block_indexer(self, number: int, layer_type: Any) -> int:
        """MiniMax's sparse attention. Returns the tokens that it picks, or zero if this layer has none."""
        config = self.config
        old = config.get("sparse_attention_config", default={})
        if not (layer_type == "minimax_m3_sparse" or (old and old["sparse_attention_freq"][number])):
            return 0
        dim, heads, self.page_tokens, picked = (
            int(old.get(legacy) or config.count(name))
            for legacy, name in (
                ("sparse_index_dim", "index_head_dim"),
                ("sparse_num_index_heads", "index_n_heads"),
                ("sparse_block_size", "index_block_size"),
                ("sparse_topk_blocks", "index_topk_blocks"),
            )
        )
        self._keep(FULL, dim * ITEM_BYTES[self.own_dtype], self.ranks)
        self.active_weights += config.hidden * dim * (heads + 1)
        self.pairs[0] += 2 * heads * dim
        return picked * self.page_tokens

    def _add_latent(self, number: int, kind: str) -> None:
        """Each rank has all of an MLA latent. A prefill unfolds it into heads, unless an indexer picks the tokens."""
        config, count, heads = self.config, self.config.count, self.config.heads
        latent, rope = count("kv_lora_rank"), count("qk_rope_head_dim")
        plain, value_dim = count("qk_nope_head_dim", default=128), count("v_head_dim", default=128)
        config.get("head_dim", "num_key_value_heads")  # They describe the unfolded heads.
        gates = bool(config.get("mla_use_output_gate"))
        query, index_dim = count("q_lora_rank", default=0), count("index_head_dim", default=0)
        self.active_weights += (
            (query or config.hidden) * heads * (plain + rope)
            + config.hidden * (query + latent + rope + heads * value_dim * (1 + gates))
            + latent * heads * (plain + value_dim)
        )
        if not index_dim:
            if self.kv_dtype == NVFP4:
                raise ConfigError(f"vLLM has no NVFP4 pages for the latents of {config.name}. Give --kv-dtype fp8.")
            self._keep(kind, self._row_bytes(latent + rope), 1)
            self.pairs[config.window if kind == WINDOW else 0] += 2 * heads * (plain + rope + value_dim)
            return
        if self.kv_dtype == NVFP4:
            self._keep(kind, self._row_bytes(latent) + rope, 1)
        elif ITEM_BYTES[self.kv_dtype] == 1:  # A scale for each 128 items, and the rotated part in 16 bits.
            self._keep(kind, latent + latent // 128 * _SCALE_BYTES + 2 * rope, 1)
        else:
            self._keep(kind, self._row_bytes(latent + rope), 1)
        self.pairs[count("index_topk")] += 2 * heads * (2 * latent + rope)
        if self._has_own_indexer(number):
            index_heads = count("index_n_heads", default=heads // 2)
            self._keep(kind, index_dim + _SCALE_BYTES, 1)
            self.active_weights += query * index_heads * index_dim + config.hidden * (index_dim + index_heads)
            self.pairs[0] += 2 * index_heads * index_dim

    def _has_own_indexer(self, number: int) -> bool:
        config = self.config
        every, first = config.count("index_topk_freq", default=1), config.count("index_skip_topk_offset", default=2)
        if kinds := config.get("indexer_types", "index_topk_pattern"):
            return kinds[number] not in ("shared", "S")
        return max(number - first + 1, 0) % every == 0

    def _add_compressed(self, number: int, layer_type: Any) -> None:
        """DeepSeek V4: a window, one entry for every few tokens, and the compressor's float32 inputs."""
        config, count, heads, hidden = self.config, self.config.count, self.config.heads, self.config.hidden
        if self.kv_dtype == NVFP4 or ITEM_BYTES[self.kv_dtype] > 1:
            raise ConfigError(f"The planner knows the pages of {config.name} only in fp8. Leave out --kv-dtype.")
        ratios, rates = config.get("compress_ratios"), config.get("compress_rates", default={})
        ratio = int(ratios[number] if ratios else rates.get(layer_type, 0))
        dim, rope, query, output = (
            count(key) for key in ("head_dim", "qk_rope_head_dim", "q_lora_rank", "o_lora_rank")
        )
        config.get("num_key_value_heads")
        entry, self.page_tokens = dim + rope + dim // 64, 256
        self._keep(WINDOW, entry, 1)
        self.active_weights += hidden * (query + dim + count("o_groups") * output) + heads * dim * (query + output)
        self.pairs[config.window] += 4 * heads * dim
        if ratio <= 1:
            return
        if ratio not in (4, config.window):
            raise ConfigError(f"{config.name} compresses by {ratio}, which the planner does not know. {SHORTCUT}")
        widths, entries = [dim], [entry]
        if is_indexed := ratio == 4:
            index_heads, index_dim = count("index_n_heads"), count("index_head_dim")
            widths, entries = [2 * dim, 2 * index_dim], [entry, index_dim + _SCALE_BYTES]
            self.active_weights += index_heads * (query * index_dim + hidden)
            self.pairs[0] += 2 * index_heads * index_dim // ratio
        self.pairs[count("index_topk") * ratio * is_indexed] += 4 * heads * dim // ratio
        self.active_weights += 2 * hidden * sum(widths)
        pages = sum(576 * -(-self.page_tokens // ratio * nbytes // 576) for nbytes in entries)  # They are padded.
        self._keep(FULL, round(pages / self.page_tokens), 1)
        inputs = 2 * sum(widths) * ITEM_BYTES["float32"]
        # A window of eight tokens is stored as one whole block, at the same points as a state would be.
        self._keep(*((STATE, inputs * PAGE_TOKENS) if is_indexed else (WINDOW, inputs)), 1)

    def _add_state(self) -> None:
        config, count, hidden = self.config, self.config.count, self.config.hidden
        dtype = config.get("mamba_ssm_cache_dtype", "mamba_ssm_dtype", default=self.own_dtype)
        if config.has("conv_L_cache"):
            inputs, taps, state, weights = hidden, count("conv_L_cache"), 0, 4 * hidden
        elif config.has("linear_num_value_heads"):
            key_dim = count("linear_key_head_dim")
            width = count("linear_num_value_heads") * count("linear_value_head_dim")
            inputs, taps = 2 * count("linear_num_key_heads") * key_dim + width, count("linear_conv_kernel_dim")
            state, weights = width * key_dim, inputs + 2 * width
        elif config.has("linear_attn_config") or config.has("linear_num_heads"):
            old = config.get("linear_attn_config", default={})
            dim = int(old.get("head_dim") or count("linear_head_dim"))
            width = int(old.get("num_heads") or count("linear_num_heads")) * dim
            inputs, taps = 3 * width, int(old.get("short_conv_kernel_size") or count("linear_conv_kernel_dim"))
            state, weights, dtype = width * dim, (4 + bool(old.get("use_full_rank_gate"))) * width, "float32"
        elif config.type.startswith("minimax"):
            inputs, taps, state, weights = 0, 1, config.heads * config.head_dim**2, 5 * config.heads * config.head_dim
        else:
            depth = count("mamba_d_state", "ssm_state_size", "state_size")
            width = count("mamba_num_heads", "mamba_n_heads", default=0) * count("mamba_head_dim", default=0)
            width = width or count("mamba_d_ssm", default=0) or count("mamba_expand", "expand") * hidden
            groups = count("mamba_n_groups", "mamba_ngroups", "n_groups", default=0)
            inputs, taps = (
                width + 2 * depth * (groups and max(groups, self.ranks)),
                count("mamba_d_conv", "conv_kernel"),
            )
            state, weights = width * depth, 3 * width + 2 * depth * groups
            if config.type == "nemotron_h" and not config.get("mamba_ssm_cache_dtype"):
                dtype = "float32"
        rank_bytes = (inputs * (taps - 1) * ITEM_BYTES[self.own_dtype] + state * ITEM_BYTES[dtype]) // self.ranks
        self._keep(STATE, rank_bytes, self.ranks)
        self._largest_state = max(self._largest_state, rank_bytes)
        self.active_weights += hidden * weights

    def _add_feed_forward(self, number: int, layer_type: Any) -> None:
        config, count, hidden = self.config, self.config.count, self.config.hidden
        activation = config.get(
            "mlp_hidden_act", "hidden_act", "hidden_activation", "activation_function", "activation"
        )
        matrices = 2 if activation in _UNGATED and not config.type.startswith("gemma") else 3
        usual = count("intermediate_size", "ffn_hidden_size", "n_inner", default=0)
        dense = count("dense_intermediate_size", "intermediate_size_mlp", default=usual)
        experts = count("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts", default=0)
        chosen = count(*_CHOSEN_EXPERTS, default=0)
        width = count("moe_intermediate_size", "expert_ffn_hidden_size", default=usual)
        latent = count("moe_latent_size", "routed_expert_hidden_size", default=0)
        shared = count("n_shared_experts", "num_shared_experts", default=int(config.type == "llama4_text")) * width
        shared = count(*_SHARED_WIDTHS, default=shared)
        if not (chosen and experts and self._is_sparse(number, layer_type)):
            if not config.has("state_size"):  # A plain Mamba has no such layers.
                self.active_weights += hidden * (matrices * dense or 8 * hidden)
            return
        if config.get("enable_moe_block") or config.type == "longcat_flash":  # Its experts stand beside a dense layer.
            shared = dense
        each = matrices * (latent or hidden) * width
        met = chosen * each * experts // (experts + count("zero_expert_num", default=0))
        self.active_weights += met + hidden * (matrices * shared + 2 * latent + experts)
        self.idle_weights += max(experts * each - met, 0)

    def _is_sparse(self, number: int, layer_type: Any) -> bool:
        config, count = self.config, self.config.count
        first = count("first_k_dense_replace", "num_dense_layers", default=0)
        every = count("decoder_sparse_step", "interleave_moe_layer_step", "expert_layer_period", default=1)
        frequency, dense = config.get("moe_layer_freq", default=1), config.get("mlp_only_layers", default=())
        if config.type == "nemotron_h":
            return layer_type in ("E", "moe")
        if config.type == "longcat_flash":
            return number % 2 == 0
        if kinds := config.get("mlp_layer_types"):
            return bool(kinds[number] != "dense")
        if isinstance(frequency, list):
            return bool(frequency[number])
        return number >= first and number not in dense and not number % frequency and not (number + 1) % every
