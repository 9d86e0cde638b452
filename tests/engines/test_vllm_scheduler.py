"""vLLM's real scheduler drives the connector. This runs against each version of vLLM that is tested."""

import json
import random
import time
from types import SimpleNamespace

import pytest
from vllm.config import KVEventsConfig, MultiModalConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.request import RequestStatus

from tests.engines.asking import PROMPT, break_copies, loaded, setting
from tests.engines.simulated_rank import OLD
from tests.engines.simulated_vllm import make_config
from tests.planner.traces import replayed_hits
from tests.support.damage import damage_block
from tests.support.servers import Tierkv
from tests.support.waiting import Gate, wait_for
from tierkv import ConfigError
from tierkv.cli.main import main
from tierkv.connector.vllm.config import describe_model
from tierkv.connector.vllm.identity import tenant_of
from tierkv.core.pins import Pinning
from tierkv.disk.batch import Batch

pytest_plugins = ["tests.engines.starting"]

HYBRIDS = [("full", "window"), ("window",), ("full", "state"), ("mla", "chunked")]


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
@pytest.mark.parametrize(
    ("kinds", "tp", "pp", "more"),
    [
        (("full",), 1, 1, {}),
        (("full",), 2, 1, {"dcp": 2}),
        (("fp8",), 2, 2, {}),
        (("mla",), 2, 1, {"lookahead": 1}),
        (("full", "ring"), 2, 1, {}),
        *((kinds, 2, 1, {}) for kinds in HYBRIDS),
    ],
    ids=str,
)
def test_random_requests_aborts_and_failures_never_read_a_wrong_page(start, monkeypatch, kinds, tp, pp, more, overlap):
    choose = random.Random(f"{kinds} {tp} {pp} {overlap}")
    break_copies(monkeypatch, lambda *_: choose.random() < 0.1 / (tp * pp))
    documents = [[choose.randrange(5, 999) for _ in range(choose.randrange(64, 280))] for _ in range(5)]
    if OLD and "lookahead" in more:  # That vLLM's own cache gives a drafter stale pages.
        more = more | setting("cache_config.enable_prefix_caching", False)
    hits = preemptions = aborted_loads = errors = 0
    for life in range(2):
        pages = 44 if kinds[1:] else 20 if kinds == ("window",) else 30 // more.get("dcp", 1)
        settings = {"host": 10_000 * tp * pp * (1 + 4 * life), "daemon": bool(life) != overlap}
        engine = start(settings, kinds=kinds, tp=tp, pp=pp, pages=pages, overlap=overlap, **more)
        for _ in range(500):
            running = [request for request in engine.requests.values() if not request.is_finished()]
            if len(running) < 8 and choose.random() < 0.4:
                document, salt = choose.choice(documents), choose.choice([None, None, "salt"])
                tokens = document[: choose.choice([64, 128, 999])] + [7] * choose.choice([0, 0, 1, 9, 30])
                engine.add(tokens, generate=choose.choice([1, 20, 70]), cache_salt=salt, kv_seed=salt or "")
            for request in running:
                loading = request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
                if choose.random() < (0.08 if loading else 0.003):
                    engine.abort(request)
                    aborted_loads += loading
            engine.step()
        engine.drain()
        assert {request.status.name for request in engine.requests.values()} <= {
            "FINISHED_LENGTH_CAPPED",
            "FINISHED_ABORTED",
        }
        stats = engine.store.stats()
        assert (stats.timeouts, stats.damaged_blocks) == (0, 0)
        hits, errors = hits + stats.hit_tokens, errors + stats.device_errors
        preemptions += sum(request.num_preemptions for request in engine.requests.values())
    assert min(hits, preemptions, aborted_loads, errors) > 0, (
        f"too easy a run: {hits, preemptions, aborted_loads, errors}"
    )


