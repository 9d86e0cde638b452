"""A slower device: a file system in an image of our own, whose reads the kernel limits for the contenders alone.

It needs root. The limit is in the block layer, so it holds direct reads, buffered ones and mapped files alike.
"""

import contextlib
import os
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path

BYTES_PER_SECOND = 10**9
BALLAST = "ballast"  # A file whose reading uses up the burst that the kernel allows after a pause.
_BALLAST_BYTES = 2**28
_GROUPS = Path("/sys/fs/cgroup")


def _run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise OSError(f"{command[0]}: {done.stderr.strip()}")
    return done.stdout.strip()


def _group_of(pid: int, root: Path) -> Path:
    groups = (line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines())
    wanted = "" if root == _GROUPS else root.name
    return root / next(path for _, controller, path in groups if controller == wanted).lstrip("/")


@contextlib.contextmanager
def drive_image(mount: Path, nbytes: int) -> Iterator[Path]:
    """Mounts an empty file system. Raises OSError if this machine cannot."""
    image = mount.with_suffix(".img")
    with contextlib.ExitStack() as undo:
        undo.callback(image.unlink, missing_ok=True)
        _run("fallocate", "--length", nbytes, image)
        device = _run("losetup", "--find", "--show", "--direct-io=on", image)
        undo.callback(_run, "losetup", "--detach", device)
        _run("mkfs.ext4", "-q", "-b", 4096, "-E", "nodiscard,lazy_itable_init=0,lazy_journal_init=0", device)
        mount.mkdir()
        undo.callback(mount.rmdir)
        _run("mount", device, mount)
        undo.callback(_run, "umount", "--lazy", mount)
        yield mount


class Throttle(contextlib.ExitStack):
    """A control group that has some processes until it is closed."""

    def __init__(self, pids: Sequence[int]) -> None:
        super().__init__()
        root = _GROUPS / "blkio" if (_GROUPS / "blkio").is_dir() else _GROUPS
        self._is_unified, home = root == _GROUPS, _group_of(os.getpid(), root)
        self._group = (root if self._is_unified else home) / f"tierkv-bench-{os.getpid()}"
        self._group.mkdir()
        self.callback(self._group.rmdir)
        for pid in pids:
            _move(pid, self._group)
            self.callback(_move, pid, home)

    def limit(self, mount: Path, bytes_per_second: int, writes: bool = False) -> None:
        number = mount.stat().st_dev
        for way in ("read", "write")[: 1 + writes]:
            name, rule = ("io.max", f"{way[0]}bps=") if self._is_unified else (f"blkio.throttle.{way}_bps_device", "")
            (self._group / name).write_text(f"{os.major(number)}:{os.minor(number)} {rule}{bytes_per_second}")


@contextlib.contextmanager
def slow_device(folder: Path, nbytes: int, pids: Sequence[int]) -> Iterator[Path]:
    """Gives an empty folder on the device. Raises OSError if this machine cannot make one."""
    with drive_image(folder / "slow", nbytes + 2 * _BALLAST_BYTES) as mount:
        (mount / BALLAST).write_bytes(bytes(_BALLAST_BYTES))
        (mount / "caches").mkdir()
        with Throttle(pids) as throttle:
            throttle.limit(mount, BYTES_PER_SECOND)
            yield mount / "caches"


def _move(pid: int, group: Path) -> None:
    with contextlib.suppress(ProcessLookupError):
        (group / "cgroup.procs").write_text(str(pid))
