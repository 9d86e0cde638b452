import hashlib
import struct
import subprocess
import sys

import numpy as np
import pytest
import torch

from tierkv import Attention, InputError, Latent, Layout, Recurrent
from tierkv.keys import MAX_TOKENS, KeyMaker

NUMBERS = {"model": "m", "layers": 2, "kv_heads": 3, "head_dim": 8, "dtype": "bfloat16", "block_tokens": 2}
GOLDEN = ["81d645a1e8fda21ba8033e3584ff9ab1", "a1fdaa22a0cb523a9bcff83f81b2679c"]


def keys(tokens=(1, 2, 3, 4, 5, 6), layout=None, **scope):
    return KeyMaker(Layout(**NUMBERS | (layout or {}))).prefix(list(tokens), **scope).chains[0].keys


def test_keys_are_the_same_in_a_fresh_process():
    program = (
        f"from tierkv import Layout; from tierkv.keys import KeyMaker; maker = KeyMaker(Layout(**{NUMBERS}))\n"
        "print(*(key.hex() for key in maker.prefix([1, 2, 3, 70000], 'acme', 'sql', {2: b'image'}).chains[0].keys))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == GOLDEN


def test_the_documented_encoding_gives_the_golden_keys():
    def digest(*fields):
        encoded = [field if isinstance(field, bytes) else str(field).encode() for field in fields]
        return hashlib.sha256(b"".join(struct.pack("<Q", len(field)) + field for field in encoded)).digest()[:16]

    identity = digest("tierkv-1", "m", 0, 1, digest("attention", "bfloat16", 2, 0, 2, 2, 2, 3, 8))
    first = hashlib.sha256(digest(identity, 0, "acme", "sql") + struct.pack("<II", 1, 2)).digest()[:16]
    second = hashlib.sha256(first + struct.pack("<II", 3, 70000) + digest(2, b"image")).digest()[:16]
    assert [first.hex(), second.hex()] == GOLDEN


def test_changing_any_one_input_changes_every_key():
    layouts = [{"model": "n"}, {"dtype": "float16"}, {"dtype": torch.float8_e4m3fn}, {"dtype": "float8_e5m2"}]
    layouts += [{"layers": 3}, {"kv_heads": 8, "head_dim": 3}, {"ranks": 2}, {"rank": 1, "ranks": 2}]
    variants = [keys(), keys(tenant="t"), keys(adapter="t"), keys(media={0: "a"}), keys(media={1: "a"})]
    variants += [keys((9, 2, 3, 4, 5, 6)), *(keys(layout=layout) for layout in layouts)]
    assert len({key for variant in variants for key in variant}) == 3 * len(variants)


def test_a_value_cannot_slide_from_one_field_to_the_next():
    scopes = [("ab", ""), ("a", "b"), ("", "ab"), ("a\0", "b"), ("a", "\0b")]
    assert len({keys(tenant=tenant, adapter=adapter)[0] for tenant, adapter in scopes}) == len(scopes)


def test_media_enters_at_its_block_with_its_whole_hash():
    one, other = keys(media={3: bytes(31) + b"\1"}), keys(media={3: bytes(31) + b"\2"})
    assert [a == b for a, b in zip(one, other, strict=True)] == [True, False, False]
    assert one[0] == keys()[0]


def test_groups_of_equal_shape_have_keys_of_their_own():
    group = Attention(layers=1, kv_heads=1, head_dim=4, block_tokens=2)
    first, second = KeyMaker(Layout("m", groups=[group, group])).prefix([1, 2]).chains
    assert first.keys != second.keys


@pytest.mark.parametrize(
    ("groups", "chains"),
    [
        ([Latent(layers=1, width=4, block_tokens=2), Recurrent(layers=1, width=4, block_tokens=4)], 2),
        ([Latent(layers=1, width=4, block_tokens=4), Recurrent(layers=1, width=4, block_tokens=2)], 3),
        ([Recurrent(layers=1, width=4, block_tokens=2)], 2),
    ],
)
def test_a_spine_is_added_only_where_no_full_group_can_anchor_the_rest(groups, chains):
    prefix = KeyMaker(Layout("m", groups=groups)).prefix(range(8))
    assert (len(prefix.chains), prefix.anchor.group.block_tokens) == (chains, 2)


@pytest.mark.parametrize(
    "tokens",
    ["text", None, [1.5], [[1], [2]], [[1], [2, 3]], [-1], [2**32], [2**70], [True], np.zeros(MAX_TOKENS + 1, "u1")],
    ids=lambda tokens: repr(tokens)[:20],
)
def test_bad_tokens_are_refused(tokens):
    with pytest.raises(InputError, match=r"(?i)token"):
        KeyMaker(Layout(**NUMBERS)).prefix(tokens)
