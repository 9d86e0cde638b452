import shutil

import pytest

from tierkv import ConfigError
from tierkv.connector.checkpoint import checkpoint_fingerprint


def test_a_checkpoint_is_known_by_its_weights_and_configuration_alone(tmp_path):
    (tmp_path / "a").mkdir()
    for name in ("model.safetensors", "config.json", "README.md", "tokenizer_config.json"):
        (tmp_path / "a" / name).write_bytes(bytes(100))
    same = []
    for name in ("model.safetensors", "config.json", "README.md", "tokenizer_config.json"):
        copy = shutil.copytree(tmp_path / "a", tmp_path / name)
        (copy / name).write_bytes(bytes(99) + b"x")
        same.append(checkpoint_fingerprint(str(copy)) == checkpoint_fingerprint(str(tmp_path / "a")))
    assert same == [False, False, True, True]


def test_no_weights_is_an_error_that_names_the_way_out(tmp_path):
    for name in (str(tmp_path), "nobody/no-such-model", "/no/such/folder"):
        with pytest.raises(ConfigError, match="Set `fingerprint`"):
            checkpoint_fingerprint(name)
