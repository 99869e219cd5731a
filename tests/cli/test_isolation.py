"""A verdict belongs to its case, whatever a backend does to its process."""

import resource
import sqlite3
import subprocess
from contextlib import closing

import psutil
import pytest
from stored_runs import result, store

QUICK = ("--jobs", 1, "--no-timing", "--values", "normal")


def programs(op, *sizes, values=""):
    return "".join(f"Program: {op}{n}\nx = T([{n}], f32{values})\ny = aten.{op}.default(x)\nreturn y\n" for n in sizes)


def with_kernels(cli, source, text, *args, **options):
    path = cli.file(f"import os, subprocess, sys, time, torch\n{source}", "k.py")
    run = cli.run(text, "--backends", f"kernels:{path}", *QUICK, *args, **options)
    return run, {result["name"]: result for result in run.results if result["backend"] != "eager"}


def test_a_kernel_that_forks_floods_or_leaves_a_child_costs_no_other_case(cli, tmp_path):
    source = f"""
def sin(x):
    if len(x) == 10 and os.fork() == 0:
        sys.exit(0)
    if len(x) == 11 and os.fork() == 0:
        return x
    if len(x) == 12:
        print("debug " * 6_000_000, flush=True)
        assert not os.fstat(1).st_size
    if len(x) == 13:
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        print(child.pid, file=open({str(tmp_path / "children")!r}, "a"), flush=True)
        os.abort()
    return x.sin()
KERNELS = {{"aten.sin.default": sin, "aten.cos.default": lambda x: x.cos() + 1}}
"""
    _, results = with_kernels(cli, source, programs("sin", 10, 11, 12, 13) + programs("cos", 10, 11, 12, 13))
    wanted = dict.fromkeys(("sin10", "sin11", "sin12"), "match") | {f"cos{n}": "mismatch" for n in range(10, 14)}
    assert {name: result["verdict"] for name, result in results.items()} == wanted | {"sin13": "crash"}
    for pid in map(int, (tmp_path / "children").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_numeric_settings_that_a_case_changes_reach_no_other_case(cli):
    source = """
def sin(x):
    torch.set_flush_denormal(True)
    torch.set_default_dtype(torch.float16)
    return x.sin()
KERNELS = {"aten.sin.default": sin, "aten.relu.default": lambda x: x * torch.tensor(1 + 2**-15) / (1 + 2**-15)}
"""
    text = programs("sin", 10, 11, 12) + programs("relu", 10, 11, 12, values=", values=[1e-40, 1.0]")
    _, results = with_kernels(cli, source, text)
    assert {result["verdict"] for result in results.values()} == {"match"}


def test_an_odd_output_is_the_backends_own_fault(cli):
    source = """
class Mute(Exception):
    def __str__(self):
        return None
def raising(error):
    raise error
def fake(x):
    with torch._subclasses.FakeTensorMode():
        return torch.empty(len(x))
def freed(x):
    y = x.sin()
    y.untyped_storage().resize_(0)
    return y
def endless(x):
    y = []
    y.append(y)
    return y
ODD = [
    lambda x: x.to_mkldnn(), lambda x: torch.nested.nested_tensor([x]), lambda x: 2**70, lambda x: raising(Mute), fake,
    freed, endless, lambda x: x.to("meta"), lambda x: "text", lambda x: raising(KeyboardInterrupt), lambda x: None,
    lambda x: raising(ValueError("\\udcff\\x1b[2J")), lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
]
KERNELS = {"aten.sin.default": lambda x: ODD[len(x) - 1](x), "aten.cos.default": lambda x, missing: x}
"""
    run, results = with_kernels(cli, source, programs("sin", *range(1, 14)) + programs("cos", 1))
    assert run.status == 1 and len(results) == 14
    assert {result["verdict"] for result in results.values()} == {"error", "mismatch"}


def test_control_bytes_stay_out_of_a_draft(cli):
    source = """
def sin(x):
    raise ValueError("it is \\x00 quite \\x07 broken \\x9b here")
KERNELS = {"aten.sin.default": sin}
"""
    run, _ = with_kernels(cli, source, programs("sin", 1), "--triage")
    (draft,) = run.out.glob("findings/*/issue.md")
    assert "broken" in draft.read_text() and not set(draft.read_text()) & set("\x00\x07\x9b")


def test_a_disk_that_fills_gives_one_line_and_the_run_resumes(cli, tmp_path):
    """A limit on the size of files stands in for the disk."""
    text = programs("sin", 8) + programs("cos", 100_000)
    options = cli.options(
        ("run", "--traces", cli.file(text), "--backends", "compile:eager", "--out", tmp_path, *QUICK), {}
    )
    limit = (2**20, resource.RLIM_INFINITY)
    full = subprocess.run(
        **options, capture_output=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    assert full.returncode == 2 and len(full.stderr.splitlines()) == 1 and "File too large" in full.stderr
    assert subprocess.run(**options, capture_output=True).returncode == 0
    assert (tmp_path / "results.jsonl").read_text().count('"verdict": "match"') == 4


def test_what_the_machines_state_cost_is_run_again_on_resuming(cli, tmp_path):
    source = f"""
def sin(x):
    if not os.path.exists({str(tmp_path / "room")!r}):
        raise MemoryError
    return x.sin()
KERNELS = {{"aten.sin.default": sin}}
"""
    arguments = (
        cli.file(programs("sin", 8)),
        "--backends",
        f"kernels:{cli.file('import os' + source, 'k.py')}",
        *QUICK,
    )
    first = cli.run(*arguments)
    assert [result["verdict"] for result in first.results] == ["match", "error"]
    (tmp_path / "room").touch()
    assert [result["verdict"] for result in cli.run(*arguments, out=first.out).results] == ["match", "match"]


@pytest.mark.parametrize("damage", ["DROP TABLE code", "UPDATE results SET record = '{'", "DELETE FROM cases"])
def test_a_damaged_database_gives_one_line(cli, tmp_path, damage):
    store(tmp_path, [result()])
    with closing(sqlite3.connect(tmp_path / "run.sqlite")) as database, database:
        database.execute(damage)
    for ended in (cli("report", tmp_path), cli.run(programs("sin", 8), "--backends", "eager", out=tmp_path)):
        assert ended.status == 2 and len(ended.stderr.splitlines()) == 1 and "run.sqlite" in ended.stderr
