"""Chains on which a correct backend differs from the f64 reference by far more than a rounding."""

import pytest
import torch

from difftest.aten import execute
from difftest.inputs import copy_of, draw
from difftest.oracle import Observation, judge, reference
from difftest.program import parse_program


def verdict(text, change=lambda result: result):
    program = parse_program(text + "\nreturn r")
    inputs = draw(program)
    own = [copy_of(tensor) for tensor in inputs]
    return judge(Observation([change(execute(program, own, "cpu")["r"])], own), reference(program, inputs)).verdict


@pytest.mark.parametrize(
    "text",
    [
        # The rounded sum is a whole number, and so are both ends of its bound.
        "x = T([40], bf16, values=[9.0625])\ns = aten.cumsum.default(x, 0)\nr = aten.frac.default(s)",
        # A negative base has a power only where the exponent was rounded to a whole number.
        "x = T([4], f16, values=[3.0])\ne = aten.mul.Tensor(x, 1.3334)\nr = aten.pow.Scalar(-2.0, e)",
        # One product underflows to zero, which moves every element before it.
        "x = T([4], f32, values=[0, 0, 1e-45, 1])\ny = aten.mul.Tensor(x, 0.01)\nb = aten.logical_not.default(y)\n"
        "v, r = aten.sort.stable(b, stable=True)",
    ],
)
def test_eager_is_right(text):
    assert verdict(text) == "match"


def test_an_undefined_cast_stays_open_through_a_copy_but_its_neighbours_do_not():
    text = "x = T([2], f32, values=[300, 5])\ni = aten._to_copy.default(x, dtype=i8)\nr = aten.flip.default(i, [0])"
    assert verdict(text, lambda _: torch.tensor([5, -128], dtype=torch.int8)) == "match"
    assert verdict(text, lambda _: torch.tensor([6, 44], dtype=torch.int8)) == "mismatch"


def test_only_a_subnormal_that_reaches_it_excuses_a_zero_from_a_step_function():
    assert verdict("x = T([1], f32, values=[1e-40])\nr = aten.sgn.default(x)", torch.zeros_like) == "imprecise"
    assert verdict("x = T([1], f32, values=[1e-30])\nr = aten.sgn.default(x)", torch.zeros_like) == "mismatch"
    assert verdict("x = T([2], f32, values=[1e-40, 1])\nr = aten.sgn.default(x)", torch.zeros_like) == "mismatch"
    computed = "x = T([1], f32, values=[1e-20])\ny = aten.mul.Tensor(x, x)\nr = aten.sgn.default(y)"
    assert verdict(computed, torch.zeros_like) == "imprecise"


@pytest.mark.parametrize("order", [0.0, 0.5, 1.0, 2.0, 3.0, "inf"])
def test_distances_are_right_in_eager_and_wrong_when_moved(order):
    for call in (f"_pdist_forward.default(x, {order})", f"_cdist_forward.default(x, y, {order}, None)"):
        text = f"x = T([5, 9], f32)\ny = T([3, 9], f32)\nr = aten.{call}"
        assert verdict(text) == "match"
        assert verdict(text, lambda result: result * 1.01) == "mismatch"


def test_a_distance_may_overflow_in_its_square_but_must_keep_a_nan():
    assert verdict("x = T([2, 2], f32, values=[3e30, 1, 2, 3])\nr = aten._pdist_forward.default(x)") == "match"
    text = "x = T([1, 2], f32, values=[nan, 1])\ny = T([1, 2], f32, values=[0, 0])\n"
    text += "r = aten._cdist_forward.default(x, y, inf, None)"
    assert verdict(text, lambda result: torch.full_like(result, torch.nan)) == "match"
    assert verdict(text, torch.ones_like) == "mismatch"


def test_scaling_an_operand_before_the_sum_may_overflow():
    text = "b = T([1], f32)\nx = T([1, 1], f32, values=[3e38])\ny = T([1, 1], f32, values=[0.1])\n"
    overflowed = lambda result: torch.full_like(result, torch.inf)  # noqa: E731
    assert verdict(text + "r = aten.addmm.default(b, x, y, alpha=2)", overflowed) == "imprecise"
    assert verdict(text + "r = aten.addmm.default(b, x, y)", overflowed) == "mismatch"


def test_only_a_bag_that_holds_a_nan_may_give_one():
    text = (
        "w = T([3, 1], f32, values=[1, nan, 2])\ni = T([3], i64, values=[0, 1, 2])\no = T([2], i64, values=[0, 2])\n"
        "r, a, b, c = aten._embedding_bag.default(w, i, o, False, 2)"
    )
    assert verdict(text, lambda _: torch.tensor([[torch.nan], [2.0]])) == "match"
    assert verdict(text, lambda _: torch.tensor([[1.0], [torch.nan]])) == "mismatch"


def test_a_signed_power_may_saturate_only_where_it_overflows():
    text = "x = T([2], i32, values=[32767, 5])\nr = aten.pow.Tensor_Scalar(x, 3)"
    assert verdict(text, lambda _: torch.tensor([2**31 - 1, 125], dtype=torch.int32)) == "match"
    assert verdict(text, lambda _: torch.tensor([2**31 - 1, 124], dtype=torch.int32)) == "mismatch"


def test_an_alpha_of_zero_may_keep_or_skip_only_the_products_that_are_nan():
    text = "b = T([2], f16, values=[1, 2])\nx = T([2, 1], f16, values=[nan, 1])\ny = T([1], f16, values=[1])\n"
    text += "r = aten.addmv.default(b, x, y, alpha=0.0)"
    for values, wanted in [([1, 2], "match"), ([torch.nan, 2], "match"), ([1, torch.nan], "mismatch")]:
        assert verdict(text, lambda _, values=values: torch.tensor(values).half()) == wanted


def test_the_sign_and_bits_of_a_nan_are_open_only_if_it_was_computed():
    given = "x = T([2], f32, values=[nan, 1])\ny = aten.abs.default(x)\none = T([2], f32, values=[1])\n"
    for call, other in [("copysign.Tensor(one, {})", [-1.0, 1.0]), ("view.dtype({}, i32)", [-1, 0x3F800000])]:
        change = lambda result, other=other: torch.tensor(other, dtype=result.dtype)  # noqa: E731
        assert verdict(given + "r = aten." + call.format("y"), change) == "match"
        assert verdict(given + "r = aten." + call.format("y"), torch.neg) == "mismatch"
        assert verdict(given + "r = aten." + call.format("x"), change) == "mismatch"
