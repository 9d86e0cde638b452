import csv
import json
import re
import shlex

import pytest

from tests.cli.test_plan import CHAINS, TOKEN, folder, plan  # noqa: F401
from tests.planner.flagships import FLAGSHIPS
from tests.planner.traces import BLOCK, mooncake, reference_hits
from tests.support.browser import needs_chromium, shown
from tierkv.cli.main import main
from tierkv.settings import Settings

# ruff: noqa: F811

BUSY = *TOKEN, "--machines", 4, "--traffic", 4000, "--prefill-speed", 2000
ONE = *TOKEN, "--machines", 1, "--gpus", 1, "--policy", "lru", "--disk", 0


def test_savings_are_only_those_beyond_the_engines_own_cache(plan):
    found = plan(*ONE, "--engine-cache", f"{10 * 64}MiB", "--host", f"{40 * 64}MiB")
    own, both = reference_hits(CHAINS, 10), reference_hits(CHAINS, 40)
    assert found["hit_tokens_by_source"] == {"engine": own, "host": both - own, "disk": 0, "shared": 0}
    hours = (both - own) / 10_000 / found["trace"]["seconds"] * 730
    assert 0.9 * hours < found["plan"]["per_month"]["saved_gpu_hours"] < hours  # The rest goes on the reloads.
    alone = plan(*TOKEN, "--policy", "lru", "--engine-cache", f"{10 * 64}MiB", "--host", f"{40 * 64}MiB")
    for key in ("saved_dollars", "net_dollars"):
        assert alone["per_month"][key] == pytest.approx(found["plan"]["per_month"][key], rel=0.02)
    assert alone["first_token_seconds"]["cached"] == pytest.approx(found["plan"]["first_token_seconds"])
    assert alone["hit_tokens"] == both


def test_one_store_saves_against_as_many_engines_as_the_traffic_keeps_busy(plan):
    flags = *TOKEN, "--policy", "lru", "--host", "64GiB", "--prefill-speed", 20
    found, total = plan(*flags, "--engine-cache", f"{4 * 64}MiB"), sum(len(chain) * BLOCK + 7 for chain in CHAINS)
    replicas = next(n for n in range(1, 99) if total - reference_hits(CHAINS, 4 * n) <= n * 20 * 149 * 9)
    assert found["engine"]["replicas"] == replicas > 1
    hours = (found["hit_tokens"] - reference_hits(CHAINS, 4 * replicas)) / 20 / (149 * 9) * 730
    assert found["per_month"]["saved_gpu_hours"] == pytest.approx(hours, rel=0.01)


@pytest.mark.parametrize(("flags", "start"), [(["--machines", "1"], "Buy nothing"), ([], "No cache")])
def test_where_the_engines_hold_everything_it_says_to_buy_nothing(capsys, flags, start):
    assert main(["plan", "trace.jsonl", *flags]) == 0
    assert capsys.readouterr().out.startswith(start)


def test_a_store_is_larger_than_the_knee_if_the_engines_hold_that_much(plan):
    knee = plan(*TOKEN, "--engine-cache", 0)["knee"]["capacity_bytes"]
    found = plan(*TOKEN, "--engine-cache", knee, "--prefill-speed", 500)
    assert found["hit_ratio"] > found["knee"]["hit_ratio"] == found["engine"]["hit_ratio"]
    assert found["per_month"]["net_dollars"] > 0


def test_every_option_keeps_to_the_limits_and_its_drives_last(plan):
    found = plan(*BUSY, "--traffic", 300, "--engine-cache", "1GiB", "--max-host", "100GiB", "--max-drives", 3)
    options = found["options"]
    assert len(options) > 2
    assert all(o["host_bytes"] <= 100 * 2**30 and o["drives"] <= 3 and o["wear"] <= 1 for o in options)
    assert {bool(option["drives"]) for option in options} == {True, False}
    assert options[0]["per_month"]["net_dollars"] == max(option["per_month"]["net_dollars"] for option in options) > 0


def test_drives_are_bought_for_their_writes(plan):
    found = plan(*BUSY, "--host", "32GiB", "--disk", "1TiB", "--disk-ratio", 1)["plan"]
    terabytes, writes = map(float, re.findall(r"[\d.]+", found["drive"]))
    written = len({block for chain in CHAINS for block in chain}) * 2**26 * 1000 * 86_400 / (149 * 9)
    assert found["written_bytes_per_day"] >= 0.99 * written
    assert found["wear"] == pytest.approx(
        found["written_bytes_per_day"] / (found["drives"] * terabytes * 1e12 * writes)
    )
    assert any("rated for" in line for line in plan(*BUSY, "--disk", "1TiB", "--max-drives", 1)["warnings"])


def test_a_shared_tier_makes_up_for_round_robin_and_its_requests_are_charged(plan, folder):
    (folder / "trace.jsonl").write_text(mooncake([[1, 2]] * 2))
    flags = *TOKEN, "--machines", 2, "--gpus", 1, "--routing", "round-robin", "--disk", 0
    assert plan(*flags)["hit_tokens"] == 0
    found = plan(*flags, "--shared", "s3")
    assert found["hit_tokens_by_source"]["shared"] == 2 * BLOCK
    # Four blocks of 256 tokens are put, asked about and fetched, and each request makes four lookups, in 9 seconds.
    dollars = (4 * 5 + (2 * 4 + 2 * 4) * 0.4) / 1e6 * 730 * 3600 / 9
    assert found["plan"]["per_month"]["shared_requests_dollars"] == pytest.approx(dollars)
    assert (found["plan"]["network_gbit"], found["settings"]["block_tokens"]) == (25, 256)
    assert any("costs more than it saves" in line for line in found["warnings"])


