"""Variants, options and users' own backends."""

import json
import re
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RELU = "Program: relu\nx = T([67], f32)\nr = aten.relu.default(x)\nreturn r\n"


def test_variants_run_and_options_reach_the_compiler(cli):
    backends = ("inductor+max-autotune", "xla+noopt", "onnxruntime+noopt", "compile:aot_eager")
    planted = "inductor+dynamic.cpp.inject_relu_bug_TESTING_ONLY=accuracy"
    run = cli.run(
        RELU,
        "--backends",
        ",".join([*backends, "inductor+dynamic"]),
        "--option",
        planted,
        "--values",
        "normal",
        "--no-timing",
    )
    assert {result["backend"]: result["verdict"] for result in run.results} == {
        **dict.fromkeys(("eager", *backends), "match"),
        "inductor+dynamic": "mismatch",
    }


def test_a_triton_kernel_is_right_until_its_tail_mask_breaks(cli):
    pytest.importorskip("triton")
    example = ROOT / "examples" / "triton_kernels.py"
    broken = cli.file(example.read_text().replace("offsets < count", "offsets < count // 8 * 8"), "broken.py")
    silu = "Program: silu\nx = T([3, 401], f32)\nr = aten.silu.default(x)\nreturn r\n"
    results = cli.run(silu + RELU, "--backends", f"kernels:{example},kernels:{broken}", "--no-timing").worst()
    assert results["silu", f"kernels:{example}"]["verdict"] == "match"
    wrong = results["silu", f"kernels:{broken}"]
    assert (wrong["verdict"], wrong["kind"]) in [("mismatch", "tail"), ("mismatch", "zeroed")]
    assert "the last" in wrong["reason"]
    assert results["relu", f"kernels:{example}"]["verdict"] == "skipped"


def test_the_manuals_adapter_is_found_through_its_entry_point(cli, tmp_path):
    (source,) = re.findall(r"```python\n(.*?class NumPy.*?)```", (ROOT / "docs" / "backends.md").read_text(), re.DOTALL)
    (tmp_path / "my_adapter.py").write_text(source.rpartition("```python\n")[2])
    metadata = tmp_path / "my_adapter-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: my-adapter\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[difftest.backends]\nnumpy = my_adapter:NumPy\n")
    sine = "Program: sin\nx = T([67], f32)\nr = aten.sin.default(x)\nreturn r\n"
    results = cli.run(sine + RELU, "--backends", "numpy", "--values", "normal", env={"PYTHONPATH": tmp_path}).worst()
    assert (results["sin", "numpy"]["verdict"], results["relu", "numpy"]["verdict"]) == ("match", "skipped")


def test_a_switched_off_dynamo_is_refused_and_not_passed_off_as_inductor(cli):
    run = cli.run(RELU, "--backends", "inductor", env={"TORCHDYNAMO_DISABLE": "1"})
    assert run.status == 2
    assert "TORCHDYNAMO_DISABLE" in run.stderr


def test_doctor_names_each_backend_with_its_versions(cli):
    done = cli("doctor", "--device", "cpu")
    assert done.status == 0
    libraries = {"eager": "torch", "inductor": "torch", "xla": "jax"}
    for backend, library in (libraries | {name: name for name in ("onnxruntime", "openvino", "iree", "tvm")}).items():
        assert re.search(rf"^{backend} +ready +.*{library} \d", done.stdout, re.MULTILINE)


def example(page, marker):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(block for block in blocks if marker in block)


def test_the_manuals_blame_and_script_serve_an_adapter_from_outside(cli, tmp_path):
    wrong = example("backends.md", "class NumPy").replace('"aten.sin.default": np.sin', '"aten.sin.default": np.cos')
    extras = textwrap.indent(example("backends.md", "def blame"), "    ")
    stepwise = example("architecture.md", "class Stepwise")
    imports = "from difftest.backend import Blame, Script, in_eager\n"
    (tmp_path / "my_adapter.py").write_text(imports + stepwise + wrong + extras)
    metadata = tmp_path / "my_adapter-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: my-adapter\nVersion: 1\n")
    entries = "[difftest.backends]\nnumpy = my_adapter:NumPy\nstepwise = my_adapter:Stepwise\n"
    (metadata / "entry_points.txt").write_text(entries)
    sine = "Program: sin\nx = T([3], f32)\nr = aten.sin.default(x)\nreturn r\n"
    run = cli.run(sine, "--backends", "numpy,stepwise", "--values", "normal", "--triage", env={"PYTHONPATH": tmp_path})
    assert [result["verdict"] for result in run.results] == ["match", "mismatch", "match"]
    (finding,) = (json.loads(path.read_text()) for path in run.out.glob("findings/*/finding.json"))
    assert (finding["blame"]["stage"], finding["reproducer"]["confirmed"]) == ("kernel", True)
