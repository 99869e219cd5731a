"""The report of stored results of models and a program, in a real browser."""

import csv
import io
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from stored_runs import case, model, result, store, where

from difftest.cli.report import publish
from difftest.results.blame import Blame
from difftest.results.verdicts import BAD_MODEL
from difftest.triage.findings import Finding, folder_of, write_finding

MARKUP = "<img src=x onerror=alert(1)>"
FILE = "/my models/deep.py"
LINE = f"return self.up(x)  # </script>{MARKUP}"
TEXT = f"import torch\n# T([3], f16)\nclass Block(torch.nn.Module):\n    def forward(self, x):\n        {LINE}\n"
KERNEL = f"void cpp_fused_7(float* out) {{ /* {MARKUP} */ }}"
WRONG = "blocks.7.mlp.up"
TIMED = {"time_us": 80.0, "eager_time_us": 120.0, "speedup": 1.5, "speedup_low": 1.4, "speedup_high": 1.62}


def layer(module, error=0.5, verdict="match", backward=False):
    return {"module": module, "backward": backward, "error": error, "verdict": verdict}


def deep_layers():
    modules = [f"blocks.{n}.{part}" for n in range(12) for part in ("attention", "mlp.up", "mlp.down")]
    forward = [layer(module, n % 5 / 2) for n, module in enumerate(modules)]
    backward = [layer(m, *((2e5, "mismatch") if m == WRONG else (3.0, "match")), True) for m in reversed(modules)]
    return [*forward, *backward]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("models")
    cases = [
        model("fine"),
        model("deep", "train", TEXT, file=FILE),
        model("traced"),
        model("graph-1", text="def forward(self, x): ...", file=""),
        model("broken"),
        case("row"),
    ]
    placed = where(call=2, tensor="the output", module=WRONG, source=f"{FILE}:5", stage="codegen", kernel="cpp_fused_7")
    counts = {"kernels_judged": 70, "kernels_unjudged": 2, "graphs": 3, "graph_breaks": 1, "calls": 4}
    odd = [layer(""), layer(MARKUP, 0.0), layer("constructor.__proto__", None), layer(None)]
    elsewhere = where(module="head.proj", source="/lib/head.py:90", stage="graph-pass")
    special = [
        result("fine", layers=[layer("a")], kernels_judged=1, kernels_unjudged=0, **TIMED),
        result("deep+", "mismatch", where=placed, source_text=LINE, layers=deep_layers(), **counts, **TIMED),
        result("deep+", "mismatch", "xla"),
        result("traced", "mismatch", where=where(call=1, stage="dynamo")),
        result("graph-1", "mismatch", where=elsewhere, source_text="return x @ w", layers=odd),
        *(result("broken", "skipped", b, kind=BAD_MODEL, reason=f"broken.py:3: {MARKUP}") for b in ("eager", "xla")),
    ]
    usual = [result(each.id, backend=backend) for each in cases for backend in ("eager", "inductor", "xla")]
    results = list({each.key: each for each in (*usual, *special)}.values())
    stored = store(out, results, cases, code={("deep+", "inductor"): KERNEL}, dtype="bf16", **{"full-size": True})
    finding = Finding("lost", "inductor", "mismatch", "A count is lost", "off", Blame("dynamo", "Dynamo"), ["traced"])
    folder_of(out, finding).mkdir(parents=True)
    write_finding(out, finding)
    publish(stored, out)
    return SimpleNamespace(out=out)


def rows(table):
    return [[cell.split() for cell in row.locator("th, td").all_inner_texts()] for row in table.locator("tr").all()]


def plotted(page):
    expect(page.locator(".inside .js-plotly-plot")).to_have_count(1)
    return page.evaluate(
        "Object.fromEntries(document.querySelector('.js-plotly-plot').data.map((t) => [t.name, [t.x, t.y]]))"
    )


def test_the_overview_lists_models_beside_operators_without_scripts(visit):
    page = visit(java_script_enabled=False)
    listed = rows(page.locator("#whole-models tbody"))
    assert [row[0][0] for row in listed] == ["deep", "traced", "graph-1", "broken", "fine"]
    assert listed[0][1:] == [["match"], ["mismatch", "1.50×"], ["mismatch"]]  # noqa: RUF001
    assert page.locator("#matrix tbody th").all_inner_texts() == ["neg"]
    assert page.inner_text("#kernels") == "inductor: 71 kernels judged, 2 not judged"
    assert page.locator("#bad-models p").all_inner_texts() == [f"broken.py:3: {MARKUP}"]
    assert page.locator("#new .title").all_inner_texts() == ["traced", "deep (train)", "deep (train)", "graph-1"]
    assert f"{WRONG}, deep.py:5, cpp_fused_7, codegen" in page.inner_text("#new")


def test_a_run_of_models_alone_has_no_table_of_operators(tmp_path):
    page = publish(store(tmp_path, [result("fine")], [model("fine")]), tmp_path).read_text()
    assert 'id="whole-models"' in page and 'id="matrix"' not in page and "name no model" not in page


