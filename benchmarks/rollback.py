"""Ten pairs of prompts: a numbered paragraph 200 times, then the same 190 times.

At a retention interval of 0 only the end of a prompt is retained, so the second of a pair can hit only if the
windows and states before that end were kept as LOW blocks.
"""

import tempfile
import time
from typing import Any

import torch
import transformers

from benchmarks.measuring import report, require
from tierkv.cli.demo import DEFAULT_MODEL
from tierkv.connector.transformers import wrap

PAIRS = 10
_SMALL = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 8, "num_attention_heads": 4}
_SMALL |= {"num_key_value_heads": 2, "head_dim": 64, "vocab_size": 49152}
# Real architectures with random weights, which take as long to run as trained ones.
MODELS: dict[str, dict[str, Any]] = {
    "gemma3_text": {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 4},
    "qwen3_5_text": {
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 64,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
SETTINGS: dict[str, dict[str, Any]] = {
    "full retention": {},
    "interval 0, dropped": {"retention": 0, "keep_unretained": False},
    "interval 0, LOW": {"retention": 0},
    "interval 0, LOW, spilled": {"retention": 0, "host": "1MiB"},
}


def prompts(tokenizer: Any, pair: int) -> list[torch.Tensor]:
    lines = [f"{pair}.{number} The tide gauge reads well.\n" for number in range(200)]
    return [tokenizer("".join(lines[:n]) + "Sum it up.", return_tensors="pt")["input_ids"] for n in (200, 190)]


def compare(architecture: str, tokenizer: Any, folder: str) -> None:
    models = {}
    for name in ("no cache", *SETTINGS):
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(architecture, **_SMALL, **MODELS[architecture])
        models[name] = model = transformers.AutoModelForCausalLM.from_config(config).eval()
        if name in SETTINGS:
            wrap(model, f"{folder}/{architecture}/{name.replace(',', '')}", state_tokens=64, **SETTINGS[name])
    seconds, cached, from_disk = (dict.fromkeys(models, 0.0) for _ in range(3))
    for pair in range(-1, PAIRS):  # The first pair only warms up.
        for name, model in list(models.items())[:: 1 if pair % 2 else -1]:
            for ids in prompts(tokenizer, pair):
                start = time.perf_counter()
                model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, do_sample=False)
                seconds[name] += (time.perf_counter() - start) * (pair >= 0)
                if name in SETTINGS and pair >= 0:
                    cached[name] += model.tierkv.last.cached_tokens
                    from_disk[name] += model.tierkv.last.hits[0].by_tier["disk"]
            if name in SETTINGS:
                model.tierkv.store.flush()  # So that one store's writes do not slow the next one's turn.
    print(f"  {architecture}, prompts of {[ids.shape[1] for ids in prompts(tokenizer, 0)]} tokens")
    for name in models:
        print(f"  {name}: {seconds[name]:.2f} s, {cached[name]:,.0f} cached tokens, {from_disk[name]:,.0f} from disk")
    for name in SETTINGS:
        models[name].tierkv.close()
    require(from_disk["interval 0, LOW, spilled"] > 0.75 * cached["interval 0, LOW, spilled"], "hits from disk")
    require(not cached["interval 0, dropped"], "the rollback to go back past the last retained point")
    for name in ("interval 0, LOW", "interval 0, LOW, spilled"):
        report(f"{name}: cached / full retention", cached[name] / cached["full retention"], at_least=1)
        report(f"{name}: share of time saved", 1 - seconds[name] / seconds["interval 0, dropped"], at_least=0.35)


def main() -> None:
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    with tempfile.TemporaryDirectory() as folder:
        for architecture in MODELS:
            compare(architecture, tokenizer, folder)
