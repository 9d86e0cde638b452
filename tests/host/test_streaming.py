import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.audit import audit_idle
from tests.support.waiting import wait_for
from tierkv import Attention, KVStore, Layout, Recurrent
from tierkv.core import copy, load, put
from tierkv.directory.storing import Storing
from tierkv.disk.batch import Batch
from tierkv.host import streaming
from tierkv.host.arena import HostArena
from tierkv.host.streaming import Cut

GUARD = 0x5A
LAYOUT = Layout("m", 2, 2, 32, block_tokens=16)
BLOCK = LAYOUT.block_bytes


@pytest.fixture(autouse=True)
def _small_copies_stream(monkeypatch):
    if not streaming.prepare():
        pytest.skip("this processor, or this torch, leaves copies to torch")
    monkeypatch.setattr(streaming, "LEAST_BYTES", 1)
    monkeypatch.setattr(load, "LEAST_BYTES", 1)
    monkeypatch.setattr(put, "_FIRST_BYTES", BLOCK)
    for module in (put, load):
        monkeypatch.setattr(module, "BATCH_BYTES", 3 * BLOCK)


def noise(*shape, seed=0):
    return torch.randint(-(2**15), 2**15, shape, dtype=torch.int16, generator=torch.Generator().manual_seed(seed))


def kv(blocks, seed=0):
    return noise(2, 2, 16 * blocks, 2, 32, seed=seed).view(torch.bfloat16)


def same(found, wanted):
    return torch.equal(found.view(torch.int16), wanted.view(torch.int16))


VIEWS = {
    "whole": lambda t: Cut(t, 0, 0, 1),
    "blocks inside layers": lambda t: Cut(t, 2, 0, 3),
    "from a later place": lambda t: Cut(t, 2, 1, 4),
    "every other row": lambda t: Cut(t[:, ::2], 0, 1, 2),
    "part of each run": lambda t: Cut(t[:, :, :, 32:608], 1, 0, 1),
    "axes of one": lambda t: Cut(t[:, 1:2, :, None], 0, 0, 1),
    "one block": lambda t: Cut(t, 0, 0, 5),
}


def blocks_of(cut):
    tensor, axis, start, size = cut
    return tensor.narrow(axis, start, tensor.shape[axis] - start).split(size, axis)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_streamed_copy_moves_its_own_bytes_and_no_others(view):
    source = view(noise(5, 7, 9, 1024))
    blocks = blocks_of(source)
    size = blocks[0].nbytes
    offsets = [(size + 64) * place + 64 for place in reversed(range(len(blocks)))]
    arena, expected = (HostArena(offsets[0] + size + 64).tensor.fill_(GUARD) for _ in range(2))
    for offset, block in zip(offsets, blocks, strict=True):
        expected[offset : offset + size] = block.contiguous().view(-1).view(torch.uint8)
    assert streaming.stream(arena, offsets, source, into_arena=True)
    assert torch.equal(arena, expected)

    target, expected = noise(5, 7, 9, 1024, seed=1), noise(5, 7, 9, 1024, seed=1)
    for there, block in zip(blocks_of(view(expected)), blocks, strict=True):
        there.copy_(block)
    assert streaming.stream(arena, offsets, view(target), into_arena=False)
    assert (torch.equal(target, expected), target._version) == (True, 1)


@pytest.mark.parametrize(("offsets", "start"), [([0, 0, 0], 0), ([0, 4160], 0), ([-64, 4096], 0), ([0], 2), ([0], -1)])
def test_blocks_outside_the_arena_or_the_tensor_are_refused(offsets, start):
    with pytest.raises(IndexError):
        streaming.stream(HostArena(8192).tensor, offsets, Cut(noise(2, 2048), 0, start, 1), into_arena=True)


def test_the_caller_does_its_errand_once_and_hears_of_its_error_after_the_copy():
    arena, source, threads = HostArena(2**20).tensor, noise(2**19), []

    def errand():
        threads.append(threading.current_thread())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        streaming.stream(arena, [0], Cut(source, 0, 0, len(source)), True, errand)
    assert (threads, same(arena, source)) == ([threading.current_thread()], True)


