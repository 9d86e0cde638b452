"""An engine whose daemon's disk freezes and then dies. The disk is an ext4 in an image of the test's own."""

import os
import subprocess

import pytest

from tests.daemon.test_engines import Replica
from tests.paged.test_paged import TOKENS, Ranks
from tests.support.daemons import kill_daemon
from tests.torture.cuts import make_image, mounted
from tierkv import DiskError, ServiceError


def serve(engine, first):
    """New prompts, and an old one whose every page is checked. Returns that one's hits."""
    return [Ranks.save(engine, [name, *TOKENS[1:]]) or engine.load() for name in range(first, first + 20)]


@pytest.mark.slow
def test_an_engine_serves_while_the_disk_is_frozen_and_after_it_has_died(cpu, tmp_path):
    try:
        place = make_image(image := tmp_path / "disk.img", "64M")
    except OSError as error:
        pytest.skip(f"cannot mount an image: {error}")
    with mounted(image, place), Replica(cpu, place / "cache", disk="16MiB", timeout=20) as engine:
        assert place.stat().st_dev != tmp_path.stat().st_dev
        engine.save()
        engine.store.flush()
        subprocess.run(["fsfreeze", "--freeze", place], check=True)
        try:
            assert serve(engine, 100) == [48] * 20
        finally:
            subprocess.run(["fsfreeze", "--unfreeze", place], check=True)
        engine.store.flush()

        device = subprocess.check_output(["findmnt", "--noheadings", "--output", "SOURCE", place], text=True).strip()
        os.truncate(image, 4096)
        subprocess.run(["losetup", "--set-capacity", device], check=True)
        assert set(serve(engine, 200)) <= {0, 48}
        with pytest.raises((DiskError, ServiceError)):
            engine.store.flush(5)
        kill_daemon(place / "cache")
        assert set(serve(engine, 300)) <= {0, 48}
