"""The report of a real, triaged run, in a real browser."""

import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

MARKUP = "<img src=x onerror=alert(1)>"
FORMULA = "=1+1"
TABLE = f"""\
operator name,used in model,args
aten.neg.default,{MARKUP},"((T([4, 16], f32),), {{}})"
aten.neg.default,plain,"((T([300], f16),), {{}})"
aten.cos.default,{FORMULA},"((T([8], f32),), {{}})"
aten.sin.default,plain,"((T([32], f32),), {{}})"
"""
KERNELS = f"""\
# </script>{MARKUP} it's
def neg(x):
    result = -x
    result.view(-1)[-1] += 1
    return result

def cos(x):
    raise ValueError("</script><script>alert(1)</script> is no cosine")

KERNELS = {{"aten.neg": neg, "aten.cos": cos, "aten.sin": lambda x: x.sin()}}
"""


@pytest.fixture(scope="module")
def run(cli):
    backend = f"kernels:{cli.file(KERNELS, 'my kernels.py')}"
    run = cli.run(cli.file(TABLE, "rows.csv"), "--backends", backend, "--values", "normal", "--triage")
    assert run.status == 1, run.stderr
    run.backend = backend
    return run


def case_of(run, op, dtype="f32"):
    return next(r["case"] for r in run.results if r["op"] == f"aten.{op}.default" and dtype in r["args"])


def test_the_first_screen_says_what_is_broken_even_without_scripts(visit):
    page = visit(java_script_enabled=False)
    assert page.inner_text("#overview h1") == "2 new causes in 4 cases"
    first, second = page.locator("#new li").all_inner_texts()
    assert all(words in first for words in ("mismatch", "neg", "2 cases, 2 models", "kernel:"))
    assert "<script>alert(1)</script> is no cosine" in second
    rows = [row.locator("th, td").all_inner_texts() for row in page.locator("#matrix tbody tr").all()]
    assert rows == [["neg", "2 match", "2 mismatch"], ["cos", "1 match", "1 error"], ["sin", "1 match", "1 match"]]


def test_the_heat_map_leads_to_a_case_and_its_reproducer(visit, run):
    page = visit()
    page.click("#matrix >> text=2 mismatch")
    expect(page.locator("#count")).to_have_text("2 cases")
    page.locator("#cases tr", has_text="f32[4,16]").locator("a").click()
    expect(page.locator("#verdicts")).to_contain_text("1 of 64 elements differ")
    expect(page.locator(".evidence .js-plotly-plot")).to_have_count(2)
    expect(page.locator(".evidence tbody td").first).to_have_text("[3, 15]")
    assert page.locator("#timings tbody tr").count() == 2
    (script,) = run.out.glob("findings/*neg*/repro.py")
    assert page.text_content("[id^=repro-]") == script.read_text()
    with page.expect_download() as saved:
        page.click("text=Save repro.py")
    assert Path(saved.value.path()).read_text() == script.read_text()
    page.click("text=Generated code")
    shown = page.inner_text("#view")
    assert f"# </script>{MARKUP} it's" in shown and shown.count(MARKUP) == 2  # in the code, and as a model


def test_the_command_on_a_case_page_runs_just_that_case(visit, run, tmp_path):
    case = case_of(run, "neg", "f16")
    command = visit(f"#{case}").text_content("#rerun")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(["sh", "-c", command], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True)
    assert done.returncode == 1, done.stderr
    (results,) = tmp_path.glob("reports/*/results.jsonl")
    again = [json.loads(line) for line in results.read_text().splitlines()]
    before = [result for result in run.results if result["case"] == case]
    assert [(r["case"], r["backend"], r["reason"]) for r in again] == [
        (r["case"], r["backend"], r["reason"]) for r in before
    ]


def test_an_operators_page_charts_each_backend(visit, run):
    page = visit(color_scheme="dark")
    page.click("#matrix >> text=neg")
    expect(page.locator("#view .js-plotly-plot")).to_have_count(2)
    expect(page.locator("#view .chart").first.locator(".legendtext")).to_have_text(["eager", run.backend])
    expect(page.locator("#view .chart").first.locator(".scatterlayer .point")).to_have_count(4)
    dark = page.evaluate("getComputedStyle(document.documentElement).backgroundColor")
    page.click("#theme")
    assert page.evaluate("getComputedStyle(document.documentElement).backgroundColor") == "rgb(255, 255, 255)" != dark


def test_without_plotly_only_the_charts_are_missing(visit, run, tmp_path):
    hidden = "import sys; sys.modules['plotly'] = None; from difftest.cli import main; main()"
    subprocess.run([sys.executable, "-c", hidden, "report", run.out, "--out", tmp_path], check=True)
    page = visit()
    assert page.locator("#no-charts").count() == 0
    page.goto((tmp_path / "index.html").as_uri())
    expect(page.locator("#no-charts")).to_contain_text("pip install plotly")
    page.click("#matrix >> text=neg")
    expect(page.locator("#view >> text=No chart")).to_have_count(2)
    page.locator("#cases tr", has_text="f32[4,16]").locator("a").click()
    expect(page.locator(".evidence tbody td").first).to_have_text("[3, 15]")


def test_filters_work_by_keyboard_and_stay_in_the_link(visit):
    page = visit()
    page.keyboard.press("/")
    expect(page.locator("[name=q]")).to_be_focused()
    page.keyboard.type("plain")
    page.select_option("[name=sort]", "elements")
    expect(page.locator("#cases a")).to_have_text(["neg", "sin"])
    page.click("text=Reverse")
    shared = visit("#" + page.url.partition("#")[2])
    expect(shared.locator("#cases a")).to_have_text(["sin", "neg"])
    shared.select_option("[name=dtype]", "f16")
    expect(shared.locator("#cases a")).to_have_text(["neg"])
    shared.select_option("[name=verdict]", "error")
    expect(shared.locator("#count")).to_have_text("0 cases")


def test_a_model_leads_to_its_cases(visit):
    page = visit("#/models")
    page.locator("#by-model th").get_by_text(MARKUP).click()
    expect(page.locator("#count")).to_have_text("1 case")
    assert page.input_value("[name=model]") == MARKUP


def test_the_export_follows_the_filters_and_holds_no_formula(visit):
    page = visit("#/cases?verdict=error")
    with page.expect_download() as saved:
        page.click("text=Export CSV")
    rows = list(csv.DictReader(io.StringIO(Path(saved.value.path()).read_text(encoding="utf-8-sig"))))
    assert [(row["title"], row["verdict"], row["models"]) for row in rows] == [
        ("cos", "match", f"'{FORMULA}"),
        ("cos", "error", f"'{FORMULA}"),
    ]


def test_a_bad_link_shows_a_page_and_not_its_markup(visit):
    expect(visit(f"#/case/%E0{MARKUP}").locator("#view h1")).to_have_text("No such case")
    expect(visit("#/cases?sort=constructor&finding=99&page=x").locator("#count")).to_have_text("0 cases")
