"""`difftest check`, and the triage of what it finds."""

import json
import subprocess
import sys

import pytest
import torch
from conftest import TESTS
from model_lab import BLOCKS, model_file

from difftest.ci.bugs import FOLDER as BUGS

QUICK = ("--values", "normal", "--no-timing", "--mode", "eval")


def check(cli, folder, *args):
    return cli("check", *args, "--device", "cpu", "--out", folder / "run", out=folder / "run")


def triaged(cli, run):
    done = cli("triage", run.out, "--budget", "20s")
    assert done.status == 0, done.stderr
    return [(json.loads(path.read_text()), path.parent) for path in sorted(run.out.glob("findings/*/finding.json"))]


def test_a_bad_file_costs_only_itself_and_is_named_with_its_line(cli, tmp_path):
    models = tmp_path / "models"
    models.mkdir()
    (models / "helper.py").write_text("WIDTH = 8\n")
    good = model_file(
        models, "return self.fc(x)", init="import helper\nself.fc = nn.Linear(helper.WIDTH, 2)", name="good.py"
    )
    (models / "saved on windows.py").write_bytes(b"\xef\xbb\xbf" + good.read_bytes().replace(b"\n", b"\r\n"))
    (models / "a_patch.py").write_text("import torch\ntorch.nn.functional.linear = None\n")
    (models / "syntax.py").write_text("x = 1\ndef (\n")
    model_file(models, "return x @ x", name="raises.py")
    model_file(models, "return x", "[torch.ones(2**40)]", name="huge.py")
    model_file(models, "import os\nos.abort()", name="dies.py")
    run = check(cli, tmp_path, models, "--backends", "compile:eager", "--mode", "train")
    assert run.status == 2
    for words in ("a_patch.py: it lacks Model", "syntax.py:2: SyntaxError", "raises.py:10: RuntimeError", "huge.py:"):
        assert words in run.stderr
    assert "dies.py: as eager ran it, the process was killed by SIGABRT" in run.stderr
    passed = [result for result in run.results if result["verdict"] == "match"]
    assert sorted({result["name"] for result in passed}) == ["good", "saved on windows"] and len(passed) == 8
    assert all(result["mode"] == "train" and result["time_us"] > 0 for result in passed)
    assert all(result["speedup"] > 0 for result in passed if result["backend"] != "eager")


def test_an_archive_and_a_reproducer_of_torchs_are_models_and_a_run_resumes(cli, tmp_path):
    exported = torch.export.export(torch.nn.Linear(4, 2), (torch.randn(3, 4),))
    torch.export.save(exported, tmp_path / "linear.pt2")
    (tmp_path / "fx_graph_runnable.py").write_text(
        "import torch\n"
        "class Repro(torch.nn.Module):\n    def forward(self, n, x):\n"
        "        return (torch.ops.aten.mul.Tensor(x, n),)\n"
        "def load_args(reader):\n    reader.symint(3)\n"
        "    reader.tensor(reader.storage(None, 24), (2, 3), is_leaf=True)\n"
        "mod = Repro()\nif __name__ == '__main__':\n    raise SystemExit(9)\n"
    )
    args = (
        tmp_path / "linear.pt2",
        tmp_path / "fx_graph_runnable.py",
        "--backends",
        "compile:aot_eager",
        "--no-timing",
    )
    run = check(cli, tmp_path, *args)
    assert run.status == 0, run.stderr
    assert {(r["name"], r["mode"], r["verdict"]) for r in run.results} == {
        (name, mode, "match") for name in ("linear", "fx_graph_runnable") for mode in ("eval", "train")
    }
    assert "Resuming: 16 results" in check(cli, tmp_path, *args).stdout


@pytest.mark.parametrize(
    ("args", "words"),
    [((), "give a model"), (("absent.py",), "cannot read absent.py"), ((BLOCKS, "--op", "add"), "--op is for traces")],
)
def test_bad_usage(cli, args, words):
    done = cli("check", *args)
    assert done.status == 2 and words in done.stderr


def test_a_wrong_kernel_comes_down_to_a_program_with_a_confirmed_reproducer(cli, tmp_path):
    run = check(cli, tmp_path, BLOCKS, "--backends", "inductor", "--setup", TESTS / "setups/wrong_erf.py", *QUICK)
    assert run.status == 1 and "blocks.0.act" in run.stdout
    ((finding, folder),) = triaged(cli, run)
    assert (finding["ops"], finding["blame"]["stage"]) == (["aten.erf.default"], "lowering")
    assert finding["reproducer"]["confirmed"] and "aten.erf" in (folder / "reduced.prog").read_text()
    assert "blocks.0.act" in (folder / "issue.md").read_text()


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="it is a bug of torch 2.13")
def test_a_fault_of_dynamo_keeps_its_model_and_only_the_calls_that_it_needs(cli, tmp_path):
    path = tmp_path / "round.py"
    path.write_text((BUGS / "models/round-size-to-tens.py").read_text().replace("(12, 17, 33)", "(12, 12, 17, 33)"))
    run = check(cli, tmp_path, path, "--backends", "inductor", *QUICK)
    ((finding, folder),) = triaged(cli, run)
    assert (finding["blame"]["stage"], finding["reduction"]["calls"]) == ("dynamo", [4, 2])
    assert finding["reproducer"]["confirmed"], finding["reproducer"]
    path.unlink()
    mended = (folder / "repro.py").read_text().replace("return torch.compile(", "return model or torch.compile(")
    assert subprocess.run([sys.executable, "-c", mended], capture_output=True).returncode == 0


def test_a_wrong_gradient_of_model_new_on_drawn_values_has_a_reproducer(cli, tmp_path):
    init = "self.scale = nn.Parameter(torch.randn(8))"
    path = model_file(tmp_path, "return x.relu() * self.scale", "[torch.rand(4, 8)]", init)
    forward = "return x.relu() * self.scale.detach() + x * (self.scale - self.scale.detach())"
    new = model_file(tmp_path, forward, init=init, name="new.py", more="ModelNew = Model")
    run = check(cli, tmp_path, path, "--backends", f"kernels:{new}", "--mode", "train", "--no-timing")
    verdicts = {result["values"]: result["verdict"] for result in run.results if result["backend"] != "eager"}
    assert verdicts == {"normal": "match", "special": "mismatch"}
    ((finding, _),) = triaged(cli, run)
    assert finding["blame"]["stage"] == "kernel" and finding["reproducer"]["confirmed"], finding["reproducer"]
