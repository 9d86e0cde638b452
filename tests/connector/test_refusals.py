"""Models and calls whose KV no key would describe. Each answers as it would unwrapped."""

import copy
import functools

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module

from tests.connector.models import assert_close, generate, prompt, tiny
from tierkv import ConfigError
from tierkv.connector.transformers import UncachedWarning

FIRST, SECOND = prompt(3, seed=1, after=prompt(24)), prompt(5, seed=2, after=prompt(24))


def test_a_window_that_the_mask_ignores_is_cached_only_below_it(wrapped):
    plain, model = tiny(sliding_window=20), wrapped(tiny(sliding_window=20))
    for cached in (0, 12):
        assert_close(generate(model, FIRST[:, :14]), generate(plain, FIRST[:, :14]))
        assert model.tierkv.last.cached_tokens == cached
    with pytest.warns(UncachedWarning, match="past 20 tokens"):
        assert_close(generate(model, SECOND), generate(plain, SECOND))


def patch_forward(model):
    layer = model.model.layers[0]
    layer.forward = functools.wraps(layer.forward)(lambda *args, own=layer.forward, **kw: own(*args, **kw) + 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (patch_forward, "replaced forward"),
        (lambda model: setattr(model.config, "is_causal", False), "not causal"),
        (lambda model: setattr(model.config, "sliding_window", 6), "layers have changed"),
    ],
)
def test_a_change_after_wrapping_that_no_key_covers_runs_uncached(wrapped, change, cause):
    plain, model = tiny(), wrapped(tiny())
    generate(model, FIRST)
    change(model)
    change(plain)
    with pytest.warns(UncachedWarning, match=cause):
        assert_close(generate(model, SECOND), generate(plain, SECOND))


def test_a_hook_on_every_module_runs_uncached(wrapped):
    def steer(module, args, output):
        return output + 1 if isinstance(module, torch.nn.Embedding) else None

    model = wrapped(tiny())
    generate(model, FIRST)
    with torch.nn.modules.module.register_module_forward_hook(steer), pytest.warns(UncachedWarning, match="hooks"):
        assert_close(generate(model, SECOND), generate(tiny(), SECOND))


def test_the_forward_methods_that_accelerate_sets_do_not_stop_caching(wrapped):
    model = wrapped(tiny())
    add_hook_to_module(model.model.layers[0], ModelHook())
    generate(model, FIRST)
    remove_hook_from_module(model.model.layers[0])
    generate(model, SECOND)
    assert model.tierkv.last.cached_tokens == 24


def shifted_generate(ids, model, **options):
    return type(model).generate(model, ids + 1, **options)


def test_a_generate_that_came_with_the_checkpoint_runs_uncached_in_a_copy_too(wrapped):
    model = tiny()
    model.generate = functools.partial(shifted_generate, model=model)
    ids = FIRST % 190 + 3
    wanted = generate(model, ids)
    with pytest.warns(UncachedWarning, match="generate method of its own"):
        assert_close(generate(wrapped(model), ids), wanted)
    with pytest.warns(UncachedWarning, match="copy"):
        assert_close(generate(copy.deepcopy(model), ids), wanted)


@pytest.mark.parametrize("mark", [{"_tp_size": 2}, {"_is_fsdp_managed_module": True}])
def test_one_rank_of_a_parallel_model_is_refused_even_with_a_fingerprint(wrapped, mark):
    model = tiny()
    vars(model).update(mark)
    with pytest.warns(UncachedWarning, match="several processes"):
        assert wrapped(model, fingerprint="v1").tierkv.store is None


def test_a_recurrent_model_does_not_take_padding_for_the_prompt(wrapped):
    plain, model = tiny("mamba2"), wrapped(tiny("mamba2"))
    ids = torch.tensor([[5, 5, 5, 7], [5, 5, 5, 9]])
    call = {"attention_mask": (ids != 5).long()}
    with pytest.warns(UncachedWarning, match="single token"):
        assert_close(generate(model, ids, **call), generate(plain, ids, **call))


def test_chunked_prefill_of_a_model_that_forgets_between_chunks_runs_uncached(wrapped):
    plain, model = tiny("mamba"), wrapped(tiny("mamba"))
    with pytest.warns(UncachedWarning, match="prefill_chunk_size"):
        assert_close(generate(model, FIRST, prefill_chunk_size=5), generate(plain, FIRST, prefill_chunk_size=5))


def test_an_older_transformers_is_refused_by_name(wrapped, monkeypatch):
    monkeypatch.setattr("tierkv.connector.transformers.probe.transformers.__version__", "5.24.1")
    with pytest.raises(ConfigError, match=r"5\.25 or later, and this is 5\.24\.1"):
        wrapped(tiny())
