"""Worked out on paper."""

import numpy as np
import pytest

from tests.planner.traces import BLOCK, trace_of
from tierkv.errors import ConfigError
from tierkv.planner.costs import Costs, Work
from tierkv.planner.model import Model
from tierkv.planner.replay import Setup, Sizes
from tierkv.planner.sheets import load_sheet

HARDWARE = """
[host]
read_gb_s = 10
latency_ms = 9
[disk]
read_gb_s = 0.5
write_gb_s = 0.25
latency_ms = 0
drive_writes_per_day = 2
"""
PRICES = """
gpu = {per_hour = 2, memory_gb = 100}
host = {per_gb = 6, months = 30}
disk = {per_gb = 0.1, months = 50}
"""
MEGABYTE = Model("test", 10**6)


@pytest.fixture
def sheet(tmp_path):
    def sheet(kind, text):
        (tmp_path / "sheet.toml").write_text(text, encoding="utf-8-sig")
        return load_sheet(kind, tmp_path / "sheet.toml")

    return sheet


@pytest.fixture
def costs(sheet):
    def costs(model=MEGABYTE, speed=1000):
        trace = trace_of([[1, 2, 3], [1], [1, 2, 4], [9], [1, 2, 3]], seconds=900)  # An hour.
        return Costs(trace, Setup(model), sheet("hardware", HARDWARE), sheet("prices", PRICES), speed)

    return costs


def test_reloading_beats_recomputing_once_it_has_made_up_its_latency(costs):
    # A token takes 1 ms to compute, 0.1 ms from host memory and 2 ms from the disk.
    assert costs().reload(np.array([[0, 100, 0], [0, 0, 0], [0, 10, 10]])) == pytest.approx([0.019, 0, 0.021])
    assert [costs().break_even(tier) for tier in (1, 2)] == [pytest.approx(10, abs=1), None]


def test_a_window_and_a_state_are_loaded_once(costs):
    hybrid = costs(Model("test", 0, window_bytes=10**6, window=100, state_bytes=10**7))
    assert hybrid.reload(np.array([[0, 50, 0], [0, 5000, 0]])) == pytest.approx([0.015, 0.020])


def test_prefill_grows_with_the_square_of_the_length_and_falls_with_ranks(costs):
    model = Model("test", 1, ranks=2, token_flops=900e9, pair_flops=900e6)
    assert costs(model, speed=None).prefill(np.array([2000])) == pytest.approx([2 + 2])


def test_a_window_bounds_the_work_of_attention(costs):
    model = Model("test", 1, token_flops=1, near_flops=((100, 450e6),))
    assert costs(model, speed=None).prefill(np.array([50, 1000])) == pytest.approx([1250e-6, 95_000e-6])


def test_each_rank_loads_all_of_a_latent_that_is_stored_once(costs):
    assert costs(Model("test", 10**6, ranks=8, copies=8)).reload(np.array([[0, 100, 0]])) == pytest.approx([0.019])


def test_a_month_of_hardware_and_gpu_time(costs):
    found = costs().appraise(Sizes(10e9, 100e9, 1000e9), Work(1800, 90_000, 45e9))
    assert found.hardware == pytest.approx({"gpu": 146, "host": 20, "disk": 2})
    assert (found.saved_gpu_hours, found.saved) == pytest.approx((365, 730))
    assert (found.written_per_day, found.disk_busy) == pytest.approx((1080e9, 0.1))


def test_a_disk_that_would_wear_out_is_bought_larger(costs):
    found = costs().appraise(Sizes(disk=100e9), Work(0, 0, 50e9))
    assert (found.disk_to_buy, found.cost) == pytest.approx((600e9, 1.2))


@pytest.mark.parametrize(
    ("minutes", "least", "read_blocks", "unwritten"),
    [(60, 0, 6, 0), (30, 0, 5, 0), (15, 0, 2, 0), (5, 0, 0, 0), (30, 1024, 4, 2 * 519), (15, 1024, 0, 2 * 519)],
)
def test_a_providers_bill_follows_its_lifetime_and_minimum(costs, minutes, least, read_blocks, unwritten):
    rules = {"input": 2, "output": 10, "read": 0.1, "write": 1.25, "min_tokens": least, "lifetime_minutes": minutes}
    total, read = 11 * BLOCK + 5 * 7, read_blocks * BLOCK
    assert costs().bill(rules) == pytest.approx(
        {
            "hit_ratio": read / total,
            "input_uncached": 730 * 2e-6 * total,
            "input_cached": 730 * 2e-6 * (unwritten + 0.1 * read + 1.25 * (total - read - unwritten)),
            "output": 730 * 1e-5 * 50,
        }
    )


def test_a_users_providers_replace_the_built_in_ones(sheet):
    mine = "providers.Mine = {input=1, output=1, read=0, write=1, min_tokens=0, lifetime_minutes=5}"
    assert list(sheet("prices", mine).providers) == ["Mine"]


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("hardware", "[host", "is not TOML"),
        ("hardware", "[ram]", r"no \[ram\].*host"),
        ("hardware", "host = 3", "must be a table"),
        ("hardware", "host.read = 3", "has no 'read'.*read_gb_s"),
        ("hardware", "host.read_gb_s = 0", "host.read_gb_s must be a number"),
        ("prices", "gpu.per_hour = nan", "gpu.per_hour must be a number"),
        ("prices", "providers.Mine.input = 1", "lacks lifetime_minutes"),
    ],
)
def test_a_bad_sheet_is_refused(sheet, kind, text, message):
    with pytest.raises(ConfigError, match=message):
        sheet(kind, text)
