"""The result cache and resuming, through the real command."""

import contextlib
import importlib.util
import shutil
from pathlib import Path

import psutil
import pytest

PROGRAMS = "".join(f"Program: {op}\nx = T([67], f32)\nr = aten.{op}.default(x)\nreturn r\n" for op in ("neg", "abs"))
KERNELS = """\
import os


def neg(x):
    import helper

    return x * helper.SIGN * int(os.environ.get("TERMS", 1))


KERNELS = {"aten.neg.default": neg}
"""


class Project:
    """A folder with a checkout of one of ONNX Runtime's libraries, which is on the path."""

    def __init__(self, cli, folder):
        self.cli, self.code, self.cache = cli, folder / "code", folder / "cache"
        shutil.copytree(Path(importlib.util.find_spec("onnxscript").origin).parent, self.code / "onnxscript")
        (self.code / "mine.py").write_text(KERNELS)
        (self.code / "helper.py").write_text("SIGN = -1\n")
        self.traces = cli.file(PROGRAMS)
        self.env = {"PYTHONPATH": self.code, "DIFFTEST_CACHE_DIR": self.cache}
        self.first = self.run()

    def run(self, *args, out=None, **env):
        options = ("--backends", f"ort,kernels:{self.code}/mine.py", "--values", "normal", *args)
        out = out or self.cli.file("").parent / "run"
        return self.cli(
            "run", "--traces", self.traces, "--out", out, *options, env=self.env | env, cwd=self.code, out=out
        )


def cached(run):
    return {result["backend"].partition(":")[0] for result in run.results if result["cached"]}


@pytest.fixture(scope="module")
def project(cli, tmp_path_factory):
    return Project(cli, tmp_path_factory.mktemp("project"))


def test_only_bundled_backends_are_reused(project):
    again = project.run()
    assert (cached(project.first), cached(again)) == (set(), {"eager", "onnxruntime"})
    assert "4 of 6 results are from the cache" in again.stdout
    for result in again.results:
        assert not result["cached"] or result | {"cached": False} in project.first.results
    assert "from the cache and not compared" in project.cli("compare", project.first.out, again.out).stdout


def test_a_fully_cached_run_starts_no_worker(project, tmp_path, monkeypatch):
    monkeypatch.chdir(project.code)
    options = ("--traces", project.traces, "--backends", "ort", "--values", "normal", "--out", tmp_path)
    process, children = project.cli.start("run", *options, env=project.env), set()
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            children |= {" ".join(child.cmdline()) for child in psutil.Process(process.pid).children()}
    assert "4 of 4 results are from the cache" in process.communicate()[0]
    assert any("janitor" in child for child in children) and not any("import main" in child for child in children)


def test_timed_results_have_a_floor_and_a_bandwidth(project):
    result = project.first.worst()["neg", "eager"]
    assert result["floor_us"] > 0 and result["eager_floor_us"] > 0
    assert result["gb_per_s"] == pytest.approx(2 * 67 * 4 / result["time_us"] / 1000)
    kernel = project.first.worst()["neg", f"kernels:{project.code}/mine.py"]
    assert kernel["time_us"] and kernel["floor_us"] is None  # the file has no kernel for the trivial op


@pytest.mark.parametrize("how", ["--no-cache", "--baseline"])
def test_these_run_everything_afresh(project, how):
    run = project.run("--case", "neg", "--backends", "eager", how, *[project.first.out] * (how == "--baseline"))
    assert [result["cached"] for result in run.results] == [False]


@pytest.mark.parametrize("variable", ["TERMS", "TORCHINDUCTOR_CPP_ENABLE_UNSAFE_MATH_OPT_FLAG"])
def test_a_run_is_not_resumed_in_another_environment(project, variable):
    resumed = project.run(out=project.first.out, **{variable: 1})
    assert resumed.status == 2 and variable in resumed.stderr


def test_an_edit_to_a_library_or_to_a_lazily_imported_module_is_noticed(project):
    (project.code / "helper.py").write_text("SIGN = +1\n")
    with (project.code / "onnxscript" / "values.py").open("a") as source:
        source.write("# edited\n")
    run = project.run()
    assert (run.status, cached(run)) == (1, set())
    for said in (project.run(out=project.first.out).stderr, project.cli("compare", project.first.out, run.out).stdout):
        assert "helper.py" in said and "code.onnxruntime.onnxscript" in said


def test_a_worker_that_loads_other_code_is_not_cached(project):
    (project.code / "sitecustomize.py").touch()
    runs = [project.run("--backends", "eager") for _ in range(2)]
    assert cached(runs[1]) == set() and "it loads the module sitecustomize" in runs[1].stdout
