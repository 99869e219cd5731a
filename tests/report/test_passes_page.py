"""What the page says of passes. The results are made up."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from stored_runs import case, model, result, store

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def run(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("passes")
    results = [
        result("a", "mismatch", fired=["mine", "stable_sort"]),
        result("b", fired=["mine", MARKUP]),
        result("c", fired=[]),
        result("net", fired=["stable_sort"]),
        *(result(name, backend="eager") for name in ("a", "b", "c", "net")),
    ]
    passes = {"inductor": {"mine": True, "forgotten": True, "stable_sort": False, "bmm_to_mm": False}}
    store(folder, results, [*map(case, "abc"), model("net")], passes=passes)
    cli("report", folder)
    return SimpleNamespace(out=folder)


def test_the_overview_warns_of_a_users_pass_that_never_fired(visit):
    page = visit()
    expect(page.locator(".own-pass.warning")).to_contain_text("forgotten NEVER FIRED on inductor")
    expect(page.locator(".own-pass:not(.warning)")).to_contain_text("mine fired in 2 cases on inductor, 1 of them with")


def test_passes_are_counted_and_lead_to_their_cases(visit):
    page = visit()
    page.get_by_role("link", name="Passes", exact=True).click()
    rows = ["mine yours 2 1", "forgotten yours never fired 0", "stable_sort 2 1", f"{MARKUP} 1 0"]
    expect(page.locator("#passes tbody tr")).to_have_text(rows)
    page.locator("#passes summary").click()
    expect(page.locator("#passes details li")).to_have_text(["forgotten", "bmm_to_mm"])
    page.locator("#passes tbody a").first.click()
    expect(page.locator("#count")).to_have_text("2 cases")
    page.get_by_label("Pass that fired").select_option(MARKUP)
    page.locator("#cases a.title").click()
    expect(page.locator("#fired li")).to_have_text([MARKUP, "mine"])


def test_a_case_shows_only_the_backends_that_can_tell(visit):
    expect(visit("#/case/c").locator("#fired tbody tr")).to_have_text(["inductorNone"])
    expect(visit("#/case/net").locator("#fired li")).to_have_text(["stable_sort"])
