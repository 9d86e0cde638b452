"""Writes what a store is asked to a trace for `tierkv plan`: hashes, lengths and times, and no text.

A line is one call. `op` is `load`, `put`, `pin`, `extend_pin` or `unpin`, and `timestamp` is in milliseconds.
Each of `hash_ids` stands for `block_tokens` tokens and all that came before them. `hit_tokens` is what a load found.
"""

import json
import logging
import os
import queue
import threading
from pathlib import Path
from typing import Any

from tierkv.clock import Clock
from tierkv.errors import ConfigError
from tierkv.expiry import Expiry, Until
from tierkv.keys import Prefix, digest
from tierkv.layout import Group
from tierkv.results import Priority

_log = logging.getLogger("tierkv")
_QUEUED_LINES = 4096


class Recorder:
    """A thread appends to the file, so a slow disk loses lines and delays no call."""

    def __init__(self, path: str | os.PathLike[str], clock: Clock) -> None:
        try:
            # Opening a pipe that no one reads would wait for ever.
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
            self._file = os.open(Path(path).expanduser(), flags, 0o600)
        except OSError as error:
            raise ConfigError(f"Cannot write the trace to {path}: {error.strerror}.") from None
        os.set_blocking(self._file, True)
        self._clock = clock
        self._lines: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._complete = True
        self._thread = threading.Thread(target=self._write, name="tierkv-trace", daemon=True)
        self._thread.start()

    def record(self, op: str, prefix: Prefix | None = None, pin: str | None = None, **fields: object) -> None:
        """A pin's id may be a user's text, so it is hashed too."""
        line: dict[str, Any] = {"op": op, "timestamp": round(1000 * self._clock.steady(), 3)}
        fields["pin"] = pin and digest(pin).hex()[:16]
        line |= {name: value for name, value in fields.items() if value is not None}
        if prefix:
            per_step = prefix.step // prefix.anchor.group.block_tokens
            keys = prefix.anchor.keys[per_step - 1 :: per_step]
            line |= {"input_length": prefix.tokens, "block_tokens": prefix.step, "hash_ids": keys}
        if self._lines.qsize() < _QUEUED_LINES:
            self._lines.put(line)
        else:
            self._lose("the disk is too slow")

    def record_put(self, prefix: Prefix, low: bool, prompt_tokens: int | None, ending: str | None = None) -> None:
        """An ending may hold an answer's last tokens, so it is hashed."""
        priority, stop = Priority.LOW if low else Priority.NORMAL, ending and digest(ending).hex()[:8]
        self.record("put", prefix, priority=priority, prompt_tokens=prompt_tokens, stop=stop)

    def record_batch(self, op: str, keys: list[bytes], group: Group, found: int | None = None) -> None:
        """Pages that may start anywhere in a sequence. The planner finds their head by the first of them."""
        if keys:
            size = group.block_tokens
            self.record(op, batch=True, block_tokens=size, hit_tokens=found and found * size, hash_ids=keys)

    def record_pin(
        self, op: str, pin_id: str, expiry: Expiry | None, prefix: Prefix | None = None, tier: str | None = None
    ) -> None:
        """`ttl` is the seconds that the pin has, and `sliding` says whether a hit starts them again."""
        now = self._clock.wall()
        ttl = None if expiry is None else expiry.deadline(now, now) - now
        self.record(op, prefix, pin=pin_id, tier=tier, ttl=ttl, sliding=expiry and not isinstance(expiry, Until))

    def _write(self) -> None:
        while line := self._lines.get():
            # 53 bits, which every reader of JSON keeps whole.
            text = json.dumps(line, separators=(",", ":"), default=lambda key: int.from_bytes(key[:7]) >> 3)
            try:
                os.write(self._file, text.encode() + b"\n")
            except OSError as error:
                self._lose(error)
        os.close(self._file)

    def _lose(self, cause: object) -> None:
        if self._complete:
            _log.warning("The trace will lack some requests: %s", cause)
        self._complete = False

    def close(self, timeout: float) -> None:
        self._lines.put(None)
        self._thread.join(timeout)
