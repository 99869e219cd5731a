"""The printed JAX and the NumPy evaluation, each against the adapter's own result."""

import math

import numpy as np
import pytest
import torch

from difftest.backend import Target
from difftest.inputs import copy_of, draw
from difftest.program import parse_program
from difftest_backends.xla import Xla
from difftest_backends.xla.compile import compiler_options, start
from difftest_backends.xla.transfer import to_numpy
from difftest_backends.xla.triage.jax_script import jax_script
from difftest_backends.xla.triage.variants import Variants

QUICK = Target(options={"xla_backend_optimization_level": "0", "xla_llvm_disable_expensive_passes": "true"})
X, IMAGE, INTS = "T([3, 4], f32)", "T([2, 4, 5, 6], f32)", "T([4], i64, values=[7, -7, 1, 40])"
INDEX = "T([3, 2], i64, values=[0, 3, 1, 1, 2])"
CALLS = [
    f"convolution({IMAGE}, T([4, 3, 2, 3], f32), None, [2, 1], [1, 0], [1, 2], True, [1, 0], 2)",
    f"convolution_backward(T([2, 6, 3, 4], f32), {IMAGE}, T([6, 2, 2, 3], f32), [6], [2, 1], [1, 0], [1, 1], False, "
    "[0, 0], 2, [True, True, True])",
    f"max_pool2d_with_indices({IMAGE}, [3, 2], [2, 2], [1, 0], [1, 1], True)",
    f"avg_pool2d({IMAGE}, [3, 2], [2, 1], [1, 0], True, False)",
    f"avg_pool2d_backward(T([2, 4, 2, 3], f32), {IMAGE}, [2, 2], [2, 2], [0, 0], False, True, None)",
    f"upsample_bilinear2d({IMAGE}, [300, 7], False)",
    f"constant_pad_nd({X}, [2, -1, 0, 1], -inf)",
    f"gather({X}, 1, {INDEX})",
    f"scatter_add({X}, 1, {INDEX}, T([3, 2], f32))",
    f"scatter_reduce.two({X}, 1, {INDEX}, T([3, 2], f32), 'amax')",
    f"index_put({X}, [None, T([2], i64, values=[-1, 0])], T([3, 2], f32))",
    "nonzero(T([3, 4], b8))",
    "sort.stable(T([5], f32, values=[1.0, nan, -inf, 1.0, 0.0]), stable=True, descending=True)",
    f"topk({X}, 2, 0)",
    f"max.dim({X}, 1)",
    f"cumsum({X}, 1)",
    f"baddbmm({X}, T([2, 3, 5], f32), T([2, 5, 4], f32), alpha=0.1)",
    f"_fft_r2c({X}, [0, 1], 1, True)",
    f"div.Tensor_mode({INTS}, T([4], i64, values=[2, -3]), rounding_mode='floor')",
    f"pow.Tensor_Tensor({INTS}, T([4], i64, values=[3, 0, 9]))",
    f"view.dtype({X}, i16)",
    "mul.Tensor(T([3], c64), 0.1)",
    "_scaled_mm(T([3, 16], f8e4m3fn), T([16, 16], f8e5m2), T([], f32), T([], f32), None, None, f32)",
    "mul.Tensor(T([3], f8e4m3fn), 0.3)",
    "_to_copy(T([2], u64, values=[18446744073709551615, 5]), dtype=f64)",
    "gelu(T([3, 4], bf16))",
    "_log_softmax(T([3, 4], f16), 1, False)",
]
PROGRAMS = [
    *(f"r = aten.{call}\nreturn r" for call in CALLS),
    f"x = {X}\nr = aten.relu_(x)\ns = aten.sum(r)\nreturn s",
    "x = T([3, 4], f32, stride=[1, 5])\nrow = aten.select.int(x, 0, 1)\nw = aten.mul_.Tensor(row, 2.0)\nreturn x",
    "x = T([2, 3, 4], f32)\nh = T([1, 3, 4], f32)\nw = T([12, 4], f32)\nb = T([12], f32)\n"
    "y, hy, cy, reserve, buffer = aten._cudnn_rnn(x, [w, w, b, b], 4, x, h, None, 3, 4, 0, 1, False, 0.0, False, "
    "False, [], None)\nreturn y, hy",
]
RANDOM = ["randn([5])", "randint(9, [5])", "randperm(5)", "bernoulli.p(T([9], f16), 0.5)"]


def results(executable, inputs):
    own = [copy_of(x) for x in inputs]
    return [to_numpy(x) for x in (*executable.fetch(executable.run(executable.load(own)), own), *own)]


def printed_results(variants, inputs):
    script = jax_script(variants.functional, inputs, QUICK, variants.options, with_hlo=False)
    scope = {"np": np, "inf": math.inf, "nan": math.nan}
    exec("\n".join([*script.imports, script.body]), scope)
    arrays = [to_numpy(x) for x in inputs]
    return [*scope["run"](arrays), *arrays]


def variants_of(program, inputs):
    device = start(QUICK)
    return Variants(program, inputs, "cpu", device, compiler_options(QUICK, device))


def assert_same(actual, expected, ulps=0):
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    for got, want in zip(actual, expected, strict=True):
        if ulps and want.dtype.kind not in "biu":
            tolerance = {2: 2**-7, 4: ulps * 2**-23}.get(want.real.itemsize, ulps * 2**-52)
            np.testing.assert_allclose(got.astype(complex), want.astype(complex), tolerance, tolerance)
        else:
            np.testing.assert_array_equal(got, want)


def check(program, inputs):
    variants = variants_of(program, inputs)
    expected = results(Xla(QUICK).compile(program, inputs), inputs)
    assert_same(printed_results(variants, inputs), expected)
    assert_same(results(variants.numpy(), inputs), expected, ulps=64)


@pytest.mark.parametrize("text", PROGRAMS)
def test_script_and_numpy_agree_with_the_adapter(text):
    program = parse_program(text)
    check(program, draw(program))


@pytest.mark.parametrize("call", RANDOM)
def test_script_draws_what_the_adapter_draws_from_the_same_seed(call, monkeypatch):
    program = parse_program(f"r = aten.{call}\nreturn r")
    inputs = draw(program)
    variants = variants_of(program, inputs)
    executable = variants.xla({})
    monkeypatch.setattr(torch, "randint", lambda *_: 0)
    assert_same(printed_results(variants, inputs), results(executable, inputs))
