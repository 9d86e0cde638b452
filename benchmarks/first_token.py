"""Time to first token after a 4,096-token document, against transformers keeping the same KV in RAM."""

import copy
import os
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.measuring import interleaved, report, require
from benchmarks.real_kv import TOKENS, document
from tierkv.cli.demo import DEFAULT_MODEL
from tierkv.connector.transformers import wrap
from tierkv.connector.transformers.pretrained import load_model
from tierkv.demo.questions import FirstToken


def first_token(model: Any, ids: torch.Tensor, **options: Any) -> float:
    timer = FirstToken()
    model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False, streamer=timer, **options
    )
    return timer.seconds


def forget_pages(folder: str) -> None:
    for path in Path(folder).iterdir():
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    plain, tokenizer = load_model(DEFAULT_MODEL)
    model = copy.deepcopy(plain)
    question = tokenizer("\n\nQuestion: What does the text say about the scope of a name? Answer in a sentence.")
    ids = torch.tensor([document(tokenizer) + question["input_ids"]], device=plain.device)
    print(f"  {plain.dtype} on {plain.device}, {TOKENS:,} + {ids.shape[1] - TOKENS} tokens")
    with torch.no_grad():
        kept = plain(ids[:, :TOKENS], logits_to_keep=1).cache

    with tempfile.TemporaryDirectory() as folder:

        def cached(tier: str, tokens: int = TOKENS) -> float:
            seconds = first_token(model, ids)
            hit = model.tierkv.last.hits[0]
            require(hit.by_tier[tier] == hit.tokens == tokens, f"{tokens} tokens from {tier}")
            model.tierkv.store.flush()
            return seconds

        def miss() -> float:
            model.tierkv.store.delete(everything=True)
            return cached("host", tokens=0)

        def from_host() -> float:
            model.tierkv.prefetch(ids, wait=True)
            return cached("host")

        def from_disk(cold: bool) -> float:
            model.tierkv.close()
            if cold:
                forget_pages(folder)
            wrap(model, folder)
            return cached("disk")

        def own_cache() -> float:
            return first_token(plain, ids, cache=copy.deepcopy(kept))

        wrap(model, folder)
        cold = interleaved({"no cache": lambda: first_token(plain, ids), "miss": miss}, rounds=8)
        warm = interleaved(
            {
                "own cache in RAM": own_cache,
                "host": from_host,
                "disk": lambda: from_disk(cold=False),
                "disk, pages evicted": lambda: from_disk(cold=True),
            },
            rounds=15,
        )
        model.tierkv.close()
    report("miss / no cache", cold["miss"] / cold["no cache"], at_most=1.02)
    for tier, target in (("host", 1.25), ("disk", 1.6), ("disk, pages evicted", 1.6)):
        report(f"{tier} / own cache in RAM", warm[tier] / warm["own cache in RAM"], at_most=target)
        report(f"gain over cold, {tier}", cold["no cache"] / warm[tier])
