"""How a run of models ends: the summary, bad files, known issues, the baseline and the files for CI."""

from xml.etree import ElementTree

import pytest
from stored_runs import case, model, result, store, where

from difftest.ci.compare import compare_runs
from difftest.cli.ending import Ending
from difftest.errors import UsageError
from difftest.results import INTERNAL
from difftest.results.verdicts import BAD_MODEL
from difftest.store import read_run

PLACE = where(call=2, tensor="the output", module="h.3", source="/models/net.py:9", stage="lowering", kernel="fused_4")
TIMED = {"speedup": 1.5, "speedup_low": 1.4, "speedup_high": 1.62}
WHY = "/models/bad.py:3: NameError: name 'x' is not defined"


def finish(folder, baseline=None, known=None, skip_invalid=False):
    return Ending.from_options(None, baseline, known, False, folder, skip_invalid).finish(folder, "difftest", False)


def both_modes(*names):
    return [model(name, mode) for name in names for mode in ("eval", "train")]


def bad(name):
    return [result(name, "skipped", backend, kind=BAD_MODEL, reason=WHY) for backend in ("eager", "inductor")]


def good(name, verdict="match", **fields):
    return [result(name, backend="eager"), result(name, verdict, **fields)]


def test_a_wrong_model_is_placed_in_the_terminal_and_the_files_for_ci(tmp_path, capsys):
    fields = {"where": PLACE, "source_text": "y = f(x)\x1b[2J", "kernels_judged": 40, "kernels_unjudged": 1, **TIMED}
    results = [*good("net", "mismatch", **fields), *good("net+", "mismatch", **fields), *good("ok", **TIMED)]
    store(tmp_path, [*results, *good("row", "mismatch")], [*both_modes("net"), model("ok"), case("row")])
    assert finish(tmp_path) == 1
    shown = capsys.readouterr().out
    assert shown.split("\n\n")[0].strip().splitlines() == [
        "mismatch net on inductor, in eval and train",
        "  call    2",
        "  tensor  the output",
        "  module  h.3",
        "  source  /models/net.py:9",
        "  line    y = f(x)\\x1b[2J",
        "  kernel  fused_4",
        "  stage   lowering (turning operators into loops)",
        "  reason  it is off",
    ]
    lines = [" ".join(line.split()) for line in shown.splitlines()]
    assert {"ok 1.50x (1.40 to 1.62)", "net (train) 1.50x (1.40 to 1.62), mismatch"} <= set(lines)
    assert "inductor: 80 kernels judged, 2 not judged" in lines and shown.count(" on inductor") == 1
    summary = (tmp_path / "summary.md").read_text()
    assert "` h.3, net.py:9, fused_4, lowering `" in summary and "| match | match, 1.50x (1.40 to 1.62) |" in summary
    first, _, row = (each.text for each in ElementTree.parse(tmp_path / "junit.xml").iter("failure"))
    assert "file: /models/net.py\n" in first and "module: h.3\n" in first and "aten.neg" in row


def test_many_models_are_summarised(tmp_path, capsys):
    results = [result(f"wrong{n}", "crash") for n in range(23)] + [result(f"m{n}", speedup=1 + n) for n in range(3)]
    store(tmp_path, results, [model(each.case) for each in results])
    finish(tmp_path)
    shown = " ".join(capsys.readouterr().out.split())
    assert shown.count("crash wrong") == 20 and "The report has 3 more." in shown
    assert "inductor 1.00x m0 3.00x m2" in shown and "operators" not in shown


