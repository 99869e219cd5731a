"""The folder of listed bugs: its files, what recognises them, and the script that keeps them."""

import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from stored_runs import result

from difftest.ci import bugs, known_files
from difftest.ci.bugs import bundled_bugs, listed_as, read_bug
from difftest.ci.known_files import load_known
from difftest.errors import UsageError
from difftest.program import case_id, parse_program
from difftest.results.blame import Blame
from difftest.results.outcomes import Outcome
from difftest.results.records import CaseRecord
from difftest.results.symptoms import Symptom
from difftest.sources import load
from difftest.triage.findings import PROGRAM, Finding, folder_of, write_finding
from difftest.triage.grouping import Failure, unreduced
from difftest.triage.investigate import Study, finding_of
from difftest.triage.specimen import Specimen

SCRIPT = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "bugs.py"))
NEG = "x = T([2], f32, values=[1.0, nan])\nr = aten.neg.default(x)\nreturn r\n"
FILE = f"""\
# A remark.
# /// bug
# title = "`neg` is wrong"
# backends = "inductor"
# verdict = "mismatch"
# symptom = "values"
# stage = "lowering"
# guilty = "the lowering of neg"
# culprit = "neg's lowering"
# versions = {{ torch = "2.13.0" }}
# upstream = "https://example.org/1"
#
# [[issue]]
# id = "neg"
# reason = "It is wrong."
# backend = "inductor"
# verdict = "mismatch"
# ops = "neg"
# ///
{NEG}"""


@pytest.fixture
def written(tmp_path):
    def write(text=FILE):
        (path := tmp_path / "inductor" / "neg.prog").parent.mkdir(exist_ok=True)
        path.write_text(text)
        return path

    return write


def test_the_programs_run_as_they_are_and_are_no_default_case():
    files = [bug for bug in bundled_bugs() if not bug.is_model]
    traces = load([str(bug.path) for bug in files])
    assert traces.problems == []
    assert {case.id for case in traces.cases} == {case_id(program) for bug in files for program in bug.programs}
    assert all(bug.programs for bug in files)
    assert not any("bugs" in case.origin for case in load([]).cases)


def test_no_program_is_listed_twice_for_a_backend():
    shown = [(case_id(p), backend) for bug in bundled_bugs() for p in bug.programs for backend in bug.backends]
    assert len(shown) == len(set(shown))


def test_the_ids_of_earlier_releases_stay():
    assert {issue.id for issue in load_known()} >= {
        *("dynamo-unsqueeze-of-an-input", "nll-loss-backward-spreads-nan", "triton-neg-of-zero", "xla-max-drops-nan"),
        *("ort-max-drops-nan", "ort-sgn-of-nan", "ort-clamp-min-loses-infinity", "onnx-export-f16-result-is-f32"),
        *("onnx-export-nll-loss-total-weight", "onnx-export-f16-batch-norm-ill-typed"),
        *("onnx-export-f16-hardtanh-backward-ill-typed", "onnx-export-unfold-backward-ill-typed"),
    }


def test_a_headers_issue_is_bundled_with_its_link_and_its_faults_have_their_line(written, monkeypatch):
    monkeypatch.setattr(known_files, "bundled_bugs", lambda: [read_bug(written())])
    assert [(issue.id, issue.link, issue.ops) for issue in load_known()] == [
        ("neg", "https://example.org/1", ("aten.neg",))
    ]
    monkeypatch.setattr(known_files, "bundled_bugs", lambda: [read_bug(written(FILE.replace("ops =", "opps =")))])
    with pytest.raises(UsageError, match=r"neg\.prog:18: unknown key 'opps'"):
        load_known()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("# /// bug\n", "", ":1: the file has no header"),
        ("# ///\nx", "x", ":19: the header must end"),
        ('"lowering"', '__import__("os")', ":7: this is not TOML"),
        ('"lowering"', '"lowring"', ":7: stage does not take 'lowring'"),
        ("# guilty", "# guily", ":8: unknown key 'guily'. Did you mean guilty"),
        ('# stage = "lowering"\n', "", ":2: the header lacks stage"),
        ('"values"', '"wrong"', ":6: symptom does not take"),
        ('# symptom = "values"\n', "", ":5: a mismatch or an error has a symptom"),
        ('backends = "inductor"', "backends = []", ":4: backends is an empty list"),
        ('{ torch = "2.13.0" }', '"2.13"', ":10: versions takes a table"),
        ('"https://example.org/1"', '"javascript:x"', ":11: upstream takes a link"),
        ("aten.neg.default(x)", "aten.neg.default(y)", ":21: "),
    ],
)
def test_a_bad_file_is_named_with_its_line(written, old, new, words):
    with pytest.raises(UsageError, match=rf"neg\.prog{words}"):
        assert read_bug(written(FILE.replace(old, new))).programs


