"""The connector's metrics and log, through vLLM's own classes."""

import io
import logging
import math
import re
import time
from functools import partial
from types import SimpleNamespace

import msgspec
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from vllm import logger
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging

from tests.engines.asking import PROMPT, loaded
from tests.engines.simulated_vllm import Engine
from tests.support.daemons import kill_daemon
from tests.support.waiting import wait_for
from tierkv.connector.vllm import TierKVConnector, metrics
from tierkv.core.activity import Activity
from tierkv.core.series import FAMILIES
from tierkv.daemon.session import Session

pytest_plugins = ["tests.engines.starting"]


class FrontEnds:
    """Two API servers that take turns with an engine's reports. Their counters are added up, as vLLM's are."""

    def __init__(self, engine, monkeypatch):
        self.registries, self.servers, self.lines = [CollectorRegistry(), CollectorRegistry()], [], []
        config, self._real = engine.scheduler.vllm_config, engine.connector.get_kv_connector_stats
        for registry in self.registries:
            kinds = {kind: partial(kind, registry=registry) for kind in (Counter, Gauge)}
            kinds[Histogram] = type("Own", (Histogram,), {"__init__": self._registering(registry)})
            self.servers.append(TierKVConnector.build_prom_metrics(config, kinds, ["engine"], {0: ["0"]}))
        self.log = KVConnectorLogging(config.kv_transfer_config)
        monkeypatch.setattr(engine.connector, "get_kv_connector_stats", self.take)

    @staticmethod
    def _registering(registry):
        """A subclass, since the connector asks whether vLLM's histograms are the library's."""
        return lambda self, *given, **named: Histogram.__init__(self, *given, **named | {"registry": registry})

    def take(self):
        if stats := self._real():
            data = msgspec.msgpack.decode(msgspec.msgpack.encode(stats.data))
            self.servers.reverse()
            self.servers[0].observe(data)
            self.log.observe(data)
        return stats

    def values(self, name, **labels):
        return [one.get_sample_value(f"vllm:tierkv_{name}", {"engine": "0", **labels}) for one in self.registries]

    def total(self, name, **labels):
        return sum(filter(None, self.values(name, **labels)))


@pytest.fixture
def vllms_log():
    logger.configure_logging_from_args(SimpleNamespace())
    handler, text = next(one for one in logging.getLogger("vllm").handlers if one.name == "vllm"), io.StringIO()
    before = handler.setStream(text)
    yield text
    handler.setStream(before)


@pytest.mark.parametrize("daemon", [True, False], ids=["daemon", "own process"])
def test_the_metrics_are_the_caches_own_figures(start, monkeypatch, tmp_path, daemon):
    engine = start({"daemon": daemon, "disk": "64MiB", "timeout": 200})
    page = FrontEnds(engine, monkeypatch)
    assert [loaded(engine), loaded(engine), loaded(engine, [*PROMPT[:64], *PROMPT])] == [0, 192, 64]
    engine.store.flush()
    stats = engine.store.stats()
    (drive,) = stats.drives
    wait_for(lambda: page.take() and page.total("drive_written_bytes_total", path=drive.path) == drive.written_bytes)
    wait_for(lambda: page.take() and page.total("store_seconds_count", tier="disk") and all(page.values("file_bytes")))
    assert page.total("hit_tokens_total", tier="host") == page.total("host_hit_tokens_total") == 256
    assert [page.total("misses_total", reason=why) for why in ("never_stored", "diverges", "evicted")] == [1, 1, 0]
    assert (page.total("lookup_tokens_total"), page.total("lookup_hit_tokens_total")) == (664, 256)
    assert (
        page.total("load_seconds_count", tier="host") == page.total("load_seconds_bucket", tier="host", le="+Inf") == 2
    )
    assert min(page.total("store_seconds_sum", tier=tier) for tier in ("host", "disk")) > 0
    assert page.values("capacity_bytes", tier="host") == [2**23] * 2
    assert page.values("drive_health", path=drive.path, health="ok") == page.values("up") == [1, 1]
    shown = {family.name for family in page.registries[0].collect() if family.samples}
    assert shown >= {f"vllm:tierkv_{name}" for name in FAMILIES}
    page.log.log(lambda text, figures: page.lines.append(figures))
    assert {"host_hit_tokens=256", "misses_diverges=1", "up=1"} <= set(page.lines[0].split(", "))


def test_an_engine_steps_on_until_it_has_shown_its_last_request(start, monkeypatch):
    real = Session.stats
    monkeypatch.setattr(Session, "stats", lambda self: time.sleep(0.05) or real(self))
    monkeypatch.setattr(metrics, "_OWED_SECONDS", 60)
    page = FrontEnds(engine := start({"timeout": 200}), monkeypatch)
    assert [loaded(engine), loaded(engine)] == [0, 192]
    assert page.total("hit_tokens_total", tier="host") == 192


def test_a_new_daemons_counts_add_to_the_old_ones_even_if_they_are_higher(start):
    figures = start({"daemon": False}).connector._side.cache._watch.figures(fresh=True)
    heir = figures | Activity().figures() | {"drives": []}
    answers = iter(
        [figures | {"timeouts": 2}, None, figures | {"timeouts": 3}, heir | {"timeouts": 5}, heir | {"timeouts": 4}]
    )
    reporter = metrics.Reporter(SimpleNamespace(is_up=True, awaits_figures=False, figures=lambda **_: next(answers)))
    reports = [reporter.report(is_idle=True).data for _ in range(5)]
    assert [report.get("timeouts") for report in reports] == [2, None, 1, 5, 4]
    assert math.isnan(reports[3][f"drive_up\0{figures['drives'][0]['path']}"])


def test_its_lines_and_its_daemons_have_vllms_form(tmp_path, vllms_log):
    settings = {"path": str(tmp_path), "host": "8MiB", "disk": "64MiB", "fingerprint": "weights", "block_tokens": 32}
    engines = [Engine(settings)]
    try:
        engines.append(Engine(settings | {"host": "16MiB"}))
    finally:
        for engine in engines:
            engine.close()
        kill_daemon(tmp_path)
    lines = re.findall(r"(\w+) \d\d-\d\d \d\d:\d\d:\d\d \[.+?\] (tierkv.*)", vllms_log.getvalue())
    plan = (
        "tierkv will load and store KV in blocks of 32 tokens, in its folder's daemon, which now has "
        f"8.0 MiB of host memory and 64.0 MiB on {tmp_path}."
    )
    warning = "tierkv: Another engine has the share replica-0, and its host and disk hold for both."
    assert (lines.count(("INFO", plan)), ("WARNING", warning) in lines) == (2, True), vllms_log.getvalue()
