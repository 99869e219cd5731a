import json

from difftest.fuzz.campaign import LAG
from difftest.fuzz.corpus import read_corpus
from difftest.store import read_run

KERNELS = """
import torch

def amax(x, dim, keepdim=False):
    return x.amin(dim, keepdim) if x.dtype == torch.float64 else x.amax(dim, keepdim)

KERNELS = {"aten.amax": amax}
"""


def test_fuzzing_repeats_with_any_jobs_resumes_replays_and_goes_through_triage(cli, tmp_path):
    backend = f"kernels:{cli.file(KERNELS, 'kernels.py')}"
    options = ("--backends", backend, "--op", "amax", "--values", "normal", "--device", "cpu", "--seed", 3)
    first, second, third = (tmp_path / name for name in "abc")

    assert cli("fuzz", *options, "--limit", LAG + 4, "--jobs", 2, "--out", first).status == 1
    cli("fuzz", *options, "--limit", LAG + 2, "--jobs", 1, "--out", second)
    resumed = cli("fuzz", *options, "--limit", LAG + 4, "--jobs", 1, "--out", second, "--triage")
    assert f"Resuming: {2 * (LAG + 2)} results" in resumed.stdout
    assert len(read_run(first).cases) == LAG + 4
    for name in ("programs.prog", "corpus.json"):
        assert (first / name).read_text() == (second / name).read_text()

    findings = [json.loads(path.read_text()) for path in second.glob("findings/*/finding.json")]
    assert any(f["ops"] == ["aten.amax.default"] and f["reproducer"]["confirmed"] for f in findings)

    cli("run", *options, "--traces", first / "programs.prog", "--limit", 12, "--no-timing", "--out", third)
    fuzzed, replayed = ({(r.key, r.verdict) for r in read_run(folder).results} for folder in (first, third))
    assert len(replayed) == 24 and replayed <= fuzzed


def test_a_dynamic_variant_gets_some_programs_and_the_next_campaign_gets_the_corpus(cli, tmp_path):
    options = ("fuzz", "--values", "normal", "--mode", "eval", "--limit", 6, "--fail-on", "none")
    first, second = tmp_path / "first", tmp_path / "second"
    assert cli(*options, "--backends", "compile:eager,compile+dynamic:eager", "--out", first).status == 0
    spared = [result.backend for result in read_run(first).results if "one generated program in" in str(result.reason)]
    assert set(spared) == {"compile+dynamic:eager"} and len(spared) < 6
    options += ("--backends", "eager")
    assert cli(*options, "--corpus", first, "--out", second).status == 0
    assert read_corpus(first).tried < read_corpus(second).tried
    assert read_run(first).cases.keys() != read_run(second).cases.keys()
    for corpus, cause in ((second, "leave it out"), (tmp_path, "cannot read the corpus")):
        refused = cli(*options, "--corpus", corpus, "--out", second)
        assert (refused.status, cause in refused.stderr) == (2, True)


def test_an_operator_that_cannot_be_made_is_refused(cli, tmp_path):
    done = cli("fuzz", "--backends", "eager", "--op", "no_such_op", "--out", tmp_path)
    assert done.status == 2
    assert "no_such_op" in done.stderr
