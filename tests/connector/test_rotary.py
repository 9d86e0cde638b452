"""Rotary embeddings that change with the length. Short prompts are cached whatever has run before them."""

import pytest

from tests.connector.models import assert_close, generate, prompt, tiny
from tierkv.connector.transformers import UncachedWarning

SHORT, LONG = prompt(18), prompt(40, seed=1, after=prompt(18))
PLAIN = {"rope_type": "default", "rope_theta": 1e4}
DYNAMIC = PLAIN | {"rope_type": "dynamic", "factor": 4.0}
FIXED = PLAIN | {"factor": 4.0, "original_max_position_embeddings": 32}
LONGROPE = FIXED | {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 7.0, 10.0]}
KINDS = {
    "dynamic": ("llama", 32, DYNAMIC),
    "longrope": ("phi3", 128, LONGROPE),
    "dynamic in some layers": ("gemma3_text", 32, {"full_attention": DYNAMIC, "sliding_attention": PLAIN}),
    "longrope in some layers": ("gemma3_text", 128, {"full_attention": LONGROPE, "sliding_attention": PLAIN}),
    "a scale that swaps": ("phimoe", 128, FIXED | {"rope_type": "yarn", "short_mscale": 1.0, "long_mscale": 1.5}),
}


def rescaling(kind):
    name, length, rope = KINDS[kind]
    rope = {key: dict(value) if isinstance(value, dict) else value for key, value in rope.items()}
    more = {"original_max_position_embeddings": 32} if name == "phi3" else {}
    return tiny(name, max_position_embeddings=length, rope_parameters=rope, **more)


@pytest.mark.parametrize("fingerprint", [None, "v1"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_short_prompt_hits_after_a_long_one(wrapped, kind, fingerprint):
    plain, model = rescaling(kind), wrapped(rescaling(kind), fingerprint=fingerprint)
    wanted = generate(plain, SHORT)
    generate(model, SHORT)
    with pytest.warns(UncachedWarning, match="rotary"):
        assert_close(generate(model, LONG), generate(plain, LONG))
    for _ in range(2):
        assert_close(generate(model, SHORT), wanted)
        assert model.tierkv.last.cached_tokens == 16


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_an_answer_that_grows_past_the_length_stores_nothing_and_costs_no_later_hit(wrapped, kind):
    plain, model = rescaling(kind), wrapped(rescaling(kind))
    generate(model, SHORT, tokens=1)
    grown = generate(model, SHORT, tokens=20, suppress_tokens=[0])
    assert_close(grown, generate(plain, SHORT, tokens=20, suppress_tokens=[0]))
    turn = grown.sequences[:, :26]
    assert_close(generate(model, turn), generate(plain, turn))
    assert model.tierkv.last.cached_tokens == 16


@pytest.mark.parametrize(("kind", "table"), [("dynamic", "inv_freq"), ("longrope", "original_inv_freq")])
def test_an_edit_of_the_short_table_gives_a_miss(wrapped, kind, table):
    plain, model = rescaling(kind), wrapped(rescaling(kind))
    generate(model, SHORT)
    for each in (plain, model):
        getattr(each.model.rotary_emb, table).mul_(0.5)
    for cached in (0, 16):
        assert_close(generate(model, SHORT), generate(plain, SHORT))
        assert model.tierkv.last.cached_tokens == cached