@pytest.mark.parametrize(
    ("others", "skip_invalid", "status"),
    [
        ([*bad("bad+"), *good("net")], False, 2),
        ([*bad("bad+"), *good("net")], True, 0),
        ([*good("bad+"), *good("net")], False, 0),
        ([*bad("bad+"), *good("net", "mismatch")], False, 1),
        ([*bad("bad+"), *good("net", "skipped", kind=INTERNAL)], False, 3),
        (bad("bad+"), True, 2),
    ],
    ids=["bad", "skipped", "one mode works", "a finding", "our fault", "nothing else"],
)
def test_a_bad_file_is_said_once_and_costs_only_itself(tmp_path, capsys, others, skip_invalid, status):
    store(tmp_path, [*bad("bad"), *others], [*both_modes("bad"), model("net")])
    assert finish(tmp_path, skip_invalid=skip_invalid) == status
    assert capsys.readouterr().err.count(WHY) == 1 == (tmp_path / "summary.md").read_text().count(WHY)
    errors = {error.get("message") for error in ElementTree.parse(tmp_path / "junit.xml").iter("error")}
    assert (WHY in errors) == (status != 0 and not skip_invalid)


@pytest.mark.parametrize(
    ("pattern", "labelled"),
    [
        ('cases = "net"', ["net", "net+"]),
        ('cases = "net+"', ["net+"]),
        ('cases = "net"\nmode = "eval"', ["net"]),
        ('message = "off"\nmodule = "h.*"\nstage = "lowering"', ["net"]),
        ('cases = "net"\nstage = "dynamo"', []),
        ('program = "class Model"', ["net", "net+"]),
        ('ops = "*"', ["row"]),
        ('message = "off"\ndtypes = "f32"', ["row"]),
    ],
)
def test_a_known_issue_names_a_model_and_one_of_operators_hides_none(tmp_path, pattern, labelled):
    known = tmp_path / "known.toml"
    known.write_text(f'[[issue]]\nid = "i"\nreason = "r"\nbackend = "*"\nverdict = "mismatch"\n{pattern}\n')
    models = [model("net", mode, "class Model: ...\nx = T([8], f32)\n") for mode in ("eval", "train")]
    results = [result("net", "mismatch", where=PLACE), result("net+", "mismatch"), result("row", "mismatch")]
    store(tmp_path / "run", results, [*models, case("row")])
    finish(tmp_path / "run", known=[known])
    assert [each.case for each in read_run(tmp_path / "run").results if each.known] == labelled


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ({}, {"verdict": "mismatch", "where": PLACE}, [("broken", True)]),
        ({}, {"verdict": "skipped", "kind": BAD_MODEL}, [("no longer compared", True)]),
        ({"ref_max_ulp": 9e4}, {"verdict": "imprecise", "ref_max_ulp": 30.0}, [("less accurate", True)]),
        ({"ref_max_ulp": 10.0}, {"ref_max_ulp": 9e4}, []),
        *(
            ({"verdict": "mismatch", "where": PLACE}, {"verdict": "mismatch", "where": PLACE | moved}, changes)
            for moved, changes in [
                ({"kernel": "fused_5", "source": "/elsewhere/net.py:9", "stage": None}, []),
                ({"module": "h.4"}, [("fails differently", False)]),
                ({"stage": "dynamo"}, [("fails differently", False)]),
            ]
        ),
    ],
)
def test_a_model_against_its_baseline(tmp_path, old, new, changes):
    for name, fields in (("old", old), ("new", new)):
        store(tmp_path / name, [result("net", **fields), result("ok")], [model("net"), model("ok")])
    assert finish(tmp_path / "new", baseline=tmp_path / "old") == any(is_worse for _, is_worse in changes)
    assert [(change.kind, change.regression) for change in read_run(tmp_path / "new").comparison.changes] == changes


def test_an_edited_model_is_named_as_not_compared(tmp_path):
    old, new, alone = (
        store(tmp_path / name, [result(each.id) for each in cases], cases)
        for name, cases in {
            "old": [model("net"), model("ok")],
            "new": [model("net", id="edited"), model("ok")],
            "alone": [model("net", id="edited")],
        }.items()
    )
    assert compare_runs(old, new, "old", "new").caveats == [
        "These models are not compared, because their files have changed: net."
    ]
    with pytest.raises(UsageError, match=r"no case in common.*files have changed: net"):
        compare_runs(old, alone, "old", "alone")
