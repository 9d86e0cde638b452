"""KV that derives from its prefix, so that any read can be checked."""

import math
import zlib

import numpy as np
import torch

from tierkv import Attention, Latent, Layout, Recurrent

LAYOUT = Layout("test-model", layers=2, kv_heads=2, head_dim=8, dtype=torch.bfloat16, block_tokens=4)
BLOCK = LAYOUT.block_bytes
HYBRID = Layout(
    "test-hybrid",
    groups=[
        Attention(layers=1, kv_heads=2, head_dim=8, block_tokens=4),
        Attention(layers=3, kv_heads=1, head_dim=8, block_tokens=2, window=7, dtype=torch.float16),
        Latent(layers=2, width=10, block_tokens=4),
        Recurrent(layers=2, width=99, block_tokens=4, dtype=torch.float32),
    ],
)
WINDOWED = Layout("test-window", groups=[Attention(layers=2, kv_heads=2, head_dim=8, block_tokens=4, window=9)])
RECURRENT = Layout("test-state", groups=[Recurrent(layers=2, width=128, block_tokens=4)])


def sequence(name, blocks, after=()):
    """Tokens for some blocks of four that no other name has."""
    return [*after, *(zlib.crc32(f"{name} {i}".encode()) % 50_000 for i in range(4 * blocks))]


def _values(group, tokens, salt):
    state, states = zlib.crc32(salt.encode()), []
    for token in tokens:
        states.append(state := zlib.crc32(int(token).to_bytes(4, "little"), state))
    width = math.prod(group.shape(1))
    mixed = np.array(states, np.uint64)[:, None] * (np.arange(width, dtype=np.uint64) * 2654435761 + 12345)
    values = torch.from_numpy(((mixed >> 20) % 2001).astype(np.float32) / 250 - 4)
    return values.to(getattr(torch, group.dtype_name))


def group_kv(group, tokens, salt=""):
    values, axis = _values(group, tokens, salt), group.token_axis
    if axis is None:
        ends = range(group.block_tokens, len(tokens) + 1, group.block_tokens)
        return {end: values[end - 1].view(group.shape(1)) for end in ends}
    shape = group.shape(1)
    return values.view(len(tokens), *shape[:axis], *shape[axis + 1 :]).movedim(0, axis).contiguous()


def kv_for(tokens, layout=LAYOUT, salt=""):
    """What `put` takes: every token, and every snapshot."""
    entries = [group_kv(group, tokens, salt) for group in layout.groups]
    return entries if layout._grouped else entries[0]


def bits(tensor):
    return tensor.cpu().contiguous().view(torch.uint8)


def assert_same(found, wanted):
    assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
    assert not found.numel() or torch.equal(bits(found), bits(wanted)), "wrong KV"


def check_kv(found, tokens, layout=LAYOUT, salt=""):
    """Asserts that `found` is just what a hit of all `tokens` must give."""
    for group, entry in zip(layout.groups, found if layout._grouped else [found], strict=True):
        wanted = group_kv(group, tokens, salt)
        if group.token_axis is None:
            assert list(entry) == ([len(tokens)] if tokens else [])
            for position in entry:
                assert_same(entry[position], wanted[position])
        else:
            start = 0 if group.window is None else max(0, len(tokens) - group.window + 1)
            start -= start % group.block_tokens
            assert_same(entry, wanted.narrow(group.token_axis, start, len(tokens) - start))


def put(store, tokens, **options):
    salt = options.get("tenant", "") + options.get("adapter", "")
    return store.put(tokens, kv_for(tokens, store.layout, salt), **options)


def load(store, tokens, **options):
    """Loads, checks every byte, and returns the hit."""
    loaded = store.load(tokens, **options)
    check_kv(loaded.kv, tokens[: loaded.tokens], store.layout, options.get("tenant", "") + options.get("adapter", ""))
    return loaded


def tiers(hit):
    return {name: tokens for name, tokens in hit.by_tier.items() if tokens}
