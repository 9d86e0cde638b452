"""Builds prompts whose token counts are easy to work out: each made-up word is one approximate token."""

from collections.abc import Iterable
from itertools import islice, product
from string import ascii_lowercase

from tierkv.lint.report import Report, lint
from tierkv.traces.prompt import parse_prompt
from tierkv.traces.tokens import approximate_tokens


def prose(stem: str | int, words: int) -> str:
    """Different stems have no word in common."""
    if isinstance(stem, int):
        stem = "".join(ascii_lowercase[int(digit)] for digit in str(stem)) + "x"
    return " ".join(stem + "".join(tail) for tail in islice(product(ascii_lowercase, repeat=2), words))


def chat(system: str, *turns: str) -> list[dict[str, str]]:
    roles = ("user", "assistant")
    return [{"role": "system", "content": system}, *({"role": roles[i % 2], "content": t} for i, t in enumerate(turns))]


def lint_records(records: Iterable[object], block_tokens: int = 16) -> Report:
    prompts = [parse_prompt(record, f"line {number}") for number, record in enumerate(records, 1)]
    return lint(prompts, approximate_tokens, block_tokens)
