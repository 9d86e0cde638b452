"""A real `vllm serve` on the CPU, with tierkv, without it, and with the one other connector that runs on a CPU.

Run it with `make bench-vllm`. The servers take turns request by request, and each is paused while it is not asked.
"""

import json
import os
import re
import signal
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import httpx2
import transformers

from benchmarks.measuring import interleaved, report, require
from tests.engines.vllm_server import MODEL, Server, tierkv_flags
from tests.support.servers import Tierkv
from tierkv.cli.reaching import running_cache
from tierkv.service.gateway.upstream.servers import salt_of

CHATS, TURNS, DOCUMENT, QUESTION, ANSWER = 4, 3, 2048, 24, 8
PAGES = 100  # Of 32 tokens: one and a half chats, so that each turn finds its own pushed out.
MISSES, MISS_TOKENS = 30, 512
GATEWAY_ROUNDS = 100
_TEXT = re.compile(r'"(content|text)": ?"[^"]')


def timed_request(server: Server, prompt: list[int]) -> tuple[float, float, int, list[int]]:
    """Seconds to the first token and to the last, the cached tokens, and the answer."""
    body = {"model": MODEL, "prompt": prompt, "max_tokens": ANSWER, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    start, times, answer, usage = time.perf_counter(), [], [], {}
    with server.open("/v1/completions", body) as response:
        for line in response:
            if line.startswith(b"data: {"):
                chunk = json.loads(line[6:])
                times.append(time.perf_counter() - start)
                answer += [token for choice in chunk["choices"] for token in choice["token_ids"]]
                usage = chunk.get("usage") or usage
    return times[0], times[-1], (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0), answer


def example_flags(folder: Path) -> list[str]:
    config = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    return [
        "--kv-transfer-config",
        json.dumps(config | {"kv_connector_extra_config": {"shared_storage_path": str(folder)}}),
    ]


class Race:
    def __init__(self, stack: ExitStack, variants: dict[str, dict[str, object]], example: bool) -> None:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.folders = {name: scratch / str(number) for number, name in enumerate(variants)}
        flags = {"plain vLLM": []} | {name: tierkv_flags(self.folders[name], **variants[name]) for name in variants}
        flags |= {"ExampleConnector": example_flags(scratch / "example")} if example else {}
        self.servers, self._turn = {}, 0
        # Left to itself, vLLM takes another number of cores when it has a connector than when it has none.
        cores = {"VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0))))}
        for name, some in flags.items():
            self.servers[name] = server = stack.enter_context(
                Server(scratch, *some, pages=PAGES, context=2560, environment=cores)
            )
            timed_request(server, list(range(100, 400)))
            server.send_signal(signal.SIGSTOP)

    def ask(self, prompt: list[int], names: list[str]) -> dict[str, tuple[float, float, int, list[int]]]:
        results, self._turn = {}, self._turn + 1
        for name in names[:: 1 if self._turn % 2 else -1]:
            self.servers[name].send_signal(signal.SIGCONT)
            results[name] = timed_request(self.servers[name], prompt)
            if name in self.folders:  # Else a paused server would leave its writes for its next turn.
                running_cache(str(self.folders[name])).flush()
            self.servers[name].send_signal(signal.SIGSTOP)
        return results


def chats(race: Race, text: list[int]) -> None:
    prompts = [[1000 + chat, *text[chat * DOCUMENT : (chat + 1) * DOCUMENT - 1]] for chat in range(CHATS)]
    rounds = []
    for turn in range(TURNS):
        for chat, prompt in enumerate(prompts):
            prompt += text[-(turn * CHATS + chat + 1) * QUESTION :][:QUESTION]
            rounds.append(race.ask(prompt, list(race.servers)))
            prompt += rounds[-1]["plain vLLM"][3]
    first, total = {}, {}
    for name in race.servers:
        later = [results[name] for results in rounds[CHATS:]]
        first[name], total[name] = statistics.median(r[0] for r in later), sum(r[name][1] for r in rounds)
        print(
            f"  {name}: first token of later turns {1000 * first[name]:,.0f} ms, "
            f"{statistics.mean(r[2] for r in later):,.0f} cached tokens, {len(rounds) / total[name]:.2f} requests/s"
        )
    require(all(results["tierkv, disk only"][2] >= DOCUMENT for results in rounds[CHATS:]), "hits from disk")
    report("first token, plain vLLM / disk hit", first["plain vLLM"] / first["tierkv, disk only"], at_least=5)
    for name in list(race.servers)[1:]:
        report(f"throughput, {name} / plain vLLM", total["plain vLLM"] / total[name])


def misses(race: Race, text: list[int]) -> None:
    names = list(race.servers)
    rounds = [race.ask([2000 + i, *text[i * 97 :][: MISS_TOKENS - 1]], names) for i in range(MISSES)]
    require(not any(result[2] for results in rounds for result in results.values()), "no hit")
    for name in names[1:]:
        for what, column in (("first token", 0), ("whole request", 1)):
            ratios = [results[name][column] / results["plain vLLM"][column] for results in rounds]
            low, middle, high = statistics.quantiles(ratios)
            report(f"0% hits, {what}, {name} / plain vLLM (quartiles {low:.3f}, {high:.3f})", middle, at_most=1.02)


def gateway(stack: ExitStack, text: str) -> None:
    """One server, asked directly and through `tierkv serve` in turns. The prompt is in vLLM's own cache."""
    scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    server = stack.enter_context(Server(scratch, *tierkv_flags(scratch / "cache"), pages=PAGES, context=2560))
    front = stack.enter_context(Tierkv(scratch, "--upstream", server.url))
    client = stack.enter_context(httpx2.Client(timeout=300, trust_env=False))
    system = {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}
    question = {"role": "user", "content": "What is this about?"}
    shared = {"model": MODEL, "max_tokens": 1, "temperature": 0, "stream": True, "cache_salt": salt_of("")}
    bodies = {
        "/v1/chat/completions": shared | {"messages": [{"role": "system", "content": text}, question]},
        "/v1/messages": shared | {"system": [system], "messages": [question]},
    }

    def first_token(url: str, body: dict[str, object]) -> float:
        start = time.perf_counter()
        with client.stream("POST", url, json=body) as response:
            times = [time.perf_counter() for line in response.iter_lines() if _TEXT.search(line)]
        require(times, "a token")
        return times[0] - start

    for route, body in bodies.items():
        passed = {name: value for name, value in body.items() if name != "cache_salt"}
        trials = {
            "vLLM": partial(first_token, server.url + route, body),
            "the gateway": partial(first_token, front.url + route, passed),
        }
        seconds = interleaved(trials, GATEWAY_ROUNDS)
        report(f"{route}, first token, gateway / vLLM", seconds["the gateway"] / seconds["vLLM"], at_most=1.05)
    [row] = client.get(f"{front.url}/v1/usage").json()["data"]
    require(row["cached_tokens"] >= DOCUMENT * (row["requests"] - 1), "a hit on all of the document")


def main() -> None:
    prose = "\n".join(topics[name] for name in ("execmodel", "objects", "exceptions", "types", "compound"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = tokenizer(prose, verbose=False)["input_ids"]
    parts = sys.argv[1:] or ["chats", "misses", "gateway"]
    if "gateway" in parts:
        with ExitStack() as stack:
            gateway(stack, tokenizer.decode(text[:DOCUMENT]))
    if "chats" in parts:
        with ExitStack() as stack:
            chats(Race(stack, {"tierkv": {}, "tierkv, disk only": {"host": 0}}, example=True), text)
    if "misses" in parts:
        with ExitStack() as stack:
            misses(Race(stack, {"tierkv": {}, "tierkv, no disk": {"disk": 0}}, example=False), text)


if __name__ == "__main__":
    main()
