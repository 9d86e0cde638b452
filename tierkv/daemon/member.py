"""An engine's place in the daemon of its folder: it joins that, and starts it first if there is none."""

import atexit
import contextlib
import fcntl
import logging
import os
import socket
import subprocess
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

from tierkv.client.wire import layout_to_json
from tierkv.clock import Deadline
from tierkv.daemon.channel import SOCKET_NAME, VERSION, Channel, not_for_children, outcome
from tierkv.daemon.server import bind
from tierkv.errors import ConfigError, Error, FolderError
from tierkv.host.arena import memory_file
from tierkv.layout import Layout
from tierkv.settings import Settings
from tierkv.store.arguments import FLUSH_SECONDS

_log = logging.getLogger("tierkv")
LOCK_NAME = "daemon.lock"
JOINING_SECONDS = 1800  # To make terabytes of memory resident, and to read the index of full drives.
_WAITING_SECONDS = 180  # For a daemon that is ending to flush.
_POLL_SECONDS, _DOUBT_SECONDS, _LONGEST_PAUSE = 0.02, 3, 30
# The engine's, which would tie the daemon to the engine's own cores.
_NOT_INHERITED = ("OMP_", "GOMP_", "KMP_", "MKL_")


class NoSocketError(ConfigError):
    """The folder's file system cannot hold a socket."""


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


def identity(folder: Path) -> list[int] | None:
    """Equal for two names of one folder, even in two containers. None if it is not there."""
    with contextlib.suppress(OSError):
        return [(status := folder.stat()).st_dev, status.st_ino]
    return None


def subfolders(settings: Settings, share: str) -> list[Path] | None:
    """Where a share's blocks are: in a subfolder on each drive."""
    return [path / share for path in settings.paths] or None


def spawn(listener: socket.socket, lock: IO[str], path: Path, output: IO[bytes]) -> None:
    """The process forks at once, so that it is no child of the engine's for that to kill."""
    variables = {name: text for name, text in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    variables |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "CUDA_VISIBLE_DEVICES": ""}
    kept = listener.fileno(), lock.fileno()
    command = [sys.executable, "-m", "tierkv.daemon", str(path), *map(str, kept)]
    streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
    subprocess.run(command, pass_fds=kept, env=variables, cwd="/", start_new_session=True, check=False, **streams)


