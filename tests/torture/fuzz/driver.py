"""Runs a target under atheris, in a child. Only tierkv's own errors may come out, and within the caps."""

import logging
import os
import random
import re
import resource
import sys
import time
import traceback
import types
from collections import Counter
from pathlib import Path

import atheris

from tests.torture.children import BrokenError, Child
from tests.torture.fuzz import TARGETS
from tierkv import Error

CPU_SECONDS, HANG_SECONDS, MEMORY_MIB, LONGEST = 3, 50, 1024, 16384
_SHORT_SHARE = 100
_VALUE = re.compile(rb'"[^"\n]*"(?!:)|-?\d[\d.]*|true|false|null|\[[^\[\]]*\]|\{[^{}]*\}')
_AWKWARD = [
    *rb'null true false 0 1 -1 0.5 1e308 1e999 -1e999 1e-320 NaN nan inf 256 65536 4294967295 4294967296 ""'.split(),
    *rb'9223372036854775808 16777216 [] {} [[]] [null] ["a"] {"a":1} {a=1} "a" "\ud800" "\u0000" "1e999GiB"'.split(),
    *rb'"0001-01-01T00:00:00+23:00" "9999-12-31T23:59:59-23:00" "0001-01-01T00:00:00" 1979-05-27T07:32:00Z'.split(),
    b"9" * 400,
    b"9" * 5000,
    b'"' + b"9" * 5000 + b'"',
    b"[" * 2000 + b"]" * 2000,
    '"²٣İ"'.encode(),
]


def _mutate(data, most, seed):
    """A change of bytes seldom turns one value into another of a different type, so some changes do just that."""
    choose = random.Random(seed)
    if choose.random() < 0.4 and (values := list(_VALUE.finditer(data))):
        value = choose.choice(values)
        other = choose.choice(_AWKWARD) if choose.random() < 0.8 else choose.choice(values)[0]
        return (data[: value.start()] + other + data[value.end() :])[:most]
    return atheris.Mutate(data, most)


def _instrument(prefixes):
    for prefix in prefixes:
        assert prefix in sys.modules, f"the target does not use {prefix}"
    for name, module in list(sys.modules.items()):
        if name.startswith(prefixes):
            owners = [module, *(kind for kind in vars(module).values() if isinstance(kind, type))]
            members = (getattr(member, "__func__", member) for owner in owners for member in vars(owner).values())
            for function in dict.fromkeys(member for member in members if isinstance(member, types.FunctionType)):
                if function.__code__.co_filename == module.__file__:
                    # atheris leaks the result of a comparison that it traces, and fenced arrays are scarce.
                    function.__code__ = atheris.patch_code(function.__code__, not name.startswith("tierkv.disk"))


def _fuzz(send, name, runs, seed, folder):
    target, _, modules = TARGETS[name]
    logging.disable()
    seeds, attempt = target(folder)
    (corpus := folder / "corpus").mkdir()
    for number, data in enumerate(seeds):
        attempt(data)  # A seed is sound, so here even an error of ours is a failure.
        (corpus / str(number)).write_bytes(data)
    figures, seen = Counter(inputs=0), set()

    def one(data):
        start = time.process_time()
        try:
            try:
                attempt(data)
            except Error:
                figures["refused"] += 1
            assert time.process_time() - start < CPU_SECONDS, "it took too long"
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (place := (type(error), frame.filename, frame.lineno)) not in seen:
                seen.add(place)
                send(f"The input {data!r:.600} raised:\n{''.join(traceback.format_exception(error, limit=-4))[-1500:]}")
        figures["inputs"] += 1
        if figures["inputs"] == runs + len(seeds):
            send(figures)

    _instrument(tuple(modules.split()))
    data_bytes = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + MEMORY_MIB * 2**20,) * 2)
    flags = {"atheris_runs": runs + len(seeds) + 1, "seed": seed, "timeout": HANG_SECONDS, "max_len": LONGEST}
    flags |= {"rss_limit_mb": 0, "artifact_prefix": f"{folder}/", "verbosity": 0, "reload": 0, "len_control": 0}
    atheris.Setup(
        [name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())], one, custom_mutator=_mutate
    )
    try:
        atheris.Fuzz()
    except SystemExit as end:
        os._exit(end.code)


def trial(name, short, choose, folder, number):
    runs = TARGETS[name][1] // (_SHORT_SHARE if short else 1)
    child = Child(_fuzz, name, runs, choose.randrange(1, 2**31), folder, seconds=3600)
    told = list(child.messages())
    findings = [finding for finding in told if isinstance(finding, str)]
    try:
        child.check()
    except BrokenError as error:
        inputs = [path.read_bytes() for kind in ("crash", "timeout", "oom") for path in folder.glob(f"{kind}-*")]
        findings.append(f"{error}\nThe input: {inputs!r:.2000}")
    if findings:
        raise BrokenError("\n".join(findings))
    return told[0]
