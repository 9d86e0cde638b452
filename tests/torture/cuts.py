"""Power cuts: an ext4 in an image of the trial's own is shut down under a busy store, and loses all that is not synced.

The store does what it does for `kills`, with a full tier or with a cap of terabytes, on one drive or two.
"""

import contextlib
import fcntl
import os
import struct
import subprocess
import time
from collections import Counter
from functools import reduce

from tests.torture.children import BrokenError, Child, in_child
from tests.torture.folders import SORTS
from tests.torture.kills import Promises, check, live, tight_cap

_SHUTDOWN, _FLUSH_JOURNAL, _FLUSH_NOTHING = 0x8004587D, 1, 2


def _run(*command):
    return subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True).stdout.strip()


@contextlib.contextmanager
def mounted(image, place):
    """On a loop device of its own each time, so that nothing of the last mount is used again."""
    device = _run("losetup", "--find", "--show", image)
    try:
        _run("mount", device, place)
        try:
            yield
        finally:
            _run("umount", "--lazy", place)
    finally:
        _run("losetup", "--detach", device)


def make_image(image, size):
    """Raises OSError where this user or machine cannot mount one."""
    (place := image.with_suffix(".mount")).mkdir()
    try:
        _run("truncate", "--size", size, image)
        _run("mkfs.ext4", "-q", "-b", 4096, "-E", "lazy_itable_init=0,lazy_journal_init=0", image)
        with mounted(image, place):
            return place
    except subprocess.CalledProcessError as error:
        raise OSError(error.stderr.strip()) from None


def _write_some_back(place, choose):
    """As the kernel may at any time, and in any order."""
    for path in place.glob("*/*.mdb"):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            start = choose.choice([0, choose.randrange(path.stat().st_size + 1)])
            os.posix_fadvise(file.fileno(), start, choose.choice([8192, 2**16, 2**20]), os.POSIX_FADV_DONTNEED)


def _cut(place, choose):
    descriptor = os.open(place, os.O_RDONLY)
    try:
        assert os.fstat(descriptor).st_dev != place.parent.stat().st_dev, "this is not the trial's own file system"
        fcntl.ioctl(descriptor, _SHUTDOWN, struct.pack("I", choose.choice([_FLUSH_JOURNAL, _FLUSH_NOTHING])))
    finally:
        os.close(descriptor)


def _held_throughout(first, second):
    """The cut came at some time between the two."""
    pinned = {name: first.pinned[name] + second.pinned[name] for name in first.pinned.keys() & second.pinned.keys()}
    return Promises(
        first.flushed & second.flushed, first.deleted & second.deleted, pinned, first.unpinned & second.unpinned
    )


def trial(choose, folder, number, lives):
    try:
        place = make_image(image := folder / "disk.img", "160M")
    except OSError:
        return Counter(skipped_for_want_of_root=lives)
    sort, tight, drives = SORTS[number % len(SORTS)], number // len(SORTS) % 2 == number % 2, 1 + (number % 3 == 0)
    paths, promises, figures = [place / f"cache-{drive}" for drive in range(drives)], Promises(), Counter()
    for _ in range(lives):
        settings = {"disk": drives * tight_cap(sort, choose) if tight else "8TB"}
        settings |= {"write": choose.choice(["behind", "behind", "on_eviction"])}
        if tight:
            promises.flushed.clear()
        with mounted(image, place):
            child = Child(live, sort, paths, settings, tight, promises, choose)
            last, around = choose.randrange(60), []
            for step, told in enumerate(child.messages()):
                around += [told] * (step >= last)
                if step == last:
                    time.sleep(choose.random() * 0.01)
                    _write_some_back(place, choose)
                    _cut(place, choose)
                    child.kill()
            with contextlib.suppress(BrokenError) if around else contextlib.nullcontext():
                child.check()  # It may have met the dead file system before the signal.
        promises = reduce(_held_throughout, around)
        with mounted(image, place):
            in_child(check, sort, paths, settings, promises, choose.random() < 0.5)
        figures.update(cuts=1, of_a_full_tier=tight, promises_checked=sum(map(len, vars(promises).values())))
    return figures
