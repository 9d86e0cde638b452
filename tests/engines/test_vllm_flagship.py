"""The launch lines of large models, through vLLM's real scheduler: copied ranks, drafters, roles and sleep."""

import logging

import pytest
import torch
from vllm.config import KVEventsConfig
from vllm.v1.request import RequestStatus

from tests.engines.asking import PROMPT, break_copies, loaded, setting
from tests.engines.simulated_rank import OLD
from tests.engines.simulated_vllm import Engine
from tests.support.servers import Tierkv
from tests.support.waiting import wait_for
from tierkv import ConfigError
from tierkv.connector.vllm import TierKVConnector
from tierkv.paged import PagedWorker, Report

pytest_plugins = ["tests.engines.starting"]


def stored_bytes(engine):
    return engine.store.stats().tiers["host"].used_bytes


def test_deepseek_v3_on_eight_ranks_is_stored_once(start):
    engine = start({"host": "64MiB"}, kinds=("mla",), tp=8, layers=61, pages=16, changes={"mla": {"head_size": 576}})
    assert [loaded(engine), loaded(engine)] == [0, 192]
    assert stored_bytes(engine) == 192 * 70_272


@pytest.mark.parametrize(
    ("options", "bytes_a_token"),
    [
        ({"kinds": ("mla",), "tp": 4}, 48),
        ({"kinds": ("mla",), "tp": 2, "pp": 2}, 2 * 48),
        ({"kinds": ("mla", "full"), "tp": 2}, 48 + 2 * 64),
        ({"kinds": ("mla",), "tp": 2, "dcp": 2}, 48),
        ({"kinds": ("full",), "tp": 4, "dcp": 2}, 2 * 64),
    ],
    ids=str,
)
def test_every_rank_gets_its_pages_back_and_equal_ones_take_no_room(start, options, bytes_a_token):
    loaded(start(**options))
    engine = start(**options)
    assert loaded(engine) == 192
    assert sum(group.block_bytes for group in engine.store.layout.groups) == 32 * bytes_a_token


def test_a_folder_with_every_ranks_copy_goes_on_so_until_it_is_emptied(start, caplog):
    shape = {"kinds": ("mla",), "tp": 4}
    loaded(start({"equal_ranks": "each"}, **shape))
    with caplog.at_level(logging.WARNING, "tierkv"):
        engine = start(**shape)
    assert (loaded(engine), stored_bytes(engine)) == (192, 4 * 192 * 48)
    assert "stored once, in 25% of the room" in caplog.text
    engine.store.delete(everything=True)
    engine = start(**shape)
    assert (loaded(engine), stored_bytes(engine)) == (0, 192 * 48)


@pytest.mark.parametrize("lookahead", [0, 1] if OLD else [0, 1, 3])
@pytest.mark.parametrize("kinds", [("full",), ("full", "window"), ("full", "state")], ids=str)
def test_a_drafters_pages_come_back(start, kinds, lookahead):
    """Each step checks them. They are written after the connector has been asked for its results."""
    loaded(start(kinds=kinds, lookahead=lookahead))
    assert loaded(start(kinds=kinds, lookahead=lookahead)) >= (160 if "state" in kinds else 192)


@pytest.mark.parametrize("lookahead", [1] if OLD else [1, 3])
def test_a_block_is_a_miss_if_a_token_that_its_drafter_read_is_another(start, lookahead):
    def changed_at(position):
        return [7 if at == position else token for at, token in enumerate(PROMPT)]

    engine = start(lookahead=lookahead)
    loaded(engine)
    places = 0, 127 + lookahead, 128 + lookahead
    assert [loaded(engine, changed_at(position)) for position in places] == [0, 96, 128]
    assert [loaded(engine, PROMPT[:length]) for length in (192 + lookahead, 191 + lookahead, 1)] == [192, 160, 0]


