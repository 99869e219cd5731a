"""The adapter's part of a reproducer, executed."""

import math
import subprocess
import sys
from dataclasses import replace

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch

from difftest.aten import to_graph
from difftest.backend import Target
from difftest.inputs import copy_of, draw
from difftest.program import parse_program
from difftest.results.blame import Blame
from difftest_backends.ort import OnnxRuntime
from difftest_backends.ort.caches import reused_tables
from difftest_backends.ort.export import input_name
from difftest_backends.ort.rules import RULES
from difftest_backends.ort.script import script
from difftest_backends.ort.session import configure

EXPORTER = Blame("exporter", project="pytorch-onnx")
KERNEL = Blame("kernel", project="onnxruntime")
SILU = "g = T([4], f32); x = T([4], f32); r = aten.silu_backward.default(g, x); return r"
PROGRAMS = {
    "bf16, 0-d and unused": "u = T([2], i64); x = T([2, 3], bf16); s = T([], bf16); t = aten.t.default(x); "
    "r = aten._to_copy.default(s, dtype=f32); return t, r",
    "8 bits and unsigned": "x = T([3], f8e5m2); n = T([1], u64, values=[9223372036854775809]); "
    "r = aten._to_copy.default(x, dtype=f8e4m3fn); s = aten._to_copy.default(n, dtype=u16); return r, s",
    "complex": "x = T([3], c64); y = T([], c64); r = aten.add.Tensor(x, y); return r",
    "in place": "x = T([2, 3], f32, stride=[1, 2]); y = T([3], f32); a = aten.add_.Tensor(x, y); "
    "b = aten.neg_.default(y); r = aten.gt.Scalar(a, 0.1); return r",
    "rewritten": "g = T([1, 1, 2, 2], f32); x = T([1, 1, 3, 3], f32); "
    "p = aten._adaptive_avg_pool2d_backward.default(g, x); r = aten.unsqueeze_.default(p, 0); return r",
    "awkward constants": "x = T([4], f16); m = T([4], b8); a = aten.masked_fill.Scalar(x, m, -inf); "
    "d = aten._to_copy.default(x, dtype=f64); b = aten.masked_fill.Scalar(d, m, nan); "
    "c = aten.mul.Tensor(d, 0.1234567890123456); return a, b, c",
}


def written_for(text, blame, **target):
    program = parse_program(text.replace("; ", "\n"))
    inputs = draw(program)
    return OnnxRuntime(Target(**target)).script(program, inputs, blame), program, inputs


def source(part):
    library = "import torch" if part.arrays == "torch" else "import numpy as np"
    return "\n".join(["import sys", "from math import inf, nan", *part.imports, library, part.body])


def loaded(part):
    names = {}
    exec(source(part), names)
    return names


def as_array(tensor):
    if tensor.dtype in (torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2):
        return tensor.float().numpy().astype(getattr(ml_dtypes, str(tensor.dtype).removeprefix("torch.")))
    return tensor.numpy().copy()


@pytest.mark.parametrize("blame", [EXPORTER, KERNEL], ids=["torch", "numpy"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_sound_program_gives_eagers_outputs_and_writes(name, blame):
    part, program, inputs = written_for(PROGRAMS[name], blame)
    assert part.arrays == ("numpy" if blame is KERNEL else "torch")
    assert "difftest" not in source(part)
    onnx.checker.check_model(onnx.load_from_string(part.files["model.onnx"]))
    own = [as_array(x) if blame is KERNEL else copy_of(x, "cpu") for x in inputs]
    with reused_tables():
        got = [*loaded(part)["run"](own), *own]
    wanted = [*to_graph(program, "cpu")(*inputs), *inputs]
    for actual, expected in zip(got, map(as_array, wanted), strict=True):
        actual = actual if blame is KERNEL else as_array(actual)
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(actual.astype(complex), expected.astype(complex), rtol=1e-6)


def test_the_runtimes_script_needs_no_torch_and_keeps_the_options():
    text = "x = T([2], f32); i = aten._to_copy.default(x, dtype=i32); d = aten._to_copy.default(i, dtype=f64); "
    options = {"optimization.enable_cast_chain_elimination": "1", "disabled_optimizers": "ConstantFolding"}
    part, _, _ = written_for(text + "r = aten.neg.default(d); return r", KERNEL, options=options)
    assert part.imports.index('os.environ["ORT_DISABLE_TELEMETRY"] = "1"') < part.imports.index(
        "import onnxruntime as ort"
    )
    assert "disabled_optimizers=['ConstantFolding']" in part.body
    driver = "print(run([np.float32([1.5, -2.5])])[0].tolist(), 'torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", source(part) + driver], capture_output=True, text=True, check=True)
    assert done.stdout == "[-1.5, 2.5] False\n"  # the option drops the cast to an integer


def test_a_wrong_rewrite_shows_beside_the_program(monkeypatch):
    op = torch.ops.aten.silu_backward.default
    monkeypatch.setitem(RULES, op, replace(RULES[op], function=lambda grad, x: grad * x))
    part, _, (grad, x) = written_for(SILU, Blame("difftest", project="difftest"))
    names = loaded(part)
    with reused_tables():
        assert torch.equal(names["run"]([grad, x])[0], grad * x)
    assert torch.equal(names["f"](grad, x)[0], op(grad, x))


def test_a_program_that_cannot_be_exported_raises_in_the_script():
    part, _, inputs = written_for("x = T([4], f32); r = aten.special_airy_ai.default(x); return r", EXPORTER)
    assert not part.files
    with reused_tables(), pytest.raises(torch.onnx.OnnxExporterError, match="airy_ai"):
        loaded(part)["run"](inputs)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_cuda_script_refuses_to_run_on_the_cpu():
    program = parse_program("x = T([2], f32)\nr = aten.neg.default(x)\nreturn r")
    settings = replace(configure(Target()), device=torch.device("cuda"), provider_options={"use_tf32": "0"})
    run = loaded(script(program, draw(program), KERNEL, settings))["run"]
    with pytest.raises(SystemExit, match="2"):
        run([np.float32([1, math.pi])])


def test_a_model_that_changes_the_dtype_of_a_written_input_raises_in_the_script():
    part, _, (x,) = written_for("x = T([2], f32); r = aten.neg_.default(x); return r", KERNEL)
    names = loaded(part)
    names["MODEL"] = """<ir_version: 10, opset_import: ["" : 20]> wrong (float[2] input0) => (float[2] r, double[2] w) {
        r = Neg(input0)
        w = Cast<to = 11>(r)
    }""".replace("input0", input_name(0))
    with pytest.raises(RuntimeError, match="turns an input into another shape or dtype"):
        names["run"]([as_array(x)])