def test_a_target_and_a_budget_choose_among_the_options(plan):
    best = plan(*BUSY, "--policy", "lru")["plan"]
    target = plan(*BUSY, "--policy", "lru", "--target-hit", best["hit_ratio"] / 2)["plan"]
    budget = plan(*BUSY, "--policy", "lru", "--budget", best["per_month"]["hardware_dollars"] / 2)["plan"]
    assert best["hit_ratio"] / 2 <= target["hit_ratio"] < best["hit_ratio"]
    assert budget["per_month"]["hardware_dollars"] <= best["per_month"]["hardware_dollars"] / 2


def test_the_command_has_settings_that_a_store_takes_and_the_ranks_that_fit(plan, folder):
    (folder / "a model").mkdir()
    (folder / "a model" / "config.json").write_text(json.dumps(FLAGSHIPS["gpt-oss"]))
    found = plan("--model", "a model", "--machines", 2, "--disk", "20TiB", "--kv-dtype", "fp8", "--shared", "valkey")
    *words, config = shlex.split(found["command"])
    assert words[:5] == ["vllm", "serve", "a model", "--tensor-parallel-size", "8"]
    assert words[-3:-1] == ["--kv-cache-dtype", "fp8"]
    settings = Settings.parse(json.loads(config)["kv_connector_extra_config"])
    assert (settings.host, settings.disk) == (found["plan"]["host_bytes"], 20 * 2**40)
    assert len(settings.paths) == found["plan"]["drives"] > 1


def test_one_store_says_when_the_traffic_or_the_model_needs_more_than_a_machine(plan, folder):
    warnings = plan(*TOKEN, "--host", "7TiB", "--prefill-speed", 10)["warnings"]
    assert [any(words in line for line in warnings) for words in ("--max-host", "replicas busy")] == [True, True]
    assert plan(*TOKEN, "--budget", 1000, "--disk", 0, "--max-host", "1GiB")["tiers"]["host"]["capacity_bytes"] <= 2**30
    (folder / "config.json").write_text(json.dumps(FLAGSHIPS["DeepSeek V3"]))
    found = plan("--model", "config.json", "--host", "1GiB")
    assert "too much for --ranks 1" in found["warnings"][0]
    assert found["engine"]["hit_ratio"] == found["unbounded_hit_ratio"]


def test_a_fleet_for_a_model_that_needs_larger_gpus_gets_them_with_a_warning(plan, folder):
    (folder / "config.json").write_text(json.dumps(FLAGSHIPS["DeepSeek V3"] | {"quantization_config": {"bits": 8}}))
    found = plan("--model", "config.json", "--machines", 2)
    assert found["fleet"]["engine_cache"] == pytest.approx(0.9 * 8 * 141e9 - found["model"]["weight_bytes"])
    assert any("GPUs of 141 GB" in line for line in found["warnings"])


def test_the_bound_of_a_model_with_states_is_what_a_store_with_room_for_all_hits(plan, folder):
    (folder / "config.json").write_text(json.dumps(FLAGSHIPS["Qwen3.5"]))
    found = plan("--model", "config.json", "--host", "1TiB")
    assert 0 < found["hit_ratio"] == pytest.approx(found["unbounded_hit_ratio"], rel=0.02)
    assert found["unbounded_hit_ratio"] < 0.9 * found["curve"][-1]["hit_ratio"]


def test_the_csv_has_the_options(plan, folder):
    found = plan(*BUSY, "--csv", "plan.csv")
    plan(*BUSY, "--csv", "plan.csv")
    rows = csv.DictReader((folder / "plan.csv").read_text().splitlines())
    wanted = [found["engines_alone"], found["plan"], *found["options"]]
    assert [float(row["net_dollars"]) for row in rows] == [part["per_month"]["net_dollars"] for part in wanted]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu 1GiB", "neither --gpu"),
        ("--ranks 3", "do not divide"),
        ("--host 0", "needs some host memory"),
        ("--machines 5000", "4,096 machines"),
        ("--shared s3 --shared-size 1TiB", "needs --shared valkey"),
        ("--disk 60TiB --max-drives 1", "Raise --max-drives"),
        ("--gpu-memory 2GB --gpus 1", "leaves no room"),
        ("--target-hit 0.99", "hits at most"),
        ("--budget 0.01", "Raise --budget"),
    ],
)
def test_what_cannot_be_done_is_said(flags, message, capsys):
    assert main(["plan", "trace.jsonl", "--machines", "2", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@needs_chromium
def test_the_report_has_the_options_side_by_side(plan, folder):
    found = plan(*BUSY, "--shared", "valkey", "--html", "report.html")
    with shown(url := (folder / "report.html").as_uri(), width=1000) as (page, fetched):
        cells = page.locator("tr", has_text="Input tokens hit").locator("td").all()[3:]
        assert [cell.inner_text() for cell in cells] == [f"{option['hit_ratio']:.1%}" for option in found["options"]]
        boxes = [cell.bounding_box() for cell in cells]
        assert (len(boxes) > 2, len({box["y"] for box in boxes})) == (True, 1)
        assert boxes[-1]["x"] + boxes[-1]["width"] <= 1000
        assert page.inner_text("pre") == found["command"]
        page.set_viewport_size({"width": 360, "height": 700})
        assert (fetched, page.evaluate("document.documentElement.scrollWidth")) == ([url], 360)
