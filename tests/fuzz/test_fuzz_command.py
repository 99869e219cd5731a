import json

from difftest.store import read_run

KERNELS = """
def amax(x, dim, keepdim=False):
    return x.amax(dim, keepdim) if x.is_contiguous() else x.amin(dim, keepdim)

KERNELS = {"aten.amax": amax}
"""


def test_fuzzing_repeats_with_any_jobs_resumes_replays_and_goes_through_triage(cli, tmp_path):
    backend = f"kernels:{cli.file(KERNELS, 'kernels.py')}"
    options = ("--backends", backend, "--op", "amax", "--values", "normal", "--device", "cpu", "--seed", 3)
    first, second, third = (tmp_path / name for name in "abc")

    assert cli("fuzz", *options, "--limit", 45, "--jobs", 2, "--out", first).status == 1
    cli("fuzz", *options, "--limit", 38, "--jobs", 1, "--out", second)
    resumed = cli("fuzz", *options, "--limit", 45, "--jobs", 1, "--out", second, "--triage")
    assert "Resuming: 76 results" in resumed.stdout
    assert len(read_run(first).cases) == 45
    assert (first / "programs.prog").read_text() == (second / "programs.prog").read_text()

    findings = [json.loads(path.read_text()) for path in second.glob("findings/*/finding.json")]
    assert any(f["ops"] == ["aten.amax.default"] and f["reproducer"]["confirmed"] for f in findings)

    cli("run", *options, "--traces", first / "programs.prog", "--no-timing", "--out", third)
    verdicts = [{result.key: result.verdict for result in read_run(folder).results} for folder in (first, third)]
    assert verdicts[0] == verdicts[1]


def test_an_operator_that_cannot_be_made_is_refused(cli, tmp_path):
    done = cli("fuzz", "--backends", "eager", "--op", "no_such_op", "--out", tmp_path)
    assert done.status == 2
    assert "no_such_op" in done.stderr
