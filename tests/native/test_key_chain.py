"""Long prompts take a compiled loop, which must agree with the Python one that the golden keys hold."""

import os
import platform
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tierkv import Attention, InputError, Layout, keys
from tierkv.native import key_chain

TOKENS = [0, 1, 256, 257, 2**30 - 1, *random.Random(0).choices(range(200_000), k=4092)]
HAS_SHA = platform.machine() == "x86_64" and sys.platform == "linux" and "sha_ni" in Path("/proc/cpuinfo").read_text()


class Id(int):
    pass


def maker(*sizes):
    groups = [Attention(layers=1, kv_heads=1, head_dim=4, block_tokens=size) for size in sizes]
    return keys.KeyMaker(Layout("m", groups=groups))


@pytest.mark.skipif(not HAS_SHA, reason="the processor has no SHA extensions")
def test_the_loop_runs_here_and_agrees_with_hashlib_at_every_padding():
    chain, ids, root = key_chain.prepare(), TOKENS[:300], random.Random(1).randbytes(16)
    array = np.array(ids, np.uint32)
    for size in range(1, 140):
        assert chain(root, ids, size) == chain(root, array, size) == keys._chain_keys(root, array, size, {})


@pytest.mark.parametrize("block_tokens", [1, 9, 64, 1000, 4097, 5000])
@pytest.mark.parametrize("media", [None, {}, {3000: b"image"}])
@pytest.mark.parametrize("odd", [5, 2**30, 2**32 - 1, True, Id(7), np.int64(9)], ids=repr)
def test_compiled_keys_are_the_same_keys(monkeypatch, block_tokens, media, odd):
    tokens, make = [*TOKENS[:3000], odd, *TOKENS[3001:]], maker(block_tokens, 16).prefix
    forms = tokens, tuple(tokens), np.array(tokens).repeat(2)[::2]
    compiled = [make(form, "acme", media=media) for form in forms]
    monkeypatch.setattr(key_chain, "prepare", lambda: None)
    assert compiled == [make(tokens, "acme", media=media)] * len(forms)


@pytest.mark.parametrize("bad", [-1, -1000, 2**32, 2**63, 2**70, 1.0, "1", None, [1]], ids=repr)
@pytest.mark.parametrize("at", [0, 2000, 4097])
def test_a_bad_id_anywhere_in_a_long_list_is_refused(bad, at):
    with pytest.raises(InputError, match=r"(?i)token"):
        maker(64).prefix([*TOKENS[:at], bad, *TOKENS[at:]])


@pytest.mark.slow
@pytest.mark.parametrize("variables", [{"NUMBA_CPU_NAME": "generic"}, {"NUMBA_DISABLE_JIT": "1"}], ids=str)
def test_with_no_sha_extensions_or_no_compiler_the_keys_are_the_same(variables):
    code = (
        "from tierkv import Layout, keys; from tierkv.native import key_chain;"
        "assert key_chain.prepare() is None;"
        "print(keys.KeyMaker(Layout('m', 1, 1, 4, 'float16')).prefix(list(range(4096))).anchor.keys[-1].hex())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables, text=True)
    here = keys.KeyMaker(Layout("m", 1, 1, 4, "float16")).prefix(list(range(4096)))
    assert printed.strip() == here.anchor.keys[-1].hex()
