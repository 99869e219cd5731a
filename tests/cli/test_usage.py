"""Bad input, statuses and resuming."""

import pytest
import torch

NEG = "Program: neg\nx = T([8], f32)\nr = aten.neg.default(x)\nreturn r\n"
EAGER = ("--backends", "eager", "--no-timing", "--values", "normal")


def assert_refused(done, *words):
    assert done.status == 2
    assert "Traceback" not in done.stderr
    assert done.stderr.count("difftest:") == 1
    for word in words:
        assert word in done.stderr


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (("--backends", "inducter"), "Did you mean inductor?"),
        (("--backends", "compile"), "compile:MODULE:FUNCTION"),
        (("--backends", "eager", "--option", "xla.a=b"), "BACKEND.KEY=VALUE"),
        (("--values", "odd"), "normal, special"),
        (("--fail-on", "oops"), "mismatch"),
        (("--budget", "soon"), "10m"),
        (("--backends", "eager+fast"), "no variant 'fast'"),
    ],
)
def test_bad_options(cli, args, words):
    assert_refused(cli.run(NEG, *args), words)


def test_an_unwritable_folder(cli):
    blocker = cli.file("", "a-file")
    assert_refused(cli.run(NEG, out=blocker / "run"), "cannot write", str(blocker))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_is_never_replaced_by_the_cpu(cli):
    assert_refused(cli("run", "--device", "cuda", "--limit", 1), "--device cpu")


def test_all_bad_rows_are_listed_before_anything_runs(cli):
    log = cli.file(
        "Operator: aten.neg.default\ncnt: 1, ((T([4], f32),), {})\ncnt: 1, ((T([4], f99),), {})\n"
        "Operator: aten.nope.default\ncnt: 1, ((T([4], f32),), {})\n",
        "log.txt",
    )
    refused = cli.run(log, *EAGER)
    assert_refused(refused, "log.txt:3: unknown dtype", "log.txt:5: unknown operator aten.nope")
    assert not any(refused.out.iterdir())
    lenient = cli.run(log, *EAGER, "--skip-invalid")
    assert (lenient.status, len(lenient.results)) == (0, 1)
    assert "2 invalid rows" in (lenient.out / "index.html").read_text()


def test_cases_that_cannot_run_are_skipped_with_their_reason(cli):
    run = cli.run(
        "Program: huge\nx = T([400000, 400000], f32)\nr = aten.neg.default(x)\nreturn r\n"
        "Program: invalid\nx = T([2, 3], f32)\nr = aten.mm.default(x, x)\nreturn r\n",
        *EAGER,
        "--full-size",
    )
    assert_refused(run, "compared nothing")
    assert "too large: 160,000,000,000 elements" in run.worst()["huge", "eager"]["reason"]
    assert "cannot be multiplied" in run.worst()["invalid", "eager"]["reason"]


def test_another_run_is_not_resumed_and_the_difference_is_named(cli):
    first = cli.run(NEG, *EAGER, "--in-process")
    before = first.results
    assert (first.status, before[0]["verdict"]) == (0, "match")
    assert_refused(cli.run(NEG, *EAGER, "--seed", 7, out=first.out), "seed (0, then 7)")
    assert first.results == before


@pytest.mark.parametrize("args", [("--help",), ("run", "--help"), ("traces",)])
def test_torch_is_not_imported_where_it_is_not_needed(cli, args):
    done = cli(*args, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.status == 0
    assert "typer" in imported and "torch" not in imported
