"""Daemons for tests: in a thread, where a test can audit them and plant faults, or as the processes that they are."""

import contextlib
import os
import re
import signal
import threading
from pathlib import Path
from types import SimpleNamespace

from tests.support.audit import audit_idle
from tests.support.waiting import wait_for
from tierkv.daemon import member
from tierkv.daemon.channel import SOCKET_NAME, VERSION, Channel
from tierkv.daemon.shares import Shares
from tierkv.errors import ServiceError


class InThreads:
    """From now on, the daemon that an engine starts is a thread of this process."""

    def __init__(self, monkeypatch):
        self.started = []
        monkeypatch.setattr(member, "spawn", self._spawn)

    def _spawn(self, listener, lock, path, output):
        kept = os.dup(lock.fileno())
        self.started.append(shares := Shares(listener.dup(), path, lambda: os.close(kept)))
        threading.Thread(target=shares.run, daemon=True).start()

    def core_of(self, store):
        """That of a store which has its own, or else the latest daemon's."""
        return getattr(store, "_core", None) or self.started[-1].server.cache.core

    def audit(self, store):
        core = self.core_of(store)
        wait_for(lambda: not any(core.directory.index.holds))  # The engine's last message may be on its way.
        audit_idle(SimpleNamespace(_core=core))


def daemon_pid(where):
    """That of the daemon of a folder, or at a socket. None if none answers."""
    path = Path(where) if Path(where).is_socket() else Path(where) / SOCKET_NAME
    with contextlib.suppress(OSError, ServiceError), contextlib.closing(Channel.open(path)) as channel:
        pid = channel.call(60, "hello", VERSION, None, {})["pid"]
        return next(_outer_pids(pid, path), pid)
    return None


def _outer_pids(pid, path):
    """A folder's daemon may be in a PID namespace of its own."""
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"tierkv.daemon\0{path}\0".encode() in (process / "cmdline").read_bytes():
                status = (process / "status").read_text()
                if re.search(rf"^NSpid:.*\s{pid}$", status, re.MULTILINE):
                    yield int(process.name)


def is_running(pid):
    try:
        states = [(task / "stat").read_text().rpartition(") ")[2][0] for task in Path(f"/proc/{pid}/task").iterdir()]
    except (FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}").exists()
    return bool(set(states) - {"Z", "X"})


def kill_daemon(where):
    """Returns its pid once it has let go of everything."""
    if pid := daemon_pid(where):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: not is_running(pid))
    return pid


@contextlib.contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_for(lambda: all(") T" in (task / "stat").read_text() for task in Path(f"/proc/{pid}/task").iterdir()))
        yield
    finally:
        os.kill(pid, signal.SIGCONT)
