"""Real servers on loopback. Their programs are installed from conda-forge if this machine has none."""

import contextlib
import fcntl
import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.waiting import wait_for

HOST, PASSWORD = "127.0.0.1", "pa55/w@rd-of-the-tests"
QUOTED = PASSWORD.replace("/", "%2F").replace("@", "%40")
_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tierkv-servers"


def program(package, *names):
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    _HOME.mkdir(parents=True, exist_ok=True)
    path = _HOME / package / "bin" / names[0]
    with (_HOME / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists() and shutil.which("micromamba"):
            subprocess.run(["micromamba", "create", "-qy", "-p", _HOME / package, "-c", "conda-forge", package])
    if not path.exists():
        why = f"This test needs {' or '.join(names)} on the PATH, or a micromamba that can install {package}."
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)
    return str(path)


def promtool():
    """conda-forge's Prometheus lacks it. Debian's package is unpacked and not installed, which would start a server."""
    path = _HOME / "promtool" / "usr" / "bin" / "promtool"
    for package in ("promtool", "prometheus"):  # Before Debian 13 it is in the second.
        if not (path.exists() or shutil.which("promtool")) and shutil.which("apt-get"):
            with tempfile.TemporaryDirectory() as folder:
                subprocess.run(["apt-get", "download", "-qq", package], cwd=folder)
                for archive in Path(folder).glob("*.deb"):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    subprocess.run(["dpkg", "--extract", archive, _HOME / "promtool"], check=True)
    if not (found := shutil.which("promtool") or shutil.which(path)):
        why = "This test needs promtool on the PATH, or an apt-get that can download it."
        (pytest.fail if os.environ.get("CI") else pytest.skip)(why)
    return found


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def own_python():
    """The command for the project's own Python. From an engine's environment, that has another cache for numba."""
    other = os.environ.get("TIERKV_TEST_PYTHON")
    return ["env", "--unset=NUMBA_CACHE_DIR", other] if other else [sys.executable]


class Server:
    """It comes back on the same ports and with the same data after `kill`."""

    def __init__(self, folder, command):
        self.folder, self._command, self.process = folder, [str(word) for word in command], None

    def start(self):
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self._command, cwd=self.folder, stdout=log, stderr=log)
        wait_for(self._is_up, seconds=280)  # A first start of tierkv compiles its loops, maybe on a busy machine.
        return self

    def _is_up(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with contextlib.suppress(Exception):
            return self.ping()
        time.sleep(0.05)
        return False

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @contextlib.contextmanager
    def frozen(self):
        """It takes connections, and answers none."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    @contextlib.contextmanager
    def stopped(self):
        self.kill()
        try:
            yield
        finally:
            self.start()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.kill()
            raise

    def __exit__(self, *_):
        self.kill()


class Tierkv(Server):
    """`tierkv serve`. An engine's environment lacks its packages, so there a variable names another Python."""

    def __init__(self, folder, *flags):
        [self.port] = free_ports(1)
        self.url, folder = f"http://{HOST}:{self.port}", folder / "service"
        folder.mkdir()
        command = [*own_python(), "-m", "tierkv", "serve", "--port", self.port, *flags]
        super().__init__(folder, [*command, "--path", "cache", "--host", "16MiB", "--disk", "64MiB"])

    def ping(self):
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port)) as connection:
            connection.request("GET", "/healthz")
            return connection.getresponse().status == 200


class Valkey(Server):
    def __init__(self, folder, *options):
        import redis

        folder.mkdir(exist_ok=True)
        self.port, self.spare_port = free_ports(2)
        command = [program("valkey-server", "valkey-server", "redis-server"), "--bind", HOST, "--port", self.port]
        command += [
            "--requirepass",
            PASSWORD,
            "--masterauth",
            PASSWORD,
            "--save",
            "",
            "--appendonly",
            "yes",
            "--appendfsync",
            "no",
        ]
        command += ["--repl-diskless-sync-delay", 0]
        super().__init__(folder, command + [str(option).format(spare=self.spare_port) for option in options])
        self.client = redis.Redis(HOST, self.port, password=PASSWORD, retry=None, protocol=2)

    def ping(self):
        return self.client.ping()

    def url(self, prefix):
        return f"valkey://:{QUOTED}@{HOST}:{self.port}?prefix={prefix}"

    def objects(self, prefix):
        return {name.decode(): self.client.get(name) for name in self.client.keys(f"{prefix}/*/blocks/*")}

    def write(self, name, value):
        self.client.set(name, value)

    def remove(self, name):
        self.client.delete(name)


