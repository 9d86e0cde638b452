"""The owner of a running store: its directory, lock, memory and threads."""

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from pathlib import Path

from tierkv.clock import LONGEST_SECONDS, Clock, Deadline
from tierkv.core import slices
from tierkv.core.activity import Activity
from tierkv.core.device import DeviceJobs
from tierkv.core.disk import DiskTier
from tierkv.core.load import Load
from tierkv.core.pins import EVERY_LAYOUT, Pinning
from tierkv.core.recorder import Recorder
from tierkv.core.remote import RemoteTier
from tierkv.core.sizing import Sizing, empty_directory
from tierkv.core.stats import Counters
from tierkv.directory import matching
from tierkv.directory.matching import NOTHING
from tierkv.directory.quotas import Quota
from tierkv.errors import ClosedError, DeviceError, DiskError
from tierkv.gpu.cuda import CudaDevice
from tierkv.gpu.device import Device
from tierkv.gpu.mover import POLL_SECONDS
from tierkv.host import streaming
from tierkv.host.arena import HostArena
from tierkv.keys import Prefix
from tierkv.layout import Group
from tierkv.native import key_chain
from tierkv.remote.below import Below
from tierkv.remote.records import Records
from tierkv.results import Explanation, Hit, Reason
from tierkv.settings import Settings

_log = logging.getLogger("tierkv")
_LONGEST_NAP, _OWN_NAP = 0.25, 0.05
_MAX_PREFETCHES = 256
_LENT_SECONDS = 2.0  # That a flush waits for copies which other processes are making.


