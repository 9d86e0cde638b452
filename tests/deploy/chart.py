"""The chart as helm renders it."""

import json
import os
import subprocess
from pathlib import Path

import yaml

from tests.support.servers import program

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm" / "tierkv"
LEAST = {"image": "tierkv:test", "drives": ["/mnt/a/tierkv", "/mnt/b/tierkv"]}
WATCHED = {name: {"enabled": True} for name in ("serviceMonitor", "alerts", "dashboard")}


def helm(*words, **values):
    """It is given no cluster to talk to."""
    command = [program("kubernetes-helm", "helm"), *words, "--values", "-"]
    variables = os.environ | {"KUBECONFIG": os.devnull}
    return subprocess.run(command, input=json.dumps(LEAST | values), env=variables, capture_output=True, text=True)


def render(**values):
    """By kind, and the dashboard's ConfigMap as "Dashboard"."""
    done = helm("template", "cache", CHART, **values)
    assert done.returncode == 0, done.stderr
    objects = filter(None, yaml.safe_load_all(done.stdout))
    return {"Dashboard" if one["metadata"]["name"] == "cache-dashboard" else one["kind"]: one for one in objects}


def pod_of(workload):
    return workload["spec"]["template"]["spec"]