class Cluster:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        options = ["--cluster-enabled", "yes", "--cluster-port", "{spare}"]
        self.nodes = [Valkey(folder / name, *options) for name in "ab"]

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            first, second = map(stack.enter_context, self.nodes)
            first.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 8191)
            second.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 8192, 16383)
            first.client.execute_command("CLUSTER", "MEET", HOST, second.port, second.spare_port)
            self._wait()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _wait(self):
        for node in self.nodes:
            wait_for(lambda node=node: time.sleep(0.05) or node.client.cluster("info")["cluster_state"] == "ok")

    def kill(self):
        for node in self.nodes:
            node.kill()

    def start(self):
        for node in self.nodes:
            node.start()
        self._wait()

    def url(self, prefix):
        return self.nodes[0].url(prefix).replace("valkey", "valkey+cluster", 1)

    def objects(self, prefix):
        return self.nodes[0].objects(prefix) | self.nodes[1].objects(prefix)

    def _on_its_node(self, name):
        return self.nodes[self.nodes[0].client.cluster("keyslot", name) >= 8192]

    def write(self, name, value):
        self._on_its_node(name).write(name, value)

    def remove(self, name):
        self._on_its_node(name).remove(name)


class Seaweed(Server):
    BUCKET, KEY = "blocks", "KEYOFTHETESTS"

    def __init__(self, folder):
        import boto3
        from botocore.config import Config

        folder.mkdir(exist_ok=True)
        os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
        kinds = [f"{part}.port{grpc}" for part in ("s3", "master", "volume", "filer") for grpc in ("", ".grpc")]
        self._ports = ports = dict(zip(kinds, free_ports(len(kinds)), strict=True))
        user = {"name": "tests", "credentials": [{"accessKey": self.KEY, "secretKey": PASSWORD}], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
        command = [program("seaweedfs", "weed"), "server", f"-ip={HOST}", f"-ip.bind={HOST}", "-dir=."]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=32", "-s3"]
        command += ["-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock", "-filer.localSocket=f.sock"]
        command += ["-master.raftHashicorp", "-master.electionTimeout=1s", "-volume.minFreeSpace=0"]
        super().__init__(folder, command + [f"-{kind}={port}" for kind, port in ports.items()])
        self.endpoint = f"http://{HOST}:{ports['s3.port']}"
        config = Config(retries={"total_max_attempts": 1})
        session = boto3.Session(self.KEY, PASSWORD, region_name="us-east-1")
        self.client = session.client("s3", endpoint_url=self.endpoint, config=config)

    def kill(self):
        super().kill()
        for kind, port in self._ports.items():  # It has no flag to put these elsewhere.
            Path(f"/tmp/seaweedfs-{kind.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)

    def ping(self):
        if not self.client.list_buckets()["Buckets"]:
            self.client.create_bucket(Bucket=self.BUCKET)
        # A new master takes the write that makes its first volume. Then it warms up, and stalls or fails the next ones.
        for _ in range(2):
            self.write("ping", b"ping")
        return True

    def url(self, prefix):
        return f"s3://{self.KEY}:{QUOTED}@{self.BUCKET}/{prefix}?endpoint={self.endpoint}&region=us-east-1"

    def objects(self, prefix):
        listed = self.client.list_objects_v2(Bucket=self.BUCKET, Prefix=f"{prefix}/").get("Contents", ())
        names = [item["Key"] for item in listed if "/blocks/" in item["Key"]]
        return {name: self.client.get_object(Bucket=self.BUCKET, Key=name)["Body"].read() for name in names}

    def write(self, name, value):
        self.client.put_object(Bucket=self.BUCKET, Key=name, Body=value)

    def remove(self, name):
        self.client.delete_object(Bucket=self.BUCKET, Key=name)
