"""`get` from host memory into the caller's tensor, against a plain copy of as many bytes."""

import torch

from benchmarks.measuring import interleaved, report, require, timed
from benchmarks.real_kv import LAYOUT, real_kv, tokens_named
from tierkv import KVStore


def main() -> None:
    kv, tokens = real_kv(), tokens_named(0)
    out = torch.zeros_like(kv)
    with KVStore(LAYOUT, host="1GiB") as store:
        store.put(tokens, kv)
        require(torch.equal(store.get(tokens, out=out), kv), "the KV back")
        source, target = kv.view(torch.uint8).numpy(), out.view(torch.uint8).numpy()
        seconds = interleaved(
            {
                "get": lambda: timed(lambda: store.get(tokens, out=out)),
                "torch copy": lambda: timed(lambda: out.copy_(kv)),
                "memcpy": lambda: timed(lambda: target.__setitem__(..., source)),
            },
            rounds=41,
        )
    report("get, GB/s", kv.nbytes / seconds["get"] / 1e9)
    report("get / the faster plain copy", min(seconds["torch copy"], seconds["memcpy"]) / seconds["get"], at_least=0.7)