def test_a_wrong_kernel_is_placed_and_shown_beside_its_line(visit):
    page = visit()
    page.click("#whole-models >> text=deep (train)")
    panel = page.locator(".inside").first
    expect(panel.locator(".where dd")).to_have_text(
        ["2 of 4", "the output", WRONG, f"{FILE}:5", "cpp_fused_7", "codegen (generating a kernel's code)"]
    )
    facts = ["70 kernels judged, 2 not judged", "3 graphs", "1 graph break", "4 calls", "speedup 1.5×, 1.4 to 1.62"]  # noqa: RUF001
    assert panel.locator(".facts li").all_inner_texts() == facts
    assert panel.locator(".source mark").text_content().strip() == LINE
    assert "def forward" in panel.locator(".source").inner_text()
    assert panel.locator(".kernel pre").text_content() == KERNEL
    source, kernel = (panel.locator(part).bounding_box() for part in (".source", ".kernel"))
    assert source["y"] == kernel["y"] and source["x"] + source["width"] <= kernel["x"]


def test_the_plot_has_both_passes_by_depth_and_rings_the_wrong_layer(visit):
    traces = plotted(visit("#/case/deep%2B"))
    assert traces["forward"][0] == traces["backward"][0] == list(range(1, 37))
    assert traces["forward"][1][:3] == [-2, pytest.approx(-0.301, abs=1e-3), 0]  # 0 on its own line, 0.5 and 1
    assert traces["wrong"] == [[23], [pytest.approx(5.301, abs=1e-3)]]


def test_the_tree_is_open_at_the_wrong_module_and_only_there(visit):
    page = visit("#/case/deep%2B")

    def row(module):
        return page.locator(f'.tree [data-module="{module}"]')

    row(WRONG).wait_for()
    page.locator(".tree").scroll_into_view_if_needed()
    expect(row(WRONG)).to_be_in_viewport()
    assert row(WRONG).inner_text().split() == ["up", "←", "here", "1", "200,000", "mismatch"]
    assert row("blocks.7").inner_text().split() == ["7", "1.5", "200,000", "mismatch"]
    assert row("blocks.6").inner_text().split() == ["6", "2", "3", "match"]
    assert not row("blocks.6.attention").is_visible()
    row("blocks.6").press("Enter")
    expect(row("blocks.6.attention")).to_be_visible()


def test_a_result_that_knows_nothing_of_the_inside_says_so(visit):
    panel = visit("#/case/deep%2B").locator(".inside", has_text="xla")
    expect(panel).to_contain_text("it is off")
    expect(panel).to_contain_text("No errors by module")
    assert panel.locator(".chart, .tree, .source, .kernel, dd, .facts li").count() == 0


def test_a_closed_panel_is_drawn_when_it_is_opened(visit):
    page = visit("#/case/traced")
    expect(page.locator(".inside[open]")).to_have_count(1)
    page.click(".inside >> text=eager")
    expect(page.locator(".inside", has_text="eager")).to_contain_text("No errors by module")


def test_a_finding_without_a_reduced_program(visit):
    panel = visit("#/case/traced").locator(".finding")
    expect(panel).to_contain_text("dynamo: Dynamo")
    assert "There is none." in panel.inner_text() and "program" not in panel.inner_text().lower()


def test_a_watched_graph_with_odd_names_and_no_wrong_kernel(visit):
    page = visit("#/case/graph-1")
    assert plotted(page).keys() == {"forward"}
    assert page.locator(".xtick").all_text_contents()[1].endswith("onerror=alert(1)>")
    names = [name.strip() for name in page.locator(".tree [data-module] .name").all_text_contents()]
    assert names[1:] == [MARKUP, "constructor", "__proto__", "head", "proj ← here"]
    assert "∞" in page.inner_text('[data-module="constructor"]') and "(no module)" in page.inner_text(".tree")
    assert page.inner_text(".source pre").split() == ["90", "▶", "return", "x", "@", "w"]
    assert "No kernel that was judged is wrong" in page.inner_text("#view") and page.locator("#rerun").count() == 0


def test_each_kind_of_case_has_its_own_command(visit):
    shared = ["--backends", "eager,inductor,xla", "--device", "cpu", "--values", "normal"]
    command = shlex.split(visit("#/case/deep%2B").text_content("#rerun"))
    assert command == ["difftest", "check", FILE, "--mode", "train", *shared]
    command = shlex.split(visit("#/case/row").text_content("#rerun").splitlines()[-1])
    assert command == ["difftest", "run", "--traces", "-", *shared, "--full-size", "--dtype", "bf16", "--no-cache"]


def test_the_list_finds_a_model_by_its_place_and_exports_that(visit):
    page = visit("#/cases?q=mlp.up+codegen&backend=inductor")
    expect(page.locator("#cases a")).to_have_text(["deep (train)"])
    assert page.locator("[name=dtype] option").all_inner_texts() == ["All", "f32"]  # none is from a model's text
    with page.expect_download() as saved:
        page.click("text=Export CSV")
    (row,) = csv.DictReader(io.StringIO(Path(saved.value.path()).read_text(encoding="utf-8-sig")))
    assert [row[name] for name in ("inputs", "models", "module", "stage")] == [FILE, "deep", WRONG, "codegen"]


def test_code_from_another_profile_is_not_passed_off_as_this_kernels(visit, tmp_path):
    results = [result("m", "mismatch", values=v, where=where(kernel=f"{v}_0")) for v in ("normal", "special")]
    report = publish(store(tmp_path, results, [model("m")], code={("m", "inductor"): "special_0()"}), tmp_path)
    page = visit()
    page.goto(f"{report.as_uri()}#/case/m")
    expect(page.locator(".where dd")).to_have_text(["normal_0"])
    expect(page.locator(".kernel h3")).to_have_text("The first wrong kernel on special values, special_0")
