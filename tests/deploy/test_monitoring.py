"""The chart's pod as a process on loopback, a real Prometheus that scrapes it, and the alerts under promtool."""

import itertools
import json
import os
import re
import subprocess
import sys
import time

import httpx2
import pytest
import yaml

from tests.deploy.chart import CHART, WATCHED, pod_of, render
from tests.support.kv import LAYOUT, load, put, sequence
from tests.support.servers import HOST, Server, free_ports, program, promtool
from tests.support.service import KEYS
from tests.support.waiting import wait_for
from tierkv import connect

pytestmark = pytest.mark.slow

RULES = {rule["alert"]: rule for rule in yaml.safe_load((CHART / "alerts.yaml").read_text())["groups"][0]["rules"]}
SELECTOR = re.compile(r"\b(?:tierkv_\w+|up)\b(?:\{.*?\})?")
SLOW = {"5.0": "0x90", "10.0": "0+9x90", "+Inf": "0+9x90"}
QUICK = dict.fromkeys(SLOW, "0+9x90")
# For each alert, the series under which it must fire after an hour, and those under which it must not.
CASES = {
    "TierkvDown": [{'up{job="tierkv"}': values} for values in ("0x90", "1x55 0x35")],
    "TierkvEngineWithoutCache": [
        {'vllm:tierkv_up{engine="0"}': "0x90", 'vllm:prompt_tokens_total{engine="0"}': tokens}
        for tokens in ("0+9x90", "9x90")
    ],
    "TierkvDriveUnhealthy": [{'tierkv_drive_up{path="/a"}': values} for values in ("0x90", "1x90")],
    "TierkvDriveFull": [{f'tierkv_drive_health{{health="{health}"}}': "1x90"} for health in ("full", "ok")],
    "TierkvDamage": [
        {"tierkv_damaged_blocks_total{}": blocks, "tierkv_damaged_files_total{}": "0x90"}
        for blocks in ("0x30 1x60", "1x90")
    ],
    "TierkvDroppingBlocks": [
        {"tierkv_dropped_blocks_total{}": dropped, "tierkv_stored_blocks_total{}": stored}
        for dropped, stored in (("0+1x90", "0x90"), ("0+9x90", "0+100x90"))
    ],
    "TierkvSlowLoads": [
        {f'tierkv_load_seconds_bucket{{tier="disk",le="{bound}"}}': values for bound, values in buckets.items()}
        for buckets in (SLOW, QUICK)
    ],
    **{
        alert: [{f"tierkv_{name}_total{{}}": values} for values in ("0+1x90", "0x57 1x33")]
        for alert, name in (
            ("TierkvTimeouts", "timeouts"),
            ("TierkvCopiesFailing", "device_errors"),
            ("TierkvSharedTierFailing", "remote_errors"),
        )
    },
}


def get(port, path, **parameters):
    return httpx2.get(f"http://{HOST}:{port}{path}", params=parameters, timeout=60, trust_env=False)


class Pod(Server):
    """The container's command, settings, probes and hook, with folders of the test's own."""

    def __init__(self, folder):
        [self.port], self.url = free_ports(1), f"unix://{folder}/run/tierkv.sock"
        places = {"drives": [f"{folder}/a", f"{folder}/b"], "socketDirectory": f"{folder}/run"}
        sizes = {"hostGiB": 1 / 64, "disk": "64MiB", "settings": {"max_block": "64KiB", "threads": 1}}
        self.rendered = render(**WATCHED, **places, **sizes, bind=HOST, port=self.port)
        (self.container,) = pod_of(self.rendered["DaemonSet"])["containers"]
        for name, text in self.rendered["ConfigMap"]["data"].items():
            (folder / name).write_text(text)
        mount = next(one["mountPath"] for one in self.container["volumeMounts"] if one["name"] == "config")
        words = [word.replace(mount, str(folder)) for word in self.container["command"]]
        (variable,) = self.container["env"]
        super().__init__(folder, ["env", f"{variable['name']}={KEYS['admin']}", sys.executable, "-m", *words])

    def ping(self):
        probes = (self.container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "readiness", "liveness"))
        return all(get(self.port, probe["path"]).status_code == 200 for probe in probes)

    def stop(self):
        hook = self.container["lifecycle"]["preStop"]["exec"]["command"]
        subprocess.run([sys.executable, "-m", *hook], check=True, stdout=subprocess.DEVNULL)
        self.process.terminate()
        return self.process.wait(120)


