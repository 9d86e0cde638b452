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
def slow_device(folder: Path, nbytes: int, pids: Sequence[int]) -> Iterator[Path]:
    """Gives an empty folder on the device. Raises OSError if this machine cannot make one."""
    image, mount = folder / "slow.img", folder / "slow"
    with contextlib.ExitStack() as undo:
        undo.callback(image.unlink, missing_ok=True)
        _run("fallocate", "--length", nbytes + 2 * _BALLAST_BYTES, image)
        device = _run("losetup", "--find", "--show", "--direct-io=on", image)
        undo.callback(_run, "losetup", "--detach", device)
        _run("mkfs.ext4", "-q", "-E", "nodiscard,lazy_itable_init=0,lazy_journal_init=0", device)
        mount.mkdir()
        undo.callback(mount.rmdir)
        _run("mount", device, mount)
        undo.callback(_run, "umount", "--lazy", mount)
        (mount / BALLAST).write_bytes(bytes(_BALLAST_BYTES))
        (mount / "caches").mkdir()

        root = _GROUPS / "blkio" if (_GROUPS / "blkio").is_dir() else _GROUPS
        number, home = os.stat(device).st_rdev, _group_of(os.getpid(), root)
        (group := (root if root == _GROUPS else home) / f"tierkv-bench-{os.getpid()}").mkdir()
        undo.callback(group.rmdir)
        name, rule = ("io.max", "rbps=") if root == _GROUPS else ("blkio.throttle.read_bps_device", "")
        (group / name).write_text(f"{os.major(number)}:{os.minor(number)} {rule}{BYTES_PER_SECOND}")
        for pid in pids:
            (group / "cgroup.procs").write_text(str(pid))
            undo.callback(_move, pid, home)
        yield mount / "caches"


def _move(pid: int, group: Path) -> None:
    with contextlib.suppress(ProcessLookupError):
        (group / "cgroup.procs").write_text(str(pid))
