"""Real KV: SmolLM2-135M-Instruct reading English prose."""

from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from tierkv import Layout
from tierkv.cli.demo import DEFAULT_MODEL
from tierkv.connector.transformers.pretrained import load_model

TOKENS = 4096
LAYOUT = Layout("SmolLM2-135M", layers=30, kv_heads=3, head_dim=64, dtype=torch.bfloat16, block_tokens=64)
_SAVED = Path(__file__).parent.parent / "build" / "real-kv.pt"


def document(tokenizer: Any) -> list[int]:
    """From the language reference that comes with Python."""
    text = "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "types"))
    return list(tokenizer(text, verbose=False)["input_ids"][:TOKENS])


def real_kv() -> torch.Tensor:
    """`[layers, 2, 4096, heads, dim]` in bf16. It is computed once and kept under build/."""
    if not _SAVED.exists():
        model, tokenizer = load_model(DEFAULT_MODEL)
        with torch.no_grad():
            cache = model(torch.tensor([document(tokenizer)], device=model.device), logits_to_keep=1).cache
        kv = torch.stack([torch.stack([layer.keys[0], layer.values[0]]) for layer in cache.layers])
        _SAVED.parent.mkdir(exist_ok=True)
        torch.save(kv.transpose(2, 3).to("cpu", torch.bfloat16).contiguous(), _SAVED)
    kv: torch.Tensor = torch.load(_SAVED)
    return kv


def tokens_named(number: int, length: int = TOKENS) -> list[int]:
    return [number, *range(length - 1)]
