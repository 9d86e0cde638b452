"""A report from a file, in Chromium."""

import contextlib
import shutil

import pytest

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")
_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@contextlib.contextmanager
def shown(url, width):
    """Gives the page, and a list of all that it has fetched."""
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=_FLAGS) as browser,
    ):
        page, fetched = browser.new_page(viewport={"width": width, "height": 700}), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(url)
        yield page, fetched
