"""Engines on one folder's daemon, with far more KV than its memory holds, while processes are killed and stopped.

Each engine is a scheduler and a worker in processes of their own. The worker checks every page that it loads.
"""

import contextlib
import os
import random
import signal
import time
from collections import Counter
from multiprocessing import Pipe, RawArray

import torch

from tests.support.daemons import daemon_pid, is_running, kill_daemon
from tests.support.waiting import wait_for
from tests.torture.children import BrokenError, Child
from tierkv.cli.reaching import running_cache
from tierkv.paged import PagedCache, PagedWorker, PageGroup

_PAGES, _WIDTH, _NAMES, _ENGINES = 8, 1024, 40, 3
_HITS, _LATE_PAGES, _STOP, _DELAY = range(4)  # The cells of what the processes share.


def _values(name):
    return (torch.arange(_PAGES * _WIDTH, dtype=torch.int32) * 7919 + name * 104_729).view(_PAGES, _WIDTH)


def _work(_, pipe, other_end, cells):
    """It can be made to sit on a plan, as behind a slow forward pass. Its scheduler may be dead by the end."""
    other_end.close()
    pages = torch.zeros(_PAGES, _WIDTH, dtype=torch.int32)
    worker = PagedWorker([[pages]])
    pipe.send(worker.shard)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            name, plan = pipe.recv()
            pages.copy_(_values(name) if any(not task.is_load for task in plan.tasks) else _values(-1))
            if plan.tasks and cells[_DELAY]:
                cells[_DELAY] = -1
                wait_for(lambda: not cells[_DELAY])
                cells[_LATE_PAGES] += sum(len(copy.pages) for task in plan.tasks for copy in task.copies)
            report = worker.run(plan)
            loads = (task for task in plan.tasks if task.is_load and (task.number, True) in report.ended)
            loaded = [page for task in loads for copy in task.copies for page in copy.pages]
            assert torch.equal(pages[loaded], _values(name)[loaded]), "wrong KV"
            cells[_HITS] += len(loaded)
            pipe.send(report)


def _schedule(_, pipe, other_end, cells, folder, number, seed):
    other_end.close()
    settings = {"host": 2 * _PAGES * _WIDTH * 4, "disk": "8MiB", "_share": f"replica-{number}", "_daemon": True}
    cache = PagedCache("m", [PageGroup(4)], [pipe.recv()], folder, block_tokens=4, **settings)
    choose, table = random.Random(seed), [list(range(_PAGES))]

    def step(name):
        pipe.send((name, cache.plan()))
        cache.report(pipe.recv())

    while not cells[_STOP]:
        request = cache.open([name := choose.randrange(_NAMES), *range(4 * _PAGES)])
        while not cache.ready(request):
            step(name)
        if tokens := cache.lookup(request).tokens:
            cache.load(request, table, tokens)
            while not cache.loaded():
                step(name)
        cache.save(request, table, 4 * _PAGES)
        step(name)
        cache.finish(request)
        time.sleep(0 if tokens else 0.002)
    cache.close()


class _Engine:
    def __init__(self, folder, number, choose):
        self.cells, (near, far) = RawArray("q", 4), Pipe()
        self.worker = Child(_work, far, near, self.cells, seconds=600)
        self.scheduler = Child(_schedule, near, far, self.cells, folder, number, choose.random(), seconds=600)
        near.close()
        far.close()

    def await_hits(self, count=3 * _PAGES):
        wanted = self.cells[_HITS] + count
        wait_for(lambda: self.cells[_HITS] >= wanted or not is_running(self.worker._pid))
        if self.cells[_HITS] < wanted:
            self.end(0, 0)

    def end(self, *statuses):
        for child, status in zip((self.worker, self.scheduler), statuses, strict=True):
            list(child.messages())
            child.check(status)

    def kill(self):
        for child in (self.scheduler, self.worker):  # Both at once, so that neither sees the other go.
            os.kill(child._pid, signal.SIGSTOP)
        self.scheduler.kill()
        self.worker.kill()
        self.end(-signal.SIGKILL, -signal.SIGKILL)


@contextlib.contextmanager
def _held(engines):
    """Each worker has a plan in its hands, and will not copy until the end."""
    for engine in engines:
        engine.cells[_DELAY] = 1
    wait_for(lambda: all(engine.cells[_DELAY] < 0 for engine in engines))
    yield
    for engine in engines:
        engine.cells[_DELAY] = 0


def _kill_an_engine(engines, folder, choose):
    if choose.random() < 0.5:
        with _held(engines[:1]):
            engines.pop(0).kill()
    else:
        engines.pop(0).kill()
    return Counter(kills=1)


def _kill_the_daemon(engines, folder, choose):
    with _held(engines[: choose.randrange(2)]):
        assert kill_daemon(folder)
    wait_for(lambda: daemon_pid(folder))
    return Counter(kills=1)


def _strand_a_worker(engines, folder, choose):
    """The others go through all the memory many times before it makes its copies."""
    with _held([stranded := engines.pop(0)]):
        stranded.scheduler.kill()
        for engine in engines:
            engine.await_hits(20 * _PAGES)
    stranded.end(0, -signal.SIGKILL)
    return Counter(stranded_workers=1, pages_copied_late=stranded.cells[_LATE_PAGES])


BLOWS = {"engine-kills": _kill_an_engine, "daemon-kills": _kill_the_daemon, "stranded": _strand_a_worker}


def trial(blow, blows, choose, folder, _):
    engines, figures, everyone = [], Counter(), []
    try:
        for count in range(blows + 1):
            while len(engines) < _ENGINES:
                engines.append(_Engine(folder, len(everyone) % _ENGINES, choose))
                everyone.append(engines[-1])
            for engine in engines:
                engine.await_hits()
            time.sleep(choose.random() * 0.02)
            figures += BLOWS[blow](engines, folder, choose) if count < blows else Counter()
        last, daemon = engines.pop(), daemon_pid(folder)
        for engine in engines:
            engine.kill()
        # The last has no lease between two requests, so any that never goes is a dead engine's.
        wait_for(lambda: not running_cache(str(folder)).stats()["leases"])
        last.await_hits(_NAMES * _PAGES)
        last.cells[_STOP] = 1
        last.end(0, 0)
        wait_for(lambda: not is_running(daemon))
    except AssertionError as error:
        raise BrokenError(f"An engine got no more hits, a lease was left, or the daemon stayed: {error}") from None
    finally:
        for child in (child for engine in everyone for child in (engine.scheduler, engine.worker)):
            with contextlib.suppress(ChildProcessError):
                if not os.waitpid(child._pid, os.WNOHANG)[0]:
                    child.kill()
        kill_daemon(folder)
    return figures + Counter(pages_checked=sum(engine.cells[_HITS] for engine in everyone))