@pytest.mark.parametrize("kinds", [("full",), ("mla",), *HYBRIDS], ids=str)
def test_a_restarted_engine_loads_from_disk_and_leaves_a_token_to_compute(start, kinds):
    assert loaded(start(kinds=kinds, tp=2)) == 0
    engine = start(kinds=kinds, tp=2)
    assert loaded(engine) == 192
    assert engine.store.stats().tiers["disk"].hit_tokens == 192
    assert loaded(engine, PROMPT[:192]) == (160 if kinds in (("full",), ("mla",)) else 0)  # The rest keep only an end.


def test_tokens_that_the_engine_has_itself_are_not_loaded_or_counted_again(start):
    engine = start()
    loaded(engine)
    assert loaded(engine, PROMPT[:49]) == 32
    request = engine.add(PROMPT, params={"tierkv": {}})
    engine.drain()
    assert engine.answers[request.request_id].kv_transfer_params["tierkv"]["loaded_tokens"] == 192 - 48


@pytest.mark.parametrize("kinds", [("full",), ("full", "window")], ids=str)
def test_the_next_turn_hits_the_generated_tokens(start, kinds):
    engine = start({"retention": None}, kinds=kinds)
    request = engine.add(PROMPT[:40], generate=100)
    engine.drain()
    assert loaded(engine, [*request.all_token_ids, 8, 9]) == 128


@pytest.mark.parametrize("kinds", [("full",), ("full", "window")], ids=str)
def test_a_damaged_record_is_recomputed_and_stored_again(start, tmp_path, kinds):
    loaded(start(kinds=kinds))
    start.stop()
    damage_block(tmp_path / "replica-0", end=128)
    engine = start(kinds=kinds)
    assert [loaded(engine), loaded(engine)] == [0 if kinds[1:] else 96, 192]
    assert engine.store.stats().damaged_blocks == 1


@pytest.mark.parametrize("kinds", [("full",), ("full", "window")], ids=str)
def test_a_failed_load_does_not_block_the_loads_behind_it(start, monkeypatch, kinds):
    prompts = [[number + 5] * 100 for number in range(4)]
    for pages in range(16, 36, 4):
        engine = start({"host": 0}, kinds=kinds, pages=pages)
        for tokens in prompts:
            loaded(engine, tokens)
        assert engine.scheduler.reset_prefix_cache()
        with monkeypatch.context() as patch:
            break_copies(patch, lambda _, is_load, faults=iter([True]): is_load and next(faults, False))  # noqa: B008
            requests = [engine.add(tokens) for tokens in prompts]
            engine.drain()
        assert {request.status for request in requests} == {RequestStatus.FINISHED_LENGTH_CAPPED}


def test_a_block_that_one_rank_failed_to_store_is_a_miss_for_all(start, monkeypatch):
    engine = start(tp=4)
    with monkeypatch.context() as patch:
        break_copies(patch, lambda worker, _: worker is engine.ranks[2].connector._worker.paged)
        loaded(engine)
    assert [loaded(engine), loaded(engine)] == [0, 192]


def test_other_requests_run_while_the_disk_stalls_and_the_load_is_given_up(start, monkeypatch):
    loaded(start())
    engine, gate = start({"timeout": 5}), Gate(monkeypatch, Batch, "read")
    waiting, other = engine.add(PROMPT), engine.add([9] * 20, generate=3)
    while not other.is_finished():
        engine.step()
    assert waiting.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    engine.drain()
    assert waiting.status == RequestStatus.FINISHED_LENGTH_CAPPED
    gate.open()


def test_a_salt_and_a_medium_are_part_of_the_key(start):
    def image(name):
        place = PlaceholderRange(offset=70, length=8)
        feature = MultiModalFeatureSpec(data=None, modality="image", identifier=name, mm_position=place)
        return SimpleNamespace(**{**vars(request), "mm_features": [feature], "request_id": name})

    engine = start()
    assert [loaded(engine, cache_salt=salt, kv_seed=salt or "") for salt in (None, "a", "b", "a")] == [0, 0, 0, 192]
    request, side = engine.add(PROMPT), engine.connector._side
    keys = [side._track(image(name)).request._prefix.anchor.keys for name in ("cat", "dog")]
    assert [a == b for a, b in zip(*keys, strict=True)] == [True, True, False, False, False, False]


