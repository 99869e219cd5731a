"""`difftest capture` in real processes."""

import json
import signal
import subprocess
import sys

import pytest

from difftest.sources import load

# Under a dispatch mode, the first three results would change in their last bits.
TRAINING = """
import hashlib, os, sys
assert "torch" not in sys.modules
os.environ["OMP_NUM_THREADS"] = "1"
import torch

torch.manual_seed(0)
x = torch.randn(30, 30, requires_grad=True)
seen = [torch.autograd.grad(x.prod(1).sum(), x)[0], torch.linalg.svdvals(x.detach()), torch.linalg.eigvalsh(x.detach())]
layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
with torch.autocast("cpu"):
    layer(torch.randn(2, 5, 16)).square().sum().backward()
seen += [parameter.grad for parameter in layer.parameters()]
with torch.inference_mode():
    seen += [layer.eval()(torch.randn(2, 5, 16)), layer.linear1(torch.randn(3, 16))]
seen += [torch.vmap(torch.func.grad(lambda v: v.sin().sum()))(x.detach()), torch.get_rng_state()]
print([hashlib.sha256(tensor.numpy().tobytes()).hexdigest() for tensor in seen])
print(__name__, __file__, sys.argv, sys.path[0], torch.get_num_threads())
os.chdir("/")
sys.exit(7)
"""


def difftest(folder, *args):
    command = [sys.executable, "-m", "difftest", *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def captured(folder, script, *options):
    (folder / "net.py").write_text(script)
    return difftest(folder, "capture", "--out", "out", *options, "net.py", "--out", "-h")


def ops(folder):
    traces = load([str(folder / "out")])
    assert traces.problems == []
    return {case.op for case in traces.cases}


def test_the_script_is_unchanged_to_the_bit(tmp_path):
    under = captured(tmp_path, TRAINING)
    alone = subprocess.run([sys.executable, "net.py", "--out", "-h"], cwd=tmp_path, capture_output=True, text=True)
    assert (under.returncode, under.stdout) == (7, alone.stdout), under.stderr
    assert {"aten.native_layer_norm_backward.default", "aten._transformer_encoder_layer_fwd.default"} <= ops(tmp_path)
    assert "aten.linear.default" not in ops(tmp_path)


@pytest.mark.parametrize(
    ("ending", "status"),
    [("1 / 0", 1), ("raise_signal(SIGINT)", -signal.SIGINT), ("raise_signal(SIGTERM)", -signal.SIGTERM)],
)
def test_a_script_that_fails_keeps_its_calls(tmp_path, ending, status):
    start = "from signal import *\nsignal(SIGINT, default_int_handler)\nimport torch\ntorch.ones(3).exp()\n"
    done = captured(tmp_path, start + ending)
    assert done.returncode == status, done.stderr
    assert ops(tmp_path) == {"aten.ones.default", "aten.exp.default", None}
    assert ("ZeroDivisionError" in done.stderr) == (status == 1)


def test_compiled_code_still_compiles(tmp_path):
    script = """
import torch
def f(x):
    return torch.cond(x.sum() > 0, lambda v: v.sin(), lambda v: v.cos(), (x @ x,))
print(torch.compile(f, backend="aot_eager", fullgraph=True)(torch.ones(2, 2)).equal(torch.full((2, 2), 2.0).sin()))
"""
    done = captured(tmp_path, script)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
    assert "TORCH_COMPILE_DISABLE=1" in done.stderr
    assert "aten.mm.default" in ops(tmp_path)


def test_real_values_are_replayed_and_triaged(tmp_path):
    (tmp_path / "wrong.py").write_text(
        "import torch\n"
        "def backend(graph, examples):\n"
        "    return lambda *inputs: [out + (inputs[0] == 1234.5).any() for out in graph(*inputs)]\n"
    )
    done = captured(tmp_path, "import torch\ntorch.tensor([1.0, 1234.5, 3.0]).neg()", "--values-mb", "1")
    assert done.returncode == 0, done.stderr
    options = ["--backends", "compile:wrong:backend", "--no-timing", "--values", "normal", "--device", "cpu"]
    ran = difftest(tmp_path, "run", "--traces", "out", "--out", "run", *options)
    results = map(json.loads, (tmp_path / "run/results.jsonl").read_text().splitlines())
    assert sorted(result["verdict"] for result in results) == ["match", "mismatch"], ran.stdout + ran.stderr
    triaged = difftest(tmp_path, "triage", "run")
    (reduced,) = [file.read_text() for file in tmp_path.glob("run/findings/*/reduced.prog")]
    assert "1234.5" in reduced and "data=" not in reduced, triaged.stdout + triaged.stderr


def test_bad_usage_is_refused_before_the_script_runs(tmp_path):
    assert "not a readable file" in difftest(tmp_path, "capture", "--out", "out", "absent.py").stderr
    (tmp_path / "out").mkdir()
    (tmp_path / "out/net.safetensors").write_text("weights")
    done = captured(tmp_path, "print('ran')")
    assert (done.returncode, done.stdout) == (2, "")
    assert "would be replaced" in done.stderr
