"""A real `vllm serve` 0.32 on the CPU, killed and started again."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.engines.tiny_models import HIT, Deployment, make_model, random_prompt
from tests.engines.vllm_server import ONE_THREAD, Server, cache_of, stats, tierkv_flags
from tests.support.daemons import daemon_pid, is_running, kill_daemon
from tests.support.damage import damage_block
from tests.support.servers import Tierkv
from tests.support.waiting import wait_for
from tierkv.demo.document import handbook

pytestmark = pytest.mark.timeout(900)

PROMPT = handbook()[:1400] + "\n\nQuestion: How is the station powered?\nAnswer:"


def blocks_on_disk(folder, count):
    """Waits for the write-behind, with no flush."""
    wait_for(lambda: (now := stats(folder))["tiers"]["disk"]["blocks"] >= count and not now["leases"])


def check_the_gateway(server, folder):
    """It shares another test's server, since one is slow to start."""
    with (
        Tierkv(folder.parent, "--upstream", server.url) as gateway,
        httpx2.Client(base_url=f"{gateway.url}/v1", timeout=300, trust_env=False) as client,
    ):
        hour = {"type": "ephemeral", "ttl": "1h"}
        system = [{"type": "text", "text": text, "cache_control": hour} for text in (PROMPT[:400], PROMPT[400:700])]
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"model": server.model, "max_tokens": 8, "temperature": 0}
        cold = client.post("/messages", json=body | {"system": system, "messages": chat}).json()
        assert (cold["usage"]["cache_creation_input_tokens"], cold["usage"]["cache_read_input_tokens"]) == (128, 0)
        wait_for(lambda: len(cache_of(folder).pins()) == 2)
        pins = cache_of(folder).pins()
        assert sorted((pin["tokens"], "3600" in pin["expiry"]) for pin in pins) == [(64, True), (128, True)]

        server.forget_own_cache()
        before = stats(folder)["hit_tokens"]
        body |= {"messages": [{"role": "system", "content": PROMPT[:700]}, *chat], "stop": " of"}
        stream = client.post(
            "/chat/completions", json=body | {"stream": True, "stream_options": {"include_usage": True}}
        )
        *chunks, last = (json.loads(line[5:]) for line in stream.text.split("\n") if line.startswith("data: {"))
        choices = [chunk["choices"][0] for chunk in chunks]
        said = "".join(choice["delta"].get("content", "") for choice in choices)
        assert (f"{said} of" in cold["content"][0]["text"], choices[-1]["finish_reason"]) == (True, "stop")
        assert last["usage"]["prompt_cache_hit_tokens"] == (stats(folder)["hit_tokens"] - before) // 64 * 64 >= 128
        stranger = client.post("/chat/completions", json=body | {"cache_salt": "stranger"}).json()
        assert stranger["usage"]["prompt_cache_hit_tokens"] == 0
        assert client.post("/cache/delete", json={"everything": True}).json()["blocks"] >= 8
        assert client.post("/chat/completions", json=body).json()["usage"]["prompt_cache_hit_tokens"] == 0


