"""A real `vllm serve` on the CPU, killed and started again."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

from tests.engines.gateway import gateway_client
from tests.engines.vllm_server import Server, tierkv_flags
from tests.support.damage import damage_block
from tests.support.waiting import wait_for
from tierkv.daemon import control
from tierkv.demo.document import handbook

pytestmark = pytest.mark.timeout(900)

PROMPT = handbook()[:1400] + "\n\nQuestion: How is the station powered?\nAnswer:"
ONE_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}  # Starts in half the time.


def answer(server, prompt, **options):
    """The text, each token's log-probability, and the cached tokens."""
    response = server.complete(prompt, logprobs=0, **options)
    choice, details = response["choices"][0], response["usage"]["prompt_tokens_details"]
    return choice["text"], choice["logprobs"]["token_logprobs"], details["cached_tokens"] if details else 0


def stats(folder):
    return control.ask(folder / "replica-0", "stats")


def blocks_on_disk(folder, count):
    """Waits for the write-behind, with no flush."""
    wait_for(lambda: (now := stats(folder))["tiers"]["disk"]["blocks"] >= count and not now["leases"])


def check_the_gateway(server, folder):
    """It shares another test's server, since one takes a minute to start."""
    with gateway_client(server.url) as client:
        hour = {"type": "ephemeral", "ttl": "1h"}
        system = [{"type": "text", "text": text, "cache_control": hour} for text in (PROMPT[:400], PROMPT[400:700])]
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        body = {"model": server.model, "max_tokens": 8, "temperature": 0}
        cold = client.post("/messages", json=body | {"system": system, "messages": chat}).json()
        assert (cold["usage"]["cache_creation_input_tokens"], cold["usage"]["cache_read_input_tokens"]) == (128, 0)
        wait_for(lambda: len(control.ask(folder / "replica-0", "pins")) == 2)
        pins = control.ask(folder / "replica-0", "pins")
        assert sorted((pin["tokens"], "3600" in pin["expiry"]) for pin in pins) == [(64, True), (128, True)]

        server.forget_own_cache()
        before = stats(folder)["hit_tokens"]
        body |= {"messages": [{"role": "system", "content": system}, *chat], "stop": " of"}
        stream = client.post(
            "/chat/completions", json=body | {"stream": True, "stream_options": {"include_usage": True}}
        )
        *chunks, last = (json.loads(line[5:]) for line in stream.text.split("\n") if line.startswith("data: {"))
        choices = [chunk["choices"][0] for chunk in chunks]
        said = "".join(choice["delta"].get("content", "") for choice in choices)
        assert (f"{said} of" in cold["content"][0]["text"], choices[-1]["finish_reason"]) == (True, "stop")
        assert last["usage"]["prompt_cache_hit_tokens"] == (stats(folder)["hit_tokens"] - before) // 64 * 64 >= 128
        stranger = client.post("/chat/completions", json=body, headers={"tenant": "stranger"}).json()
        assert stranger["usage"]["prompt_cache_hit_tokens"] == 0


def test_a_killed_server_answers_from_disk_through_damage_and_preemption(tmp_path):
    folder = tmp_path / "cache"
    flags = tierkv_flags(folder, host="256MiB", block_tokens=32)
    with Server(tmp_path, *flags) as server:
        cold = answer(server, PROMPT)
        own_hit = answer(server, PROMPT)
        assert (cold[2], own_hit[2] > 300, server.metric("external_prefix_cache_hits_total")) == (0, True, 0)
        blocks_on_disk(folder, own_hit[2] // 32)

    with Server(tmp_path, *flags, environment=ONE_PROCESS) as server:
        assert answer(server, PROMPT) == own_hit
        assert stats(folder)["tiers"]["disk"]["hit_tokens"] == own_hit[2]
        assert server.metric("external_prefix_cache_hits_total") == own_hit[2]
        wait_for(lambda: server.metric("tierkv_disk_hit_tokens_total") == own_hit[2])
        assert answer(server, PROMPT, cache_salt="stranger")[2] == 0

    damage_block(folder / "replica-0", end=192)
    with Server(tmp_path, *flags, pages=24, context=512, environment=ONE_PROCESS) as server:
        response = server.complete(PROMPT, kv_transfer_params={"tierkv": {}})
        assert response["choices"][0]["text"] == own_hit[0]
        assert (response["kv_transfer_params"]["tierkv"]["loaded_tokens"], stats(folder)["damaged_blocks"]) == (160, 1)

        secrets = [
            f"{word} {number}" for word in ("amber", "cobalt", "olive", "scarlet") for number in (17, 42, 58, 93)
        ]
        prompts = [f"The password is {secret}.\n" * 14 + "The password is" for secret in secrets]
        with ThreadPoolExecutor(16) as clients:
            for _ in range(2):
                texts = list(clients.map(lambda prompt: answer(server, prompt, max_tokens=48)[0], prompts))
                assert [text.count(secret) >= 4 for text, secret in zip(texts, secrets, strict=True)] == [True] * 16
        assert server.metric("num_preemptions_total") > 0
        wait_for(lambda: stats(folder)["leases"] == 0)
        assert (stats(folder)["hit_tokens"] > 16 * 96, stats(folder)["timeouts"]) == (True, 0)
        check_the_gateway(server, folder)


TINY = {"vocab_size": 512, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 4, "head_dim": 64}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1, "max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("architecture", "shape", "flags"),
    [
        ("gemma3_text", {"sliding_window": 48, "layer_types": ["sliding_attention", "full_attention"] * 2}, []),
        ("llama", {}, ["--tensor-parallel-size", 2]),
        ("llama", {}, ["--pipeline-parallel-size", 2]),
    ],
    ids=["sliding window", "tensor parallel", "pipeline parallel"],
)
def test_a_tiny_model_gives_the_same_logprobs_as_from_vllms_own_cache(tmp_path, architecture, shape, flags):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **TINY | shape)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "model")
    prompt = torch.randint(5, 500, [300]).tolist()
    flags = [
        *flags,
        "--skip-tokenizer-init",
        "--return-tokens-as-token-ids",
        *tierkv_flags(tmp_path / "cache", host=0, block_tokens=32),
    ]
    environment = ONE_PROCESS | {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
    with Server(tmp_path, *flags, model=tmp_path / "model", context=512, environment=environment) as server:
        answer(server, prompt)
        own_hit = answer(server, prompt)
        control.ask(tmp_path / "cache/replica-0", "flush")
        server.forget_own_cache()
        for _ in range(8):  # Overwrites the pages, which a reset leaves as they were.
            answer(server, torch.randint(5, 500, [300]).tolist(), max_tokens=1)
        assert answer(server, prompt) == own_hit
        assert stats(tmp_path / "cache")["tiers"]["disk"]["hit_tokens"] == own_hit[2] == 288
