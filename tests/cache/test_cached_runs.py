"""The result cache, through the real command, on a user's kernels."""

import pytest

OPS = ("neg", "abs", "cos", "exp", "tan")
PROGRAMS = "".join(f"Program: {op}\nx = T([67], f32)\nr = aten.{op}.default(x)\nreturn r\n" for op in OPS)
KERNELS = """\
import itertools

cosines, exponentials = itertools.count(), itertools.count()


def neg(x):
    import helper

    return x * helper.SIGN


def broken(x):
    raise ValueError("always")


def wrong_once(x):
    return x.cos() + (next(cosines) == 0)


def raises_once(x):
    if next(exponentials) == 0:
        raise ValueError("once")
    return x.exp()


def starved(x):
    raise MemoryError


KERNELS = dict(zip((f"aten.{op}.default" for op in OPS), (neg, broken, wrong_once, raises_once, starved)))
"""
# Workers are the processes that start with -c.
COUNT_WORKERS = "import sys\nif sys.argv[0] == '-c':\n    with open({!r}, 'a') as log:\n        log.write('.')\n"


class Project:
    def __init__(self, cli, folder):
        self.cli, self.code, self.log = cli, folder / "code", folder / "workers"
        self.code.mkdir()
        (self.code / "mine.py").write_text(f"OPS = {OPS}\n{KERNELS}")
        (self.code / "helper.py").write_text("SIGN = -1\n")
        (self.code / "sitecustomize.py").write_text(COUNT_WORKERS.format(str(self.log)))
        self.traces, self.cache = cli.file(PROGRAMS), folder / "cache"
        self.first = self.run()

    def run(self, *args, out=None):
        self.log.write_text("")
        out = out or self.cli.file("").parent / "run"
        env = {"PYTHONPATH": self.code, "DIFFTEST_CACHE_DIR": self.cache, "PYTHONDONTWRITEBYTECODE": 1}
        options = ("--backends", "kernels:mine.py", "--values", "normal", "--device", "cpu", "--out", out)
        return self.cli("run", "--traces", self.traces, *options, *args, env=env, cwd=self.code, out=out)

    @property
    def workers(self):
        return len(self.log.read_text())


def own(run, field):
    return {result["name"]: result[field] for result in run.results if result["backend"] != "eager"}


@pytest.fixture(scope="module")
def project(cli, tmp_path_factory):
    return Project(cli, tmp_path_factory.mktemp("project"))


def test_only_results_that_would_recur_are_reused(project):
    assert not any(result["cached"] for result in project.first.results)
    again = project.run()
    assert own(again, "cached") == {"neg": True, "abs": True, "cos": False, "exp": False, "tan": False}
    assert own(again, "verdict") == own(project.first, "verdict")
    assert "7 of 10 results are from the cache" in again.stdout
    for result in again.results:
        assert not result["cached"] or result | {"cached": False} in project.first.results


def test_a_fully_cached_run_starts_no_worker(project):
    run = project.run("--case", "neg")
    assert (run.status, own(run, "cached"), project.workers) == (0, {"neg": True}, 0)
    compared = project.cli("compare", project.first.out, run.out)
    assert "from the cache and not compared" in compared.stdout


def test_timed_results_have_a_floor_and_a_bandwidth(project):
    result = project.first.worst()["neg", "eager"]
    assert result["floor_us"] > 0 and result["eager_floor_us"] > 0
    assert result["gb_per_s"] == pytest.approx(2 * 67 * 4 / result["time_us"] / 1000)
    assert own(project.first, "floor_us")["neg"] is None  # the file has no kernel for the trivial op


@pytest.mark.parametrize("how", ["--no-cache", "--baseline"])
def test_these_run_everything_afresh(project, how):
    run = project.run("--case", "neg", "--backends", "eager", how, *[project.first.out] * (how == "--baseline"))
    assert [result["cached"] for result in run.results] == [False]


def test_an_edit_to_a_lazily_imported_module_is_noticed(project):
    (project.code / "helper.py").write_text("SIGN = +1\n")
    run = project.run("--case", "neg")
    assert {(result["verdict"], result["cached"]) for result in run.results} == {("match", True), ("mismatch", False)}
    resumed = project.run(out=project.first.out)
    assert resumed.status == 2
    assert "helper.py" in resumed.stderr
