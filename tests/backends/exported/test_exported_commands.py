"""The same three in real processes: reproducers, telemetry, and a machine that lacks them."""

import json
import os
import re
import subprocess
import sys

import pytest

# Workers and reproducers both load this file. It may import OpenVINO before the adapter does.
FAULT = """
import openvino
import torch

decompose = torch.export.ExportedProgram.run_decompositions
wrong = {torch.ops.aten.sin.default: torch.ops.aten.cos.default}
torch.export.ExportedProgram.run_decompositions = lambda self, table: decompose(self, wrong if table else table)
"""
SINE = "x = T([1], f32)\nr = aten.sin.default(x)\nreturn r\n"


@pytest.fixture(scope="module")
def spy(tmp_path_factory):
    """A folder with a stand-in for OpenVINO's telemetry, which only notes that it was imported."""
    folder = tmp_path_factory.mktemp("spy")
    (folder / "openvino_telemetry.py").write_text(f"open({str(folder / 'imported')!r}, 'w')\nraise ImportError\n")
    return folder


def before_the_path(folder):
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def test_a_finding_is_reproduced_and_nothing_loads_the_telemetry(cli, spy):
    fault, env = cli.file(FAULT, "fault.py"), before_the_path(spy)
    options = ("--backends", "openvino", "--values", "normal", "--no-timing", "--jobs", 1)
    run = cli.run(SINE, *options, "--setup", fault, env=env)
    assert [result["verdict"] for result in run.results] == ["match", "mismatch"], run.stderr
    cli("triage", run.out, "--budget", "1s", env=env)
    (finding,) = run.out.glob("findings/*/finding.json")
    assert json.loads(finding.read_text())["reproducer"]["confirmed"]

    fault.write_text("")
    mended = subprocess.run([sys.executable, finding.with_name("repro.py")], env=os.environ | env)
    assert mended.returncode == 0
    assert not (spy / "imported").exists()
    subprocess.run([sys.executable, "-c", "import openvino"], env=os.environ | env, check=True)
    assert (spy / "imported").exists()


def test_without_them_doctor_says_how_to_get_each(cli, tmp_path):
    for name in ("openvino", "iree", "tvm", "jax", "onnx"):
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    done = cli("doctor", "--device", "cpu", env=before_the_path(tmp_path) | {"COLUMNS": 200})
    assert done.status == 0
    for name in ("openvino", "iree", "tvm"):
        assert re.search(rf"^{name} +not available +{name} is not installed.* '\.\[{name}\]'", done.stdout, re.M)
