"""The late device must catch each ordering bug when it is planted in the shipped code."""

import pytest
import torch

from tests.support.kv import BLOCK, LAYOUT, assert_same, kv_for, load, sequence
from tests.support.rigs import LateRig
from tierkv.core.device import DeviceJobs
from tierkv.directory.tier import Move
from tierkv.gpu.mover import Mover

SEEDS = range(20)


def spill_and_reload(seed):
    """Says whether any read gave wrong KV, with a GPU tier that the sequences outgrow or with none."""
    return any(reads_wrong(LateRig(seed), gpu) for gpu in (4 * BLOCK, 0))


def reads_wrong(rig, gpu):
    store = rig.open(LAYOUT, gpu=gpu, host=14 * BLOCK)
    sequences = [sequence(name, 3 + 4 * (name % 2)) for name in range(4)]
    try:
        for i in range(8):
            store.put(sequences[i % 4], rig.to_device(kv_for(sequences[i % 4])))
            load(store, sequences[i % 4])
            read = sequences[(i - 1) % 4]
            found = rig.to_host(store.get(read, out=rig.to_device(torch.zeros_like(kv_for(read)))))
            assert_same(found, kv_for(read[: found.shape[2]]))
    except AssertionError as error:
        return "wrong KV" in str(error)
    finally:
        store.close()
    return False


def without_waiting(monkeypatch, direction):
    real = Mover._wait_for_compute
    monkeypatch.setattr(Mover, "check_round_trip", lambda self, timeout: None)  # It would refuse to start.
    monkeypatch.setattr(
        Mover, "_wait_for_compute", lambda self, stream: stream == getattr(self, direction) or real(self, stream)
    )


def freeing_at_once(monkeypatch, source_tier):
    """The source of each move out of a tier is freed as soon as its copy is queued."""
    real = DeviceJobs.start_copies

    def start_copies(self, moves):
        real(self, moves)
        for i, move in enumerate(moves):
            if move.source.name == source_tier:
                moves[i] = free_the_source(self._core.directory.placement, move)

    monkeypatch.setattr(DeviceJobs, "start_copies", start_copies)


def free_the_source(placement, move):
    placement.index.where[move.block] &= ~move.source.bit
    placement.unlease(move.source, move.block)
    return Move(move.block, None, move.target)


def publishing_at_once(monkeypatch):
    """Blocks on their way from the caller's tensor to host pages can be found as soon as their copy is queued."""
    real = DeviceJobs.watch

    def watch(self, job, ending, staged_bytes=0):
        real(self, job, ending, staged_bytes)
        if staged_bytes and job.stream == self.mover._down:
            ending(True)

    monkeypatch.setattr(DeviceJobs, "watch", watch)


BUGS = {
    "a store does not wait for compute": lambda patch: without_waiting(patch, "_down"),
    "a load does not wait for compute": lambda patch: without_waiting(patch, "_up"),
    "a GPU page is reused early": lambda patch: freeing_at_once(patch, "gpu"),
    "a host slot is read early": publishing_at_once,
    "a host slot is reused early": lambda patch: freeing_at_once(patch, "host"),
}


def test_the_shipped_code_reads_right_under_every_seed():
    assert [seed for seed in SEEDS if spill_and_reload(seed)] == []


@pytest.mark.parametrize("bug", BUGS)
def test_a_planted_bug_gives_wrong_kv_under_most_seeds(monkeypatch, bug):
    BUGS[bug](monkeypatch)
    caught = sum(map(spill_and_reload, SEEDS))
    print(f"{bug}: caught under {caught} of {len(SEEDS)} seeds")
    assert caught >= 0.75 * len(SEEDS)
