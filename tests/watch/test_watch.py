import json
import subprocess
import sys

from conftest import TESTS
from model_lab import FILES

TRAINING = f"""\
import sys
import torch

sys.path.append({str(FILES)!r})
from blocks import Model

torch.manual_seed(0)
model = Model(0.1)
del model.blocks[2:]
optimizer, compiled = torch.optim.SGD(model.parameters(), 0.1), torch.compile(model)
for step in range(4):
    loss = compiled(torch.randn(24, 32).bfloat16()).float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(sys.argv[1:], loss.item(), torch.rand(()).item())
with torch.inference_mode():
    torch.compile(model.blocks[0].act)(torch.randn(4, 8))
sys.exit(5)
"""


def watch(cli, folder, text, *options, args=()):
    (folder / "script.py").write_text(text)
    return cli("watch", "--out", folder / "run", *options, folder / "script.py", *args, out=folder / "run")


def test_a_script_runs_as_it_would_alone_and_its_first_calls_are_checked(cli, tmp_path):
    run = watch(cli, tmp_path, TRAINING, args=["--calls", "x"])
    alone = subprocess.run([sys.executable, tmp_path / "script.py", "--calls", "x"], capture_output=True, text=True)
    assert (run.status, run.stdout) == (5, alone.stdout) and len(run.stdout.splitlines()) == 4
    result, inference = run.results
    assert (inference["mode"], inference["verdict"], inference["kernels_judged"]) == ("eval", "match", 1)
    assert (result["name"], result["mode"], result["verdict"], result["calls"]) == (
        "Model.forward",
        "train",
        "match",
        2,
    )
    assert result["kernels_judged"] > 25 and result["kernels_unjudged"] == 0
    assert (run.out / "index.html").exists()


def test_a_wrong_kernel_is_placed_and_can_be_triaged(cli, tmp_path):
    model = "torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU())"
    script = f"import torch\ntorch.compile({model})(torch.randn(2, 8))"
    run = watch(cli, tmp_path, script, "--setup", TESTS / "setups/wrong_erf.py")
    (result,) = run.results
    assert (run.status, result["verdict"], result["where"]["module"]) == (0, "mismatch", "1")
    assert cli("triage", run.out, "--budget", "5s").status == 0
    (finding,) = [json.loads(path.read_text()) for path in run.out.glob("findings/*/finding.json")]
    assert finding["reproducer"]["confirmed"], finding


def test_a_script_that_compiles_nothing_is_said_to_be_unchecked(cli, tmp_path):
    run = watch(cli, tmp_path, "print('hello')\nraise ValueError('its own')")
    assert (run.status, run.stdout) == (1, "hello\n") and "ValueError: its own" in run.stderr
    assert "nothing was checked" in run.stderr and not run.out.exists()