def test_a_drafters_pages_from_vllms_own_cache_are_stored_only_if_its_hashes_look_ahead(start):
    engine = start(lookahead=1)
    loaded(engine, wishes={"skip": True})
    engine.add(PROMPT)
    engine.drain()
    assert loaded(engine) == (0 if OLD else 192)


def test_saves_that_vllm_never_asks_for_are_given_up(start, monkeypatch):
    engine = start(lookahead=1)
    with monkeypatch.context() as patch:
        patch.setattr(engine.ranks[0].connector, "wait_for_save", lambda: None)
        loaded(engine)
    assert [loaded(engine), loaded(engine)] == [0, 192]


REPLAYED = {"mla window": {"policy": {"bounded_replay": True}}}


@pytest.mark.parametrize(
    "options", [{"kinds": ("ring", "mla")}, {"kinds": ("mla", "mla window", "ring"), "changes": REPLAYED}], ids=str
)
def test_groups_that_vllm_rebuilds_are_passed_over(start, options):
    loaded(start(**options))
    engine = start(**options)
    assert (loaded(engine), stored_bytes(engine)) == (192, 192 * 48)


def test_windows_are_kept_where_vllms_own_cache_keeps_them(start):
    shape, fork = {"kinds": ("full", "window")}, PROMPT[:130]
    engine = start(**shape)
    assert [loaded(engine, tokens) for tokens in (PROMPT, fork + [1] * 70, fork + [2] * 70, PROMPT)] == [0, 0, 128, 192]
    other = [token + 500 for token in PROMPT]
    engine = start(**shape, **setting("cache_config.prefix_cache_retention_interval", 128))
    assert [loaded(engine, tokens) for tokens in (other, other[:140], other[:100])] == [0, 128, 0]


def test_a_pin_of_a_prompts_start_has_its_window(start):
    engine = start(kinds=("full", "window"))
    engine.ask(PROMPT, {"pin": {"tokens": 100}})
    wait_for(engine.store.pins)
    assert [pin.tokens for pin in engine.store.pins()] == [96]


def _state_of(channels, page, window):
    return {"head_size": channels, "dtype": torch.float32, "block_size": page, "policy": {"sliding_window": window}}


_FP8 = {"dtype": torch.uint8, "block_size": 256}
# One layer that compresses by 4, with its indexer, and one that compresses by 128. The model has about 21 such pairs.
DEEPSEEK_V4 = {
    "mla:4": _FP8 | {"head_size": 584, "tokens_per_state": 4, "alignment": 576},
    "mla:indexer": _FP8 | {"head_size": 132, "tokens_per_state": 4, "alignment": 576},
    "mla:128": _FP8 | {"head_size": 584, "tokens_per_state": 128, "alignment": 576},
    "mla window:both": _FP8 | {"head_size": 2 * 584, "block_size": 64, "policy": {"sliding_window": 128}},
    "mla window:4": _state_of(2048, page=4, window=8),
    "mla window:indexer": _state_of(512, page=4, window=8),
    "mla window:128": _state_of(1024, page=8, window=128),
}


def test_deepseek_v4_takes_little_more_than_its_lasting_kv(start):
    def long_context(config):
        config.model_config.max_model_len = 8192
        config.scheduler_config.max_num_batched_tokens = config.scheduler_config.max_num_scheduled_tokens = 1024

    prompt, shape = list(range(8000)), {"kinds": tuple(DEEPSEEK_V4), "changes": DEEPSEEK_V4, "layers": 1, "pages": 1200}
    ratios = []
    for extra in ({}, {"retention": None}):
        engine = start({"host": "256MiB", "disk": 0, "block_tokens": 64} | extra, **shape, tweak=long_context)
        assert [loaded(engine, prompt), loaded(engine, prompt)] == [0, 7936]
        ratios.append(stored_bytes(engine) / (7936 * (584 / 4 + 132 / 4 + 584 / 128)))
    print(f"times the lasting KV, by default and with every window: {ratios}")
    assert ratios[0] < 2.2 < 80 < ratios[1]


