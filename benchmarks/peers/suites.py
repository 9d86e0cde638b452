"""The trials. Contenders take turns, in an order that reverses, and each load is checked against what was stored."""

import contextlib
import itertools
import math
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.measuring import require
from benchmarks.peers.caches import Setup
from benchmarks.peers.cases import CASES, Case, EngineTensor
from benchmarks.peers.coding import measure_coding
from benchmarks.peers.contenders import DEVICE, OURS, Contender, Process, TrialError
from benchmarks.peers.results import Results
from benchmarks.peers.throttle import BALLAST, slow_device
from tierkv.sizes import GIB, MIB

_MOST_ROUNDS = 25
_PROCESS_BYTES = 3 * GIB  # All the processes, with what they import.


class Run:
    def __init__(self, folder: Path, memory: int, seconds: float) -> None:
        self.results = Results()
        self.contenders: list[Contender] = []
        self._folder, self._memory, self._seconds = folder, memory, seconds
        self._processes: dict[str, Process] = {}
        self._numbers = itertools.count(1)

    def enter(self, contender: Contender, logs: Path) -> None:
        """A peer that cannot run here is left out, and the report says why."""
        try:
            if contender.process not in self._processes:
                self._processes[contender.process] = Process(contender, logs / f"{contender.process}.log")
            if version := self._call(contender, "version", contender.module, contender.package):
                self.results.versions[contender.package] = version
            self.contenders.append(contender)
        except TrialError as error:
            self._excuse(contender, "any trial", error)

    def close(self) -> None:
        for process in self._processes.values():
            process.close()

    def _call(self, contender: Contender, method: str, *arguments: object) -> Any:
        return self._processes[contender.process].call(method, contender.name, *arguments)

    def _excuse(self, contender: Contender, where: str, error: TrialError) -> None:
        require(contender.module != OURS.module or contender.commit, f"tierkv to run, but:\n{error}")
        print(f"{contender.name} failed in {where}:\n{error}", flush=True)
        self.results.absent.append(f"{contender.name} could not run {where}: {str(error).strip().splitlines()[-1]}")

    @contextlib.contextmanager
    def _excusing(
        self, contender: Contender, case: Case, tensor: EngineTensor, failed: list[Contender]
    ) -> Iterator[None]:
        try:
            yield
        except TrialError as error:
            self._excuse(contender, f"all of {case.title}", error)
            failed.append(contender)
            tensor.fill()  # A failed load leaves zeros.

    @contextlib.contextmanager
    def _opened(
        self, group: Sequence[Contender], case: Case, tensor: EngineTensor, disk_bytes: Callable[[Contender], int]
    ) -> Iterator[list[Contender]]:
        present = []
        for contender in group:
            folder = self._folder / contender.name.replace(" ", "-")
            if cap := disk_bytes(contender):
                folder.mkdir()
            ballast = str(self._folder.with_name(BALLAST)) if case.is_slow else None
            setup = Setup(case.shape, contender.variant, str(folder) if cap else None, cap, case.is_fp8, ballast)
            try:
                self._call(contender, "open", contender.module, setup, tensor.path)
                present.append(contender)
            except TrialError as error:
                self._excuse(contender, case.title, error)
        yield present
        for contender in present:
            self._call(contender, "close")
        for folder in self._folder.iterdir():
            shutil.rmtree(folder)
        os.sync()

    def _groups(self, suite: str, case: Case) -> list[list[Contender]]:
        """Each has a pool the size of the prefix. Those whose pools do not fit together run one after another."""
        everyone = [contender for contender in self.contenders if suite in contender.suites]
        size = max(1, (self._memory - _PROCESS_BYTES) // case.nbytes - 1)
        if size < len(everyone):
            self.results.apart.append((case.title, suite))
        return [everyone[first : first + size] for first in range(0, len(everyone), size)]

    def _turns(self, group: Sequence[Contender], seconds: float, least: int) -> Iterator[Contender]:
        """Whole rounds, until the time is spent."""
        end = time.monotonic() + seconds
        for number in range(_MOST_ROUNDS):
            if number >= least and time.monotonic() > end:
                return
            yield from group[:: -1 if number % 2 else 1]

    def _store(self, contender: Contender, tensor: EngineTensor) -> tuple[int, int, float, float, float]:
        number = next(self._numbers)
        return number, tensor.stamp(number % 256), *self._call(contender, "store", number)

    def _load(
        self, contender: Contender, tensor: EngineTensor, number: int, digest: int, cold: bool
    ) -> tuple[float, float]:
        if contender is DEVICE:
            return self._call(contender, "load", number, cold)
        tensor.kv.zero_()
        seconds = self._call(contender, "load", number, cold)
        require(tensor.digest() == digest, f"{contender.name} to load the bytes that it stored")
        return seconds

    def host(self, case: Case, tensor: EngineTensor) -> None:
        """The pool is full from the first, untimed, turn on. So each store evicts, and touches no fresh page."""
        for group in (groups := self._groups("host", case)):
            with self._opened(group, case, tensor, lambda _: 0) as present:
                for contender in present:
                    self._load(contender, tensor, *self._store(contender, tensor)[:2], cold=False)
                for contender in self._turns(present, self._seconds / 2 / len(groups), least=3):
                    number, digest, wait, *_ = self._store(contender, tensor)
                    self.results.add("store", case, contender.name, wait)
                    self.results.add(
                        "load", case, contender.name, self._load(contender, tensor, number, digest, False)[0]
                    )

    def codec(self, case: Case, tensor: EngineTensor) -> None:
        with self._opened([c for c in self.contenders if "codec" in c.suites], case, tensor, lambda _: 0) as present:
            for contender in self._turns(present, self._seconds / 2, least=5):
                for path, seconds in zip(("encode", "decode"), self._call(contender, "code"), strict=True):
                    self.results.add(path, case, contender.name, seconds)

    def disk(self, case: Case, tensor: EngineTensor) -> None:
        with contextlib.ExitStack() as undo:
            if case.is_slow:
                pids, nbytes = [process.pid for process in self._processes.values()], case.nbytes * len(self.contenders)
                try:
                    slow = undo.enter_context(slow_device(self._folder, nbytes, pids))
                except OSError as error:
                    self.results.absent.append(f"{case.title} is left out. It needs root and cgroups: {error}")
                    return
                undo.callback(setattr, self, "_folder", self._folder)
                self._folder = slow
            self._disk(case, tensor)

    def _disk(self, case: Case, tensor: EngineTensor) -> None:
        """Only short prefixes time writes: the rate is the same for long ones, and filling a tier for them is slow."""
        cap, writes = max(512 * MIB, case.nbytes * 3 // 2), case.shape[2] <= 4096
        self.results.coding[case] = coding = measure_coding(tensor.kv, case.is_fp8)
        for group in (groups := self._groups("disk", case)):
            with self._opened(group, case, tensor, lambda _: cap) as present:
                last, failed = {}, list[Contender]()
                for contender in present:
                    room = (
                        0
                        if not writes or contender is DEVICE
                        else cap * (coding.ratio if contender.module == OURS.module else 1)
                    )
                    with self._excusing(contender, case, tensor, failed):
                        for _ in range(max(1, math.ceil(room / case.nbytes))):
                            last[contender] = self._store(contender, tensor)[:2]
                for contender in self._turns(present, self._seconds / len(groups), 3 if len(groups) == 1 else 2):
                    if contender in failed:
                        continue
                    with self._excusing(contender, case, tensor, failed):
                        if writes:
                            *last[contender], _, seconds, used = self._store(contender, tensor)
                            self.results.add("write", case, contender.name, seconds)
                            if contender is not DEVICE:
                                self.results.add("write cpu", case, contender.name, used)
                        for path in ("cold", "warm") if contender is not DEVICE and case in CASES else ("cold",):
                            seconds, used = self._load(contender, tensor, *last[contender], cold=path == "cold")
                            self.results.add(path, case, contender.name, seconds)
                            if path == "cold" and contender is not DEVICE:
                                self.results.add("cpu", case, contender.name, used)
                for contender in present:
                    if writes and contender not in (DEVICE, *failed):
                        self.results.add("held", case, contender.name, 1 / self._call(contender, "tokens_per_byte"))

    def lookup(self, case: Case, tensor: EngineTensor) -> None:
        """Two more stores of tierkv's hold the same prompt among a thousand other blocks, and among a million."""
        sizes = {"thousand": 10**3, "million": 10**6}
        crowds = {replace(OURS, name=name, variant="roomy"): blocks for name, blocks in sizes.items()}
        group = [*self._groups("lookup", case)[0], *crowds]
        with self._opened(group, case, tensor, lambda c: GIB if c.module == "sglang" else 0) as present:
            for contender in present:
                if contender in crowds:
                    self._call(contender, "crowd", crowds[contender])
                self._call(contender, "store", 0)
            for contender in self._turns(present, self._seconds / 2, least=3):
                for path, packed in (("lookup", False), ("packed", True)):
                    self.results.add(path, case, contender.name, self._call(contender, "lookup", 0, packed))