def test_an_adapter_is_known_by_its_files_and_not_its_name(start, tmp_path):
    adapters = tmp_path / "adapters"

    def lora(engine, folder, name="sql", loaded_from=None):
        weights = (adapters / (loaded_from or folder) / "adapter_model.safetensors").read_text()
        return loaded(engine, lora_request=LoRARequest(name, 1, str(adapters / folder)), kv_seed=weights)

    def write(folder, weights):
        (adapters / folder).mkdir(parents=True, exist_ok=True)
        (adapters / folder / "adapter_model.safetensors").write_text(weights)

    def now():
        (tmp_path / "clock").touch()
        return (tmp_path / "clock").stat().st_ctime

    def restart():
        """As if the process had begun just now, by the file system's coarse clock."""
        engine, before = start(), now()
        wait_for(lambda: now() > before)
        engine.connector._side._identity._started = now()
        return engine

    write("one", "weights 1")
    write("two", "weights 2")
    (adapters / "current").symlink_to("one")
    engine = restart()
    assert [loaded(engine), lora(engine, "one"), lora(engine, "two"), lora(engine, "one")] == [0, 0, 0, 192]
    engine = restart()
    assert lora(engine, "current", name="renamed") == 192

    # The worker still has the first weights, so the second's KV must not be served.
    (adapters / "current").unlink()
    (adapters / "current").symlink_to("two")
    assert lora(engine, "current", name="renamed", loaded_from="one") == 0
    write("one", "weights 3")
    assert [lora(engine, "one"), lora(engine, "one")] == [0, 192]
    assert lora(restart(), "one") == 0


def test_the_settings_of_media_processing_are_part_of_the_key():
    def processing(**settings):
        return setting("model_config.multimodal_config", MultiModalConfig(**settings))

    def fingerprint(options):
        config = make_config({})
        options["tweak"](config)
        return describe_model(config)

    variants = [{}, {"mm_processor_cache_gb": 1}, {"mm_processor_kwargs": {"do_normalize": False}}]
    first, *others = (fingerprint(processing(**settings)) for settings in variants)
    assert [other == first for other in others] == [True, False]


@pytest.mark.parametrize("kinds", [("full",), ("full", "window")], ids=str)
def test_a_recorded_trace_is_planned_as_the_engine_hit(start, tmp_path_factory, kinds):
    extra = {"trace": str(tmp_path_factory.mktemp("recording") / "trace.jsonl")}
    hits = [loaded(start(extra, kinds=kinds), tokens) for tokens in (PROMPT, [*PROMPT, 1, 2], PROMPT[::-1])]
    start.stop()
    assert replayed_hits(extra["trace"]) == hits == [0, 192, 0]


def test_a_second_handshake_after_sleep_keeps_the_store(start):
    engine = start()
    loaded(engine)
    engine.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): engine.ranks[0].connector.get_handshake_metadata()})
    assert loaded(engine) == 192


def test_a_reset_removes_everything_even_with_stores_in_flight(start):
    engine = start(overlap=True)
    loaded(engine, [5] * 100)
    engine.add(PROMPT, generate=60)
    engine.step()
    assert engine.scheduler.reset_connector_cache()
    engine.drain()
    assert [tier.blocks for tier in engine.store.stats().tiers.values()] == [0, 0, 0]
    assert [loaded(engine), loaded(engine)] == [0, 192]
    engine = start()
    assert [loaded(engine), loaded(engine, [5] * 100)] == [0, 0]


def flood(engine, **wishes):
    for i in range(6):
        engine.ask([i + 5] * 200, wishes)


def test_a_request_can_opt_out_or_be_low(start):
    engine = start({"host": 10 * 2048, "disk": 0})
    assert [loaded(engine, wishes={"skip": True}), loaded(engine), loaded(engine, wishes={"skip": True})] == [0, 0, 0]
    flood(engine, priority="low")
    assert loaded(engine) == 192
    flood(engine)
    assert loaded(engine) == 0


