"""A scheduler's way to its `Session`, in this process or in a daemon. No call waits longer than it is told to."""

import contextlib
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from tierkv.clock import Deadline
from tierkv.daemon.channel import Channel, outcome
from tierkv.daemon.packing import pack_prefix
from tierkv.daemon.session import Session
from tierkv.errors import ConfigError, Error
from tierkv.keys import Prefix

_log = logging.getLogger("tierkv")
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 0.02, 0.5


class Reply:
    """`value` is None until it has come, and for good if the daemon has gone."""

    def __init__(self, value: Any = None) -> None:
        self.value, self.age = value, Deadline(0)


class Line:
    """This one is down for good. `memory` is the address of the arena, its bytes, and the token that gives it."""

    is_up, is_sending = False, False
    silence = 0.0  # The seconds that the oldest call has gone unanswered.
    memory: tuple[str, int, str] = ("", 0, "")
    has_disk = True

    def ask(self, name: str, *arguments: object) -> Reply:
        return Reply()

    def tell(self, name: str, *arguments: object) -> None:
        pass

    def share(self, request: int, prefix: Prefix, known: int) -> None:
        """Gives the session a request's keys. It has those of the first `known` tokens."""

    def wait(self, reply: Reply | None = None, seconds: float = 0) -> Any:
        """Sends what is queued, and gives a reply's value. It gives up when any call has gone unanswered so long."""
        return reply and reply.value

    def close(self) -> None:
        pass


class LocalLine(Line):
    is_up = True

    def __init__(self, session: Session) -> None:
        self._session, core = session, session._core
        self.memory, self.has_disk = (str(core.arena.address), core.arena.nbytes, ""), bool(core.disk)

    def ask(self, name: str, *arguments: object) -> Reply:
        return Reply(getattr(self._session, name)(*arguments))

    def tell(self, name: str, *arguments: object) -> None:
        self.ask(name, *arguments)

    def share(self, request: int, prefix: Prefix, known: int) -> None:
        self._session.note(request, prefix)

    def close(self) -> None:
        self._session.close()
        self._session.leave()
        del self._session


class SocketLine(Line):
    def __init__(self, channel: Channel, address: str, welcome: dict[str, Any], timeout: float) -> None:
        self.channel, self.is_up, self._timeout = channel, True, timeout
        self.memory, self.has_disk = (address, 0, welcome["token"]), welcome["has_disk"]
        self._waiting = deque[Reply]()
        weakref.finalize(self, channel.close)  # Two threads use it, so neither can close it.

    @property
    def is_sending(self) -> bool:  # type: ignore[override]
        return self.is_up and bool(self.channel.unsent)

    @property
    def silence(self) -> float:  # type: ignore[override]
        return self._waiting[0].age.elapsed if self._waiting else 0.0

    def ask(self, name: str, *arguments: object) -> Reply:
        reply = Reply()
        if self.is_up:
            self.channel.queue([True, name, *arguments])
            self._waiting.append(reply)
        return reply

    def tell(self, name: str, *arguments: object) -> None:
        if self.is_up:
            self.channel.queue([False, name, *arguments])

    def share(self, request: int, prefix: Prefix, known: int) -> None:
        self.tell("note_keys", request, *pack_prefix(prefix, known))

    def wait(self, reply: Reply | None = None, seconds: float = 0) -> Any:
        try:
            if self.is_up:
                self.channel.send_some()
            while self.is_up and self._waiting:
                left = max(0, seconds - self.silence) if reply and reply.value is None else 0
                answer = self.channel.receive(Deadline(left))
                self._waiting.popleft().value = outcome(answer)
        except TimeoutError:
            if self.silence > self._timeout:
                _log.warning("The daemon has not answered for %.1f s.", self.silence)
                self.close()
        except (OSError, Error):
            self.close()
        return reply and reply.value

    def close(self) -> None:
        self.is_up = False
        self.channel.cut()


class Dialer:
    """Keeps a line up, from a thread. The first try is made at once, and a refusal then is a ConfigError."""

    def __init__(self, dial: Callable[[], SocketLine], name: str) -> None:
        self.line, self._dial, self._name = Line(), dial, name
        self._closing = threading.Event()
        try:
            self.line = dial()
        except ConfigError:
            raise
        except (OSError, Error) as error:
            _log.warning("The daemon at %s cannot be reached, so all misses until it can: %s", name, error)
        self._thread = threading.Thread(target=self._keep_up, name="tierkv-line", daemon=True)
        self._thread.start()

    def _keep_up(self) -> None:
        pause, refusal = _FIRST_RETRY_SECONDS, ""
        while True:
            if isinstance(line := self.line, SocketLine):
                if not self._closing.is_set():
                    line.channel.await_end()
                line.close()
                self.line, pause = Line(), _FIRST_RETRY_SECONDS
                if not self._closing.is_set():
                    _log.warning("The daemon at %s is gone, so all misses until it is back.", self._name)
            if self._closing.wait(pause):
                return
            pause = min(2 * pause, _LAST_RETRY_SECONDS)
            try:
                with contextlib.suppress(OSError):
                    self.line = self._dial()
                    _log.info("The daemon at %s is back.", self._name)
            except Error as error:
                if isinstance(error, ConfigError) and refusal != (refusal := str(error)):
                    _log.warning("The daemon at %s refuses this engine: %s", self._name, error)

    def close(self) -> None:
        self._closing.set()
        self.line.wait()
        self.line.close()
        self._thread.join(1)
