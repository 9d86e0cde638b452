"""The vector loops of the Rice codec against the portable ones."""

import os
import subprocess
import sys

import numpy as np
import pytest

from tests.disk.test_codec import floats
from tierkv.disk import rice, rice_decoder, rice_vector
from tierkv.disk.codec import SLACK, Geometry
from tierkv.disk.targets import whole

needs_vectors = pytest.mark.skipif(not rice_vector.CAN_WRITE, reason="this processor has only the portable loops")
SHAPES = [Geometry(*shape, 2) for shape in [(3, 64, 192), (1, 16, 4608), (2, 17, 512), (2, 40, 136), (1, 16, 32)]]


def encode(words, shape, vector):
    out = np.zeros(shape.nbytes + SLACK, np.uint8)
    return out[: rice.encode(words, shape.rows, shape.width, out, vector)]


def decode(payload, shape, vector):
    out = np.zeros(shape.nbytes, np.uint8)
    return rice_decoder.decode(payload, (shape.rows, shape.width, shape.items), whole(out), vector) and out.tobytes()


@needs_vectors
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_both_write_the_same_bytes_and_read_them_back(shape):
    random, coded = np.random.default_rng(0), 0
    for seed in range(40):
        words = floats(shape, seed).view(np.uint16)
        odd = random.random(words.size) < random.choice([0, 0.001, 0.01])
        words[odd] = random.integers(2**16, size=odd.sum())
        start = random.integers(words.size - 64)  # Long codes side by side, which do not fit one step.
        words[start : start + 64] = (words[start : start + 64] & 0x807F) | (128 - random.integers(10, 14)) << 7
        payload = encode(words, shape, vector=True)
        assert payload.tobytes() == encode(words, shape, vector=False).tobytes()
        if payload.size:
            assert decode(payload, shape, True) == decode(payload, shape, False) == words.tobytes()
            coded += 1
    assert coded > 10 or shape.items < 1024


@needs_vectors
@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_both_make_the_same_of_a_damaged_payload(shape):
    random, sound, taken = np.random.default_rng(0), encode(floats(shape).view(np.uint16), shape, True), 0
    for _ in range(1500):
        payload, at = sound.copy(), random.integers(shape.items, sound.size)
        part = payload[at : at + random.choice([1, 2, 9, 100])]
        if random.random() < 0.7:  # The same count of ones, with gaps between them that no encoder writes.
            part[:] = np.packbits(np.sort(np.unpackbits(part)))
        else:
            part[:] = random.integers(256, size=part.size)
        outcome = decode(payload, shape, vector=True)
        assert outcome == decode(payload, shape, vector=False)
        taken += bool(outcome)
    assert 500 < taken < 1450


@pytest.mark.slow
def test_a_processor_without_the_features_runs_the_portable_loops(tmp_path):
    program = (
        "import sys, torch; from tierkv import KVStore, Layout; from tierkv.disk import rice_vector, survey\n"
        "kv = torch.randn(8, 2, 128, 4, 128).bfloat16()\n"
        "with KVStore(Layout('m', 8, 4, 128), sys.argv[1], host=0) as store:\n"
        "    store.put(range(128), kv); store.flush()\n"
        "    same = torch.equal(store.get(range(128)), kv)\n"
        "    print(rice_vector.CAN_WRITE, same, kv.nbytes / store.stats().tiers['disk'].used_bytes > 1.45)"
    )
    generic = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path / "numba")}
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "cache"], env=os.environ | generic)
    assert printed.split() == [b"False", b"True", b"True"]
