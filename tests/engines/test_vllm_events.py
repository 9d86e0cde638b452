"""What a router gets from the KV event publisher of a real vLLM server."""

import contextlib
import json

import msgspec
import pytest
import zmq

from tests.engines.tiny_models import HIT, PAGE_TOKENS, PROMPT, Deployment, make_model, random_prompt
from tests.engines.vllm_server import tierkv_config
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(900)

TOPIC = "kv@127.0.0.1:8000@model"
DESCRIPTION = ("block_size", "group_idx", "kv_cache_spec_kind", "lora_name")


class Router:
    """Reads the wire as the routers do: it keeps groups of full attention, and places each block by its parent."""

    def __init__(self, socket):
        self._socket, self._next = socket, None
        self.blocks = {}  # By medium and hash: all the tokens up to the block's end, and what else was said of it.

    def listen(self):
        while self._socket.poll(20):
            topic, number, payload = self._socket.recv_multipart()
            number = int.from_bytes(number, "big")
            assert (topic.decode(), self._next in (None, number)) == (TOPIC, True)
            self._next = number + 1
            for event in msgspec.msgpack.decode(payload)[1]:
                self._apply(event)

    def _apply(self, event):
        blocks = self.blocks.setdefault(event.get("medium"), {})
        if event["type"] == "BlockRemoved" and event["medium"] != "GPU":
            for name in event["block_hashes"]:
                assert blocks.pop(name)[2]["group_idx"] == event["group_idx"]
        elif event["type"] == "BlockStored" and event.get("kv_cache_spec_kind") == "full_attention":
            parent, size = event["parent_block_hash"], event["block_size"]
            tokens = ([] if parent is None else blocks[parent][0]) + event["token_ids"]
            assert len(event["token_ids"]) == size * len(event["block_hashes"])
            ends = range(len(tokens) - len(event["token_ids"]) + size, len(tokens) + 1, size)
            for name, end, extra in zip(event["block_hashes"], ends, event["extra_keys"], strict=True):
                assert event["medium"] == "GPU" or name not in blocks, "routers count announcements"
                blocks[name] = tokens[:end], extra, {field: event[field] for field in DESCRIPTION}

    def longest(self, medium, prompt):
        self.listen()
        known = (tokens for tokens, *_ in self.blocks.get(medium, {}).values())
        return max((len(tokens) for tokens in known if tokens == prompt[: len(tokens)]), default=0)


@contextlib.contextmanager
def routed(deployment, launcher, **settings):
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        # The subscriber binds, since vLLM would bind every interface. It connects to an address with no wildcard.
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        socket.subscribe("kv@")
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "endpoint": f"tcp://127.0.0.1:{port}"}
        connector = tierkv_config(deployment.folder, host="32MiB", block_tokens=2 * PAGE_TOKENS, **settings)
        with deployment.serve(
            launcher, connector, "--kv-events-config", json.dumps(events | {"topic": TOPIC})
        ) as server:
            router = Router(socket)
            # ZeroMQ drops what is published before the subscription has arrived.
            seeds = iter(range(100, 1000))
            wait_for(
                lambda: (
                    server.answer(probe := random_prompt(next(seeds), 33), max_tokens=1)
                    and router.longest("GPU", probe)
                )
            )
            yield server, router


def test_a_subscriber_follows_blocks_in_and_out_and_across_a_restart(tmp_path, launchers):
    """The first group of this model is a sliding window, of which a router takes no notice."""
    deployment, stored = Deployment(tmp_path, make_model("gpt_oss")), HIT // (2 * PAGE_TOKENS) * 2 * PAGE_TOKENS
    with routed(deployment, launchers[0]) as (server, router):
        server.answer(PROMPT, cache_salt="acme")
        wait_for(lambda: router.longest("STORAGE", PROMPT) == stored)
        announced = router.blocks["STORAGE"]
        assert announced == {name: router.blocks["GPU"][name] for name in announced}
        assert len(announced) == stored // PAGE_TOKENS
        deployment.flush()

    with routed(deployment, launchers[1], event_medium="CPU") as (server, router):
        assert router.longest("CPU", PROMPT) == 0
        assert server.answer(PROMPT, cache_salt="acme").cached_tokens == stored
        wait_for(lambda: router.longest("CPU", PROMPT) == stored)
        server.open("/reset_prefix_cache?reset_external=true", {}).close()
        server.answer([5])  # Events go out with a step.
        wait_for(lambda: router.longest("CPU", PROMPT) == 0)
        assert "STORAGE" not in router.blocks
