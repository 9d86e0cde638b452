import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tierkv import Layout
from tierkv.disk.codec import SLACK, Codec, Geometry, Method
from tierkv.disk.record import DamageError, pack_record, unpack_record
from tierkv.disk.survey import survey

KEY = bytes(range(16))
DTYPES = {1: torch.float8_e4m3fn, 2: torch.bfloat16, 4: torch.float32}


def floats(shape, seed=0, dtype=None):
    values = torch.randn(shape.items, generator=torch.Generator().manual_seed(seed))
    return values.to(dtype or DTYPES[shape.item_bytes]).view(torch.uint8).numpy()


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
    (codec := Codec()).choice = "small"
    record, out = pack_record(codec, KEY, block, shape), np.empty_like(block)
    unpack_record(Codec(), KEY, record, out)
    assert out.tobytes() == block.tobytes()


def encode(block, shape, choice="auto"):
    codec, out = Codec(), np.empty(shape.nbytes + SLACK, np.uint8)
    codec.choice = choice
    method, length = codec.encode(block, shape, out)
    return method, out[:length]


@pytest.mark.parametrize(
    ("dtype", "methods", "ratio"),
    [
        (torch.bfloat16, "RICE RICE RICE RAW", 1.48),
        (torch.float16, "PLANES PLANES RAW RAW", 1.05),
        (torch.float32, "PLANES PLANES RAW RAW", 1.1),
        (torch.float8_e4m3fn, "PLANES RAW RAW RAW", 1.1),
    ],
)
def test_floats_shrink_as_the_setting_says_and_noise_is_kept_as_it_is(dtype, methods, ratio):
    shape = Geometry(4, 64, 128, dtype.itemsize)
    block = floats(shape, dtype=dtype)
    assert [encode(block, shape, choice)[0].name for choice in ("small", "auto", "fast", "none")] == methods.split()
    assert shape.nbytes / encode(block, shape, "small")[1].size > ratio
    noise = np.random.default_rng(0).integers(0, 256, shape.nbytes, np.uint8)
    assert encode(noise, shape, "small")[0] is Method.RAW


@pytest.mark.parametrize("shape", [(1, 16, 8), (3, 17, 200), (2, 300, 24), (1, 16, 4104), (1, 16, 9000), (5, 64, 64)])
def test_the_rice_code_keeps_outliers_and_stays_inside_its_buffers(shape):
    shape, random = Geometry(*shape, 2), np.random.default_rng(0)
    for share in (0, 0.002, 0.02, 0.2, 1):
        words = floats(shape).view(np.uint16)
        odd = random.random(words.size) < share
        words[odd] = random.choice([0, 1, 0x8000, 0x7F7F, 0x7F80, 0xFFFF, 0x0100], odd.sum())
        fenced, back = np.full(shape.nbytes + SLACK + 2**15, 7, np.uint8), np.empty(shape.nbytes, np.uint8)
        method, length = Codec().encode(words.view(np.uint8), shape, fenced[: -(2**15)])
        Codec().decode(method, fenced[:length], shape, back)
        assert (back.tobytes(), set(fenced[-(2**15) :].tobytes())) == (words.tobytes(), {7})
        assert method is Method.RICE or share or shape.items < 1024


def test_a_garbled_rice_payload_is_refused_or_stays_inside_the_block():
    shape, random = Geometry(3, 40, 136, 2), np.random.default_rng(0)
    payload, refused = encode(floats(shape), shape)[1], 0
    for _ in range(2000):
        garbled = payload[: random.choice([payload.size, payload.size, random.integers(payload.size)])].copy()
        garbled[shape.items :][random.random(garbled[shape.items :].size) < 0.001] = random.integers(256)
        fenced = np.full(shape.nbytes + 64, 7, np.uint8)
        try:
            Codec().decode(Method.RICE, garbled, shape, fenced[:-64])
        except ValueError:
            refused += 1
        assert (fenced[-64:] == 7).all()
    assert refused > 1000


def test_blocks_of_every_codec_share_a_folder(cpu, tmp_path):
    layout, sizes = Layout("mixed", 2, 2, 64), []
    kv = torch.randn(2, 2, 64, 2, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    for number, codec in enumerate(("none", "fast", "auto")):
        with cpu.open(layout, tmp_path, host="1MiB", codec=codec) as store:
            store.put([number] * 64, kv)
            assert all(torch.equal(store.get([earlier] * 64), kv) for earlier in range(number + 1))
        sizes.append(survey(tmp_path, read_records=True).holdings[0].stored_bytes - sum(sizes))
    assert sizes[0] > kv.nbytes > 1.45 * sizes[1] == 1.45 * sizes[2]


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