@pytest.mark.parametrize(
    "shape",
    [
        {"kinds": ("window", "full")},
        {"kinds": ("state", "full")},
        {"kinds": tuple(DEEPSEEK_V4), "changes": DEEPSEEK_V4},
    ],
    ids=["window", "state", "deepseek v4"],
)
def test_events_speak_of_a_group_of_full_attention_in_its_own_pages(start, shape):
    def publish(config):
        config.kv_events_config = KVEventsConfig(enable_kv_cache_events=True, publisher="null")

    def pages(medium):
        return {
            (
                event.group_idx,
                event.kv_cache_spec_kind,
                name,
                parent,
                tuple(event.token_ids[at : at + event.block_size]),
            )
            for event in events
            if type(event).__name__ == "BlockStored" and event.medium == medium
            for at, name, parent in zip(
                range(0, len(event.token_ids), event.block_size),
                event.block_hashes,
                [event.parent_block_hash, *event.block_hashes],
                strict=False,
            )
        }

    engine, events = start({"host": "64MiB"}, **shape, pages=600, tweak=publish), []
    engine.scheduler.kv_event_publisher.publish = lambda batch: events.extend(batch.events)
    loaded(engine, list(range(257)))
    assert pages("STORAGE") <= pages("GPU")
    assert {page[1] for page in pages("STORAGE")} <= {"full_attention", "mla_attention"}
    assert sum(len(page[4]) for page in pages("STORAGE")) == 256


@pytest.mark.parametrize(("role", "loads", "stores"), [("kv_producer", 0, 192), ("kv_consumer", 192, 0)])
def test_a_producer_only_stores_and_a_consumer_only_loads(start, role, loads, stores):
    other = [token + 500 for token in PROMPT]
    loaded(start())
    engine = start(**setting("kv_transfer_config.kv_role", role))
    assert ([loaded(engine), loaded(engine, other)], engine.connector.may_load_async(None)) == ([loads, 0], bool(loads))
    assert loaded(start(), other) == stores


@pytest.mark.parametrize(("overlap", "late", "step"), [(False, 0, 2), (False, 1, 3), (True, 0, 3), (True, 1, 4)])
def test_a_hit_runs_as_soon_as_vllm_has_heard_that_its_copy_ended(start, monkeypatch, overlap, late, step):
    for module in ("cache", "site"):  # Else a step goes on without a daemon that is late, and the count is of time.
        monkeypatch.setattr(f"tierkv.paged.{module}.BRIEF_SECONDS", 20)
    engine, real, held = start({"timeout": 200}, overlap=overlap), PagedWorker._poll, [Report()] * late
    loaded(engine)
    monkeypatch.setattr(PagedWorker, "_poll", lambda worker: held.append(real(worker)) or held.pop(0))
    assert engine.scheduler.reset_prefix_cache()
    request, steps = engine.add(PROMPT, generate=9), 0
    while request.status != RequestStatus.RUNNING:
        engine.step()
        steps += 1
    assert steps == step


@pytest.mark.parametrize("kinds", [("mla",), ("mla", "window")], ids=str)
def test_a_load_that_fails_on_one_rank_is_recomputed_on_all(start, monkeypatch, kinds):
    engine = start({"step_bytes": 4096}, kinds=kinds, tp=2)
    loaded(engine)
    turns = iter([False, True])
    second = engine.ranks[1].connector._worker.paged
    break_copies(monkeypatch, lambda worker, is_load: is_load and worker is second and next(turns, False))
    assert loaded(engine) == (0 if kinds[1:] else 96)


def change_weights(engine, by=1.0):
    engine.ranks[-1].model.weight.data[7, 7] += by