@pytest.mark.parametrize(
    "wishes",
    [
        {"pinn": True},
        {"pin": {"ttl": -1}},
        {"pin": {"tier": []}},
        {"priority": 3},
        [1],
        {"delete": True},
        {"pin": [{}] * 9},
    ],
)
def test_a_bad_wish_is_answered_with_its_cause_and_stores_nothing(start, wishes):
    engine = start()
    assert engine.ask(PROMPT, wishes)["error"]
    assert engine.store.stats().stored_blocks == 0


def test_engines_share_a_service_miss_while_it_hangs_and_use_it_again(start, tmp_path):
    other, salted = list(range(300, 500)), tenant_of(SimpleNamespace(cache_salt="salt"))
    with Tierkv(tmp_path) as service:
        patient, shape = {"path": service.url, "timeout": 200}, {"kinds": ("full", "window"), "tp": 2}
        engine = start(patient, **shape)
        pin_id = pin_of(engine.ask(PROMPT, {"pin": True}))
        wait_for(engine.store.pins)
        engine = start(patient, **shape)
        assert [loaded(engine), loaded(engine, cache_salt="salt", kv_seed="salt")] == [192, 0]
        assert engine.store._core.counters.hit_tokens["remote"] == 192
        assert [pin.id for pin in engine.store.pins()] == [pin_id]
        engine = start(patient | {"timeout": 3}, **shape)
        with service.frozen():
            assert [loaded(engine), loaded(engine, other)] == [0, 0]
        wait_for(lambda: engine.store.lookup(PROMPT, tenant=salted).tokens == 192)
        assert loaded(start(patient, **shape), other) == 192
        start.stop()


def test_a_request_can_pin_and_an_operator_can_list_and_release(start, tmp_path, capsys):
    engine = start({"host": 12 * 2048})
    (pin_id,) = {pin_of(engine.ask(PROMPT, {"pin": {"ttl": 600, "tokens": 130}})) for _ in range(2)}
    wait_for(engine.store.pins)
    flood(engine)

    engine = start({"host": 12 * 2048})
    assert loaded(engine) == 192
    assert engine.store.stats().tiers["host"].hit_tokens == 128
    capsys.readouterr()
    assert main(["pins", str(tmp_path), "--json"]) == 0
    assert [(pin["id"], pin["tokens"]) for pin in json.loads(capsys.readouterr().out)["pins"]] == [(pin_id, 128)]
    assert (main(["pins", str(tmp_path), "--release", pin_id]), engine.store.pins()) == (0, [])


def pin_of(said):
    return said["pin"] or said["pending_pin"]


def test_a_pin_is_reported_only_once_it_stands_and_a_refusal_is_told(start, monkeypatch):
    def said(tokens):
        """Of a request that ends after the pin's thread has."""
        request = engine.add(tokens, generate=200, params={"tierkv": {"pin": True}})
        while not ((tracked := engine.connector._side._tracked.get(request.request_id)) and tracked.pins):
            engine.step()
        while not tracked.pins[0][1].done():
            engine.step() if engine.connector._side.cache.busy else time.sleep(0.001)
        engine.drain()
        return engine.answers[request.request_id].kv_transfer_params["tierkv"]

    engine = start({"host": 12 * 2048})
    with monkeypatch.context() as patch:
        gate = Gate(patch, Pinning, "add")
        early = engine.ask(PROMPT[:70], {"pin": True})
        gate.open()
    made, refused = said(PROMPT[:70]), said([9, *PROMPT])
    assert (early["pin"], early["pending_pin"]) == (None, made["pin"])
    assert [pin.id for pin in engine.store.pins()] == [made["pin"]]
    assert (refused["pin"], "pending_pin" in refused, "raise pin_fraction" in refused["error"]) == (None, False, True)
    assert "not stored whole" in start({"host": 2048, "disk": 0}).ask(PROMPT, {"pin": True})["error"]


