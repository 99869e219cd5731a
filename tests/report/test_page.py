"""The report in a real browser."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

MARKUP = "<img src=x onerror=alert(1)>"
TABLE = f"""\
operator name,used in model,args
aten.neg.default,{MARKUP},"((T([64], f32),), {{}})"
aten.sin.default,plain,"((T([32], f32),), {{}})"
"""


@pytest.fixture(scope="module")
def opened(cli):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        assert not os.environ.get("CI"), "CI must install Chromium"
        pytest.skip("no Chromium on PATH")
    run = cli.run(
        cli.file(TABLE, "rows.csv"), "--backends", "compile:planted:wrong,compile:planted:raises", "--fail-on", "none"
    )
    assert run.status == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=["--disable-background-networking"])
        page, noise = browser.new_page(), []
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or noise.append(request.url))
        page.on("console", lambda message: noise.append(message.text))
        page.on("dialog", lambda dialog: noise.append(dialog.message))
        page.goto((run.out / "index.html").as_uri())
        yield page, noise
        browser.close()


def test_the_matrix_puts_the_broken_op_first(opened):
    page, _ = opened
    assert page.inner_text("h1") == "2 findings in 2 cases"
    rows = [row.locator("th, td").all_inner_texts() for row in page.locator("#matrix tbody tr").all()]
    assert [[cell.split("\n")[0] for cell in row] for row in rows] == [
        ["aten.neg.default", "1", "1 match", "1 mismatch", "1 error"],
        ["aten.sin.default", "1", "1 match", "1 match", "1 match"],
    ]


def test_the_matrix_leads_to_the_case_whose_text_stays_text(opened):
    page, noise = opened
    case = page.locator(".case").first
    assert not case.is_visible()
    page.click("#matrix >> text=aten.neg.default")
    case.wait_for()
    shown = case.text_content()
    assert "1 of 64 elements differ" in shown and "\N{MULTIPLICATION SIGN}" in shown
    assert MARKUP in shown and "<script>alert(1)</script>" in shown
    assert page.locator("img, script").count() == 0
    assert noise == []
