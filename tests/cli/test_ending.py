"""Known issues, baselines and the files for CI, as a run ends."""

import json
import re
from xml.etree import ElementTree

import pytest
from stored_runs import case, result, store

from difftest.cli.ending import Ending
from difftest.errors import UsageError

KNOWN = """\
[[issue]]
id = "planted"
reason = "It adds <b>one</b>."
link = "https://example.org/1"
backend = "*"
verdict = "mismatch"
cases = "a"
values = "normal"
"""


def finish(folder, fail_on=None, baseline=None, known=None):
    return Ending.from_options(fail_on, baseline, known, False, folder).finish(folder, "difftest run", False)


def junit(folder):
    tests = ElementTree.parse(folder / "junit.xml").iter("testcase")
    return {test.get("name").split()[-1]: [(child.tag, child.get("message")) for child in test] for test in tests}


def test_a_known_finding_is_labelled_and_outlives_its_file(cli, tmp_path):
    known = cli.file(KNOWN, "known.toml")
    store(tmp_path, [result("a", "mismatch"), result("b")])
    assert finish(tmp_path, known=[known]) == 0
    known.unlink()
    again = cli("report", tmp_path, "--out", tmp_path / "again", out=tmp_path / "again")
    assert [found["known"] for found in again.results] == ["planted", None]
    assert "planted: seen in 1 case. It adds <b>one</b>. https://example.org/1" in again.stdout
    page = (again.out / "index.html").read_text()
    assert "It adds &lt;b&gt;one" in page and 'href="https://example.org/1"' in page
    assert junit(again.out) == {"a": [("skipped", "known issue planted: mismatch: it is off")], "b": []}
    assert finish(tmp_path) == 1
    assert junit(tmp_path)["a"] == [("failure", "mismatch: it is off")]


def test_an_issue_that_has_stopped_is_reported(cli, tmp_path, capsys):
    store(tmp_path, [result("a")])
    assert finish(tmp_path, known=[cli.file(KNOWN, "known.toml")]) == 0
    assert "planted: no longer reproduces on a" in capsys.readouterr().out
    assert "no longer reproduces" in (tmp_path / "summary.md").read_text()


def test_with_a_baseline_only_regressions_fail(cli, tmp_path):
    old, same, worse = (tmp_path / name for name in ("old", "same", "worse"))
    for folder, verdict in ((old, "match"), (same, "match"), (worse, "error")):
        store(folder, [result("a", "mismatch"), result("b", verdict)])
    assert finish(same, baseline=old) == 0
    assert [finish(worse, fail_on, old) for fail_on in ("none", "mismatch", "error", None)] == [0, 0, 1, 1]
    assert junit(worse)["b"] == [("failure", "broken: was match, now error: it is off")]
    assert "1 regression in 2 shared results: 1 broken" in (worse / "index.html").read_text()
    compared = cli("compare", old, worse, "--json", "--out", tmp_path / "both")
    assert compared.status == 1
    assert json.loads(compared.stdout) == json.loads((worse / "comparison.json").read_text())
    assert "broken (regression)" in (tmp_path / "both" / "comparison.html").read_text()
    mended = cli("compare", worse, old)
    assert mended.status == 0 and "No regressions in 2 shared results: 1 fixed." in mended.stdout
    assert finish(same) == 1
    assert not (same / "comparison.json").exists()


def test_a_bad_file_of_known_issues_stops_the_run_before_it_starts(cli):
    run = cli.run("", "--known", cli.file(KNOWN + "bakend = 1", "known.toml"))
    assert (run.status, list(run.out.iterdir())) == (2, [])
    assert "known.toml:9: unknown key 'bakend'. Did you mean backend?" in run.stderr


def test_a_baseline_that_says_nothing_is_refused(tmp_path):
    store(tmp_path / "old", [result("a")])
    store(tmp_path / "new", [result("b")])
    for baseline, words in (("old", "no case in common"), ("new", "with itself"), ("none", "not a run's folder")):
        with pytest.raises(UsageError, match=words):
            finish(tmp_path / "new", baseline=tmp_path / baseline)
    assert (tmp_path / "new" / "index.html").exists()


def test_users_text_stays_text(tmp_path):
    text = "<img src=x> ]]> `a` | \\| [b](c)\n# d \x1b[0m\x00\udc80"
    store(tmp_path / "old", [result()])
    store(tmp_path / "new", [result(verdict="mismatch", reason=text)], [case("a", op=text)])
    run = tmp_path / "new"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("difftest.cli.ending.print_summary", lambda _: None)  # pytest's stdout refuses a lone surrogate
        assert finish(run, baseline=tmp_path / "old") == 1
    assert junit(run)["a"][0][1].endswith("<img src=x> ]]> `a` | \\| [b](c)\n# d \\x1b[0m\\x00\\udc80")
    assert "<img" not in (run / "index.html").read_text()
    rows = [line for line in (run / "summary.md").read_text().splitlines() if "<img" in line]
    assert [len(re.findall(r"(?<!\\)\|", row)) for row in rows] == [4, 5]
    assert not any("<img" in re.sub(r"`` .*? ``", "", row) for row in rows)


def test_an_inconclusive_result_is_shown_and_fails_only_if_asked(tmp_path, capsys):
    store(tmp_path, [result("a", "inconclusive", constrained=0.0), result("b")])
    assert finish(tmp_path) == 0
    assert "a aten.neg.default: it is off" in capsys.readouterr().out
    assert junit(tmp_path) == {"a": [("skipped", "inconclusive: it is off")], "b": []}
    assert "### Inconclusive" in (tmp_path / "summary.md").read_text()
    assert "verdict=inconclusive" in (tmp_path / "index.html").read_text()
    assert finish(tmp_path, "inconclusive") == 1
    store(tmp_path / "old", [result("a"), result("b")])
    assert finish(tmp_path, baseline=tmp_path / "old") == 1
    assert junit(tmp_path)["a"] == [("failure", "no longer compared: was match, now inconclusive: it is off")]


@pytest.mark.parametrize("verdict", ["inconclusive", "error", "timeout", "unsupported"])
def test_each_backend_must_compare_something(tmp_path, capsys, verdict):
    store(tmp_path, [result(backend="eager"), result(), result(verdict=verdict, backend="xla")])
    assert finish(tmp_path) == 2
    assert capsys.readouterr().err.endswith(f" xla compared nothing: {verdict}: it is off\n")
    assert finish(tmp_path, verdict) == 1