@pytest.mark.parametrize(
    ("program", "changes", "blame", "is_listed"),
    [
        (NEG, {}, {}, True),
        (NEG.replace("[2], f32", "[5, 3], bf16").replace("neg.", "neg_."), {"backend": "inductor+dynamic"}, {}, True),
        (NEG.replace("neg", "abs"), {}, {"culprit": "neg's lowering"}, True),
        (NEG.replace("neg", "abs"), {}, {}, False),
        (NEG.replace("nan", "2.0"), {}, {}, False),
        (NEG, {"backend": "xla"}, {}, False),
        (NEG, {"kind": "strides"}, {}, False),
        (NEG, {"verdict": "crash"}, {}, False),
        (NEG, {}, {"stage": "codegen"}, False),
    ],
)
def test_a_failure_is_a_listed_bug_only_if_it_is_alike(written, program, changes, blame, is_listed):
    bug, failure = read_bug(written()), replace(result(verdict="mismatch", backend="inductor"), **changes)
    found = listed_as(failure.backend, parse_program(program), failure, replace(Blame("lowering"), **blame), [bug])
    assert found is (bug if is_listed else None)


@pytest.mark.parametrize(("value", "is_listed"), [(float("nan"), True), (2.0, False)])
def test_a_finding_names_the_bug_that_its_reduced_values_show(written, monkeypatch, value, is_listed):
    bug, program = read_bug(written()), parse_program(NEG)
    monkeypatch.setattr(bugs, "bundled_bugs", lambda: [bug])
    outcome = Outcome(verdict="mismatch", backend="inductor", device="cpu")
    failure = Failure(CaseRecord("0" * 16, NEG, []), outcome, program, Symptom.of(outcome), "", "", [], [], set())
    specimen = Specimen.of(program, [torch.tensor([1.0, value])])
    finding = finding_of(Study(failure, unreduced(failure), outcome, specimen, Blame("lowering")), {})
    assert (finding.listed, finding.known) == (bug.name if is_listed else None, None)


def stored_finding(run, **changes):
    finding = Finding(
        "f",
        "eager",
        "error",
        "",
        "while running: RuntimeError: 3 is not a size that it takes, in /a/b.py",
        Blame("eager", 'the kernel "neg"'),
        reproducer={"confirmed": True},
        versions={"torch": "2.13.0+cpu", "torch commit": "cf30"},
    )
    folder_of(run, finding).mkdir(parents=True)
    write_finding(run, replace(finding, **changes))
    (folder_of(run, finding) / PROGRAM).write_text(NEG)
    return folder_of(run, finding)


def test_a_finding_is_added_once_and_is_gone_if_it_passes(tmp_path, capsys):
    source, title = stored_finding(tmp_path / "run"), 'A | "title" \\ with `neg`'
    bug = read_bug(SCRIPT["add"](source, title, bugs.NONE_FOUND, [], tmp_path))
    assert (bug.name, bug.title, bug.guilty) == ("eager/title-with-neg", title, 'the kernel "neg"')
    assert (bug.symptom, bug.versions) == ("is not a size that it takes, in", {"torch": "2.13.0"})
    assert '| [A \\| "title"' in SCRIPT["page"]([bug])
    with pytest.raises(UsageError, match="exists already"):
        SCRIPT["add"](source, title, bugs.NONE_FOUND, [], tmp_path)
    assert SCRIPT["check"]([bug], tmp_path) == 1
    assert "now match" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("changes", "upstream", "words"),
    [
        ({"reproducer": {"confirmed": False}}, bugs.NONE_FOUND, "not confirmed"),
        ({"blame": Blame("difftest")}, bugs.NONE_FOUND, "own fault"),
        ({}, "example.org", "upstream takes a link"),
    ],
)
def test_what_may_not_be_listed_leaves_no_file(tmp_path, changes, upstream, words):
    with pytest.raises(UsageError, match=words):
        SCRIPT["add"](stored_finding(tmp_path / "run", **changes), "Wrong", upstream, [], tmp_path)
    assert list(tmp_path.glob("*/*.prog")) == []
