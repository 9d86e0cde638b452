"""The connector's behaviour around `generate`, on a tiny Llama."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import DynamicCache, GenerationConfig, LogitsProcessorList, TextIteratorStreamer

from tests.connector.models import assert_close, generate, left_padded, own_cache, prompt, tiny
from tests.planner.traces import replayed_hits
from tests.support.damage import damage_block
from tierkv import ConfigError, InputError, KVStore, Priority, Sliding
from tierkv.connector.transformers import UncachedWarning, wrap


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("host", ["1MiB", 0])
def test_logits_equal_those_from_transformers_own_cache_at_the_same_split(wrapped, tmp_path, dtype, host):
    plain, model = tiny().to(dtype), wrapped(tiny().to(dtype), tmp_path, host=host)
    first, second = prompt(5, seed=1, after=prompt(40)), prompt(7, seed=2, after=prompt(40))
    for ids, options in ((first, {}), (second, {"cache": own_cache(plain, first, 40)})):
        found, wanted = generate(model, ids), generate(plain, ids, **options)
        assert torch.equal(torch.stack(found.logits), torch.stack(wanted.logits))
    assert model.tierkv.last.cached_tokens == 40


def test_a_cache_that_the_caller_keeps_is_not_overwritten_by_the_next_hit(wrapped):
    model = wrapped(tiny())
    for seed in (0, 1):
        generate(model, prompt(30, seed))
    kept = generate(model, prompt(30), tokens=1).cache
    before = copy.deepcopy(kept)
    generate(model, prompt(30, seed=1), tokens=1)
    assert all(torch.equal(a.keys, b.keys) for a, b in zip(kept.layers, before.layers, strict=True))


def test_a_hit_is_not_prefilled_again(wrapped):
    model, fed = wrapped(tiny()), []
    generate(model, prompt(43), tokens=1)
    model.register_forward_pre_hook(lambda _, __, kwargs: fed.append(kwargs["input_ids"].shape[1]), with_kwargs=True)
    generate(model, prompt(43), tokens=2)
    assert fed == [3, 1]


def test_a_batch_resumes_from_the_first_column_that_a_row_lacks(wrapped):
    model = wrapped(tiny())
    generate(model, prompt(33), tokens=1)
    generate(model, **left_padded([prompt(9, seed=1, after=prompt(32)), prompt(6, seed=2, after=prompt(32))]))
    assert [(hit.tokens, hit.by_tier["host"]) for hit in model.tierkv.last.hits] == [(32, 32), (29, 29)]


def test_padding_is_inferred_from_the_pad_token_as_transformers_does(wrapped):
    plain, model = tiny(), wrapped(tiny())
    ids = left_padded([prompt(20), prompt(13, seed=1)])["input_ids"]
    assert_close(generate(model, ids), generate(plain, ids))
    assert_close(generate(model, prompt(13, seed=1)), generate(plain, prompt(13, seed=1)))
    assert model.tierkv.last.cached_tokens == 12


def test_what_follows_a_finished_row_is_not_stored(wrapped):
    model, rows = wrapped(tiny()), [prompt(7), prompt(7, seed=1)]
    eos = int(generate(tiny(), rows[0], tokens=1).sequences[0, -1])
    output = model.generate(**left_padded(rows), max_new_tokens=14, eos_token_id=eos, do_sample=False)
    assert [model.tierkv.store.lookup(row).tokens for row in output] == [8, 20]


def test_streaming_from_another_thread_gives_the_same_text(wrapped):
    class Numbers:
        def decode(self, ids, **_):
            return "".join(f"{token} " for token in ids)

    model, texts = wrapped(tiny()), []
    for _ in range(2):
        streamer = TextIteratorStreamer(Numbers(), skip_prompt=True, timeout=60)
        thread = threading.Thread(target=generate, args=(model, prompt(30)), kwargs={"streamer": streamer})
        thread.start()
        texts.append("".join(streamer))
        thread.join()
    assert texts == [Numbers().decode(generate(tiny(), prompt(30)).sequences[0, 30:].tolist())] * 2
    assert model.tierkv.last.cached_tokens == 28


def test_threads_share_one_model_and_each_sees_its_own_usage(wrapped):
    plain, model = tiny(), wrapped(tiny())
    generate(model, prompt(41))

    def ask(cut):
        ids = prompt(3, seed=cut, after=prompt(41)[:, :cut])
        assert_close(generate(model, ids), generate(plain, ids))
        return model.tierkv.last.cached_tokens

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(8, 40, 4))) == list(range(8, 40, 4))


def test_the_callers_processors_config_and_returned_cache_work_as_before(wrapped):
    def forbid_even(ids, scores):
        return scores.index_fill(1, torch.arange(0, 200, 2), -torch.inf)

    processors = LogitsProcessorList([forbid_even])
    config = GenerationConfig(max_new_tokens=5, return_dict_in_generate=True, cache_implementation="dynamic")
    model = wrapped(tiny("gemma3_text"))
    with torch.inference_mode():
        outputs = [model.generate(prompt(30), config, processors) for _ in range(2)]
    wanted = tiny("gemma3_text").generate(prompt(30), config, processors)
    assert torch.equal(outputs[1].sequences, wanted.sequences)
    assert (model.tierkv.last.cached_tokens, processors) == (28, [forbid_even])
    assert vars(outputs[1].cache).keys() - {"_is_user_defined"} == vars(wanted.cache).keys()
    assert [layer.keys.shape for layer in outputs[1].cache.layers] == [x.keys.shape for x in wanted.cache.layers]


def test_a_request_can_name_its_tenant_priority_and_pin(wrapped):
    model = wrapped(tiny(), host=20 * 2048)
    for _ in range(2):
        generate(model, prompt(30), cache_tenant="acme", cache_pin=Sliding(300), cache_pin_tokens=17)
    (pin,) = model.tierkv.store.pins()
    assert (pin.tenant, pin.tokens, pin.expiry, model.tierkv.last.pins[0].id) == ("acme", 16, Sliding(300), pin.id)

    generate(model, prompt(200, seed=1), cache_priority=Priority.LOW)
    assert model.tierkv.store.lookup(prompt(30), tenant="acme").tokens == 28
    generate(model, prompt(200, seed=2))
    assert model.tierkv.store.lookup(prompt(30), tenant="acme").tokens == 16
    assert model.tierkv.store.lookup(prompt(30)).tokens == 0


def test_a_pin_that_does_not_fit_does_not_fail_the_request(wrapped):
    model = wrapped(tiny(), host=8 * 2048)
    with pytest.warns(UncachedWarning, match="pin was refused.*may hold 8,192"):
        output = generate(model, prompt(30), cache_pin=True)
    assert_close(output, generate(tiny(), prompt(30)))


@pytest.mark.parametrize(
    "option", [{"cache_tenant": 3}, {"cache_priority": "high"}, {"cache_pin": 300}, {"cache_pin_tokens": 8}]
)
def test_a_bad_option_is_an_error(wrapped, option):
    with pytest.raises(InputError):
        generate(wrapped(tiny()), prompt(9), **option)


def test_a_damaged_block_is_recomputed_from_there_on(wrapped, tmp_path):
    model = wrapped(tiny(), tmp_path)
    generate(model, prompt(41))
    model.tierkv.close()
    damage_block(tmp_path, end=24)
    model = wrapped(tiny(), tmp_path)
    for cached in (20, 40):
        assert_close(generate(model, prompt(41)), generate(tiny(), prompt(41)))
        assert model.tierkv.last.cached_tokens == cached
    assert model.tierkv.store.stats().damaged_blocks == 1


@pytest.mark.parametrize("method", ["load", "put"])
def test_a_failing_store_never_fails_the_request(wrapped, monkeypatch, method):
    model = wrapped(tiny())
    monkeypatch.setattr(KVStore, method, lambda *_, **__: 1 / 0)
    with pytest.warns(UncachedWarning, match="ZeroDivisionError"):
        assert_close(generate(model, prompt(20)), generate(tiny(), prompt(20)))


def test_an_interrupted_request_leaves_no_lease(wrapped):
    def interrupt(ids, scores):
        raise KeyboardInterrupt

    model = wrapped(tiny())
    generate(model, prompt(20))
    with pytest.raises(KeyboardInterrupt):
        generate(model, prompt(20), logits_processor=LogitsProcessorList([interrupt]))
    assert model.tierkv.store.stats().leases == 0


def _right_padded():
    return {"attention_mask": (torch.arange(20) < 18).long()[None]}


UNSAFE_CALLS = {
    "position_ids": lambda model: {"position_ids": torch.arange(5, 25)[None]},
    "inputs_embeds": lambda model: {"inputs_embeds": model.get_input_embeddings()(prompt(20, seed=3)).detach()},
    "passes cache": lambda model: {"cache": DynamicCache(config=model.config)},
    "static": lambda model: {"cache_implementation": "static"},
    "use_cache": lambda model: {"use_cache": False},
    "output_hidden_states": lambda model: {"output_hidden_states": True},
    "assisted_generation": lambda model: {"prompt_lookup_num_tokens": 2},
    "padding on the left": lambda model: _right_padded(),
}


@pytest.mark.parametrize("cause", UNSAFE_CALLS)
def test_an_unsafe_call_runs_uncached_with_one_warning(wrapped, cause):
    plain, model = tiny(), wrapped(tiny())
    generate(model, prompt(20))
    before = model.tierkv.store.stats()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UncachedWarning)
        outputs = [generate(each, prompt(20), **UNSAFE_CALLS[cause](each)) for each in (model, model, plain)]
    assert_close(*outputs[1:])
    assert [cause in str(w.message) for w in caught if w.category is UncachedWarning] == [True]
    assert cause in model.tierkv.last.uncached
    assert model.tierkv.store.stats() == before


def steer(model):
    model.model.layers[0].register_forward_hook(lambda module, args, output: output + 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [(steer, "forward hooks"), (lambda m: m.train(), "training mode"), (lambda m: m.bfloat16(), "device or dtype")],
)
def test_a_model_in_an_unsafe_state_runs_uncached(wrapped, change, cause):
    plain, model = tiny(), wrapped(tiny())
    generate(model, prompt(20))
    change(model)
    change(plain)
    with pytest.warns(UncachedWarning, match=cause):
        assert_close(generate(model, prompt(20)), generate(plain, prompt(20)))


def test_an_unknown_kind_of_layer_is_refused_at_the_start(wrapped, monkeypatch):
    from transformers import cache_utils

    class NovelLayer(cache_utils.DynamicLayer):
        pass

    monkeypatch.setitem(cache_utils.DYNAMIC_LAYER_TYPE_MAPPING, "full_attention", NovelLayer)
    with pytest.warns(UncachedWarning, match="NovelLayer"):
        model = wrapped(tiny())
    assert model.tierkv.store is None
    assert_close(generate(model, prompt(20)), generate(tiny(), prompt(20)))
    with pytest.raises(ConfigError, match="NovelLayer"):
        model.tierkv.explain(prompt(20))


def test_an_encoder_decoder_model_runs_uncached(wrapped):
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(vocab_size=200, d_model=16, d_ff=16, d_kv=4, num_layers=1, decoder_start_token_id=0)
    with pytest.warns(UncachedWarning, match="encoder-decoder"):
        model = wrapped(T5ForConditionalGeneration(config).eval())
    assert generate(model, prompt(20)).sequences.shape == (1, 5)


def test_a_copy_generates_with_its_own_weights_and_close_unwraps(wrapped):
    model = wrapped(tiny())
    twin = copy.deepcopy(model)
    twin.load_state_dict(tiny(seed=1).state_dict())
    with pytest.warns(UncachedWarning, match="copy"):
        assert_close(generate(twin, prompt(20)), generate(tiny(seed=1), prompt(20)))
    model.tierkv.close()
    assert not {"generate", "tierkv"} & vars(model).keys()


def test_wrap_names_a_wrong_model_or_setting():
    with pytest.raises(ConfigError, match="not a Linear"):
        wrap(torch.nn.Linear(1, 1))
    with pytest.raises(ConfigError, match="Did you mean 'host'"):
        wrap(tiny(), hots="1GiB")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text"])
@pytest.mark.parametrize("gpu", ["8MiB", 0])
def test_a_model_on_the_device_reloads_through_the_mover(wrapped, tmp_path, name, gpu):
    plain, ids = tiny(name).cuda(), prompt(50).cuda()
    for cached in (0, 48):
        model = wrapped(tiny(name).cuda(), tmp_path, gpu=gpu)
        found, wanted = generate(model, ids), generate(plain, ids)
        torch.testing.assert_close(found.logits[0], wanted.logits[0], atol=1e-2, rtol=1e-2)
        assert model.tierkv.last.cached_tokens == cached
        model.tierkv.close()


def test_a_recording_of_generations_is_planned_as_they_hit(wrapped, tmp_path):
    model = wrapped(tiny(), trace=tmp_path / "trace.jsonl")
    hits = []
    for ids in (prompt(41), prompt(9, seed=1, after=prompt(30)), prompt(41), prompt(20, seed=2)):
        generate(model, ids)
        hits.append(model.tierkv.last.cached_tokens)
    model.tierkv.close()
    assert replayed_hits(tmp_path / "trace.jsonl") == hits == [0, 28, 40, 0]
