"""Blocks hold 16 tokens here."""

import random

import pytest

from tests.lint.logs import chat, lint_records, prose
from tierkv.lint import report as report_module
from tierkv.lint.fields import Site
from tierkv.traces.blocks import Reuse

RULES = prose("rule", 64)
NAMES = ["Ana", "Bo", "Cy", "Di"]


def summary(report):
    return [(finding.kind, finding.site.before.strip(), finding.prompts) for finding in report.findings]


def test_an_early_name_costs_every_block():
    report = lint_records(f"User: {name}\n{RULES}" for name in NAMES)
    # A prompt is 4 + 64 tokens. With the name last, a line break is added and 67 tokens are common: 4 blocks.
    assert report.now == Reuse(4 * 68, 0)
    assert report.if_all_last == Reuse(4 * 69, 3 * 64)
    (finding,) = report.findings
    assert finding.site == Site(" text", 0, "User:", "\n" + prose("rule", 7))
    assert (finding.kind, finding.samples, finding.prompts) == ("name", ("Ana", "Bo", "Cy"), 4)
    assert (finding.origin, finding.if_last) == ("line 1", report.if_all_last)


def test_each_field_is_replayed_alone_and_all_together():
    report = lint_records(f"{name} {prose('a', 32)} 9:0{i} {RULES}" for i, name in enumerate(NAMES))
    # 1 + 32 + 3 + 64 tokens. Moving the name frees the first 32; moving the time alone frees nothing.
    assert report.now == Reuse(400, 0)
    assert [(f.kind, f.if_last) for f in report.findings] == [("name", Reuse(404, 3 * 32)), ("time", Reuse(404, 0))]
    assert report.if_all_last == Reuse(408, 3 * 96)


def test_fields_that_gain_nothing_alone_are_found():
    report = lint_records(f"User: {name}\nTime: 9:0{i}\n{RULES}" for i, name in enumerate(NAMES))
    assert summary(report) == [("name", "User:", 4), ("time", "Time:", 4)]
    assert [finding.if_last.reused for finding in report.findings] == [0, 0]
    assert report.if_all_last.reused == 3 * 64


def test_mixed_templates_are_told_apart():
    records = []
    for i, name in enumerate(NAMES):
        records += [f"Hello {name} {prose('a', 64)}", f"Order {i}{i} {prose('b', 32)}", f"{RULES} {prose(i, 3)}"]
    report = lint_records(records)
    assert summary(report) == [("name", "Hello", 4), ("number", "Order", 4)]
    assert report.now.reused == 3 * 64
    assert [finding.if_last.reused for finding in report.findings] == [3 * 128, 3 * 96]
    assert report.if_all_last.reused == 3 * 160


def test_a_header_of_several_templates_is_one_field_without_their_bodies():
    report = lint_records(f"Time: 9:{i:02}\n{prose(i % 3, 48)}\n{prose('foot', 200)}" for i in range(12))
    assert summary(report) == [("time", "Time:", 12)]
    assert report.findings[0].samples == ("9:00", "9:01", "9:02")
    assert report.if_all_last.reused == 9 * 240


def conversations(system):
    for number, name in enumerate(NAMES):
        turns = [prose(10 * number + turn, 31) for turn in range(5)]
        for length in (1, 3, 5):
            yield chat(system(name, f"{number}:0{length}"), *turns[:length])


def test_a_time_at_the_end_of_the_system_message_costs_the_history():
    report = lint_records(conversations(lambda name, time: f"{prose('rule', 62)} Now {time}"))
    assert [(f.kind, f.site.role, f.site.number, f.prompts) for f in report.findings] == [("time", "system", 1, 12)]
    # The system message is 64 tokens up to the time, and each turn 32.
    assert report.now.reused == 11 * 64
    assert report.if_all_last.reused == 3 * 64 + 4 * (96 + 160)


def test_a_field_in_the_tools_is_found():
    report = lint_records(
        {"tools": [{"name": "find", "description": f"As of 2025-03-0{day} {RULES}"}], "messages": chat("Hi", "Why?")}
        for day in range(1, 5)
    )
    assert [(f.kind, f.site.role, f.samples[0]) for f in report.findings] == [("date", " tools", "2025-03-01")]


def test_a_document_before_the_instructions_is_a_field():
    report = lint_records(f"Read: {prose(i, 100 + i)} {RULES}" for i in range(4))
    assert summary(report) == [("text", "Read:", 4)]
    assert report.if_all_last.reused == 3 * 64


def retrieval(count):
    rng = random.Random(0)
    return [chat(RULES, " ".join(prose(d, 60) for d in rng.sample(range(30), 3)) + f" q{i}") for i in range(count)]


@pytest.mark.parametrize(
    "records",
    [
        pytest.param([chat(RULES, f"{prose(i, 9)}\nTime: 9:0{i}\nAnswer:") for i in range(9)], id="field last"),
        pytest.param([prose(i, 90) for i in range(9)], id="unrelated"),
        pytest.param([RULES] * 3, id="identical"),
        pytest.param([RULES], id="one prompt"),
        pytest.param(["", ""], id="empty"),
        pytest.param(list(conversations(lambda name, time: f"{RULES} User {name}")), id="conversations"),
        pytest.param([f"{prose(i % 2, 64)} {RULES} {prose(10 + i, 5)}" for i in range(8)], id="shared footer"),
        pytest.param(retrieval(12), id="few retrievals"),
        pytest.param(retrieval(200), id="many retrievals"),
    ],
)
def test_a_well_ordered_log_has_no_finding(records):
    report = lint_records(records)
    assert report.findings == ()
    assert report.if_all_last == report.now


@pytest.mark.parametrize("key", ["tenant", "model"])
def test_tenants_and_models_do_not_share(key):
    assert lint_records({key: name, "text": f"{RULES} end"} for name in "aab").now.reused == 64
    assert lint_records({key: name, "text": f"{name} {RULES}"} for name in NAMES).findings == ()


def test_fields_past_the_limit_are_counted_and_the_commonest_kept(monkeypatch):
    monkeypatch.setattr(report_module, "MAX_FIELDS", 1)
    report = lint_records([f"Order {i} {prose('b', 64)}" for i in range(2)] + [f"Hello {n} {RULES}" for n in NAMES])
    assert (summary(report), report.untried) == ([("name", "Hello", 4)], 1)


def test_a_coding_agents_billing_line_is_named():
    line = "x-anthropic-billing-header: cc_version=2.1.90; cc_entrypoint=cli; cch={};"
    system = ([{"type": "text", "text": text} for text in (line.format(code), RULES)] for code in ("3a9", "c07", "58b"))
    report = lint_records({"system": blocks, "messages": [{"role": "user", "content": "Go."}]} for blocks in system)
    assert [(finding.kind, finding.samples) for finding in report.findings] == [("billing line", ("3a9", "c07", "58b"))]
