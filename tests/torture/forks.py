"""A fork of a busy process, and an exit with no `close`."""

import atexit
import contextlib
import ctypes
import itertools
import os
import random
import threading
import time
from collections import Counter

from tests.support.late_device import LateDevice
from tests.torture.children import Child, in_child
from tests.torture.folders import SORTS, TOKENS, delete, load, pin, put
from tierkv import ClosedError, FolderError
from tierkv.disk.survey import survey

_FORKS = 3


def _keep_busy(store):
    with contextlib.suppress(ClosedError):
        for name in itertools.cycle(range(10, 30)):
            put(store, name)
            load(store, name - 5)
            if name % 7 == 0:
                delete(store, name)


def _refused(error, words, call, *args):
    try:
        call(*args)
    except error as refusal:
        return words in str(refusal)
    return False


def _be_the_child(store, sort, folder, choose):
    for call, *args in ((put, store, 0), (load, store, 0), (delete, store, 0), (store.stats,), (store.flush,)):
        assert _refused(ClosedError, "parent process", call, *args), f"a child may {call.__name__}"
    assert _refused(FolderError, "in use", sort.open, folder)
    if choose.random() < 0.5:
        store.close()
    with sort.open(folder.with_name(f"of-{os.getpid()}")) as own:
        assert put(own, 0) == load(own, 0) == TOKENS


def _leave(how):
    """A real exit of the interpreter, with its exit handlers and finalizers, though from deep in a forked stack."""
    if how == "os._exit":
        os._exit(0)
    ctypes.pythonapi.Py_Exit(0)


def _own(send, sort, folder, choose):
    device = {"gpu": 2 * sort.sequence_bytes, "_device": LateDevice()} if choose.random() < 0.3 else {}
    # A thread that is still inside torch when Python ends aborts the process. The store must see to its own threads,
    # and this waits for the trial's, once the store's handler has closed it.
    users = []
    atexit.register(lambda: [user.join() for user in users])
    store = sort.open(folder, write=choose.choice(["behind", "on_eviction"]), **device)
    put(store, 0)
    pin(store, 0)
    for _ in range(2):
        users.append(threading.Thread(target=_keep_busy, args=(store,), daemon=True))
        users[-1].start()
    for _ in range(_FORKS):
        time.sleep(choose.random() * 0.02)
        seed = choose.random()
        if not (child := os.fork()):
            _be_the_child(store, sort, folder, random.Random(seed))
            _leave("exit" if seed < 0.4 else "os._exit")
        assert os.waitpid(child, 0)[1] == 0, "the child failed"
    assert put(store, 1) == load(store, 1) == TOKENS
    send(how := choose.choice(["exit", "exit", "os._exit"]))
    _leave(how)


def _check(sort, folder, how):
    assert survey(folder, True, sort.keys).problems == []
    with sort.open(folder) as store:
        found = [load(store, name) for name in range(30)]
        assert found[0] == TOKENS and len(store.pins()) == 1, "the pin is lost"  # noqa: PT018
        assert found[1] == TOKENS or how == "os._exit", "the exit did not flush"


def trial(choose, folder, number):
    sort = SORTS[number % len(SORTS)]
    owner = Child(_own, sort, folder / "cache", choose)
    told = list(owner.messages())
    owner.check()
    in_child(_check, sort, folder / "cache", *told)
    return Counter(forks=_FORKS, exits=1)
