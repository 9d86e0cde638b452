"""Reads a log of prompts."""

from tierkv.errors import InputError
from tierkv.sizes import GIB
from tierkv.traces.files import name_of, open_lines
from tierkv.traces.prompt import Prompt, parse_prompt
from tierkv.traces.records import TEXTS, records

MAX_LOG_BYTES = GIB
MAX_PROMPTS = 1_000_000


def read_log(path: str) -> list[Prompt]:
    """Every prompt of the file, in order."""
    prompts: list[Prompt] = []
    with open_lines(path, MAX_LOG_BYTES) as lines:
        for origin, record in records(lines, TEXTS):
            if len(prompts) == MAX_PROMPTS:
                raise InputError(f"the log has more than {MAX_PROMPTS:,} prompts. Give a part of it.")
            try:
                prompts.append(parse_prompt(record, origin))
            except InputError as error:
                raise InputError(f"{origin}: {error}") from None
    if not prompts:
        raise InputError(f"{name_of(path)} holds no prompts. Give JSON Lines with one prompt a line.")
    return prompts
