"""Write a prefix, a tenant or all of a running cache to one file."""

import argparse
import json
import os
import tempfile

from tierkv.cli import naming
from tierkv.cli.reaching import WHERE, running_cache
from tierkv.errors import InputError
from tierkv.sizes import format_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", help=WHERE)
    parser.add_argument("file", help="the archive to write, which must not exist")
    parser.add_argument("--prompt", metavar="FILE", help="only this prefix: token ids, or - for standard input")
    naming.add_options(parser)


def run(args: argparse.Namespace) -> int:
    if os.path.lexists(args.file):
        raise InputError(f"{args.file} exists. Remove it, or give another name.")
    if not args.prompt and (args.layout or args.adapter or args.tokenizer):
        raise InputError("--layout, --adapter and --tokenizer describe a prefix, so they need --prompt.")
    cache, prompt = running_cache(args.url), None
    if args.prompt:
        asked = naming.prompts(args, cache)
        if len(hits := [one for one in asked if cache.explain(one)["token"]]) > 1:
            raise InputError(f"The cache has this prefix for {len(hits)} layouts. Choose with --model or --layout.")
        prompt = (hits or asked)[0]
    try:  # The file appears only when it is whole, and only if there was something to put in it.
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(args.file) or ".", suffix=".part") as draft:
            if not (done := cache.export(draft.fileno(), prompt, args.model, args.tenant, args.cache_salt))["blocks"]:
                raise InputError("The cache has no such blocks, so nothing was written.")
            os.replace(draft.name, args.file)
            open(draft.name, "x").close()  # For the context to remove.
    except OSError as error:
        raise InputError(f"Cannot write {args.file}: {error.strerror}.") from None
    print(json.dumps(done) if args.json else f"Wrote {done['blocks']:,} blocks, {format_size(done['bytes'])}.")
    return 0
