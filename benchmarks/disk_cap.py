"""The real files after ten times the cap has been written, in blocks of several sizes."""

import contextlib
import random
import tempfile
import threading
import time
from pathlib import Path

from benchmarks.measuring import report, require, timed
from benchmarks.real_kv import LAYOUT, TOKENS, real_kv, tokens_named
from tierkv import KVStore, Layout
from tierkv.clock import Deadline
from tierkv.core.core import Core
from tierkv.core.sizing import Sizing
from tierkv.disk.survey import survey
from tierkv.settings import Settings
from tierkv.sizes import GIB, MIB, format_size

SHAPE = 30, 3, 64  # The layers, heads and width of the real KV.
BLOCK_TOKENS = 16, 64, 256  # Blocks of 0.35, 1.4 and 5.6 MiB.


def file_bytes(folder: str) -> int:
    """By length or by allocated blocks, whichever is more."""
    total = 0
    for path in Path(folder).iterdir():
        with contextlib.suppress(FileNotFoundError):  # The marker's draft.
            total += max((status := path.stat()).st_size, status.st_blocks * 512)
    return total


def churn(cap: int) -> None:
    kv, choose, sizes, done = real_kv(), random.Random(0), [0], threading.Event()
    layouts = [Layout(f"blocks of {tokens}", *SHAPE, block_tokens=tokens) for tokens in BLOCK_TOKENS]
    with tempfile.TemporaryDirectory() as folder:
        sizing = Sizing(layouts[0].block_bytes, layouts[-1].block_bytes, layouts[-1].block_bytes)
        core = Core(Settings(folder, host=128 * MIB, disk=cap), sizing)
        stores = [KVStore(layout, _core=core) for layout in layouts]
        for layout in layouts:
            core.add_groups(layout.groups)

        def watch() -> None:
            while not done.wait(0.005):
                sizes.append(file_bytes(folder))

        watcher = threading.Thread(target=watch)
        watcher.start()
        written, number, start = 0, 0, time.perf_counter()
        while written < 15 * cap:  # Raw bytes. Compressed, that is ten times the cap.
            store, unit = stores[number % len(stores)], BLOCK_TOKENS[-1]
            length = unit * choose.randint(1, min(TOKENS // unit, cap // layouts[-1].block_bytes // 4))
            part = kv.narrow(2, choose.randrange(0, TOKENS - length + 1, unit), length)
            require(store.put(tokens_named(number, length), part) == length, "every put to be stored")
            written, number = written + part.nbytes, number + 1
            other = choose.randrange(max(0, number - 20), number)
            stores[other % len(stores)].get(tokens_named(other, 256))
        core.close(Deadline(600))
        seconds = time.perf_counter() - start
        done.set()
        watcher.join()
        found = survey(folder, read_records=True)
        require(not found.problems, "a sound folder")
        name = f"cap {format_size(cap)}"
        report(f"{name}: largest files / cap", max(*sizes, file_bytes(folder)) / cap, at_most=1)
        report(f"{name}: live records / cap", sum(held.stored_bytes for held in found.holdings) / cap, at_least=0.85)
        report(f"{name}: KV written, GB/s", written / seconds / 1e9)
        report(f"{name}: seconds to reopen", timed(lambda: KVStore(LAYOUT, folder).close()))


def main() -> None:
    for cap in (64 * MIB, GIB):
        churn(cap)
