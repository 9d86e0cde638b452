import csv
import gzip
import json
import re
import subprocess
import sys

import pytest

from tests.planner.traces import BLOCK, mooncake, reference_hits, sessions
from tests.support.browser import needs_chromium, shown
from tests.traces.test_tokens import TEMPLATE, saved_tokenizer
from tierkv.cli.main import main
from tierkv.planner import progress
from tierkv.planner.curve import Curve
from tierkv.planner.workloads import WORKLOADS, make_workload

CHAINS = sessions(1, requests=150)
TOKEN = "--bytes-per-token", "128KiB"
BLOCK_MIB = 64
NO_ENGINE = "--engine-cache", "0"  # One would hold all of this trace.


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace.jsonl").write_text(mooncake(CHAINS))
    return tmp_path


@pytest.fixture
def plan(capsys):
    def plan(*flags):
        assert main(["plan", "trace.jsonl", *map(str, flags), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return plan


def sizes(found):
    return {name: tier["capacity_bytes"] for name, tier in found["tiers"].items() if tier["capacity_bytes"]}


def test_standard_input_is_planned_without_torch_or_transformers(folder):
    config = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 1}
    (folder / "config.json").write_text(json.dumps(config))
    program = (
        "import sys; from tierkv.cli.main import main;"
        "main('plan - --model config.json --host 10MiB --policy lru --json'.split());"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    data = gzip.compress(mooncake(CHAINS).encode())
    found = json.loads(
        subprocess.run([sys.executable, "-c", program], input=data, capture_output=True, check=True).stdout
    )
    assert found["input_tokens"] == sum(len(chain) * BLOCK + 7 for chain in CHAINS)
    assert found["hit_tokens"] == found["tiers"]["host"]["hit_tokens"] == reference_hits(CHAINS, 20)


def test_a_disk_holds_more_only_when_the_dtype_is_known(plan):
    flags = *TOKEN, "--disk", f"{20 * BLOCK_MIB}MiB", "--policy", "lru"
    assert plan(*flags)["hit_tokens"] == reference_hits(CHAINS, 20)
    assert plan(*flags, "--kv-dtype", "bf16")["hit_tokens"] == reference_hits(CHAINS, 26)
    assert plan(*flags, "--disk-ratio", 2)["hit_tokens"] == reference_hits(CHAINS, 40)


def test_the_recommendation_comes_first_and_its_flags_give_the_same_plan(plan, capsys):
    assert main(["plan", "trace.jsonl", *NO_ENGINE]) == 0
    text = capsys.readouterr().out
    again = plan(*re.match(r"Recommended: .* \((.*)\)\n", text)[1].split())
    assert f"It hits {again['hit_ratio']:.1%}" in text.splitlines()[1]
    assert (sizes(again), text.count("<- knee")) == (sizes(plan(*NO_ENGINE)), 1)


@pytest.mark.parametrize("policy", ["lru", "adaptive", "optimal"])
def test_a_target_is_met_and_a_smaller_cache_misses_it(plan, policy):
    found = plan(*TOKEN, "--target-hit", "45%", "--disk", 0, "--policy", policy)
    smaller = plan(*TOKEN, "--host", int(sizes(found)["host"] * 0.8), "--policy", policy)
    assert found["hit_ratio"] >= 0.45 > smaller["hit_ratio"]


def test_the_cheapest_mix_has_a_disk_unless_that_is_too_slow_or_wears_out(plan, folder):
    for endurance, read, write, tier in [
        (1e4, 9, 9, "disk"),
        (1, 9, 9, "host"),
        (1e4, 9, 1e-3, "host"),
        (1e4, 1, 9, "host"),
    ]:
        profile = f"disk = {{drive_writes_per_day={endurance}, read_gb_s={read}, write_gb_s={write}}}"
        (folder / "disk.toml").write_text(profile)
        assert list(sizes(plan(*TOKEN, "--target-hit", 0.4, "--profile", "disk.toml"))) == [tier]
    slow = plan(*TOKEN, "--disk", "1TiB", "--profile", "disk.toml")
    assert slow["tiers"]["disk"]["break_even_tokens"] is None
    assert any("slower than recomputing" in warning for warning in slow["warnings"])


def test_a_budget_buys_all_that_it_can_and_nothing_useless(plan):
    block_dollars = BLOCK_MIB * 2**20 / 1e9 * 10 / 48
    found = plan(*TOKEN, "--budget", 20.5 * block_dollars, "--disk", 0, "--policy", "lru")
    assert found["hit_tokens"] == reference_hits(CHAINS, 20)
    found = plan(*TOKEN, "--budget", "$1000")
    assert (found["hit_ratio"], found["per_month"]["hardware_dollars"] < 3) == (found["unbounded_hit_ratio"], True)


def test_traffic_that_shares_nothing_needs_no_cache(folder, capsys):
    (folder / "trace.jsonl").write_text(mooncake([[1], [2], []]))
    assert main(["plan", "trace.jsonl", "--html", "report.html"]) == 0
    assert capsys.readouterr().out.startswith("No cache")


def test_a_stray_time_that_would_thin_out_the_traffic_is_warned_of(plan, folder):
    assert plan("--host", "1GiB")["warnings"] == []
    (folder / "trace.jsonl").write_text(mooncake(CHAINS).replace('"timestamp": 9000,', '"timestamp": 9e9,'))
    assert "No request comes for 104 days" in plan("--host", "1GiB")["warnings"][0]


def test_a_cache_that_loses_money_in_the_replay_is_not_recommended(plan):
    assert sizes(plan(*NO_ENGINE, "--max-idle", 0.001)) == {}


def test_agents_share_the_most_and_every_workload_is_the_same_at_each_run():
    traces = {name: make_workload([name], rate=1, requests=600) for name in WORKLOADS}
    shares = {name: Curve(trace).ceiling / sum(trace.tokens) for name, trace in traces.items()}
    assert 0.3 < min(shares.values()) < max(shares.values()) == shares["agent"]
    assert make_workload(["chat"], rate=1, requests=600).tokens == traces["chat"].tokens


def test_with_no_trace_it_plans_a_built_in_workload_and_shows_progress(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    assert main(["plan", "--workload", "chat", "--host", "1TiB", "--policy", "lru", "--block-tokens", "2048"]) == 0
    out, err = capsys.readouterr()
    assert "2,048." in out
    assert ("the built-in chat workload" in out, "Replaying host 1.0 TiB:   0%" in err) == (True, True)


@pytest.mark.slow
def test_a_tokenizer_is_loaded_without_torch(folder):
    saved_tokenizer(folder / "tokenizer", TEMPLATE)
    (folder / "trace.jsonl").write_text(json.dumps([{"role": "user", "content": "Hi"}]))
    program = (
        "import sys; from tierkv.cli.main import main;"
        "assert main('plan trace.jsonl --tokenizer tokenizer'.split()) == 0 and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_log_is_counted_with_the_tokenizer_if_there_is_one(plan, folder):
    saved_tokenizer(folder / "tokenizer", TEMPLATE)
    (folder / "trace.jsonl").write_text(2 * (json.dumps([{"role": "user", "content": "Hi-Hi-Hi"}]) + "\n"))
    assert plan("--tokenizer", "tokenizer")["input_tokens"] == 2 * 3
    config = {"model_type": "qwen2", "num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8}
    (folder / "config.json").write_text(json.dumps(config))
    found = plan("--model", "config.json")
    assert (found["input_tokens"], any("approximate" in line for line in found["assumptions"])) == (2 * 6, True)


def test_the_csv_has_the_figures_of_the_json(plan, folder):
    plan("--csv", "plan.csv")
    found = plan("--gpu", "256MiB", "--host", "1GiB", "--csv", "plan.csv")
    rows = csv.DictReader((folder / "plan.csv").read_text().splitlines())
    wanted = [found, *found["tiers"].values(), *found["curve"]]
    assert [int(row["hit_tokens"]) for row in rows] == [part["hit_tokens"] for part in wanted]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target-hit 0.99", r"No cache hits 99.0%.*it hits \d"),
        ("--target-hit 30", "is a ratio"),
        ("--target-hit 0.3 --gpu 0 --host 0 --disk 0", "No mix hits"),
        ("--budget 1 --host 1TiB", "cost more than"),
        ("--host 64", "smaller than one block"),
        ("--host lots", "not a size"),
        ("--bytes-per-token 1GiB", "A block of 512 tokens would take"),
        ("--disk 1TiB --disk-ratio 0.001", "A block of 512 tokens would take"),
        ("--csv out --html out", "its own file"),
        ("--kv-dtype int3", "not known"),
        ("--model absent.json", "Cannot read"),
        ("--model no/such/model", "^tierkv: 'no/such/model' is no file"),
        ("--workload chat", "not both"),
        ("--csv trace.jsonl", "did not write it"),
        ("--html absent/report.html", "a folder that exists"),
        ("--csv - --json", "Only one"),
    ],
)
def test_what_cannot_be_done_is_said(flags, message, capsys, folder):
    assert main(["plan", "trace.jsonl", *flags.split()]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert (folder / "trace.jsonl").read_text() == mooncake(CHAINS)


@pytest.mark.slow
@needs_chromium
def test_the_report_stands_alone_fits_a_phone_and_keeps_names_as_text(folder):
    name = "<img src=x>.jsonl"
    (folder / "trace.jsonl").rename(name)
    assert main(["plan", name, *NO_ENGINE, "--html", "report.html"]) == 0
    with shown(url := (folder / "report.html").as_uri(), width=360) as (page, fetched):
        assert (fetched, page.evaluate("document.documentElement.scrollWidth")) == ([url], 360)
        assert name in page.inner_text("body")
        assert page.locator("polyline").bounding_box()["width"] > 200


def test_bench_writes_the_profile_that_plan_uses_and_predicts_a_live_store(plan, folder, capsys):
    (folder / "drive").mkdir()
    flags = "--host", "8MiB", "--disk", "256MiB", "--path", "drive", "--seconds", "200", "--json"
    assert main(["bench", "trace.jsonl", *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    predicted, measured = found["predicted"], found["measured"]
    assert predicted["requests"] == measured["requests"] == len(CHAINS)
    for key in ("host_hit_tokens", "disk_hit_tokens", "written_bytes"):
        assert 0 < predicted[key] == pytest.approx(measured[key], rel=0.05)
    assert not list((folder / "drive").iterdir())
    speeds = f"host {found['tiers']['host']['read_gb_s']:.3g}"
    assert any("tierkv bench" in line and speeds in line for line in plan()["assumptions"])