def test_a_sleep_deletes_nothing_and_the_blocks_hit_while_the_weights_are_the_same(start):
    engine = start(tp=2)
    loaded(engine)
    engine.sleep()
    assert loaded(engine) == 192

    engine.sleep()
    engine.step()  # The weights may come after the engine has woken and taken steps.
    change_weights(engine)
    assert [loaded(engine, kv_seed="new weights") for _ in range(2)] == [0, 192]
    engine.sleep()
    assert loaded(engine, kv_seed="new weights") == 192

    engine.sleep()
    change_weights(engine, by=-1.0)
    assert [loaded(engine), loaded(start(tp=2))] == [192, 192]


def test_waking_has_the_weights_checked_though_the_sleep_reset_nothing(start):
    engine = start()
    loaded(engine)
    change_weights(engine)
    engine.connector.set_xfer_handshake_metadata_pp_aware({(0, 0): engine.ranks[0].connector.get_handshake_metadata()})
    assert loaded(engine, kv_seed="new weights") == 0


def test_another_connectors_handshake_is_refused_by_name(start, monkeypatch):
    monkeypatch.setattr(TierKVConnector, "get_handshake_metadata", lambda _: object())
    with pytest.raises(ConfigError, match=r"needs vLLM 0\.35"):
        start()


@pytest.mark.skipif(OLD, reason="it refuses pages of two sizes")
@pytest.mark.parametrize("dcp", [1, 4])
def test_the_start_says_when_states_will_seldom_lie_at_the_end_of_a_page(start, caplog, dcp):
    start(kinds=("full", "state"), tp=4, dcp=dcp)
    assert ("Most prompts will miss" in caplog.text) == (dcp > 1)


@pytest.mark.parametrize(
    ("name", "left"), [("weight", torch.nn.Parameter(torch.empty(0))), ("w13_weight", None)], ids=["packed", "experts"]
)
def test_after_a_sleep_an_engine_whose_weights_cannot_be_read_shares_nothing(start, name, left):
    engine = start()
    loaded(engine)
    setattr(engine.ranks[0].model, name, left)
    engine.sleep()
    assert [loaded(engine, kv_seed="who knows") for _ in range(2)] == [0, 192]
    assert loaded(start()) == 192


def test_neither_a_sleep_nor_a_reset_deletes_what_other_engines_share(start, tmp_path):
    with Tierkv(tmp_path) as service:
        shared = {"path": service.url, "timeout": 200, "host": "8MiB", "fingerprint": "weights", "block_tokens": 32}
        sleeper = start(shared)
        loaded(sleeper)
        sleeper.store.flush()
        sleeper.sleep()
        assert sleeper.scheduler.reset_connector_cache()
        assert (stored_bytes(sleeper), loaded(sleeper)) == (0, 0)
        other = Engine(shared)
        assert loaded(other) == 192
        other.close()
        start.stop()


def test_by_default_a_full_cache_declines_says_so_and_still_takes_a_pin(start):
    engine, loop = start({"host": 15 * 32 * 64, "disk": 0}), [[number] * 200 for number in range(5, 17)]
    for tokens in loop * 10:
        engine.ask(tokens)
    declined = [tokens for tokens in loop if engine.store.explain(tokens).reason == "declined"]
    assert "declined" in str(engine.ask(declined[0], {"explain": True}))
    engine.ask(declined[-1], {"pin": {"tokens": 192}})
    wait_for(engine.store.pins)
    assert [pin.tokens for pin in engine.store.pins()] == [192]


def test_the_cache_hears_how_each_answer_ended(start, monkeypatch):
    engine, endings = start(), []
    finish = (cache := engine.connector._side.cache).finish
    monkeypatch.setattr(cache, "finish", lambda request, ending=None: endings.append(ending) or finish(request, ending))
    unstopped = [engine.add(tokens) for tokens in (PROMPT, PROMPT[1:])]
    engine.drain()
    for tokens in PROMPT, PROMPT, PROMPT[1:]:
        engine.add(tokens, stop_at=[request.output_token_ids[0] for request in unstopped])
        engine.drain()
    assert endings.pop(0) == endings[0] == "length"
    assert endings[0] != endings[1] == endings[2] != endings[3]
