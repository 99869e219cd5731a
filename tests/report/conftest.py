"""A real browser on the report of the `run` fixture, which each module defines."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("no Chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])


@pytest.fixture
def visit(browser, run):
    """Opens the report. The test fails if the page complains, asks for anything, or runs a user's markup."""
    noise, pages = [], []

    def open_at(address="", **settings):
        page = browser.new_page(**settings)
        page.on("request", lambda r: r.url.startswith(("file:", "data:", "blob:")) or noise.append(r.url))
        page.on("console", lambda message: noise.append(message.text))
        page.on("pageerror", lambda error: noise.append(str(error)))
        page.on("dialog", lambda dialog: noise.append(dialog.message))
        page.goto((run.out / "index.html").as_uri() + address)
        pages.append(page)
        return page

    yield open_at
    for page in pages:
        assert page.locator("img").count() == 0
        page.close()
    assert noise == []
