import json
import subprocess
import sys

import pytest

from tests.support.damage import damage_block, shard_files
from tests.support.kv import BLOCK, LAYOUT, put, sequence
from tierkv.cli.main import main


@pytest.fixture
def folder(cpu, tmp_path):
    with cpu.open(LAYOUT, tmp_path) as store:
        put(store, sequence("a", 5), tenant="acme\x1b[2J")
        put(store, sequence("b", 2), priority="low")
        store.pin(sequence("a", 5), tenant="acme\x1b[2J")
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_inspect_lists_each_model_and_tenant(folder, capsys):
    assert main(["inspect", str(folder), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    holdings = [(h["model"], h["tenant"], h["blocks"], h["low_blocks"], h["raw_bytes"]) for h in found["holdings"]]
    assert holdings == [("test-model", "acme\x1b[2J", 5, 0, 5 * BLOCK), ("test-model", "", 2, 2, 2 * BLOCK)]
    assert (found["pins"], found["file_bytes"]) == (1, sum(map(len, contents(folder).values())))

    assert main(["inspect", str(folder)]) == 0
    text = capsys.readouterr().out
    assert ("7 blocks, 1 pins" in text, r"acme\x1b[2J" in text, "\x1b" in text) == (True, True, False)


def test_verify_names_the_damage_and_changes_nothing(folder, capsys):
    assert main(["verify", str(folder)]) == 0
    assert "7 sound blocks, 1 sound pins, 0 problems" in capsys.readouterr().out
    damage_block(folder, end=20)
    before = contents(folder)
    assert main(["verify", str(folder), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["problems"] == [
        "blocks-0001.mdb: record 5 is damaged: its checksum is wrong"
    ]
    assert contents(folder) == before

    shard_files(folder)[0].write_bytes(before["blocks-0001.mdb"][:9000])
    assert main(["verify", str(folder)]) == 1
    assert "blocks-0001.mdb: the file is damaged" in capsys.readouterr().out


def test_a_folder_in_use_can_be_inspected_but_not_verified(cpu, folder):
    cpu.open(LAYOUT, folder)
    inspect, verify = (
        subprocess.run([sys.executable, "-m", "tierkv", command, folder], capture_output=True, text=True)
        for command in ("inspect", "verify")
    )
    assert (inspect.returncode, "(in use)" in inspect.stdout, "7 blocks, 1 pins" in inspect.stdout) == (0, True, True)
    assert (verify.returncode, "is in use" in verify.stderr) == (2, True)


@pytest.mark.parametrize("command", ["inspect", "verify"])
def test_a_path_that_is_no_cache_is_an_error_and_is_not_made_one(tmp_path, capsys, command):
    for path, cause in ((tmp_path / "missing", "No such file"), (tmp_path, "is empty")):
        assert main([command, str(path)]) == 2
        assert cause in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_the_command_line_does_not_import_torch():
    program = (
        "import sys, tierkv.cli.main, tierkv.disk.survey, tierkv.directory.directory; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


def test_the_commands_take_a_folder_for_each_drive(cpu, tmp_path, capsys, monkeypatch):
    paths = [str(tmp_path / name) for name in "ab"]
    with cpu.open(LAYOUT, paths) as store:
        put(store, sequence("a", 5))
        store.pin(sequence("a", 5))
    assert main(["verify", *paths, "--json"]) == 0
    assert [(found["path"], found["blocks"]) for found in json.loads(capsys.readouterr().out)] == [
        (p, 5) for p in paths
    ]
    assert main(["inspect", str(tmp_path / "gone"), *paths]) == 2
    printed = capsys.readouterr()
    assert (printed.out.count("5 blocks, 1 pins"), "left out" in printed.err) == (2, True)
    monkeypatch.setenv("TIERKV_ENCRYPTION_KEYS", key := "ab" * 32)
    assert main(["rekey", *paths, "--encrypt"]) == 0
    assert len(cpu.open(LAYOUT, paths, encryption_keys=key).pins()) == 1
