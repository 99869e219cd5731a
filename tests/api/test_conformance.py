"""The bundled adapters and the manual's pass the conformance test, and each mistake of a careless one is named."""

import re
from pathlib import Path

import pytest

from difftest.api import Divergence, KnownIssueWarning, check_backend

ROOT = Path(__file__).parents[2]
CARELESS = """
import torch
from difftest.backend import Executable, Script, execute


class Careless:
    keeps_layout, has_sparse, variants = False, False, frozenset()

    def __init__(self, target):
        pass

    def versions(self):
        return {}

    def compile(self, program, inputs):
        if "bessel" in program.calls[0].op:
            raise KeyError(program.calls[0].op)

        def run(tensors):
            narrowed = {torch.float64: torch.float32, torch.int64: torch.int32}
            dense = [t.as_strided(t.shape, torch.empty(t.shape).stride()) if t.shape == (5, 7) else t for t in tensors]
            own = [t.to(narrowed.get(t.dtype, t.dtype), copy=True).to(t.dtype) for t in dense]
            values = execute(program, own, "cpu")
            return [values[name] for name in dict.fromkeys(program.outputs)]

        return Executable(run)

    def blame(self, lab):
        return lab.no_such_thing

    def script(self, program, inputs, blame):
        return Script(["import difftest"], "def run(inputs):\\n    return [-inputs[0]]")
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def install(source, name):
        (tmp_path / "my_adapter.py").write_text(source)
        (metadata := tmp_path / "my_adapter-1.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: my-adapter\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text(f"[difftest.backends]\nmine = my_adapter:{name}\n")
        monkeypatch.syspath_prepend(tmp_path)

    return install


@pytest.mark.parametrize("backend", ["eager", "inductor", "inductor+gpu-sim", "xla", "onnxruntime", "iree", "tvm"])
def test_ours_conform(backend):
    check_backend(backend, device="cpu")


def test_openvinos_conforms_though_its_plugin_narrows_integers(tmp_path):
    (known := tmp_path / "known.toml").write_text(
        '[[issue]]\nid = "i64-in-32-bits"\nreason = "The CPU plugin holds i64 in 32 bits."\nbackend = "openvino"\n'
        'versions = { openvino = "==2026.5.*" }\nverdict = "mismatch"\ncases = "narrows-integers"\n'
    )
    with pytest.warns(KnownIssueWarning, match="seen in 1 case"):
        check_backend("openvino", device="cpu", known=known)


def test_the_manuals_adapter_conforms(install):
    (source,) = re.findall(r"```python\n([^`]*class NumPy[^`]*)```", (ROOT / "docs" / "backends.md").read_text())
    install(source, "NumPy")
    check_backend("mine", device="cpu", op="aten.sin.default")
    with pytest.raises(Divergence, match=r"it must take aten\.neg\.default"):
        check_backend("mine", device="cpu")


def test_every_mistake_is_named_and_no_other(install):
    install(CARELESS, "Careless")
    with pytest.raises(Divergence) as raised:
        check_backend("mine", device="cpu")
    assert re.findall(r"(?m)^([a-z0-9-]+): ", str(raised.value)) == [
        "takes-strides-for-contiguous",
        "computes-f64-in-f32",
        "narrows-integers",
        "mixes-up-or-merges-outputs",
        "loses-a-write",
        "takes-a-missing-operator-for-an-error",
        "versions",
        "blame",
        "script",
    ]
