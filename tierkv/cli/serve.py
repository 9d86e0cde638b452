"""Run a cache that several engines share, and a chat gateway if given a model."""

import argparse
import json
import logging
import os
import signal
import sys

from tierkv.daemon.process import prepare_to_serve
from tierkv.extras import needs
from tierkv.service import settings

_STORE_FLAGS = {
    "path": "the disk tier's folder, once for each drive; with none, the cache is in memory only",
    "gpu": "the size of the GPU tier",
    "host": "the size of the tier in host memory (default: 2GiB)",
    "disk": "the size of the disk tier, over all drives (default: each folder's last, else 20GiB)",
    "remote": "the URL of a Valkey, a Redis or a bucket to share blocks through",
    "trace": "a file to record the traffic in, for `tierkv plan`",
}


def _flags() -> dict[str, str]:
    """Secrets are never flags, which any user of the machine can see."""
    helped = {name: f.metadata["help"] for name, f in settings.FIELDS.items() if f.repr and "help" in f.metadata}
    return _STORE_FLAGS | helped


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Every setting, these and the rest, can be in the file or in a variable such as TIERKV_ADMIN_KEY."
    parser.add_argument("--config", metavar="FILE", help="settings and tenants, in TOML")
    for name, text in _flags().items():
        default, flag = settings.FIELDS[name].default, "--" + name.replace("_", "-")
        if isinstance(default, bool):
            parser.add_argument(flag, action="append_const", const="true", help=text)
            continue
        shown = f" (default: {default})" if default and "default" not in text else ""
        parser.add_argument(flag, action="append", metavar=name.rpartition("_")[2].upper(), help=text + shown)


def run(args: argparse.Namespace) -> int:
    flags = {
        name: " ".join(given) if isinstance(settings.FIELDS[name].default, tuple) else given[-1]
        for name in _flags()
        if (given := getattr(args, name))
    }
    chosen = settings.load(args.config, os.environ, flags | ({"path": args.path} if args.path else {}))
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # uvicorn takes it first, drains, and sends it again.
    with needs("service", "`tierkv serve`"):
        from tierkv.service.server import open_server
    prepare_to_serve()
    with open_server(chosen) as server:
        urls = {"url": server.url} | (
            {"socket": f"unix://{os.path.abspath(at)}"} if (at := chosen.service.socket) else {}
        )
        print(json.dumps(urls) if args.json else f"tierkv is serving at {' and '.join(urls.values())}", flush=True)
        try:
            server.listen()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return 0
