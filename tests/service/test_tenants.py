"""What one tenant can do to another, and learn of it."""

import pytest
import torch

from tests.support.audit import audit_idle
from tests.support.kv import BLOCK, LAYOUT, kv_for, load, put, sequence
from tests.support.service import KEYS, question, serving, with_keys
from tierkv import ConfigError, Layout, PinError
from tierkv.client.pages import RemotePages
from tierkv.client.transport import Transport
from tierkv.client.wire import layout_to_json

SECRET = sequence("secret", 3)


def observe(http):
    """All that globex can ask about acme's prefix, pin and pages."""
    seen = []
    for tenant in ("acme", "acme/alice", "../acme", "", None):
        asked = question(LAYOUT, SECRET, tenant=tenant)
        for route in ("lookup", "load", "explain", "prefetch", "demote", "pins", "export", "delete"):
            response = http.post(f"/v1/cache/{route}", json=asked)
            seen.append((route, response.status_code, len(response.content) if route == "export" else response.text))
    for scope in ({"tenant": "acme"}, {"model": LAYOUT.model}, {"everything": True}):
        seen.append(len(http.post("/v1/cache/export", json=scope).content))
        seen.append(http.post("/v1/cache/delete", json=scope).text)
    for route in ("lookup", "load"):
        seen.append(http.post(f"/v1/cache/pages/{route}", json={"layout": layout_to_json(LAYOUT), "names": ["p"]}).text)
    for pin_id in ("held", "822b33ad87c148a0~held"):
        for method in ("GET", "PATCH", "DELETE"):
            seen.append(http.request(method, f"/v1/cache/pins/{pin_id}", json={}).text)
    stats = http.get("/v1/cache/stats").json() | {"requested_tokens": 0}
    return [*seen, stats, *(http.get(f"/v1/cache/{route}").text for route in ("pins", "pins?tenant=acme", "layouts"))]


def test_a_tenant_sees_and_changes_nothing_of_another_by_any_route(shared):
    before, acme = observe(shared.http("globex")), shared.connect(LAYOUT, "acme")
    shared.connect(Layout("acme's other model", layers=1, kv_heads=1, head_dim=1), "acme")
    put(acme, SECRET)
    put(acme, SECRET, tenant="alice")
    acme.pin(SECRET, pin_id="held")
    with RemotePages(Transport(shared.url, KEYS["acme"], 60), LAYOUT) as pages:
        assert pages.put_pages(0, ["p"], [kv_for(SECRET[:4])]) == 1
    assert load(acme, SECRET).tokens == 12

    assert observe(shared.http("globex")) == before
    globex = shared.connect(LAYOUT, "globex")
    assert globex.put(SECRET, torch.zeros_like(kv_for(SECRET)), tenant="acme") == 12
    globex.pin(SECRET, pin_id="held", tenant="acme")

    assert [load(acme, SECRET, tenant=tenant).tokens for tenant in ("", "alice")] == [12, 12]
    assert [(pin.id, pin.tenant) for pin in acme.pins()] == [("held", "acme")]
    everyone = {pin.id: pin.tenant for pin in shared.connect(LAYOUT, "admin").pins()}
    assert (everyone.pop("822b33ad87c148a0~held"), *everyone.values()) == ("acme", "globex/acme")


def test_the_admins_routes_refuse_a_tenant_and_all_refuse_a_stranger(shared):
    for path in ("/metrics", "/v1/cache/events", "/v1/cache/overview"):
        assert shared.http("acme").get(path).status_code == 403
    assert shared.http("acme").post("/v1/cache/import").status_code == 403
    stranger = shared.http()
    for path, methods in stranger.get("/openapi.json").json()["paths"].items():
        for method in methods:
            status = stranger.request(method, path, headers={"x-api-key": "x" * 20}).status_code
            assert status == (200 if path == "/healthz" else 401), path


def test_deleting_a_tenant_deletes_its_users_too(shared):
    acme = shared.connect(LAYOUT, "acme")
    for tenant in ("", "alice", "bob"):
        put(acme, SECRET, tenant=tenant)
    assert acme.delete(tenant="bob") == 3
    assert shared.connect(LAYOUT, "admin").delete(tenant="acme") == 6