def test_a_killed_server_answers_from_disk_through_damage_and_preemption(tmp_path, launchers):
    folder = tmp_path / "cache"
    flags = tierkv_flags(folder, host="256MiB", block_tokens=32)
    with Server(tmp_path, *flags, environment=ONE_THREAD) as server:
        cold = server.answer(PROMPT)
        own_hit = server.answer(PROMPT)
        assert (cold[2], own_hit[2] > 300, server.metric("external_prefix_cache_hits_total")) == (0, True, 0)
        blocks_on_disk(folder, own_hit[2] // 32)
        server.sleep_and_wake()  # This server is as installed, so its linear layers have given up their weights.
        assert server.answer(PROMPT) == cold
        assert "this engine now shares no blocks" in server.log.read_text()

    with Server(tmp_path, *flags, launcher=launchers[0]) as server:
        assert server.answer(PROMPT) == own_hit
        assert stats(folder)["tiers"]["disk"]["hit_tokens"] == own_hit[2]
        assert server.metric("external_prefix_cache_hits_total") == own_hit[2]
        server.wait_for_metric("tierkv_disk_hit_tokens_total", own_hit[2])
        assert server.answer(PROMPT, cache_salt="stranger")[2] == 0

    damage_block(folder / "replica-0", end=192)
    with Server(tmp_path, *flags, pages=24, context=512, launcher=launchers[1]) as server:
        response = server.complete(PROMPT, kv_transfer_params={"tierkv": {}})
        assert response["choices"][0]["text"] == own_hit[0]
        assert (response["kv_transfer_params"]["tierkv"]["loaded_tokens"], stats(folder)["damaged_blocks"]) == (160, 1)

        secrets = [
            f"{word} {number}" for word in ("amber", "cobalt", "olive", "scarlet") for number in (17, 42, 58, 93)
        ]
        prompts = [f"The password is {secret}.\n" * 14 + "The password is" for secret in secrets]
        with ThreadPoolExecutor(16) as clients:
            for _ in range(2):
                texts = list(clients.map(lambda prompt: server.answer(prompt, max_tokens=48)[0], prompts))
                assert [text.count(secret) >= 4 for text, secret in zip(texts, secrets, strict=True)] == [True] * 16
        assert server.metric("num_preemptions_total") > 0
        wait_for(lambda: stats(folder)["leases"] == 0)
        assert (stats(folder)["hit_tokens"] > 16 * 96, stats(folder)["timeouts"]) == (True, 0)
        check_the_gateway(server, folder)


# In eager mode vLLM 0.32 skips its warm-up on a CPU, and its pipeline stages crash without that.
TRACED = ["--compilation-config", '{"mode": 2, "backend": "eager"}']


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("gemma3_text", []),
        ("llama", ["--tensor-parallel-size", 2]),
        ("llama", ["--pipeline-parallel-size", 2, *TRACED]),
    ],
    ids=["sliding window", "tensor parallel", "pipeline parallel"],
)
def test_a_tiny_model_gives_the_same_logprobs_as_from_vllms_own_cache(tmp_path, launchers, architecture, flags):
    hit, _ = Deployment(tmp_path, make_model(architecture), *flags).compare_across_a_restart(launchers)
    assert hit == HIT


def test_two_servers_on_one_folder_hit_each_others_prefixes_and_outlive_their_daemon(tmp_path, launchers):
    deployment, prompts = Deployment(tmp_path, make_model("llama")), [random_prompt(seed) for seed in range(3)]
    folder = deployment.folder
    with deployment.serve(launchers[0]) as first, deployment.serve(launchers[1]) as second:
        own_hits = []
        for giver, taker, prompt in ((first, second, prompts[0]), (second, first, prompts[1])):
            assert giver.answer(prompt).cached_tokens == 0
            own_hits.append(giver.answer(prompt))
            deployment.flush()
            assert taker.answer(prompt) == own_hits[-1]
        assert deployment.tier("host")["hit_tokens"] == 2 * own_hits[0].cached_tokens == 2 * HIT

        killed = kill_daemon(folder)
        cold = first.answer(prompts[2])
        assert (cold.cached_tokens, second.answer(prompts[2]).text) == (0, cold.text)
        for server in (first, second):

            def is_served_from_the_cache(server=server):
                server.forget_own_cache()
                return server.answer(prompts[0]) == own_hits[0]

            wait_for(is_served_from_the_cache)
        assert (daemon_pid(folder) not in (None, killed), deployment.tier("disk")["hit_tokens"]) == (True, HIT)

        first.kill(daemon_too=False)
        second.forget_own_cache()
        said = second.complete(prompts[1], kv_transfer_params={"tierkv": {"explain": True}})["kv_transfer_params"]
        assert (said["tierkv"]["loaded_tokens"], said["tierkv"]["explain"]["token"]) == (HIT, HIT)
        heir = daemon_pid(folder)
        second.kill(daemon_too=False)
        wait_for(lambda: not is_running(heir))
