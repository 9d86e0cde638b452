"""Ask a running cache how much of a prompt it has, and why not more."""

import argparse
import json

from tierkv.cli import naming
from tierkv.cli.reaching import WHERE, running_cache


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", help=WHERE)
    parser.add_argument("prompt", help="a file of token ids, or - for standard input")
    naming.add_options(parser)


def run(args: argparse.Namespace) -> int:
    from tierkv.client.wire import explanation_from_json

    cache = running_cache(args.url)
    answers = [
        cache.explain(prompt) | {"tokens": len(prompt.tokens) // 4, "layout": prompt.layout}
        for prompt in naming.prompts(args, cache)
    ]
    if args.json:
        print(json.dumps(answers, indent=2))
        return 0
    for answer in answers:
        print(f"{answer['layout']['model']!r}, {answer['tokens']:,} tokens. {explanation_from_json(answer)}")
    return 0
