"""The bundled known issues are real, and narrow."""

import importlib.metadata
from pathlib import Path

import pytest
from stored_runs import result

from difftest.ci.known_files import load_known
from difftest.runner.identity import record
from difftest.sources import load

ISSUES = load_known()
INSTALLED = {"eager": {name: importlib.metadata.version(name) for issue in ISSUES for name in issue.versions}}


@pytest.fixture(scope="module")
def examples(cli, tmp_path_factory):
    out = tmp_path_factory.mktemp("examples")
    cases = [part for issue in ISSUES for example in issue.examples for part in ("--case", example)]
    backends = ",".join(sorted({backend for issue in ISSUES for backend in issue.backend}))
    options = ("--backends", backends, "--device", "cpu", "--no-timing", "--jobs", 1)
    return cli("run", *cases, *options, "--out", out, out=out).results


def test_each_issue_still_reproduces_on_its_versions(examples):
    affected = [issue for issue in ISSUES if issue.affects("eager", INSTALLED)]
    if not affected:
        pytest.skip("no bundled issue names the installed versions")
    assert all(issue.examples and issue.versions for issue in ISSUES)
    expected = {(i.id, backend, example) for i in affected for backend in i.backend for example in i.examples}
    assert expected - {(found["known"], found["backend"], found["case"]) for found in examples} == set()


def test_no_issue_could_excuse_a_program_that_must_fail():
    paths = (Path(__file__).parents[1] / "programs").glob("wrong-*.prog")
    cases = [record(case) for case in load([str(path) for path in paths]).cases]
    assert len(cases) > 10
    for issue in ISSUES:
        probe = result(backend=issue.backend[0], values=(*issue.values, "normal")[0])
        assert [case.name for case in cases if issue.covers(case, probe)] == []
