"""The oracle is as sharp on 8-bit floats and wide unsigned integers as their few bits allow."""

from math import inf, nan

import ml_dtypes
import numpy as np
import pytest
import torch

from difftest.aten import TORCH_DTYPES
from difftest.aten.any_dtype import in_any_dtype
from difftest.inputs import Draw, draws
from difftest.oracle.bounds.fp8 import nearest
from difftest.oracle.judge import power

FP8 = ["f8e4m3fn", "f8e5m2"]


def cast(source, dtype, values=None):
    given = "" if values is None else f", values={values}"
    return f"x = T([{len(values or [0] * 256)}], {source}{given}); r = aten._to_copy.default(x, dtype={dtype})"


def steps(dtype):
    """Every finite number of the dtype, in order."""
    values = torch.arange(256, dtype=torch.uint8).view(dtype).double()
    return values[values.isfinite()].unique()


def truncated(x, dtype):
    grid = steps(dtype)
    return grid[torch.searchsorted(grid, x.double().abs(), right=True) - 1].copysign(x).to(dtype)


def ties_away(x, dtype):
    return (x * (1 + 2**-20)).to(dtype)


@pytest.mark.parametrize("name", FP8)
def test_the_reference_rounds_as_ml_dtypes_does(name):
    grid = steps(dtype := TORCH_DTYPES[name]).float()
    middles = (grid[1:] + grid[:-1]) / 2
    values = torch.cat([grid, middles, middles.nextafter(grid[1:]), middles.nextafter(grid[:-1])])
    theirs = values.numpy().astype(getattr(ml_dtypes, str(dtype).removeprefix("torch."))).astype(np.float64)
    assert nearest(values.double(), dtype).tolist() == theirs.tolist()


@pytest.mark.parametrize("name", FP8)
@pytest.mark.parametrize("source", ["f32", "bf16"])
def test_a_cast_is_correctly_rounded(bench, source, name):
    case, dtype = bench(cast(source, name) + "; return r"), TORCH_DTYPES[name]
    x = case.inputs[0].float()
    flushed = x.masked_fill(x.abs() < torch.finfo(dtype).tiny, 0).to(dtype)
    verdicts = [case.verdict(r) for r in (x.to(dtype), truncated(x, dtype), ties_away(x, dtype), flushed)]
    assert verdicts == ["match", "mismatch", "mismatch", "mismatch"]
    assert power(case.reference).constrained == 1


def test_a_cast_there_and_back_must_round(bench):
    case = bench(cast("f32", "f8e4m3fn") + "; y = aten._to_copy.default(r, dtype=f32); return y")
    assert [case.verdict(y) for y in (*case.run().outputs, case.inputs[0].clone())] == ["match", "mismatch"]


THEN = "; m = aten._to_copy.default(r, dtype=f32); r = aten.neg.default(m)"
PRODUCT = "x = T([1], f16, values=[%s]); y = aten.mul.Tensor(x, 1.1); r = aten._to_copy.default(y, dtype=f8e4m3fn)"


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (cast("f32", "f8e4m3fn", [464]), [448], [nan, 416]),
        (cast("f32", "f8e4m3fn", [465]), [448, nan], [416, -448, 0]),
        (cast("f32", "f8e4m3fn", [-inf]), [-448, nan], [448, 0]),
        (cast("f32", "f8e4m3fn", [nan]), [nan], [448, 0]),
        (cast("f32", "f8e4m3fn", [-1e-9]), [-0.0], [0.0, -(2**-9)]),
        (cast("f32", "f8e5m2", [61439]), [57344], [inf]),
        (cast("f32", "f8e5m2", [61440]), [57344, inf], [nan, -inf, 49152]),
        (cast("f16", "f8e5m2", [inf]), [57344, inf], [nan]),
        ("x = T([1], f8e5m2, values=[inf]); r = aten.clone.default(x)", [inf], [57344, nan]),
        (cast("f8e5m2", "f32", [inf]), [inf], [57344]),
        (cast("f32", "f8e4m3fn", [1000]) + THEN, [-448, nan], [-1000, -inf]),
        # Straight from f64, or through f32.
        (cast("f64", "f8e4m3fn", [1.0625 + 1e-12]), [1, 1.125], [1.5]),
        # An operand that was rounded earns slack only next to a tie.
        (PRODUCT % 0.966, [1, 1.125], [1.5]),
        (PRODUCT % 1, [1.125], [1, 1.25]),
    ],
)
def test_the_set_of_right_answers(bench, text, right, wrong):
    case = bench(text + "; return r")
    dtype = case.run().outputs[0].dtype
    verdicts = [case.verdict(torch.tensor([float(value)]).to(dtype)) for value in (*right, *wrong)]
    assert verdicts == ["match"] * len(right) + ["mismatch"] * len(wrong)


FACTORS = (
    "a = T([8, 64], f8e4m3fn); b = T([64, 32], f8e5m2, stride=(1, 64)); "
    "s = T([], f32, values=[0.3]); t = T([], f32, values=[2.3]); "
)


