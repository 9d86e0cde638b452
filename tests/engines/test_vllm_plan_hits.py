"""One trace through a real vLLM with tierkv, and through `tierkv plan`."""

import json
import subprocess
from itertools import islice

import pytest

from tests.engines.tiny_models import HEAD_WIDTH, ITEM_BYTES, LAYERS, PAGE_TOKENS, Deployment, make_model, random_prompt
from tests.engines.vllm_server import stats, tierkv_config
from tests.support.servers import own_python
from tests.support.traffic import Traffic
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(900)

PAGE_BYTES = PAGE_TOKENS * LAYERS * 2 * 2 * HEAD_WIDTH * ITEM_BYTES
ENGINE_PAGES, HOST_PAGES = 63, 160  # Of vLLM's 64, one is never used.


def prompts():
    """Conversations and questions on documents, in turn."""
    kinds = zip(Traffic(0).chat(), Traffic(1).documents(30), strict=False)
    for number, request in enumerate(islice((request for pair in kinds for request in pair), 400)):
        pages = (random_prompt(key, PAGE_TOKENS) for key in request.keys[:14])
        yield [token for page in pages for token in page] + random_prompt(number, 1 + number % 20)


def test_the_plan_has_the_hit_tokens_of_a_real_engine(tmp_path, launchers):
    deployment, host = Deployment(tmp_path, make_model("qwen3").bfloat16()), HOST_PAGES * PAGE_BYTES
    connector, hits = tierkv_config(deployment.folder, host=host, disk=0, block_tokens=PAGE_TOKENS), 0
    with deployment.serve(launchers[0], connector) as server:
        for prompt in prompts():
            hits += server.complete(prompt, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]
            wait_for(lambda: not stats(deployment.folder)["leases"])
        loaded = stats(deployment.folder)["hit_tokens"]

    (trace := tmp_path / "trace.jsonl").write_text("".join(json.dumps(prompt) + "\n" for prompt in prompts()))
    flags = f"--machines 1 --gpus 1 --engine-cache {ENGINE_PAGES * PAGE_BYTES} --host {host} --disk 0 --json"
    flags += f" --admission learned --block-tokens {PAGE_TOKENS}"
    command = [*own_python(), "-m", "tierkv", "plan", trace, "--model", tmp_path / "model"]
    plan = json.loads(subprocess.check_output([*command, *flags.split()]))
    print(f"vLLM hit {hits:,} tokens, {loaded:,} of them in tierkv. The plan: {plan['hit_tokens_by_source']}")
    assert plan["hit_tokens"] == pytest.approx(hits, rel=0.02)
    assert 0.2 * hits < plan["hit_tokens_by_source"]["host"] == pytest.approx(loaded, rel=0.02)