@pytest.mark.parametrize("tiers", [{"host": 64 * BLOCK}, {"host": 8 * BLOCK, "disk": "1MiB"}], ids=["memory", "disk"])
@pytest.mark.parametrize("flood", [LAYOUT, Layout("tiny", layers=1, kv_heads=1, head_dim=1, block_tokens=4)])
def test_a_flood_costs_only_its_own_tenant(tmp_path, tiers, flood):
    with serving(path=tmp_path if "disk" in tiers else None, **tiers, **with_keys()) as service:
        acme, globex, kept = service.connect(LAYOUT, "acme"), service.connect(flood, "globex"), sequence("kept", 20)
        assert put(acme, kept) == 80
        for number in range(6):
            assert put(globex, sequence(number, 600 if "disk" in tiers else 100)) > 0
        assert globex.lookup(sequence(0, 1)).tokens == 0
        assert load(acme, kept).tokens == 80
        own = service.http("globex").get("/v1/cache/stats").json()["tenants"]["globex"]
        assert 0 < own["used_bytes"] <= own["quota_bytes"]
        audit_idle(service.hub.store)


def test_at_a_quota_low_blocks_leave_first_and_never_cost_a_normal_one():
    with serving(host=64 * BLOCK, **with_keys(quota=10 * BLOCK)) as service:
        acme, (old, low, new) = service.connect(LAYOUT, "acme"), (sequence(name, 6) for name in "abc")
        assert [put(acme, old), put(acme, low, priority="low"), put(acme, new[:12])] == [24, 16, 12]
        assert [load(acme, tokens).tokens for tokens in (old, low, new)] == [24, 4, 12]
        assert service.hub.store.stats().tiers["host"].evicted_blocks == 3
        audit_idle(service.hub.store)


def test_a_tenant_is_cut_to_a_smaller_quota_at_the_start(tmp_path):
    tokens = sequence("a", 40)
    with serving(path=tmp_path, **with_keys()) as service:
        put(service.connect(LAYOUT, "acme"), tokens)
        used = service.hub.core.directory.accounts["acme"].nbytes
    with serving(path=tmp_path, **with_keys(quota=used // 4)) as service:
        assert load(service.connect(LAYOUT, "acme"), tokens).tokens == 40
        audit_idle(service.hub.store)


def test_a_quota_of_pins_holds_across_a_restart(tmp_path):
    for is_first in (True, False):
        with serving(path=tmp_path, **with_keys(pins=2)) as service:
            acme = service.connect(LAYOUT, "acme")
            if is_first:
                put(acme, SECRET)
                acme.pin(SECRET)
                acme.pin(SECRET)
            with pytest.raises(PinError, match="may have 2 pins"):
                acme.pin(SECRET)
            if not is_first:
                acme.unpin(acme.pins()[0].id)
                assert acme.pin(SECRET).tier == "host"


def test_a_pin_that_does_not_fit_tells_nothing_of_other_pins():
    with serving(host=64 * BLOCK, **with_keys()) as service:
        acme, globex, tokens = service.connect(LAYOUT, "acme"), service.connect(LAYOUT, "globex"), sequence("a", 20)
        for store in (acme, globex):
            put(store, tokens)
        acme.pin(tokens)
        with pytest.raises(PinError, match=r"^\D*no room\D*$"):
            globex.pin(tokens)
        with pytest.raises(PinError, match=r"^\D*no room\D*$"):
            service.hub.open_for_gateway(LAYOUT).pin(tokens, tenant="globex")


def test_a_pin_that_the_gateway_makes_is_its_tenants_to_see_and_release(shared):
    acme = shared.connect(LAYOUT, "acme")
    put(acme, SECRET)
    shared.hub.open_for_gateway(LAYOUT).pin(SECRET, tenant="acme", pin_id="breakpoint")
    assert shared.connect(LAYOUT, "globex").pins() == []
    assert [pin.id for pin in acme.pins()] == ["breakpoint"]
    acme.unpin("breakpoint")


def test_quotas_that_leave_a_tenant_nothing_are_refused():
    settings = with_keys()
    settings["tenants"]["acme"]["quota"] = "1GiB"
    with pytest.raises(ConfigError, match="Give every tenant a quota"), serving(**settings):
        pass
