"""The adapter lets other projects' bugs through. Each test runs on the versions where the bug was seen."""

import math

import onnxruntime
import onnxscript
import pytest
import torch

from difftest.aten import SHORT_NAMES
from difftest.backend import Target
from difftest.program import parse_program
from difftest_backends.ort import OnnxRuntime
from difftest_backends.ort.errors import SessionError


def seen_in(library, *versions):
    installed = ".".join(library.__version__.split(".")[:2])
    return pytest.mark.skipif(installed not in versions, reason=f"seen in {library.__name__} {', '.join(versions)}")


def run(call, *inputs, results="r"):
    """The result named r of one call, whose inputs are x0, x1 and so on."""
    lines = [f"x{n} = T({list(x.shape)}, {SHORT_NAMES[x.dtype]})" for n, x in enumerate(inputs)]
    program = parse_program("\n".join([*lines, f"{results} = aten.{call}", "return r"]))
    executable = OnnxRuntime(Target()).compile(program, inputs)
    return executable.fetch(executable.run(executable.load(inputs)), inputs)[0]


def batch_norm(dtype, results):
    x, weight, bias, mean, variance = (torch.tensor(v, dtype=dtype) for v in ([[4], [6]], [1], [0], [0], [0.75]))
    call = "native_batch_norm.default(x0, x1, x2, x3, x4, True, 0.1, 0.25)"
    return run(call, x, weight, bias, mean, variance, results=results), mean


@seen_in(onnxscript, "0.7")
def test_avg_pool_drops_divisor_override():
    assert run("avg_pool2d.default(x0, [2, 2], [2, 2], [0, 0], False, True, 2)", torch.ones(1, 1, 2, 2)).item() == 1


@seen_in(onnxruntime, "1.30", "1.32")
def test_amax_drops_nan():
    assert run("amax.default(x0, [0])", torch.tensor([1, math.nan, 3, 2])).item() == 3


@seen_in(onnxscript, "0.7")
def test_batch_norm_ignores_training():
    result, running_mean = batch_norm(torch.float32, "r, mean, rstd")
    assert result.flatten().tolist() == [4, 6]  # right: -0.89 and 0.89
    assert running_mean.item() == 0  # right: 0.5


@seen_in(onnxscript, "0.7")
def test_half_batch_norm_is_ill_typed():
    with pytest.raises(SessionError, match=r"Optype \(Div\) bound to different types"):
        batch_norm(torch.float16, "out, mean, r")


@seen_in(onnxscript, "0.7")
def test_hardtanh_backward_passes_the_gradient_at_its_bounds():
    assert run("hardtanh_backward.default(x0, x1, 0.0, 6.0)", torch.ones(2), torch.tensor([0.0, 6])).tolist() == [1, 1]


@seen_in(onnxscript, "0.7")
def test_unfold_backward_is_ill_typed():
    with pytest.raises(SessionError, match=r"INVALID_GRAPH.*tensor\(int32\).*ScatterND"):
        run("unfold_backward.default(x0, [4], 0, 2, 1)", torch.ones(3, 2))


@seen_in(torch, "2.11", "2.13")
def test_half_sum_returns_float32():
    assert run("sum.default(x0)", torch.ones(3).half()).dtype == torch.float32


@seen_in(torch, "2.11", "2.13")
def test_a_scalar_divisor_overflows_in_half_precision():
    assert run("div.Tensor(x0, 100000)", torch.tensor([1000.0]).half()).item() == 0  # right: 0.01


@seen_in(onnxscript, "0.7")
def test_nll_loss_has_a_total_weight_of_one():
    inputs = torch.zeros(3, 2), torch.tensor([0, 1, 0])
    assert run("nll_loss_forward.default(x0, x1, None, 1, -100)", *inputs, results="loss, r").item() == 1  # right: 3
