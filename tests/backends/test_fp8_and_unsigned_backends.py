"""XLA and ONNX Runtime on 8-bit floats and wide unsigned integers, in programs and in a model."""

import pytest
from lab import check
from model_lab import check_model, model_file

from difftest.backend import Target
from difftest_backends.ort import OnnxRuntime
from difftest_backends.xla import Xla

CASTS = """
x = T([40], f32)
h = T([40], f8e5m2, values=[57344, -1.25, nan, inf])
n = T([2], u64, values=[18446744073709551615, 9007199254740993])
a = aten._to_copy.default(x, dtype=f8e4m3fn)
b = aten._to_copy.default(h, dtype=f16)
c = aten._to_copy.default(n, dtype=u32)
return a, b, c
"""
PRODUCT = """
a = T([4, 32], f8e4m3fn)
b = T([32, 16], f8e5m2, stride=(1, 32))
r = aten._scaled_mm.default(a, b, T([], f32), T([], f32), T([16], bf16), T([], f32), f8e4m3fn)
return r
"""


@pytest.mark.parametrize("text", [CASTS, PRODUCT], ids=["casts", "product"])
@pytest.mark.parametrize("backend", [Xla, OnnxRuntime])
def test_they_match(backend, text):
    outcome = check(backend(Target()), text)
    assert outcome.verdict == "match", outcome


def test_onnx_moves_no_8_bit_floats():
    outcome = check(OnnxRuntime(Target()), "x = T([4], f8e5m2)\nr = aten.cat.default([x, x])\nreturn r")
    assert outcome.verdict == "unsupported", outcome


@pytest.mark.parametrize("backend", [Xla, OnnxRuntime])
def test_a_model_that_holds_them(backend, tmp_path):
    init = """
        self.register_buffer("w", torch.randn(16, 32).to(torch.float8_e4m3fn))
        self.register_buffer("scale", torch.tensor(0.5))
        self.register_buffer("seeds", torch.tensor([2**64 - 1, 7], dtype=torch.uint64))
    """
    forward = """
        q = (x * 2).to(torch.float8_e4m3fn)
        y = torch._scaled_mm(q, self.w.t(), self.scale, self.scale, out_dtype=torch.float32)
        return y.tanh(), q, self.seeds.to(torch.uint32)
    """
    outcome = check_model(backend(Target()), model_file(tmp_path, forward, "[torch.randn(4, 32)]", init))
    assert outcome.verdict == "match", outcome
