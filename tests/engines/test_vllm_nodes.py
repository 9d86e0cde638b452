"""One replica of a real `vllm serve` 0.32 at `--nnodes 2`. Each node has a PID namespace and a folder of its own."""

import contextlib
import json
import os
import shutil
import time

import pytest

from tests.engines.test_vllm_server import TRACED
from tests.engines.tiny_models import HIT, PAGE_TOKENS, PROMPT, make_model
from tests.engines.vllm_server import Server, cache_of, stats, tierkv_config
from tests.support.daemons import kill_daemon
from tests.support.servers import free_ports
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.timeout(900), pytest.mark.skipif(os.geteuid(), reason="namespaces need root")]


@pytest.fixture
def nodes(tmp_path, launchers):
    """Starts both nodes with some flags, and gives the one that serves."""
    make_model("llama").save_pretrained(tmp_path / "model")
    time.sleep(1.1)  # KV outlasts a run only if the weights are older than the process.

    @contextlib.contextmanager
    def start(*flags):
        [port] = free_ports(1)
        flags += ("--dtype", "bfloat16", "--skip-tokenizer-init", "--return-tokens-as-token-ids")
        flags += ("--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port)

        def node(rank, *own):
            connector = json.dumps(tierkv_config(tmp_path / f"node-{rank}", host="32MiB", block_tokens=PAGE_TOKENS))
            own += ("--node-rank", rank, "--kv-transfer-config", connector)
            return Server(tmp_path, *flags, *own, model=tmp_path / "model", context=512, launcher=launchers[rank])

        with node(1, "--headless"), node(0) as head:
            yield head

    start.folders = [tmp_path / "node-0", tmp_path / "node-1"]
    return start


def stored_blocks(folders):
    """On each node's disk, once all is written."""
    for folder in folders:
        wait_for(lambda folder=folder: not stats(folder)["leases"])
        cache_of(folder).flush()
    return [stats(folder)["tiers"]["disk"]["blocks"] for folder in folders]


def test_tensor_ranks_on_two_nodes_hit_what_both_have(nodes):
    flags, blocks = ("--tensor-parallel-size", 2), HIT // PAGE_TOKENS
    with nodes(*flags) as server:
        cold, own_hit = server.answer(PROMPT), server.answer(PROMPT)
        assert (cold.cached_tokens, stored_blocks(nodes.folders)) == (0, [blocks] * 2)

    with nodes(*flags) as server:
        assert server.answer(PROMPT) == own_hit
        assert [stats(folder)["tiers"]["disk"]["hit_tokens"] for folder in nodes.folders] == [HIT] * 2
        assert kill_daemon(nodes.folders[1])
        server.forget_own_cache()
        assert server.answer(PROMPT) in (cold, own_hit)
        wait_for(lambda: server.forget_own_cache() or server.answer(PROMPT) == own_hit)

    shutil.rmtree(nodes.folders[1])
    with nodes(*flags) as server:
        head = PROMPT[: 3 * PAGE_TOKENS + 1]
        assert server.answer(head, max_tokens=1).cached_tokens == 0
        assert stored_blocks(nodes.folders) == [blocks, 3]
        own_short_hit = server.answer(PROMPT, kv_transfer_params={"tierkv": {"skip": True}})
        server.forget_own_cache()
        assert (server.answer(PROMPT), own_short_hit.cached_tokens) == (own_short_hit, 3 * PAGE_TOKENS)
        assert stored_blocks(nodes.folders) == [blocks] * 2


def test_pipeline_stages_on_two_nodes_hit_and_pin(nodes):
    with nodes("--pipeline-parallel-size", 2, *TRACED) as server:
        server.answer(PROMPT, kv_transfer_params={"tierkv": {"pin": True}})
        own_hit = server.answer(PROMPT)
        wait_for(lambda: [len(cache_of(folder).pins()) for folder in nodes.folders] == [1, 1])
        server.forget_own_cache()
        assert server.answer(PROMPT) == own_hit
        assert [stats(folder)["hit_tokens"] for folder in nodes.folders] == [HIT] * 2
