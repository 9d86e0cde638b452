"""The flags that name a prefix in a running cache."""

import argparse
import json
import re
from typing import Any

from tierkv.cli.reaching import Prompt, Reached, add_selection
from tierkv.errors import InputError
from tierkv.lint.log import read_log
from tierkv.sizes import MIB
from tierkv.traces.files import name_of, open_lines
from tierkv.traces.prompt import parse_prompt
from tierkv.traces.tokens import load_tokenizer

_MAX_BYTES = 128 * MIB


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tokenizer", metavar="NAME", help="read the prompt as text, or as one chat request in JSON")
    add_selection(parser)
    parser.add_argument("--adapter", default="", help="the adapter's fingerprint")
    parser.add_argument("--layout", metavar="FILE", help="a layout in JSON (default: those that the cache has seen)")


def _text(path: str) -> str:
    with open_lines(path, _MAX_BYTES) as lines:
        return "".join(line for _, line in lines)


def _tokens(path: str, tokenizer: str | None) -> list[Any]:
    if tokenizer and path.lower().endswith((".json", ".jsonl")):
        return list(load_tokenizer(tokenizer)(read_log(path)[0]))
    if tokenizer:
        return list(load_tokenizer(tokenizer)(parse_prompt(_text(path), name_of(path))))
    return _ids(_text(path), name_of(path))


def _ids(text: str, name: str) -> list[int]:
    """A quoted cell, or one between semicolons, is not split, so that 30,231 cannot pass for two ids."""
    if re.search(r"\][\s,]*\[", text):
        raise InputError(f"{name} has several lists of ids. Give one prompt.")
    cells = re.findall(r'"[^"]*"|[^;\n\[\]"]+' if ";" in text else r'"[^"]*"|[^\s,\[\]"]+', text)
    if not (words := [word for cell in cells if (word := cell.strip('"').strip())]):
        raise InputError(f"{name} has no token ids.")
    if wrong := next((word for word in words if not re.fullmatch("[0-9]{1,10}", word)), None):
        raise InputError(f"{name} has {wrong[:40]!r}, which is no token id. For text, give --tokenizer.")
    return list(map(int, words))


def _layouts(args: argparse.Namespace, cache: Reached) -> list[Any]:
    if args.layout:
        text = _text(args.layout)
        try:
            return [json.loads(text)]
        except (ValueError, RecursionError) as error:
            raise InputError(f"{name_of(args.layout)} is not JSON: {error}") from None
    seen = cache.layouts()
    if not (layouts := [layout for layout in seen if args.model in (None, layout["model"])]):
        known = f"It has seen: {', '.join(sorted({repr(s['model']) for s in seen}))}." if seen else "Give --layout."
        raise InputError(f"No engine has used the cache with such a model since it started. {known}")
    return layouts


def prompts(args: argparse.Namespace, cache: Reached) -> list[Prompt]:
    """One for each layout."""
    from tierkv.keys import salt_adapter, salt_tenant, token_array

    tokens = token_array(_tokens(args.prompt, args.tokenizer)).tobytes()
    tenant = salt_tenant(args.cache_salt) if args.cache_salt else args.tenant
    adapter = args.adapter + salt_adapter(args.cache_salt or "")
    return [Prompt(layout, tokens, tenant, adapter) for layout in _layouts(args, cache)]
