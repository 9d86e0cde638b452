"""The real files after ten times the cap has been written."""

import random
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.measuring import report, require, timed
from benchmarks.real_kv import LAYOUT, TOKENS, real_kv, tokens_named
from tierkv import KVStore
from tierkv.disk.survey import survey
from tierkv.sizes import GIB, MIB, format_size


def file_bytes(folder: str) -> int:
    """By length or by allocated blocks, whichever is more."""
    return sum(max(s.st_size, s.st_blocks * 512) for s in (path.stat() for path in Path(folder).iterdir()))


def churn(cap: int) -> None:
    kv, choose, sizes, done = real_kv(), random.Random(0), [0], threading.Event()
    with tempfile.TemporaryDirectory() as folder:
        store = KVStore(LAYOUT, folder, host="128MiB", disk=cap)

        def watch() -> None:
            while not done.wait(0.005):
                sizes.append(file_bytes(folder))

        watcher = threading.Thread(target=watch)
        watcher.start()
        written, number, start = 0, 0, time.perf_counter()
        while written < 15 * cap:  # Raw bytes. Compressed, that is ten times the cap.
            length = 64 * choose.randint(1, min(TOKENS // 64, cap // LAYOUT.block_bytes // 4))
            first = choose.randrange(0, TOKENS - length + 1, 64)
            stored = store.put(tokens_named(number, length), kv[:, :, first : first + length])
            require(stored == length, "every put to be stored")
            written, number = written + length // 64 * LAYOUT.block_bytes, number + 1
            store.get(tokens_named(choose.randrange(max(0, number - 20), number), 256))
        store.close()
        seconds = time.perf_counter() - start
        done.set()
        watcher.join()
        found = survey(folder, read_records=True)
        require(not found.problems, "a sound folder")
        name = f"cap {format_size(cap)}"
        report(f"{name}: largest files / cap", max(*sizes, file_bytes(folder)) / cap, at_most=1)
        report(f"{name}: live records / cap", found.holdings[0].stored_bytes / cap, at_least=0.8)
        report(f"{name}: KV written, GB/s", written / seconds / 1e9)
        report(f"{name}: seconds to reopen", timed(lambda: KVStore(LAYOUT, folder).close()))


def main() -> None:
    for cap in (64 * MIB, GIB):
        churn(cap)
