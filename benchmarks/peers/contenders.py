"""Who takes part, and the processes that they run in."""

import contextlib
import fcntl
import io
import os
import signal
import socket
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
_LISTS = {
    "lmcache": "benchmarks/peers/lmcache.txt",
    "vllm": "tests/engines/vllm.txt",
    "sglang": "tests/engines/sglang.txt",
}
VARIABLES = {
    "DO_NOT_TRACK": "1",
    "LMCACHE_TRACK_USAGE": "false",
    "VLLM_NO_USAGE_STATS": "1",
    "LMCACHE_LOG_LEVEL": "ERROR",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "PYTHONHASHSEED": "0",
    "THP_MEM_ALLOC_ENABLE": "1",  # Huge pages for the pools that torch allocates, as tierkv's has.
}
_PATIENCE = 900


@dataclass(frozen=True)
class Contender:
    name: str
    module: str  # In `caches`.
    package: str  # Empty for a limit.
    suites: tuple[str, ...]
    variant: str = ""
    commit: str = ""  # Of tierkv, if it is not the working tree.

    @property
    def process(self) -> str:
        """A peer's variants share one. The limits do not, or torch's spinning threads would slow `memcpy`."""
        return f"{self.module}{self.commit}" if self.package else f"{self.module}{self.variant}"


OURS = Contender("tierkv", "ours", "tierkv", ("host", "disk", "codec", "lookup"))
BASELINE = Contender("tierkv 31d4e99", "ours", "tierkv", ("host", "disk", "codec"), commit="31d4e99")
DEVICE = Contender("device", "device", "", ("disk",))
COPIES = (Contender("memcpy", "memory", "", ("host",)), Contender("torch copy", "memory", "", ("host",), "torch"))
PEERS = (
    Contender("LMCache", "lmcache", "lmcache", ("host", "disk", "lookup")),
    Contender("LMCache O_DIRECT", "lmcache", "lmcache", ("disk",), "O_DIRECT"),
    Contender("vLLM", "vllm", "vllm", ("host", "disk", "lookup")),
    Contender("SGLang file", "sglang", "sglang", ("disk",)),
    Contender("SGLang fast_file", "sglang", "sglang", ("disk", "lookup"), "fast_file"),
    Contender("safetensors", "files", "safetensors", ("disk",)),
)


class TrialError(Exception):
    pass


def python_of(module: str) -> Path:
    """Makes a peer's environment if its list has changed. They are those of `make test-engines`, and one more."""
    if module not in _LISTS:
        return Path(sys.executable)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = Path(os.environ.get("ENGINES") or cache / "tierkv-engines") / module
    home.parent.mkdir(parents=True, exist_ok=True)
    with home.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _install(module, home)
    return home / "bin/python"


def _install(module: str, home: Path) -> None:
    wanted, ready = ROOT / _LISTS[module], home / "ready"
    if not ready.exists() or ready.read_text() != wanted.read_text():
        print(f"Installing {module} in {home}. This is done once.", flush=True)
        for command in (
            [sys.executable, "-m", "venv", "--clear", home],
            [home / "bin/pip", "install", "--quiet", "--no-deps", "--requirement", wanted],
        ):
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise TrialError(done.stderr)
        ready.write_text(wanted.read_text())


def _checkout(commit: str) -> Path:
    """A folder with the package as it was at a commit."""
    if not (folder := ROOT / "build" / commit).exists():
        done = subprocess.run(
            ["git", "archive", commit, "tierkv", "connector", "service"], cwd=ROOT, capture_output=True
        )
        if done.returncode:
            raise TrialError(done.stderr.decode())
        with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
            archive.extractall(folder, filter="data")
    return folder


class Process:
    """Stopped between calls, so that no contender's idle threads take a core from another."""

    def __init__(self, contender: Contender, log: Path) -> None:
        python, (ours, theirs) = python_of(contender.module), socket.socketpair()
        self._log = log
        with theirs, log.open("w") as output:
            self._process = subprocess.Popen(
                [python, "-m", "benchmarks.peers.worker", str(theirs.fileno())],
                env={**os.environ, **VARIABLES, "PYTHONPATH": str(ROOT)},
                cwd=_checkout(contender.commit) if contender.commit else ROOT,  # Python looks there first.
                pass_fds=[theirs.fileno()],
                stdout=output,
                stderr=output,
            )
        self._connection, self.pid = Connection(ours.detach()), self._process.pid

    def call(self, *message: object) -> Any:
        self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(EOFError, OSError):
            self._connection.send(message)
            if self._connection.poll(_PATIENCE):
                answer, error = self._connection.recv()
                self._process.send_signal(signal.SIGSTOP)
                if error:
                    raise TrialError(error)
                return answer
        self.close()
        raise TrialError(f"Its process died or hung. See {self._log}.")

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
