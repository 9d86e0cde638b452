"""The daemon: loads against a plain copy and LMCache's server, lookups, sharing, and lookups during a deletion."""

import argparse
import contextlib
import ctypes
import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from subprocess import PIPE

import torch

from benchmarks.measuring import interleaved, report, require, timed
from benchmarks.peers.contenders import ROOT, VARIABLES, python_of
from benchmarks.service import LAYOUT, NBYTES, SHAPE, SMALL, TOKENS
from tests.support.servers import free_ports
from tests.support.service import serve_command
from tierkv import Layout, connect
from tierkv.paged import PagedCache, PagedWorker, PageGroup

TINY, DELETED_BLOCKS = Layout("tiny", layers=1, kv_heads=1, head_dim=1, block_tokens=16), 500_000


@contextlib.contextmanager
def lmcache(mode: str) -> Iterator[Callable[[], float]]:
    layers, _, tokens, heads, width = SHAPE
    arguments = map(str, (*free_ports(1), mode, tokens, layers, heads, width))
    command = [python_of("lmcache"), "-m", "benchmarks.peers.lmcache_server", *arguments]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, stdin=PIPE, stdout=PIPE, stderr=log, cwd=ROOT, env=os.environ | VARIABLES, text=True
        ) as peer,
    ):

        def load() -> float:
            with contextlib.suppress(BrokenPipeError):
                print(file=peer.stdin, flush=True)
            if not (answer := peer.stdout.readline()):
                log.seek(0)
                require(answer, f"LMCache to answer:\n{log.read()[-3000:]}")
            return float(answer)

        yield load


def loads(url: str, _: str) -> None:
    kv, store = torch.randn(SHAPE, dtype=torch.bfloat16), connect(url, LAYOUT, timeout=30)
    out = torch.zeros_like(kv)
    require(store.put(TOKENS, kv) == len(TOKENS), "all to be stored")
    with contextlib.ExitStack() as stack:
        peers = {f"LMCache, {mode}": stack.enter_context(lmcache(mode)) for mode in ("engine_driven", "lmcache_driven")}
        trials = {
            "tierkv": lambda: timed(lambda: require(store.load(TOKENS, out=out).tokens == len(TOKENS), "a whole hit")),
            "torch's copy": lambda: timed(lambda: out.copy_(kv)),
            "memcpy": lambda: timed(lambda: ctypes.memmove(out.data_ptr(), kv.data_ptr(), NBYTES)),
        }
        # Each waits until the last one's threads have ceased to spin.
        seconds = interleaved({n: lambda t=t: time.sleep(0.05) or t() for n, t in (trials | peers).items()}, rounds=11)
    require(torch.equal(store.get(TOKENS, out=out.zero_()), kv), "the same KV")
    ours = seconds["tierkv"]
    report("Load of 256 MiB, GB/s", NBYTES / ours / 1e9)
    report("  against the faster plain copy", min(seconds["memcpy"], seconds["torch's copy"]) / ours, at_least=0.9)
    report("  against LMCache's server, in its faster mode", min(seconds[name] for name in peers) / ours, at_least=1.5)


def _looker(url: str) -> Callable[[], float]:
    store, tokens = connect(url, SMALL, timeout=30), list(range(8192))
    store.put(tokens, torch.zeros(SMALL.groups[0].shape(len(tokens)), dtype=torch.bfloat16))
    return lambda: timed(lambda: require(store.lookup(tokens).tokens == len(tokens), "a whole hit"))


def lookups(url: str, http: str) -> None:
    empty = connect(http, SMALL, timeout=30)._transport
    empty._root = ""
    seconds = interleaved({"lookup": _looker(url), "empty": lambda: timed(lambda: empty.call("GET", "/healthz"))}, 3000)
    report("Lookup of 8,192 tokens, against the empty HTTP route", seconds["lookup"] / seconds["empty"], at_most=0.5)


def deletion(url: str, _: str) -> None:
    store, look, blocks = connect(url, TINY, timeout=600), _looker(url), 2000
    kv = torch.zeros(TINY.groups[0].shape(16 * blocks), dtype=torch.bfloat16)
    for number in range(DELETED_BLOCKS // blocks):
        store.put([number, *range(16 * blocks - 1)], kv, tenant="leaving")
    store.flush(600)

    def tail(goes_on: Callable[[int], bool]) -> float:
        """A request every 2 ms, as from an engine."""
        seconds = list[float]()
        while goes_on(len(seconds)):
            time.sleep(0.002)
            seconds.append(look())
        print(f"  {len(seconds):,} lookups: the longest took {1000 * max(seconds):.2f} ms")
        return statistics.quantiles(seconds, n=100)[-1]

    idle, counts, start = tail(lambda count: count < 2000), [], time.perf_counter()
    (deleting := threading.Thread(target=lambda: counts.append(store.delete(tenant="leaving")))).start()
    busy = tail(lambda _: deleting.is_alive())
    require(counts == [DELETED_BLOCKS], f"{DELETED_BLOCKS:,} blocks to be deleted")
    print(
        f"  p99: {1000 * idle:.2f} ms idle, {1000 * busy:.2f} ms in the {time.perf_counter() - start:.1f} s of deleting"
    )
    report(f"p99 of a lookup while {DELETED_BLOCKS:,} blocks are deleted, against idle", busy / idle, at_most=20)


def sharing(url: str, _: str) -> None:
    """All four have computed the prompt before any has stored it."""
    pages, tokens = torch.randn(128, 16, 4096).bfloat16(), list(range(7, 7 + 128 * 16))
    workers = [PagedWorker([[pages]]) for _ in range(4)]
    caches = [PagedCache("shared", [PageGroup(16)], [worker.shard], url) for worker in workers]
    before, requests = caches[0].store.stats().tiers["host"].used_bytes, [cache.open(tokens) for cache in caches]
    for cache, request in zip(caches, requests, strict=True):
        cache.save(request, [list(range(128))], len(tokens))
    for cache, worker, plan in zip(caches, workers, [cache.plan() for cache in caches], strict=True):
        cache.report(worker.run(plan))
    require(all(cache.store.lookup(tokens).tokens == len(tokens) for cache in caches), "each engine to hit")
    copies = (caches[0].store.stats().tiers["host"].used_bytes - before) / pages.nbytes
    report("Copies that four engines store of one prompt", copies, at_most=1)
    for part in (*caches, *workers):
        part.close()


def main() -> None:
    parts = {part.__name__: part for part in (lookups, sharing, loads, deletion)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    for name in parser.parse_args().parts:
        with tempfile.TemporaryDirectory() as folder:
            disk = ("--path", Path(folder, "cache"), "--disk", "4GiB") if name == "deletion" else ()
            with serve_command("--host", "1GiB", "--socket", f"{folder}/socket", *disk) as service:
                parts[name](f"unix://{folder}/socket", service.url)


if __name__ == "__main__":
    main()
