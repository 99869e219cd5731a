"""Faults that are planted in a compiler through --setup, from the run to the reproducer."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from difftest.program import parse_program

SETUPS = Path(__file__).parents[1] / "setups"
QUICK = ("--no-timing", "--values", "normal")
NETWORK = """Program: network
x = T([12, 20], f32)
y = T([12, 20], f32)
a = aten.add.Tensor(x, y)
b = aten.sin.default(a)
c = aten.mean.dim(b, [1])
d = aten.view.default(c, [12, 1])
return d
"""


def verdicts(run):
    return {(result["backend"], result["mode"]): result["verdict"] for result in run.results}


def triaged(cli, run):
    assert cli("triage", run.out).status == 0
    (folder,) = (run.out / "findings").iterdir()
    finding = json.loads((folder / "finding.json").read_text())
    assert finding["reproducer"]["confirmed"] and finding["reduction"]["finished"]
    return folder, finding, parse_program((folder / "reduced.prog").read_text())


def test_a_pass_that_is_wrong_only_in_backward_graphs(cli, tmp_path):
    setup = Path(shutil.copy(SETUPS / "wrong_backward_pass.py", tmp_path))
    run = cli.run(NETWORK, "--backends", "inductor", "--setup", setup, "--mode", "eval,train", *QUICK)
    assert run.status == 1
    assert {key for key, verdict in verdicts(run).items() if verdict != "match"} == {("inductor", "train")}
    folder, finding, reduced = triaged(cli, run)
    assert finding["blame"]["stage"] == "graph-pass" and "post_grad_custom_post_pass" in finding["blame"]["detail"]
    assert "only in training" in finding["needs"]
    assert (reduced.mode, [call.op for call in reduced.calls]) == ("train", ["aten.sin.default"])
    assert reduced.inputs[0][1].numel == 1
    assert cli.run(folder / "reduced.prog", "--backends", "inductor", "--setup", setup, *QUICK).status == 1
    setup.write_text("")
    assert subprocess.run([sys.executable, folder / "repro.py"]).returncode == 0


def test_code_that_only_xlas_backward_pass_uses(cli, tmp_path):
    setup = Path(shutil.copy(SETUPS / "wrong_xla_cosine.py", tmp_path))
    program = "Program: sine\nx = T([2], f32)\nr = aten.sin.default(x)\nreturn r\n"
    run = cli.run(program, "--backends", "xla", "--setup", setup, "--mode", "eval,train", *QUICK)
    assert {key for key, verdict in verdicts(run).items() if verdict != "match"} == {("xla", "train")}
    folder, finding, _ = triaged(cli, run)
    assert finding["blame"]["stage"] == "codegen" and "XLA's code for cos" in finding["blame"]["detail"]
    setup.write_text("")
    assert subprocess.run([sys.executable, folder / "repro.py"]).returncode == 0


def test_a_lowering_that_bakes_in_a_size(cli):
    run = cli.run(NETWORK, "--backends", "inductor,inductor+dynamic", "--setup", SETUPS / "baked_mean.py", *QUICK)
    (wrong,) = (result for result in run.results if result["verdict"] != "match")
    assert (wrong["backend"], wrong["verdict"], wrong["call"]) == ("inductor+dynamic", "mismatch", 2)
    _, finding, reduced = triaged(cli, run)
    assert finding["blame"]["stage"] == "lowering" and "aten.mean" in finding["blame"]["detail"]
    assert ([call.op for call in reduced.calls], reduced.times_called) == (["aten.mean.dim"], 2)
    assert max(reduced.at(call).inputs[0][1].numel for call in range(2)) <= 9


def test_setup_runs_in_every_backend_but_eager_and_an_edit_is_not_resumed(cli, tmp_path):
    (tmp_path / "neighbour.py").write_text(f"LOG = {str(tmp_path / 'log')!r}")
    setup = tmp_path / "setup.py"
    setup.write_text("import neighbour\nprint('ran', file=open(neighbour.LOG, 'a'), flush=True)\n")
    arguments = ("--backends", "compile:eager,compile:aot_eager", "--setup", setup, *QUICK)
    run = cli.run(NETWORK, *arguments)
    assert (run.status, (tmp_path / "log").read_text()) == (0, "ran\nran\n")
    for edited in (setup, tmp_path / "neighbour.py"):
        text = edited.read_text()
        edited.write_text(f"{text}\n# edited")
        again = cli.run(NETWORK, *arguments, out=run.out)
        assert again.status == 2 and "setup.py" in again.stderr
        edited.write_text(text)


@pytest.mark.parametrize(
    ("text", "said"),
    [(None, "not a readable file"), ("import os\nimport no_such_module\n", "setup.py:2: ModuleNotFoundError")],
)
def test_a_setup_file_that_cannot_run_stops_the_run(cli, tmp_path, text, said):
    if text is not None:
        (tmp_path / "setup.py").write_text(text)
    run = cli.run(NETWORK, "--backends", "compile:eager", "--setup", tmp_path / "setup.py")
    assert run.status == 2 and said in run.stderr and "Traceback" not in run.stderr