class Core:
    """It knows blocks by their keys, and no layout. Its methods take the lock themselves, and any thread may call them.

    `lock` guards the directory and the counters, and is notified whenever a move ends or room is given back. No one
    holds it across a copy or a call to the disk, and no code outside this package takes it.
    """

    def __init__(
        self,
        settings: Settings,
        sizing: Sizing,
        clock: Clock | None = None,
        device: Device | None = None,
        *,
        shared_arena: bool = False,
        may_grow: bool = False,
        below: Below | None = None,
        quotas: Mapping[str, Quota] | None = None,
        layout_id: bytes = EVERY_LAYOUT,
        folders: Mapping[Path, int | None] | None = None,
    ) -> None:
        """Saved pins of layouts other than `layout_id` stay on disk, and take no memory.

        `folders` takes the place of `settings.path`. It gives each folder its cap, or None for the one it had.
        """
        sized = replace(settings, path=next(iter(folders)), disk=None) if folders else settings
        self.lock, self.counters, self.timeout = threading.Condition(), Counters(), settings.timeout
        self.activity = Activity()
        self.gpu: DeviceJobs | None = None
        self.disk: DiskTier | None = None
        self.remote: RemoteTier | None = None
        self.prefetches: list[Load] = []
        self.lent: set[int] = set()  # Blocks that another process is filling, in its own time.
        self._callers: list[int] = []  # The thread of each call in progress.
        self._late_close: Deadline | None = None
        self._closing, self._pid = threading.Event(), os.getpid()
        clock, memory = clock or Clock(), sizing.capacities(sized)
        if device is None and (settings.gpu or settings.device):
            device = CudaDevice(settings.device or "cuda")
        self.arena = HostArena(max(memory.transit + memory.host, 4096), shared_arena, may_grow=may_grow)
        if self.arena.nbytes >= streaming.LEAST_BYTES:  # Now, so that no request waits for numba.
            streaming.prepare()
            key_chain.prepare()
        grace = min(settings.timeout, LONGEST_SECONDS) + 1  # For the threads and the device to end what they began.
        with contextlib.ExitStack() as undo:
            undo.callback(self._drop_parts)
            self.recorder = Recorder(settings.trace, clock) if settings.trace else None
            if self.recorder:
                undo.callback(self.recorder.close, grace)
            if device:
                self.gpu = DeviceJobs(self, device)
                undo.callback(self.gpu.close, grace)
                self.gpu.take_pages(settings.gpu)
            if sized.has_disk:
                self.disk = DiskTier(self, settings, sizing.largest_block, folders)
                undo.callback(self.disk.close, grace)
            disk_bytes = self.disk.record_bytes if self.disk else 0
            self.directory = empty_directory(settings, memory, disk_bytes, clock, quotas or {})
            if below or settings.remote is not None:
                self.remote = RemoteTier(self, below or Records(settings))
                undo.callback(self.remote.close)
                self.remote.check()
            if self.disk:
                self.disk.open(layout_id)
            self.pins.load_restored()
            with self.lock:
                self.directory.fit_quotas()
            loops = {"device": self.gpu and self.gpu.run_idle, "idle": settings.max_idle and self._sweep}
            for name, loop in loops.items():
                if loop:
                    thread = threading.Thread(target=loop, args=(self._closing,), name=f"tierkv-{name}", daemon=True)
                    thread.start()
                    undo.callback(thread.join, grace)
            self._undo = undo.pop_all()
        self.has_threads = bool(self.disk or self.gpu or self.recorder or self.remote or settings.max_idle)

    def _sweep(self, stopping: threading.Event) -> None:
        while not stopping.wait(min(max((self.directory.policy.max_idle or 0) / 10, 0.01), 10)):
            self.in_slices(self.directory.pins.expiring)
            self.in_slices(self.directory.deleting_idle)

    def in_slices(self, begin: Callable[[], Iterator[int]]) -> int:
        return slices.run(self.lock, begin, self.wake_writer)

    @property
    def pins(self) -> Pinning:
        return Pinning(self)

    def add_groups(self, groups: Sequence[Group]) -> None:
        """Tells the codec the shapes of a layout's blocks. Raises ConfigError if the disk tier cannot hold one."""
        if self.disk:
            self.disk.add_groups(groups)

    def grow_host(self, nbytes: int) -> None:
        """Raises the host tier to this size, if the core was made so that it `may_grow`."""
        if (host := self.directory.tiers.host) and host.pages and nbytes > host.capacity:
            self.arena.grow(host.pages.offset + nbytes)
            with self.lock:
                host.capacity = host.pages.capacity = nbytes - nbytes % host.pages.page_bytes

    def count(self, **increments: int) -> None:
        with self.lock:
            for name, increment in increments.items():
                setattr(self.counters, name, getattr(self.counters, name) + increment)

    # Keeping the moves going.

    def capturing(self) -> bool:
        """Whether this thread is capturing a CUDA graph, and so can neither start a copy nor see one end."""
        return self.gpu is not None and self.gpu.mover.device.capturing()

    def pump(self) -> None:
        """Notes what has ended and starts what can start. It calls CUDA, so it is only for a caller's thread."""
        with self.lock:
            slices.one(self.directory.pins.expiring())
            if self.disk:
                self.disk.check_stalls()
            if gpu := None if self.capturing() else self.gpu:
                gpu.poll()
            self.step(on_device=bool(gpu))

    def step(self, on_device: bool = False) -> None:
        """Starts what can start. Without `on_device`, the store's own threads may call it. The lock is held."""
        for load in list(self.prefetches):
            if load.step_prefetch(on_device):
                self.prefetches.remove(load)
        if self.gpu and on_device:
            self.gpu.start_spills()
        self.wake_writer()

    def wake_writer(self) -> None:
        if self.disk:
            self.disk.wake_if_needed()

    def wait(self, deadline: Deadline, at_most: float = _LONGEST_NAP) -> bool:
        """Lets go of the lock until something may have changed. False if the time is up."""
        if self.gpu and not self.capturing():
            self.gpu.start_spills()
        self.wake_writer()
        if not deadline.left:
            return False
        self.lock.wait(min(deadline.left, POLL_SECONDS if self.gpu and self.gpu.mover.busy else at_most))
        self.pump()
        return True

    def nap(self, deadline: Deadline, at_most: float = _OWN_NAP) -> bool:
        """`wait` for a thread of our own, which must not call CUDA."""
        self.wake_writer()
        self.lock.wait(min(deadline.left, at_most))
        return bool(deadline.left)

    def wait_until(self, done: Callable[[], object], deadline: Deadline) -> bool:
        with self.lock:
            self.pump()
            while not done():
                if not self.wait(deadline):
                    self.counters.timeouts += 1
                    return False
            return True

    # Prefixes. `found` has the keys that only the shared tier has.

    def await_arrivals(self, prefix: Prefix, lent_too: bool = False) -> None:
        """Waits for those of its blocks that a put has started to copy, so that one reads one's own writes."""
        with self.lock:
            blocks = self.directory.index.blocks
            arriving = [key for key in self.directory.arriving(prefix) if lent_too or blocks[key] not in self.lent]
            if arriving and not self.capturing():
                self.wait_until(lambda: not any(map(self.directory.is_arriving, arriving)), Deadline(self.timeout))

    def find(self, prefix: Prefix) -> Set[bytes]:
        return self.remote.find(prefix) if self.remote else NOTHING

    def pull(self, prefix: Prefix, limit: int | None = None) -> Set[bytes]:
        """Brings in from the shared tier what would lengthen the hit, and returns its keys."""
        return self.remote.pull(prefix, limit) if self.remote else NOTHING

    def push(self, prefix: Prefix, first: int = 0, last: int | None = None) -> None:
        """Queues for the shared tier the blocks that end after token `first` and by `last`. It does not wait."""
        if self.remote:
            self.remote.push(prefix, first, last)

    def offer(self, prefix: Prefix, tokens: int, pulled: Set[bytes] = NOTHING) -> None:
        """After a hit of `tokens`, lets the shared tier have what it lacks of them. It does not wait."""
        if self.remote:
            self.remote.offer(prefix, tokens, pulled)

    def lookup(self, prefix: Prefix, found: Set[bytes] = NOTHING, limit: int | None = None, have: int = 0) -> Hit:
        """The hit past the first `have` tokens."""
        with self.lock:
            origins = matching.locate_with(self.directory.placement, prefix, found, limit)
            return matching.tally(origins, prefix.step, self.counters.hit_tokens, have)

    def explain(self, prefix: Prefix, found: Set[bytes] = NOTHING) -> Explanation:
        with self.lock:
            return matching.explain(self.directory.placement, prefix, found)

    def note_miss(self, prefix: Prefix, tokens: int, limit: int | None = None) -> None:
        """Counts the reason, if a hit of `tokens` is a block or more short of the prefix and of `limit`."""
        wanted = prefix.whole_within(limit)
        if tokens < wanted:
            with self.lock:
                why = matching.shortfall(self.directory.placement, prefix, tokens - tokens % prefix.step, wanted)
            self.activity.note_miss(why.reason if why else Reason.NEVER_STORED)  # Else it has been stored since.

    def prefetch(self, prefix: Prefix, limit: int | None = None, have: int = 0, wait: bool = False) -> None:
        """Begins to raise the stored hit, unless too many are on their way already."""
        with self.lock:
            if len(self.prefetches) < _MAX_PREFETCHES:
                self.prefetches.append(load := Load(self, have, deliver=False).claim(prefix, limit))
                if wait:
                    self.wait_until(lambda: load not in self.prefetches, Deadline(self.timeout))

    def demote(self, prefix: Prefix, to: str | None) -> None:
        with self.lock:
            tiers = self.directory.tiers
            self.directory.demote(prefix, tiers.choose(to) or next(iter(list(tiers.named.values())[1:]), None))

    def delete(
        self, prefix: Prefix | None, model: str | None = None, tenant: str | None = None, shared: bool = True
    ) -> int:
        """Removes a prefix, or else all of a model and a tenant, where None is any. `shared` is from that tier too."""
        directory, remote = self.directory, self.remote if shared else None
        with contextlib.ExitStack() as barring:
            if self.disk:
                barring.enter_context(self.disk.barring_joins(self.timeout))
            if remote:
                barring.enter_context(remote.barring_pulls(prefix, model, tenant))
            count = self.in_slices(
                lambda: directory.deleting_prefix(prefix) if prefix else directory.deleting_scope(model, tenant)
            )
            try:
                return max(count, remote.delete(prefix, model, tenant)) if remote else count
            finally:
                self.persist_changes()

    # Promises, and the end.

    def persist_changes(self, pins_only: bool = False) -> None:
        """Waits until the disk has each deletion and change of a pin so far."""
        with self.lock:
            if self.disk:
                self.disk.promises.keep_changes(Deadline(self.timeout), pins_only)

    def flush(self, deadline: Deadline) -> None:
        with self.lock:
            lent = set(self.lent)
            self.lock.wait_for(lambda: lent.isdisjoint(self.lent), min(deadline.left, _LENT_SECONDS))
            if self.disk:
                self.disk.pins.note_custom()
                self.disk.promises.flush(deadline)
            jobs = self.gpu.jobs() if self.gpu else []
            if not self.wait_until(lambda: all(job.ended for job in jobs), deadline):
                raise DeviceError("The device did not finish its copies in time.")
            if self.remote:
                self.remote.flush(deadline)

    @contextlib.contextmanager
    def call(self, uses_device: bool = False) -> Iterator["Core"]:
        """Goes round a user's call, and keeps `close` waiting until it is over."""
        if os.getpid() != self._pid:
            raise ClosedError(
                "This store belongs to the parent process. Open another, on its own folder, after forking."
            )
        with self.lock:
            if self._closing.is_set():
                raise ClosedError("The store is closed.")
            if uses_device and self.capturing():
                raise DeviceError("The store cannot move blocks while this thread is capturing a CUDA graph.")
            self.pump()
            self._callers.append(threading.get_ident())
        try:
            yield self
        finally:
            with self.lock:
                try:
                    self.pump()
                finally:
                    self._callers.remove(threading.get_ident())
                    self.lock.notify_all()
                late = None if self._callers else self._late_close
            if late:
                self.close(Deadline(max(late.left, self.timeout)))

    def close(self, deadline: Deadline) -> None:
        """If calls outlast the deadline, the last of them does the closing: they may be using the streams and files."""
        self._closing.set()
        with self.lock:
            interrupted = threading.get_ident() in self._callers  # By a signal handler, so waiting would not help.
            if interrupted or not self.lock.wait_for(lambda: not self._callers, deadline.left):
                self._late_close = deadline
                return
            while self.prefetches:
                self.prefetches.pop().close()
            try:
                self.flush(deadline)
            except (DiskError, DeviceError) as error:
                _log.warning("The store is closing with blocks unwritten. %s", error)
        self._undo.close()

    def _drop_parts(self) -> None:
        """They refer back to the core, whose memory must go now and not when the collector next looks for cycles."""
        with self.lock:
            self.gpu = self.disk = self.remote = None