class Member:
    """It has joined when it is made. A thread passes on the daemon's log, and joins the next if that one dies.

    `name` is that of its own subfolder. Each name adds its `host` and its `disk` to the daemon's.
    """

    def __init__(self, name: str, settings: Settings, layout: Layout) -> None:
        self._folders = folders = list(settings.paths)
        trace = settings.trace and str(Path(settings.trace).expanduser().absolute())
        keys = [key.hex() for key in settings.encryption_keys] or None
        given = asdict(settings) | {"path": list(map(str, folders)), "trace": trace, "encryption_keys": keys}
        self.path, self._terms = _home(folders) / SOCKET_NAME, (VERSION, name, given, layout_to_json(layout))
        self._closing, self._pid = threading.Event(), os.getpid()
        self._output: IO[bytes] | None = None  # Of the daemon, if this engine started it.
        self._channel = self._join()
        self._thread = threading.Thread(target=self._stay, name="tierkv-member", daemon=True)
        self._thread.start()
        atexit.register(self.leave)

    def _start(self) -> bool:
        """False if another daemon has the folder, though it may be about to listen or may have ceased to."""
        try:
            with open(os.open(self.path.with_name(LOCK_NAME), os.O_RDWR | os.O_CREAT, 0o600), "r+") as lock:
                not_for_children().add(lock)
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    # For a moment after a reboot, a lock that this machine has taken still has the old id.
                    if lock.read(64) in ("", boot_id()):
                        self._doubt.renew()
                    elif not self._doubt.left:
                        raise FolderError(
                            f"An engine on another machine is using {self.path.parent}. Give each machine a folder "
                            'on its own drives, or set "daemon": false.'
                        ) from None
                    return False
                with contextlib.suppress(OSError):  # A full disk is no reason to stop.
                    os.pwrite(lock.fileno(), boot_id().encode(), 0)
                try:
                    listener = bind(self.path)
                except ConfigError as error:
                    raise NoSocketError(str(error)) from None
                with listener:
                    self._output = open(memory_file(), "r+b", buffering=0)  # noqa: SIM115
                    spawn(listener, lock, self.path, self._output)
        except OSError as error:
            raise FolderError(f"Cannot start a daemon in {self.path.parent}: {error.strerror}.") from None
        return True

    def _last_words(self) -> str:
        output, self._output = self._output, None
        if not output:
            return ""
        with output:
            size = os.fstat(output.fileno()).st_size
            return os.pread(output.fileno(), 2000, max(0, size - 2000)).decode(errors="replace")

    def _join(self, is_again: bool = False) -> Channel:
        deadline, starts, self._doubt = Deadline(_WAITING_SECONDS), 0, Deadline(_DOUBT_SECONDS)
        while deadline.left and not self._closing.is_set():
            try:
                with contextlib.ExitStack() as undo:
                    channel = undo.enter_context(contextlib.closing(Channel.open(self.path)))
                    channel.send([True, "join", *self._terms, list(map(identity, self._folders)), is_again])
                    self._listen(channel, Deadline(JOINING_SECONDS))
                    undo.pop_all()
                    return channel
            except (FileNotFoundError, ConnectionError, BlockingIOError):
                if "Traceback" in (words := self._last_words().strip()) or starts > 2:
                    raise FolderError(f"The daemon for {self.path.parent} ended as it started. {words}") from None
                starts += (has_started := self._start())
                self._closing.wait(0 if has_started else _POLL_SECONDS)
            except OSError as error:
                raise FolderError(f"Cannot reach the daemon at {self.path}: {error.strerror or error}.") from None
        raise FolderError(f"A daemon has the lock on {self.path.parent}, but does not listen. Its disk may be stuck.")

    def _listen(self, channel: Channel, deadline: Deadline | None = None) -> None:
        """Until the next answer."""
        while (message := channel.receive(deadline))[0] == "log":
            _log.log(message[1][0], "%s", message[1][1])
        outcome(message)

    def _stay(self) -> None:
        pause = 0.0
        while True:
            life = Deadline(_LONGEST_PAUSE)
            with contextlib.suppress(OSError, Error):
                self._listen(self._channel)
            self._channel.close()
            if not self._closing.is_set() and (words := self._last_words().strip()):
                _log.warning("The daemon for %s has died: %s", self.path.parent, words)
            pause = pause if life.left else 0
            while not self._closing.wait(pause):
                pause = min(1.5 * pause + 0.1, _LONGEST_PAUSE)
                try:
                    self._channel = self._join(is_again=True)
                    break
                except Error as error:
                    _log.warning("%s", error)
            if self._closing.is_set():
                return self._channel.close()

    def leave(self, seconds: float = FLUSH_SECONDS) -> None:
        """Waits for the daemon to flush, and if this was the last engine, to let go of the folder."""
        atexit.unregister(self.leave)
        if os.getpid() == self._pid and not self._closing.is_set():
            self._closing.set()
            with contextlib.suppress(OSError):
                self._channel.socket.shutdown(socket.SHUT_WR)
            self._thread.join(seconds)
            self._channel.cut()
            self._last_words()


def _home(folders: list[Path]) -> Path:
    """Where the socket is: in the first folder that has one, or else in the first that can be made."""
    failure = None
    for folder in sorted(folders, key=lambda folder: not os.path.exists(folder / SOCKET_NAME)):
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            return folder
        except OSError as error:
            failure = failure or FolderError(f"Cannot open {folder} as a cache folder: {error.strerror}.")
    raise failure or FolderError("A daemon needs a folder.")
