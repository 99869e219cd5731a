"""Real faults in real worker processes."""

import os
import signal
import time

import psutil
import pytest

PROGRAMS = "".join(
    f"Program: {op}\nx = T([{size}], f32)\nr = aten.{op}.default(x)\nreturn r\n"
    for op, size in (("neg", 64), ("sin", 32), ("cos", 16))
)
QUICK = ("--no-timing", "--values", "normal")
FAULTS = {
    "wrong": ("mismatch", "1 of 64 elements differ (the last one)"),
    "flaky": ("mismatch", "flaky"),
    "segfault": ("crash", "SIGSEGV"),
    "abort": ("crash", "SIGABRT while compiling: planted: giving up"),
    "killed": ("crash", "out of memory"),
    "hang": ("timeout", "no answer within 8 s"),
    "raises": ("error", "ValueError: <script>"),
}


def wait_for(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module")
def faulty(cli):
    return cli.run(
        PROGRAMS, "--backends", ",".join(f"compile:planted:{name}" for name in FAULTS), "--timeout", 8, *QUICK
    )


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_costs_one_result_of_the_backend_that_has_it(faulty, fault):
    results, backend = faulty.worst(), f"compile:planted:{fault}"
    verdict, words = FAULTS[fault]
    assert results["neg", backend]["verdict"] == verdict
    assert words in results["neg", backend]["reason"]
    assert results["neg", backend]["flaky"] == (fault == "flaky")
    assert [results[key]["verdict"] for key in (("sin", backend), ("cos", backend), ("neg", "eager"))] == ["match"] * 3


def test_findings_give_status_1_and_no_noise(faulty):
    assert (faulty.status, faulty.stderr) == (1, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_keeps_its_results_leaves_no_process_and_resumes(cli, tmp_path, number):
    marker, out = tmp_path / "marker", tmp_path / "a run"
    traces = cli.file(PROGRAMS)
    # The seed puts the faulty case after another one.
    args = ("run", "--traces", traces, "--backends", "compile:planted:hang_once", "--out", out, "--seed", 1, *QUICK)
    process = cli.start(*args, env={"PLANTED_MARKER": marker})
    wait_for(marker.exists)
    family = psutil.Process(process.pid).children(recursive=True)
    os.kill(process.pid, number)
    stdout, _ = process.communicate()
    wait_for(lambda: all(map(is_gone, family)))
    assert len(family) >= 2
    if number == signal.SIGINT:
        assert process.returncode == 130
        assert f"--out '{out}'" in stdout.split("To resume:")[1]
    before = cli("report", out, out=out).results
    assert 0 < len(before) < 6
    resumed = cli(*args, env={"PLANTED_MARKER": marker}, out=out)
    assert resumed.status == 0
    assert [result["verdict"] for result in resumed.results] == ["match"] * 6
    assert all(result in resumed.results for result in before)


def test_a_hung_workers_children_die_with_a_killed_run(cli, tmp_path):
    marker = tmp_path / "marker"
    args = ("run", "--traces", cli.file(PROGRAMS), "--backends", "compile:planted:hang", "--out", tmp_path / "run")
    process = cli.start(*args, *QUICK, env={"PLANTED_MARKER": marker})
    wait_for(lambda: marker.exists() and " " in marker.read_text())
    family = [psutil.Process(int(pid)) for pid in marker.read_text().split()]
    assert not any(map(is_gone, family))
    process.kill()
    process.communicate()
    wait_for(lambda: all(map(is_gone, family)))


def test_the_other_backends_get_a_verdict_when_eager_crashes(cli, tmp_path):
    """Workers are the processes that start with -c."""
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes, sys\n"
        "if sys.argv[0] == '-c':\n"
        "    import difftest_backends.eager as eager\n"
        "    compile = eager.Eager.compile\n"
        "    eager.Eager.compile = lambda s, p, x: ctypes.string_at(0) if 'neg' in str(p) else compile(s, p, x)\n"
    )
    results = cli.run(PROGRAMS, "--backends", "compile:aot_eager", env={"PYTHONPATH": tmp_path}).worst()
    assert [results[op, "eager"]["verdict"] for op in ("neg", "sin")] == ["crash", "match"]
    other = results["neg", "compile:aot_eager"]
    assert (other["verdict"], other["ref_max_ulp"], other["max_ulp"], other["speedup"]) == ("match", 0, None, None)


def test_a_fault_of_difftest_itself_gives_status_3(cli, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\nif sys.argv[0] == '-c':\n"
        "    from difftest.inputs.profiles import THEMES\n    del THEMES['huge values']\n"
    )
    run = cli.run(PROGRAMS, "--backends", "eager", "--no-timing", "--limit", 1, env={"PYTHONPATH": tmp_path})
    assert run.status == 3
    assert [result["verdict"] for result in run.results] == ["match", "skipped"]
    assert "fault of difftest: KeyError" in run.results[1]["reason"]


def test_the_process_that_outlives_the_rerun_of_a_crash_takes_no_other_case(cli, tmp_path):
    run = cli.run(
        PROGRAMS,
        "--backends",
        "compile:planted:scribble",
        "--jobs",
        1,
        *QUICK,
        env={"PLANTED_MARKER": tmp_path / "marker"},
    )
    found = {
        name: (result["verdict"], result["flaky"])
        for (name, backend), result in run.worst().items()
        if backend != "eager"
    }
    assert found == {"neg": ("crash", True), "sin": ("match", False), "cos": ("match", False)}


def test_a_case_that_writes_out_of_bounds_does_not_crash_the_next(cli):
    """In torch 2.13, Inductor leaves its buffers for a write through an unfold with gaps."""
    scribbles = (
        "Program: scribbles\nx = T([2, 31], f32)\nt = aten.permute.default(x, [1, 0])\n"
        "w = aten.unfold.default(t, -1, 2, 3)\naten.abs_.default(w)\nr = aten.fmod.Scalar(x, 7.3)\nreturn r\n"
    )
    innocent = "".join(f"Program: add-{n}\nx = T([{n}], f32)\nr = aten.add.Tensor(x, x)\nreturn r\n" for n in (31, 62))
    run = cli.run(scribbles + innocent, "--backends", "inductor", "--no-timing", "--values", "normal", "--jobs", 1)
    verdicts = {name: result["verdict"] for (name, backend), result in run.worst().items() if backend == "inductor"}
    assert verdicts.pop("scribbles") in ("mismatch", "crash")
    assert set(verdicts.values()) == {"match"}


def test_a_slip_in_a_bundled_adapter_is_a_fault_of_difftest_and_not_the_compilers_error(cli, tmp_path):
    slip = tmp_path / "slip.py"
    slip.write_text("import difftest_backends.torch_compile as adapter\nadapter.parse_options = None\n")
    run = cli.run(PROGRAMS, "--backends", "compile:eager", "--setup", slip, "--limit", 1, *QUICK)
    assert run.status == 3
    assert (run.results[1]["verdict"], run.results[1]["kind"]) == ("skipped", "fault of difftest")
