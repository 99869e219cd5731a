"""Emulations of what cuDNN and cuBLAS do pass off the CPU, and only there. Wrong answers pass nowhere."""

import math

import pytest
import torch
from torch.nn import functional

import second_device
from difftest.inputs import copies, draw, draws, prepare
from difftest.oracle.exemptions import EXEMPTIONS
from difftest.oracle.expected import Observation
from difftest.oracle.judge import judge
from difftest.oracle.reference import compute, reference
from difftest.program import parse_program
from second_device import DEVICE


def _program(text):
    return prepare(parse_program(text.replace("; ", "\n")), "cuda", budget=None).program


def _counter_test(name):
    (exemption,) = (each for each in EXEMPTIONS if each.id == name)
    test, found = exemption.counter_test, []
    program = _program(test.program + "; return r")
    inputs = draw(program)
    for values, without in ((test.right, None), (test.wrong, None), (test.right, exemption)):
        known = compute.reference(program, inputs, DEVICE, without=without)
        assert (name in known.exemptions) == (without is None)
        answer = torch.tensor(values, dtype=known.outputs[0].dtype).view(known.outputs[0].value.shape)
        found.append(judge(Observation([answer.to(DEVICE)], copies(inputs, DEVICE)), known).verdict)
    return found


@pytest.mark.parametrize("name", [each.id for each in EXEMPTIONS if each.counter_test.on_gpu])
def test_counter_test(name):
    right, wrong, without = second_device.run(_counter_test, name)
    assert (right, wrong) == ("match", "mismatch")
    assert without != "match"


def winograd(x, w, points=(0, 1, -1, 2, -2)):
    """For kernels of 3 by 3, with padding 1. The transforms interpolate at these points and at infinity."""
    size = len(points) + 1

    def evaluation(terms):
        return torch.tensor([[p**n for n in range(terms)] for p in points] + [[0] * (terms - 1) + [1]]).double()

    def both_ways(matrix, tiles):
        return matrix.float() @ tiles @ matrix.float().T

    tiles = functional.pad(x.float(), (1, 1, 1, 1)).unfold(2, size, size - 2).unfold(3, size, size - 2)
    images, kernels = both_ways(evaluation(size).inverse().T, tiles), both_ways(evaluation(3), w.float())
    result = both_ways(evaluation(size - 2).T, torch.einsum("nchwij,kcij->nkhwij", images, kernels))
    return result.transpose(3, 4).reshape(len(x), len(w), *x.shape[2:]).to(x.dtype)


def fft(x, w):
    images, kernels = (torch.fft.rfft2(t.float(), (32, 32)) for t in (functional.pad(x, (1, 1, 1, 1)), w))
    result = torch.fft.irfft2(torch.einsum("ncij,kcij->nkij", images, kernels.conj()), (32, 32))
    return result[..., : x.shape[2] + 3 - w.shape[2], : x.shape[3] + 3 - w.shape[3]].to(x.dtype)


def fft_gradients(grad, x, w):
    return [fft(grad, w.transpose(0, 1).flip(2, 3)), fft(x.transpose(0, 1), grad.transpose(0, 1)).transpose(0, 1)]


def grouped_transposed(x, w):
    pairs = zip(x.chunk(2, 1), w.chunk(2), strict=True)
    return torch.cat([winograd(part, kernels.transpose(0, 1).flip(2, 3)) for part, kernels in pairs], 1)


def bias_after_rounding(x, w, b):
    return functional.conv2d(x.float(), w.float(), stride=2).to(x.dtype) + b[:, None, None]


def split_k(a, b):
    parts = zip(a.float().chunk(4, -1), b.float().chunk(4), strict=True)
    return sum((left @ right).to(a.dtype).float() for left, right in parts).to(a.dtype)


IMAGES = "x = T([3, 16, 12, 12], {0}); w = T([8, 16, 3, 3], {0}); "
PADDED = "[1, 1], [1, 1], [1, 1], False, [0, 0], 1"
CONVOLUTION = IMAGES + f"r = aten.convolution(x, w, None, {PADDED}); return r"
ALGORITHMS = {
    "winograd": (winograd, CONVOLUTION, "f32 f16"),
    "fft": (fft, CONVOLUTION, "f32 f16"),
    "fft gradients": (
        fft_gradients,
        f"g = T([3, 8, 12, 12], {{0}}); {IMAGES}"
        f"r = aten.convolution_backward(g, x, w, None, {PADDED}, [True, True, False]); return r",
        "f32",
    ),
    "grouped and transposed": (
        grouped_transposed,
        "x = T([3, 8, 12, 12], {0}); w = T([8, 3, 3, 3], {0}); "
        "r = aten.convolution(x, w, None, [1, 1], [1, 1], [1, 1], True, [0, 0], 2); return r",
        "f32",
    ),
    "bias after rounding": (
        bias_after_rounding,
        "x = T([3, 2, 24, 24], {0}); w = T([8, 2, 2, 2], {0}); b = T([8], {0}); "
        "r = aten.convolution(x, w, b, [2, 2], [0, 0], [1, 1], False, [0, 0], 1); return r",
        "f16 bf16",
    ),
    "split-K": (split_k, "a = T([48, 1024], {0}); b = T([1024, 48], {0}); r = aten.mm(a, b); return r", "f16 bf16"),
}
CASES = [(name, dtype) for name, (_, _, dtypes) in ALGORITHMS.items() for dtype in dtypes.split()]


