"""Answer questions about a document: cold, from memory, then from disk in a new process."""

import argparse
import json
import multiprocessing
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import asdict
from importlib.util import find_spec

from tierkv.cli.table import format_table
from tierkv.demo.document import handbook, read_document
from tierkv.demo.questions import QUESTIONS, Answer, Job, ask
from tierkv.errors import ConfigError, Error
from tierkv.sizes import format_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_RUNS = ("cold", "from memory", "from disk, new process")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a hub name or a folder (default: %(default)s)")
    parser.add_argument("--document", metavar="FILE", help="a text file (default: a built-in station handbook)")
    parser.add_argument("--tokens", type=int, default=4096, help="the most of it to use (default: %(default)s)")
    parser.add_argument("--path", metavar="FOLDER", help="keep the cache here (default: a temporary folder)")


def run(args: argparse.Namespace) -> int:
    if find_spec("transformers") is None:
        raise ConfigError("The demo needs transformers. Install tierkv with its extra: pip install '.[transformers]'")
    if args.tokens < 1:
        raise ConfigError(f"--tokens must be at least 1, not {args.tokens}.")
    document = handbook() if args.document is None else read_document(args.document)
    questions = QUESTIONS["handbook" if args.document is None else "any"]
    with tempfile.TemporaryDirectory(prefix="tierkv-demo-") as scratch:
        answers = []
        for number, some in enumerate((questions[:2], questions[2:]), 1):
            print(f"Process {number} of 2: loading {args.model}", file=sys.stderr)
            answers += _in_new_process(Job(args.model, document, args.tokens, args.path or scratch, some))
    if args.json:
        runs = [{"run": name, **asdict(answer)} for name, answer in zip(_RUNS, answers, strict=True)]
        print(json.dumps({"model": args.model, "runs": runs}, indent=2))
    else:
        _print(answers)
    return 0


def _in_new_process(job: Job) -> list[Answer]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(ask, job).result()
        except BrokenProcessPool:
            raise Error("The model's process died. It may have run out of memory: try fewer --tokens.") from None


def _print(answers: list[Answer]) -> None:
    for answer in answers:
        print(f"\nQ: {answer.question}\nA: {''.join(c if c.isprintable() else ' ' for c in answer.text)}")
    rows = [
        (
            name,
            f"{answer.first_token_seconds * 1000:,.0f} ms",
            f"{answers[0].first_token_seconds / answer.first_token_seconds:.1f}x",
            answer.prompt_tokens,
            *answer.reused.values(),
            format_size(answer.disk_bytes),
        )
        for name, answer in zip(_RUNS, answers, strict=True)
    ]
    header = ("run", "first token", "gain", "prompt", "from gpu", "from host", "from disk", "on disk")
    print(f"\n{format_table(header, rows)}")
    if any(answers[0].reused.values()):
        print("\nThe folder had this document already, so the first run was not cold.")
    elif not any(any(answer.reused.values()) for answer in answers):
        print("\nNothing was reused: a hit is a whole number of blocks. Try a longer document, or more --tokens.")
