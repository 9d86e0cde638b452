"""Changing any one thing that the KV depends on gives a miss. Changing a name does not."""

import pytest
import torch
from peft import IA3Config, LoraConfig, PrefixTuningConfig, PromptTuningConfig, get_peft_model

from tests.connector.models import assert_close, generate, left_padded, prompt, tiny
from tierkv import PinError
from tierkv.connector.transformers import UncachedWarning, fingerprint

IDS = prompt(21)


def cached(model):
    generate(model, IDS, tokens=1)
    return model.tierkv.last.cached_tokens


def one_weight_changed():
    model = tiny()
    with torch.no_grad():
        model.model.layers[2].mlp.up_proj.weight[17, 5] += 1e-6
    return model


def renamed():
    model = tiny()
    model.config._name_or_path = "somewhere/else"
    return model


@pytest.mark.parametrize(
    ("other", "hit"),
    [
        (renamed, 20),
        (lambda: tiny(seed=1), 0),
        (one_weight_changed, 0),
        (lambda: tiny(rms_norm_eps=1e-3), 0),
        (lambda: tiny(rope_parameters={"rope_type": "default", "rope_theta": 500.0}), 0),
        (lambda: tiny().bfloat16(), 0),
    ],
)
def test_a_folder_serves_only_the_same_weights_and_configuration(wrapped, tmp_path, other, hit):
    model = wrapped(tiny(), tmp_path)
    cached(model)
    model.tierkv.close()
    assert cached(wrapped(other(), tmp_path)) == hit


def test_another_release_of_transformers_gives_a_miss(wrapped, monkeypatch):
    model = wrapped(tiny())
    cached(model)
    monkeypatch.setattr(fingerprint.transformers, "__version__", "5.99.0")
    assert cached(model) == 0


def through_data(model):
    model.model.layers[0].self_attn.k_proj.weight.data.mul_(1.5)


@torch.no_grad()
def one_element(model):
    model.model.layers[0].self_attn.k_proj.weight[3, 3] += 5


def replaced(model):
    model.model.norm.weight = torch.nn.Parameter(torch.full([32], 2.0))


@pytest.mark.parametrize(
    "change", [through_data, one_element, replaced, lambda model: model.load_state_dict(tiny(seed=1).state_dict())]
)
def test_weights_that_change_after_wrapping_give_a_miss(wrapped, change):
    plain, model = tiny(), wrapped(tiny())
    cached(model)
    change(model)
    change(plain)
    assert [cached(model), cached(model)] == [0, 20]
    assert_close(generate(model, IDS), generate(plain, IDS))


def lora(**changes):
    return LoraConfig(**{"r": 4, "target_modules": ["k_proj", "v_proj"], "init_lora_weights": False} | changes)


def with_adapters(base):
    torch.manual_seed(1)
    model = get_peft_model(base, lora(task_type="CAUSAL_LM"), adapter_name="one")
    model.add_adapter("two", lora(task_type="CAUSAL_LM"))
    return model.eval()


@pytest.mark.parametrize("order", ["wrap last", "wrap first"])
def test_each_adapter_has_its_own_kv(wrapped, order):
    model = wrapped(with_adapters(tiny())) if order == "wrap last" else with_adapters(wrapped(tiny()))
    plain = with_adapters(tiny())
    for name, hit in [("one", 0), ("two", 0), ("one", 20), ("two", 20)]:
        model.set_adapter(name)
        plain.set_adapter(name)
        assert_close(generate(model, IDS), generate(plain, IDS))
        assert model.tierkv.last.cached_tokens == hit
    with model.disable_adapter():
        assert_close(generate(model, IDS), generate(tiny(), IDS))
        assert model.tierkv.last.cached_tokens == 0


def test_the_base_model_shares_its_kv_with_a_peft_model_whose_adapters_are_off(wrapped, tmp_path):
    base = wrapped(tiny(), tmp_path)
    cached(base)
    base.tierkv.close()
    model = wrapped(with_adapters(tiny()), tmp_path)
    with model.disable_adapter():
        assert cached(model) == 20


