"""Files of known issues, what they label, and when an issue is said to have stopped."""

import pytest
from stored_runs import case, result

from difftest.ci.known import label, review
from difftest.ci.known_files import load_known
from difftest.errors import UsageError
from difftest.results import CaseRecord

ISSUE = """\
[[issue]]
id = "neg"
reason = "It negates badly."
backend = "inductor"
verdict = "mismatch"
ops = "neg"
"""
CASES = {
    "a": case("a"),
    "b": case("b"),
    "half": case("half", dtype="f16"),
    "sin": case("sin", "aten.sin.default"),
    "chain": CaseRecord("chain", "", ["aten.neg.default", "aten.sin.default"]),
}


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8"):
        (tmp_path / "known.toml").write_bytes(text.encode(encoding))
        return load_known([tmp_path / "known.toml"], bundled=False)

    return load


def judged(issues, results, torch="2.13.0+cpu"):
    versions = {"eager": {"torch": torch}}
    label(issues, CASES, results, versions)
    return review(issues, CASES, results, versions)


@pytest.mark.parametrize(
    ("line", "inside", "outside"),
    [
        ("", {}, {"name": "sin"}),
        ("", {}, {"name": "chain"}),
        ("", {}, {"verdict": "crash"}),
        ("", {}, {"backend": "inductor+dynamic"}),
        ('device = "cuda"', {"device": "cuda"}, {}),
        ('dtypes = "f16"', {"name": "half"}, {"name": "half", "dtype": "f32"}),
        ('cases = ["b"]', {"name": "b"}, {}),
        ('values = "special"', {"values": "special"}, {}),
        ('kind = "NaN lost"', {"kind": "NaN lost"}, {}),
        ('draw = "NaN in *"', {"draw": "NaN in x0"}, {"draw": "infinities"}),
        ("message = 'got \\d'", {"reason": "it got 3"}, {"reason": "it got nan"}),
        ("program = 'f16'", {"name": "half"}, {}),
    ],
)
def test_each_part_of_a_pattern_narrows_it(load, line, inside, outside):
    results = [result(**{"verdict": "mismatch", **fields}) for fields in (inside, outside)]
    judged(load(ISSUE + line), results)
    assert [found.known for found in results] == ["neg", None]


@pytest.mark.parametrize(
    ("torch", "known"), [("2.13.0+cpu", True), ("2.14.0a0+git12ab", True), ("2.15.0.dev1", False), ("mine", False)]
)
def test_a_finding_on_other_versions_is_pointed_out_but_not_excused(load, torch, known):
    found = result(verdict="mismatch")
    (record,) = judged(load(ISSUE + 'versions = { torch = ">=2.13,<2.15" }'), [found], torch)
    assert (found.known, record.labelled, record.other_versions) == (("neg", ["a"], []) if known else (None, [], ["a"]))


def both(name, **fields):
    return [result(name, values=values, **fields) for values in ("normal", "special")]


def test_an_issue_has_stopped_when_its_example_is_right(load):
    (record,) = judged(load(ISSUE + 'examples = ["a"]'), both("a") + both("b"))
    assert (record.passed, record.labelled) == (["a"], [])


@pytest.mark.parametrize(
    "results",
    [
        both("b"),
        [result("a")],
        both("a", verdict="skipped"),
        both("a", verdict="error"),
        both("a", backend="xla"),
        both("a", dtype="f64"),
        both("a") + both("b", verdict="mismatch"),
    ],
    ids=["not selected", "one profile", "skipped", "other failure", "other backend", "retyped", "seen elsewhere"],
)
def test_an_issue_has_not_stopped_without_evidence(load, results):
    assert not any(record.passed for record in judged(load(ISSUE + 'examples = ["a"]'), results))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ISSUE + "kind = oops\n", ":7: this is not TOML"),
        (ISSUE + ISSUE + 'dtype = "f16"', ":13: unknown key 'dtype'. Did you mean dtypes?"),
        (ISSUE + ISSUE, ":7: the id 'neg' is already used at .*:1"),
        (ISSUE + 'dtypes = "half"', ":7: dtypes does not take 'half'"),
        (ISSUE + "message = '('", ":7: message is not a regular expression"),
        (ISSUE + 'versions = { torch = "2.13" }', ":7: versions takes ranges"),
        (ISSUE + 'link = "javascript:alert(1)"', ":7: link must be"),
        (ISSUE + "cases = []", ":7: cases is an empty list"),
        (ISSUE + "cases = [1234]", ":7: cases takes text in quotes"),
        (ISSUE.replace("mismatch", "match"), ":5: verdict does not take 'match'"),
        (ISSUE.replace('ops = "neg"', ""), ":1: the issue would hide every such finding"),
        (ISSUE.replace('id = "neg"', ""), ":1: the issue lacks id"),
        ("\n" + ISSUE.replace("[[issue]]", "[[issues]]"), ":2: unexpected 'issues'"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(load, text, words):
    with pytest.raises(UsageError, match="known.toml" + words):
        load(text)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_are_read(load, encoding):
    assert load(ISSUE.replace("\n", "\r\n"), encoding) == load(ISSUE)


def test_a_users_issue_replaces_the_bundled_one_of_its_id(tmp_path):
    bundled = load_known()
    (tmp_path / "mine.toml").write_text(ISSUE.replace('id = "neg"', f'id = "{bundled[0].id}"'))
    first, *others = load_known([tmp_path / "mine.toml"])
    assert (first.ops, others) == (("aten.neg",), bundled[1:])
