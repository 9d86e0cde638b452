import bz2
import gzip
import json
import lzma

import pytest
import zstandard

from tierkv.errors import InputError
from tierkv.lint import log
from tierkv.lint.log import read_log
from tierkv.traces import files

TEXTS = ["Zoë\u2028one", "two"]
RECORDS = [{"text": text} for text in TEXTS]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
SAVED = {
    **{name: LINES.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "crlf": LINES.replace("\n", "\r\n").encode(),
    "cr": LINES.replace("\n", "\r").encode(),
    "blank lines": ("\n" + LINES.replace("\n", "\n \n")).encode(),
    "no last newline": LINES.rstrip().encode(),
    "joined files": b"".join((json.dumps(record) + "\n").encode("utf-8-sig") for record in RECORDS),
    "array": json.dumps(RECORDS).encode(),
    "array of strings": json.dumps(TEXTS).encode(),
    "array with an item a line": json.dumps(RECORDS).replace("}, ", "},\n").encode(),
    "pretty array": json.dumps(RECORDS, indent=2).encode(),
    "pretty objects": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "wrapped array": json.dumps({"requests": RECORDS}).encode(),
    "spreadsheet": "Prompts, May;\r\n;\r\nId;Prompt\r\n1;{}\r\n2;{}\r\n".format(*TEXTS).encode("utf-8-sig"),
    "gzip": gzip.compress(LINES.encode("utf-16")),
    "zstd in two frames": zstandard.compress(LINES.encode()[:9]) + zstandard.compress(LINES.encode()[9:]),
    "xz": lzma.compress(LINES.encode()),
    "bzip2": bz2.compress(LINES.encode(), 1),
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "log").write_bytes(data)
        return read_log(str(tmp_path / "log"))

    return read


@pytest.mark.parametrize("form", SAVED)
def test_every_way_to_save_a_log_reads_the_same(read, form):
    assert [prompt.parts[0].text for prompt in read(SAVED[form])] == TEXTS


def test_strings_with_separators_are_no_table(read):
    texts = ["a, b; c", 'say "x","y", text, z', "d\\", "e|f"]
    assert [prompt.parts[0].text for prompt in read("\n".join(map(json.dumps, texts)).encode())] == texts


def test_a_lone_list_of_messages_is_one_prompt(read):
    (prompt,) = read(json.dumps([{"role": "user", "content": text} for text in TEXTS], indent=1).encode())
    assert [part.text for part in prompt.parts] == TEXTS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'"a"\n\nplain words\n', "line 3, column 1 is not JSON: expecting value at 'plain words'"),
        (b'{"text": "a"\n"b"\n', "line 1, column 13 is not JSON: it ends in the middle"),
        (b'{"text": "a",}', "line 1, column .. is not JSON: .*trailing comma"),
        (b'# log\n"a"', "line 1, .* no comments"),
        (b'```json\n"a"', "line 1, .* Markdown fence"),
        (b'[\n"a",\noops\n]', "line 3, column 1"),
        (b'{\n"text": "a"\n}\n{\n"text": 1\n}', "line 4: "),
        (b'["a", 7]', "item 2: 7 is not a prompt"),
        (b'"a"\n"Zo\xeb"\n', "line 2 is not UTF-8"),
        ('"a"\n'.encode("utf-16") + b"x", "utf-16 text is damaged"),
        (b'"a"\n' + b"9" * 5000, "line 2 has a number with too many digits"),
        (b'"a"\n' + b"[" * 201 + b"]" * 201, "line 2 nests more than 200"),
        (b'"a"\n' + b"[" * 100_000, "line 2 nests more than 200"),
        (SAVED["gzip"][:-9], "damaged gzip"),
        (SAVED["zstd in two frames"][:-2], "damaged zstd"),
        (SAVED["xz"][:-9], "damaged xz"),
        (b"BZh9 and no more", "damaged bzip2"),
        (b"PK\3\4rest", "this is a zip file"),
        (b"", "holds no prompts"),
        (b"id;prompt\n1;512\n2;1.024", 'line 2: the column "prompt" has numbers'),
        (b"id,question\n1,Why?", "line 1 is neither JSON nor a CSV header .* prompt"),
        (b"[]", "holds no prompts"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_log_is_refused_with_its_line_and_cause(read, data, message):
    with pytest.raises(InputError, match=message):
        read(data)


@pytest.mark.parametrize(
    ("limit", "value", "data", "message"),
    [
        ("MAX_PROMPTS", 2, b'"a"\n' * 3, "more than 2 prompts"),
        ("MAX_LOG_BYTES", 99, b'"a"\n' * 25, "larger than 99 B"),
        ("MAX_LOG_BYTES", 99, gzip.compress(b'"a"\n' * 25), "larger than 99 B"),
        ("MAX_VALUE_CHARS", 9, b'"a"\n"abcdefg"\n', "line 2 is longer than 9"),
        ("MAX_VALUE_CHARS", 9, b'[\n"a",\n"b"\n]', "spans lines may have 9"),
    ],
    ids=["prompts", "bytes", "unpacked bytes", "line", "document"],
)
def test_limits(read, monkeypatch, limit, value, data, message):
    monkeypatch.setattr(log if hasattr(log, limit) else files, limit, value)
    with pytest.raises(InputError, match=message):
        read(data)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read '.*absent': No such file"):
        read_log(str(tmp_path / "absent"))
