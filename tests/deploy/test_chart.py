"""The chart, the example and the Dockerfile, as far as they can be checked with no cluster and no image."""

import json
import re
import tomllib

import kubernetes_validate
import pytest
import yaml

from tests.deploy.chart import CHART, DEPLOY, WATCHED, helm, pod_of, render
from tierkv.service import settings
from tierkv.sizes import GIB

pytestmark = pytest.mark.slow

EXAMPLE = yaml.safe_load((DEPLOY / "vllm.yaml").read_text())
EVERYTHING = WATCHED | {
    "secret": {"name": "keys", "remote": "url", "encryptionKeys": "2026"},
    "settings": {"threads": 8, "write": "on_eviction", "keep-unretained": False, "timeout": 2.5},
    "env": [{"name": "AWS_REGION", "value": "eu-west-1"}],
    "imagePullSecrets": [{"name": "registry"}],
    "nodeSelector": {"gpu": "true"},
    "serviceAccountName": "bucket-writer",
    "priorityClassName": "high",
    "maxUnavailable": "10%",
    "disk": 4 * 10**12,
    "hostGiB": 2048,
    "user": 1000680000,
}


def check_schema(resource):
    kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), strict=True)


@pytest.mark.parametrize("values", [{}, EVERYTHING], ids=["least", "everything"])
def test_it_lints_and_fits_kubernetes_schemas(values):
    assert (done := helm("lint", "--strict", CHART, **values)).returncode == 0, done.stdout
    rendered = render(**values)
    assert len(rendered) == (6 if values else 3)
    for resource in rendered.values():
        if resource["apiVersion"] != "monitoring.coreos.com/v1":
            check_schema(resource)
    pod = pod_of(rendered["DaemonSet"])
    mounted = {mount["name"] for one in (*pod["containers"], *pod["initContainers"]) for mount in one["volumeMounts"]}
    assert mounted == {volume["name"] for volume in pod["volumes"]}
    pod["containers"][0]["livenesProbe"] = {}
    with pytest.raises(kubernetes_validate.ValidationError):
        check_schema(rendered["DaemonSet"])


def test_the_values_reach_the_daemons_settings_and_secrets_stay_in_the_secret():
    rendered = render(**EVERYTHING)
    (container,) = pod_of(rendered["DaemonSet"])["containers"]
    given = tomllib.loads(rendered["ConfigMap"]["data"]["tierkv.toml"])
    store = settings.parse(given | {"admin_key": "k" * 16}).store
    assert (store.host, store.disk, store.threads, store.keep_unretained) == (2048 * GIB, 4 * 10**12, 8, False)
    assert container["resources"]["limits"] == {"memory": f"{2056 * 1024}Mi"}
    secrets = {one["name"]: one["valueFrom"]["secretKeyRef"]["key"] for one in container["env"] if "valueFrom" in one}
    assert secrets == {"TIERKV_ADMIN_KEY": "admin-key", "TIERKV_REMOTE": "url", "TIERKV_ENCRYPTION_KEYS": "2026"}
    assert {name.removeprefix("TIERKV_").lower() for name in secrets} <= settings.FIELDS.keys()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"image": ""}, "Set `image`"),
        ({"drives": []}, "Set `drives`"),
        ({"drives": ["nvme"]}, "drives"),
        ({"hostGib": 8}, "hostGib"),
        ({"settings": {"Admin-Key": "k" * 16}}, "would be in a ConfigMap"),
        ({"settings": {"host": "1TiB"}}, "is set by the chart"),
        ({"settings": {"tls_cert": "/cert"}}, "no TLS"),
    ],
)
def test_bad_values_are_refused_with_the_cause(values, message):
    done = helm("template", "cache", CHART, **values)
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr


def test_the_example_reaches_the_charts_socket():
    check_schema(EXAMPLE)
    rendered, pod = render(), pod_of(EXAMPLE)
    (engine,), (daemon,) = pod["containers"], pod_of(rendered["DaemonSet"])["containers"]
    socket = tomllib.loads(rendered["ConfigMap"]["data"]["tierkv.toml"])["socket"]
    assert json.loads(engine["args"][-1])["kv_connector_extra_config"] == {"path": f"unix://{socket}"}
    assert pod["volumes"][0]["hostPath"]["path"] == engine["volumeMounts"][0]["mountPath"] == socket.rpartition("/")[0]
    assert pod["securityContext"]["supplementalGroups"] == [daemon["securityContext"]["runAsGroup"]]


def test_the_dockerfile_copies_what_exists_and_installs_extras_that_exist():
    text, root = (DEPLOY / "Dockerfile").read_text(), DEPLOY.parent
    copied = {name for line in re.findall(r"^COPY ([^-].*)", text, re.MULTILINE) for name in line.split()[:-1]}
    assert copied == set(re.findall(r"^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.MULTILINE))
    assert [name for name in copied if not (root / name).exists()] == []
    assert {link.resolve().name for link in (root / "tierkv").iterdir() if link.is_symlink()} <= copied
    extras = set(",".join(re.findall(r"\.whl\)\[(.*?)\]", text)).split(","))
    assert (
        {"service"}
        < extras
        <= tomllib.loads((root / "pyproject.toml").read_text())["project"]["optional-dependencies"].keys()
    )
