"""Runs in LMCache's environment: its standalone server, and the client of its own `bench server` as a CPU engine.

The arguments are a port, the transfer mode, the tokens and the shape of the KV. It answers each line of its input with
the seconds of one lookup and retrieval of all the tokens.
"""

import os
import socket
import subprocess
import sys
import time

from lmcache.cli.commands.bench.server_bench.client import ServerBenchClient
from lmcache.cli.commands.bench.server_bench.config import BenchConfig

PAGE_TOKENS = 16


def serve(port: str, mode: str, tokens: int, layers: int, heads: int, width: int) -> None:
    answers, pages = os.fdopen(os.dup(1), "w", buffering=1), tokens // PAGE_TOKENS
    os.dup2(2, 1)
    flags = f"--host 127.0.0.1 --port {port} --l1-size-gb 1 --no-l1-use-lazy --eviction-policy LRU"
    flags += f" --disable-observability --supported-transfer-mode {mode}"
    flags += f" --shm-name lmcache-bench-{port}" if mode == "engine_driven" else ""
    server = subprocess.Popen([sys.executable, "-m", "lmcache.v1.multiprocess.server", *flags.split()])
    shape = f"(2,{pages},{PAGE_TOKENS},{heads},{width}):bfloat16:{layers}"
    config = BenchConfig(
        f"tcp://127.0.0.1:{port}", "", "cpu", mode, 1, False, tokens, shape, pages, PAGE_TOKENS, 1, "sequential", 120
    )
    try:
        while not _listens(int(port)):
            if server.poll() is not None:
                raise SystemExit("LMCache's server did not start.")
            time.sleep(0.2)
        client = ServerBenchClient(config, log=print)
        client.start()
        request = client.create_request(0, "store", "cold", token_ids=range(tokens))
        client.fill_deterministic_kv(request)
        client.lookup(request)
        assert client.store(request, 0, tokens).succeeded
        client.release_request(request)
        for number, _ in enumerate(sys.stdin):
            request, start = client.create_request(0, str(number), "warm", token_ids=range(tokens)), time.perf_counter()
            assert client.lookup(request).is_full_hit
            assert client.retrieve(request, 0, tokens).succeeded
            print(time.perf_counter() - start, file=answers)
            client.release_request(request)
        client.close()
    finally:
        server.terminate()
        server.wait()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


if __name__ == "__main__":
    serve(*sys.argv[1:3], *map(int, sys.argv[3:]))
