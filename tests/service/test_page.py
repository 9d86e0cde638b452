"""The live page and the API's page, in Chromium."""

import contextlib
import errno
import os
import re
import shutil
import socket
from unittest.mock import Mock

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.paged.test_paged import Ranks
from tests.support.kv import LAYOUT, load, put, sequence
from tests.support.service import KEYS, serving
from tierkv import Sliding, connect
from tierkv.disk.shelf import Shelf

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on the PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def page(browser):
    with browser.new_page() as opened:
        urls, errors = [], []
        opened.on("request", lambda request: urls.append(request.url))
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
    assert [url for url in urls if not url.startswith(("http://127.0.0.1:", "http://localhost:", "data:"))] == []
    assert errors == []


def test_the_page_asks_for_the_key_and_follows_the_cache(shared, page):
    store, tokens, name = shared.connect(LAYOUT, "admin"), sequence("a", 3), "<img src=x onerror=alert(1)>"
    page.goto(shared.url)
    for who, answer in (("acme", "not the admin key"), ("admin", "Live")):
        page.get_by_label("Admin key").fill(KEYS[who])
        page.get_by_role("button").click()
        expect(page.get_by_role("status")).to_contain_text(answer)
    put(store, tokens, tenant=name)
    store.pin(tokens, Sliding(7000), tenant=name)
    load(store, sequence("b", 1, after=tokens), tenant=name)

    expect(page.locator("#loads")).to_have_text("75.0%")
    expect(page.locator("#chart circle.loads")).to_have_count(1)
    expect(page.locator("#pins")).to_contain_text(f"{name}host121.5 KiB1 h 56 min")
    expect(page.locator("#reasons")).to_contain_text("Never stored")
    expect(page.locator("#tiers")).to_contain_text("8.0 MiB")
    shared.server.should_exit = True
    expect(page.get_by_role("status")).to_contain_text("not answering")


def test_the_page_follows_drives_and_engines(cpu, page, tmp_path, monkeypatch):
    folders, url, name = [tmp_path / "a", tmp_path / "<b>b"], f"unix://{tmp_path}/socket", "<img src=x> replica-0"
    with serving(socket=f"{tmp_path}/socket", path=folders, disk="64MiB", max_block="64KiB") as service:
        page.goto(service.url)
        expect(page.locator("#engines")).to_have_text("None is connected.")
        for row, folder in enumerate(folders, 1):
            expect(page.locator("#drives tr").nth(row)).to_contain_text(f"{folder}ok0 B32.0 MiB0 B0")

        engine = Ranks(cpu, 1, url, _name=name, host=None, timeout=60)
        with contextlib.closing(engine.cache), connect(url, LAYOUT, timeout=60) as store:
            engine.save()
            engine.load()
            put(store, sequence("a", 3))
            load(store, sequence("b", 1, after=sequence("a", 3)))
            paged, plain = (page.locator("#engines tr").nth(row).locator("td") for row in (1, 2))
            who = socket.gethostname(), str(os.getpid())
            expect(paged).to_have_text([name, *who, re.compile("."), re.compile(" s$"), "98", "48"])
            expect(plain).to_have_text(["connect", *who, LAYOUT.model, re.compile(" s$"), "16", "12"])
            expect(page.locator("#timings tr", has_text="Load from host").locator("td").nth(1)).to_have_text("2")
            expect(page.locator("#timings")).to_contain_text("Store to disk")

            with monkeypatch.context() as patch:
                patch.setattr(Shelf, "add", Mock(side_effect=OSError(errno.EIO, "Input/output error")))
                put(store, sequence("c", 3))
                expect(page.locator("#drives .bad").first).to_have_text("failing")
        engine.workers[0].close()
        expect(page.locator("#engines")).to_have_text("None is connected.")


def test_the_api_page_works_with_no_network(service, page):
    page.goto(f"{service.url}/docs")
    expect(page.get_by_text("/v1/cache/lookup", exact=True)).to_be_visible()


def test_a_page_of_another_origin_deletes_nothing(service, page):
    put(service.connect(LAYOUT), sequence("a", 1))
    page.goto(f"http://localhost:{service.address[1]}/healthz")
    options = {"method": "POST", "mode": "no-cors", "body": '{"everything": true}'}
    for url, left in ((service.url, 4), ("", 0)):
        page.evaluate("([url, options]) => fetch(url, options).then(() => 0)", [f"{url}/v1/cache/delete", options])
        assert service.connect(LAYOUT).lookup(sequence("a", 1)).tokens == left