@pytest.mark.parametrize("name", ["f32", "bf16", "f16", "f8e5m2"])
def test_scaled_mm(bench, name):
    bias = "bf16" if name in FP8 else name
    case = bench(FACTORS + f"c = T([32], {bias}); r = aten._scaled_mm.default(a, b, s, t, c, None, {name}); return r")
    (a, b, s, t, c), dtype = (each.float() for each in case.inputs), TORCH_DTYPES[name]
    right = [*case.run().outputs, a @ b * (s * t) + c, (a * s) @ (b * t) + c]
    wrong = [a @ b * (s * t), a @ b * s + c, a @ b * (s * t * 1.1) + c, (a @ b + c) * (s * t)]
    wrong += [truncated(right[1], dtype)] if name in FP8 else []
    assert [case.verdict(r.to(dtype)) for r in right + wrong] == ["match"] * 3 + ["mismatch"] * len(wrong)


@pytest.mark.parametrize(("name", "divides"), [("f32", False), ("f8e4m3fn", True)])
def test_only_a_result_of_8_bits_is_scaled(bench, name, divides):
    call = f"aten._scaled_mm.default(a, b, s, t, None, u, {name})"
    case = bench(f"{FACTORS}u = T([], f32, values=[4]); r = {call}; return r")
    a, b, s, t, u = (each.float() for each in case.inputs)
    plain, divided = (each.to(TORCH_DTYPES[name]) for each in (a @ b * s * t, a @ b * s * t / u))
    assert [case.verdict(r) == "match" for r in (*case.run().outputs, divided, plain)] == [True, divides, not divides]


def test_each_scale_of_a_block_covers_128_elements():
    a, b = torch.ones(1, 144), torch.ones(144, 130)
    scales = torch.tensor([[2.0, 3.0]]), torch.tensor([[1.0, 10.0], [100.0, 1000.0]])
    result = in_any_dtype(torch.ops.aten._scaled_mm.default)(a, b, *scales)
    assert result.tolist() == [[256 * 1 + 48 * 100] * 128 + [256 * 10 + 48 * 1000] * 2]


def fp8_layers(count):
    lines = ["h0 = T([8, 32], f32); s = T([], f32, values=[0.4])"]
    for n in range(count):
        lines.append(
            f"w{n} = T([32, 32], f8e4m3fn, stride=(1, 32)); t{n} = aten.tanh.default(h{n}); "
            f"q{n} = aten._to_copy.default(t{n}, dtype=f8e4m3fn); "
            f"h{n + 1} = aten._scaled_mm.default(q{n}, w{n}, s, s, None, None, f32)"
        )
    return "; ".join(lines) + f"; return h{count}"


@pytest.mark.parametrize("count", [3, 13])
def test_a_deep_program_still_sees_how_it_rounds(bench, count):
    case = bench(fp8_layers(count))

    def result(rounded):
        h, s, *weights = case.inputs
        for w in weights:
            h = rounded(h.tanh(), torch.float8_e4m3fn).float() @ w.float() * (s * s)
        return h

    assert [case.verdict(result(way)) for way in (torch.Tensor.to, truncated)] == ["match", "mismatch"]


@pytest.mark.parametrize("call", ["aten.clone.default(x)", "aten._to_copy.default(x, dtype=i64)"])
def test_a_u64_that_went_through_a_double_is_wrong(bench, call):
    case = bench(f"x = T([64], u64); r = {call}; return r", Draw("special", "huge values"))
    (x,), (right,) = case.inputs, case.run().outputs
    assert max(x.tolist()) > 2**63
    rounded = torch.tensor([min(int(float(value)), 2**64 - 1) for value in x.tolist()], dtype=torch.uint64)
    assert [case.verdict(r) for r in (right, rounded.to(right.dtype))] == ["match", "mismatch"]


@pytest.mark.parametrize(("name", "signed"), [("u16", torch.int16), ("u32", torch.int32), ("u64", torch.int64)])
def test_an_unsigned_integer_that_is_read_as_signed_is_wrong(bench, name, signed):
    case = bench(cast(name, "f32") + "; return r", Draw("special", "huge values"))
    assert [case.verdict(x.float()) for x in (case.inputs[0], case.inputs[0].view(signed))] == ["match", "mismatch"]


@pytest.mark.parametrize(
    "text",
    [
        "x = T([5000], u64); r = aten.mul.Tensor(x, x)",
        "x = T([5000], f32); y = aten.mul.Tensor(x, x); i = aten._to_copy.default(y, dtype=u32); r = aten.roll(i, [1])",
        "x = T([9], u16); v, r = aten.sort.default(x)",
        "x = T([4, 4], u32, stride=(1, 1)); r = aten.sum.default(x)",
        "x = T([5000], f8e4m3fn); y = aten.mul.Tensor(x, x); r = aten._to_copy.default(y, dtype=f16)",
        "x = T([4, 9], f8e5m2, stride=(20, 2)); y = T([4, 9], f64); r = aten.copy_.default(x, y)",
        "x = T([9], f32); y = aten._to_copy.default(x, dtype=f8e5m2); r = aten.view.dtype(y, u8)",
    ],
)
def test_eager_matches_on_every_draw(bench, text):
    program = bench(text + "; return r").program
    for which in draws(program, "normal") + draws(program, "special"):
        case = bench(text + "; return r", which)
        assert case.verdict(*case.run().outputs) == "match", which
        power(case.reference)
