"""Loads a model by name, for the commands that run one themselves."""

from typing import Any

import torch
import transformers

from tierkv.errors import ConfigError


def load_model(name: str) -> tuple[Any, Any]:
    """On the GPU if there is one. A processor with no bf16 instructions gets float32, which it runs far faster."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    on_gpu = torch.cuda.is_available()
    dtype = "auto" if on_gpu or torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    except Exception as error:  # The readers of weights and of tokenizers each have errors of their own.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ConfigError(f"Cannot load the model {name!r}: {cause}") from None
    return model.to("cuda" if on_gpu else "cpu"), tokenizer
