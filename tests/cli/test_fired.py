"""`fired` in a run's results and summary, and `--fired`."""

from pathlib import Path

from difftest.store import read_run

SETUP = ("--backends", "inductor", "--setup", Path(__file__).parents[1] / "setups" / "harmless_passes.py")
QUICK = ("--no-timing", "--values", "normal")
XLA = ("--backends", "xla", *QUICK)
REPEATS = "".join(
    f"Program: repeats{n}\nx = T([{n}], f32)\na = aten.sin.default(x)\nb = aten.sin.default(x)\n"
    "r = aten.sub.Tensor(a, b)\nreturn r\n"
    for n in (3, 4, 5)
)
MODEL = """import torch

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        return (x * self.w).sin()

def get_init_inputs():
    return []

def get_inputs():
    return [torch.randn(8)]
"""


def programs(*ops):
    return "".join(
        f"Program: {op}{n}\nx = T([{8 + n}], f32)\nr = aten.{op}.default(x)\nreturn r\n" for n, op in enumerate(ops)
    )


def fired(run, backend="inductor"):
    return {(r["name"], r["mode"]): r["fired"] for r in run.results if r["backend"] == backend}


def test_results_and_the_summary_say_what_fired_and_what_never_did(cli):
    run = cli.run(programs("sin"), *SETUP, *QUICK, "--mode", "eval,train")
    assert run.status == 0 and set(fired(run, "eager").values()) == {None}
    assert fired(run) == {("sin0", "eval"): [], ("sin0", "train"): ["mirror"]}
    assert "Your pass mirror fired in 1 case on inductor." in run.stdout
    assert "Your pass idle NEVER FIRED on inductor" in run.stdout


def test_a_limit_counts_the_cases_that_fire_and_a_resumed_run_tries_none_again(cli):
    traces, flags = cli.file(programs("exp", "tanh", "abs") + REPEATS), (*XLA, "--fired", "CS?", "--limit", 2)
    run = cli.run(traces, *flags, "--budget", "0.01")
    assert run.results == [] and "To resume" in run.stdout
    run = cli.run(traces, *flags, out=run.out)
    stored = read_run(run.out)
    assert run.status == 0 and ["cse" in names for names in fired(run, "xla").values()] == [True] * 2
    assert stored.missing == 0 and len(stored.cases) == 2 and len(stored.passed_over) > 0
    # The budget would end this one too, if it had anything left to do.
    again = cli.run(traces, *flags, "--budget", "0.01", out=run.out)
    assert again.status == 0 and "To resume" not in again.stdout and "kept 2 cases, and left out" in again.stdout


def test_a_pass_that_fires_nowhere_or_does_not_exist_is_status_2(cli):
    run = cli.run(programs("cos"), *XLA, "--fired", "topk-rew*")
    assert run.status == 2 and "topk-rewriter fired in no case, of 1 tried; the nearest that did" in run.stderr
    run = cli.run(programs("cos"), *XLA, "--fired", "algsinp")
    assert run.status == 2 and "did you mean algsimp" in run.stderr and not any(run.out.iterdir())
    run = cli.run(programs("cos"), "--backends", "eager", *QUICK, "--fired", "*")
    assert run.status == 2 and "needs a backend that can tell" in run.stderr


def test_a_case_is_kept_if_the_pass_raises_or_kills_its_worker(cli):
    setup = cli.file(
        "import os, torch\nfrom torch._inductor import config\n"
        "def fragile(graph):\n"
        "    assert 'cos' not in str(graph)\n"
        "    if 'tanh' in str(graph): os.abort()\n"
        "config.post_grad_custom_post_pass = fragile\n",
        "fragile.py",
    )
    run = cli.run(
        programs("cos", "exp", "tanh"), "--backends", "inductor", "--setup", setup, *QUICK, "--fired", "frag*"
    )
    found = {r["name"]: (r["verdict"], r["fired"]) for r in run.results if r["backend"] == "inductor"}
    assert run.status == 1 and found == {"cos0": ("error", ["fragile"]), "tanh2": ("crash", None)}


def test_the_cache_settles_which_cases_fire(cli, tmp_path):
    def run(out, *flags):
        """The cache's keys hold the working folder."""
        env = {"DIFFTEST_CACHE_DIR": tmp_path / "cache"}
        return cli("run", "--traces", traces, *XLA, *flags, "--out", out, env=env, cwd=traces.parent, out=out)

    traces = cli.file(programs("exp") + REPEATS)
    first, second = run(tmp_path / "first"), run(tmp_path / "second", "--fired", "cse")
    assert fired(second, "xla") == {key: names for key, names in fired(first, "xla").items() if key[0] != "exp0"}
    assert all(result["cached"] for result in second.results) and len(read_run(second.out).passed_over) == 1


def test_check_keeps_the_mode_of_a_model_in_which_the_pass_fires(cli, tmp_path):
    run = cli("check", cli.file(MODEL, "net.py"), *SETUP, *QUICK, "--fired", "mirror", "--out", tmp_path, out=tmp_path)
    assert run.status == 0 and list(fired(run)) == [("net", "train")] and "mirror" in fired(run)["net", "train"]
    assert "Your pass idle NEVER FIRED" in run.stdout


def test_the_fuzzer_goes_on_until_enough_programs_fire(cli, tmp_path):
    def fuzz(limit):
        flags = ("--backends", "xla", "--values", "normal", "--fired", "cse", "--limit", limit)
        run = cli("fuzz", "--traces", seeds, *flags, "--fail-on", "none", "--out", tmp_path, out=tmp_path)
        assert run.status == 0
        found = [result for result in run.results if result["backend"] == "xla"]
        assert len(found) == limit and all("cse" in result["fired"] for result in found)
        return list(read_run(tmp_path).considered)

    seeds = cli.file(programs("exp"))
    first, second = fuzz(2), fuzz(3)
    assert len(first) > 2 and second[: len(first)] == first
    assert (tmp_path / "programs.prog").read_text().count("Program:") == 3
