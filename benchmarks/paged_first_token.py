"""The first token of a long prompt in a paged engine: computed, from the engine's own pages, and loaded by tierkv.

The model has Llama's architecture and random weights, so nothing is downloaded. On a GPU it has the size of
Llama-3.1-8B. On a CPU it is tiny, and only shows that the benchmark works.
"""

import tempfile
from typing import NamedTuple

import torch
from torch.nn import functional

from benchmarks.measuring import interleaved, report, require, timed
from tierkv.paged import PagedCache, PagedWorker, PageGroup

PAGE_TOKENS, QUESTION_TOKENS = 16, 32


class Shape(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    tokens: int


class Llama:
    """Its pages are laid out as vLLM's: page, token, head, and then the key beside the value."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device, width = shape, device, shape.heads * shape.head_dim
        pages = (shape.tokens + QUESTION_TOKENS) // PAGE_TOKENS

        def weight(rows: int, columns: int) -> torch.Tensor:
            return torch.randn(rows, columns, device=device, dtype=torch.bfloat16) / columns**0.5

        sizes = [(width + 2 * shape.kv_heads * shape.head_dim, width), (width, width)]
        sizes += [(2 * shape.mlp, width), (width, shape.mlp)]
        self.embedding = weight(1024, width)
        self.weights = [[weight(*size) for size in sizes] for _ in range(shape.layers)]
        page = (PAGE_TOKENS, shape.kv_heads, 2 * shape.head_dim)
        self.pages = torch.zeros(shape.layers, pages, *page, device=device, dtype=torch.bfloat16)
        self.table = torch.randperm(pages).tolist()
        self.slots = (torch.tensor(self.table)[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS)).flatten().to(device)

    def forward(self, tokens: list[int], start: int) -> torch.Tensor:
        """Writes the KV of the tokens from `start` on, and returns the next token's logits, on the host."""
        shape, end = self.shape, len(tokens)
        positions, half = torch.arange(end, device=self.device), shape.head_dim // 2
        angles = positions[start:, None, None] * 5e5 ** (-torch.arange(half, device=self.device) / half)
        cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
        mask = positions[start:, None] >= positions if start else None
        x = self.embedding[torch.tensor(tokens[start:], device=self.device)]
        for (qkv, out, up, down), pages in zip(self.weights, self.pages, strict=True):
            heads = (_norm(x) @ qkv.T).view(len(x), -1, shape.head_dim)
            a, b = heads[:, : -shape.kv_heads].chunk(2, -1)
            query, key = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).split([shape.heads, shape.kv_heads], 1)
            cells = pages.flatten(0, 1)
            cells[self.slots[start:end]] = torch.cat([key, heads[:, -shape.kv_heads :]], -1)
            keys, values = cells[self.slots[:end]].transpose(0, 1)[None].chunk(2, -1)
            mixed = functional.scaled_dot_product_attention(
                query.transpose(0, 1)[None], keys, values, mask, is_causal=not start, enable_gqa=True
            )
            x = x + mixed[0].transpose(0, 1).flatten(1) @ out.T
            gate, rest = (_norm(x) @ up.T).chunk(2, -1)
            x = x + (functional.silu(gate) * rest) @ down.T
        return (_norm(x[-1]) @ self.embedding.T).cpu()


def _norm(x: torch.Tensor) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:])


@torch.inference_mode()
def measure(shape: Shape, device: str, rounds: int) -> None:
    torch.manual_seed(0)
    model, tokens = Llama(shape, device), torch.randint(1024, [shape.tokens + QUESTION_TOKENS]).tolist()
    model.forward(tokens, 0)
    prefilled = model.pages.clone()
    wanted = model.forward(tokens, shape.tokens)

    def open_cache(folder: str | None, host: int) -> tuple[PagedCache, PagedWorker]:
        worker = PagedWorker([list(model.pages.transpose(2, 3))])
        cache = PagedCache("random", [PageGroup(PAGE_TOKENS)], [worker.shard], folder, host=host)
        request = cache.open(tokens)
        while cache.busy or cache.has_news(request, shape.tokens):
            cache.save(request, [model.table], shape.tokens)
            cache.report(worker.run(cache.plan()))
        cache.finish(request)
        cache.store.flush()
        return cache, worker

    def own_pages() -> float:
        model.pages.copy_(prefilled)[0, 0].cpu()
        return timed(lambda: model.forward(tokens, shape.tokens))

    def loading(cache: PagedCache, worker: PagedWorker, tier: str) -> float:
        def first_token() -> None:
            hit = cache.lookup(request := cache.open(tokens))
            cache.load(request, [model.table], hit.tokens)
            while not (ended := cache.loaded()):
                cache.report(worker.run(cache.plan()))
            require(ended[0][1] == hit.by_tier[tier] == shape.tokens, f"the whole prefix from the {tier} tier")
            require(torch.equal(model.forward(tokens, shape.tokens), wanted), "the logits that its own pages give")

        model.pages.zero_()[0, 0].cpu()
        return timed(first_token)

    with tempfile.TemporaryDirectory(prefix="tierkv-bench-") as folder:
        sides = {"host": open_cache(None, 2 * model.pages.nbytes), "disk": open_cache(folder, 0)}
        trials = {tier: lambda tier=tier: loading(*sides[tier], tier) for tier in sides}
        trials |= {"no cache": lambda: timed(lambda: model.forward(tokens, 0)), "own pages": own_pages}
        seconds = interleaved(trials, rounds)
        for tier, side in sides.items():
            report(f"gain over no cache, from {tier}", seconds["no cache"] / seconds[tier])
            report(f"from {tier} / from the engine's own pages", seconds[tier] / seconds["own pages"])
            for part in side:
                part.close()


def main() -> None:
    if torch.cuda.is_available():
        print(f"Llama-3.1-8B's shape and 8,192 tokens, on {torch.cuda.get_device_name()}")
        measure(Shape(layers=32, heads=32, kv_heads=8, head_dim=128, mlp=14336, tokens=8192), "cuda", rounds=5)
    else:
        print("There is no GPU, so this is a tiny model on the CPU.")
        measure(Shape(layers=4, heads=4, kv_heads=2, head_dim=64, mlp=512, tokens=1024), "cpu", rounds=5)


if __name__ == "__main__":
    main()