class Prometheus(Server):
    """It scrapes as the ServiceMonitor says, with a fixed target in place of Kubernetes' discovery."""

    def __init__(self, folder, pod):
        [self.port], (endpoint,) = free_ports(1), pod.rendered["ServiceMonitor"]["spec"]["endpoints"]
        assert endpoint["authorization"]["credentials"] == pod.container["env"][0]["valueFrom"]["secretKeyRef"]
        assert [port["name"] for port in pod.rendered["Service"]["spec"]["ports"]] == [endpoint["port"]]
        job = {
            "job_name": "cache",
            "metrics_path": endpoint["path"],
            "authorization": {"credentials": KEYS["admin"]},
            "static_configs": [
                {"targets": [f"{HOST}:{pod.port}"], "labels": {"__meta_kubernetes_pod_node_name": "n1"}}
            ],
            "relabel_configs": [
                {name.replace("Label", "_label"): value for name, value in rule.items()}
                for rule in endpoint["relabelings"]
            ],
        }
        config = {"global": {"scrape_interval": "1s"}, "rule_files": ["rules.yaml"], "scrape_configs": [job]}
        folder.mkdir()
        (folder / "prometheus.yml").write_text(json.dumps(config))
        (folder / "rules.yaml").write_text(json.dumps(pod.rendered["PrometheusRule"]["spec"]))
        super().__init__(folder, [program("prometheus", "prometheus"), f"--web.listen-address={HOST}:{self.port}"])

    def ping(self):
        return get(self.port, "/-/ready").status_code == 200

    def query(self, text):
        answer = get(self.port, "/api/v1/query", query=text).json()
        assert answer["status"] == "success", (text, answer)
        return [float(series["value"][1]) for series in answer["data"]["result"]]


def test_each_query_finds_its_series_and_the_drain_keeps_the_blocks(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    numbers = itertools.count()
    with Pod(tmp_path) as pod, connect(pod.url, LAYOUT, timeout=60) as store:
        dashboard = json.loads(pod.rendered["Dashboard"]["data"]["tierkv.json"])
        panels = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
        panels = [text.replace("$__rate_interval", "5m").replace("$node", "n1") for text in panels]
        with Prometheus(tmp_path / "prometheus", pod) as prometheus:

            def has_seen_traffic():
                put(store, tokens := sequence(next(numbers), 3))
                store.lookup(sequence("more", 1, after=tokens))
                load(store, tokens)
                time.sleep(0.3)
                return prometheus.query("increase(tierkv_hit_tokens_total[5m]) > 50")

            wait_for(has_seen_traffic)
            assert [text for text in panels if not prometheus.query(text)] == []
            assert prometheus.query(panels[0]) == [pytest.approx(0.75)]
            assert prometheus.query("sum(tierkv_drive_up)") == [2]

            own = [rule["expr"] for rule in RULES.values() if "vllm:" not in rule["expr"]]  # An engine's test has it.
            texts = [*panels, *own, dashboard["templating"]["list"][1]["query"]]
            assert all(map(SELECTOR.search, texts))
            assert [name for name in SELECTOR.findall(" ".join(texts)) if not prometheus.query(name)] == []
            assert [text for text in own if prometheus.query(text) and "seconds" not in text] == []

            put(store, last := sequence("last", 8))
            assert pod.stop() == 0
            wait_for(lambda: time.sleep(0.2) or prometheus.query(RULES["TierkvDown"]["expr"]))
        pod.start()
        assert load(store, last).by_tier["disk"] == 32


def test_each_alert_fires_on_its_fault_and_not_without_it(tmp_path):
    tests = [
        {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [
                {
                    "expr": f'count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)',
                    "eval_time": "1h",
                    "exp_samples": [{"labels": "{}", "value": count}],
                }
            ],
        }
        for alert in RULES
        for series, count in zip(CASES[alert], (1, 0), strict=True)
    ]
    (tmp_path / "tests.yaml").write_text(json.dumps({"rule_files": [str(CHART / "alerts.yaml")], "tests": tests}))
    for words in (["check", "rules", CHART / "alerts.yaml"], ["test", "rules", tmp_path / "tests.yaml"]):
        done = subprocess.run([promtool(), *words], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