def rescale(model):
    model.get_base_model().model.layers[0].self_attn.k_proj.set_scale("one", 3.0)


def retrain(model):
    model.get_base_model().model.layers[0].self_attn.k_proj.lora_B["one"].weight.data.add_(0.1)


@pytest.mark.parametrize("change", [rescale, retrain, lambda model: model.merge_adapter()])
def test_an_adapter_that_changes_under_its_name_gives_a_miss(wrapped, change):
    plain, model = with_adapters(tiny()), wrapped(with_adapters(tiny()))
    cached(model)
    change(model)
    change(plain)
    assert_close(generate(model, IDS), generate(plain, IDS))
    assert model.tierkv.last.cached_tokens == 0


def test_loading_another_adapter_does_not_cost_the_active_one_its_hits(wrapped):
    model = wrapped(with_adapters(tiny()))
    cached(model)
    model.add_adapter("three", lora(target_modules=["q_proj"]))
    assert cached(model.eval()) == 20


def test_an_adapter_of_another_method_is_covered_too(wrapped):
    config = IA3Config(target_modules=["k_proj"], feedforward_modules=[], init_ia3_weights=False)
    model = wrapped(get_peft_model(tiny(), config).eval())
    with model.disable_adapter():
        cached(model)
    assert [cached(model), cached(model)] == [0, 20]


def test_adapters_chosen_row_by_row_run_uncached(wrapped):
    plain, model = with_adapters(tiny()), wrapped(with_adapters(tiny()))
    call = {**left_padded([IDS, IDS]), "adapter_names": ["two", "__base__"]}
    cached(model)
    with pytest.warns(UncachedWarning, match="row by row"):
        assert_close(generate(model, **call), generate(plain, **call))


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("method", [PromptTuningConfig, PrefixTuningConfig])
def test_virtual_tokens_run_uncached(wrapped, method):
    plain, model = (get_peft_model(tiny(), method(task_type="CAUSAL_LM", num_virtual_tokens=4)).eval() for _ in "ab")
    call = left_padded([IDS])
    with pytest.warns(UncachedWarning, match="prompt and prefix tuning"):
        assert_close(generate(wrapped(model), **call), generate(plain, **call))


class Packed(torch.nn.Parameter):
    pass


def packed():
    model = tiny()
    model.model.norm.weight = Packed(torch.ones(32))
    return model


def test_weights_that_cannot_be_hashed_need_a_given_fingerprint(wrapped):
    with pytest.warns(UncachedWarning, match="model.norm.weight.*fingerprint"):
        wrapped(packed())
    model = wrapped(packed(), fingerprint="v1")
    assert [cached(model), cached(model)] == [0, 20]


def test_a_module_with_no_weights_counts_too(wrapped):
    model = wrapped(tiny())
    cached(model)
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    assert [cached(model), cached(model)] == [0, 20]


@pytest.mark.parametrize("change", [one_element, replaced, lambda model: with_adapters(model).merge_and_unload()])
def test_a_given_fingerprint_names_only_the_weights_that_were_wrapped(wrapped, tmp_path, change):
    model = wrapped(tiny(), tmp_path, fingerprint="v1")
    cached(model)
    change(model)
    assert [cached(model.eval()), cached(model)] == [0, 20]
    model.tierkv.close()
    assert cached(wrapped(tiny(), tmp_path, fingerprint="v1")) == 20


def test_a_packed_weight_that_is_replaced_runs_uncached(wrapped):
    model = wrapped(packed(), fingerprint="v1")
    cached(model)
    model.model.norm.weight = Packed(torch.zeros(32))
    with pytest.warns(UncachedWarning, match="model.norm.weight has changed"):
        assert cached(model) == 0


def test_weights_that_change_during_a_warm_up_store_nothing(wrapped):
    model = wrapped(tiny())
    model.register_forward_pre_hook(lambda *_: one_element(model))
    with pytest.raises(PinError):
        model.tierkv.warm_up([IDS])
    assert model.tierkv.store.lookup(IDS).tokens == 0
