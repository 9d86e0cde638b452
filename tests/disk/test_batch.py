"""The compiled read of a batch, against its twin in Python and on damaged records."""

import threading

import numpy as np
import pytest
import torch
from xxhash import xxh3_128_digest

from tests.disk.test_codec import floats
from tierkv.disk import batch as batches
from tierkv.disk.batch import DELIVERED, PENDING, READ, Batch, Gate
from tierkv.disk.codec import Codec, Geometry
from tierkv.disk.lmdb_pages import HEADER
from tierkv.disk.pieces import PIECE_BYTES
from tierkv.disk.record import HEADER_BYTES, DamageError, Entry, pack_record, unpack_record
from tierkv.disk.sealing import Seals
from tierkv.disk.shard import Shard
from tierkv.disk.targets import Target
from tierkv.disk.workers import Scratch
from tierkv.keys import Kind

KEY, GUARD = bytes(range(16)), 0xA5
RICE = Geometry(5, 64, 1032, 2)  # Its record has a gap among the low bytes.
SHAPES = {
    "in the tree": Geometry(2, 16, 16, 2),
    "one piece": Geometry(3, 64, 192, 2),
    "two pieces": RICE,
    "a gap among the codes": Geometry(7, 64, 512, 2),
    "many pieces": Geometry(16, 64, 1024, 2),
    "wider than a run": Geometry(1, 16, 9000, 2),
    "raw": Geometry(9, 64, 1024, 1),
    **{f"raw, a piece {over:+}": Geometry(1, 1, PIECE_BYTES - HEADER_BYTES + over, 1) for over in (-2, 0, 2)},
}


@pytest.fixture
def shard(tmp_path):
    shard = Shard(tmp_path / "file", 2**30, Seals())
    return shard


def located(shard, records):
    entries = [Entry(KEY, b"", Kind("m", "", 2**24, True), 4, False, 1.0, record.size) for record in records]
    return shard.locate(shard.add(list(zip(entries, records, strict=True))))


