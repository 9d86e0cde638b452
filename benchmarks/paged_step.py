"""What the paged interface costs an engine at each decode step, with 80 layers and 256 running requests.

The worker's pages are on a GPU if there is one. Otherwise they are on a fake device whose work is counted and not done,
which leaves out the time inside CUDA.
"""

import pickle
import statistics
import time
from collections import Counter

import numpy as np
import torch

from benchmarks.gpu_calls import IdleDevice
from benchmarks.measuring import report, require
from tierkv.paged import PagedCache, PagedWorker, PageGroup

LAYERS, REQUESTS, PAGE_TOKENS, BLOCK_TOKENS = 80, 256, 16, 64
PAGES = 512  # The requests' tables all point into these, as no model reads them.


class Engine:
    """Its requests share a document and have a question each, of lengths that spread their blocks' ends evenly."""

    def __init__(self, layers: int, head_dim: int, prompt_tokens: int, steps: int, on_device: bool) -> None:
        self.fake = IdleDevice() if on_device and not torch.cuda.is_available() else None
        place = "cuda" if on_device and not self.fake else "cpu"
        shape = (PAGES, 1, PAGE_TOKENS, 2 * head_dim)
        pages = [torch.empty(shape, dtype=torch.bfloat16, device=place) for _ in range(layers)]
        self.worker = PagedWorker([pages], _device=self.fake)
        blocks = prompt_tokens // BLOCK_TOKENS + REQUESTS * (steps // BLOCK_TOKENS + 2)
        host = blocks * BLOCK_TOKENS * layers * 4 * head_dim
        self.cache = PagedCache("steps", [PageGroup(PAGE_TOKENS)], [self.worker.shard], host=host)
        self.table = [page % PAGES for page in range((prompt_tokens + steps) // PAGE_TOKENS + 8)]
        self.worker.run(self.cache.plan())
        if self.fake:
            self.fake.counts, self.fake.untouched = Counter(), torch.empty(2**20, dtype=torch.uint8)
        questions = (np.full(1 + n % BLOCK_TOKENS, 10**6 + n) for n in range(REQUESTS))
        self.requests = [self.cache.open(np.concatenate([np.arange(prompt_tokens), own])) for own in questions]
        for request in self.requests:
            self.cache.save(request, [self.table], len(request.tokens))
            self.settle()

    def settle(self) -> None:
        while self.cache.busy:
            self.cache.report(self.worker.run(self.cache.plan()))

    def step(self, token: int) -> tuple[float, float]:
        """The seconds of the scheduler's thread and of the model's."""
        start = time.perf_counter()
        for request in self.requests:
            request.extend([token])
            if self.cache.has_news(request, len(request.tokens)):
                self.cache.save(request, [self.table], len(request.tokens))
        sent = pickle.dumps(self.cache.plan())
        planned = time.perf_counter()
        answer = pickle.dumps(self.worker.run(pickle.loads(sent)))
        ran = time.perf_counter()
        self.cache.report(pickle.loads(answer))
        return planned - start + time.perf_counter() - ran, ran - planned

    def close(self, steps: int) -> None:
        self.settle()
        stats = self.cache.store.stats()
        require(not stats.device_errors and not stats.dropped_blocks, "every block to be stored")
        require(stats.stored_blocks >= steps * REQUESTS // BLOCK_TOKENS, "a block for each 64 tokens generated")
        self.cache.close()
        self.worker.close()


def model_thread(steps: int) -> None:
    """One rank's share of Llama 70B on eight GPUs: one KV head of 128 channels."""
    engine = Engine(LAYERS, 128, 1024, steps, on_device=True)
    before = engine.fake.counts.total() if engine.fake else 0
    seconds = sorted(engine.step(token)[1] for token in range(steps))
    if engine.fake:
        report("calls to CUDA a step, whose own time is left out", (engine.fake.counts.total() - before) / steps)
    report("the model's thread, mean ms a step", 1000 * statistics.mean(seconds), at_most=0.5)
    report("the model's thread, ms of its slowest step in twenty", 1000 * seconds[steps * 19 // 20])
    engine.close(steps)


def scheduler(steps: int, lengths: tuple[int, ...]) -> None:
    engines = [Engine(1, 1, length, steps, on_device=False) for length in lengths]
    rounds = [[engine.step(token)[0] for engine in engines] for token in range(steps)]
    means = [statistics.mean(seconds) for seconds in zip(*rounds, strict=True)]
    for length, engine, mean in zip(lengths, engines, means, strict=True):
        report(f"the scheduler's thread, mean ms a step at {length:,} tokens", 1000 * mean)
        engine.close(steps)
    report("the longest prompts / the shortest", means[-1] / means[0], at_most=1.25)


def main() -> None:
    model_thread(steps=128)
    scheduler(steps=512, lengths=(1024, 16_384, 131_072))


if __name__ == "__main__":
    main()
