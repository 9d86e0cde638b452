"""Turns a prompt into tokens, with a model's tokenizer or approximately."""

import re
from collections.abc import Callable, Hashable, Sequence
from typing import TypeAlias

from tierkv.errors import ConfigError, InputError
from tierkv.extras import needs
from tierkv.traces.prompt import TEXT, TOOLS, Prompt

Tokenize: TypeAlias = Callable[[Prompt], Sequence[Hashable]]

# Scripts without spaces between words, from Thai to the CJK ideographs. Each character stands alone.
UNSPACED = "\u0e00-\u0eff\u2e80-\ud7ff"

_TOKEN = re.compile(rf" ?(?:[^\W\d_{UNSPACED}]{{1,10}}|\d{{1,3}}|\S)|\s{{1,16}}")
_SURROGATE = re.compile("[\ud800-\udfff]")


def approximate_tokens(prompt: Prompt) -> list[str]:
    """A token is up to ten letters, up to three digits, or one other sign. Each message adds one for its role."""
    tokens = []
    for part in prompt.parts:
        if part.role != TEXT:
            tokens.append(f"<{part.role}>")
        tokens += _TOKEN.findall(part.text)
    return tokens


def load_tokenizer(name: str) -> Tokenize:
    with needs("transformers", "A tokenizer"):
        import transformers
    try:
        try:
            tokenizer = transformers.TokenizersBackend.from_pretrained(name)
        except ValueError:  # It has no tokenizer.json. Only the model's own class can read it, and that imports torch.
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        # From a config.json alone, transformers makes a tokenizer that turns every text into nothing.
        if not tokenizer.get_vocab().keys() - {*tokenizer.all_special_tokens, "\u2581"}:
            raise ValueError("it has no vocabulary")
    except Exception as error:  # The hub, the file system and each tokenizer class raise their own kinds.
        raise ConfigError(
            f"Cannot load the tokenizer {name!r}. Give a model's name on the Hugging Face Hub, or a folder with "
            f"its tokenizer files. transformers says: {_first_line(error)}"
        ) from None

    def tokenize(prompt: Prompt) -> list[int]:
        plain = prompt.parts[0].role == TEXT
        text = prompt.parts[0].text
        if not plain:
            try:
                text = str(tokenizer.apply_chat_template(_chat(prompt), tokenize=False, add_generation_prompt=True))
            except Exception as error:  # A template is a program, and may raise anything.
                raise InputError(
                    f"{prompt.origin}: {name!r} cannot format these messages. Give the tokenizer of the chat model "
                    f"that served them, or none. transformers says: {_first_line(error)}"
                ) from None
        return list(tokenizer.encode(_SURROGATE.sub("\ufffd", text), add_special_tokens=plain, verbose=False))

    return tokenize


def _chat(prompt: Prompt) -> list[dict[str, str]]:
    """Tools open the system message as text: many templates would drop them if they were passed as tools."""
    messages: list[dict[str, str]] = []
    for part in prompt.parts:
        role = "system" if part.role in (TOOLS, "developer") else part.role
        if role == "system" and len(messages) == 1 and messages[0]["role"] == "system":
            messages[0]["content"] += "\n\n" + part.text
        else:
            messages.append({"role": role, "content": part.text})
    return messages


def _first_line(error: Exception) -> str:
    return repr(str(error).strip().partition("\n")[0][:200])
