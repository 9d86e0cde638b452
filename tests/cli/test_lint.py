import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.lint.logs import chat, prose
from tierkv.cli.main import main

RULES = prose("rule", 64)


@pytest.fixture
def log(tmp_path):
    def write(records):
        (tmp_path / "log.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return str(tmp_path / "log.jsonl")

    return write


def test_json_holds_the_whole_report(log, capsys):
    path = log(chat(f"User: {name}\n{RULES}", "Why") for name in ("Ana", "Bo"))
    assert main(["lint", path, "--json", "--block-tokens", "10"]) == 0
    # 2 roles, 4 + 64 tokens of system message and 1 of question. With the name last, 71 of 72 are common.
    assert json.loads(capsys.readouterr().out) == {
        "prompts": 2,
        "tokens": 142,
        "block_tokens": 10,
        "tokenizer": None,
        "approximate": True,
        "reusable_tokens": 0,
        "share_now": 0.0,
        "share_if_all_last": 70 / 144,
        "untried_fields": 0,
        "fields": [
            {
                "kind": "name",
                "role": "system",
                "message": 1,
                "text_before": "User:",
                "text_after": "\n" + prose("rule", 7),
                "samples": ["Ana", "Bo"],
                "prompts": 2,
                "first_seen": "line 1",
                "share_if_last": 70 / 144,
            }
        ],
    }


def test_control_characters_are_printed_as_text(log, capsys):
    records = [[{"role": "a\x07", "content": f"\x9b: {v}\n{RULES}"}] for v in ("x\x1b[2Jx", "y\u202e\ud800y")]
    assert main(["lint", log(records)]) == 0
    out = capsys.readouterr().out
    assert r'"x\x1b[2Jx", "y\u202e\ud800y"' in out
    assert out.replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("options", "message"), [([], "line 2: 7 is not a prompt"), (["--block-tokens", "0"], "must be from 1")]
)
def test_wrong_input_exits_with_2_and_a_message(log, capsys, options, message):
    assert main(["lint", log(["a", 7]), *options]) == 2
    assert message in capsys.readouterr().err


def test_standard_input_is_linted_without_torch_or_transformers():
    code = (
        "import sys; from tierkv.cli.main import main; main(['lint', '-']);"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    log = f'"{RULES} a"\n"{RULES} b"\n'
    out = subprocess.run([sys.executable, "-c", code], input=log, text=True, capture_output=True, check=True).stdout
    assert out.endswith("Reusable now: 49.2%\n\nFound no field that breaks sharing.\nset()\n")


def test_the_manual_shows_real_output(tmp_path, monkeypatch, capsys):
    page = (Path(__file__).parents[2] / "docs" / "prompts.md").read_text(encoding="utf-8")
    (script,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (shown,) = re.findall(r"\$ tierkv lint prompts.jsonl\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(script, {})
    assert main(["lint", "prompts.jsonl"]) == 0
    assert capsys.readouterr().out == shown
