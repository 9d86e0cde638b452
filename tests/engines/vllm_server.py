"""A real `vllm serve` on loopback, for the tests and the benchmark."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support.daemons import kill_daemon
from tests.support.waiting import wait_for
from tierkv.cli.reaching import running_cache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_SERVER_DEV_MODE": "1",  # For /reset_prefix_cache, /sleep and /collective_rpc.
}
# OpenMP's threads do not survive a fork. Their number changes the order of sums, and so the log-probabilities.
ONE_THREAD = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1"}
_FORKED = ONE_THREAD | {
    "VLLM_TARGET_DEVICE": "cpu",
    "TORCHDYNAMO_DISABLE": "1",  # Even in eager mode, vLLM would compile a few small functions with a C++ compiler.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # A lone worker then runs in the engine's process.
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # With any value, replicas may share a NUMA node. Only 0 goes with nobind.
}
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Answer(NamedTuple):
    text: str
    logprobs: list[float]
    cached_tokens: int


def tierkv_config(folder, **settings):
    return {
        "kv_connector": "TierKVConnector",
        "kv_connector_module_path": "tierkv.connector.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"path": str(folder), **settings},
    }


def tierkv_flags(folder, **settings):
    return ["--kv-transfer-config", json.dumps(tierkv_config(folder, **settings))]


def cache_of(folder, replica=0):
    return running_cache(str(folder / f"replica-{replica}"))


def stats(folder, replica=0):
    return cache_of(folder, replica).stats()


def dtype():
    return "bfloat16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "float32"


def _name_the_package(scratch):
    """`vllm serve` looks up the version of a package called vllm, and the CPU build is called vllm-cpu."""
    try:
        version("vllm")
    except PackageNotFoundError:
        (folder := scratch / "vllm-0.dist-info").mkdir(exist_ok=True)
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: vllm\nVersion: {version('vllm-cpu')}+cpu\n")
    return str(scratch)


def _variables(scratch):
    path = os.pathsep.join([_name_the_package(scratch), str(Path(__file__).parents[2])])
    return os.environ | _ENVIRONMENT | {"PYTHONPATH": path}


def _is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _shared_memory(process):
    try:
        maps = Path(f"/proc/{process.pid}/maps").read_text()
    except OSError:
        return []
    return [Path(path) for path in re.findall(r" (/dev/shm/\S+)$", maps, re.MULTILINE)]


class Launcher:
    """Forks servers from vllm_launcher.py, which spares each of their processes the import of vLLM."""

    def __init__(self, scratch, hash_seed):
        self._log = scratch / "launcher.log"
        variables = _variables(scratch) | _FORKED | {"VLLM_CACHE_ROOT": str(scratch), "PYTHONHASHSEED": str(hash_seed)}
        command, pipe = [sys.executable, "-m", "tests.engines.vllm_launcher"], subprocess.PIPE
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=variables, text=True)

    def start(self, arguments, log):
        log.touch()
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps({"arguments": arguments, "log": str(log)}), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"vLLM could not be imported:\n{self._log.read_text()[-6000:]}")
        return psutil.Process(int(answer))

    def close(self):
        with self._process:
            self._process.kill()


class Server:
    """Without a `launcher` it is the installed command, with nothing changed, and `environment` is added to ours."""

    def __init__(self, scratch, *flags, model=MODEL, pages=64, context=1024, environment=None, launcher=None):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self.model, self.log = f"http://127.0.0.1:{port}", str(model), scratch / f"server-{port}.log"
        arguments = ["serve", model, "--host", "127.0.0.1", "--port", port]
        arguments += ["--dtype", dtype(), "--block-size", 32, "--max-model-len", context]
        arguments += [] if "--compilation-config" in flags else ["--enforce-eager"]
        arguments += ["--kv-cache-memory-bytes", 2**31, "--num-gpu-blocks-override", pages, "--max-num-seqs", 16]
        arguments = list(map(str, [*arguments, "--enable-prompt-tokens-details", *flags]))
        self._folders = re.findall(r'"path": "(/[^"]+)"', " ".join(arguments))
        if launcher:
            self._process = launcher.start(arguments, self.log)
        else:
            command, variables = Path(sys.executable).with_name("vllm"), _variables(scratch) | (environment or {})
            with self.log.open("w") as log:
                self._process = psutil.Popen(
                    [command, *arguments], stdout=log, stderr=log, env=variables, start_new_session=True
                )
        self._killed, deadline = False, time.monotonic() + 300
        while "--headless" not in flags and not self._is_up():
            if not _is_running(self._process) or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"vllm serve did not start:\n{self.log.read_text()[-12000:]}")
            time.sleep(0.1)

    def _is_up(self):
        try:
            self.open("/health").close()
        except OSError:
            return False
        return True

    def open(self, route, body=None, headers=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + route, data, {"Content-Type": "application/json"} | (headers or {}))
        return _OPENER.open(request, timeout=300)

    def complete(self, prompt, max_tokens=12, replica=None, **options):
        body = {"model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
        headers = {} if replica is None else {"X-data-parallel-rank": str(replica)}
        with self.open("/v1/completions", body | options, headers) as response:
            return json.load(response)

    def answer(self, prompt, **options):
        response = self.complete(prompt, logprobs=0, **options)
        choice, details = response["choices"][0], response["usage"]["prompt_tokens_details"]
        return Answer(choice["text"], choice["logprobs"]["token_logprobs"], details["cached_tokens"] if details else 0)

    def ask_workers(self, method, *arguments):
        """Each rank's answer from a method of vllm_probe.py."""
        with self.open("/collective_rpc", {"method": method, "args": arguments}) as response:
            return json.load(response)["results"]

    def forget_own_cache(self):
        self.open("/reset_prefix_cache", {}).close()

    def sleep_and_wake(self):
        """On a CPU no memory is given up, but the scheduler pauses and clears its caches, a connector's too."""
        for route in ("/sleep", "/wake_up"):
            self.open(route, {}).close()

    @contextlib.contextmanager
    def paused(self):
        self.open("/pause?clear_cache=true", {}).close()
        yield
        self.open("/resume", {}).close()

    def metric(self, name, label=""):
        with self.open("/metrics") as response:
            lines = re.findall(rf"^vllm:{name}\{{(.*)\}} (\S+)$", response.read().decode(), re.MULTILINE)
        if not lines:
            raise LookupError(f"there is no metric vllm:{name}")
        return sum(float(value) for labels, value in lines if label in labels)

    def wait_for_metric(self, name, value, label=""):
        """Statistics may reach the front end after the answer."""

        def has_it():
            with contextlib.suppress(LookupError):
                return self.metric(name, label) == value

        wait_for(has_it)

    def send_signal(self, number):
        os.killpg(self._process.pid, number)

    def kill(self, daemon_too=True):
        """Returns once all its processes have ended, and so have let go of the cache's folder."""
        if self._killed:
            return
        self._killed, processes = True, [self._process]
        with contextlib.suppress(psutil.NoSuchProcess):
            processes += self._process.children(recursive=True)
        shared_memory = {path for process in processes for path in _shared_memory(process)}
        with contextlib.suppress(ProcessLookupError):
            self.send_signal(signal.SIGSTOP)  # So that it starts no other daemon, and this one does not flush.
        for folder in self._folders if daemon_too else ():
            kill_daemon(folder)
        with contextlib.suppress(ProcessLookupError):
            self.send_signal(signal.SIGKILL)
        while any(map(_is_running, processes)):
            time.sleep(0.02)
        self._process.wait()
        for path in shared_memory:  # vLLM removes these only at an orderly end.
            path.unlink(missing_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
