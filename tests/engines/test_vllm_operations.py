"""vLLM 0.35 as it is run in a fleet: under MultiConnector, and put to sleep."""

import re
import tempfile
from pathlib import Path

import pytest

from tests.engines.tiny_models import HIT, PROMPT, Deployment, make_model
from tests.engines.vllm_server import stats
from tests.support.damage import damage_block

pytestmark = pytest.mark.timeout(900)

ADVICE = 'set "kv_load_failure_policy": "recompute"'


def beside_another(deployment, **outer):
    """The other comes first, as NIXL does on a decoder. It saves to a new folder each time, and so never hits."""
    settings = {"shared_storage_path": tempfile.mkdtemp(dir=deployment.folder.parent)}
    other = {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": settings}
    children = {"connectors": [other, deployment.connector]}
    return {"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": children, **outer}


def test_under_multiconnector_it_hits_reports_and_recomputes_a_damaged_block(tmp_path, launchers):
    deployment = Deployment(tmp_path, make_model("qwen3"))
    with deployment.serve(launchers[0], beside_another(deployment)) as server:
        assert server.log.read_text().count(ADVICE) == 1
        server.answer(PROMPT)
        own_hit = server.answer(PROMPT)
        deployment.flush()

    with deployment.serve(launchers[1], beside_another(deployment, kv_load_failure_policy="recompute")) as server:
        assert server.answer(PROMPT) == own_hit
        assert deployment.tier("disk")["hit_tokens"] == own_hit.cached_tokens == HIT
        server.wait_for_metric("tierkv_disk_hit_tokens_total", HIT)
        server.wait_for_metric("tierkv_load_seconds_count", 1, 'tier="disk"')
        assert server.metric("tierkv_drive_up") == 1
        alerts = (Path(__file__).parents[2] / "deploy/helm/tierkv/alerts.yaml").read_text()
        assert [server.metric(name, 'engine="0"') > 0 for name in re.findall(r"vllm:(\w+)", alerts)] == [True, True]
        assert ADVICE not in server.log.read_text()
        assert len(re.findall(r"INFO \d\d-\d\d [\d:]+ \[.*\] tierkv will load and store", server.log.read_text())) == 1

    damage_block(deployment.folder / "replica-0", end=192)
    with deployment.serve(launchers[0], beside_another(deployment, kv_load_failure_policy="recompute")) as server:
        response = server.complete(PROMPT, logprobs=0, kv_transfer_params={"tierkv": {}})
        assert response["kv_transfer_params"]["tierkv"]["loaded_tokens"] == 160
        # Another split of the prompt may round differently, and a random model's later choices follow any change.
        assert response["choices"][0]["logprobs"]["token_logprobs"][0] == pytest.approx(own_hit.logprobs[0], abs=0.05)
        assert response["usage"]["completion_tokens"] == len(own_hit.logprobs)
        server.wait_for_metric("tierkv_damaged_blocks_total", 1)


def test_after_a_sleep_it_hits_just_when_the_weights_are_as_they_were(tmp_path, launchers):
    deployment = Deployment(tmp_path, make_model("qwen3"), "--tensor-parallel-size", 2)
    with deployment.serve(launchers[0]) as server:
        server.answer(PROMPT)
        own_hit = server.answer(PROMPT)
        deployment.flush()

        server.sleep_and_wake()
        assert server.answer(PROMPT) == own_hit
        assert stats(deployment.folder)["hit_tokens"] == HIT

        with server.paused():
            server.ask_workers("negate_embeddings")
        retrained = server.answer(PROMPT)
        assert (retrained.cached_tokens, retrained.logprobs == own_hit.logprobs) == (0, False)

        with server.paused():
            server.ask_workers("negate_embeddings")
        assert server.answer(PROMPT) == own_hit
        assert stats(deployment.folder)["hit_tokens"] == 2 * HIT

    with deployment.serve(launchers[1]) as server:
        assert server.answer(PROMPT) == own_hit
        assert deployment.tier("disk")["hit_tokens"] == HIT
