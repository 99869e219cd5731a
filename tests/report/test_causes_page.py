"""The overview of a triaged run leads with its causes."""

from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from stored_runs import case, result, store

from difftest.cli.report import publish
from difftest.results.blame import Blame
from difftest.triage.causes import Signature
from difftest.triage.findings import Finding, folder_of, write_finding

DYNAMIC = "inductor+dynamic"
OPS = {"a": "sin", "b": "sinh", "c": "flip", "d": "flip", "e": "flip", "f": "cos", "g": "tan"}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    results = [
        *(result(name, "mismatch", kind="strides") for name in "cde"),
        *(result("f", "error", backend) for backend in ("inductor", DYNAMIC)),
        result("g", "mismatch", kind="sign of zero"),
        *(
            result(name, "mismatch", backend)
            for name, backend in (("a", "inductor"), ("a", DYNAMIC), ("b", "inductor"))
        ),
    ]
    stored = store(out, results, [case(name, f"aten.{op}.default") for name, op in OPS.items()])
    for name, backend, cases, sort, like in (
        ("flip", "inductor", "cde", "strides", None),
        ("sin", "inductor", "a", "values", None),
        ("sin-too", DYNAMIC, "a", "values", "sin"),
        ("sinh", "inductor", "b", "values", None),
    ):
        finding = Finding(name, backend, "mismatch", "", "off", Blame("lowering", f"<img> of {sort}"), list(cases))
        finding.cause, finding.like, finding.signatures = f"of-{sort}", like, [Signature(sort, "", [], [], [], 0)]
        folder_of(out, finding).mkdir(parents=True)
        write_finding(out, finding)
    publish(stored, out)
    return SimpleNamespace(out=out)


def test_each_cause_is_one_entry_with_its_findings_and_cases_beneath(visit):
    page = visit()
    assert page.inner_text("#overview h1") == "2 new causes and 2 findings not triaged in 7 cases"
    assert page.locator("#new .title").all_inner_texts() == ["sin", "cos", "tan", "flip"]
    first = page.locator("#new li").first
    first.get_by_text("3 findings of the cause of-values").click()
    members = [text.split()[:2] for text in first.locator(".member").all_inner_texts()]
    assert members == [["inductor", "sin"], ["inductor", "sinh"], [DYNAMIC, "sin"]]
    first.get_by_text("2 cases").click()
    expect(page.locator("#count")).to_have_text("2 cases of one entry of the overview")
    page.locator("#cases a", has_text="sinh").click()
    expect(page.locator(".finding")).to_contain_text("Its cause is of-values")


def test_the_summary_leads_with_the_causes(run):
    first = (run.out / "summary.md").read_text().split("### ")[1].splitlines()
    assert first[0] == "Causes"
    assert [line.split("`")[1].strip() for line in first[4:6]] == ["of-values", "of-strides"]
