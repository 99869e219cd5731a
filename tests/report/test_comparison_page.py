"""The code that a pass changed, in a real browser."""

import pytest
from playwright.sync_api import expect
from stored_runs import result, store

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def run(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, verdict, line in (("old", "match", "pow(x)"), ("new", "mismatch", MARKUP)):
        code = {("a", "inductor"): f"load()\n{line}\nstore()", ("b", "inductor"): name}
        store(folder / name, [result("b"), result("a", verdict, ref_max_ulp=len(line))], code=code)
    done = cli("compare", folder / "old", folder / "new", "--out", folder, out=folder)
    (folder / "comparison.html").rename(folder / "index.html")
    return done


def test_the_broken_cases_difference_comes_first_and_is_open(visit):
    page = visit()
    first, second = page.locator("#code-changes details").all()
    expect(first.locator("summary")).to_contain_text("match, then mismatch; 6 ULP, then 28")
    assert (first.locator("del").inner_text(), first.locator("ins").inner_text()) == ("-pow(x)", f"+{MARKUP}")
    expect(second.locator("ins")).to_be_hidden()
    second.locator("summary").click()
    expect(second.locator("ins")).to_be_visible()
    expect(page.locator(".notes")).to_contain_text("the generated code changed in 2 of 2 cases")
