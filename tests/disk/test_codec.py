import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tierkv.disk.codec import Codec, Geometry, Method
from tierkv.disk.record import DamageError, pack_record, unpack_record

KEY = bytes(range(16))
DTYPES = {1: torch.float8_e4m3fn, 2: torch.bfloat16, 4: torch.float32}


def floats(shape, seed=0):
    values = torch.randn(shape.items, generator=torch.Generator().manual_seed(seed))
    return values.to(DTYPES[shape.item_bytes]).view(torch.uint8).numpy()


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(
    st.builds(Geometry, st.integers(1, 5), st.integers(1, 40), st.integers(1, 70), st.sampled_from([1, 2, 4])),
    st.integers(0, 99),
    st.floats(0, 1),
)
def test_any_bytes_of_any_shape_come_back(shape, seed, noise):
    random, block = np.random.default_rng(seed), floats(shape, seed)
    spoilt = random.random(block.size) < noise**4
    block[spoilt] = random.integers(0, 256, spoilt.sum())
    record, out = pack_record(Codec(), KEY, block, shape), np.empty_like(block)
    unpack_record(Codec(), KEY, record, out)
    assert out.tobytes() == block.tobytes()


@pytest.mark.parametrize("item_bytes", DTYPES)
def test_floats_shrink_and_noise_is_kept_as_it_is(item_bytes):
    shape = Geometry(4, 64, 128, item_bytes)
    method, parts = Codec().encode(floats(shape), shape)
    assert (method, sum(part.size for part in parts) < 0.9 * shape.nbytes) == (Method.PLANES, True)
    noise = np.random.default_rng(0).integers(0, 256, shape.nbytes, np.uint8)
    assert Codec().encode(noise, shape)[0] is Method.RAW


def test_every_flipped_byte_and_every_cut_is_caught():
    shape, codec = Geometry(2, 16, 16, 2), Codec()
    record, out = pack_record(codec, KEY, floats(shape), shape), np.empty(shape.nbytes, np.uint8)
    for at in range(record.size):
        flipped = record.copy()
        flipped[at] ^= 1 << at % 8
        for spoilt in (flipped, record[:at]):
            with pytest.raises(DamageError):
                unpack_record(codec, KEY, spoilt, out)


def test_a_sound_record_of_another_block_is_refused():
    shape = Geometry(2, 16, 16, 2)
    record = pack_record(Codec(), KEY, floats(shape), shape)
    for key, nbytes in ((bytes(16), shape.nbytes), (KEY, shape.nbytes * 2)):
        with pytest.raises(DamageError, match="not the record of this block"):
            unpack_record(Codec(), key, record, np.empty(nbytes, np.uint8))