@pytest.mark.parametrize("compiled", [True, False])
def test_a_store_gives_the_same_kv_whatever_the_tensors_strides_and_alignment(cpu, monkeypatch, compiled):
    def tensors():
        yield torch.zeros_like(kv(8))
        yield torch.zeros(kv(8).numel() + 1, dtype=torch.bfloat16)[1:].view(kv(8).shape)
        yield torch.zeros(2, 2, 2, 128, 32, dtype=torch.bfloat16).transpose(2, 3)
        yield torch.zeros(2, 2, 131, 2, 32, dtype=torch.bfloat16)[:, :, 3:]

    if not compiled:
        monkeypatch.setattr(streaming, "prepare", lambda: None)
    store = cpu.open(LAYOUT, host=11 * BLOCK)
    for number, (source, out) in enumerate(itertools.product(tensors(), [None, *tensors()])):
        tokens = [number, *range(127)]
        assert store.put(tokens, source.copy_(kv(8, number))) == 128
        with torch.inference_mode(number % 2 == 1):
            assert same(store.get(tokens, out=out), kv(8, number))


def test_a_prefix_larger_than_memory_streams_through_to_the_disk(cpu, tmp_path):
    store = cpu.open(LAYOUT, tmp_path, host=5 * BLOCK)
    assert store.put(range(640), kv(40)) == 640
    assert same(store.get(range(640)), kv(40))


def test_a_load_from_disk_leaves_the_other_cores_to_the_decoders(cpu, tmp_path, monkeypatch):
    store = cpu.open(LAYOUT, tmp_path, host=2 * BLOCK)
    store.put(range(32), kv(2))
    store.demote(range(32))
    store.flush()
    store.get(range(16))
    (run, thread_self), teams = streaming.prepare(), []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(streaming, "prepare", lambda: (lambda job, n: (teams.append(n), run(job, n)), thread_self))
    read = Batch.read
    monkeypatch.setattr(Batch, "read", lambda *given, **options: wait_for(lambda: teams) or read(*given, **options))
    assert same(store.get(range(32)), kv(2))
    assert teams[0] == 1


def test_windows_and_states_stream(cpu):
    window = Attention(layers=2, kv_heads=2, head_dim=32, block_tokens=16, window=33)
    state = Recurrent(layers=2, width=1024, block_tokens=16)
    store = cpu.open(Layout("m", groups=[window, state]), host="1MiB")
    snapshot = noise(*state.shape(1)).view(torch.bfloat16)
    store.put(range(128), [kv(8), {128: snapshot}])
    found = store.get(range(128))
    assert (same(found[0], kv(8)[:, :, -32:]), same(found[1][128], snapshot)) == (True, True)


def test_room_taken_ahead_is_given_back_when_a_put_is_cut_short(cpu, monkeypatch):
    def interrupted(*arguments):
        streaming.stream(*arguments)
        raise KeyboardInterrupt

    store = cpu.open(LAYOUT, host=16 * BLOCK)
    begun, begin = [], Storing.begin
    monkeypatch.setattr(Storing, "begin", lambda *arguments: begun.append(batch := begin(*arguments)) or batch)
    monkeypatch.setattr(copy, "stream", interrupted)
    with pytest.raises(KeyboardInterrupt):
        store.put(range(128), kv(8))
    audit_idle(store)
    assert (list(map(len, begun)), store.stats().tiers["host"].blocks) == ([1, 6], 0)


def test_a_whole_load_keeps_its_pages_from_a_deletion(cpu, monkeypatch):
    store = cpu.open(LAYOUT, host=8 * BLOCK)
    store.put(range(128), kv(8))
    deleted = []

    def delete_first(*arguments, **options):
        deleted.append(store.delete(everything=True))
        return streaming.stream(*arguments, **options)

    monkeypatch.setattr(load, "stream", delete_first)
    assert same(store.get(range(128)), kv(8))
    assert (deleted, store.stats().tiers["host"].blocks) == ([8], 0)


def test_a_devices_tensors_go_through_its_streams(late):
    store = late.open(LAYOUT, host=8 * BLOCK)
    store.put(range(128), late.to_device(kv(8)))
    assert same(late.to_host(store.get(range(128), out=late.to_device(kv(8, seed=1)))), kv(8))
    assert same(store.get(range(128), out=kv(8, seed=2)), kv(8))


def test_threads_can_stream_at_once():
    def round_trip(seed):
        store.put(tokens := [seed, *range(127)], kv(8, seed))
        return same(store.get(tokens), kv(8, seed))

    with KVStore(LAYOUT, host=96 * BLOCK) as store, ThreadPoolExecutor(3) as threads:
        assert all(threads.map(round_trip, range(12)))