class Scattered:
    """Room for a block in runs that lie in reverse order, with bytes between them that no one may touch."""

    def __init__(self, nbytes, run, skew=0):
        self.nbytes, self.run, count = nbytes, run, -(-nbytes // run)
        self.memory = Scratch()(count * (run + 64) + 128)
        self.memory[:] = GUARD
        self.offsets = np.arange(count)[::-1] * (run + 64)
        self.target = Target(self.memory.ctypes.data + 64 + skew, run, self.offsets)
        self.places = (self.offsets[:, None] + 64 + skew + np.arange(run)).ravel()[:nbytes]

    def contents(self):
        assert (np.delete(self.memory, self.places) == GUARD).all(), "a write outside the block"
        return self.memory[self.places].tobytes()


def left_over(batch, where, nbytes, **options):
    scratch = Scratch()(where.room_for(nbytes + HEADER_BYTES))
    return [(row, scratch[HEADER:][: max(length, 0)].copy()) for row, length in batch.read(where, scratch, **options)]


@pytest.mark.parametrize("vector", [True, False])
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_block_reaches_both_its_targets_whatever_their_runs(shard, shape, vector):
    block = floats(shape)
    where = located(shard, [pack_record(Codec(), KEY, block, shape)] * 4)
    ways = [(block.size, 0), (128, 0), (4096, 2), (2050, 16), (65536, 1), (70, 0)]
    pairs = [(ways[0], ways[1]), (ways[2], ways[3]), (None, ways[4]), (ways[5], None)]
    rooms = [[way and Scattered(block.size, *way) for way in pair] for pair in pairs]
    batch = Batch([(KEY, block.size, *(room and room.target for room in pair)) for pair in rooms], Gate())
    assert left_over(batch, where, block.size, vector=vector) == []
    assert batch.status.tolist() == [DELIVERED, DELIVERED, DELIVERED, READ]
    assert {room.contents() for pair in rooms for room in pair if room} == {block.tobytes()}


def spoilt(record, random, mend):
    record = record[: random.choice([record.size] * 7 + [random.integers(1, record.size)])].copy()
    start = random.choice([16, min(record.size - 1, HEADER_BYTES + RICE.items)])
    span = 32 if start == 16 else record.size
    for at in random.integers(start, start + span, random.choice([1, 1, 4])) % record.size:
        record[at : at + random.choice([1, 1, 1, 40])] = random.choice([0, 255, record[at] ^ 1 << random.integers(8)])
    if mend and record.size >= 16:
        record.data[:16] = xxh3_128_digest(record.data[16:])
    return record


@pytest.mark.parametrize("mend", [False, True], ids=["as it is", "with a mended checksum"])
def test_the_loop_and_its_twin_take_the_same_damaged_records_for_the_same_blocks(shard, mend):
    random, block = np.random.default_rng(0), floats(RICE)
    sound = pack_record(Codec(), KEY, block, RICE)
    records = [spoilt(sound, random, mend) for _ in range(150)]
    records = [record for record in records if not np.array_equal(record, sound)]
    outs, back = np.zeros((len(records), block.size), np.uint8), np.empty_like(block)
    batch = Batch([(KEY, block.size, Target(out.ctypes.data, out.size), None) for out in outs], Gate())
    refused, portable = dict(left_over(batch, located(shard, records), block.size)), Codec()
    portable.vector = False
    for row, record in enumerate(records):
        try:
            unpack_record(portable, KEY, record, back)
        except DamageError:
            assert (row in refused, batch.status[row]) == (True, PENDING)
        else:
            assert (row in refused, outs[row].tobytes()) == (False, back.tobytes())
    assert 60 < len(refused) < len(records) if mend else len(refused) == len(records)
    assert mend or not outs.any(), "a record was decoded before it was checked"


@pytest.mark.parametrize("why", ["another codec", "no hash in the wheel", "another key", "another size"])
def test_what_the_loop_cannot_do_goes_whole_to_the_twin(shard, monkeypatch, why):
    block = floats(RICE, dtype=torch.float16 if why == "another codec" else None)
    record, room = pack_record(Codec(), KEY, block, RICE), Scattered(block.size, 4096)
    if why == "no hash in the wheel":
        monkeypatch.setattr(batches.xxhash, "_xxhash", None)
        monkeypatch.setattr(batches, "_hash_functions", batches._hash_functions.__wrapped__)
    key, nbytes = KEY[::-1] if why == "another key" else KEY, block.size - 2 * (why == "another size")
    batch = Batch([(key, nbytes, None, room.target)], Gate())
    ((row, given),) = left_over(batch, located(shard, [record]), block.size)
    assert (row, given.tobytes(), set(room.contents())) == (0, record.tobytes(), {GUARD})
    batch.deliver(0, block[:nbytes])
    assert (batch.status[0], room.contents()[:nbytes]) == (DELIVERED, block[:nbytes].tobytes())


def test_a_shut_gate_keeps_out_the_loop_and_its_twin_but_the_host_pages_are_filled(shard):
    block, gate = floats(RICE), Gate()
    host, caller = Scattered(block.size, 4096), Scattered(block.size, 4096)
    batch = Batch([(KEY, block.size, host.target, caller.target)], gate)
    gate.shut()
    assert left_over(batch, located(shard, [pack_record(Codec(), KEY, block, RICE)]), block.size) == []
    assert (batch.status[0], host.contents()) == (READ, block.tobytes())
    batch.deliver(0, block)
    assert (batch.status[0], set(caller.contents())) == (READ, {GUARD})


def test_shutting_a_gate_waits_for_the_worker_inside():
    gate = Gate()
    gate.word[0] += 1
    (shutting := threading.Thread(target=gate.shut)).start()
    while gate.word[0] == 1:
        shutting.join(0.01)
    shutting.join(0.05)
    assert shutting.is_alive()
    gate.word[0] -= 1
    shutting.join()


def test_threads_share_the_rows_of_a_batch_and_each_row_is_done_once(shard):
    shape = SHAPES["one piece"]
    blocks = [floats(shape, seed) for seed in range(40)]
    where, outs = located(shard, [pack_record(Codec(), KEY, b, shape) for b in blocks]), np.zeros_like(blocks)
    batch = Batch([(KEY, out.size, Target(out.ctypes.data, out.size), None) for out in outs], Gate())
    threads = [threading.Thread(target=left_over, args=(batch, where, shape.nbytes)) for _ in range(6)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert (set(batch.status), list(batch.take_rest()), np.array_equal(outs, blocks)) == ({READ}, [], True)
