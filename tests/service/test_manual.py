"""The manual shows every route, and its commands work."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.support.service import serving

PAGE = Path(__file__).parents[2] / "docs" / "service.md"


@pytest.fixture
def service(tmp_path):
    with serving(path=tmp_path / "cache", disk="64MiB") as reached:
        yield reached


def test_the_curl_commands_succeed_and_reach_every_route(service, tmp_path):
    script = next(block for block in re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL) if "curl" in block)
    variables = os.environ | {"URL": service.url, "no_proxy": "127.0.0.1"}
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], cwd=tmp_path, env=variables, check=True)
    http = service.http()
    reached = set(re.findall(r'_count\{route="(\w+)",status="200"', http.get("/metrics").text))
    assert len(reached) == sum(map(len, http.get("/openapi.json").json()["paths"].values()))
