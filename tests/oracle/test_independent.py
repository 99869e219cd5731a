"""In f64 and in integers, a fault in eager's own kernel is eager's mismatch."""

import math

import pytest
import torch
from torch.library import _scoped_library

from difftest.aten import TORCH_DTYPES
from difftest.oracle.reference import independent

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*[Oo]verriding a previously registered kernel")
aten = torch.ops.aten


def with_last_changed(result, dtype):
    if result.dtype == TORCH_DTYPES[dtype]:
        result.view(-1)[-1] += result.view(-1)[-1].abs() / 16 if result.is_floating_point() else 1
    return result


FAULTY = {
    "sin": ("r = aten.sin.default(x)", lambda x: aten.sin.out(x, out=torch.empty_like(x))),
    "bitwise_or.Tensor": (
        "r = aten.bitwise_or.Tensor(x, y)",
        lambda x, y: aten.bitwise_or.Tensor_out(x, y, out=torch.empty_like(x)),
    ),
    "prod.dim_int": ("r = aten.prod.dim_int(x, 0)", lambda x, dim: aten.prod.int_out(x, dim, out=x.new_empty(0))),
    "mm": ("r = aten.mm.default(x, y)", lambda x, y: aten.mm.out(x, y, out=x.new_empty(0))),
}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("sin", "f64"),
        ("bitwise_or.Tensor", "i32"),
        *((n, d) for n in ("prod.dim_int", "mm") for d in ("f64", "i64")),
    ],
)
def test_a_planted_fault_is_eagers_mismatch(bench, name, dtype):
    call, kernel = FAULTY[name]
    values = ", values=[3, -5, 1, 1, 2, 7, 1]" * (dtype != "f64")
    case = bench(f"x = T([20, 20], {dtype}{values}); y = T([20, 20], {dtype}{values}); {call}; return r")
    (right,) = case.run().outputs
    with _scoped_library("aten", "IMPL") as library:
        library.impl(name, lambda *args, **kwargs: with_last_changed(kernel(*args, **kwargs), dtype), "CPU")
        assert case.verdict(*case.run().outputs) == "mismatch"
        assert case.verdict(right) == "match"


UNARY = (
    "exp expm1 exp2 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos atan sinh cosh tanh asinh acosh "
    "atanh erf erfc sigmoid silu floor ceil round"
)
BOTH = [
    *(f"{name}.default(x)" for name in ("neg", "abs", "relu", "sum", "prod", "max", "min")),
    *(f"{name}.Tensor(x, v)" for name in ("mul", "eq", "ne", "lt", "le", "gt", "ge")),
    *("add_.Tensor(x, v, alpha=3)", "sub.Tensor(x, 2)", "maximum.default(x, v)", "minimum.default(x, v)"),
    *("pow.Tensor_Scalar(x, 3)", "amax.default(b, [-1, 0])", "amin.default(b, [1], True)", "prod.dim_int(x, 0)"),
    *("mv.default(x, v)", "dot.default(v, v)", "bmm.default(b, b)", "addmm.default(v, x, x, beta=2, alpha=3)"),
    *("baddbmm.default(x, b, b)", "addmv.default(v, x, v)"),
]
REAL = [
    *(f"{name}.default(x)" for name in UNARY.split()),
    "div.Tensor(x, v)",
    "hypot.default(x, v)",
    "mean.dim(b, [1])",
]
WHOLE = [
    *(f"{name}.Tensor(x, v)" for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "remainder", "fmod")),
    *("bitwise_not.default(x)", "floor_divide.default(x, v)"),
]


@pytest.mark.parametrize(
    ("dtype", "values", "calls"),
    [("f64", [0.3, -1.7, 2.5, 0.9, 4], BOTH + REAL), ("i8", [3, -7, 100, -1, 12], BOTH + WHOLE)],
)
def test_each_rule_gives_values_and_eager_agrees(bench, monkeypatch, dtype, values, calls):
    correct, used = independent.Sample.correct, []
    monkeypatch.setattr(independent.Sample, "correct", lambda *args: used.append(call) or correct(*args))
    shapes = {"x": [3, 3], "v": [3], "b": [2, 3, 3]}
    inputs = "; ".join(
        f"{name} = T({shape}, {dtype}, values={values[: math.prod(shape)]})" for name, shape in shapes.items()
    )
    for call in calls:
        case = bench(f"{inputs}; r = aten.{call}; return r")
        assert case.verdict(*case.run().outputs) == "match", call
    assert used == calls


def test_a_narrower_float_never_asks_for_one(bench, monkeypatch):
    monkeypatch.setattr(independent, "_evaluated", None)
    case = bench("x = T([9], f32); r = aten.sin.default(x); return r")
    assert case.verdict(*case.run().outputs) == "match"
