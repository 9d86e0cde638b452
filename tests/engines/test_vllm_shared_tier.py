"""Real vLLM servers that have nothing in common but a real Valkey, or a real S3 server."""

import time

import pytest

from tests.engines.tiny_models import HIT, PAGE_TOKENS, PROMPT, Deployment, make_model, random_prompt
from tests.engines.vllm_server import tierkv_config
from tests.support.servers import Seaweed, Valkey
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(900)

BLOCKS = HIT // PAGE_TOKENS


@pytest.mark.parametrize("kind", [Valkey, Seaweed], ids=["valkey", "s3"])
def test_a_server_hits_what_another_computed_and_outlives_the_shared_tier(tmp_path, launchers, kind):
    deployment = Deployment(tmp_path, make_model("qwen3"))

    def serve(number):
        settings = {"host": "32MiB", "block_tokens": PAGE_TOKENS, "remote": shared.url("fleet"), "timeout": 100}
        return deployment.serve(launchers[number], tierkv_config(tmp_path / f"machine-{number}", **settings))

    def ask(server, prompt):
        """The answer, and the tokens that were really loaded."""
        response = server.complete(prompt, logprobs=0, kv_transfer_params={"tierkv": {}})
        logprobs = response["choices"][0]["logprobs"]["token_logprobs"]
        return logprobs, response["kv_transfer_params"]["tierkv"]["loaded_tokens"]

    with kind(tmp_path / "shared") as shared:
        with serve(0) as first:
            assert first.answer(PROMPT).cached_tokens == 0
            own_hit = first.answer(PROMPT)
            wait_for(lambda: len(shared.objects("fleet")) == BLOCKS)

        with serve(1) as second:
            second.answer(random_prompt(1, 20))  # So that the load goes to other pages than were saved.
            assert ask(second, PROMPT) == (own_hit.logprobs, HIT)
            assert second.metric("external_prefix_cache_hits_total") == HIT
            assert second.answer(PROMPT, cache_salt="stranger").cached_tokens == 0
            wait_for(lambda: len(shared.objects("fleet")) == 2 * BLOCKS)

            with shared.frozen() if kind is Seaweed else shared.stopped():
                logprobs, loaded = ask(second, random_prompt(2))
                assert (len(logprobs), loaded) == (len(own_hit.logprobs), 0)
            wait_for(lambda: len(shared.objects("fleet")) == 3 * BLOCKS)

            for name in shared.objects("fleet"):
                shared.remove(name)

            def refilled():
                """vLLM's own cache serves this. No hit is offered until a probe has found the server again."""
                assert second.answer(PROMPT, cache_salt="stranger").cached_tokens == HIT
                time.sleep(0.5)
                return len(shared.objects("fleet")) == BLOCKS

            wait_for(refilled)