def test_a_request_can_ask_why_it_missed(start):
    engine = start()
    engine.ask(PROMPT)
    why = engine.ask([*PROMPT[:70], 9, *PROMPT[71:]], {"explain": True})["explain"]
    assert (why["reason"], why["token"], "differs from a stored prefix" in why["text"]) == ("diverges", 64, True)
    assert "explain" not in engine.ask(PROMPT)


def hint(action, **payload):
    return {"kv_hints": KvHintsEnvelope("0.1", "message", [KvHintAction("action", action, "1.0", payload)])}


@pytest.mark.parametrize("kinds", [("full",), ("full", "state")], ids=str)
def test_retain_and_release_hints_are_pins_of_their_own_tenant(start, kinds):
    engine = start(kinds=kinds)

    def pins():
        engine.connector._side._pinner._thread.submit(int).result()
        return engine.store.pins()

    engine.ask(PROMPT, **hint("cpu.retain", lease_id="agent 7", ttl_s=99_999))
    (pin,) = pins()
    engine.ask(PROMPT, **hint("cpu.retain", lease_id="agent 7", ttl_s=1))
    engine.ask([5], cache_salt="other", **hint("cpu.release", lease_id="agent 7"))
    assert (pins(), pin.tokens) == ([pin], 192)
    engine.ask([5], **hint("cpu.release", lease_id="agent 7"))
    assert pins() == []


def test_events_name_the_blocks_as_vllm_does_and_follow_them_out(start):
    def publish(config):
        config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")

    def stored(medium):
        chosen = [event for event in events if type(event).__name__ == "BlockStored" and event.medium == medium]
        blocks = [
            zip(e.block_hashes, [e.parent_block_hash, *e.block_hashes], e.extra_keys, strict=False) for e in chosen
        ]
        return [block for some in blocks for block in some], [token for e in chosen for token in e.token_ids]

    engine, events = start(tweak=publish), []
    engine.scheduler.kv_event_publisher.publish = lambda batch: events.extend(batch.events)
    loaded(engine, cache_salt="secret")
    assert stored("STORAGE") == stored("GPU")
    assert len(stored("STORAGE")[0]) == 12
    engine.store.delete(everything=True)
    loaded(engine, [5])
    (removed,) = [event for event in events if type(event).__name__ == "BlockRemoved" and event.medium == "STORAGE"]
    assert set(removed.block_hashes) == {block[0] for block in stored("STORAGE")[0]}


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (setting("parallel_config.prefill_context_parallel_size", 2), "prefill context parallelism"),
        (setting("speculative_config", SimpleNamespace(method="extract_hidden_states")), "extract_hidden_states"),
        ({"kinds": ("ring",)}, "no KV cache that a later request could reuse"),
        ({"extra": {"equal_ranks": "twice"}}, "'once' or 'each'"),
        ({"extra": {"event_medium": "GPU"}}, "'CPU' or 'STORAGE'"),
        ({"extra": {"vllm_version": 0.35}}, "vllm_version must be text"),
        (setting("model_config.runner_type", "pooling"), "pooling"),
        (setting("load_config.load_format", "dummy") | {"extra": {"fingerprint": None}}, "dummy"),
        (setting("cache_config.enable_prefix_caching", False) | {"kinds": ("full", "state")}, "prefix-caching"),
        (
            setting("compilation_config.static_forward_context", {"x": type("PrefillPrefixLMAttention", (), {})()}),
            "prefix language",
        ),
        ({"kinds": ("full", "cross")}, "CrossAttention"),
        ({"extra": {"hosts": "1GiB"}}, "Did you mean 'host'"),
        ({"extra": {"fingerprnt": "x"}}, "Did you mean 'fingerprint'"),
        ({"extra": {"path": "http://127.0.0.1:1", "disk": "1GiB"}}, "Give it to `tierkv serve`"),
        ({"extra": {"gpu": "1GiB"}}, "own pages are the GPU tier"),
        ({"extra": {"host": 100}}, "smaller than one block"),
    ],
)
def test_what_cannot_be_made_correct_is_refused_at_the_start(start, options, reason):
    with pytest.raises(ConfigError, match=reason):
        start(**options)
