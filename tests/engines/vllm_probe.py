"""What the tests do inside a worker. vLLM adds these methods to it, given --worker-extension-cls."""

import torch
from xxhash import xxh3_64_hexdigest


class Probe:
    def hash_first_pages(self, tokens):
        """For each attention layer, the pages that an engine gives to the start of its first request.

        A page that nothing has written to is None. Page 0 is no request's.
        """
        layers = self.vllm_config.compilation_config.static_forward_context
        end = 1 + tokens // self.vllm_config.cache_config.block_size
        return {
            name: [_hash(page) if page.any() else None for page in layer.kv_cache[1:end]]
            for name, layer in layers.items()
            if hasattr(layer, "get_attn_backend")
        }

    def negate_embeddings(self):
        """Changes the weights in place, as training does. A second call restores them."""
        with torch.no_grad():
            self.get_model().model.embed_tokens.weight.neg_()


def _hash(page):
    return xxh3_64_hexdigest(page.contiguous().view(torch.uint8).numpy())
