import pytest

from tests.support.kv import LAYOUT
from tierkv import ServiceError
from tierkv.connector.announcement import announce
from tierkv.settings import Settings


def unanswered():
    raise ServiceError("No answer.")


@pytest.mark.parametrize(
    ("given", "where"),
    [
        ({"path": "unix:///run/tierkv.sock"}, "in the daemon at unix:///run/tierkv.sock"),
        ({"path": "https://me:secret@cache:8000/"}, "in the service at https://cache:8000"),
        (
            {"remote": "s3://KEY:se%2Fcret@bucket/kv?region=x"},
            "in the engine's process, and share them through s3://bucket",
        ),
    ],
)
def test_the_line_says_where_and_tells_no_secret(caplog, given, where):
    with caplog.at_level("INFO", "tierkv"):
        announce("load", LAYOUT, Settings.parse(given), False, unanswered)
    assert caplog.messages == [f"tierkv will load KV in blocks of 4 tokens, {where}."]