def _verdict(program, inputs, outputs, device):
    seen = Observation([output.contiguous().to(device) for output in outputs], copies(inputs, device))
    return judge(seen, reference(program, inputs, device, [output.dtype for output in outputs])).verdict


def _computed(name, inputs):
    result = ALGORITHMS[name][0](*inputs)
    return result if isinstance(result, list) else [result]


def _on_each_draw(name, dtype, device):
    program = _program(ALGORITHMS[name][1].format(dtype))
    each = {str(which): draw(program, 0, which) for p in ("normal", "special") for which in draws(program, p)}
    return {which: _verdict(program, inputs, _computed(name, inputs), device) for which, inputs in each.items()}


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_the_algorithm_is_right_on_a_gpu_only(name, dtype):
    verdicts = second_device.run(_on_each_draw, name, dtype, DEVICE)
    assert verdicts == dict.fromkeys(verdicts, "match")
    assert set(_on_each_draw(name, dtype, "cpu").values()) != {"match"}


def _with_faults(name, dtype):
    program = _program(ALGORITHMS[name][1].format(dtype))
    inputs = draw(program)
    first, *rest = (each.value.to(each.dtype) for each in reference(program, inputs).outputs)
    lost_term, with_nan = copies(inputs), copies(inputs)
    lost_term[0][:, ::8] = 0
    with_nan[0].view(-1)[-1] = math.nan
    spread = _computed(name, with_nan)
    one = torch.zeros_like(first, dtype=torch.bool)
    one[(0,) * one.dim()] = True
    faults = {
        "lost terms": (inputs, _computed(name, lost_term)),
        "one wrong element": (inputs, [torch.where(one, first + first.std() / 4, first), *rest]),
        "a lost NaN": (with_nan, [each.nan_to_num() for each in spread]),
        "NaN in another image": (with_nan, [spread[0].masked_fill(one, math.nan), *spread[1:]]),
    }
    return {fault: _verdict(program, *case, DEVICE) for fault, case in faults.items()}


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_a_fault_in_it_is_still_seen(name, dtype):
    verdicts = second_device.run(_with_faults, name, dtype)
    assert verdicts == dict.fromkeys(verdicts, "mismatch")


def _exemptions(call):
    program = _program(f"r = {call}; return r")
    return reference(program, draw(program), DEVICE).exemptions - {"signed-zero"}


@pytest.mark.parametrize(
    "call",
    [
        "aten.convolution(T([1, 2, 8], f32), T([2, 2, 3], f32), T([2], f32), [2], [0], [1], False, [0], 1)",
        "aten.convolution(T([1, 2, 8], f32), T([2, 2, 3], f32), None, [1], [0], [2], False, [0], 1)",
        "aten.convolution(T([1, 2, 8], f16), T([2, 2, 1], f16), None, [1], [0], [1], False, [0], 1)",
        "aten.convolution(T([1, 2, 8], bf16), T([2, 2, 3], bf16), None, [1], [0], [1], False, [0], 1)",
        "aten.mm(T([2, 1024], f32), T([1024, 2], f32))",
        "aten.mm(T([2, 64], f16), T([64, 2], f16))",
        f"aten._scaled_dot_product_flash_attention({', '.join(['T([1, 1, 256, 8], f16)'] * 3)})",
    ],
)
def test_other_calls_get_no_more_room(call):
    assert second_device.run(_exemptions, call) == set()


def _deep(dtype):
    calls = (
        f"y{n} = aten.convolution(x{n}, w, None, {PADDED}); x{n + 1} = aten.div.Scalar(y{n}, 8)" for n in range(12)
    )
    program = _program(f"x0 = T([1, 8, 12, 12], {dtype}); w = T([8, 8, 3, 3], {dtype}); {'; '.join(calls)}; return x12")
    result, w = inputs = draw(program)
    for _ in range(12):
        result = winograd(result, w) / 8
    return [_verdict(program, inputs, [each], DEVICE) for each in (result, result * 1.05)]


def test_a_deep_stack_of_them():
    assert second_device.run(_deep, "f32") == ["match", "mismatch"]
