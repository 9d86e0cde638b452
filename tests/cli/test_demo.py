import json

import pytest
import transformers

from tierkv import ConfigError, InputError
from tierkv.cli import demo
from tierkv.cli.main import main
from tierkv.connector.transformers.pretrained import load_model
from tierkv.demo.document import handbook, read_document
from tierkv.demo.questions import Answer

TEXT = "Caf\u00e9 rules\n\nOpen at nine.\nClose at five."


def test_a_new_process_answers_from_disk(tmp_path, capsys):
    (tmp_path / "document.txt").write_text(handbook(), encoding="utf-16")
    assert main(["demo", "--json", "--tokens", "200", "--document", str(tmp_path / "document.txt")]) == 0
    runs = json.loads(capsys.readouterr().out)["runs"]
    assert [(run["reused"]["host"], run["reused"]["disk"]) for run in runs] == [(0, 0), (192, 0), (0, 192)]
    assert all(run["text"] and run["disk_bytes"] > 2**20 for run in runs)


def test_damaged_weights_are_an_error_that_names_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: None)
    transformers.GPT2Config(n_layer=1, n_embd=12).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_text("cut short")
    with pytest.raises(ConfigError, match=f"Cannot load the model '{tmp_path}'.*header"):
        load_model(str(tmp_path))


def test_a_run_that_reused_nothing_says_why(monkeypatch, capsys):
    answer = Answer("Why?", "Because.", 34, 0.1, {"gpu": 0, "host": 0, "disk": 0}, 0)
    monkeypatch.setattr(demo, "_in_new_process", lambda job: [answer] * len(job.questions))
    assert main(["demo", "--tokens", "20"]) == 0
    assert "Nothing was reused" in capsys.readouterr().out


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-32"),
        f"\n{TEXT}\n\n".replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").replace("\u00e9", "e\u0301").encode(),
    ],
)
def test_a_document_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    assert read_document(str(tmp_path / "file")) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no text"),
        (b"%PDF-1.7", "is a PDF"),
        (TEXT.encode("cp1252"), "line 1.*UTF-8"),
        (b"ELF\2\1\0\0\0", "NUL bytes"),
        (None, "No such file"),
    ],
)
def test_a_file_that_is_not_text_is_named_for_what_it_is(tmp_path, data, cause):
    if data is not None:
        (tmp_path / "file").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_document(str(tmp_path / "file"))
