import sys

import pytest

from tests.lint.logs import chat
from tierkv.errors import ConfigError, InputError
from tierkv.traces.prompt import parse_prompt
from tierkv.traces.tokens import approximate_tokens, load_tokenizer

VOCABULARY = ["?", "system", "user", "assistant", "Be", "brief", "Hi", '["f"]']
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ 'assistant' if add_generation_prompt }}"


def saved_tokenizer(folder, template):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(VOCABULARY)}, unk_token="?"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template).save_pretrained(folder)
    return load_tokenizer(str(folder))


def test_approximate_tokens():
    tokens = approximate_tokens(parse_prompt(chat("Internationally, 12345\n你好"), ""))
    assert tokens == ["<system>", "Internatio", "nally", ",", " 123", "45", "\n", "你", "好"]


def test_messages_go_through_the_chat_template_and_text_does_not(tmp_path):
    tokenize = saved_tokenizer(tmp_path, TEMPLATE)
    assert tokenize(parse_prompt({"tools": ["f"], "messages": chat("Be brief", "Hi")}, "")) == [1, 7, 4, 5, 2, 6, 3]
    assert tokenize(parse_prompt("Be brief \ud800", "")) == [4, 5, 0]


def test_messages_without_a_chat_template_are_refused_by_line(tmp_path):
    with pytest.raises(InputError, match=r"line 4: .* cannot format these messages"):
        saved_tokenizer(tmp_path, None)(parse_prompt(chat("Hi"), "line 4"))


def test_a_tokenizer_from_before_tokenizer_json_is_read_by_its_own_class(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (tmp_path / "vocab.json").write_text('{"H": 0, "i": 1, "Hi": 2, "\\u0120": 3, "<|endoftext|>": 4}')
    (tmp_path / "merges.txt").write_text("#version: 0.2\nH i\n")
    assert load_tokenizer(str(tmp_path))(parse_prompt("Hi i", "")) == [2, 3, 1]


@pytest.mark.parametrize("model_type", [None, "qwen2", "gemma2", "t5"])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, model_type):
    if model_type:
        (tmp_path / "config.json").write_text(f'{{"model_type": "{model_type}"}}')
    with pytest.raises(ConfigError, match="Cannot load the tokenizer"):
        load_tokenizer(str(tmp_path))


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[transformers\]'"):
        load_tokenizer("any")
