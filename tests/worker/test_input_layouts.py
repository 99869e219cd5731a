"""An input's shape, strides and storage count for backends that do not keep layouts too."""

import pytest
from lab import check

from difftest.backend import Target
from difftest_backends.kernels import Kernels
from difftest_backends.ort import OnnxRuntime
from difftest_backends.xla import Xla

SINE = "x = T([4, 3], f32)\ny = aten.sin.default(x)\n"


def kernels(tmp_path, change):
    path = tmp_path / "k.py"
    path.write_text(f"def sin(x):\n    y = x.sin()\n    {change}\n    return y\nKERNELS = {{'aten.sin.default': sin}}")
    return Kernels(Target(argument=str(path)))


@pytest.mark.parametrize(
    "change",
    [
        "x.resize_(2)",
        "x.t_()",
        "x.unsqueeze_(0)",
        "x.resize_(0)",
        "x.set_(x + 1)",
        "x.set_(x.clone())",
        "x.as_strided_([4, 3], [1, 4])",
        "x.untyped_storage().resize_(0)",
    ],
)
def test_a_kernel_must_leave_its_input_in_place(tmp_path, change):
    found = check(kernels(tmp_path, change), SINE + "return y")
    assert (found.verdict, found.kind, found.subject) == ("mismatch", "mutation", {"role": "input", "position": 0})


@pytest.mark.parametrize("adapter", [Xla, OnnxRuntime, Kernels])
def test_a_program_may_reshape_its_input(tmp_path, adapter):
    backend = kernels(tmp_path, "pass") if adapter is Kernels else adapter(Target())
    assert (
        check(backend, SINE + "aten.unsqueeze_.default(x, 0)\nz = aten.add.Tensor(x, y)\nreturn z").verdict == "match"
    )
